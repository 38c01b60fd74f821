//! The FFI surface, as a Node module.
