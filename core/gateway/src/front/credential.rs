//! What tells the sandbox's commands from everyone else on this machine.

use std::io;

use ring::hmac;

const USER: &str = "cloche";

pub struct Credential {
    login: String,
    key: hmac::Key,
    tag: hmac::Tag,
}

impl Credential {
    pub fn new() -> io::Result<Self> {
        let password = cloche_platform::random::hex::<16>().map_err(io::Error::other)?;
        let key = hmac::Key::new(hmac::HMAC_SHA256, &cloche_platform::machine::random_bytes::<32>()?);
        let login = format!("{USER}:{password}");
        Ok(Self { tag: hmac::sign(&key, login.as_bytes()), key, login })
    }

    /// `USER:PASSWORD`, which needs no escape in a URL.
    pub fn login(&self) -> &str {
        &self.login
    }

    /// The time that it takes tells nothing of the password.
    pub fn is(&self, login: &[u8]) -> bool {
        hmac::verify(&self.key, login, self.tag.as_ref()).is_ok()
    }
}
