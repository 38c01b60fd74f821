//! `cloche log`. It reads the file, so it works on a stopped sandbox too.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::time::Duration;

use cloche::{Decision, Error, Result, Ruling, Sandboxes};
use cloche_policy::printable;

use crate::report;

const ROUND: Duration = Duration::from_millis(100);
const LINE_LIMIT: u64 = 1 << 20;

pub async fn print(name: &str, only_denials: bool, follows: bool, as_json: bool) -> Result<()> {
    let (path, id) = (Sandboxes::log_file(name)?, Sandboxes::inspect(name).await?.id);
    let unreadable = |error| Error::io("read the log", error);
    // A log of the user's choosing may be shared.
    let show = |decision: Decision| match decision {
        Decision { ref sandbox, decision, .. }
            if *sandbox != id || (only_denials && decision == Ruling::Allow) =>
        {
            Ok(())
        }
        _ if as_json => report::data(&format!("{}\n", serde_json::json!(decision))),
        _ => report::data(&(as_text(&decision) + "\n")),
    };
    for age in (1..=3).rev() {
        if let Ok(older) = File::open(path.with_added_extension(age.to_string())) {
            read_on(&mut BufReader::new(older), show)?;
        }
    }
    let mut file = BufReader::new(File::open(&path).map_err(unreadable)?);
    loop {
        let is_last =
            !follows || !Sandboxes::inspect(name).await.is_ok_and(|it| it.started.is_some() && it.id == id);
        let position = file.stream_position().map_err(unreadable)?;
        // It was rotated: what it held is now in the first of the older files.
        if file.get_ref().metadata().map_err(unreadable)?.len() < position {
            if let Ok(mut older) = File::open(path.with_added_extension("1")) {
                older.seek(io::SeekFrom::Start(position)).map_err(unreadable)?;
                read_on(&mut BufReader::new(older), show)?;
            }
            file.rewind().map_err(unreadable)?;
        }
        read_on(&mut file, show)?;
        if is_last {
            return Ok(());
        }
        tokio::time::sleep(ROUND).await;
    }
}

/// It stops before a line that is not yet whole.
fn read_on(file: &mut BufReader<File>, show: impl Fn(Decision) -> Result<()>) -> Result<()> {
    let unreadable = |error| Error::io("read the log", error);
    loop {
        let mut line = Vec::new();
        let length = file.by_ref().take(LINE_LIMIT).read_until(b'\n', &mut line).map_err(unreadable)?;
        if !line.ends_with(b"\n") && (length as u64) < LINE_LIMIT {
            return file.seek_relative(-(length as i64)).map_err(unreadable);
        }
        serde_json::from_slice(&line).into_iter().try_for_each(&show)?;
    }
}

fn as_text(decision: &Decision) -> String {
    let word = |value: serde_json::Value| value.as_str().unwrap_or_default().to_owned();
    let words = [
        Some(decision.time.clone()),
        Some(word(serde_json::json!(decision.decision))),
        decision.method.clone(),
        Some(format!("{}:{}{}", decision.host, decision.port, decision.path.as_deref().unwrap_or_default())),
        Some(word(serde_json::json!(decision.reason))),
        decision
            .detail
            .as_ref()
            .or(decision.error.as_ref())
            .or(decision.rule.as_ref())
            .map(|more| format!("({more})")),
    ];
    printable(words.into_iter().flatten().collect::<Vec<_>>().join(" ").as_bytes(), 2000)
}
