//! Setup steps: each runs once, in a sandbox of its own, and what it leaves becomes an image.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};

use cloche_image::{Config, Store};
use cloche_policy::printable;
use ring::digest::{Context, SHA256};

use crate::command::Defaults;
use crate::images::{Chosen, Images, Progress, scratch_file};
use crate::network::Network;
use crate::{Command, Engine, Error, ErrorCode, Event, Result, SandboxBuilder, blocking, invalid, quoted};

/// The results are stored under names that begin so.
pub(crate) const PREFIX: &str = "cloche-setup:";
const TAIL: usize = 4000;

/// A shell command that prepares the image, with network rules of its own. It runs as root, once; after
/// that its result is used.
#[derive(Clone, Debug)]
#[must_use]
pub struct SetupStep {
    pub(crate) script: String,
    pub(crate) files: Vec<PathBuf>,
    pub(crate) network: Network,
}

impl SetupStep {
    /// A step that runs `sh -ec SCRIPT`, with no network.
    pub fn new(script: impl Into<String>) -> Self {
        Self { script: script.into(), files: Vec::new(), network: Network::default() }
    }

    /// Copies a file into the step's working directory. When its contents change, the step runs again.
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

    /// Gives the image with this step done. `task` is the sandbox that it is for.
    pub(crate) async fn apply(
        &self,
        base: Chosen,
        task: &SandboxBuilder,
        engine: Option<Engine>,
    ) -> Result<Chosen> {
        let (step, env, id) = (self.clone(), format!("{:?}", task.env), base.files.id().to_owned());
        let (inputs, name, is_done) = blocking(move || {
            let inputs = read_inputs(&step.files)?;
            // The process engine has one user, so what it makes has lost its owners.
            let Network { allow, deny, presets, resolve, .. } = &step.network;
            let mut key = Context::new(&SHA256);
            key.update(
                format!(
                    "{:?}",
                    (
                        id,
                        engine == Some(Engine::Process),
                        &step.script,
                        env,
                        allow,
                        deny,
                        presets,
                        resolve,
                        &inputs
                    )
                )
                .as_bytes(),
            );
            let name = key.finish().as_ref()[..16]
                .iter()
                .fold(PREFIX.to_owned(), |name, byte| format!("{name}{byte:02x}"));
            let is_done = Store::open()?.list()?.iter().any(|image| image.name.as_ref() == Some(&name));
            Ok::<_, Error>((inputs, name, is_done))
        })
        .await??;
        let images = Images { network: Network::default(), observer: task.observer.clone() };
        let archive = if is_done { None } else { Some(self.run(&base, task, inputs).await?) };
        let Chosen { files, config } = blocking(move || {
            archive
                .map(|archive| images.import(&archive.path().to_string_lossy(), Some(&name)))
                .transpose()?;
            images.get(&name)
        })
        .await??;
        Ok(Chosen { files, config: Config { passwd: config.passwd, group: config.group, ..base.config } })
    }

    async fn run(
        &self,
        base: &Chosen,
        task: &SandboxBuilder,
        inputs: BTreeMap<String, Vec<u8>>,
    ) -> Result<tempfile::NamedTempFile> {
        let label =
            quoted(self.script.lines().next().unwrap_or_default().chars().take(60).collect::<String>());
        if let Some(observer) = &task.observer {
            observer.0(Progress { step: format!("setup {label}"), done: 0, total: None });
        }
        let mut sandbox = self.sandbox(task).create_on(base.clone()).await?;
        for (name, contents) in inputs {
            sandbox.files().write(name, contents).await?;
        }
        let started = sandbox.spawn(Command::new(["sh", "-ec", &self.script])).await.map_err(|error| {
            match error.code() {
                ErrorCode::CommandNotFound => Error::new(
                    ErrorCode::SetupFailed,
                    format!("the setup step {label} needs `sh`, which the image lacks"),
                    "use an image with a shell",
                ),
                _ => error,
            }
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
                None => "mend the step; nothing of it was kept".into(),
            };
            let message = format!("the setup step {label} ended with status {}", status.code());
            return Err(Error::new(ErrorCode::SetupFailed, message, hint).with_console(lines.join("\n")));
        }
        let archive = scratch_file()?;
        let sink =
            archive.as_file().try_clone().map_err(|error| Error::io("write a temporary file", error))?;
        sandbox.files().archive_root(tokio::fs::File::from_std(sink)).await?;
        sandbox.close().await.map(|()| archive)
    }

    /// It has the task's limits, variables, denies and ways to reach hosts, but no folder, secret or allow of its.
    fn sandbox(&self, task: &SandboxBuilder) -> SandboxBuilder {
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
        let (env, log, defaults) =
            (task.env.clone(), task.log.clone(), Defaults { user: Some("0".into()), ..Defaults::default() });
        SandboxBuilder {
            engine,
            cpus,
            memory_mib,
            disk_mib,
            pids,
            guest_timeout,
            log_size_mib,
            network,
            env,
            log,
            defaults,
            ..SandboxBuilder::default()
        }
    }
}

/// Each one's name in the guest, and its contents.
fn read_inputs(paths: &[PathBuf]) -> Result<BTreeMap<String, Vec<u8>>> {
    let mut inputs = BTreeMap::new();
    for path in paths {
        let refuse =
            |why: &str, hint| Err(invalid(format!("the setup step's file {} {why}", quoted(path)), hint));
        // A guest may have made a link on the way, to have a file of the host's copied in. It cannot have in `/`.
        if cloche_workspace::links_to(path).iter().any(|link| link.parent() != Some(Path::new("/"))) {
            return refuse("is a link, or is reached through one", "name the file that it leads to");
        }
        if path.exists() && !path.is_file() {
            return refuse("is no ordinary file", "name each file that the step needs");
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy().into();
        if inputs.insert(name, crate::read_up_to(path, "the setup step's file", 16)?).is_some() {
            return refuse("has the same name as another", "rename one, or give each a step of its own");
        }
    }
    Ok(inputs)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_file_is_refused_behind_a_link_or_under_a_taken_name() {
        let site = tempfile::tempdir().unwrap();
        let root = site.path().canonicalize().unwrap();
        std::fs::create_dir(root.join("real")).unwrap();
        std::fs::write(root.join("real/list"), "x").unwrap();
        std::os::unix::fs::symlink("real", root.join("link")).unwrap();
        let read = |paths: &[&str]| {
            super::read_inputs(&paths.iter().map(|path| root.join(path)).collect::<Vec<_>>())
        };
        assert_eq!(read(&["real/list"]).unwrap()["list"], b"x");
        for (paths, why) in
            [(&["link/list"][..], "a link"), (&["real"], "no ordinary"), (&["real/list"; 2], "same name")]
        {
            assert!(read(paths).unwrap_err().to_string().contains(why));
        }
    }
}
