//! Setup steps: each runs once, in a sandbox of its own, and what it leaves becomes an image.

mod inputs;
mod result;

use std::collections::VecDeque;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cloche_image::Config;
use cloche_policy::printable;

use self::inputs::Inputs;
use crate::command::{Defaults, checked_timeout};
use crate::images::{Chosen, Images, Observer, Progress, scratch_file};
use crate::network::Network;
use crate::settings::Settings;
use crate::{
    Command, Engine, Error, ErrorCode, Event, Result, Sandbox, SandboxBuilder, blocking, quoted, sha256,
};

/// The results are stored under names that begin so.
pub(crate) const PREFIX: &str = "cloche-setup:";
const TAIL: usize = 4000;
/// For a step that sets none, and for reading its result.
const TIMEOUT: Duration = Duration::from_secs(3600);

/// A shell command that prepares the image, with network rules of its own. It runs as root, once; after
/// that its result is used.
#[derive(Clone, Debug)]
#[must_use]
pub struct SetupStep {
    pub(crate) script: String,
    pub(crate) files: Vec<PathBuf>,
    pub(crate) network: Network,
    pub(crate) pass_env: Vec<String>,
    /// In place of the task's variables, so that it does not run again when those change.
    pub(crate) own_env: Option<Vec<(String, OsString)>>,
    pub(crate) timeout: Option<Duration>,
}

impl SetupStep {
    /// A step that runs `sh -ec SCRIPT`, with no network.
    pub fn new(script: impl Into<String>) -> Self {
        Self {
            script: script.into(),
            files: Vec::new(),
            network: Network::default(),
            pass_env: Vec::new(),
            own_env: None,
            timeout: None,
        }
    }

    /// Copies a file into the step's working directory. An executable one stays so. When it changes, the step runs again.
    pub fn file(mut self, path: impl Into<PathBuf>) -> Self {
        self.files.push(path.into());
        self
    }

    /// Allows what a rule matches, during this step alone.
    pub fn allow(mut self, rule: impl Into<String>) -> Self {
        self.network.allow.push(rule.into());
        self
    }

    /// Allows what a preset expands to, during this step alone.
    pub fn preset(mut self, name: impl Into<String>) -> Self {
        self.network.presets.push(name.into());
        self
    }

    /// Passes on one of this process's variables, which must be set. When its value changes, the step
    /// runs again. A step gets none of those that the task passes on.
    pub fn pass_env(mut self, name: impl Into<String>) -> Self {
        self.pass_env.push(name.into());
        self
    }

    /// After this long, the step fails. By default it has an hour.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Gives the image with this step done. `task` is the sandbox that it is for, and `settings` its checked form.
    pub(crate) async fn apply(
        &self,
        base: Chosen,
        task: &SandboxBuilder,
        settings: &Settings,
    ) -> Result<Chosen> {
        let Settings { spec, reach, .. } = settings;
        self.timeout.map(checked_timeout).transpose()?;
        let env = self.own_env.as_ref().unwrap_or(&task.env).clone();
        let (step, id, engine) = (self.clone(), base.files.id().to_owned(), spec.engine);
        let (inputs, name, stored) = blocking(move || {
            let inputs = Inputs::read(&step, env)?;
            let name = step.result_name(&id, engine, &inputs);
            Ok::<_, Error>((inputs, name, crate::images::store()?.list()?))
        })
        .await??;
        inputs.refuse_exposure(&spec.gateway.secrets)?;
        if !stored.iter().any(|image| image.name.as_ref() == Some(&name)) {
            if let Some(observer) = &task.observer {
                observer.0(Progress { step: format!("setup {}", self.label()), done: 0, total: None });
            }
            let builder = SandboxBuilder { env: inputs.env.clone(), ..self.sandbox(task) };
            let sandbox = builder.create_on(base.clone(), reach.clone()).await?;
            self.run(&sandbox, inputs).await?;
            let size =
                stored.iter().find(|image| image.id.ends_with(base.files.id())).map_or(0, |image| image.size);
            store(sandbox, name.clone(), result::room(size, task.disk_mib), task.observer.clone())
                .await
                .map_err(|error| {
                    let message =
                        format!("cannot keep the result of the setup step {}: {error}", self.label());
                    Error::new(error.code(), message, error.hint())
                        .with_console(error.console().unwrap_or_default().into())
                })?;
        }
        let Chosen { files, config } =
            blocking(move || Images::default().get(&name, &Default::default())).await??;
        Ok(Chosen { files, config: Config { passwd: config.passwd, group: config.group, ..base.config } })
    }

