use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// A TCP server that speaks first, and answers only once the client has half-closed.
pub struct RawServer {
    pub address: SocketAddr,
    connections: Arc<AtomicUsize>,
}

impl RawServer {
    pub fn start() -> Self {
        let listener = TcpListener::bind((crate::certificates::own_address(), 0)).unwrap();
        let server = Self { address: listener.local_addr().unwrap(), connections: Arc::default() };
        let connections = server.connections.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                connections.fetch_add(1, Ordering::Relaxed);
                std::thread::spawn(move || {
                    let mut heard = Vec::new();
                    stream.write_all(b"hello\n")?;
                    stream.read_to_end(&mut heard)?;
                    stream.write_all(&heard)
                });
            }
        });
        server
    }

    pub fn connections(&self) -> usize {
        self.connections.load(Ordering::Relaxed)
    }
}
