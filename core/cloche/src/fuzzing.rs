//! The reader of an interpreter's streams, for the fuzz targets.

pub use crate::code::Collector;
