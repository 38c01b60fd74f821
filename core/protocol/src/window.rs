//! Flow control. A sender spends credit on each piece of data, and the receiver returns it once the
//! data has left its memory.

/// The credit that each direction of a command starts with.
pub const WINDOW: usize = 256 << 10;
/// The most data in one message.
pub const CHUNK: usize = 64 << 10;
/// Charged per message, so that tiny pieces cannot hold more memory than the window says.
const OVERHEAD: usize = 64;

/// What a piece of data of this length costs.
pub const fn cost(length: usize) -> usize {
    length + OVERHEAD
}

/// The credit left in one direction.
#[derive(Debug)]
pub struct Window(usize);

/// The other side spent credit that it did not have, or returned credit that was not spent.
#[derive(Debug, Eq, PartialEq, thiserror::Error)]
#[error("the flow-control window was overrun")]
pub struct Overrun;

impl Window {
    /// The most data that the next message may carry.
    pub fn room(&self) -> usize {
        self.0.saturating_sub(OVERHEAD).min(CHUNK)
    }

    pub fn spend(&mut self, length: usize) -> Result<(), Overrun> {
        self.0 = self.0.checked_sub(cost(length)).ok_or(Overrun)?;
        Ok(())
    }

    pub fn refund(&mut self, credit: usize) -> Result<(), Overrun> {
        if credit < OVERHEAD || credit > WINDOW - self.0 {
            return Err(Overrun);
        }
        self.0 += credit;
        Ok(())
    }
}

impl Default for Window {
    fn default() -> Self {
        Self(WINDOW)
    }
}

/// Credit that a receiver owes, returned in batches to save messages.
#[derive(Debug, Default)]
pub struct Owed(usize);

impl Owed {
    /// Notes that a piece was consumed, and gives the credit to return now, if any.
    pub fn consumed(&mut self, length: usize) -> Option<usize> {
        self.0 += cost(length);
        (self.0 >= WINDOW / 4).then(|| std::mem::take(&mut self.0))
    }
}
