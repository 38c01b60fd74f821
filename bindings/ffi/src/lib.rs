//! The one surface between cloche and its SDKs: [start](Operation::start) an operation, take its
//! [next](Operation::next) event, [write](Operation::write) to it, [cancel](Operation::cancel) it.
//!
//! [`schema`] describes every operation, and each SDK's types and methods are generated from it.
//! `bindings/README.md` has the wire's conventions. No call here needs an async runtime of the caller's.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod call;
mod events;
mod host;
mod operation;
mod operations;
mod wire;

pub use cloche::set_packaged_runtime;
use cloche::{Error, ErrorCode};
pub use events::{Event, Kind};
pub use operation::{Operation, Written};
pub use operations::schema;

/// The release that this is part of. An SDK refuses a library of another.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

fn invalid(message: impl Into<String>, hint: impl Into<String>) -> Error {
    Error::new(ErrorCode::InvalidArgument, message, hint)
}

fn internal(what: impl std::fmt::Display) -> Error {
    let what = cloche_policy::printable(what.to_string().as_bytes(), 400);
    Error::new(
        ErrorCode::Internal,
        format!("cloche has a fault: {what}"),
        "please report it, with this message",
    )
}

/// No state here is left half changed by a panic.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
