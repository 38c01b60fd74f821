//! From the owner's description to a running guest, and back to nothing.

use std::pin::Pin;
use std::sync::Arc;

use cloche_engine::{Choice, Machine, MachineSpec};
use cloche_gateway::Gateway;
use cloche_image::{host, stored};
use cloche_platform::{Stream, machine};
use cloche_protocol::agent::{FromAgent, Setup, WorkspaceSetup};
use cloche_protocol::command::{CommandSpec, ToCommand};
use cloche_protocol::control::{
    CommandEvent, Engine, FromSupervisor, ImageSpec, JailGap, Limits, SandboxInfo, SandboxSpec, ToSupervisor,
};
use cloche_protocol::frame::GUEST_LIMIT;
use cloche_protocol::gateway::{Change, Report};
use cloche_protocol::transport::{Outbox, Reader};
use cloche_protocol::{ByteBuf, Error, Hello, VERSION};
use serde::de::DeserializeOwned;
use tokio::io::AsyncRead;
use tokio::sync::mpsc;
use tokio::time::{Duration, Instant};
use tracing::Instrument;

use crate::failure::{self, Failure};
use crate::relay::{Action, Relay};
use crate::reports::Reporter;
use crate::supplies::Supplies;

/// A guest that leaves this many messages unread has stopped reading.
const BACKLOG_LIMIT: usize = 1 << 18;

pub struct Owner<R> {
    pub messages: Reader<R>,
    pub gone: Pin<Box<dyn Future<Output = ()>>>,
}

struct Sandbox {
    id: String,
    choice: Choice,
    gateway: Arc<Gateway>,
    supplies: Supplies,
    machine: Machine,
    env: Vec<(String, ByteBuf)>,
    patience: Duration,
    limits: Limits,
    image: Option<ImageSpec>,
    workspace: Option<WorkspaceSetup>,
    folders: Vec<String>,
}

pub async fn live(mut owner: Owner<impl AsyncRead + Unpin>, to_owner: &Outbox) -> Result<(), Error> {
    let Some(spec) = owner.next::<SandboxSpec>().await else { return Ok(()) };
    owner.messages.wipe();
    let id = machine::random_bytes::<6>().map_err(|error| Error::io("get randomness", error))?;
    let id = id.map(|byte| format!("{byte:02x}")).concat();
    let span = tracing::info_span!("sandbox", id);
    run(id, spec, owner, to_owner).instrument(span).await
}

async fn run(
    id: String,
    spec: SandboxSpec,
    mut owner: Owner<impl AsyncRead + Unpin>,
    to_owner: &Outbox,
) -> Result<(), Error> {
    let (report_sender, mut reports) = mpsc::unbounded_channel();
    let mut reporter = Reporter::new(id.clone(), to_owner);
    let (mut sandbox, links) = Sandbox::start(id, spec, report_sender)?;
    let gateway = sandbox.gateway.clone();
    let network = async move {
        let Some(frames) = links.network.open().await else { return Ok(()) };
        gateway.serve(frames).await
    };
    let mut network = tokio::spawn(network.in_current_span());
    let mut network_result = None;

    let result = {
        let mut served = std::pin::pin!(sandbox.serve(links.agent, &mut owner, to_owner));
        loop {
            tokio::select! {
                // A denial reaches the owner before the end of the command that met it.
                biased;
                Some(report) = reports.recv() => reporter.send(report),
                result = &mut served => break result,
                result = &mut network => {
                    network_result = Some(result);
                    break Err(Failure::Stopped);
                }
            }
        }
    };

    let console = sandbox.machine.console().clone();
    let status = sandbox.machine.stop().await;
    // With the engine gone, the gateway reads the guest's last frames and finishes the log.
    let network_result = match network_result {
        Some(result) => result,
        None => network.await,
    };
    while let Ok(report) = reports.try_recv() {
        reporter.send(report);
    }
    reporter.admit_gap();
    network_result.map_err(|error| Error::io("run the gateway", error))??;
    result.map_err(|failure| failure.explain(console.tail(), status, sandbox.limits.memory_mib))
}

