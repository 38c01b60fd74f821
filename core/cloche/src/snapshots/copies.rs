//! Starts a sandbox from a snapshot.

use std::sync::Arc;

use cloche_protocol::snapshot::Origin;

use super::store::{Description, Snapshot};
use crate::approvals::Ask;
use crate::detached::{self, Detached, Verb};
use crate::folders::Mode;
use crate::network::Network;
use crate::settings::requested_engine;
use crate::{Engine, ErrorCode, Result, Sandbox, SandboxBuilder, blocking, invalid, quoted};

impl SandboxBuilder {
    /// Starts from a snapshot's disk and, if it has that, its memory. The sandbox has the settings of the one
    /// that was saved, but for its ports and its log, and this builder's add to them.
    pub fn from_snapshot(mut self, name: impl Into<String>) -> Self {
        self.snapshot = Some(name.into());
        self
    }
}

pub(crate) async fn create_from(name: String, builder: SandboxBuilder) -> Result<Sandbox> {
    start(builder, blocking(move || Snapshot::open(&name)).await??.into()).await
}

pub(super) async fn start(asked: SandboxBuilder, snapshot: Arc<Snapshot>) -> Result<Sandbox> {
    let (builder, has_memory) = (merged(asked, &snapshot.description)?, snapshot.description.has_memory);
    let mut notices = shared_folders(&snapshot.description);
    let mut sandbox = match launch(builder.clone(), &snapshot, has_memory).await {
        // Only the engine can tell all that it needs of this machine.
        Err(error)
            if has_memory
                && matches!(error.code(), ErrorCode::GuestCrashed | ErrorCode::GuestUnresponsive) =>
        {
            let last_words = error
                .console()
                .and_then(|console| {
                    console.lines().rfind(|line| !line.is_empty() && !line.starts_with("hint:"))
                })
                .map(|line| format!(" ({line})"));
            notices.push(format!(
                "the snapshot's memory cannot be resumed: {error}{}; its disk was booted instead",
                last_words.unwrap_or_default()
            ));
            launch(builder, &snapshot, false).await?
        }
        launched => launched?,
    };
    sandbox.add_notices(notices);
    Ok(sandbox)
}

async fn launch(builder: SandboxBuilder, snapshot: &Arc<Snapshot>, resumes: bool) -> Result<Sandbox> {
    let (origin, record) =
        (Origin { folder: snapshot.folder.clone(), resumes }, snapshot.description.sandbox.clone());
    if builder.detached.is_on {
        return detached::create(builder, Some((origin, record))).await;
    }
    let folder = snapshot.folder.clone();
    let mut settings = blocking(move || builder.into_settings()?.on_parts(&record, &folder)).await??;
    settings.spec.origin = Some(origin);
    let mut sandbox = Sandbox::start(settings).await?;
    sandbox.hold(snapshot.clone());
    Ok(sandbox)
}

