//! Sparse files in a tar stream, in GNU's old form and its PAX form 1.0.

use std::io::{self, Read};

use tar::{GnuExtSparseHeader, GnuHeader, GnuSparseHeader};

use super::archive::{Entry, RECORD, number};
use super::{invalid, pax};
use crate::disk::ZEROS;
use crate::limits;

pub struct Extent {
    pub offset: u64,
    pub length: u64,
}

/// A file's data, with zeros in its holes.
pub struct Filled<'a, R> {
    stored: R,
    extents: &'a [Extent],
    position: u64,
    size: u64,
}

impl<'a, R: Read> Filled<'a, R> {
    pub fn new(stored: R, entry: &'a Entry) -> Self {
        Self { stored, extents: &entry.extents, position: 0, size: entry.size }
    }
}

impl<R: Read> Read for Filled<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let [first, rest @ ..] = self.extents
            && first.offset + first.length <= self.position
        {
            self.extents = rest;
        }
        let length = match self.extents.first() {
            Some(next) if next.offset <= self.position => {
                (&mut self.stored).take(next.offset + next.length - self.position).read(buffer)?
            }
            next => ZEROS.take(next.map_or(self.size, |next| next.offset) - self.position).read(buffer)?,
        };
        self.position += length as u64;
        Ok(length)
    }
}

pub fn gnu_map(header: &GnuHeader, stream: &mut impl Read) -> io::Result<Vec<Extent>> {
    let decode = |slots: &[GnuSparseHeader]| -> io::Result<Vec<_>> {
        let used = slots.iter().filter(|slot| !slot.is_empty());
        used.map(|slot| Ok(Extent { offset: number(&slot.offset)?, length: number(&slot.numbytes)? }))
            .collect()
    };
    let (mut extents, mut continues) = (decode(&header.sparse)?, header.is_extended());
    while continues {
        let mut more = GnuExtSparseHeader::new();
        stream.read_exact(more.as_mut_bytes())?;
        let found = decode(more.sparse())?;
        if found.is_empty() || size_of_val(&extents[..]) as u64 > limits::TAR_HEADER {
            return Err(invalid("a map of holes is too long"));
        }
        extents.extend(found);
        continues = more.is_extended();
    }
    Ok(extents)
}

/// The map starts the data: a count, then offsets and lengths, one a line, padded to a whole record.
pub fn pax_map(data: &mut impl Read) -> io::Result<Vec<Extent>> {
    let (mut numbers, mut line) = (Vec::<u64>::new(), Vec::new());
    for _ in 0..limits::TAR_HEADER / RECORD {
        let mut record = [0; RECORD as usize];
        data.read_exact(&mut record)?;
        for byte in record {
            if byte != b'\n' {
                line.push(byte);
                continue;
            }
            numbers.push(pax::decimal(&line).ok_or_else(|| invalid("a map of holes is malformed"))?);
            line.clear();
            if (numbers.len() as u64 - 1) / 2 == numbers[0] {
                let pairs = numbers[1..].chunks_exact(2);
                return Ok(pairs.map(|pair| Extent { offset: pair[0], length: pair[1] }).collect());
            }
        }
    }
    Err(invalid("a map of holes is too long"))
}

/// Extents must be in order, within the file, and account for all that is stored.
pub fn check(extents: &[Extent], size: u64, stored: u64) -> io::Result<()> {
    let totals = extents.iter().try_fold((0, 0), |(end, sum), extent| {
        let next = extent.offset.checked_add(extent.length)?;
        (end <= extent.offset && next <= size).then(|| (next, sum + extent.length))
    });
    match totals {
        Some((_, sum)) if sum == stored => Ok(()),
        _ => Err(invalid("a map of holes does not fit its file")),
    }
}
