//! A sandbox's options, and the builder that they describe.

use std::collections::BTreeMap;
use std::net::IpAddr;

use cloche::{Engine, Place, Placeholder, PolicyFile, Result, SandboxBuilder};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::invalid;
use crate::wire::{Duration, Hidden, Path, Short, mebibytes, of_option};

/// A sandbox's settings. With none, it has its image and nothing else: no network, no folder, no
/// variable and no secret of the host's.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Options {
    /// A policy file. The other options add to it.
    file: Option<Path>,
    /// An OCI reference, a stored name, `oci:DIR[:TAG]`, an archive or a folder. By default `CLOCHE_IMAGE`,
    /// else on Linux `host`, this machine's `/usr`, and elsewhere Alpine.
    image: Option<String>,
    /// Replaces the image's entry point, in `image_command`. It may be empty.
    entrypoint: Option<Vec<String>>,
    /// Steps that prepare the image, once.
    setup: Option<Vec<Short<SetupStep>>>,
    /// By default `CLOCHE_ENGINE`, else `krun` where hardware virtualisation works, else `qemu`.
    engine: Option<Engine>,
    /// Rules such as `example.com`, `*.example.com:8443` or `GET api.example.com/v1/**`; or the long form,
    /// as a line of YAML or JSON: `{rule: example.com/app.git, git: {}}`.
    allow: Option<Vec<String>>,
    /// Rules that deny, whatever allows.
    deny: Option<Vec<String>>,
    /// Allows downloads from the hosts that your `pip`, `npm`, `cargo`, `go` or `apt` uses.
    presets: Option<Vec<String>>,
    /// Reads and logs every HTTPS request, even where no rule or secret needs that.
    inspect: Option<bool>,
    /// The address to dial for each name, private or not. It allows nothing.
    resolve: Option<BTreeMap<String, IpAddr>>,
    /// Files of CAs to trust for upstream servers too.
    upstream_ca: Option<Vec<Path>>,
    /// Ports to publish, as `[ADDRESS:]HOSTPORT:GUESTPORT`. For host port 0, `info` gives the one chosen.
    ports: Option<Vec<String>>,
    /// The company proxy's URL, or `none`. By default that of `HTTPS_PROXY`, `HTTP_PROXY` or `ALL_PROXY`.
    proxy: Option<Hidden>,
    /// Hosts to dial directly, as well as those in `NO_PROXY`.
    no_proxy: Option<Vec<String>>,
    /// Credentials that the guest can use but never read. The short form is `NAME@HOST[:PORT][,HOST]`.
    secrets: Option<Vec<Short<Secret>>>,
    /// Variables for every command.
    env: Option<BTreeMap<String, String>>,
    /// Variables of this process's to pass on. Each must be set.
    pass_env: Option<Vec<String>>,
    /// The folder to work in, at the same path. The short form is `DIR[:review|rw|ro]`.
    workspace: Option<Short<Workspace>>,
    /// Folders, files and volumes. The short form is `HOST[:GUEST][:ro|rw]`.
    mounts: Option<Vec<Short<Mount>>>,
    /// The `USER[:GROUP]` of commands that name none. By default the image's.
    user: Option<String>,
    /// The time limit of commands that set none.
    timeout: Option<Duration>,
    /// How long the guest may take to boot or to answer. By default 30 seconds.
    guest_timeout: Option<Duration>,
    /// By default a VM has 1, and the process engine no limit.
    cpus: Option<u32>,
    /// Such as `512M`, a VM's default.
    #[serde(default, deserialize_with = "crate::wire::size")]
    #[schemars(with = "Option<String>", skip_serializing_if = "Option::is_none")]
    memory: Option<String>,
    /// The most that the guest can write outside its folders, such as `4G`.
    #[serde(default, deserialize_with = "crate::wire::size")]
    #[schemars(with = "Option<String>", skip_serializing_if = "Option::is_none")]
    disk: Option<String>,
    /// The most processes and threads. Only the process engine can enforce this.
    pids: Option<u32>,
    /// Appends the gateway's decisions to this file.
    log: Option<Path>,
    /// The size at which the log is rotated. By default `32M`.
    #[serde(default, deserialize_with = "crate::wire::size")]
    #[schemars(with = "Option<String>", skip_serializing_if = "Option::is_none")]
    log_size: Option<String>,
    /// Lets a request that no rule covers wait for an answer, instead of being denied at once.
    ask: Option<bool>,
    /// Lets each inspected request that a rule allows wait for an answer too, which may veto it.
    vet: Option<bool>,
    /// How long such a request waits before it is denied. By default a minute.
    ask_timeout: Option<Duration>,
    /// Writes a receipt of the run to this file, as JSON, when the sandbox is closed.
    receipt: Option<Path>,
    /// A snapshot to start from. The sandbox has the settings of the one that was saved, and these add to them.
    from_snapshot: Option<String>,
    /// Makes it outlive this process, with a disk that outlasts a stop. Closing it then only disconnects.
    detach: Option<bool>,
    /// A detached sandbox's name. By default it is its id.
    name: Option<String>,
    /// Labels a detached sandbox, for listings.
    labels: Option<BTreeMap<String, String>>,
    /// Stops a detached sandbox once no command or background process has run for this long.
    idle_timeout: Option<Duration>,
    /// Stops a detached sandbox this long after each start.
    max_age: Option<Duration>,
    /// What a detached sandbox runs at each start, after the image's entry point, as the background process `main`.
    main_command: Option<Vec<String>>,
}

