use std::fmt;

use cloche_protocol::control::SecretSpec;
use zeroize::Zeroizing;

use crate::{Error, ErrorCode, Result, invalid};

const VALUE_LIMIT: usize = 16 << 10;

/// A credential that the guest can use but never read.
///
/// The guest's variable of this name holds a random placeholder. The gateway puts the value in its
/// place in request headers, over verified TLS to the secret's hosts only.
#[derive(Clone)]
pub struct Secret {
    name: String,
    /// `None` to read the host's variable when the sandbox is created.
    value: Option<Zeroizing<String>>,
    hosts: Vec<String>,
}

impl Secret {
    /// A secret whose value is this process's variable of the same name.
    pub fn from_env(name: impl Into<String>) -> Self {
        Self { name: name.into(), value: None, hosts: Vec::new() }
    }

    /// A secret with the given value.
    pub fn new(name: impl Into<String>, value: impl Into<String>) -> Self {
        Self { value: Some(value.into().into()), ..Self::from_env(name) }
    }

    /// Reads the short form, `NAME@HOST[:PORT][,HOST…]`, with the value as for [`Self::from_env`].
    pub fn parse(text: &str) -> Self {
        match text.split_once('@') {
            Some((name, hosts)) => hosts.split(',').fold(Self::from_env(name), Self::host),
            None => Self::from_env(text),
        }
    }

    /// Binds the secret to `HOST[:PORT]`, by default on port 443. That also allows the host, unless
    /// an allow rule already matches its name.
    pub fn host(mut self, host: impl Into<String>) -> Self {
        self.hosts.push(host.into());
        self
    }

    pub(crate) fn into_spec(self) -> Result<SecretSpec> {
        let name = self.name;
        let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        if !is_word || !name.starts_with(|first: char| !first.is_ascii_digit()) {
            // It is not quoted: it may be `NAME=VALUE`.
            let hint = "write `NAME@HOST`, and put the value in the variable `NAME`";
            return Err(invalid("a secret's name must be a variable's: letters, digits and `_`", hint));
        }
        if self.hosts.is_empty() {
            let hint = format!("say where it may be sent: `{name}@api.example.com`");
            return Err(invalid(format!("the secret `{name}` has no host"), hint));
        }
        let hosts = self.hosts.iter().map(|host| host.parse()).collect::<Result<_, _>>()?;
        let unusable = |why: &str| {
            invalid(format!("the value of the secret `{name}` {why}"), "it must fit in an HTTP header")
        };
        let missing = |why: &str| {
            let message = format!("the secret `{name}` has no value: {why}");
            Error::new(ErrorCode::SecretMissing, message, format!("set it first: `export {name}=...`"))
        };
        let value = match self.value.map_or_else(|| std::env::var(&name).map(Zeroizing::new), Ok) {
            Err(std::env::VarError::NotPresent) => return Err(missing("the variable is not set")),
            Err(std::env::VarError::NotUnicode(_)) => return Err(unusable("is not UTF-8")),
            Ok(value) if value.is_empty() => return Err(missing("it is empty")),
            Ok(value) if value.len() > VALUE_LIMIT => return Err(unusable("is longer than 16 KiB")),
            Ok(value) if value.contains(char::is_control) => {
                return Err(unusable("holds a line end or another control character"));
            }
            // A server would trim it, and echo something that the mask does not know.
            Ok(value) if value.trim().len() != value.len() => {
                return Err(unusable("starts or ends with a space"));
            }
            Ok(value) => value,
        };
        Ok(SecretSpec { name, value, hosts })
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secret").field("name", &self.name).field("hosts", &self.hosts).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_error_or_debug_text_holds_the_value() {
        let secrets = [
            Secret::new("TOKEN", "marigold\n").host("a.test"),
            Secret::new("TOKEN", " marigold").host("a.test"),
            Secret::new("TOKEN", "marigold"),
            Secret::parse("TOKEN=marigold@a.test"),
        ];
        assert!(!format!("{:?}", secrets[2]).contains("marigold"));
        for secret in secrets {
            assert!(!format!("{:?}", secret.into_spec().err().unwrap()).contains("marigold"));
        }
        assert!(Secret::new("TOKEN", "marigold").host("a.test").into_spec().is_ok());
    }
}
