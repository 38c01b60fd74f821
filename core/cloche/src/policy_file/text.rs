//! Text files, however an editor saved them.

use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

use crate::{Result, invalid, quoted, read_small};

/// Reads UTF-8 or UTF-16, with or without a byte-order mark.
pub fn read(path: &Path, what: &str) -> Result<String> {
    let bytes = read_small(path, what)?;
    let (encoding, mark) = Encoding::for_bom(&bytes).unwrap_or(match bytes[..] {
        [_, 0, ..] => (UTF_16LE, 0),
        [0, _, ..] => (UTF_16BE, 0),
        _ => (UTF_8, 0),
    });
    // A guess at another encoding could change a path or a name.
    let text = encoding
        .decode_without_bom_handling_and_without_replacement(&bytes[mark..])
        .filter(|text| !text.contains('\0'));
    text.map(Into::into).ok_or_else(|| {
        invalid(format!("{what} {} is not UTF-8 or UTF-16 text", quoted(path)), "save it as UTF-8")
    })
}
