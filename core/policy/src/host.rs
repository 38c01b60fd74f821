//! The one parser of host names.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Where a connection goes: a name, or an address that the guest dialled directly.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum Host {
    Name(Name),
    Address(IpAddr),
}

/// A host name in its one canonical form: lower-case ASCII, with no trailing dot.
#[derive(Clone, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(try_from = "String")]
pub struct Name(Box<str>);

#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
pub enum HostError {
    #[error("it has an empty label")]
    EmptyLabel,
    #[error("it is too long: a name has at most 253 characters, and a label 63")]
    TooLong,
    #[error("it contains {0:?}, but a name has only letters, digits, `-` and `_`")]
    Character(char),
    #[error("a label starts or ends with `-`")]
    Hyphen,
    #[error("it ends in a number, so it could be read as an address")]
    Numeric,
    #[error("it is not a valid international name")]
    International,
    #[error("it is not a valid IPv6 address")]
    Ipv6,
}

impl Name {
    /// Parses a name that a person wrote, which may be in Unicode.
    pub fn from_unicode(text: &str) -> Result<Self, HostError> {
        if text.is_ascii() {
            return text.parse();
        }
        idna::domain_to_ascii(text).map_err(|_| HostError::International)?.parse()
    }

    /// Builds a name from DNS labels, in which a dot is no separator.
    pub fn from_labels<'a>(labels: impl IntoIterator<Item = &'a [u8]>) -> Result<Self, HostError> {
        let labels: Vec<_> = labels.into_iter().map(String::from_utf8_lossy).collect();
        for label in &labels {
            check_label(label)?;
        }
        let name = labels.join(".").to_ascii_lowercase();
        if name.len() > 253 {
            return Err(HostError::TooLong);
        }
        match name.rsplit('.').next() {
            None | Some("") => Err(HostError::EmptyLabel),
            Some(last) if is_number(last) => Err(HostError::Numeric),
            Some(_) => Ok(Self(name.into())),
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether this is `host.internal`, the name of the host's loopback.
    pub fn is_host_internal(&self) -> bool {
        self.as_str() == "host.internal"
    }

    /// How many labels this name has in front of `parent`, if it lies below it.
    pub(crate) fn depth_below(&self, parent: &Name) -> Option<usize> {
        let front = self.0.strip_suffix(parent.as_str())?.strip_suffix('.')?;
        Some(front.split('.').count())
    }
}

impl FromStr for Name {
    type Err = HostError;

    fn from_str(text: &str) -> Result<Self, HostError> {
        Self::from_labels(text.strip_suffix('.').unwrap_or(text).split('.').map(str::as_bytes))
    }
}

impl TryFrom<String> for Name {
    type Error = HostError;

    fn try_from(text: String) -> Result<Self, HostError> {
        text.parse()
    }
}

impl FromStr for Host {
    type Err = HostError;

    fn from_str(text: &str) -> Result<Self, HostError> {
        if let Some(inner) = text.strip_prefix('[') {
            let address = inner.strip_suffix(']').and_then(|inner| inner.parse::<Ipv6Addr>().ok());
            return Ok(Self::Address(address.ok_or(HostError::Ipv6)?.to_canonical()));
        }
        match text.parse::<Ipv4Addr>() {
            Ok(address) => Ok(Self::Address(address.into())),
            Err(_) => text.parse().map(Self::Name),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Address(IpAddr::V4(address)) => address.fmt(f),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

fn check_label(label: &str) -> Result<(), HostError> {
    if let Some(bad) = label.chars().find(|c| !c.is_ascii_alphanumeric() && !matches!(c, '-' | '_')) {
        return Err(HostError::Character(bad));
    }
    match label.len() {
        0 => Err(HostError::EmptyLabel),
        64.. => Err(HostError::TooLong),
        _ if label.starts_with('-') || label.ends_with('-') => Err(HostError::Hyphen),
        _ => Ok(()),
    }
}

/// The forms that `inet_aton` and URL parsers take for a part of an address.
fn is_number(label: &str) -> bool {
    match label.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|b| b.is_ascii_hexdigit()),
        None => label.bytes().all(|b| b.is_ascii_digit()),
    }
}
