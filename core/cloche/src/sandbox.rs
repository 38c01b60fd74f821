use std::ffi::{OsStr, OsString};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use cloche_platform::supervisor;
use cloche_protocol::control::{FromSupervisor, SUPERVISOR_ARGUMENT};
use cloche_protocol::frame::HOST_LIMIT;
use cloche_protocol::gateway::Change;
use cloche_protocol::secret::Value;
use cloche_protocol::transport::{self, Outbox, Reader};
use cloche_protocol::{Hello, VERSION};
use cloche_workspace::Baseline;
use cloche_workspace::review::{ChangeSet, Copy, Review};
use tokio::task::JoinHandle;

use crate::code::Contexts;
use crate::command::Defaults;
use crate::connection::{self, Connection, supervisor_lost};
use crate::images::Chosen;
use crate::programs::Reach;
use crate::review::UnderReview;
use crate::settings::Settings;
use crate::volumes::Lease;
use crate::{
    Code, CodeResult, Command, Decisions, Denial, Error, Files, Language, Output, Process, ProtectedChange,
    Result, SandboxBuilder, SandboxInfo, Secret, Warning, blocking, network,
};

/// How long a supervisor gets to end by itself before it is killed.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(10);
/// The supervisor gets no other variable of its owner's.
const INHERITED: [&str; 4] = ["PATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "CLOCHE_LOG"];

/// A running guest. Dropping it ends the guest and its commands, and leaves nothing behind.
pub struct Sandbox {
    info: SandboxInfo,
    defaults: Defaults,
    connection: Arc<Connection>,
    contexts: Contexts,
    listener: Option<JoinHandle<()>>,
    supervisor: Supervisor,
    /// Until it is closed, if it can write to a folder.
    baseline: Option<Baseline>,
    protected_changes: Vec<ProtectedChange>,
    reach: Reach,
    image: Option<Chosen>,
    entrypoint: Option<Vec<String>>,
    volumes: Vec<Lease>,
    /// A read-only copy is only held.
    copy: Option<Copy>,
    review: Option<Review>,
    change_set: Option<ChangeSet>,
}

/// Ends the process when dropped, also if `create` fails or is cancelled.
struct Supervisor(Option<supervisor::Process>);

impl Sandbox {
    /// Starts describing a sandbox.
    pub fn builder() -> SandboxBuilder {
        SandboxBuilder::default()
    }

    /// Runs a command to its end, and collects its output. A status other than zero is no error.
    /// Cancelling the call kills the command.
    pub async fn exec(&self, command: impl Into<Command>) -> Result<Output> {
        self.spawn(command).await?.output().await
    }

    /// Starts a command, whose output is then read as it comes.
    #[tracing::instrument(skip_all, fields(sandbox = self.info.id))]
    pub async fn spawn(&self, command: impl Into<Command>) -> Result<Process> {
        let command = command.into();
        Process::start(self.connection.clone(), command.spec(&self.defaults)?, command).await
    }

    /// Runs Python or JavaScript in an interpreter that keeps its state between calls. An exception, a
    /// time-out and a crash are results, not errors. Cancelling the call interrupts the code.
    #[tracing::instrument(skip_all, fields(sandbox = self.info.id))]
    pub async fn run_code(&self, code: impl Into<Code>) -> Result<CodeResult> {
        self.contexts.run(code.into(), &self.connection, &self.defaults).await
    }

    /// Ends a context's interpreter, if it has one, and all that it started. A call that is running
    /// there returns with [`state_lost`](CodeResult::state_lost).
    pub async fn end_context(&self, language: Language, context: &str) -> Result<()> {
        self.contexts.end(language, context).await
    }

    /// What `cloche run` runs: the image's entry point, then these arguments or else the image's own command.
    pub fn image_command(&self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        let config = self.image.as_ref().map(|image| &image.config);
        let mut arguments: Vec<OsString> =
            arguments.into_iter().map(|argument| argument.as_ref().into()).collect();
        // An image's command is meant for its own entry point.
        if let Some(config) = config.filter(|_| arguments.is_empty() && self.entrypoint.is_none()) {
            arguments.extend(config.command.iter().map(Into::into));
        }
        let entrypoint = self.entrypoint.as_ref().or(config.map(|config| &config.entrypoint));
        Command::new(entrypoint.into_iter().flatten().map(OsString::from).chain(arguments))
    }

    /// Reads, writes and copies the guest's files.
    pub fn files(&self) -> Files<'_> {
        Files { sandbox: self, user: None, size_limit: None }
    }

    /// Allows what a rule matches, from the next request on.
    pub async fn allow(&self, rule: impl AsRef<str>) -> Result<()> {
        self.connection.change(Change::Allow(network::allow_rule(rule.as_ref())?)).await
    }

    /// Denies what a rule matches, and closes the connections that carry it.
    pub async fn deny(&self, rule: impl AsRef<str>) -> Result<()> {
        self.connection.change(Change::Deny(rule.as_ref().parse()?)).await
    }

    /// Takes back an allow or a deny rule, and closes the connections that are then denied. It fails
    /// if the sandbox has no such rule.
    pub async fn revoke(&self, rule: impl AsRef<str>) -> Result<()> {
        self.connection.change(Change::Revoke(rule.as_ref().parse()?)).await
    }

    /// Adds a secret, whose placeholder is in the next command's environment.
    pub async fn add_secret(&self, secret: Secret) -> Result<()> {
        let reach = self.reach.clone();
        let spec = blocking(move || secret.hold_to_ceiling()?.spec(&reach)).await??;
        self.connection.change(Change::AddSecret(spec.into())).await
    }

    /// Gives a secret another value, from the next request on. Its placeholder stays the same.
    pub async fn rotate_secret(&self, name: &str, value: impl AsRef<str>) -> Result<()> {
        self.connection
            .change(Change::RotateSecret(name.into(), Value::new(name, value.as_ref().as_bytes())?))
            .await
    }

    /// Removes a secret, and any rule that it brought. Requests that carry it are ended, and later ones denied.
    pub async fn remove_secret(&self, name: &str) -> Result<()> {
        self.connection.change(Change::RemoveSecret(name.into())).await
    }

    /// Each line of the decision log from now on, whether or not there is a file.
    pub fn decisions(&self) -> Decisions {
        Decisions { sandbox: self.info.id.clone(), receiver: self.connection.follow() }
    }

    /// What was allowed and failed for a reason that you can mend, such as a secret that got a 401:
    /// the first 256 distinct ones.
    pub fn warnings(&self) -> Vec<Warning> {
        self.connection.warnings()
    }

    /// Its id, its engine, its jail and its published ports.
    pub fn info(&self) -> &SandboxInfo {
        &self.info
    }

    /// What the gateway has denied so far: the first 256 distinct denials of each reason.
    pub fn denials(&self) -> Vec<Denial> {
        self.connection.denials()
    }

    /// Once it is [closed](Self::close): the protected paths in its writable folders that are new or
    /// changed. Look at them before you run anything there.
    pub fn protected_changes(&self) -> &[ProtectedChange] {
        &self.protected_changes
    }

    /// Once it is [closed](Self::close): what the guest changed in a workspace under review, if anything.
    pub fn change_set(&self) -> Option<&ChangeSet> {
        self.change_set.as_ref()
    }

    /// Keeps the changes to a workspace under review, ends the sandbox, and waits until its processes are gone and its log is complete. It fails
    /// if the sandbox had failed. Closing it again does nothing more.
    #[tracing::instrument(skip_all, fields(sandbox = self.info.id))]
    pub async fn close(&mut self) -> Result<()> {
        let mut collected = Ok(());
        if let Some((review, copy)) = self.review.take().and_then(|review| Some((review, self.copy.take()?)))
        {
            let set;
            (set, collected) = UnderReview { review, copy }.collect(self).await;
            self.change_set = set;
        }
        self.connection.end(connection::closed());
        self.supervisor.end().await;
        if let Some(listener) = self.listener.take() {
            let _ = listener.await;
        }
        (self.image, self.volumes, self.copy) = Default::default();
        if let Some(baseline) = self.baseline.take() {
            self.protected_changes = blocking(move || baseline.changes()).await?;
        }
        Some(self.connection.why_ended())
            .filter(|cause| *cause != connection::closed())
            .map_or(collected, Err)
    }

    pub(crate) fn reach(&self) -> &Reach {
        &self.reach
    }

    pub(crate) async fn start(settings: Settings) -> Result<Self> {
        let Settings {
            spec,
            log,
            defaults,
            baseline,
            reach,
            notices,
            image,
            entrypoint,
            volumes,
            review,
            copy,
        } = settings;
        let mut command = std::process::Command::new(&spec.runtime.executable);
        command.arg(SUPERVISOR_ARGUMENT).env_clear();
        command.envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        let (process, control) = supervisor::Process::spawn(command, log)
            .map_err(|error| Error::io("start the supervisor", error))?;
        let mut supervisor = Supervisor(Some(process));
        let (messages, mut requests) = control.into_split();
        let mut messages = Reader::new(messages, HOST_LIMIT);

        let booted = async {
            let Hello { protocol } = messages.receive().await.ok().flatten().ok_or_else(supervisor_lost)?;
            if protocol != VERSION {
                return Err(Error::version_mismatch("`cloche` executable", protocol));
            }
            transport::send(&mut requests, &spec).await.map_err(|_| supervisor_lost())?;
            drop(spec);
            let mut reports = Vec::new();
            loop {
                match messages.receive().await {
                    Ok(Some(FromSupervisor::Ready(info))) => return Ok((info, reports)),
                    Ok(Some(FromSupervisor::Report(report))) => reports.push(report),
                    Ok(Some(FromSupervisor::Ended(error))) => return Err(error),
                    _ => return Err(supervisor_lost()),
                }
            }
        };
        let (mut info, reports) = match booted.await {
            Ok(booted) => booted,
            Err(error) => {
                supervisor.end().await;
                return Err(error);
            }
        };
        info.notices.extend(notices);
        for notice in &info.notices {
            tracing::warn!("{notice}");
        }
        let connection = Connection::new(Outbox::spawn(requests).0, reports);
        let baseline = Some(baseline).filter(|baseline| !baseline.is_empty());
        let listener = Some(tokio::spawn(connection.clone().listen(messages)));
        Ok(Self {
            info,
            defaults,
            connection,
            contexts: Contexts::default(),
            listener,
            supervisor,
            baseline,
            protected_changes: Vec::new(),
            reach,
            image,
            entrypoint,
            volumes,
            copy,
            review: review.filter(|(_, is_writable)| *is_writable).map(|(review, _)| review),
            change_set: None,
        })
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.connection.end(connection::closed());
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sandbox").field(&self.info).finish()
    }
}

impl Supervisor {
    async fn end(&mut self) {
        if let Some(reap) = self.hang_up() {
            let _ = tokio::task::spawn_blocking(reap).await;
        }
    }

    fn hang_up(&mut self) -> Option<impl FnOnce() + use<>> {
        let process = self.0.take()?;
        process.hang_up();
        Some(move || process.reap(SHUTDOWN_LIMIT))
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        // A thread, as there may be no runtime any more.
        if let Some(reap) = self.hang_up() {
            let _ = std::thread::Builder::new().name("cloche-reaper".into()).spawn(reap);
        }
    }
}
