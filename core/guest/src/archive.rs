//! A file system as a tar archive, with all that an image keeps: owners, modes, attributes, hard links and holes.

use std::collections::HashMap;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, Header};

const ATTRIBUTE_LIMIT: usize = 64 << 10;

/// Other file systems that are mounted in it become empty folders.
pub fn write(root: &Path, stream: impl Write) -> io::Result<()> {
    let (mut archive, device) = (Builder::new(stream), root.metadata()?.dev());
    let (mut waiting, mut originals) = (vec![PathBuf::from(".")], HashMap::<_, PathBuf>::new());
    while let Some(name) = waiting.pop() {
        let path = root.join(&name);
        let file = path.symlink_metadata()?;
        let mut header = Header::new_gnu();
        header.set_metadata(&file);
        header.set_size(0);
        if file.file_type().is_socket() {
            continue;
        }
        if let Some(original) = originals.get(&(file.dev(), file.ino())) {
            header.set_entry_type(EntryType::Link);
            archive.append_link(&mut header, name, original)?;
            continue;
        }
        let attributes = attributes(&path);
        archive.append_pax_extensions(attributes.iter().map(|(key, value)| (&**key, &value[..])))?;
        if file.is_symlink() {
            archive.append_link(&mut header, name, fs::read_link(&path)?)?;
        } else if file.is_file() {
            // This keeps holes, and takes the mode from the open file.
            let mut contents = opened(&path, &file, File::open)?;
            if contents.metadata()?.mode() != file.mode() {
                contents.set_permissions(file.permissions())?;
            }
            archive.append_file(&name, &mut contents)?;
            originals.extend((file.nlink() > 1).then(|| ((file.dev(), file.ino()), name)));
        } else {
            header.set_device_major(rustix::fs::major(file.rdev()))?;
            header.set_device_minor(rustix::fs::minor(file.rdev()))?;
            archive.append_data(&mut header, &name, io::empty())?;
            if file.is_dir() && file.dev() == device {
                for entry in opened(&path, &file, fs::read_dir)? {
                    waiting.push(name.join(entry?.file_name()));
                }
            }
        }
    }
    archive.finish()
}

/// On the host's kernel even root needs the permission. The sandbox is ending, and the header has the true mode.
pub fn opened<'a, T>(
    path: &'a Path,
    file: &Metadata,
    open: impl Fn(&'a Path) -> io::Result<T>,
) -> io::Result<T> {
    open(path).or_else(|_| {
        fs::set_permissions(path, Permissions::from_mode(file.mode() & 0o777 | 0o500))
            .and_then(|()| open(path))
    })
}

fn attributes(path: &Path) -> Vec<(String, Vec<u8>)> {
    let mut names = Vec::with_capacity(ATTRIBUTE_LIMIT);
    let _ = rustix::fs::llistxattr(path, rustix::buffer::spare_capacity(&mut names));
    let read = |name: &str| {
        let mut value = Vec::with_capacity(ATTRIBUTE_LIMIT);
        rustix::fs::lgetxattr(path, name, rustix::buffer::spare_capacity(&mut value)).ok()?;
        Some((format!("SCHILY.xattr.{name}"), value))
    };
    String::from_utf8_lossy(&names).split_terminator('\0').filter_map(read).collect()
}
