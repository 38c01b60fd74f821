//! Checks a builder's settings, and turns them into what the supervisor is told.

mod image;
mod limits;
mod trust;

use std::cell::LazyCell;
use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cloche_platform::cell;
use cloche_protocol::agent::{COPY_PATH, WorkspaceSetup};
use cloche_protocol::control::{Limits, SandboxSpec};
use cloche_protocol::folder::Folder;
use cloche_protocol::gateway::LogSpec;
use cloche_workspace::review::{Copy, Review};
use cloche_workspace::{Baseline, OwnFiles, Plan, real_path};

pub use self::limits::{
    checked_cpus, checked_disk, checked_log_size, checked_memory, checked_patience, checked_pids,
};
use crate::command::{self, Defaults};
use crate::folders::Mode;
use crate::images::{self, Chosen};
use crate::policy_file::MachinePolicy;
use crate::programs::Reach;
use crate::secret::{self, Secret};
use crate::volumes::Lease;
use crate::{
    Engine, Mount, Preset, Result, SandboxBuilder, Workspace, find_runtime, invalid, network, presets, quoted,
};

const LOG_SIZE_MIB: u32 = 32;

pub struct Settings {
    pub spec: SandboxSpec,
    pub log: Option<File>,
    pub defaults: Defaults,
    pub baseline: Baseline,
    pub reach: Reach,
    pub secret_files: Vec<PathBuf>,
    pub notices: Vec<String>,
    pub image: Option<Chosen>,
    pub config: Option<cloche_image::Config>,
    pub entrypoint: Option<Vec<String>>,
    pub volumes: Vec<Lease>,
    /// A workspace that is copied, and whether the guest may change it.
    pub review: Option<(Review, bool)>,
    pub copy: Option<Copy>,
    pub receipt: Option<crate::receipt::Receipt>,
}

impl Settings {
    /// Gives the guest this copy of the workspace. It may unpack it, and so block.
    pub(crate) fn on_copy(self, copy: Copy) -> Result<Self> {
        let Some((review, is_writable)) = &self.review else { return Ok(self) };
        let place = WorkspaceSetup {
            path: cloche_platform::paths::text_in_guest(review.root()),
            is_writable: *is_writable,
        };
        self.with_copy(copy, place)
    }

    pub(crate) fn with_copy(mut self, mut copy: Copy, place: WorkspaceSetup) -> Result<Self> {
        self.notices.append(&mut copy.notices);
        let disk = (self.spec.engine != Some(Engine::Process)).then(|| copy.disk());
        if disk.is_none() {
            let host = copy.tree()?.to_string_lossy().into();
            self.spec.folders.insert(0, Folder { host, guest: COPY_PATH.into(), ..Folder::default() });
        }
        self.spec.workspace = Some((place, disk));
        Ok(Self { copy: Some(copy), ..self })
    }
}

impl SandboxBuilder {
    /// All but what depends on the image. It reads files, and searches writable folders, so it may block.
    pub(crate) fn into_settings(self) -> Result<Settings> {
        self.into_settings_for(None)
    }

