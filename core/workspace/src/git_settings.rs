//! Reads git's settings. To ask git would run it in a folder that a guest may have written.

use std::collections::BTreeSet;
use std::iter::Peekable;
use std::path::{Path, PathBuf};

use cloche_platform::machine::{from_guest_bytes, home_of};

use crate::git::{READ_LIMIT, read_bytes};
use crate::request::real_path;

/// Of the hook folders and included files of one repository.
const NAMED_LIMIT: usize = 100;

/// These settings are too large, or name too much, to tell what git would run.
pub struct Unread(pub PathBuf);

#[derive(Debug, PartialEq)]
pub struct Setting {
    /// `section.key` in lower case, with no subsection.
    pub name: String,
    pub value: Vec<u8>,
}

/// Every value of `name` in one file.
pub fn values(file: &Path, name: &str) -> Vec<PathBuf> {
    let settings = parse(&read_bytes(file).unwrap_or_default());
    settings.iter().filter(|it| it.name == name).map(|it| from_guest_bytes(&it.value).into()).collect()
}

/// The user's and the machine's settings, and the hook folders and included files that they or `files` name.
/// Hooks are run in `hooks_base`.
pub fn named_by(files: [PathBuf; 2], hooks_base: &Path) -> Result<BTreeSet<PathBuf>, Unread> {
    let home = std::env::home_dir().unwrap_or_default();
    let (mut waiting, mut named) = ([&files[..], &shared_files(&home)].concat(), BTreeSet::new());
    // An include is relative to the folder that its file was found in, even if that file is a link.
    let mut seen = BTreeSet::new();
    while let Some(file) = waiting.pop() {
        let folder = real_path(file.parent().unwrap_or(&file));
        if !seen.insert(folder.join(file.file_name().unwrap_or_default())) {
            continue;
        } else if file.metadata().is_ok_and(|file| file.len() > READ_LIMIT) {
            return Err(Unread(file));
        }
        for Setting { name, value } in parse(&read_bytes(&file).unwrap_or_default()) {
            let path = PathBuf::from(from_guest_bytes(&value));
            let from = |base: &Path| expanded(&path, base, &home);
            match name.as_str() {
                "core.hookspath" => drop(named.insert(from(hooks_base))),
                "include.path" | "includeif.path" => {
                    let included = from(file.parent().unwrap_or(&file));
                    waiting.extend(named.insert(included.clone()).then_some(included));
                }
                _ => {}
            }
            if named.len() > NAMED_LIMIT {
                return Err(Unread(file));
            }
        }
    }
    named.extend(shared_files(&home));
    Ok(named)
}

/// A path that begins with `~` or `~USER` is in a home folder.
fn expanded(path: &Path, base: &Path, home: &Path) -> PathBuf {
    let mut names = path.iter();
    let home = match names.next().and_then(|first| first.to_str()?.strip_prefix('~')) {
        Some("") => Some(home.into()),
        user => user.and_then(home_of),
    };
    home.map_or_else(|| base.join(path), |home| home.join(names))
}

/// Also those that a variable replaces, as git may be run without it.
fn shared_files(home: &Path) -> Vec<PathBuf> {
    let set = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let chosen = [
        set("GIT_CONFIG_SYSTEM"),
        set("GIT_CONFIG_GLOBAL"),
        set("XDG_CONFIG_HOME").map(|it| it.join("git/config")),
    ];
    let usual = ["/etc/gitconfig".into(), home.join(".gitconfig"), home.join(".config/git/config")];
    usual.into_iter().chain(chosen.into_iter().flatten()).collect()
}

/// As git-config(1) describes it. git stops at a malformed line, and this goes on.
pub fn parse(text: &[u8]) -> Vec<Setting> {
    let lines = text.split_inclusive(|byte| *byte == b'\n');
    let lines = lines.flat_map(|line| line.strip_suffix(b"\r\n").map_or([line, b""], |line| [line, b"\n"]));
    let (mut bytes, mut section, mut settings) =
        (lines.flatten().copied().peekable(), String::new(), Vec::new());
    while let Some(&first) = bytes.peek() {
        if first.is_ascii_alphabetic() {
            let name = format!("{section}.{}", word(&mut bytes));
            while bytes.next_if(|byte| is_blank(*byte)).is_some() {}
            settings.extend(bytes.next_if_eq(&b'=').map(|_| Setting { name, value: value(&mut bytes) }));
            continue;
        }
        bytes.next();
        match first {
            b'#' | b';' => skip_line(&mut bytes),
            b'[' => {
                section = word(&mut bytes);
                skip_subsection(&mut bytes);
            }
            _ => {}
        }
    }
    settings
}

