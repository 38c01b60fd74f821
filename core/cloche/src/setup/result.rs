//! Takes a step's result from its guest, which is held to the size of its disk.

use std::fs::File;
use std::io::{Read, Seek, Write};

use crate::{Error, ErrorCode, Result};

/// With its runs of zeros.
const LENGTH_LIMIT: u64 = 64 << 30;
const PIECE: usize = 64 << 10;
static ZEROS: [u8; PIECE] = [0; PIECE];

/// The most room that the archive of an image of `image_size` bytes may take, after a step with this disk.
pub fn room(image_size: u64, disk_mib: Option<u32>) -> u64 {
    let usual = || (cloche_platform::machine::memory_mib() / 4).max(8192);
    let disk = disk_mib.map_or_else(usual, u64::from) << 20;
    // An archive pads and describes each file at greater length than a disk does.
    image_size.saturating_add(disk).saturating_mul(2).saturating_add(64 << 20)
}

/// Zeros take no room: a VM cannot see the holes in its image's files.
pub fn save(mut archive: impl Read, mut file: &File, room: u64) -> Result<()> {
    let failed = |error| Error::io("write a temporary file", error);
    let (mut piece, mut length, mut taken) = (Vec::with_capacity(PIECE), 0, 0);
    loop {
        piece.clear();
        let read = archive.by_ref().take(PIECE as u64).read_to_end(&mut piece).map_err(failed)?;
        if read == 0 {
            return file.set_len(length).map_err(failed);
        }
        let is_hole = piece == ZEROS;
        length += read as u64;
        taken += if is_hole { 0 } else { read as u64 };
        if taken > room || length > LENGTH_LIMIT {
            return Err(Error::new(
                ErrorCode::LimitReached,
                format!("it is larger than {} MiB", if taken > room { room } else { LENGTH_LIMIT } >> 20),
                "leave less behind; a result may be twice its image and `--disk` together, and at most 64 GiB",
            ));
        }
        if is_hole { file.seek_relative(PIECE as i64) } else { file.write_all(&piece) }.map_err(failed)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_not_zero_counts() {
        let archive = [&[1; PIECE][..], &[0; 9 * PIECE], &[2; PIECE], &ZEROS].concat();
        let file = tempfile::NamedTempFile::new().unwrap();
        save(&archive[..], file.as_file(), 2 * PIECE as u64).unwrap();
        assert!(std::fs::read(&file).unwrap() == archive);
        let refusal = save(&archive[..], file.as_file(), 2 * PIECE as u64 - 1).unwrap_err();
        assert_eq!(refusal.code(), ErrorCode::LimitReached);
    }

    #[test]
    fn endless_zeros_are_refused() {
        let (mut zeros, file) = (std::io::repeat(0).take(u64::MAX), tempfile::tempfile().unwrap());
        let refusal = save(&mut zeros, &file, 0).unwrap_err();
        assert!(refusal.to_string().contains("larger than 65536 MiB"), "{refusal}");
        assert_eq!(u64::MAX - zeros.limit(), LENGTH_LIMIT + PIECE as u64);
    }
}
