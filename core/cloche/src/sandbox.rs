use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cloche_image::Config;
use cloche_platform::detached::Line;
use cloche_platform::supervisor;
use cloche_protocol::control::SUPERVISOR_ARGUMENT;
use cloche_protocol::detached::Question;
use cloche_workspace::Baseline;
use cloche_workspace::review::{ChangeSet, Copy, Review};
use tokio::task::JoinHandle;

use crate::code::Contexts;
use crate::command::Defaults;
use crate::connection::{self, Connection};
use crate::detached::{Place, Record};
use crate::images::Chosen;
use crate::link::{Link, supervisor_command};
use crate::programs::Reach;
use crate::receipt::Receipt;
use crate::review::UnderReview;
use crate::settings::Settings;
use crate::volumes::Lease;
use crate::{
    Code, CodeResult, Command, Decisions, Denial, Error, ErrorCode, Files, Language, Output, Process,
    ProtectedChange, Result, SandboxBuilder, SandboxInfo, Warning, blocking,
};

/// How long a supervisor gets to end by itself before it is killed.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(10);

/// A running guest. Dropping it ends the guest and its commands, and leaves nothing behind; unless it is
/// [detached](SandboxBuilder::detach), when only the commands that this handle started end.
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
    secret_files: Mutex<Vec<PathBuf>>,
    /// It is only held, as are the volumes.
    image: Option<Chosen>,
    config: Option<Config>,
    entrypoint: Option<Vec<String>>,
    volumes: Vec<Lease>,
    /// A read-only copy is only held.
    copy: Option<Copy>,
    review: Option<Review>,
    change_set: Option<ChangeSet>,
    /// From when a close takes up the review or the baseline, until it is done.
    is_taking_stock: bool,
    /// A detached sandbox's folder, and the link to it until that is closed.
    place: Option<Place>,
    line: Option<Line>,
    /// Until it is closed: its snapshot, its place in a pool.
    held: Vec<Box<dyn Send + Sync>>,
    receipt: Option<Receipt>,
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
        command.background.iter().try_for_each(|_| self.need_detached())?;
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
        let config = self.config.as_ref();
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

    /// The time limit of commands that set none.
    pub fn timeout(&self) -> Option<Duration> {
        self.defaults.timeout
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
    /// if the sandbox had failed. Closing it again does nothing more. A detached sandbox is only disconnected from.
    ///
    /// Cancelling it may lose the changes. The next call then ends the sandbox at once, and fails with `Cancelled`.
    #[tracing::instrument(skip_all, fields(sandbox = self.info.id))]
    pub async fn close(&mut self) -> Result<()> {
        // Before the commands that collect its commits.
        let exit_status = self.connection.last_status();
        let outcome = self.end().await;
        let written =
            self.receipt.take().map_or(Ok(()), |receipt| receipt.write(self, exit_status, &outcome));
        outcome.and(written)
    }

    async fn end(&mut self) -> Result<()> {
        let mut collected = if self.is_taking_stock { Err(cut_short()) } else { Ok(()) };
        self.is_taking_stock |= self.review.is_some() || self.baseline.is_some();
        if let Some((review, copy)) = self.review.take().and_then(|review| Some((review, self.copy.take()?)))
        {
            let set;
            (set, collected) = UnderReview { review, copy, earlier: Vec::new() }
                .collect(self, self.info.id.clone(), true)
                .await;
            self.change_set = set;
        }
        if let Some(_line) = self.line.take() {
            // Its answer says that all before it has arrived.
            let _ = tokio::time::timeout(SHUTDOWN_LIMIT, self.connection.ask(Question::Processes)).await;
            self.connection.end(connection::closed());
        }
        self.connection.end(connection::closed());
        self.supervisor.end().await;
        if let Some(listener) = self.listener.take() {
            let _ = listener.await;
        }
        (self.image, self.volumes, self.copy, self.held) = Default::default();
        if let Some(baseline) = self.baseline.take() {
            self.protected_changes = blocking(move || baseline.changes()).await?;
        }
        self.is_taking_stock = false;
        Some(self.connection.why_ended())
            .filter(|cause| cause.code() != ErrorCode::Closed)
            .map_or(collected, Err)
    }

    pub(crate) fn reach(&self) -> &Reach {
        &self.reach
    }

    pub(crate) fn secret_files(&self) -> MutexGuard<'_, Vec<PathBuf>> {
        self.secret_files.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn connection(&self) -> &Arc<Connection> {
        &self.connection
    }

    pub(crate) fn hold(&mut self, thing: impl Send + Sync + 'static) {
        self.held.push(Box::new(thing));
    }

    pub(crate) fn add_notices(&mut self, notices: Vec<String>) {
        notices.iter().for_each(|notice| tracing::warn!("{notice}"));
        self.info.notices.extend(notices);
    }

    pub(crate) fn place(&self) -> Option<&Place> {
        self.place.as_ref()
    }

    pub(crate) async fn on_line(
        link: Link,
        line: Line,
        place: Place,
        record: &Record,
        notices: Vec<String>,
    ) -> Result<Self> {
        let (user, directory) = (record.user.clone(), record.directory.clone().map(Into::into));
        let mut sandbox = Self::on(link, notices).await?;
        sandbox.defaults = Defaults { user, directory, timeout: record.settings.timeout };
        sandbox.reach = Reach { readable: record.readable.clone(), writable: record.writable.clone() };
        sandbox.secret_files().extend(record.settings.builder().secret_files().cloned());
        sandbox.config = record.image.clone().map(|(_, config)| config);
        sandbox.entrypoint = record.settings.entrypoint.clone();
        (sandbox.info.name, sandbox.place, sandbox.line) =
            (Some(place.name.clone()), Some(place), Some(line));
        Ok(sandbox)
    }

    pub(crate) async fn start(mut settings: Settings) -> Result<Self> {
        let receipt = settings.receipt.take().map(|receipt| receipt.of(&settings));
        let Settings {
            spec,
            log,
            defaults,
            baseline,
            reach,
            secret_files,
            notices,
            image,
            config,
            entrypoint,
            volumes,
            review,
            copy,
            receipt: _,
        } = settings;
        let command = supervisor_command(&spec.runtime, SUPERVISOR_ARGUMENT);
        let (process, control) = supervisor::Process::spawn(command, log)
            .map_err(|error| Error::io("start the supervisor", error))?;
        let mut supervisor = Supervisor(Some(process));
        let booted = async {
            let mut link = Link::greet(control).await?;
            link.send(&spec).await?;
            drop(spec);
            Self::on(link, notices).await
        };
        let mut sandbox = match booted.await {
            Ok(booted) => booted,
            Err(error) => {
                supervisor.end().await;
                return Err(error);
            }
        };
        (sandbox.config, sandbox.receipt, sandbox.secret_files) = (config, receipt, secret_files.into());
        sandbox.baseline = Some(baseline).filter(|baseline| !baseline.is_empty());
        sandbox.review = review.filter(|(_, is_writable)| *is_writable).map(|(review, _)| review);
        (sandbox.supervisor, sandbox.defaults, sandbox.reach) = (supervisor, defaults, reach);
        (sandbox.image, sandbox.entrypoint, sandbox.volumes, sandbox.copy) =
            (image, entrypoint, volumes, copy);
        Ok(sandbox)
    }

    async fn on(link: Link, notices: Vec<String>) -> Result<Self> {
        let (mut info, connection, listener) = link.into_ready().await?;
        info.notices.extend(notices);
        for notice in &info.notices {
            tracing::warn!("{notice}");
        }
        let (defaults, contexts, baseline, protected_changes, reach, image, config) = Default::default();
        let (entrypoint, volumes, copy, review, change_set, place, line, held) = Default::default();
        Ok(Self {
            info,
            defaults,
            connection,
            contexts,
            listener: Some(listener),
            supervisor: Supervisor(None),
            baseline,
            protected_changes,
            reach,
            secret_files: Mutex::default(),
            image,
            config,
            entrypoint,
            volumes,
            copy,
            review,
            change_set,
            is_taking_stock: false,
            place,
            line,
            held,
            receipt: None,
        })
    }
}

fn cut_short() -> Error {
    Error::new(
        ErrorCode::Cancelled,
        "closing the sandbox was cut short, so changes to its folders may be neither kept nor checked",
        "`cloche changes ls` lists those that were kept",
    )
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
