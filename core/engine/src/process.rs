//! The engine's own process: it gathers its parts, enters the jail, reports, and boots.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;

use cloche_platform::engine::{Inherited, inherit};
use cloche_platform::{jail, memory};
use cloche_protocol::frame;

use crate::{MachineSpec, Parts, engine, initramfs};

/// The first argument of the `cloche` executable that makes it an engine.
pub const ARGUMENT: &str = "__engine";

/// Runs the machine that `spec` describes, and returns only on failure.
///
/// # Safety
///
/// It must come first in `main`: the process may have no other thread, and own no descriptor.
pub unsafe fn main(spec: &str) -> io::Result<Infallible> {
    // SAFETY: by this function's contract.
    let Inherited { agent, network, mut lifeline } = unsafe { inherit() }?;
    let spec: MachineSpec = serde_json::from_str(spec)?;
    let engine = engine(spec.choice.kind);
    // The engine's process may be started by anyone, so it never takes the check on trust.
    if engine.inmate() == jail::Inmate::Hypervisor {
        engine.check().map_err(io::Error::other)?;
    }
    let mut archive = memory::file("initramfs")?;
    archive.write_all(&initramfs::build(&fs::read(&spec.runtime.agent)?)?)?;
    let parts = Parts { kernel: File::open(&spec.runtime.kernel)?, initramfs: archive, agent, network };

    // SAFETY: there is one thread, by this function's contract.
    let report = unsafe { jail::enter(engine.inmate(), lifeline.as_fd(), &parts.kernel) };
    lifeline.write_all(&frame::encode(&report))?;
    drop(lifeline);
    report.map_err(io::Error::other)?;
    engine.run(&spec, parts)
}
