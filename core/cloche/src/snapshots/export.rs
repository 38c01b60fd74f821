//! A snapshot as one file: zstd of a frame of JSON, and then its parts as trees. Calls block.
//!
//! Such a file may be anyone's. It brings a guest and grants nothing, and only the jailed engine reads its disks.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use cloche_image::Store;
use cloche_platform::random;
use cloche_platform::trees::{self, Packer};
use cloche_policy::printable;
use cloche_protocol::ByteBuf;
use cloche_protocol::agent::WorkspaceSetup;
use cloche_protocol::detached::DISK;
use cloche_protocol::frame::{HOST_LIMIT, encode, read_one};
use cloche_protocol::snapshot::{MEMORY, PROCESSES, SESSION};
use cloche_workspace::review::Copy;

use super::store::{Description, Snapshot, Staged, VERSION};
use crate::detached::Record;
use crate::detached::parts::{COPY, OWN_IMAGE, OWN_IMAGE_FILES};
use crate::folders::Mode;
use crate::home::read_versioned;
use crate::images::HOST;
use crate::{Engine, Error, ErrorCode, Result, absolute, invalid, quoted};

const MAGIC: &[u8; 16] = b"cloche snapshot\n";
const SIZE_LIMIT: u64 = 256 << 30;
const MEMORY_PARTS: [&str; 3] = [MEMORY, SESSION, PROCESSES];

pub fn write(name: &str, file: &Path) -> Result<()> {
    let (snapshot, file) = (Snapshot::open(name)?, absolute(file)?);
    let (record, folder) = (&snapshot.description.sandbox, &snapshot.folder);
    let is_a_tree = record.settings.engine == Some(Engine::Process);
    let stored = record
        .image
        .as_ref()
        .filter(|_| !record.has_own_image)
        .map(|(id, config)| Store::open(config.architecture)?.get(id, &Default::default()));
    let stored = stored.transpose()?;
    let image = match &stored {
        Some(image) => Some(if is_a_tree { image.tree()? } else { image.disk() }),
        None => record.has_own_image.then(|| folder.join(OWN_IMAGE).join(OWN_IMAGE_FILES)),
    };
    let failed = |error| {
        Error::new(
            ErrorCode::Io,
            format!("cannot write {}: {error}", quoted(&file)),
            "check that path, and the room on its disk",
        )
    };
    if is_a_tree && folder.join(COPY).exists() {
        Copy::kept_in(&folder.join(COPY)).map_err(failed)?.tree()?;
    }
    let description = bare(snapshot.description.clone())?;
    let write = || {
        let made = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(&file))?;
        let mut stream = zstd::Encoder::new(BufWriter::new(made.as_file()), 1)?;
        stream.include_checksum(true)?;
        stream.write_all(MAGIC)?;
        stream.write_all(&encode(&(name, ByteBuf::from(serde_json::to_vec(&description)?))))?;
        let mut packer = Packer(stream);
        let parts = [DISK, COPY].into_iter().chain(MEMORY_PARTS).filter(|part| folder.join(part).exists());
        parts.into_iter().try_for_each(|part| packer.add(&folder.join(part), part))?;
        image
            .map(|files| {
                packer.add_folder(OWN_IMAGE, |packer| {
                    packer.add(&files, &format!("{OWN_IMAGE}/{OWN_IMAGE_FILES}"))
                })
            })
            .transpose()?;
        packer.finish()?.finish()?.flush()?;
        made.as_file().sync_all()?;
        Ok(made.persist(&file).map(drop)?)
    };
    write().map_err(failed)
}

