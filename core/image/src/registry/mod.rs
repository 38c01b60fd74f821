//! Pulls from an OCI registry.

use std::collections::BTreeMap;
use std::ffi::OsString;

use crate::errors::unavailable;
use crate::reference::Reference;
use crate::{Image, Options, Result, Store};

pub fn pull(_: &Reference, _: &Store, _: &BTreeMap<OsString, OsString>, _: &Options) -> Result<Image> {
    Err(unavailable("this build cannot pull", "import the image"))
}
