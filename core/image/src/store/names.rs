//! What leads to an image: names, and local sources as they were when last converted.

use std::path::PathBuf;

use cloche_protocol::{Error, ErrorCode};
use serde::{Deserialize, Serialize};

use super::files::{CONTENT, NAMES, SOURCES, read_json};
use super::{Image, Store};
use crate::Result;
use crate::digest::{Digest, is_hex};
use crate::errors::{quoted, unavailable};
use crate::reference::Reference;
use crate::source::Imported;

#[derive(Deserialize, Serialize)]
pub struct Pointer {
    pub id: String,
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stamp: Option<String>,
}

impl Store {
    pub(super) fn set_name(&self, name: &Reference, image: &Image) -> Result<()> {
        let pointer = Pointer { id: image.id().into(), name: Some(name.to_string()), stamp: None };
        let _guard = self.lock_to_change()?;
        self.replace(&self.pointer_path(NAMES, &name.to_string()), &pointer)
    }

    pub(crate) fn convert_if_changed(
        &self,
        source: &str,
        stamp: &Digest,
        convert: impl FnOnce() -> Result<Imported>,
    ) -> Result<Imported> {
        let (path, stamp) = (self.pointer_path(SOURCES, source), Some(stamp.to_string()));
        let unchanged = || -> Result<_> {
            let pointer = read_json::<Pointer>(&path)?.filter(|pointer| pointer.stamp == stamp);
            let Some(Pointer { id, name, .. }) = pointer else { return Ok(None) };
            Ok(self.stored(&id)?.map(|image| Imported { image, name }))
        };
        if let Some(imported) = unchanged()? {
            return Ok(imported);
        }
        let _turn = self.wait_for_turn(Digest::of(source.as_bytes()).hex())?;
        if let Some(imported) = unchanged()? {
            return Ok(imported);
        }
        let imported = convert()?;
        let _guard = self.lock_to_change()?;
        self.replace(&path, &Pointer { id: imported.image.id().into(), name: imported.name.clone(), stamp })?;
        Ok(imported)
    }

    /// Needs the store's lock. A name wins over the start of an id; only then does the result have one.
    pub(super) fn find(&self, text: &str, shortest_id: usize) -> Result<Option<Pointer>> {
        if !is_whole_id(text)
            && let Ok(name) = text.parse::<Reference>()
            && let Some(pointer) = read_json(&self.pointer_path(NAMES, &name.to_string()))?
        {
            return Ok(Some(pointer));
        }
        let start = text.strip_prefix("sha256:").unwrap_or(text);
        if start.len() < shortest_id || !is_hex(start) {
            return Ok(None);
        }
        let mut ids = self.ids()?.into_iter().filter(|id| id.starts_with(start));
        match (ids.next(), ids.next()) {
            (id, None) => Ok(id.map(|id| Pointer { id, name: None, stamp: None })),
            _ => Err(unavailable(format!("several ids begin with {}", quoted(start)), "give more of the id")),
        }
    }

    pub(super) fn ids(&self) -> Result<Vec<String>> {
        let paths = self.paths_in(CONTENT)?;
        let names = paths.iter().filter_map(|path| path.file_name()?.to_str());
        Ok(names.filter(|name| is_whole_id(name)).map(Into::into).collect())
    }

    pub(super) fn pointers(&self, kind: &str) -> Result<Vec<(PathBuf, Pointer)>> {
        let read =
            |path: PathBuf| read_json(&path).map(|found| found.map(|pointer| (path, pointer))).transpose();
        self.paths_in(kind)?.into_iter().filter_map(read).collect()
    }

    fn pointer_path(&self, kind: &str, key: &str) -> PathBuf {
        self.folder.join(kind).join(Digest::of(key.as_bytes()).hex())
    }
}

/// It is never taken for a name, so nothing can stand in for the image that it means.
pub fn is_whole_id(text: &str) -> bool {
    let digits = text.strip_prefix("sha256:").unwrap_or(text);
    digits.len() == 64 && is_hex(digits)
}

pub fn no_such_image(name_or_id: &str) -> Error {
    unavailable(format!("there is no image {}", quoted(name_or_id)), "`cloche image ls` lists them")
}

/// A name that an import may take. A digest would vouch for content that no registry sent.
pub fn checked(name: &str) -> Result<Reference> {
    let reference: Reference = name.parse()?;
    if name == "host" || name.starts_with("oci:") || name.starts_with("sha256:") || reference.digest.is_some()
    {
        return Err(Error::new(
            ErrorCode::InvalidArgument,
            format!("an imported image cannot be called {}", quoted(name)),
            "choose a `NAME[:TAG]` with no digest, other than `host`, `oci` and `sha256`",
        ));
    }
    Ok(reference)
}
