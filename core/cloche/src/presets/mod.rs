//! Presets: read-only rules for the hosts that the user's own package clients are set to use.

mod cargo;
mod clients;
mod mirror;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use cloche_platform::programs::{self, Answer};
use cloche_policy::{Rule, printable};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use crate::policy_file::MachinePolicy;
use crate::programs::Reach;
use crate::{Error, Result, invalid, quoted};

type Expand = fn(&Asker, &mut Preset) -> Result<()>;

const BUILT_IN: [(&str, Expand); 5] = [
    ("apt", clients::apt),
    ("cargo", cargo::cargo),
    ("go", clients::go),
    ("npm", clients::npm),
    ("pip", clients::pip),
];

/// How each client's variables that name its settings begin, and where those are in the home folder.
const SETTINGS: [(&str, &str, &[&str]); 5] = [
    ("apt", "APT_CONFIG", &[]),
    ("cargo", "CARGO_HOME", &[".cargo/config.toml", ".cargo/config"]),
    ("go", "GOENV", &[".config/go/env"]),
    ("npm", "NPM_CONFIG_USERCONFIG", &[".npmrc"]),
    ("pip", "PIP_CONFIG_FILE", &[".config/pip/pip.conf", ".pip/pip.conf"]),
];

/// What a preset adds to a sandbox on this machine.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Preset {
    /// Its name.
    pub name: String,
    /// Allow rules.
    pub allow: Vec<String>,
    /// Deny rules.
    pub deny: Vec<String>,
    /// Addresses to dial for names.
    pub resolve: Vec<(String, IpAddr)>,
    /// Files of CAs. Those of a client are trusted for its hosts alone.
    pub upstream_ca: Vec<PathBuf>,
    /// Variables that point the guest's client at the same hosts.
    pub env: Vec<(String, String)>,
    /// Files in the guest that do so, each after its path.
    pub files: Vec<(String, String)>,
    /// What was left out, and why.
    pub notices: Vec<String>,
    #[serde(skip)]
    pub(crate) is_built_in: bool,
    /// Those of its hosts that may have a private address.
    #[serde(skip)]
    pub(crate) mirrors: Vec<Rule>,
    /// As PEM.
    #[serde(skip)]
    pub(crate) certificates: Vec<String>,
}

/// Runs the user's clients where no repository has a say.
struct Asker {
    preset: &'static str,
    folder: TempDir,
    reach: Reach,
    /// The same with the project, from which no program is taken either.
    distrusted: Reach,
}

impl Preset {
    /// Expands a preset: the user's own of that name, else one of `apt`, `cargo`, `go`, `npm` and
    /// `pip`, which asks that client. It may block.
    pub fn expand(name: &str) -> Result<Self> {
        expand_one(name, &MachinePolicy::load()?, &Reach::default())
    }

    /// The names of all presets, the user's own included.
    pub fn names() -> Result<Vec<String>> {
        Ok(names(&MachinePolicy::load()?).into_iter().map(Into::into).collect())
    }
}

/// Clients are slow to start, so they are asked side by side.
pub fn expand(names: &[String], machine: &MachinePolicy, reach: &Reach) -> Result<Vec<Preset>> {
    names.iter().try_for_each(|name| check_name(name, machine))?;
    std::thread::scope(|scope| {
        let ask = |name: &'_ String| {
            let name = name.clone();
            std::thread::Builder::new().spawn_scoped(scope, move || expand_one(&name, machine, reach))
        };
        let asking: Vec<_> = names.iter().collect::<BTreeSet<_>>().into_iter().map(ask).collect();
        let join = |thread: std::io::Result<std::thread::ScopedJoinHandle<_>>| {
            thread
                .map_err(|error| Error::io("start a thread", error))?
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        asking.into_iter().map(join).collect()
    })
}

pub fn check_name(name: &str, machine: &MachinePolicy) -> Result<()> {
    let names = names(machine);
    if names.contains(name) {
        return Ok(());
    }
    let hint = format!("the presets are {}", names.into_iter().map(quoted).collect::<Vec<_>>().join(", "));
    Err(invalid(format!("there is no preset {}", quoted(name)), hint))
}

fn names(machine: &MachinePolicy) -> BTreeSet<&str> {
    BUILT_IN.iter().map(|(name, _)| *name).chain(machine.presets.iter().map(|preset| &*preset.name)).collect()
}

fn expand_one(name: &str, machine: &MachinePolicy, reach: &Reach) -> Result<Preset> {
    check_name(name, machine)?;
    if let Some(own) = machine.presets.iter().find(|preset| preset.name == name) {
        return Ok(own.clone());
    }
    let mut preset = Preset { name: name.into(), is_built_in: true, ..Preset::default() };
    for (name, expand) in BUILT_IN.into_iter().filter(|(known, _)| *known == name) {
        expand(&Asker::new(name, reach)?, &mut preset)?;
    }
    if preset.allow.is_empty() {
        preset.notices.push(format!("the preset `{name}` allows nothing: its client is set to use no host"));
    }
    Ok(preset)
}

