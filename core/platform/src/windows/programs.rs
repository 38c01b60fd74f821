//! Waits for a program that was asked something.

use std::io::{self, Read};
use std::os::windows::io::{AsHandle, AsRawHandle};
use std::process::Child;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use windows_sys::Win32::System::Pipes::PeekNamedPipe;
use zeroize::Zeroizing;

use super::calls::wait;
use crate::programs::{OUTPUT_LIMIT, too_slow};

/// These pipes cannot be waited for.
const ROUND: Duration = Duration::from_millis(2);

/// It does not wait for the pipes to close, as a daemon that the program started may hold them.
pub(crate) fn read_until_exit(child: &mut Child, time: Duration) -> io::Result<[Zeroizing<Vec<u8>>; 2]> {
    let (mut stdout, mut stderr) = (child.stdout.take(), child.stderr.take());
    let (mut output, start) =
        ([(), ()].map(|()| Zeroizing::new(Vec::with_capacity(32 << 10))), Instant::now());
    loop {
        let has_ended = wait(&[child.as_handle()], Some(ROUND))?.is_some();
        stdout.iter_mut().try_for_each(|pipe| read_waiting(pipe, &mut output[0]))?;
        stderr.iter_mut().try_for_each(|pipe| read_waiting(pipe, &mut output[1]))?;
        if has_ended {
            return Ok(output);
        } else if start.elapsed() > time {
            return Err(too_slow(time));
        }
    }
}

fn read_waiting(pipe: &mut (impl Read + AsRawHandle), bytes: &mut Vec<u8>) -> io::Result<()> {
    loop {
        let mut waiting = 0;
        // SAFETY: the handle is open, and the other pointers may be null. It fails once the pipe is empty and closed.
        unsafe { PeekNamedPipe(pipe.as_raw_handle(), null_mut(), 0, null_mut(), &mut waiting, null_mut()) };
        if waiting == 0 {
            return Ok(());
        }
        pipe.take(waiting.into()).read_to_end(bytes)?;
        if bytes.len() > OUTPUT_LIMIT {
            return Err(io::Error::other("it printed more than 1 MiB"));
        }
    }
}
