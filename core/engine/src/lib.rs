//! The engines that boot a guest, each in its jail.
//!
//! The supervisor calls [`choose`] and [`Machine::start`]; the process that this starts calls
//! [`process::main`].

mod console;
mod initramfs;
mod krun;
mod machine;
pub mod process;
mod qemu;

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use cloche_platform::Unavailable;
use cloche_platform::jail::Inmate;
use cloche_protocol::agent::ShareKind;
use cloche_protocol::control::{Engine as Kind, Runtime};
use cloche_protocol::{Error, ErrorCode};
pub use console::Console;
pub use machine::{Links, Machine};
use serde::{Deserialize, Serialize};

/// What the engine's process is told. It is an argument, so it holds nothing private.
#[derive(Debug, Deserialize, Serialize)]
pub struct MachineSpec {
    pub choice: Choice,
    pub runtime: Runtime,
    pub cpus: u8,
    pub memory_mib: u32,
}

/// An engine that this machine can run.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Choice {
    pub kind: Kind,
    /// The program that the engine needs, if any.
    pub program: Option<PathBuf>,
    /// Why the guest is emulated, if nobody asked for that.
    pub notice: Option<String>,
}

trait Engine {
    /// Checks this machine, and finds the program that the engine needs.
    fn check(&self) -> Result<Option<PathBuf>, Unavailable>;

    fn inmate(&self) -> Inmate;

    fn share(&self) -> ShareKind;

    /// Becomes the virtual machine. This runs inside the jail.
    fn run(&self, spec: &MachineSpec, parts: Parts) -> io::Result<Infallible>;
}

/// All that an engine takes into its jail.
struct Parts {
    kernel: File,
    initramfs: File,
    agent: OwnedFd,
    network: OwnedFd,
}

/// Kernel parameters for both engines. A panic reboots at once, which ends the engine.
const KERNEL_PARAMETERS: &str = "quiet panic=-1 no_timer_check noreplace-smp keep_initmem";

/// The engine that was asked for, or else the best that works here. It never falls back from one
/// that was asked for.
pub fn choose(requested: Option<Kind>) -> Result<Choice, Error> {
    let unavailable = |what: String, why: Unavailable| {
        Error::new(ErrorCode::EngineUnavailable, format!("{what}: {why}"), why.fix)
    };
    if let Some(kind) = requested {
        return check(kind).map_err(|why| unavailable(format!("the {kind} engine cannot run here"), why));
    }
    check(Kind::Krun).or_else(|no_krun| {
        let qemu = check(Kind::Qemu)
            .map_err(|why| unavailable(format!("no engine can run here: {no_krun}"), why))?;
        let notice = format!("using the qemu engine, which emulates and is slower: {no_krun}");
        Ok(Choice { notice: Some(notice), ..qemu })
    })
}

/// Whether an engine can run here.
pub fn check(kind: Kind) -> Result<Choice, Unavailable> {
    Ok(Choice { kind, program: engine(kind).check()?, notice: None })
}

impl Choice {
    /// How the guest mounts what the host shares.
    pub fn share(&self) -> ShareKind {
        engine(self.kind).share()
    }
}

fn engine(kind: Kind) -> &'static dyn Engine {
    match kind {
        Kind::Krun => &krun::Krun,
        Kind::Qemu => &qemu::Qemu,
        _ => unreachable!("an engine of another version cannot be decoded"),
    }
}
