//! A move arrives as a removal and an addition. Where the addition is not applied, the removal must not be.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::hash::{BuildHasher, Hasher, RandomState};
use std::io::{self, Read, Seek};
use std::path::PathBuf;

use super::change_set::{Record, Version};
use crate::shown;

/// Leaves out the removal of each file whose bytes, or else whose name, went to a path that is not applied.
/// `too_large` has the files of which only the size is known.
pub fn keep_sources(
    records: &mut BTreeMap<PathBuf, Record>,
    contents: &File,
    too_large: &HashMap<u64, PathBuf>,
) -> io::Result<()> {
    let sources = || records.iter().filter(|(_, record)| record.removes_file());
    let sizes: HashSet<_> = sources().map(|(_, record)| size(&record.old)).collect();
    let additions =
        || records.iter().filter(|(_, record)| !matches!(record.new, None | Some(Version::Folder)));
    if sizes.is_empty() || additions().all(|(_, record)| record.is_pending()) {
        return Ok(());
    }
    let hashing = RandomState::new();
    let (mut applied, mut by_bytes, mut by_name) = (HashSet::new(), HashMap::new(), HashMap::new());
    for (path, record) in additions() {
        let is_candidate = sizes.contains(&size(&record.new));
        match if is_candidate { digest(&record.new, contents, &hashing)? } else { None } {
            Some(digest) if record.is_pending() => _ = applied.insert(digest),
            Some(digest) => _ = by_bytes.entry(digest).or_insert(path),
            None => {}
        }
        // A build's output has too many names to tell by.
        if record.old.is_none() && record.left_out.is_some() && record.ignored.is_none() {
            by_name.entry(path.file_name()).or_insert(path);
        }
    }
    let mut kept = Vec::new();
    for (path, record) in sources() {
        let digest = digest(&record.old, contents, &hashing)?;
        let place =
            (digest.and_then(|digest| by_bytes.get(&digest)).or(by_name.get(&path.file_name())).copied())
                .or(too_large.get(&size(&record.old)))
                .filter(|_| !digest.is_some_and(|digest| applied.contains(&digest)));
        let why = |place| format!("it seems to have moved to {}, which is not applied", shown(place));
        kept.extend(place.map(|place| (path.clone(), why(place))));
    }
    for (path, why) in kept {
        records.entry(path).and_modify(|record| record.left_out = Some(why));
    }
    Ok(())
}

fn size(version: &Option<Version>) -> u64 {
    if let Some(Version::File { size, .. }) = version { *size } else { 0 }
}

/// Empty files are all alike, so they have none.
fn digest(version: &Option<Version>, mut contents: &File, hashing: &RandomState) -> io::Result<Option<u64>> {
    match version {
        Some(Version::File { offset, size: size @ 1.., .. }) => {
            contents.seek(io::SeekFrom::Start(*offset))?;
            let (mut data, mut hasher, mut chunk) =
                (contents.take(*size), hashing.build_hasher(), Vec::new());
            while (&mut data).take(1 << 20).read_to_end(&mut chunk)? > 0 {
                hasher.write(&chunk);
                chunk.clear();
            }
            Ok(Some(hasher.finish()))
        }
        Some(Version::Link(target)) => Ok(Some(hashing.hash_one(&target[..]))),
        _ => Ok(None),
    }
}
