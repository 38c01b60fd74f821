//! `cloche policy`. Nothing here reads a secret or runs a command.

use cloche::{PolicyFile, Result, Verdict};

use crate::arguments::Policy;
use crate::report;

/// The exit status for a bad file or request.
pub const BAD_INPUT: u8 = 2;

pub fn policy(arguments: Policy) -> u8 {
    try_policy(arguments).unwrap_or_else(|error| {
        report::failure(&error);
        BAD_INPUT
    })
}

fn try_policy(arguments: Policy) -> Result<u8> {
    let (status, text) = match arguments {
        Policy::Validate { file } => PolicyFile::load(file).map(|_| (0, "valid\n".into()))?,
        Policy::Check { file, request } => match PolicyFile::load(file)?.check(&request.join(" "))? {
            Verdict::Allow(rule) => (0, format!("allow: by the rule `{rule}`\n")),
            Verdict::Deny(denial) => (1, format!("deny: {denial}\n")),
        },
        Policy::Import { file } => {
            let imported = cloche::import_srt(file)?;
            imported.notes.iter().for_each(report::say);
            (0, imported.policy)
        }
    };
    report::data(&text).map(|()| status)
}
