//! The FFI surface, as a Python module.
