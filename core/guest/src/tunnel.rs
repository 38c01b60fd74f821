//! Joins a task's stdin and stdout to a socket in the guest.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use cloche_protocol::window::CHUNK;
use rustix::net::{Shutdown, shutdown};

/// Once connected it writes a newline to stderr, and waits for one byte of input.
pub fn carry(to: &str, mut input: impl Read + Send + 'static) -> io::Result<()> {
    let mut socket = File::from(connect(to)?);
    io::stderr().write_all(b"\n")?;
    input.read_exact(&mut [0])?;
    let mut sending = socket.try_clone()?;
    std::thread::Builder::new()
        .spawn(move || drop((pour(&mut input, &mut sending), shutdown(&sending, Shutdown::Write))))?;
    pour(&mut socket, &mut File::from(io::stdout().as_fd().try_clone_to_owned()?))
}

/// `io::copy` would splice, and hold a pipe's lock while it waits.
fn pour(from: &mut impl Read, to: &mut File) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            read => to.write_all(&buffer[..read])?,
        }
    }
}

/// The agent is static, and so has no resolver.
fn connect(to: &str) -> io::Result<OwnedFd> {
    if to.starts_with('/') {
        return UnixStream::connect(to).map(Into::into);
    }
    let parsed = to.rsplit_once(':').and_then(|(host, port)| {
        let hosts: Vec<IpAddr> = if host == "localhost" {
            vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]
        } else {
            vec![host.parse().ok()?]
        };
        let port = port.parse().ok()?;
        Some(hosts.into_iter().map(|host| SocketAddr::new(host, port)).collect::<Vec<_>>())
    });
    let socket =
        TcpStream::connect(&parsed.ok_or(io::Error::other("it is neither `localhost` nor an address"))?[..])?;
    socket.set_nodelay(true).map(|()| socket.into())
}