/// A credential that the guest can use but never read. Give at most one of `value`, `env`, `file`, `command`,
/// `store` and `oauth`; with none, its value is the variable of its name, else the store's.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Secret {
    /// The guest's variable that holds the placeholder.
    name: String,
    /// Each `HOST[:PORT]` that it may be sent to. That allows the host, unless an allow rule matches its name.
    hosts: Vec<String>,
    /// The value itself.
    value: Option<Hidden>,
    /// A variable of this process's.
    env: Option<String>,
    /// A file, read once.
    file: Option<Path>,
    /// A program on the host that prints the value.
    command: Option<Vec<String>>,
    /// A name in the store.
    store: Option<String>,
    /// The URL of an OAuth token endpoint. The gateway keeps the tokens that it issues to the guest.
    oauth: Option<String>,
    /// How long a command's value lasts. By default five minutes.
    ttl: Option<Duration>,
    /// The parts of a request that may carry it. By default the headers.
    places: Option<Vec<Place>>,
    /// Lets only these headers carry it.
    headers: Option<Vec<String>>,
    /// Makes the placeholder as long as the value, and in its alphabet.
    placeholder_shaped: Option<bool>,
    /// The same, after this prefix of the value.
    placeholder_prefix: Option<String>,
    /// Also writes the placeholder to this file in the guest.
    placeholder_file: Option<String>,
}

/// The folder that the guest works in.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Workspace {
    /// It has the same path in the guest.
    path: Path,
    /// By default `review`.
    mode: Option<WorkspaceMode>,
    /// Makes only these paths writable. With an empty list, none is.
    write: Option<Vec<String>>,
    /// Leaves out of the copy what these patterns match, as in `.gitignore`.
    hide: Option<Vec<String>>,
}

/// How the guest gets a workspace.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum WorkspaceMode {
    /// A copy, whose changes wait for `apply`.
    Review,
    /// Your folder, live.
    Rw,
    /// A copy that cannot be changed.
    Ro,
}

/// A host folder or file, or a volume, that the guest sees live.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Mount {
    /// A path on this machine.
    host: Option<Path>,
    /// Or else a volume's name.
    volume: Option<String>,
    /// An absolute path. By default the same as `host`.
    guest: Option<String>,
    /// Lets the guest change it, but for the protected paths.
    writable: Option<bool>,
}

/// A shell command that prepares the image. It runs as root, once; after that its result is used.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SetupStep {
    /// A script for `sh -ec`.
    run: String,
    /// Files to copy into its working directory. When one changes, the step runs again.
    files: Option<Vec<Path>>,
    /// Rules for this step alone.
    allow: Option<Vec<String>>,
    /// Presets for this step alone.
    presets: Option<Vec<String>>,
    /// Variables of this process's to pass on to it. When one changes, the step runs again.
    pass_env: Option<Vec<String>>,
    /// After this long, the step fails. By default it has an hour.
    timeout: Option<Duration>,
}

