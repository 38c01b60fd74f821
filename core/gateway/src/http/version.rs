//! Tells HTTP, and its version, from a connection's first bytes or its TLS handshake.

use crate::tls::HTTP_2;

const PREFACE: &[u8] = b"PRI * HTTP/2.0";

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Version {
    One,
    Two,
}

impl Version {
    pub fn of_first_bytes(bytes: &[u8]) -> Self {
        if bytes.starts_with(PREFACE) { Self::Two } else { Self::One }
    }

    pub fn of_alpn(name: Option<&[u8]>) -> Self {
        if name == Some(HTTP_2) { Self::Two } else { Self::One }
    }
}

/// Of the ALPN names that a guest offers, the one to use when the gateway answers by itself.
pub fn plainest(mut offered: Vec<Vec<u8>>) -> Option<Vec<u8>> {
    offered.sort_by_key(|name| name == HTTP_2);
    offered.into_iter().next()
}

pub fn has_a_request_line(bytes: &[u8]) -> bool {
    bytes.starts_with(PREFACE) || parse(bytes).is_some_and(|version| version.is_some())
}

pub fn may_begin_a_request(bytes: &[u8]) -> bool {
    parse(bytes).is_some()
}

/// `None` if the first line is not that of a request, else its minor version if it has come.
fn parse(bytes: &[u8]) -> Option<Option<u8>> {
    let mut request = httparse::Request::new(&mut []);
    let line = bytes.split_inclusive(|byte| *byte == b'\n').next()?;
    request.parse(line).ok().map(|_| request.version)
}

/// HTTP/2's windows for a stream and a connection. Streams that are not read must not stop the rest.
pub fn windows(is_roomy: bool) -> (u32, u32) {
    if is_roomy { (512 << 10, 128 << 20) } else { (64 << 10, 16 << 20) }
}
