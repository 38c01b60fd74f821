//! The failures that several parts share.

use std::fmt::Display;
use std::io;
use std::path::Path;

use cloche_policy::printable;
use cloche_protocol::{Error, ErrorCode};

pub fn unavailable(message: impl Into<String>, hint: impl Into<String>) -> Error {
    Error::new(ErrorCode::ImageUnavailable, message, hint)
}

pub fn malformed(message: impl Into<String>) -> Error {
    unavailable(message, "build or export the image again")
}

pub fn over_limit(message: impl Into<String>) -> Error {
    Error::new(
        ErrorCode::LimitReached,
        message,
        "make the image smaller; docs/image-store.md lists the limits",
    )
}

/// A failure to read an image's own bytes.
pub fn unreadable(error: io::Error) -> Error {
    match error.downcast::<Error>() {
        Ok(error) => error,
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => truncated("it ends too soon"),
        Err(error) => malformed(format!("it cannot be read: {}", shown(error))),
    }
}

pub fn truncated(detail: impl Display) -> Error {
    unavailable(format!("it is truncated: {detail}"), "fetch or export the image again")
}

pub fn cannot_read(path: &Path, error: io::Error) -> Error {
    unavailable(
        format!("cannot read {}: {error}", quoted_path(path)),
        "check that it exists, and that you may read it",
    )
}

/// A failure of the store's own files.
pub fn store_failed(error: io::Error) -> Error {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    let (message, hint) = match error.kind() {
        StorageFull | QuotaExceeded | FileTooLarge => (
            format!("the disk that holds the image store is full: {}", shown(error)),
            "free some space, as `cloche prune` does, or set CLOCHE_HOME to a larger disk",
        ),
        _ => {
            (format!("cannot use the image store: {}", shown(error)), "check its folder, or set CLOCHE_HOME")
        }
    };
    Error::new(ErrorCode::Io, message, hint)
}

/// Says which part of an image an error is about. The store's own failures are about none.
pub fn within(context: impl Display, error: Error) -> Error {
    match error.code() {
        ErrorCode::Io => error,
        code => Error::new(code, format!("{context}: {error}"), error.hint()),
    }
}

pub fn shown(text: impl Display) -> String {
    printable(text.to_string().as_bytes(), 300)
}

pub fn quoted(text: impl AsRef<[u8]>) -> String {
    format!("`{}`", printable(text.as_ref(), 200))
}

pub fn quoted_path(path: &Path) -> String {
    quoted(path.as_os_str().as_encoded_bytes())
}
