//! What the headers before a tar entry say about it.

use std::collections::BTreeMap;
use std::io;

use super::invalid;

#[derive(Default)]
pub struct Extension {
    pub path: Option<Vec<u8>>,
    pub target: Option<Vec<u8>>,
    pub size: Option<u64>,
    pub uid: Option<u64>,
    pub gid: Option<u64>,
    pub modified: Option<(i64, u32)>,
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
    pub sparse_path: Option<Vec<u8>>,
    pub sparse_size: Option<u64>,
}

impl Extension {
    /// Reads records of the form `LENGTH KEY=VALUE\n`. A value may hold any byte.
    pub fn read(&mut self, mut records: &[u8]) -> io::Result<()> {
        self.xattrs.clear();
        while !records.is_empty() {
            let (key, value, rest) =
                split_record(records).ok_or_else(|| invalid("a PAX record is malformed"))?;
            let number = || decimal(value).map(Some).ok_or_else(|| invalid("a PAX number is malformed"));
            records = rest;
            if let Some(name) = key.strip_prefix(b"SCHILY.xattr.") {
                self.xattrs.insert(name.into(), value.into());
            }
            match key {
                _ if value.is_empty() => {}
                b"path" => self.path = Some(value.into()),
                b"linkpath" => self.target = Some(value.into()),
                b"size" => self.size = number()?,
                b"uid" => self.uid = number()?,
                b"gid" => self.gid = number()?,
                b"mtime" => self.modified = Some(time(value).ok_or_else(|| invalid("a time is malformed"))?),
                b"GNU.sparse.name" => self.sparse_path = Some(value.into()),
                b"GNU.sparse.realsize" => self.sparse_size = number()?,
                b"GNU.sparse.size" => return Err(invalid("a sparse file is in a format before 1.0")),
                _ => {}
            }
        }
        Ok(())
    }
}

pub fn decimal(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn split_record(records: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let space = records.iter().position(|byte| *byte == b' ')?;
    let (record, rest) = records.split_at_checked(decimal(&records[..space])?.try_into().ok()?)?;
    let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = pair.iter().position(|byte| *byte == b'=')?;
    Some((&pair[..equals], &pair[equals + 1..], rest))
}

fn time(value: &[u8]) -> Option<(i64, u32)> {
    let text = str::from_utf8(value).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let mut digits = fraction.chars().chain(std::iter::repeat('0')).take(9);
    let nanoseconds = digits.try_fold(0, |sum, digit| Some(sum * 10 + digit.to_digit(10)?))?;
    let seconds: i64 = whole.parse().ok()?;
    if whole.starts_with('-') && nanoseconds > 0 {
        return Some((seconds.checked_sub(1)?, 1_000_000_000 - nanoseconds));
    }
    Some((seconds, nanoseconds))
}