impl Options {
    /// It reads the policy file, and so may block.
    pub fn into_builder(self) -> Result<SandboxBuilder> {
        let file = self.file.map(|path| PolicyFile::load(path.0)).transpose()?;
        let mut builder = file.map_or_else(SandboxBuilder::default, PolicyFile::into_builder);
        builder = self.image.into_iter().fold(builder, SandboxBuilder::image);
        builder = self.entrypoint.into_iter().fold(builder, SandboxBuilder::entrypoint);
        builder = self.engine.into_iter().fold(builder, SandboxBuilder::engine);
        builder = each(self.allow).fold(builder, SandboxBuilder::allow);
        builder = each(self.deny).fold(builder, SandboxBuilder::deny);
        builder = each(self.presets).fold(builder, SandboxBuilder::preset);
        // As with the flag, `false` does not undo what a policy file asks for.
        builder = self.inspect.into_iter().filter(|is_on| *is_on).fold(builder, SandboxBuilder::inspect);
        builder = each(self.resolve).fold(builder, |builder, (name, address)| builder.resolve(name, address));
        builder = each(self.upstream_ca).map(|path| path.0).fold(builder, SandboxBuilder::upstream_ca);
        builder = each(self.ports).fold(builder, SandboxBuilder::publish);
        builder = self.proxy.into_iter().map(|url| url.0).fold(builder, SandboxBuilder::proxy);
        builder = each(self.no_proxy).fold(builder, SandboxBuilder::no_proxy);
        builder = each(self.pass_env).fold(builder, SandboxBuilder::pass_env);
        builder = each(self.env).fold(builder, |builder, (name, value)| builder.env(name, value));
        builder = self.user.into_iter().fold(builder, SandboxBuilder::user);
        builder = self.cpus.into_iter().fold(builder, SandboxBuilder::cpus);
        builder = self.pids.into_iter().fold(builder, SandboxBuilder::pids);
        builder = self.log.into_iter().map(|path| path.0).fold(builder, SandboxBuilder::log);
        for step in each(self.setup) {
            builder = builder.setup(step.into_step()?);
        }
        builder = self.from_snapshot.into_iter().fold(builder, SandboxBuilder::from_snapshot);
        builder = self.detach.into_iter().fold(builder, SandboxBuilder::detach);
        builder = self.name.into_iter().fold(builder, SandboxBuilder::name);
        builder = each(self.labels).fold(builder, |builder, (key, value)| builder.label(key, value));
        builder = self.main_command.into_iter().fold(builder, SandboxBuilder::main_command);
        builder = self.ask.into_iter().filter(|is_on| *is_on).fold(builder, SandboxBuilder::ask);
        builder = self.vet.into_iter().filter(|is_on| *is_on).fold(builder, SandboxBuilder::vet);
        builder = self.receipt.into_iter().map(|path| path.0).fold(builder, SandboxBuilder::receipt);
        if let Some(time) = self.ask_timeout {
            builder = builder.ask_timeout(time.parse("ask_timeout")?);
        }
        if let Some(time) = self.idle_timeout {
            builder = builder.idle_timeout(time.parse("idle_timeout")?);
        }
        if let Some(time) = self.max_age {
            builder = builder.max_age(time.parse("max_age")?);
        }
        for secret in each(self.secrets) {
            builder = builder.secret(secret.into_secret()?);
        }
        for mount in each(self.mounts) {
            builder = builder.mount(of_option("mounts", mount.into_mount())?);
        }
        if let Some(workspace) = self.workspace {
            builder = builder.workspace(workspace.into_workspace()?);
        }
        if let Some(time) = self.timeout {
            builder = builder.timeout(time.parse("timeout")?);
        }
        if let Some(time) = self.guest_timeout {
            builder = builder.guest_timeout(time.parse("guest_timeout")?);
        }
        if let Some(size) = self.memory {
            builder = builder.memory_mib(mebibytes("memory", &size)?);
        }
        if let Some(size) = self.disk {
            builder = builder.disk_mib(mebibytes("disk", &size)?);
        }
        if let Some(size) = self.log_size {
            builder = builder.log_size_mib(mebibytes("log_size", &size)?);
        }
        Ok(builder)
    }
}

