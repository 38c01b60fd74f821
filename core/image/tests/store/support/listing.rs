//! All that can be seen of a tree, to compare a disk with a folder.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use cloche_image::disk::{Kind, Reader};

use super::layout::digest;

pub type Listing = BTreeMap<String, Seen>;

#[derive(Clone, Debug, PartialEq)]
pub struct Seen {
    pub mode: u32,
    pub owner: (u32, u32),
    pub modified: (i64, u32),
    /// The digest of a file's data or of a link's target, or a device's number.
    pub content: String,
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
    /// The first of its names, and how many it has.
    pub links: (String, u64),
}

pub fn of_folder(root: &Path) -> Listing {
    let (mut listing, mut first_names) = (Listing::new(), HashMap::new());
    for entry in walkdir::WalkDir::new(root).sort_by_file_name() {
        let (path, file) = entry.map(|entry| (entry.path().to_owned(), entry.metadata().unwrap())).unwrap();
        let name = path.strip_prefix(root).unwrap().to_str().unwrap().to_owned();
        let content = match file.file_type() {
            kind if kind.is_file() => digest(&fs::read(&path).unwrap()),
            kind if kind.is_symlink() => digest(fs::read_link(&path).unwrap().as_os_str().as_encoded_bytes()),
            _ => file.rdev().to_string(),
        };
        let mut xattrs: BTreeMap<_, _> = cloche_platform::pack::xattrs(&path).unwrap().into_iter().collect();
        xattrs.remove(&b"security.selinux"[..]);
        let first = first_names.entry(file.ino()).or_insert(name.clone()).clone();
        let links = (first, if file.is_dir() { 0 } else { file.nlink() });
        let (owner, modified) = ((file.uid(), file.gid()), (file.mtime(), file.mtime_nsec() as u32));
        listing.insert(name, Seen { mode: file.mode(), owner, modified, content, xattrs, links });
    }
    listing
}

pub fn of_disk(disk: &Path) -> Listing {
    let reader = Reader::new(File::open(disk).unwrap()).unwrap();
    let (mut listing, mut first_names, mut ahead) =
        (Listing::new(), HashMap::new(), vec![(String::new(), reader.root)]);
    while let Some((name, number)) = ahead.pop() {
        let (node, mut data) = (reader.node(number).unwrap(), Vec::new());
        let inode = &node.inode;
        let content = match node.kind {
            Kind::File | Kind::Symlink => {
                reader.data(&node).unwrap().read_to_end(&mut data).map(|_| digest(&data)).unwrap()
            }
            Kind::Folder => "0".into(),
            _ => inode.place.to_string(),
        };
        for block in (0..inode.size.div_ceil(4096)).rev().filter(|_| node.kind == Kind::Folder) {
            for (child, number) in reader.children(&node, block).unwrap().into_iter().rev() {
                ahead.push((
                    Path::new(&name).join(String::from_utf8(child).unwrap()).display().to_string(),
                    number,
                ));
            }
        }
        let first = first_names.entry(number).or_insert(name.clone()).clone();
        let links = (first, if node.kind == Kind::Folder { 0 } else { inode.links.into() });
        let (mode, owner, modified) = (inode.mode.into(), (inode.uid, inode.gid), inode.modified);
        listing.insert(name, Seen { mode, owner, modified, content, xattrs: node.xattrs, links });
    }
    listing
}

/// Compares what is left after `blur` has changed both sides.
#[track_caller]
pub fn assert_same(found: &Listing, expected: &Listing, blur: impl Fn(&mut Seen)) {
    assert_eq!(found.keys().collect::<Vec<_>>(), expected.keys().collect::<Vec<_>>());
    for (name, seen) in found {
        let mut both = [seen.clone(), expected[name].clone()];
        both.iter_mut().for_each(&blur);
        assert_eq!(both[0], both[1], "{name}");
    }
}
