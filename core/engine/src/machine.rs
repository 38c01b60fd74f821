//! A running engine, as the supervisor holds it.

use std::process::Command;

use cloche_platform::jail::Confinement;
use cloche_platform::{Stream, Unavailable};
use cloche_protocol::frame::GUEST_LIMIT;
use cloche_protocol::transport::Reader;
use cloche_protocol::{Error, ErrorCode};
use tokio::process::Child;
use tokio::task::JoinHandle;

use crate::{Console, MachineSpec, process};

pub struct Machine {
    warden: Child,
    lifeline: Stream,
    console: Console,
    recorder: JoinHandle<()>,
}

/// The guest's only two ways out.
pub struct Links {
    pub agent: Stream,
    /// Ethernet frames, each after its big-endian 32-bit length.
    pub network: Stream,
}

impl Machine {
    #[tracing::instrument(name = "engine", skip_all, fields(kind = %spec.choice.kind))]
    pub fn start(spec: &MachineSpec) -> Result<(Self, Links), Error> {
        let failed = |error| Error::io("start the engine", error);
        let mut command = Command::new(&spec.runtime.executable);
        command
            .arg(process::ARGUMENT)
            .arg(serde_json::to_string(spec).map_err(|error| failed(error.into()))?);
        let spawned = cloche_platform::engine::spawn(command).map_err(failed)?;
        let console = Console::default();
        let recorder = tokio::spawn(console.clone().record(spawned.console));
        let machine = Self { warden: spawned.child, lifeline: spawned.lifeline, console, recorder };
        Ok((machine, Links { agent: spawned.agent, network: spawned.network }))
    }

    /// Waits for the jail's report, which is written before any of the guest's code runs.
    pub async fn confinement(&mut self) -> Result<Confinement, Error> {
        match Reader::new(&mut self.lifeline, GUEST_LIMIT).receive::<Result<_, Unavailable>>().await {
            Ok(Some(report)) => report.map_err(|why| Error::new(ErrorCode::JailFailed, why.problem, why.fix)),
            _ => Err(Error::new(
                ErrorCode::GuestCrashed,
                "the engine stopped before it was jailed",
                "`cloche doctor` checks this machine",
            )),
        }
    }

    pub fn console(&self) -> &Console {
        &self.console
    }

    /// Ends the engine, and waits until it is gone and all its console is read. Gives the status
    /// that it ended with, as a shell would.
    pub async fn stop(mut self) -> Option<i32> {
        drop(self.lifeline);
        let status = self.warden.wait().await.ok();
        let _ = self.recorder.await;
        status?.code()
    }
}
