//! Names of content.

use std::fmt;
use std::io::{self, Read, Write};

use ring::digest::{Algorithm, Context, SHA256, SHA512};
use serde::Deserialize;

use crate::Result;
use crate::errors::{truncated, unavailable};

/// `sha256:` or `sha512:`, and lower-case hexadecimal digits: safe in a path, a URL and a message.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq)]
#[serde(try_from = "String")]
pub struct Digest(String);

/// Hashes and counts what is read through it, or written to it.
pub struct Hashing<R> {
    inner: R,
    context: Context,
    pub length: u64,
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self::from_hash(ring::digest::digest(&SHA256, bytes))
    }

    pub fn algorithm(&self) -> &str {
        &self.0[..6]
    }

    pub fn hex(&self) -> &str {
        &self.0[7..]
    }

    pub fn check(&self, bytes: &[u8], size: Option<u64>) -> Result<()> {
        let mut hashing = Hashing::new((), Some(self));
        hashing.update(bytes);
        hashing.check(self, size)
    }

    fn from_hash(hash: ring::digest::Digest) -> Self {
        let hex: String = hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Self(format!("sha{}:{hex}", hex.len() * 4))
    }
}

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.split_once(':') {
            Some(("sha256", hex)) if hex.len() == 64 && is_hex(hex) => Ok(Self(text)),
            Some(("sha512", hex)) if hex.len() == 128 && is_hex(hex) => Ok(Self(text)),
            _ => Err("a digest is `sha256:` and 64 hexadecimal digits, or `sha512:` and 128"),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl<R> Hashing<R> {
    /// Uses the algorithm of `like`, else SHA-256.
    pub fn new(inner: R, like: Option<&Digest>) -> Self {
        let algorithm: &Algorithm =
            if like.is_some_and(|like| like.algorithm() == "sha512") { &SHA512 } else { &SHA256 };
        Self { inner, context: Context::new(algorithm), length: 0 }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.context.update(bytes);
        self.length += bytes.len() as u64;
    }

    pub fn digest(&self) -> Digest {
        Digest::from_hash(self.context.clone().finish())
    }

    pub fn check(&self, expected: &Digest, size: Option<u64>) -> Result<()> {
        let found = self.digest();
        let detail = match size {
            Some(size) if self.length < size => {
                return Err(truncated(format_args!("it has {} of {size} bytes", self.length)));
            }
            Some(size) if self.length > size => format!("it has more than its {size} bytes"),
            _ if found != *expected => format!("its digest is {found}, not {expected}"),
            _ => return Ok(()),
        };
        Err(unavailable(
            format!("it was altered: {detail}"),
            "this copy of the image is damaged or forged: get it from its publisher again",
        ))
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        self.update(&buffer[..length]);
        Ok(length)
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = self.inner.write(bytes)?;
        self.update(&bytes[..length]);
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

/// Takes the parts of a stamp; `digest` gives the result.
impl std::hash::Hasher for Hashing<()> {
    fn write(&mut self, bytes: &[u8]) {
        self.update(bytes);
    }

    fn finish(&self) -> u64 {
        self.context.clone().finish().as_ref().iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
    }
}
