//! Git's smart HTTP protocol. Of a push only the commands are read; its pack streams behind them.

use cloche_policy::Action;
use hyper::http::request::Parts;

use super::{Start, Unread, media_type};

pub const SIZE_LIMIT: usize = 1 << 20;

pub fn read(head: &Parts, body: Start<'_>) -> Result<Vec<Action>, Unread> {
    let last = head.uri.path().rsplit('/').next().unwrap_or_default();
    match (head.method.as_str(), last, head.uri.query()) {
        ("GET", "refs", Some("service=git-upload-pack")) => {
            body.check_empty().map(|()| vec![Action::GitFetch])
        }
        ("GET", "refs", Some("service=git-receive-pack")) => {
            body.check_empty().map(|()| vec![Action::GitPush(None)])
        }
        // It can change nothing, whatever it asks for, and git may have compressed it.
        ("POST", "git-upload-pack", None) => Ok(vec![Action::GitFetch]),
        ("POST", "git-receive-pack", None)
            if media_type(head)? == "application/x-git-receive-pack-request" =>
        {
            commands(body)
        }
        _ => Err("it is not a request of the smart HTTP protocol".into()),
    }
}

fn commands(body: Start<'_>) -> Result<Vec<Action>, Unread> {
    let (mut rest, mut actions) = (&body.data[..body.data.len().min(SIZE_LIMIT)], Vec::new());
    let cut_short = || match body.data.len() > SIZE_LIMIT {
        true => Unread::Beyond("1 MiB of commands in a push"),
        false => "its commands do not end".into(),
    };
    loop {
        let digits = rest.get(..4).ok_or_else(cut_short)?;
        let length = digits
            .iter()
            .try_fold(0, |length, digit| Some(length * 16 + char::from(*digit).to_digit(16)? as usize));
        match length {
            // With no commands, git is trying its credentials before a large push.
            Some(0) if actions.is_empty() => return Ok(vec![Action::GitPush(None)]),
            Some(0) => return Ok(actions),
            Some(length @ 5..=65520) => {
                actions.extend(command(rest.get(4..length).ok_or_else(cut_short)?)?);
                rest = &rest[length..];
            }
            _ => return Err("a line has no valid length".into()),
        }
    }
}

/// `None` for a line that only tells where a shallow clone ends.
fn command(line: &[u8]) -> Result<Option<Action>, Unread> {
    let line = str::from_utf8(line).map_err(|_| "a command is not UTF-8")?;
    let line = line.strip_suffix('\n').unwrap_or(line);
    let (line, capabilities) = line.split_once('\0').unwrap_or((line, ""));
    // With them a forge can be told to merge, or to make a repository public.
    if capabilities.contains("push-options") {
        return Err("it has push options".into());
    }
    let is_id = |id: &str| matches!(id.len(), 40 | 64) && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    match line.split(' ').collect::<Vec<_>>()[..] {
        ["push-cert"] => Err("it is a signed push".into()),
        ["shallow", id] if is_id(id) => Ok(None),
        [old, new, name] if is_id(old) && is_id(new) && old.len() == new.len() && is_a_ref(name) => {
            let is_deletion = new.bytes().all(|digit| digit == b'0');
            Ok(Some(if is_deletion {
                Action::GitDelete(name.into())
            } else {
                Action::GitPush(Some(name.into()))
            }))
        }
        _ => Err("a command is not two ids and a valid ref".into()),
    }
}

/// As `git check-ref-format` has it, and without the `%` after which Gerrit reads options.
fn is_a_ref(name: &str) -> bool {
    name.starts_with("refs/")
        && name.split('/').all(|part| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock"))
        && !name.contains(|letter: char| {
            letter.is_control() || letter.is_whitespace() || "~^:?*[\\%".contains(letter)
        })
        && !name.contains("..")
        && !name.contains("@{")
        && !name.ends_with('.')
}