/// The repository that this process works in, or else its folder. A client from there, such as that
/// of a virtual environment, is not the user's own.
fn project() -> Option<PathBuf> {
    let (here, home) = (std::env::current_dir().ok()?, std::env::home_dir().unwrap_or_default());
    let is_systems = |folder: &Path| {
        home.starts_with(folder)
            || ["/", "/usr", "/usr/local", "/opt"].iter().any(|own| folder == Path::new(own))
    };
    let mut folders = here.ancestors().take_while(|folder| !is_systems(folder));
    folders.clone().filter(|folder| folder.join(".git").exists()).last().or(folders.next()).map(Into::into)
}

impl Asker {
    fn new(preset: &'static str, reach: &Reach) -> Result<Self> {
        // Not under TMPDIR, which may be in a repository: clients also read the folders above their own.
        let folder = TempDir::new_in(cloche_platform::files::SYSTEM_TEMPORARY_FOLDER)
            .map_err(|error| Error::io("make an empty folder", error))?;
        let writable = reach.writable.iter().cloned().chain(project()).collect();
        let asker = Self {
            preset,
            folder,
            reach: reach.clone(),
            distrusted: Reach { writable, readable: Vec::new() },
        };
        let (_, prefix, files) = SETTINGS.into_iter().find(|(name, ..)| *name == preset).unwrap_or_default();
        let is_its = |name: &OsString| name.to_string_lossy().to_ascii_uppercase().starts_with(prefix);
        let variable = std::env::vars_os()
            .find(|(name, value)| is_its(name) && reach.is_led_to_by(value))
            .map(|(name, _)| name);
        let home = std::env::home_dir().unwrap_or_default();
        let file = files.iter().map(|file| home.join(file)).find(|file| reach.can_write(file));
        match variable.or(file.map(Into::into)) {
            Some(setting) => {
                Err(asker
                    .failed(format!("the guest could write that client's settings, by {}", quoted(setting))))
            }
            None => Ok(asker),
        }
    }

    fn command(&self, program: &str, arguments: &[&str]) -> Result<Command> {
        let missing = || {
            self.failed(format!("`{program}` is not on PATH, outside the project and the writable folders"))
        };
        let mut command = Command::new(self.distrusted.find_program(program).ok_or_else(missing)?);
        // Under `npm run`, these repeat the repository's own settings.
        let is_under_npm = std::env::var_os("npm_execpath").is_some();
        let is_own =
            |(name, _): &(OsString, _)| !(is_under_npm && name.as_encoded_bytes().starts_with(b"npm_"));
        command
            .args(arguments)
            .current_dir(&self.folder)
            .env_clear()
            .envs(self.reach.environment().into_iter().filter(is_own));
        command.env("PATH", self.distrusted.path());
        Ok(command)
    }

    fn run(&self, command: Command) -> Result<Answer> {
        let program = quoted(command.get_program());
        programs::ask(command, b"").map_err(|error| self.failed(format!("{program} failed: {error}")))
    }

    /// An error quotes nothing that the client said, as its settings may hold passwords.
    fn text(&self, command: Command) -> Result<String> {
        let program = quoted(command.get_program());
        match self.run(command)? {
            Answer { status, stdout, .. } if status.success() => Ok(String::from_utf8_lossy(&stdout).into()),
            Answer { status, .. } => Err(self.failed(format!("{program} ended with {status}"))),
        }
    }

    fn json<T: DeserializeOwned>(&self, command: Command) -> Result<T> {
        serde_json::from_str(&self.text(command)?)
            .map_err(|_| self.failed("its answer cannot be read".into()))
    }

    fn failed(&self, why: String) -> Error {
        let (name, file) = (self.preset, MachinePolicy::path().unwrap_or_default());
        let hint = format!(
            "make that client work on this machine, or define `{name}` under `presets` in {}",
            quoted(file)
        );
        invalid(
            format!(
                "the preset `{name}` asks your own client which hosts it uses, and {}",
                printable(why.as_bytes(), 400)
            ),
            hint,
        )
    }
}

impl Preset {
    fn trust(&mut self, file: Option<impl AsRef<Path>>) {
        match file.as_ref().map(AsRef::as_ref).filter(|file| !file.as_os_str().is_empty()) {
            Some(file) if !file.is_absolute() || !file.is_file() => drop(
                self.leave_out(&format!("the CAs in {}, as that is not a file's whole path", quoted(file))),
            ),
            file => self
                .upstream_ca
                .extend(file.map(Path::to_owned).filter(|file| !self.upstream_ca.contains(file))),
        }
    }
}
