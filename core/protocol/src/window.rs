//! Flow control. A sender spends credit on each piece of data, and the receiver returns it once the
//! data has left its memory.

use crate::command::CommandSpec;
use crate::files::FileTask;

/// The credit that each direction of a command starts with.
pub const WINDOW: usize = 256 << 10;
/// The same for a file task, whose data is in a hurry and waits for nobody.
pub const FILE_WINDOW: usize = 1 << 20;
/// The most data in one message.
pub const CHUNK: usize = 64 << 10;
/// The most that is read from each output after the process ends, but for one chunk: all that a pipe can hold.
/// What its children write later is not the command's output.
pub const LAST_OUTPUT: usize = 1 << 20;
/// Charged per message, so that tiny pieces cannot hold more memory than the window says.
const OVERHEAD: usize = 64;

/// What a piece of data of this length costs.
pub const fn cost(length: usize) -> usize {
    length + OVERHEAD
}

/// The credit left in one direction.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    left: usize,
    size: usize,
}

/// The other side spent credit that it did not have, or returned credit that was not spent.
#[derive(Debug, Eq, PartialEq, thiserror::Error)]
#[error("the flow-control window was overrun")]
pub struct Overrun;

impl Window {
    pub fn of(command: &CommandSpec) -> Self {
        match command.task {
            // What passes through a tunnel may wait for days.
            None | Some(FileTask::Tunnel) => Self::default(),
            Some(_) => Self { left: FILE_WINDOW, size: FILE_WINDOW },
        }
    }

    /// The most data that the next message may carry.
    pub fn room(&self) -> usize {
        self.left.saturating_sub(OVERHEAD).min(CHUNK)
    }

    pub fn spend(&mut self, length: usize) -> Result<(), Overrun> {
        self.left = self.left.checked_sub(cost(length)).ok_or(Overrun)?;
        Ok(())
    }

    pub fn refund(&mut self, credit: usize) -> Result<(), Overrun> {
        if credit < OVERHEAD || credit > self.size - self.left {
            return Err(Overrun);
        }
        self.left += credit;
        Ok(())
    }

    /// The receiver's side of it.
    pub fn owed(&self) -> Owed {
        Owed { credit: 0, batch: self.size / 4 }
    }
}

impl Default for Window {
    fn default() -> Self {
        Self { left: WINDOW, size: WINDOW }
    }
}

/// Credit that a receiver owes, returned in batches to save messages.
#[derive(Debug)]
pub struct Owed {
    credit: usize,
    batch: usize,
}

impl Owed {
    /// Notes that a piece was consumed, and gives the credit to return now, if any.
    pub fn consumed(&mut self, length: usize) -> Option<usize> {
        self.credit += cost(length);
        (self.credit >= self.batch).then(|| std::mem::take(&mut self.credit))
    }
}

impl Default for Owed {
    fn default() -> Self {
        Window::default().owed()
    }
}