    fn result_name(&self, image: &str, engine: Option<Engine>, inputs: &Inputs) -> String {
        let Network { allow, deny, presets, resolve, .. } = &self.network;
        // The process engine has one user, so what it makes has lost its owners.
        let key = (image, engine == Some(Engine::Process), allow, deny, presets, resolve, inputs);
        format!("{PREFIX}{:.32}", sha256(&format!("{key:?}")))
    }

    fn label(&self) -> String {
        quoted(self.script.lines().next().unwrap_or_default().chars().take(60).collect::<String>())
    }

    async fn run(&self, sandbox: &Sandbox, inputs: Inputs) -> Result<()> {
        let (label, timeout) = (self.label(), self.timeout.unwrap_or(TIMEOUT));
        for (name, file) in inputs.files {
            sandbox.files().write(&name, file.contents).await?;
            if file.is_executable {
                sandbox.files().make_executable(name).await?;
            }
        }
        let started = sandbox
            .spawn(Command::new(["sh", "-ec", &self.script]).timeout(timeout))
            .await
            .map_err(|error| match error.code() {
                ErrorCode::CommandNotFound => Error::new(
                    ErrorCode::SetupFailed,
                    format!("the setup step {label} needs `sh`, which the image lacks"),
                    "use an image with a shell",
                ),
                _ => error,
            });
        let (mut process, mut tail) = (started?, VecDeque::new());
        let status = loop {
            match process.next().await? {
                Event::Stdout(words) | Event::Stderr(words) => tail.extend(words),
                Event::Exited(status) => break status,
            }
            tail.drain(..tail.len().saturating_sub(TAIL));
        };
        if !status.success() {
            let lines: Vec<_> = tail
                .make_contiguous()
                .trim_ascii()
                .split(|byte| *byte == b'\n')
                .map(|line| printable(line, 300))
                .collect();
            let hint = match sandbox.denials().first() {
                Some(denial) => {
                    format!("the gateway denied {denial}; a step reaches only what its own `network` allows")
                }
                None if status.timed_out() => "give the step a longer `timeout`".into(),
                None => "mend the step; nothing of it was kept".into(),
            };
            let message = match status.timed_out() {
                true => {
                    format!("the setup step {label} took more than {}", humantime::format_duration(timeout))
                }
                false => format!("the setup step {label} ended with status {}", status.code()),
            };
            return Err(Error::new(ErrorCode::SetupFailed, message, hint).with_console(lines.join("\n")));
        }
        Ok(())
    }

    /// It has the task's limits, denies and ways to reach hosts, but no folder, secret or allow of its.
    pub(crate) fn sandbox(&self, task: &SandboxBuilder) -> SandboxBuilder {
        let (own, shared) = (self.network.clone(), task.network.clone());
        let network = Network {
            deny: [own.deny, shared.deny].concat(),
            resolve: [own.resolve, shared.resolve].concat(),
            upstream_cas: [own.upstream_cas, shared.upstream_cas].concat(),
            no_proxy: [own.no_proxy, shared.no_proxy].concat(),
            proxy: own.proxy.or(shared.proxy),
            ..own
        };
        let SandboxBuilder { engine, cpus, memory_mib, disk_mib, pids, guest_timeout, log_size_mib, .. } =
            *task;
        let (log, defaults) =
            (task.log.clone(), Defaults { user: Some("0".into()), timeout: Some(TIMEOUT), directory: None });
        SandboxBuilder {
            engine,
            cpus,
            memory_mib,
            disk_mib,
            pids,
            guest_timeout,
            log_size_mib,
            network,
            log,
            defaults,
            ..SandboxBuilder::default()
        }
    }
}

/// Ends the step's sandbox, and keeps its root as the image `name`.
async fn store(mut sandbox: Sandbox, name: String, room: u64, observer: Option<Observer>) -> Result<()> {
    let archive = scratch_file()?;
    let save = move |stream| result::save(stream, archive.as_file(), room).map(|()| archive);
    let archive = sandbox.files().archive_root(save).await??;
    // On Windows its lock would keep the import from reading it.
    let file = archive.as_file();
    file.unlock()
        .and_then(|()| file.lock_shared())
        .map_err(|error| Error::io("keep the step's result", error))?;
    sandbox.close().await?;
    // The temporary file's name means nothing to the user.
    let observer = observer.map(|observer| {
        Observer(Arc::new(move |progress| {
            observer.0(Progress { step: "storing the step's result".into(), ..progress })
        }))
    });
    let images = Images { network: Network::default(), observer };
    blocking(move || images.import(&archive.path().to_string_lossy(), Some(&name)).map(drop)).await?
}
