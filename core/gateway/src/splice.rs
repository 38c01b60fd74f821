//! Carries bytes both ways without reading them.

use std::io;

use tokio::net::TcpStream;

use crate::net::GuestStream;

/// Passes on a reset as a reset, so that a cut transfer cannot look complete.
struct ResetUnlessDone(Option<TcpStream>);

pub async fn splice(mut guest: GuestStream, outside: TcpStream) -> io::Result<()> {
    let size = if guest.is_roomy() { 256 << 10 } else { 16 << 10 };
    let mut guard = ResetUnlessDone(None);
    tokio::io::copy_bidirectional_with_sizes(&mut guest, guard.0.insert(outside), size, size).await?;
    guard.0 = None;
    Ok(())
}

impl Drop for ResetUnlessDone {
    fn drop(&mut self) {
        let _ = self.0.as_ref().map(TcpStream::set_zero_linger);
    }
}
