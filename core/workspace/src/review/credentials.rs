//! Takes the credentials out of a repository's settings. CI checkouts keep their token there.

use std::io::{self, Read};
use std::path::Path;

use cloche_platform::pack::open_regular;

use crate::git;

const SIZE_LIMIT: u64 = 1 << 20;
const LOG_LIMIT: u64 = 64 << 20;
/// No key that holds one of these words is kept, nor any in such a section.
const TELLING: [&str; 11] = [
    "credential",
    "proxy",
    "extraheader",
    "helper",
    "askpass",
    "cookie",
    "pass",
    "token",
    "secret",
    "sslkey",
    "include",
];

/// What the guest gets of a file in which git may have left a credential. `None` for any other file.
pub fn cleaned(file: &Path) -> io::Result<Option<Vec<u8>>> {
    let clean = if git::holds_settings(file) {
        without
    } else if git::is_log(file) {
        without_in_log
    } else {
        return Ok(None);
    };
    open_regular(file).and_then(clean).map(Some)
}

fn without(settings: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    settings.take(SIZE_LIMIT).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes).replace("\\\r\n", "").replace("\\\n", "");
    let is_telling = |name: &str| TELLING.iter().any(|word| name.to_ascii_lowercase().contains(word));
    let (mut kept, mut is_section_dropped) = (String::new(), false);
    for line in text.lines().map(|line| line.trim_start_matches('\u{feff}').trim()) {
        // A key may follow its section's name on the same line.
        let end =
            line.find("\"]").map(|quote| quote + 1).or(line.find(']')).filter(|_| line.starts_with('['));
        let (section, setting) = line.split_at(end.map_or(0, |end| end + 1));
        if !section.is_empty() {
            is_section_dropped = is_telling(section.split([' ', '.']).next().unwrap_or_default());
        }
        let is_kept = !setting.trim().starts_with(['#', ';'])
            && !is_telling(setting.split('=').next().unwrap_or_default());
        for part in [section, if is_kept { setting.trim() } else { "" }]
            .into_iter()
            .filter(|part| !is_section_dropped && !part.is_empty())
        {
            kept += &(without_logins(part) + "\n");
        }
    }
    Ok(kept.into())
}

/// git notes the URL of each pull, with its login.
fn without_in_log(log: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    log.take(LOG_LIMIT).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).split_inclusive('\n').map(without_logins).collect::<String>().into())
}

/// A user name alone may be a token too, but for SSH. So may a query.
fn without_logins(text: &str) -> String {
    let mut parts = text.split("://");
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |mut text, rest| {
        let login = rest[..rest.find(['/', ' ']).unwrap_or(rest.len())].rfind('@');
        let start =
            login.filter(|end| !text.ends_with("ssh") || rest[..*end].contains(':')).map_or(0, |end| end + 1);
        let rest = &rest[start..];
        let (url, after) =
            rest.split_at(rest.find(|c: char| c.is_whitespace() || c == '"').unwrap_or(rest.len()));
        text.extend(["://", url.split('?').next().unwrap_or_default(), after]);
        text
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_proxy_and_a_query_go() {
        let settings = "[http]\nproxy = me:hunter2@a.test:80\n[url \"https://a.test/?k=hunter2\"]\nurl = \"https://a.test/x?k=hunter2\"\n";
        let kept = "[http]\n[url \"https://a.test/\"]\nurl = \"https://a.test/x\"\n";
        assert_eq!(super::without(settings.as_bytes()).unwrap(), kept.as_bytes());
        let log = super::without_in_log(&b"pull https://a.test/x?k=hunter2 main: why?\n"[..]).unwrap();
        assert_eq!(log, b"pull https://a.test/x main: why?\n");
    }

    #[test]
    fn tokens_go_and_the_rest_stays() {
        let settings = "[core]\n\tbare = false\n\taskPass = hunter2\n[remote \"token-fix\"]\n\turl = https://me:hunter2@a.test/x@y\n\tpushurl = ssh://git@a.test/x\n\
            [http \"https://a.test/\"] extraHeader = AUTHORIZATION: \\\n basic hunter2\n[credential]\n\tusername = hunter2\n# hunter2\n\
            [url \"https://hunter2@a.test/\"]\n\tinsteadOf = git@a.test:\n[includeIf \"gitdir:/\"]\n\tpath = hunter2\n";
        assert_eq!(
            String::from_utf8(super::without(settings.as_bytes()).unwrap()).unwrap(),
            "[core]\nbare = false\n[remote \"token-fix\"]\nurl = https://a.test/x@y\npushurl = ssh://git@a.test/x\n\
             [http \"https://a.test/\"]\n[url \"https://a.test/\"]\ninsteadOf = git@a.test:\n"
        );
    }
}
