//! The step of the GitHub Action. `action.yml` hands over each input as a variable.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Component, Path, PathBuf};

use clap::Parser;
use cloche::{ChangeSet, ChangeSets, Command, Error, Result, SandboxBuilder, Workspace};
use cloche_platform::random;

use super::summary::Summary;
use super::{from_runner, trusted, variable};
use crate::arguments::Settings;
use crate::progress::Steps;
use crate::report::{self, invalid, quoted};
use crate::{attach, flags, review, signals};

/// Inputs whose every line is the value of a flag of `run`.
const FLAGS: [(&str, &str); 10] = [
    ("IMAGE", "image"),
    ("ALLOW", "allow"),
    ("DENY", "deny"),
    ("PRESETS", "preset"),
    ("SECRETS", "secret"),
    ("ENV", "env"),
    ("ENGINE", "engine"),
    ("CPUS", "cpus"),
    ("MEMORY", "memory"),
    ("TIMEOUT", "timeout"),
];
/// The two outputs end in one stream, so they are joined where their order is known.
const SHELL: &str =
    r#"exec 2>&1; command -v bash >/dev/null && exec bash -eo pipefail -c "$1"; exec sh -ec "$1""#;

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    settings: Settings,
}

/// Stderr must be stdout's own pipe, or the runner could read some of it before or after the pause.
pub async fn action() -> u8 {
    paused().await.unwrap_or_else(|error| report::failure(&error))
}

/// Runs the step while the runner ignores workflow commands. cloche's own words quote the guest too.
async fn paused() -> Result<u8> {
    let (token, folder) = (random::hex::<16>()?, Path::new(&from_runner("RUNNER_TEMP")?).join("cloche"));
    let receipt = folder.join(format!("receipt-{}.json", random::hex::<16>()?));
    report::data(&format!("::stop-commands::{token}\n"))?;
    let mut summary = Summary::default();
    let outcome = step(&folder, &receipt, &mut summary).await;
    let status = outcome.as_ref().map_or_else(report::failure, |status| *status);
    report::data(&format!("\n::{token}::\n"))?;

    summary.receipt = fs::read_to_string(&receipt).unwrap_or_default();
    append("GITHUB_STEP_SUMMARY", &summary.render(&outcome))?;
    let receipt = if summary.receipt.is_empty() { PathBuf::new() } else { receipt };
    let denials = summary.denials.len();
    append(
        "GITHUB_OUTPUT",
        &format!("exit-code={status}\ndenials={denials}\nreceipt={}\n", receipt.display()),
    )?;
    Ok(status)
}

async fn step(folder: &Path, receipt: &Path, summary: &mut Summary) -> Result<u8> {
    let script =
        input("RUN").ok_or_else(|| invalid("the input `run` is empty", "give it the step's script"))?;
    let wanted = lines("KEEP").map(|path| below_workspace(&path)).collect::<Result<_>>()?;
    let workspace = Path::new(&from_runner("GITHUB_WORKSPACE")?)
        .canonicalize()
        .map_err(|error| Error::io("find the workspace", error))?;
    // Here no relative path, and no tool's search for its settings, leads to the checkout.
    let own = fs::create_dir_all(folder)
        .and_then(|()| tempfile::tempdir_in(folder))
        .and_then(|own| std::env::set_current_dir(&own).map(|()| own))
        .map_err(|error| Error::io("make a folder in RUNNER_TEMP", error))?;
    let policy = input("POLICY").map(|path| policy(&path, &workspace, own.path(), summary)).transpose()?;

    let steps = Steps::default();
    let builder = builder(policy)?.workspace_in_its_place(Workspace::review(&workspace)).receipt(receipt);
    let mut sandbox = builder.on_progress(steps.observer()).create().await?;
    sandbox.info().notices.iter().for_each(report::say);
    let command = Command::new(["sh", "-c", SHELL, "sh", &script])
        .current_dir(workspace.join(input("WORKING_DIRECTORY").unwrap_or_default()));
    let ended = attach::run(&sandbox, command, false, &mut signals::watch()?).await;
    let closed = sandbox.close().await;
    summary.denials = sandbox.denials();
    report::denials(&summary.denials, None);
    report::warnings(&sandbox.warnings());
    let kept = sandbox.change_set().map_or(Ok(()), |set| keep(set, wanted));
    let status = ended?;
    closed.and(kept).map(|()| status)
}

