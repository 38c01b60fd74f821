//! The private parsers, for the fuzz targets.

pub use crate::git_index::read as read_git_index;
pub use crate::git_settings::parse as read_git_settings;
