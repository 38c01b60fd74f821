//! The relay of commands, for the fuzz targets. It starts no engine.

pub use crate::failure::Failure;
pub use crate::relay::{Action, Relay};