impl Sandbox {
    /// Everything that can be refused is refused here, before anything boots.
    fn start(
        id: String,
        spec: SandboxSpec,
        reports: mpsc::UnboundedSender<Report>,
    ) -> Result<(Self, cloche_engine::Links), Error> {
        let SandboxSpec {
            runtime,
            engine,
            image,
            workspace,
            data_folder,
            limits,
            folders,
            owner,
            gateway,
            env,
            files,
            guest_timeout,
        } = spec;
        if image.is_none() {
            host::check()?;
        }
        let choice = cloche_engine::choose(engine)?;
        let (workspace, copy) = workspace.map_or((None, None), |(workspace, disk)| (Some(workspace), disk));
        let limits = choice.limits(
            limits,
            image.is_some() || workspace.as_ref().is_some_and(|workspace| workspace.is_writable),
        )?;
        let targets: Vec<_> = folders.iter().map(|folder| folder.guest.clone()).collect();
        let mut supplies = Supplies::new(
            targets.iter().chain(workspace.iter().map(|workspace| &workspace.path)).cloned().collect(),
            files,
            &env,
        );
        for secret in &gateway.secrets {
            supplies.add_files(supplies.checked_file(&secret.terms)?);
        }
        // Its process loads while the CA is made. If this returns early, it ends with its lifeline.
        let (machine, links) = Machine::start(
            &id,
            MachineSpec {
                choice: choice.clone(),
                runtime,
                image: image.as_ref().map(|image| image.files.clone()),
                copy,
                data_folder,
                limits,
                folders,
                owner,
            },
        )?;
        let gateway = Gateway::new(&id, gateway, reports)?;
        failure::refuse_exposure(&gateway, &env, &[])?;
        Ok((
            Self {
                id,
                choice,
                gateway,
                supplies,
                machine,
                env,
                patience: guest_timeout,
                limits,
                image,
                workspace,
                folders: targets,
            },
            links,
        ))
    }

    /// Returns `Ok` when the owner is done with the sandbox.
    async fn serve(
        &mut self,
        agent: Stream,
        owner: &mut Owner<impl AsyncRead + Unpin>,
        to_owner: &Outbox,
    ) -> Result<(), Failure> {
        let (from_guest, to_guest) = tokio::io::split(agent);
        let mut from_guest = Reader::new(from_guest, GUEST_LIMIT);
        let (to_guest, _) = Outbox::spawn(to_guest);
        let patience = self.patience;
        let info = tokio::select! {
            booted = tokio::time::timeout(patience, self.boot(&mut from_guest, &to_guest)) => {
                booted.map_err(|_| Failure::NoBoot(patience))??
            }
            _ = owner.next::<ToSupervisor>() => return Ok(()),
        };
        self.supplies.due(&self.gateway).iter().for_each(|file| to_guest.send(file));
        to_owner.send(&FromSupervisor::Ready(info));

        let mut relay = Relay::new(patience);
        loop {
            let deadline = relay.next_deadline();
            tokio::select! {
                // What has arrived counts first: this process may have been the one that was slow.
                biased;
                message = owner.next() => match message {
                    Some(ToSupervisor::Follow) => self.gateway.follow(),
                    Some(ToSupervisor::Change(change)) => {
                        owner.messages.wipe();
                        to_owner.send(&FromSupervisor::Changed(self.change(change, &to_guest)));
                    }
                    Some(ToSupervisor::Command(id, mut message)) => {
                        if let ToCommand::Start(command) = &mut message {
                            self.supplies.add_variables(&self.gateway, command);
                        }
                        let screen = |spec: &CommandSpec| {
                            failure::refuse_exposure(&self.gateway, &spec.env, &spec.arguments)
                        };
                        relay.owner_sent(id, message, Instant::now(), screen);
                    }
                    None => return Ok(()),
                },
                message = receive(&mut from_guest) => relay.guest_sent(message?, Instant::now())?,
                () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {}
            }
            // After every event, so that a guest cannot put off a time-out by talking.
            relay.tick(Instant::now())?;
            for action in relay.actions() {
                match action {
                    Action::Guest(message) => to_guest.send(&message),
                    Action::Owner(id, event) => to_owner.send(&FromSupervisor::Command(id, event)),
                    Action::OwnerOutOfMemory(id, exit) => {
                        let error = failure::out_of_memory(self.limits.memory_mib)
                            .with_console(self.machine.console().tail());
                        let event =
                            CommandEvent::Exited { exit, timed_out: false, out_of_memory: Some(error) };
                        to_owner.send(&FromSupervisor::Command(id, event));
                    }
                }
            }
            if to_guest.backlog() > BACKLOG_LIMIT {
                return Err(Failure::Violation("it stopped reading".into()));
            }
        }
    }