fn word(bytes: &mut Peekable<impl Iterator<Item = u8>>) -> String {
    let next = || bytes.next_if(|byte| byte.is_ascii_alphanumeric() || *byte == b'-');
    std::iter::from_fn(next).map(|byte| char::from(byte.to_ascii_lowercase())).collect()
}

fn skip_subsection(bytes: &mut impl Iterator<Item = u8>) {
    let mut is_quoted = false;
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_quoted = !is_quoted,
            b'\\' => drop(bytes.next()),
            b']' if !is_quoted => return,
            b'\n' => return,
            _ => {}
        }
    }
}

fn value(bytes: &mut impl Iterator<Item = u8>) -> Vec<u8> {
    // Blanks count only once something follows them.
    let (mut value, mut length, mut is_quoted) = (Vec::new(), 0, false);
    while let Some(byte) = bytes.next().filter(|byte| *byte != b'\n') {
        match byte {
            b'#' | b';' if !is_quoted => {
                skip_line(bytes);
                break;
            }
            _ if is_blank(byte) && !is_quoted => {
                value.extend((!value.is_empty()).then_some(byte));
                continue;
            }
            b'"' => is_quoted = !is_quoted,
            b'\\' => value.extend(match bytes.next() {
                Some(b'\n') => None,
                Some(b'n') => Some(b'\n'),
                Some(b't') => Some(b'\t'),
                Some(b'b') => Some(8),
                other => other,
            }),
            _ => value.push(byte),
        }
        length = value.len();
    }
    value.truncate(length);
    value
}

fn skip_line(bytes: &mut impl Iterator<Item = u8>) {
    bytes.find(|byte| *byte == b'\n');
}

fn is_blank(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// `None` if git refuses the file.
    fn as_git_reads(text: &str) -> Option<Vec<Setting>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let mut git = std::process::Command::new("git");
        let listed = git.args(["config", "--list", "--null", "--file"]).arg(file.path()).output().unwrap();
        let setting = |entry: &str| {
            let (name, value) = entry.split_once('\n')?;
            let name = format!("{}.{}", name.split('.').next()?, name.rsplit('.').next()?);
            Some(Setting { name, value: value.into() })
        };
        let settings = String::from_utf8(listed.stdout).unwrap().split('\0').filter_map(setting).collect();
        listed.status.success().then_some(settings)
    }

    #[test]
    fn a_home_folder_is_found_as_git_finds_it() {
        for path in ["~/a", "~root/a", "a/~"] {
            let mut git = std::process::Command::new("git");
            git.env("HOME", "/home").args(["-c", &format!("a.b={path}"), "config", "--type=path", "a.b"]);
            let found = String::from_utf8(git.output().unwrap().stdout).unwrap();
            assert_eq!(expanded(path.as_ref(), "".as_ref(), "/home".as_ref()), Path::new(found.trim_end()));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 300, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        // A bare tab in a value is left out, as git's versions differ on it.
        #[test]
        fn settings_are_read_as_git_reads_them(
            text in r#"\u{feff}?\[Core\](( ?\[(a|A\.b|a "(x|\]|#|\\"|\\\\){0,3}")\]|[ \t]?(# k = v\\\n|\r?\n|bare\n)|\t?(k|Hooks-2)[ \t]?=( |a|é|=|\[|\\[nt"\\]|\\\r?\n|"( |a|#|;|\\"|\\\n){0,3}"){0,6}(;c\\)?\r?\n)){0,8}"#,
        ) {
            prop_assert_eq!(Some(parse(text.as_bytes())), as_git_reads(&text));
        }
    }
}
