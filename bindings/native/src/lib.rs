//! The FFI surface, for Go and Ruby.
//!
//! No call here waits. Each language is told through a descriptor when to try again, and waits on that in
//! its own scheduler, where a wait holds no thread or lock and can be interrupted.

mod bytes;
mod c;
mod ruby;

use std::sync::Arc;

use cloche_ffi::Operation;

uniffi::setup_scaffolding!();

/// Runs `tell` on cloche's threads once the operation has an event or, `for_room`, once a write would not wait.
/// Cancelling the operation makes both true. Gives what calls that off, or `None` if there are no threads.
fn watch(
    operation: &Arc<Operation>,
    for_room: bool,
    tell: impl FnOnce() + Send + 'static,
) -> Option<impl FnOnce() + Send + 'static> {
    let watched = operation.clone();
    let task = operation.spawn(async move {
        if for_room {
            watched.writable().await;
        } else {
            watched.readable().await;
        }
        tell();
    })?;
    Some(move || task.abort())
}
