//! Asks one of the host's programs something, within bounds.

use std::fs::File;
use std::io::{self, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use zeroize::Zeroizing;

use crate::host::programs::read_until_exit;

const TIME_LIMIT: Duration = Duration::from_secs(30);
pub(crate) const OUTPUT_LIMIT: usize = 1 << 20;

/// What a program said. Either stream may hold a secret.
pub struct Answer {
    pub status: ExitStatus,
    pub stdout: Zeroizing<Vec<u8>>,
    pub stderr: Zeroizing<Vec<u8>>,
}

/// Runs a program to its end. `input` must fit in a pipe.
pub fn ask(mut command: Command, input: &[u8]) -> io::Result<Answer> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    // A program that does not read its input says so by its status.
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input));
    answer_of(child, TIME_LIMIT)
}

/// Runs a program that has a whole file to read, and its own limit on time.
pub fn feed(mut command: Command, input: File, time: Duration) -> io::Result<Answer> {
    answer_of(command.stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?, time)
}

fn answer_of(mut child: Child, time: Duration) -> io::Result<Answer> {
    let output = read_until_exit(&mut child, time);
    if output.is_err() {
        let _ = child.kill();
    }
    let (status, [stdout, stderr]) = (child.wait()?, output?);
    Ok(Answer { status, stdout, stderr })
}

pub(crate) fn too_slow(time: Duration) -> io::Error {
    io::Error::other(format!("it took more than {} s", time.as_secs()))
}

/// The output of a program that must succeed. An error quotes none of it.
pub fn output_of(command: Command) -> io::Result<Zeroizing<Vec<u8>>> {
    match ask(command, b"")? {
        Answer { status, stdout, .. } if status.success() => Ok(stdout),
        Answer { status, .. } => Err(io::Error::other(format!("it ended with {status}"))),
    }
}
