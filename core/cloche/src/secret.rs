use std::fmt;
use std::path::PathBuf;

use cloche_policy::SecretHost;
use cloche_protocol::control::SecretSpec;
use zeroize::Zeroizing;

use crate::{Error, ErrorCode, Result, invalid, quoted, read_small};

const VALUE_LIMIT: usize = 16 << 10;

/// A credential that the guest can use but never read.
///
/// The guest's variable of this name holds a random placeholder. The gateway puts the value in its
/// place in request headers, over verified TLS to the secret's hosts only.
#[derive(Clone)]
pub struct Secret {
    pub(crate) name: String,
    pub(crate) source: Source,
    pub(crate) hosts: Vec<String>,
    /// Whether it allows its hosts. One from a policy file does not.
    pub(crate) allows: bool,
}

/// Read when the sandbox is created.
#[derive(Clone)]
pub(crate) enum Source {
    Variable(String),
    File(PathBuf),
    Given(Zeroizing<String>),
}

impl Secret {
    /// A secret whose value is this process's variable of the same name.
    pub fn from_env(name: impl Into<String>) -> Self {
        let name = name.into();
        Self { source: Source::Variable(name.clone()), name, hosts: Vec::new(), allows: true }
    }

    /// A secret with the given value.
    pub fn new(name: impl Into<String>, value: impl Into<String>) -> Self {
        Self { source: Source::Given(value.into().into()), ..Self::from_env(name) }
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

    /// Checks all but the value.
    pub(crate) fn checked_hosts(&self) -> Result<Vec<SecretHost>> {
        let name = &self.name;
        let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        if !is_word || !name.starts_with(|first: char| !first.is_ascii_digit()) {
            // It is not quoted: it may be `NAME=VALUE`.
            let hint = "write `NAME@HOST`, and put the value in the variable `NAME`";
            return Err(invalid("a secret's name must be a variable's: letters, digits and `_`", hint));
        }
        let is_a_value = |(_, value): (_, std::ffi::OsString)| value == **name;
        if std::env::var_os(name).is_none()
            && matches!(&self.source, Source::Variable(same) if same == name)
            && std::env::vars_os().any(is_a_value)
        {
            return Err(invalid(
                "a secret's name is the value of one of your variables",
                "leave out the `$`: write `NAME@HOST`",
            ));
        }
        if self.hosts.is_empty() {
            let hint = format!("say where it may be sent: `{name}@api.example.com`");
            return Err(invalid(format!("the secret `{name}` has no host"), hint));
        }
        Ok(self.hosts.iter().map(|host| host.parse()).collect::<Result<_, _>>()?)
    }

    pub(crate) fn spec(&self) -> Result<SecretSpec> {
        let (name, hosts) = (self.name.clone(), self.checked_hosts()?);
        let unusable = |why: &str| {
            invalid(format!("the value of the secret `{name}` {why}"), "it must fit in an HTTP header")
        };
        let missing = |why: &str| {
            let message = format!("the secret `{name}` has no value: {why}");
            Error::new(ErrorCode::SecretMissing, message, "set it before you start the sandbox")
        };
        let value = match &self.source {
            Source::Given(value) => Ok(value.clone()),
            Source::Variable(variable) => match std::env::var_os(variable) {
                None => return Err(missing(&format!("the variable {} is not set", quoted(variable)))),
                Some(value) => value.into_string().map(Zeroizing::new).map_err(drop),
            },
            Source::File(path) => {
                let bytes = Zeroizing::new(
                    read_small(path, "the secret's file").map_err(|error| missing(&error.to_string()))?,
                );
                str::from_utf8(&bytes)
                    .map(|text| text.trim_start_matches('\u{feff}').trim().to_owned().into())
                    .map_err(drop)
            }
        };
        let value = match value {
            Err(()) => return Err(unusable("is not UTF-8")),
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
            assert!(!format!("{:?}", secret.spec().err().unwrap()).contains("marigold"));
        }
        assert!(Secret::new("TOKEN", "marigold").host("a.test").spec().is_ok());
    }
}
