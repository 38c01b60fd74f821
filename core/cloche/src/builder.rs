use std::ffi::{OsStr, OsString};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::command::Defaults;
use crate::detached::{self, Detached, Inherited};
use crate::images::{self, Chosen, Observer};
use crate::network::Network;
use crate::programs::Reach;
use crate::proxy::ProxyUrl;
use crate::settings::Settings;
use crate::{Engine, Images, Mount, Progress, Result, Sandbox, Secret, SetupStep, Workspace, blocking};

/// A sandbox's settings. With none, it has its image and nothing else: no network, no folder, no
/// variable and no secret of the host's. All are checked by [`create`](Self::create).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SandboxBuilder {
    pub(crate) image: Option<String>,
    pub(crate) entrypoint: Option<Vec<String>>,
    pub(crate) setup: Vec<SetupStep>,
    pub(crate) observer: Option<Observer>,
    pub(crate) disk_mib: Option<u32>,
    pub(crate) engine: Option<Engine>,
    pub(crate) network: Network,
    pub(crate) secrets: Vec<Secret>,
    pub(crate) env: Vec<(String, OsString)>,
    pub(crate) pass_env: Vec<String>,
    pub(crate) workspace: Option<Workspace>,
    pub(crate) mounts: Vec<Mount>,
    pub(crate) policy_file: Option<PathBuf>,
    pub(crate) pids: Option<u32>,
    pub(crate) defaults: Defaults,
    pub(crate) cpus: Option<u32>,
    pub(crate) memory_mib: Option<u32>,
    pub(crate) log: Option<PathBuf>,
    pub(crate) log_size_mib: Option<u32>,
    pub(crate) guest_timeout: Option<Duration>,
    pub(crate) detached: Detached,
    pub(crate) ask: crate::approvals::Ask,
    pub(crate) receipt: Option<PathBuf>,
    pub(crate) snapshot: Option<String>,
    pub(crate) inherited: Inherited,
}

impl SandboxBuilder {
    /// Replaces the image's entry point, in [`Sandbox::image_command`]. It may be empty.
    pub fn entrypoint(mut self, arguments: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.entrypoint = Some(arguments.into_iter().map(Into::into).collect());
        self
    }

    /// Adds a step that prepares the image.
    pub fn setup(mut self, step: SetupStep) -> Self {
        self.setup.push(step);
        self
    }

    /// Calls `observe`, from any thread, while the image is pulled, imported or set up.
    pub fn on_progress(mut self, observe: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.observer = Some(Observer(std::sync::Arc::new(observe)));
        self
    }

    /// The most that the guest can write outside its folders and volumes. A VM with an image has 8 GiB by
    /// default; other sandboxes write to memory.
    pub fn disk_mib(mut self, mebibytes: u32) -> Self {
        self.disk_mib = Some(mebibytes);
        self
    }

    /// The image: an OCI reference, a stored name, `oci:DIR[:TAG]`, or the path of an archive or a
    /// folder. `host` is this machine's `/usr`, on Linux. By default it is `CLOCHE_IMAGE`, else `host`, or Alpine
    /// where there is none.
    pub fn image(mut self, image: impl Into<String>) -> Self {
        self.image = Some(image.into());
        self
    }

    /// The engine. By default it is `CLOCHE_ENGINE`, else `krun` where hardware virtualisation
    /// works, else `qemu`.
    pub fn engine(mut self, engine: Engine) -> Self {
        self.engine = Some(engine);
        self
    }

    /// Allows what a rule matches: `example.com`, `*.example.com:8443`, `GET api.example.com/v1/**`.
    pub fn allow(mut self, rule: impl Into<String>) -> Self {
        self.network.allow.push(rule.into());
        self
    }

    /// Denies what a rule matches, whatever allows it.
    pub fn deny(mut self, rule: impl Into<String>) -> Self {
        self.network.deny.push(rule.into());
        self
    }

    /// Dials `address` for `name`, private or not. It allows nothing.
    pub fn resolve(mut self, name: impl Into<String>, address: impl Into<IpAddr>) -> Self {
        self.network.resolve.push((name.into(), address.into()));
        self
    }

    /// Allows what a [`Preset`](crate::Preset) expands to.
    pub fn preset(mut self, name: impl Into<String>) -> Self {
        self.network.presets.push(name.into());
        self
    }

    /// Whether the gateway reads HTTPS even where no rule or secret needs that. Each request is then
    /// logged, and held to the connection's host.
    pub fn inspect(mut self, inspect: bool) -> Self {
        self.network.inspect = inspect;
        self
    }

    /// Makes a port of the guest's reachable on this machine: `[ADDRESS:]HOSTPORT:GUESTPORT`, by default
    /// on loopback. For host port 0 a free one is chosen, which [`Sandbox::info`] gives.
    pub fn publish(mut self, ports: impl Into<String>) -> Self {
        self.network.ports.push(ports.into());
        self
    }

    /// The company proxy: an `http://`, `socks5://` or `socks5h://` URL, or `none`. By default it is
    /// that of `HTTPS_PROXY`, `HTTP_PROXY` or `ALL_PROXY`.
    pub fn proxy(mut self, url: impl Into<String>) -> Self {
        self.network.proxy = Some(ProxyUrl(url.into().into()));
        self
    }

    /// Adds to the hosts in `NO_PROXY`, which are dialled directly.
    pub fn no_proxy(mut self, hosts: impl Into<String>) -> Self {
        self.network.no_proxy.push(hosts.into());
        self
    }

