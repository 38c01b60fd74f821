//! A live folder: a part of the host that the guest is given.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// All the paths in the lists are relative to `host`, and hold no link but perhaps their last name.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Folder {
    /// Absolute, with no link in it. It may be a single file.
    pub host: String,
    pub guest: String,
    /// The empty path means all of it, and an empty list none.
    pub writable: Vec<OsString>,
    /// Read-only even where their surroundings are not.
    pub protected: Vec<OsString>,
    /// Folders that cannot be moved, as that would take protected paths out of their place.
    pub pinned: Vec<OsString>,
}
