//! `cloche policy`. Nothing here reads a secret or runs its command.

use cloche::{PolicyFile, Preset, Result, Verdict};
use serde_json::json;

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
        Policy::Validate { file } => {
            let warnings = PolicyFile::load(file)?.warnings()?;
            warnings.iter().for_each(|warning| report::say(format_args!("warning: {warning}")));
            (0, "valid\n".into())
        }
        Policy::Compare { old, new, json } => {
            let gains = PolicyFile::compare(&PolicyFile::load(old)?, &PolicyFile::load(new)?)?;
            match &gains[..] {
                _ if json => return report::json(&gains).map(|()| u8::from(!gains.is_empty())),
                [] => (0, "nothing more is granted\n".into()),
                _ => (1, gains.iter().map(|gain| format!("more: {gain}\n")).collect()),
            }
        }
        Policy::Suggest { log, denied } => {
            let suggestion = cloche::suggest(log, denied)?;
            suggestion.notes.iter().for_each(report::say);
            (0, suggestion.policy)
        }
        Policy::Schema => (0, PolicyFile::json_schema()),
        Policy::Check { file, request } => match PolicyFile::load(file)?.check(&request.join(" "))? {
            Verdict::Allow(rule) => (0, format!("allow: by the rule `{rule}`\n")),
            Verdict::Deny(denial) => (1, format!("deny: {denial}\n")),
        },
        Policy::Import { file } => {
            let imported = cloche::import_srt(file)?;
            imported.notes.iter().for_each(report::say);
            (0, imported.policy)
        }
        Policy::Preset { name: None, json: true } => return report::json(&Preset::names()?).map(|()| 0),
        Policy::Preset { name: None, json: false } => (0, Preset::names()?.join("\n") + "\n"),
        Policy::Preset { name: Some(name), json: true } => {
            return report::json(&Preset::expand(&name)?).map(|()| 0);
        }
        Policy::Preset { name: Some(name), json: false } => {
            let preset = Preset::expand(&name)?;
            preset.notices.iter().for_each(report::say);
            (0, as_policy(&preset))
        }
    };
    report::data(&text).map(|()| status)
}

/// JSON's strings are YAML's too.
fn as_policy(preset: &Preset) -> String {
    let section = |heading: &str, lines: Vec<String>| {
        if lines.is_empty() { String::new() } else { format!("{heading}\n{}\n", lines.join("\n")) }
    };
    let list = |items: &[String]| items.iter().map(|item| format!("    - {}", json!(item))).collect();
    let cas: Vec<_> = preset.upstream_ca.iter().map(|path| path.to_string_lossy().into_owned()).collect();
    let file = |(path, text): &(String, String)| {
        section(
            &format!("# It also writes {path} in the guest:"),
            text.lines().map(|line| format!("#   {}", line.escape_debug()).replace("\\\"", "\"")).collect(),
        )
    };
    [
        "network:\n".into(),
        section("  allow:", list(&preset.allow)),
        section("  deny:", list(&preset.deny)),
        section(
            "  resolve:",
            preset
                .resolve
                .iter()
                .map(|(name, address)| format!("    {}: {}", json!(name), json!(address)))
                .collect(),
        ),
        section("  upstream_ca:", list(&cas)),
        section(
            "env:",
            preset.env.iter().map(|(name, value)| format!("  {}: {}", json!(name), json!(value))).collect(),
        ),
        preset.files.iter().map(file).collect(),
    ]
    .concat()
}
