//! Steps through a tar stream. The `tar` crate decodes the headers, but its own iterator holds long names
//! and PAX records of any size in memory.

use std::io::{self, Read};

use tar::{EntryType, Header};

use super::holes::{self, Extent};
use super::{invalid, pax};
use crate::disk::{Attributes, ZEROS};
use crate::errors::over_limit;
use crate::limits;

pub const RECORD: u64 = 512;

/// Reads as the current entry's stored data.
pub struct Archive<'a, R> {
    stream: R,
    allowance: &'a mut u64,
    unread: u64,
    padding: u64,
    pub has_end_mark: bool,
}

pub struct Entry {
    pub path: Vec<u8>,
    /// Every sort of regular file is `Regular`.
    pub kind: EntryType,
    pub attributes: Attributes,
    pub target: Vec<u8>,
    pub device: (u32, u32),
    /// With its holes.
    pub size: u64,
    /// Where its stored data goes, in order.
    pub extents: Vec<Extent>,
}

impl<'a, R: Read> Archive<'a, R> {
    pub fn new(stream: R, allowance: &'a mut u64) -> Self {
        Self { stream, allowance, unread: 0, padding: 0, has_end_mark: false }
    }

    pub fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        let mut extension = pax::Extension::default();
        while let Some(header) = self.next_header()? {
            let kind = header.entry_type();
            if !matches!(kind.as_byte(), b'x' | b'g' | b'L' | b'K' | b'V') {
                return self.entry(&header, extension).map(Some);
            }
            let size = if kind.as_byte() == b'V' { 0 } else { number(&header.as_old().size)? };
            if size > limits::TAR_HEADER {
                return Err(io::Error::other(over_limit("an entry's extended header is over 1 MiB")));
            }
            self.begin_data(size)?;
            let mut bytes = vec![0; size as usize];
            self.read_exact(&mut bytes)?;
            let text = || bytes.split(|byte| *byte == 0).next().map(<[u8]>::to_vec);
            match kind {
                EntryType::XHeader => extension.read(&bytes)?,
                EntryType::GNULongName => extension.path = text(),
                EntryType::GNULongLink => extension.target = text(),
                _ => {}
            }
        }
        Ok(None)
    }

    /// Reads what follows the last entry, which a diff id covers too.
    pub fn drain(mut self) -> io::Result<R> {
        let rest = io::copy(&mut (&mut self.stream).take(self.allowance.saturating_add(1)), &mut io::sink())?;
        self.charge(rest).map(|()| self.stream)
    }

    fn next_header(&mut self) -> io::Result<Option<Header>> {
        io::copy(self, &mut io::sink())?;
        let (padding, mut bytes) =
            (std::mem::take(&mut self.padding), Vec::with_capacity(2 * RECORD as usize));
        (&mut self.stream).take(padding + RECORD).read_to_end(&mut bytes)?;
        let bytes = bytes.get(padding as usize..).unwrap_or_default();
        self.charge(padding + RECORD)?;
        if *bytes == ZEROS[..bytes.len()] {
            self.has_end_mark = !bytes.is_empty();
            return Ok(None);
        }
        if bytes.len() < RECORD as usize {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let (header, mut resummed) = (Header::from_byte_slice(bytes), Header::from_byte_slice(bytes).clone());
        resummed.set_cksum();
        if header.cksum().ok() != resummed.cksum().ok() {
            return Err(invalid("a header's checksum is wrong"));
        }
        Ok(Some(header.clone()))
    }

    fn entry(&mut self, header: &Header, extension: pax::Extension) -> io::Result<Entry> {
        let (fields, kind) = (header.as_old(), header.entry_type());
        let path = extension.sparse_path.or(extension.path).unwrap_or_else(|| header.path_bytes().into());
        let kind = match kind {
            EntryType::Regular if path.ends_with(b"/") => EntryType::Directory,
            EntryType::Continuous | EntryType::GNUSparse => EntryType::Regular,
            kind => kind,
        };
        let small =
            |number: u64| u32::try_from(number).map_err(|_| invalid("an owner or device is too large"));
        let or_field = |given: Option<u64>, field: &[u8]| given.map_or_else(|| number(field), Ok);
        let attributes = Attributes {
            mode: number(&fields.mode)? as u16 & 0o7777,
            uid: small(or_field(extension.uid, &fields.uid)?)?,
            gid: small(or_field(extension.gid, &fields.gid)?)?,
            modified: extension
                .modified
                .map_or_else(|| number(&fields.mtime).map(|time| (time as i64, 0)), Ok)?,
            xattrs: extension.xattrs,
        };
        let device = match kind {
            EntryType::Char | EntryType::Block => {
                let bytes = header.as_bytes();
                (small(number(&bytes[329..337])?)?, small(number(&bytes[337..345])?)?)
            }
            _ => (0, 0),
        };
        // Other kinds have no data, whatever size they claim.
        let stored = if kind == EntryType::Regular { or_field(extension.size, &fields.size)? } else { 0 };
        self.begin_data(stored)?;
        let (size, extents) = match (header.as_gnu(), extension.sparse_size) {
            (Some(gnu), _) if header.entry_type().is_gnu_sparse() => {
                let extents = holes::gnu_map(gnu, &mut self.stream)?;
                self.charge(extents.len() as u64 * RECORD)?;
                (number(&gnu.realsize)?, extents)
            }
            (_, Some(size)) if kind == EntryType::Regular => (size, holes::pax_map(self)?),
            _ => (stored, vec![Extent { offset: 0, length: stored }]),
        };
        holes::check(&extents, size, self.unread)?;
        self.charge(size - self.unread)?;
        let target =
            extension.target.or_else(|| header.link_name_bytes().map(Into::into)).unwrap_or_default();
        Ok(Entry { path, kind, attributes, target, device, size, extents })
    }

    fn begin_data(&mut self, size: u64) -> io::Result<()> {
        (self.unread, self.padding) = (size, size.wrapping_neg() % RECORD);
        self.charge(size)
    }

    fn charge(&mut self, bytes: u64) -> io::Result<()> {
        *self.allowance = self.allowance.checked_sub(bytes).ok_or_else(|| {
            let (free, ratio) = (limits::FREE_EXPANSION >> 30, limits::EXPANSION_RATIO);
            io::Error::other(over_limit(format!(
                "it expands to more than {free} GiB plus {ratio} times its size"
            )))
        })?;
        Ok(())
    }
}

impl<R: Read> Read for Archive<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.unread.min(buffer.len() as u64) as usize;
        self.stream.read_exact(&mut buffer[..wanted])?;
        self.unread -= wanted as u64;
        Ok(wanted)
    }
}

/// Octal, where blank is zero, or GNU's binary form.
pub fn number(field: &[u8]) -> io::Result<u64> {
    if let [first @ 0x80..=0xff, rest @ ..] = field {
        let sign = i128::from((first << 1) as i8 >> 1);
        let value = rest.iter().fold(sign, |value, byte| value << 8 | i128::from(*byte));
        return i64::try_from(value).map(|value| value as u64).map_err(|_| invalid("a number is too large"));
    }
    let digits = field.split(|byte| *byte == 0).next().unwrap_or_default().trim_ascii();
    digits.iter().try_fold(0, |value, digit| match digit {
        b'0'..=b'7' => Ok(value << 3 | u64::from(digit - b'0')),
        _ => Err(invalid("a number is not octal")),
    })
}
