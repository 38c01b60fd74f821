//! A secret, as the supervisor is told of it. What holds a value has no `Debug`, so it cannot be
//! logged by accident.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::process::Command;
use std::str::FromStr;
use std::time::Duration;

use cloche_policy::{SecretHost, printable};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::{Error, ErrorCode};

/// Of an entry in the store of secrets.
pub const STORE_VERSION: u32 = 1;
/// Of the file beside an entry that is locked while its login is refreshed.
pub const LOCK_EXTENSION: &str = "lock";
pub const VALUE_LIMIT: usize = 16 << 10;
/// Shorter text turns up by chance, so finding it proves nothing.
pub const DISTINCTIVE: usize = 8;

#[derive(Deserialize, Serialize)]
pub struct SecretSpec {
    pub terms: Terms,
    /// A login has none, but a file in the store.
    pub value: Option<Value>,
    pub renewal: Option<Renewal>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub login_file: Option<PathBuf>,
    /// Whether the guest may make the login, if there is none.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_log_in: bool,
    /// With this, its placeholder is the same each time.
    pub seed: Option<[u8; 16]>,
}

impl SecretSpec {
    /// Whether its value is, and is long enough for that to be no chance.
    pub fn is_in(&self, bytes: &[u8]) -> bool {
        let value = self.value.as_ref().map(Value::expose).filter(|value| value.len() >= DISTINCTIVE);
        value.is_some_and(|value| String::from_utf8_lossy(bytes).contains(value))
    }
}

/// Where a secret may go, and what stands for it.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Terms {
    pub name: String,
    pub hosts: Vec<SecretHost>,
    /// Those of its hosts that it also allows, where no rule names them.
    pub allows: Vec<SecretHost>,
    pub places: Vec<Place>,
    /// In lower case. Without a list, every header.
    pub headers: Option<Vec<String>>,
    pub placeholder: Placeholder,
    /// A file in the guest that also holds the placeholder.
    pub file: Option<String>,
    /// Makes it a login.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<TokenEndpoint>,
}

/// Where an OAuth server issues and refreshes tokens.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct TokenEndpoint {
    pub host: SecretHost,
    pub path: String,
}

/// A part of a request in which a placeholder is replaced.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Place {
    /// Header values, Basic credentials included.
    Headers,
    Query,
    Path,
    Body,
    /// A request that the guest signed with the placeholder, by AWS Signature Version 4, is signed again.
    Sigv4,
}

/// What the guest gets in place of a value.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[non_exhaustive]
pub enum Placeholder {
    /// `cloche_` and 32 random digits, which tell nothing of the value.
    #[default]
    Random,
    /// As long as the value and in its alphabet, after its prefix if that is a well-known one.
    Shaped,
    /// The same, after this prefix of the value.
    Prefixed(String),
}

/// Text that fits in a header.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct Value(Zeroizing<String>);

/// The command that prints a fresh value.
#[derive(Deserialize, Serialize)]
pub struct Renewal {
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    pub folder: PathBuf,
    pub ttl: Duration,
}

impl Terms {
    /// With that of a login's endpoint.
    pub fn all_hosts(&self) -> impl Iterator<Item = &SecretHost> {
        self.hosts.iter().chain(self.endpoint.iter().map(|endpoint| &endpoint.host))
    }
}

impl FromStr for TokenEndpoint {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self, Error> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte);
        let address = url.strip_prefix("https://").or(url.strip_prefix("http://"));
        let path = address.and_then(|address| address.get(address.find('/')?..));
        let path = path.filter(|path| path.bytes().all(is_plain)).ok_or_else(|| {
            let message = format!("`{}` is not the URL of a token endpoint", printable(url.as_bytes(), 300));
            let hint = "write it whole, with no query: `https://auth.example.com/oauth/token`";
            Error::new(ErrorCode::InvalidArgument, message, hint)
        })?;
        Ok(Self { host: url[..url.len() - path.len()].parse()?, path: path.into() })
    }
}

impl fmt::Display for TokenEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, path } = self;
        match (host.takes_plain_http(), host.port()) {
            (false, 443) => write!(f, "https://{}{path}", host.name()),
            (false, port) => write!(f, "https://{}:{port}{path}", host.name()),
            (true, port) => write!(f, "http://{}:{port}{path}", host.name()),
        }
    }
}

impl Value {
    pub fn new(secret: &str, bytes: &[u8]) -> Result<Self, Error> {
        let unusable = |why: &str| {
            let message = format!("the value of the secret `{secret}` {why}");
            Err(Error::new(ErrorCode::InvalidArgument, message, "it must fit in an HTTP header"))
        };
        match str::from_utf8(bytes) {
            _ if bytes.len() > VALUE_LIMIT => unusable("is longer than 16 KiB"),
            Err(_) => unusable("is not UTF-8"),
            Ok("") => Err(missing(secret, "it is empty")),
            Ok(text) if text.contains(char::is_control) => {
                unusable("holds a line end or another control character")
            }
            // A server would trim it, and echo something that the mask does not know.
            Ok(text) if text.trim().len() != text.len() => unusable("starts or ends with a space"),
            Ok(text) => Ok(Self(text.to_owned().into())),
        }
    }

    /// From a file or a program's output, which may have a byte-order mark and a line end.
    pub fn from_text(secret: &str, bytes: &[u8]) -> Result<Self, Error> {
        Self::new(secret, bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii())
    }

    /// The one way to read it.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl Renewal {
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).env_clear().envs(self.env.iter().cloned()).current_dir(&self.folder);
        command
    }
}

pub fn missing(secret: &str, why: &str) -> Error {
    let hint = format!("give it one: export the variable, or run `cloche secret set {secret}`");
    Error::new(ErrorCode::SecretMissing, format!("the secret `{secret}` has no value: {why}"), hint)
}