impl Short<Secret> {
    pub fn into_secret(self) -> Result<cloche::Secret> {
        let long = match self {
            Self::Text(text) => return Ok(cloche::Secret::parse(&text)),
            Self::Long(long) => long,
        };
        let name = &long.name;
        let sources = [
            long.value.map(|value| cloche::Secret::new(name, value.0)),
            long.env.map(|variable| cloche::Secret::from_env(variable).named(name)),
            long.file.map(|path| cloche::Secret::from_file(name, path.0)),
            long.command.map(|command| cloche::Secret::from_command(name, command)),
            long.store.map(|stored| cloche::Secret::from_store(stored).named(name)),
            long.oauth.map(|endpoint| cloche::Secret::from_oauth(name, endpoint)),
        ];
        let mut sources = sources.into_iter().flatten();
        let mut secret = sources.next().unwrap_or_else(|| cloche::Secret::from_env_or_store(name));
        if sources.next().is_some() {
            let hint = "give one of `value`, `env`, `file`, `command`, `store` and `oauth`";
            return Err(invalid("a secret has more than one source", hint));
        }
        secret = long.hosts.into_iter().fold(secret, cloche::Secret::host);
        secret = long.places.into_iter().fold(secret, cloche::Secret::places);
        secret = long.headers.into_iter().fold(secret, cloche::Secret::headers);
        secret = long.placeholder_file.into_iter().fold(secret, cloche::Secret::placeholder_file);
        if let Some(time) = long.ttl {
            secret = secret.ttl(time.parse("ttl")?);
        }
        let usual =
            if long.placeholder_shaped == Some(true) { Placeholder::Shaped } else { Placeholder::Random };
        Ok(secret.placeholder(long.placeholder_prefix.map_or(usual, Placeholder::Prefixed)))
    }
}

impl Short<Workspace> {
    fn into_workspace(self) -> Result<cloche::Workspace> {
        let Workspace { path: Path(path), mode, write, hide } = match self {
            Self::Text(text) => return cloche::Workspace::parse(&text),
            Self::Long(long) => long,
        };
        let workspace = match mode {
            None | Some(WorkspaceMode::Review) => cloche::Workspace::review(path),
            Some(WorkspaceMode::Rw) => cloche::Workspace::read_write(path),
            Some(WorkspaceMode::Ro) => cloche::Workspace::read_only(path),
        };
        Ok(write.into_iter().fold(workspace, cloche::Workspace::write).hide(each(hide)))
    }
}

impl Short<Mount> {
    fn into_mount(self) -> Result<cloche::Mount> {
        let Mount { host, volume, guest, writable } = match self {
            Self::Text(text) => return cloche::Mount::parse(&text),
            Self::Long(long) => long,
        };
        let mount = match (host, volume, guest) {
            (Some(host), None, None) => cloche::Mount::same_path(host.0),
            (Some(host), None, Some(guest)) => cloche::Mount::new(host.0, guest),
            (None, Some(volume), Some(guest)) => cloche::Mount::volume(volume, guest),
            _ => return Err(invalid("a mount has no single source", "give `host`, or `volume` and `guest`")),
        };
        Ok(if writable == Some(true) { mount.writable() } else { mount })
    }
}

impl Short<SetupStep> {
    fn into_step(self) -> Result<cloche::SetupStep> {
        let SetupStep { run, files, allow, presets, pass_env, timeout } = match self {
            Self::Text(script) => return Ok(cloche::SetupStep::new(script)),
            Self::Long(long) => long,
        };
        let mut step = cloche::SetupStep::new(run);
        step = each(files).map(|path| path.0).fold(step, cloche::SetupStep::file);
        step = each(allow).fold(step, cloche::SetupStep::allow);
        step = each(presets).fold(step, cloche::SetupStep::preset);
        step = each(pass_env).fold(step, cloche::SetupStep::pass_env);
        if let Some(time) = timeout {
            step = step.timeout(time.parse("setup.timeout")?);
        }
        Ok(step)
    }
}

fn each<L: IntoIterator>(list: Option<L>) -> impl Iterator<Item = L::Item> {
    list.into_iter().flatten()
}
