//! cloche's own words, which go to stderr, and its data, which goes to stdout.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io;

use cloche::{Channel, Denial, Error, ErrorCode, ProtectedChange, Warning};
use cloche_platform::terminal::write_output;

/// The exit status when cloche itself fails.
pub const FAILED: u8 = 125;
const DENIALS_SHOWN: usize = 10;

pub fn say(text: impl Display) {
    write(&format!("cloche: {text}\n"));
}

/// Prints an error, and gives the exit status for it.
pub fn failure(error: &Error) -> u8 {
    let mut text = format!("error: {error}\n\n");
    if let Some(console) = error.console() {
        let source =
            if error.code() == ErrorCode::SetupFailed { "its output" } else { "the guest's console" };
        text += &format!("the end of {source}:\n");
        text.extend(console.lines().map(|line| format!("  | {line}\n")));
        text += "\n";
    }
    write(&format!("{text}hint: {}\n", error.hint()));
    error.status()
}

pub fn port(port: &cloche::PublishedPort) {
    say(format_args!("the guest's port {} is at {}", port.guest, port.host));
}

/// `sandbox` is the name of a detached one.
pub fn denials(denials: &[Denial], sandbox: Option<&str>) {
    let remedy = |flags: String| match (sandbox, flags.strip_prefix("--allow ")) {
        (Some(name), Some(rules)) => format!("cloche allow {name} {}", rules.replace(" --allow ", " ")),
        _ => flags,
    };
    for denial in denials.iter().take(DENIALS_SHOWN) {
        match denial.allowing_flag().map(remedy) {
            Some(flag) => say(format_args!("denied {denial}; to allow it: {flag}")),
            None => say(format_args!("denied {denial}")),
        }
    }
    if denials.len() > DENIALS_SHOWN {
        let way = sandbox.map_or("--log FILE".into(), |name| format!("cloche log {name}"));
        say(format_args!("more was denied; see it with `{way}`"));
    }
}

pub fn warnings(warnings: &[Warning]) {
    // A flood of one kind must not hide a rejected secret.
    let (secrets, others): (Vec<_>, Vec<_>) =
        warnings.iter().partition(|warning| !matches!(warning, Warning::Unreached { .. }));
    secrets
        .into_iter()
        .chain(others.into_iter().take(DENIALS_SHOWN))
        .for_each(|warning| say(format_args!("warning: {warning}")));
}

pub fn protected_changes(changes: &[ProtectedChange]) {
    changes.iter().for_each(|change| say(format_args!("warning: {change}")));
}

pub fn table(rows: Vec<Vec<String>>) -> cloche::Result<()> {
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    data(&rows.iter().map(line).collect::<String>())
}

pub fn json(value: &impl serde::Serialize) -> cloche::Result<()> {
    let text = serde_json::to_string_pretty(value).map_err(|error| Error::io("write JSON", error))?;
    data(&(cloche_policy::printable_json(&text) + "\n"))
}

pub fn data(text: &str) -> cloche::Result<()> {
    write_output(false, text.as_bytes()).map_err(|error| Error::io("write to stdout", error))
}

/// Writes a guest's bytes from another thread, as their reader may be slow.
pub async fn output(channel: Channel, bytes: Vec<u8>) -> io::Result<()> {
    tokio::task::spawn_blocking(move || write_output(channel == Channel::Stderr, &bytes)).await?
}

/// Unlike `eprint!`, this does not panic when nobody reads.
pub fn write(text: &str) {
    let _ = write_output(true, text.as_bytes());
}

pub fn invalid(message: impl Into<String>, hint: impl Into<String>) -> Error {
    Error::new(ErrorCode::InvalidArgument, message, hint)
}

/// Foreign text, as a message may quote it.
pub fn quoted(text: impl AsRef<OsStr>) -> String {
    format!("`{}`", cloche_policy::printable(text.as_ref().as_encoded_bytes(), 300))
}
