//! Appends to a file in large writes, and leaves holes for blocks of zeros.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};

use cloche_platform::pack;

use crate::Result;
use crate::errors::{store_failed, unreadable};

const CHUNK: usize = 128 << 10;
const BLOCK: usize = 4096;
const WRITE_BEHIND: u64 = 8 << 20;

pub static ZEROS: [u8; CHUNK] = [0; CHUNK];

pub struct Appender {
    file: File,
    buffer: Vec<u8>,
    held: usize,
    flushed: u64,
    /// Where the bytes end that the system was asked to write out.
    started: u64,
}

impl Appender {
    pub fn new(file: File) -> Self {
        Self::for_size(file, CHUNK as u64)
    }

    pub fn for_size(file: File, size: u64) -> Self {
        Self { file, buffer: vec![0; size.clamp(1, CHUNK as u64) as usize], held: 0, flushed: 0, started: 0 }
    }

    pub fn position(&self) -> u64 {
        self.flushed + self.held as u64
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.copy(&mut &bytes[..], bytes.len() as u64)
    }

    pub fn pad_to(&mut self, position: u64) -> Result<()> {
        self.copy(&mut io::repeat(0), position - self.position())
    }

    pub fn copy(&mut self, data: &mut dyn Read, mut left: u64) -> Result<()> {
        while left > 0 {
            let length = left.min((self.buffer.len() - self.held) as u64) as usize;
            data.read_exact(&mut self.buffer[self.held..][..length]).map_err(unreadable)?;
            self.held += length;
            left -= length as u64;
            if self.held == self.buffer.len() {
                self.flush().map_err(store_failed)?;
            }
        }
        Ok(())
    }

    /// The file, with all that was appended.
    pub fn file(&mut self) -> Result<&File> {
        self.flush().and_then(|()| self.file.set_len(self.flushed)).map_err(store_failed)?;
        Ok(&self.file)
    }

    /// Reads back some of one earlier append.
    pub fn read(&mut self, offset: u64, length: usize) -> Result<Vec<u8>> {
        if let Some(start) = offset.checked_sub(self.flushed) {
            return Ok(self.buffer[start as usize..][..length].to_vec());
        }
        let is_written = offset + length as u64 <= self.flushed;
        read_at(if is_written { &self.file } else { self.file()? }, offset, length).map_err(store_failed)
    }

    fn flush(&mut self) -> io::Result<()> {
        let bytes = &self.buffer[..self.held];
        if bytes != ZEROS {
            // The last block is always written, so that all before it can be read back.
            let is_hole = |at: &usize| at + BLOCK < bytes.len() && bytes[*at..][..BLOCK] == ZEROS[..BLOCK];
            let mut start = 0;
            for end in (0..bytes.len()).step_by(BLOCK).filter(is_hole).chain([bytes.len()]) {
                if start < end {
                    self.file.seek(SeekFrom::Start(self.flushed + start as u64))?;
                    self.file.write_all(&bytes[start..end])?;
                }
                start = end + BLOCK;
            }
        }
        self.flushed += std::mem::take(&mut self.held) as u64;
        if self.flushed - self.started >= WRITE_BEHIND {
            pack::start_writing(&self.file, self.started, self.flushed - self.started);
            self.started = self.flushed;
        }
        Ok(())
    }
}

pub fn read_at(mut file: &File, offset: u64, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    file.seek(SeekFrom::Start(offset))?;
    file.read_exact(&mut bytes).map(|()| bytes)
}