    /// A setup step has no folder, but an earlier guest of its `task` may have written to the task's.
    pub(crate) fn into_settings_for(mut self, task: Option<Reach>) -> Result<Settings> {
        self.defaults.check()?;
        let engine = requested_engine(self.engine)?;
        let limits = Limits {
            cpus: self.cpus.map(checked_cpus).transpose()?,
            memory_mib: self.memory_mib.map(|mebibytes| checked_memory(mebibytes, engine)).transpose()?,
            disk_mib: self.disk_mib.map(checked_disk).transpose()?,
            pids: self.pids.map(checked_pids).transpose()?,
        };
        self.workspace.as_ref().map(Workspace::check_folder).transpose()?;
        // The supervisor would refuse these too, but only after a pull or a copy.
        if cell::is_used_by(engine) && self.image.as_ref().is_some_and(|image| image != images::HOST) {
            return Err(cell::no_image());
        } else if cell::is_used_by(engine) && self.workspace.as_ref().is_some_and(|it| it.mode != Mode::Live)
        {
            return Err(cell::no_copy());
        }
        let (Plan { folders, implied, baseline }, volumes, own) = self.folders()?;
        if self.image.as_ref().is_none_or(|image| image == images::HOST) {
            folders.iter().try_for_each(cloche_workspace::check_fits_host_image)?;
            if !self.setup.is_empty() {
                return Err(invalid(
                    "setup steps cannot change the `host` image",
                    "name an `image` for them to start from",
                ));
            }
        }
        let image = self.image.as_deref().and_then(cloche_image::local_path).map(|path| real_path(&path));
        let readable = folders.iter().map(|folder| folder.host.clone().into()).chain(image).collect();
        let mut reach = task.unwrap_or(Reach { readable, writable: baseline.writable().into() });
        check_machine_policy_is_safe(&reach)?;
        let (mut policy, presets) = self.network.policy(&reach)?;
        let (secret_files, review) =
            (self.secret_files().cloned().collect(), self.review(own, &presets, &folders)?);
        self.check_trust_is_safe(&presets, &reach)?;
        self.hold_to_ceiling(&mut policy, &presets, &implied, &reach)?;
        let mut gateway = self.network.gateway(policy, &presets)?;
        gateway.secrets = secret::merged(&self.secrets, &reach)?;
        // The copy leaves out the files of these secrets, but not of those that are added later.
        reach.readable.extend(review.as_ref().map(|(review, _)| review.root().to_owned()));
        self.inherited.apply_to(&mut gateway)?;
        (gateway.asking, gateway.keeps_history) = (self.ask.checked()?, self.receipt.is_some());

        let notice =
            |path| format!("also mounted {}, read-only: it is the folder's git repository", quoted(path));
        let of_presets = presets.iter().flat_map(|preset| preset.notices.clone());
        let notices = implied
            .into_iter()
            .map(notice)
            .chain(of_presets)
            .chain(network::proxy_notice(&gateway))
            .collect();
        self.defaults.directory =
            self.workspace.as_ref().map(|workspace| workspace.request().place()).transpose()?.map(Into::into);
        let env = command::checked_env(&self.whole_env(&presets)?)?;
        if let Some((name, _)) =
            env.iter().find(|(name, _)| self.secrets.iter().any(|secret| secret.name == *name))
        {
            let hint = "leave out the variable: the secret sets it to a placeholder";
            return Err(invalid(format!("`{name}` is both a variable and a secret"), hint));
        }
        let (guest_timeout, runtime) =
            (checked_patience(self.guest_timeout.unwrap_or(Duration::from_secs(30)))?, find_runtime()?);
        let size_limit = u64::from(checked_log_size(self.log_size_mib.unwrap_or(LOG_SIZE_MIB))?) << 20;
        let (log, path) = self.log.as_deref().map(open_log).transpose()?.unzip();
        gateway.log = path.map(|path| LogSpec { path, size_limit });
        let receipt = self.open_receipt(&reach)?;
        let spec = SandboxSpec {
            owner: (0, 0),
            kept: None,
            origin: None,
            saves_boot: saves_boot()?,
            image: None,
            workspace: None,
            data_folder: cloche_platform::files::data_folder()
                .and_then(|folder| std::path::absolute(folder).ok()),
            files: presets
                .into_iter()
                .flat_map(|preset| preset.files)
                .map(|(path, text)| (path, text.into_bytes().into()))
                .collect(),
            guest_timeout,
            runtime,
            engine,
            limits,
            folders,
            gateway,
            env,
        };
        Ok(Settings {
            spec,
            log,
            defaults: self.defaults,
            baseline,
            reach,
            secret_files,
            notices,
            image: None,
            config: None,
            entrypoint: self.entrypoint,
            review,
            copy: None,
            receipt,
            volumes,
        })
    }

    /// What its changes are screened by. It reads no secret, and needs no mount that is gone.
    pub(crate) fn into_review(mut self) -> Result<Review> {
        self.mounts.retain(|mount| mount.request().is_ok_and(|(request, _)| request.host.exists()));
        let (plan, _, own) = self.folders()?;
        let reach = Reach { writable: plan.baseline.writable().into(), readable: Vec::new() };
        // A client that is gone must not keep the changes from their owner.
        let machine = LazyCell::new(|| MachinePolicy::load().ok());
        let expand = |name| presets::expand(std::slice::from_ref(name), machine.as_ref()?, &reach).ok();
        let presets: Vec<_> = self.network.presets.iter().filter_map(expand).flatten().collect();
        let review = self.review(own, &presets, &plan.folders)?.map(|(review, _)| review);
        review.ok_or_else(|| invalid("there is no workspace under review", "give the sandbox one"))
    }

    fn review(
        &self,
        mut own: OwnFiles,
        presets: &[Preset],
        folders: &[Folder],
    ) -> Result<Option<(Review, bool)>> {
        let Some(workspace) = self.workspace.as_ref().filter(|workspace| workspace.mode != Mode::Live) else {
            return Ok(None);
        };
        let root = workspace.request().real_path()?;
        if own.hidden.iter().any(|hidden| root.starts_with(real_path(hidden))) {
            return Err(invalid(
                format!("{} cannot be a workspace", quoted(&root)),
                "name a folder outside cloche's own data",
            ));
        }
        if let Some(folder) =
            folders.iter().find(|folder| !workspace.hide.is_empty() && root.starts_with(&folder.host))
        {
            return Err(invalid(
                format!("the mount of {} would show what the workspace hides", quoted(&folder.host)),
                "mount a smaller folder",
            ));
        }
        // `apply` must not write these either. A live folder that holds them is refused.
        own.inputs.extend(MachinePolicy::path().into_iter().chain(crate::agents::places()));
        own.inputs.extend(self.trusted_cas(presets).map(|(_, path)| path));
        Ok(Some((
            Review::new(&root, &workspace.hide, workspace.write.as_deref(), &own, folders)?,
            workspace.mode == Mode::Review,
        )))
    }

