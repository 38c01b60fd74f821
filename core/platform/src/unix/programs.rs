//! Waits for a program that was asked something.

use std::io::{self, Read};
use std::process::Child;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::Pid;
use zeroize::Zeroizing;

use crate::programs::{OUTPUT_LIMIT, too_slow};
use crate::system::processes::exit_of;

/// It does not wait for the pipes to close, as a daemon that the program started may hold them.
pub(crate) fn read_until_exit(child: &mut Child, time: Duration) -> io::Result<[Zeroizing<Vec<u8>>; 2]> {
    let (exit, start) = (exit_of(Pid::from_child(child))?, Instant::now());
    let pipes = [child.stdout.take().map(Into::into), child.stderr.take().map(Into::into)];
    let mut pipes = pipes.map(|pipe: Option<std::os::fd::OwnedFd>| pipe.map(std::fs::File::from));
    pipes.iter().flatten().try_for_each(|pipe| fcntl_setfl(pipe, OFlags::NONBLOCK))?;
    let mut output = [(), ()].map(|()| Zeroizing::new(Vec::with_capacity(32 << 10)));
    loop {
        let left = time.checked_sub(start.elapsed()).ok_or_else(|| too_slow(time))?;
        let mut waiting = vec![PollFd::new(&exit, PollFlags::IN)];
        waiting.extend(pipes.iter().flatten().map(|pipe| PollFd::new(pipe, PollFlags::IN)));
        rustix::io::retry_on_intr(|| poll(&mut waiting, left.try_into().ok().as_ref()))?;
        let has_ended = !waiting[0].revents().is_empty();
        for (pipe, bytes) in pipes.iter_mut().zip(&mut output) {
            if pipe.as_ref().is_some_and(|pipe| pipe.take(OUTPUT_LIMIT as u64 + 1).read_to_end(bytes).is_ok())
            {
                *pipe = None;
            }
            if bytes.len() > OUTPUT_LIMIT {
                return Err(io::Error::other("it printed more than 1 MiB"));
            }
        }
        if has_ended {
            return Ok(output);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use crate::programs::output_of;

    fn sh(script: &str) -> Result<Vec<u8>, String> {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        output_of(command).map(|output| output.to_vec()).map_err(|error| error.to_string())
    }

    #[test]
    fn output_is_bounded_and_a_failure_quotes_none() {
        assert_eq!(sh("echo out; echo noise >&2; sleep 2 &").unwrap(), b"out\n");
        assert_eq!(sh("echo key; echo key >&2; exit 3").unwrap_err(), "it ended with exit status: 3");
        assert_eq!(sh("exec yes").unwrap_err(), "it printed more than 1 MiB");
    }
}