fn policy(path: &str, workspace: &Path, own: &Path, summary: &mut Summary) -> Result<PathBuf> {
    let (root, source) = match input("POLICY_FROM").as_deref() {
        None | Some("base") => {
            (own, format!("the commit {}", trusted::check_out(own, input("TOKEN").as_deref())?))
        }
        Some("checkout") => (workspace, "the checkout".into()),
        Some(other) => {
            return Err(invalid(
                format!("`policy-from` cannot be {}", quoted(other)),
                "write `base` or `checkout`",
            ));
        }
    };
    let file = trusted::file_in(root, path).ok_or_else(|| {
        invalid(
            format!("there is no policy {} in {source}", quoted(path)),
            "give its path from the repository's root; a pull request's new policy counts once it is merged",
        )
    })?;
    report::say(format_args!("the policy is {} in {source}", quoted(path)));
    summary.policy = Some(format!("{path} in {source}"));
    Ok(file)
}

fn builder(policy: Option<PathBuf>) -> Result<SandboxBuilder> {
    lines("ENV").try_for_each(|line| check_variable("env", &line))?;
    lines("SECRETS")
        .try_for_each(|line| check_variable("secrets", line.split('@').next().unwrap_or_default()))?;
    let flags =
        FLAGS.into_iter().flat_map(|(name, flag)| lines(name).map(move |line| format!("--{flag}={line}")));
    let flags = Flags::try_parse_from(["cloche".into(), "--env=CI=true".into()].into_iter().chain(flags));
    let Flags { settings } = flags.map_err(|error| {
        let why = error.to_string();
        let why = why.lines().next().unwrap_or_default().trim_start_matches("error: ");
        invalid(
            format!("an input is not valid: {}", quoted(why)),
            "each takes what its flag of `cloche run` does",
        )
    })?;
    Ok(flags::builder(&Settings { file: policy, ..settings })?.0)
}

/// A value here would invite an event's text, each of whose lines could then name a variable of the runner's.
fn check_variable(input: &str, name: &str) -> Result<()> {
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte)) {
        return Err(invalid(
            format!("the input `{input}` has a line that does not name a variable, or that gives a value"),
            "name the variable there, and set its value in the step's own `env:`",
        ));
    }
    if ["CLOCHE_", "ACTIONS_"].iter().any(|start| name.to_ascii_uppercase().starts_with(start)) {
        return Err(invalid(
            format!("the input `{input}` cannot name {}: it is cloche's or the runner's own", quoted(name)),
            "set a variable of another name in the step's own `env:`",
        ));
    }
    Ok(())
}

fn below_workspace(path: &str) -> Result<PathBuf> {
    let parts = Path::new(path).components().filter(|part| *part != Component::CurDir);
    if parts.clone().any(|part| !matches!(part, Component::Normal(_))) || path.contains('*') {
        let hint = "give a file or a folder from the workspace's root, with no `..` and no `*`";
        return Err(invalid(format!("cannot keep {}", quoted(path)), hint));
    }
    Ok(parts.collect())
}

/// Writes to the checkout the changes that the workflow asked for, and discards the rest.
fn keep(set: &ChangeSet, mut paths: Vec<PathBuf>) -> Result<()> {
    let changes = set.changes()?;
    review::not_kept(set);
    // A step that failed early has not made them all.
    paths.retain(|path| changes.iter().any(|change| change.path.starts_with(path)));
    if paths.is_empty() {
        report::say("its changes to the workspace are discarded, as none is under `keep`");
        return ChangeSets::open()?.remove(&set.id);
    }
    let applied = cloche::apply(set, &paths)?;
    review::left_out(&applied.left_out);
    if let Some(path) = applied.conflicts.first() {
        let message = format!("cannot keep {}: it changed in the checkout meanwhile", quoted(path));
        return Err(invalid(message, format!("the step's own is in `cloche diff {}`", set.id)));
    }
    if applied.skipped > 0 {
        report::say(format_args!("skipped {} under .gitignore; name a path in `keep`", applied.skipped));
    }
    report::say(format_args!("kept {} of its changes", applied.changed));
    ChangeSets::open()?.remove(&set.id)
}

fn input(name: &str) -> Option<String> {
    variable(&format!("CLOCHE_INPUT_{name}"))
}

fn lines(name: &str) -> impl Iterator<Item = String> + use<> {
    let text = input(name).unwrap_or_default();
    text.lines()
        .map(str::trim)
        .filter(|line| !line.is_empty())
        .map(String::from)
        .collect::<Vec<_>>()
        .into_iter()
}

fn append(name: &str, text: &str) -> Result<()> {
    let file = File::options().append(true).create(true).open(from_runner(name)?);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .map_err(|error| Error::io(&format!("write {name}"), error))
}