    fn change(&mut self, change: Change, to_guest: &Outbox) -> Result<(), Error> {
        let file = if let Change::AddSecret(secret) = &change {
            self.supplies.checked_file(&secret.terms)?
        } else {
            None
        };
        self.gateway.apply(change)?;
        self.supplies.add_files(file);
        self.supplies.due(&self.gateway).iter().for_each(|file| to_guest.send(file));
        Ok(())
    }

    #[tracing::instrument(skip_all)]
    async fn boot(
        &mut self,
        from_guest: &mut Reader<impl AsyncRead + Unpin>,
        to_guest: &Outbox,
    ) -> Result<SandboxInfo, Failure> {
        self.machine.give_orders().await;
        let (certificates, has_one_user) = (self.gateway.certificates(), self.choice.kind == Engine::Process);
        let files = match &self.image {
            Some(image) => stored::files(&certificates, image, has_one_user),
            None => host::files(&certificates),
        };
        let owned = |(name, value): (&str, &str)| (name.to_owned(), ByteBuf::from(value));
        let env = host::env().map(owned).chain(std::mem::take(&mut self.env)).collect();

        let confinement = self.machine.confinement().await?;
        tracing::debug!("the engine is jailed");
        let Hello { protocol } = receive(from_guest).await?;
        if protocol != VERSION {
            return Err(Error::version_mismatch("guest agent", protocol).into());
        }
        tracing::debug!("the agent has started");
        let since_epoch = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        to_guest.send(&Setup {
            since_epoch,
            hostname: host::HOSTNAME.into(),
            mtu: self.choice.mtu(),
            share: self.choice.share(),
            workspace: self.workspace.take(),
            has_disk: self.limits.disk_mib.is_some(),
            has_image: self.image.is_some(),
            files,
            folders: std::mem::take(&mut self.folders),
            env,
        });
        match receive(from_guest).await? {
            FromAgent::Ready => {}
            FromAgent::NoPlace { path, cause } => {
                return Err(failure::no_place(&path, &cause, self.image.is_some()).into());
            }
            _ => return Err(Failure::Violation("it spoke before it was ready".into())),
        }
        tracing::debug!("the guest is ready");

        let gap = confinement.missing.map(|why| JailGap { problem: why.problem, fix: why.fix });
        let mut info = SandboxInfo::new(self.id.clone(), self.choice.kind, self.choice.notice.take(), gap);
        info.ports = self.gateway.ports().into();
        Ok(info)
    }
}

impl<R: AsyncRead + Unpin> Owner<R> {
    /// `None` once the owner has hung up, or ended.
    async fn next<T: DeserializeOwned>(&mut self) -> Option<T> {
        tokio::select! {
            message = self.messages.receive() => message.ok().flatten(),
            () = &mut self.gone => None,
        }
    }
}

async fn receive<T: DeserializeOwned>(from_guest: &mut Reader<impl AsyncRead + Unpin>) -> Result<T, Failure> {
    from_guest.receive().await.map_err(|error| Failure::Violation(error.to_string()))?.ok_or(Failure::Stopped)
}
