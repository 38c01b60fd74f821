//! What a guest's root is made from: the host's own programs, or an image in the [`Store`].

#![forbid(unsafe_code)]

mod config;
mod convert;
mod digest;
pub mod disk;
mod errors;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
pub mod host;
mod layer;
pub mod limits;
mod manifest;
mod options;
mod reference;
mod registry;
mod source;
mod store;
pub mod stored;

pub use config::Config;
pub use options::{Options, Progress};
pub use source::local_path;
pub use store::{Image, ImageInfo, Store};

type Result<T, E = cloche_protocol::Error> = std::result::Result<T, E>;
