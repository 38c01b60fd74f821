//! What a guest's root is made from.

#![forbid(unsafe_code)]

pub mod host;
pub mod stored;
