//! What a stream is let do.

use std::io;

use crate::ENTRY_LIMIT;

/// How much may be written, by one stream or by several in turn.
pub struct Allowance {
    size_limit: u64,
    size: u64,
    entries: u64,
}

/// What a stream of changes may choose.
#[derive(Clone, Copy, PartialEq)]
pub enum Trust {
    /// Modes and links.
    Full,
    /// No mode, and no link that could lead out of the root: for a tree whose readers follow links.
    None,
}

impl Allowance {
    pub fn new(size_limit: u64) -> Self {
        Self { size_limit, size: 0, entries: 0 }
    }

    pub(crate) fn count_entry(&mut self) -> io::Result<()> {
        self.entries += 1;
        if self.entries > ENTRY_LIMIT {
            return Err(io::Error::other(format!("it has more than {ENTRY_LIMIT} entries")));
        }
        Ok(())
    }

    pub(crate) fn count_bytes(&mut self, size: u64) -> io::Result<()> {
        self.size = self.size.saturating_add(size);
        if self.size > self.size_limit {
            return Err(io::Error::other(format!("it holds more than {} bytes", self.size_limit)));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_and_their_heads_are_bounded() {
        let mut allowance = Allowance::new(0);
        let counted = (0..2 * ENTRY_LIMIT).take_while(|_| allowance.count_entry().is_ok()).count();
        assert_eq!(counted as u64, ENTRY_LIMIT);
        let failure =
            |length: usize| crate::Item::read(&mut &(length as u32).to_be_bytes()[..]).err().unwrap();
        assert_eq!(failure(crate::ITEM_LIMIT).kind(), io::ErrorKind::UnexpectedEof);
        assert_ne!(failure(crate::ITEM_LIMIT + 1).kind(), io::ErrorKind::UnexpectedEof);
    }
}
