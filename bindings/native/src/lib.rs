//! The FFI surface, for Go and Ruby.