    fn folders(&self) -> Result<(Plan, Vec<Lease>, OwnFiles)> {
        let (mounts, volumes): (Vec<_>, Vec<_>) =
            self.mounts.iter().map(Mount::request).collect::<Result<_>>()?;
        let volumes: Vec<_> = volumes.into_iter().flatten().collect();
        let live = self.workspace.iter().filter(|workspace| workspace.mode == Mode::Live);
        let requests: Vec<_> = live.map(Workspace::request).chain(mounts).collect();
        let hidden =
            cloche_platform::files::data_folder().into_iter().chain(self.secret_files().cloned()).collect();
        let own = OwnFiles {
            hidden,
            volumes: volumes.iter().map(|volume| volume.data.clone()).collect(),
            inputs: self.named_cas().chain(&self.receipt).cloned().collect(),
            policy: self.policy_file.clone(),
            log: self.log.clone(),
        };
        let plan = cloche_workspace::plan(&requests, &own)?;
        if let Some(image) = self.image.as_deref().and_then(cloche_image::local_path) {
            cloche_workspace::check_no_planted_link(&image, plan.baseline.writable())?;
        }
        Ok((plan, volumes, own))
    }

    #[doc(hidden)]
    pub fn secret_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.secrets.iter().filter_map(Secret::file)
    }

    /// Later entries replace earlier ones.
    fn whole_env(&self, presets: &[Preset]) -> Result<Vec<(String, OsString)>> {
        let passed = self.pass_env.iter().map(|name| {
            let value = std::env::var_os(name).ok_or_else(|| {
                invalid(
                    format!("the variable {} is not set", quoted(name)),
                    "export it, or give its value: `-e NAME=VALUE`",
                )
            })?;
            Ok((name.clone(), value))
        });
        let of_presets = presets
            .iter()
            .flat_map(|preset| &preset.env)
            .map(|(name, value)| Ok((name.clone(), value.into())));
        of_presets.chain(passed).chain(self.env.iter().cloned().map(Ok)).collect()
    }
}

/// They bind later sandboxes too, whether or not they exist yet.
fn check_machine_policy_is_safe(reach: &Reach) -> Result<()> {
    if reach.writable.is_empty() {
        return Ok(());
    }
    let policy = MachinePolicy::path().map(|path| ("the machine-wide policy", path));
    let profiles = crate::agents::places().map(|path| ("agents' profiles at", path));
    match policy.into_iter().chain(profiles).find(|(_, path)| reach.can_write(path)) {
        None => Ok(()),
        Some((what, path)) => Err(invalid(
            format!("the guest could write {what} {}", quoted(path)),
            "mount that folder read-only, or a smaller one",
        )),
    }
}

/// The one that was named, else that of `CLOCHE_ENGINE`.
pub fn requested_engine(named: Option<Engine>) -> Result<Option<Engine>> {
    named.map_or_else(engine_from_env, |engine| Ok(Some(engine)))
}

pub fn engine_from_env() -> Result<Option<Engine>> {
    let name = std::env::var_os("CLOCHE_ENGINE").filter(|name| !name.is_empty());
    let parse = |name: OsString| name.to_string_lossy().parse();
    name.map(parse)
        .transpose()
        .map_err(|error: crate::Error| invalid(format!("CLOCHE_ENGINE: {error}"), error.hint()))
}

fn saves_boot() -> Result<bool> {
    match std::env::var_os("CLOCHE_SAVED_BOOT").filter(|value| !value.is_empty() && value != "1") {
        None => Ok(true),
        Some(value) if value == "0" => Ok(false),
        Some(value) => Err(invalid(
            format!("CLOCHE_SAVED_BOOT cannot be {}", quoted(value)),
            "set it to `0` to boot each VM afresh, or unset it",
        )),
    }
}

fn open_log(path: &Path) -> Result<(File, Option<PathBuf>)> {
    let unusable = |why: &str| {
        invalid(format!("the log cannot go to {}: {why}", quoted(path)), "name a file, or `/dev/stderr`")
    };
    if ["-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"].iter().any(|stdout| path == Path::new(stdout)) {
        return Err(unusable("stdout is the command's"));
    }
    cloche_platform::log_file::open(path).map_err(|error| unusable(&error.to_string()))
}
