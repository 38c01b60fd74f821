//! Extended attributes, which follow their inode.

use std::collections::BTreeMap;

use super::get;
use crate::errors::over_limit;
use crate::{Result, limits};

const HEADER: usize = 12;

/// A disk holds these numbers in place of the prefixes.
const PREFIXES: [(u8, &[u8]); 5] = [
    (1, b"user."),
    (2, b"system.posix_acl_access"),
    (3, b"system.posix_acl_default"),
    (4, b"trusted."),
    (6, b"security."),
];

pub fn encode(xattrs: &BTreeMap<Vec<u8>, Vec<u8>>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for (name, value) in xattrs {
        let Some((index, suffix)) = kept(name) else { continue };
        bytes.resize(bytes.len().max(HEADER), 0);
        if bytes.len() + 4 + suffix.len() + value.len() > limits::XATTRS {
            return Err(over_limit(format!("its extended attributes are over {} KiB", limits::XATTRS >> 10)));
        }
        bytes.extend([suffix.len() as u8, index]);
        bytes.extend((value.len() as u16).to_le_bytes());
        bytes.extend(suffix.iter().chain(value));
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    Ok(bytes)
}

pub fn decode(bytes: &[u8]) -> Option<BTreeMap<Vec<u8>, Vec<u8>>> {
    let (mut xattrs, mut rest) = (BTreeMap::new(), bytes.get(HEADER..).unwrap_or_default());
    while let [name_length, index, ..] = *rest {
        let value_start = 4 + usize::from(name_length);
        let end = value_start + get(rest, 2, 2) as usize;
        let (_, prefix) = PREFIXES.into_iter().find(|(known, _)| *known == index)?;
        xattrs.insert([prefix, rest.get(4..value_start)?].concat(), rest.get(value_start..end)?.to_vec());
        rest = rest.get(end.next_multiple_of(4)..)?;
    }
    Some(xattrs)
}

/// An overlay would obey its own attributes, and an SELinux label is the building machine's.
fn kept(name: &[u8]) -> Option<(u8, &[u8])> {
    let is_foreign = name.starts_with(b"trusted.overlay.")
        || name.starts_with(b"user.overlay.")
        || name == b"security.selinux";
    if is_foreign || name.len() > limits::NAME || name.contains(&0) {
        return None;
    }
    PREFIXES.into_iter().find_map(|(index, prefix)| {
        let suffix = name.strip_prefix(prefix)?;
        (suffix.is_empty() != prefix.ends_with(b".")).then_some((index, suffix))
    })
}