    /// Adds a secret.
    pub fn secret(mut self, secret: Secret) -> Self {
        self.secrets.push(secret);
        self
    }

    /// Also trusts the CAs in this file for upstream servers, in the gateway and in the guest.
    pub fn upstream_ca(mut self, file: impl Into<PathBuf>) -> Self {
        self.network.upstream_cas.push(file.into());
        self
    }

    /// Sets a variable for every command.
    pub fn env(mut self, name: impl Into<String>, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().into()));
        self
    }

    /// Passes on one of this process's variables, which must be set.
    pub fn pass_env(mut self, name: impl Into<String>) -> Self {
        let name = name.into();
        self.env.retain(|(earlier, _)| *earlier != name);
        self.pass_env.push(name);
        self
    }

    /// Sets the workspace. It keeps what an earlier one hid, and its `write` list if it has none itself.
    pub fn workspace(self, mut workspace: Workspace) -> Self {
        workspace.anchors.extend(self.workspace.iter().flat_map(Workspace::all_anchors));
        self.workspace_in_its_place(workspace)
    }

    /// The same, for a folder that the earlier one's patterns were written for.
    #[doc(hidden)]
    pub fn workspace_in_its_place(mut self, mut workspace: Workspace) -> Self {
        if let Some(earlier) = self.workspace {
            workspace.write = workspace.write.or(earlier.write);
            workspace.hide.extend(earlier.hide);
        }
        self.workspace = Some(workspace);
        self
    }

    /// Gives the guest a folder or a file. Folders in it that are on this process's `PATH` are put
    /// on the guest's.
    pub fn mount(mut self, mount: Mount) -> Self {
        self.mounts.push(mount);
        self
    }

    /// The `USER[:GROUP]`, by name or number, of commands that name none. By default it is root.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.defaults.user = Some(user.into());
        self
    }

    /// The time limit of commands that set none. By default there is none.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.defaults.timeout = Some(timeout);
        self
    }

    /// The number of CPUs. By default a VM has 1, and the process engine no limit.
    pub fn cpus(mut self, cpus: u32) -> Self {
        self.cpus = Some(cpus);
        self
    }

    /// The guest's memory, which also holds the files that it writes outside its folders. By default
    /// a VM has 512 MiB, and the process engine no limit.
    pub fn memory_mib(mut self, mebibytes: u32) -> Self {
        self.memory_mib = Some(mebibytes);
        self
    }

    /// The most processes and threads. Only the process engine can enforce this.
    pub fn pids(mut self, pids: u32) -> Self {
        self.pids = Some(pids);
        self
    }

    /// Appends the gateway's decisions to this file, one JSON object a line.
    pub fn log(mut self, file: impl Into<PathBuf>) -> Self {
        self.log = Some(file.into());
        self
    }

    /// The size at which the log is rotated. By default 32 MiB.
    pub fn log_size_mib(mut self, mebibytes: u32) -> Self {
        self.log_size_mib = Some(mebibytes);
        self
    }

    /// How long the guest may take to boot, to answer, or to end a killed command, before the
    /// sandbox is ended. By default 30 seconds.
    pub fn guest_timeout(mut self, timeout: Duration) -> Self {
        self.guest_timeout = Some(timeout);
        self
    }

    /// Checks the settings, boots the guest, and returns once it can run commands.
    #[tracing::instrument(skip_all)]
    pub async fn create(mut self) -> Result<Sandbox> {
        self.detached.check()?;
        if self.image.is_none() && self.snapshot.is_none() {
            self.image = images::default()?;
        }
        if let Some(name) = self.snapshot.clone() {
            return boxed(|| crate::snapshots::create_from(name, self)).await;
        } else if !cfg!(target_os = "linux") {
            return boxed(|| self.create_without_host_image()).await;
        }
        self.create_as_it_is().await
    }

    pub(crate) async fn create_as_it_is(self) -> Result<Sandbox> {
        if self.detached.is_on {
            return boxed(|| detached::create(self, None)).await;
        } else if self.image.is_none() {
            // In one task, as a second would often start another thread.
            return Sandbox::start(blocking(|| self.into_settings()?.on_image(None)).await??).await;
        }
        let (settings, image) = boxed(|| self.prepare()).await?;
        Sandbox::start(blocking(|| settings.on_image(image)).await??).await
    }

    /// Checks the settings, and gets the image ready.
    pub(crate) async fn prepare(self) -> Result<(Settings, Option<Chosen>)> {
        let task = self.clone();
        let settings = blocking(|| self.into_settings()).await??;
        let Some(source) = task.image.clone().filter(|image| image != images::HOST) else {
            return Ok((settings, None));
        };
        let images = Images { network: task.network.clone(), observer: task.observer.clone() };
        let reach = settings.reach.clone();
        let mut image = blocking(move || images.get(&source, &reach)).await??;
        for step in &task.setup {
            image = step.apply(image, &task, &settings).await?;
        }
        Ok((settings, Some(image)))
    }

    /// For a setup step of the task that has this `reach`.
    pub(crate) async fn create_on(self, image: Chosen, reach: Reach) -> Result<Sandbox> {
        Sandbox::start(blocking(|| self.into_settings_for(Some(reach))?.on_image(Some(image))).await??).await
    }
}

/// Makes a large future outside its caller's frame, each page of which is touched whether or not it is needed.
#[inline(never)]
fn boxed<F: Future>(make: impl FnOnce() -> F) -> std::pin::Pin<Box<F>> {
    Box::pin(make())
}