/// Every field is named, so that a new setting cannot be forgotten here.
fn merged(asked: SandboxBuilder, description: &Description) -> Result<SandboxBuilder> {
    let SandboxBuilder {
        image,
        entrypoint,
        setup,
        observer,
        disk_mib,
        engine,
        network,
        secrets,
        env,
        pass_env,
        workspace,
        mounts,
        policy_file,
        pids,
        defaults,
        cpus,
        memory_mib,
        log,
        log_size_mib,
        guest_timeout,
        detached,
        ask,
        receipt,
        snapshot,
        inherited: _,
    } = asked;
    let mut recipe = description.sandbox.settings.clone();
    let is_another_image = image
        .map(crate::detached::kept_image)
        .transpose()?
        .is_some_and(|image| image != recipe.image.as_deref().unwrap_or(crate::images::HOST));
    if is_another_image || !setup.is_empty() || workspace.is_some() || disk_mib.is_some() {
        return Err(invalid(
            "a snapshot brings its own image, workspace and disk",
            "leave out `image`, `setup`, `workspace` and `disk`; to add a folder, mount it",
        ));
    }
    // What is given now comes after all that was changed, so no earlier `revoke` takes it away.
    if !recipe.rule_changes.is_empty() {
        let allows = network.allow.iter().map(|rule| (Verb::Allow, rule));
        let denies = network.deny.iter().map(|rule| (Verb::Deny, rule));
        for (verb, text) in allows.chain(denies).chain(secrets.iter().map(|new| (Verb::AddSecret, &new.name)))
        {
            recipe.rule_changes.note(verb, text.clone());
        }
    }
    recipe.secrets.retain(|kept| !secrets.iter().any(|secret| secret.name == kept.name));
    let mut saved = recipe.builder();
    saved.env.retain(|(name, _)| !pass_env.contains(name));
    saved.pass_env.retain(|name| !env.iter().any(|(given, _)| given == name));
    saved.network.resolve.retain(|(name, _)| !network.resolve.iter().any(|(given, _)| given == name));
    (saved.defaults.user, saved.defaults.timeout) =
        (defaults.user.or(saved.defaults.user), defaults.timeout.or(saved.defaults.timeout));
    let is_detached = detached.is_on;
    Ok(SandboxBuilder {
        entrypoint: entrypoint.or(saved.entrypoint),
        observer,
        engine: engine_for(requested_engine(engine)?, description)?,
        network: Network {
            allow: [saved.network.allow, network.allow].concat(),
            deny: [saved.network.deny, network.deny].concat(),
            resolve: [saved.network.resolve, network.resolve].concat(),
            upstream_cas: [saved.network.upstream_cas, network.upstream_cas].concat(),
            presets: [saved.network.presets, network.presets].concat(),
            inspect: saved.network.inspect || network.inspect,
            ports: network.ports,
            proxy: network.proxy.or(saved.network.proxy),
            no_proxy: [saved.network.no_proxy, network.no_proxy].concat(),
        },
        secrets: [saved.secrets, secrets].concat(),
        env: [saved.env, env].concat(),
        pass_env: [saved.pass_env, pass_env].concat(),
        mounts: [saved.mounts, mounts].concat(),
        policy_file: policy_file.or(saved.policy_file),
        pids: pids.or(saved.pids),
        cpus: cpus.or(saved.cpus),
        memory_mib: memory_mib.or(saved.memory_mib),
        ask: Ask {
            asks: ask.asks || saved.ask.asks,
            vets: ask.vets || saved.ask.vets,
            timeout: ask.timeout.or(saved.ask.timeout),
        },
        receipt,
        snapshot,
        log,
        log_size_mib: log_size_mib.or(saved.log_size_mib),
        guest_timeout: guest_timeout.or(saved.guest_timeout),
        detached: Detached {
            idle_timeout: detached.idle_timeout.or(recipe.idle_timeout.filter(|_| is_detached)),
            max_age: detached.max_age.or(recipe.max_age.filter(|_| is_detached)),
            command: detached.command.or(recipe.command.filter(|_| is_detached)),
            ..detached
        },
        ..saved
    })
}

/// A VM's disk opens on either VM engine. Nobody else's file chooses the process engine.
fn engine_for(asked: Option<Engine>, description: &Description) -> Result<Option<Engine>> {
    let own = description.sandbox.settings.engine;
    let engine = asked.or(own.filter(|_| !description.is_imported));
    match (own == Some(Engine::Process), engine == Some(Engine::Process)) {
        (true, false) => Err(invalid(
            "the snapshot was taken on the process engine, and opens only there",
            "name that engine, if its weaker boundary is enough: `--engine process`",
        )),
        (false, true) => Err(invalid(
            "the snapshot was taken of a VM, whose disk the process engine cannot open",
            "use `--engine krun` or `--engine qemu`",
        )),
        _ => Ok(engine),
    }
}

fn shared_folders(description: &Description) -> Vec<String> {
    let recipe = &description.sandbox.settings;
    let live = recipe
        .workspace
        .iter()
        .filter(|workspace| workspace.mode == Mode::Live)
        .map(|workspace| quoted(&workspace.path));
    live.chain(recipe.writable_mounts())
        .map(|folder| format!("{folder} is live and writable, so the copy shares it with the original"))
        .collect()
}
