//! `cloche diff`, `cloche apply` and `cloche changes`.

use std::io::IsTerminal;
use std::path::PathBuf;

use cloche::{Applied, ChangeSet, ChangeSets, Error, PathChange, Result, Sandboxes, Standing, StoredSandbox};

use crate::arguments::Changes;
use crate::report::{self, quoted};

const NAMED: usize = 20;

pub async fn diff(words: &[PathBuf], colour: &str) -> Result<()> {
    let is_coloured = colour == "always" || (colour == "auto" && takes_colour(&std::io::stdout()));
    let Some((set, paths)) = choose(words, true).await? else { return Ok(()) };
    set.diff(&paths, is_coloured, report::data)
}

pub fn takes_colour(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("NO_COLOR").is_none()
}

/// Gives 1 if a pending path was refused.
pub async fn apply(words: &[PathBuf], undoes: bool) -> Result<u8> {
    let Some((set, paths)) = choose(words, false).await? else { return Ok(0) };
    let applied = if undoes { set.undo(&paths) } else { cloche::apply(&set, &paths) }?;
    left_out(&applied.left_out);
    for path in &applied.conflicts {
        report::say(format_args!("refused {}: it has changed on this machine since", quoted(path)));
    }
    report::say(format_args!(
        "{} {} of {}",
        if undoes { "undid" } else { "applied" },
        count(applied.changed),
        set.id
    ));
    if paths.is_empty() && !undoes {
        what_else(&set, &applied);
    }
    Ok((!applied.conflicts.is_empty() || applied.refused > 0).into())
}

pub fn changes(arguments: Changes) -> Result<()> {
    let sets = ChangeSets::open()?;
    let row = |set: ChangeSet| {
        vec![
            set.id,
            if set.is_applied { "applied" } else { "pending" }.into(),
            set.created,
            quoted(&set.workspace),
        ]
    };
    match arguments {
        Changes::Ls { json: true } => report::json(&sets.list()?),
        Changes::Ls { json: false } => report::table(sets.list()?.into_iter().map(row).collect()),
        Changes::Rm { ids } => ids.iter().try_for_each(|id| sets.remove(id)),
    }
}

/// The end of `run`.
pub fn summarise(set: &ChangeSet) -> Result<()> {
    let changes = set.changes()?;
    let of = |is: fn(&Standing) -> bool| {
        changes.iter().filter(|change| is(&change.standing) && !change.is_folder()).count()
    };
    let others = [
        ("ignored", of(|standing| matches!(standing, Standing::Ignored(_) | Standing::Dropped(_)))),
        ("left out", of(|standing| matches!(standing, Standing::LeftOut(_)))),
    ];
    let others =
        others.into_iter().filter(|(_, count)| *count > 0).map(|(what, count)| format!(", {count} {what}"));
    let more: String = others.chain(set.has_commits.then(|| ", and commits".into())).collect();
    let (pending, id) = (count(of(|standing| *standing == Standing::Pending)), &set.id);
    report::say(format_args!("{pending} pending{more}; see `cloche diff {id}`, then `cloche apply {id}`"));
    not_kept(set);
    Ok(())
}

/// What an apply of everything did not write to the folder.
fn what_else(set: &ChangeSet, applied: &Applied) {
    if applied.skipped > 0 {
        report::say(format_args!(
            "skipped {} under .gitignore; name a path to apply it",
            count(applied.skipped)
        ));
    }
    for (repository, bundle) in set.bundles() {
        let (is_own, id) = (repository.as_os_str().is_empty(), &set.id);
        let folder = if is_own { "the folder".into() } else { quoted(&repository) };
        if !applied.repositories.contains(&repository) {
            report::say(format_args!(
                "{folder} is no repository, so the commits stay in {}",
                quoted(&bundle)
            ));
        } else if is_own {
            report::say(format_args!("its commits are under refs/cloche/{id}/"));
        } else {
            report::say(format_args!("its commits in {folder} are under refs/cloche/{id}/ there"));
        }
    }
    not_kept(set);
}

pub fn not_kept(set: &ChangeSet) {
    set.not_kept.iter().for_each(|what| report::say(format_args!("not kept: {what}")));
}

pub fn left_out(changes: &[PathChange]) {
    for change in changes.iter().take(NAMED) {
        let why = if let Standing::LeftOut(why) = &change.standing {
            why
        } else {
            "it is too large, or a link that leads out"
        };
        report::say(format_args!("left out {}: {why}", quoted(&change.path)));
    }
    if changes.len() > NAMED {
        report::say(format_args!("left out {} more; `cloche diff` names them", changes.len() - NAMED));
    }
}

/// `[ID] [PATH…]`. A path begins here if this is in the workspace, else at its root.
/// The id may be a sandbox's name. Unless `is_fresh`, that means what its last `diff` showed.
async fn choose(words: &[PathBuf], is_fresh: bool) -> Result<Option<(ChangeSet, Vec<PathBuf>)>> {
    let (sets, here) = (
        ChangeSets::open()?,
        std::env::current_dir().map_err(|error| Error::io("find the working directory", error))?,
    );
    let is_id = |word: &&str| word.len() == 12 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    let first = words.first().and_then(|word| word.to_str());
    let sandbox = Sandboxes::inspect(first.unwrap_or_default()).await.ok();
    let (set, paths) = match (sandbox, first.filter(is_id)) {
        (Some(StoredSandbox { name, .. }), _) if !is_fresh => match Sandboxes::changes_as_seen(&name)? {
            Some(set) => (set, &words[1..]),
            None => {
                report::say(format_args!("the sandbox `{name}` had no changes when they were last taken"));
                return Ok(None);
            }
        },
        (Some(StoredSandbox { name, .. }), _) => match Sandboxes::changes(&name).await? {
            Some(set) => (set, &words[1..]),
            None => return Ok(None),
        },
        (None, Some(id)) => (sets.get(id)?, &words[1..]),
        (None, None) => (sets.newest_for(&here)?, words),
    };
    let start = if here.starts_with(&set.workspace) { &here } else { &set.workspace };
    let relative = |path: &PathBuf| {
        let mut whole = PathBuf::new();
        start
            .join(path)
            .iter()
            .for_each(|part| if part == ".." { _ = whole.pop() } else { whole.push(part) });
        whole.strip_prefix(&set.workspace).map_or(path.clone(), Into::into)
    };
    let paths = paths.iter().map(relative).collect();
    Ok(Some((set, paths)))
}

fn count(changes: usize) -> String {
    format!("{changes} change{}", if changes == 1 { "" } else { "s" })
}