/// Gives the name that it is stored under.
pub fn read(file: &Path, name: Option<String>) -> Result<String> {
    let hint = "get the file again, or make it with `cloche snapshot export`";
    let failed = |error: io::Error| {
        let hint =
            if error.kind() == io::ErrorKind::StorageFull { "make room under CLOCHE_HOME" } else { hint };
        invalid(
            format!("cannot import {}: {}", quoted(file), printable(error.to_string().as_bytes(), 300)),
            hint,
        )
    };
    let (mut stream, mut magic) =
        (File::open(file).and_then(zstd::Decoder::new).map_err(failed)?, [0; MAGIC.len()]);
    if let Some(error) =
        stream.read_exact(&mut magic).err().filter(|error| error.kind() == io::ErrorKind::UnexpectedEof)
    {
        return Err(failed(error));
    } else if magic != *MAGIC {
        return Err(invalid(format!("{} is not an exported snapshot", quoted(file)), hint));
    }
    let (own_name, json): (String, ByteBuf) = read_one(&mut stream, HOST_LIMIT).map_err(failed)?;
    let description = bare(read_versioned(&json, VERSION, &quoted(file), hint)?)?;
    let name = name.unwrap_or(own_name);
    Snapshot::check_is_free(&name)?;
    let staged = Staged::new()?;
    let mut unpack = || {
        trees::unpack(&mut stream, &staged.folder, SIZE_LIMIT)?;
        // Reading on to the end is what checks the checksum.
        if stream.read(&mut [0])? > 0 {
            return Err(io::Error::other("it goes on after its end"));
        }
        check_parts(&description, &staged.folder)
    };
    unpack().map_err(failed)?;
    staged.keep_as(&name, &description).map(|()| name)
}

/// Only what describes the guest. It is applied on the way out, and again on the way in.
fn bare(description: Description) -> Result<Description> {
    let Record { settings, image, loose_copy, .. } = description.sandbox;
    let text = |text: &str| printable(text.as_bytes(), 200);
    let copied = settings.workspace.as_ref().filter(|workspace| workspace.mode != Mode::Live);
    let place = copied.map(|workspace| WorkspaceSetup {
        path: cloche_platform::paths::text_in_guest(&cloche_workspace::real_path(&workspace.path)),
        is_writable: workspace.mode == Mode::Review,
    });
    let mut settings = settings.without_grants();
    // A path means nothing on another machine.
    let is_a_name = |name: &&str| *name != HOST && cloche_image::local_path(name).is_none();
    settings.image =
        image.as_ref().map(|_| settings.image.as_deref().filter(is_a_name).map_or("imported".into(), text));
    let sandbox = Record {
        has_own_image: image.is_some(),
        image: image.map(|(_, config)| (String::new(), config)),
        loose_copy: loose_copy.or(place),
        ..Record::new(random::id()?, Default::default(), settings)
    };
    Ok(Description {
        created: text(&description.created),
        source: text(&description.source),
        is_imported: true,
        sandbox,
        ..description
    })
}

/// Each part must be there in the form that the engine takes, and nothing else may be.
fn check_parts(description: &Description, folder: &Path) -> io::Result<()> {
    let (record, is_a_tree) =
        (&description.sandbox, description.sandbox.settings.engine == Some(Engine::Process));
    let mut needed = vec![(Path::new(DISK).to_owned(), is_a_tree)];
    needed.extend(MEMORY_PARTS.iter().filter(|_| description.has_memory).map(|part| (part.into(), false)));
    needed.extend(record.has_own_image.then(|| (Path::new(OWN_IMAGE).join(OWN_IMAGE_FILES), is_a_tree)));
    if record.loose_copy.is_some() {
        needed.extend(Copy::KEPT_FILES.map(|file| (Path::new(COPY).join(file), false)));
        needed.extend(is_a_tree.then(|| (Path::new(COPY).join(Copy::UNPACKED).join(Copy::ROOT), true)));
    }
    let is_whole = needed.iter().all(|(path, is_folder)| {
        let kind = folder.join(path).symlink_metadata();
        kind.is_ok_and(|kind| if *is_folder { kind.is_dir() } else { kind.is_file() })
            && !path.ancestors().any(|step| step.file_name().is_some() && folder.join(step).is_symlink())
    });
    let has_more = fs::read_dir(folder)?
        .flatten()
        .any(|entry| !needed.iter().any(|(path, _)| path.starts_with(entry.file_name())));
    if !is_whole || has_more || (is_a_tree && description.has_memory) {
        return Err(io::Error::other("its parts are not those of a snapshot"));
    }
    Ok(())
}
