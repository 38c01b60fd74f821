//! Secrets, as settings.

mod kept;
mod source;
mod store;

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use cloche_policy::SecretHost;
use cloche_protocol::secret::{Place, Placeholder, SecretSpec, Terms};
pub(crate) use kept::KeptSecret;
pub(crate) use source::Source;
pub use store::{Keeper, SecretStore, StoredSecret};

use crate::programs::Reach;
use crate::{Result, invalid, quoted};

/// It only ever signs, so by default it is sent nowhere.
const AWS_SIGNING_KEY: &str = "AWS_SECRET_ACCESS_KEY";
/// The guest's own, where a placeholder file would break it or not be made.
const SYSTEM_FOLDERS: [&str; 9] =
    ["/bin", "/dev", "/lib", "/lib64", "/proc", "/run/cloche", "/sbin", "/sys", "/usr"];

/// A credential that the guest can use but never read.
///
/// The guest's variable of this name holds a random placeholder. The gateway puts the value in its
/// place in request headers, over verified TLS to the secret's hosts only.
#[derive(Clone)]
#[must_use]
pub struct Secret {
    pub(crate) name: String,
    pub(crate) source: Source,
    hosts: Vec<String>,
    /// Whether it allows its hosts. One from a policy file does not.
    pub(crate) allows: bool,
    /// Whether the guest may make a login that the store lacks. Else it can only refresh one.
    pub(crate) may_log_in: bool,
    ttl: Option<Duration>,
    places: Option<Vec<Place>>,
    headers: Option<Vec<String>>,
    placeholder: Placeholder,
    file: Option<String>,
}

impl Secret {
    /// A secret whose value is this process's variable of the same name.
    pub fn from_env(name: impl Into<String>) -> Self {
        let name = name.into();
        Self::from_source(name.clone(), Source::Variable(name))
    }

    /// A secret with the given value.
    pub fn new(name: impl Into<String>, value: impl Into<String>) -> Self {
        Self::from_source(name, Source::Given(value.into().into()))
    }

    /// A secret whose value is this file's text, read once.
    pub fn from_file(name: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        Self::from_source(name, Source::File(path.into()))
    }

    /// A secret whose value is what a program on the host prints. It is run again when a request
    /// needs the value after its [`ttl`](Self::ttl).
    pub fn from_command(
        name: impl Into<String>,
        command: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Self {
        let arguments: Vec<OsString> = command.into_iter().map(|argument| argument.as_ref().into()).collect();
        Self::from_source(name, Source::Command { arguments, folder: None })
    }

    /// A secret whose value is in the [`SecretStore`], under the same name.
    pub fn from_store(name: impl Into<String>) -> Self {
        let name = name.into();
        Self::from_source(name.clone(), Source::Store(name))
    }

    /// A secret whose value is this process's variable of the same name, else the store's.
    pub fn from_env_or_store(name: impl Into<String>) -> Self {
        Self::from_source(name, Source::VariableOrStore)
    }

    /// A login: the tokens that the OAuth endpoint at this URL issues to the guest. The gateway keeps them in
    /// the [`SecretStore`], under this name, and hands the guest placeholders. The access token goes to the
    /// secret's hosts, and the refresh token to the endpoint alone. Once there is a login, a guest can only refresh it.
    pub fn from_oauth(name: impl Into<String>, token_endpoint: impl Into<String>) -> Self {
        Self::from_source(name, Source::Oauth(token_endpoint.into()))
    }

    /// Reads the short form, `NAME@HOST[:PORT][,HOST…]`. The value is this process's `$NAME`, else the store's.
    pub fn parse(text: &str) -> Self {
        let (name, hosts) = text.split_once('@').map_or((text, None), |(name, hosts)| (name, Some(hosts)));
        hosts.into_iter().flat_map(|hosts| hosts.split(',')).fold(Self::from_env_or_store(name), Self::host)
    }

    /// Gives it another name in the guest than the variable or the stored secret that it comes from.
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Binds the secret to `HOST[:PORT]`, by default on port 443. That also allows the host, unless
    /// an allow rule already matches its name. Only `http://HOST[:PORT]` gets it without TLS.
    pub fn host(mut self, host: impl Into<String>) -> Self {
        self.hosts.push(host.into());
        self
    }

    /// How long a command's value lasts. By default five minutes; less for a JWT that expires sooner.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.ttl = Some(ttl);
        self
    }

    /// The parts of a request that may carry it. By default the headers; for `AWS_SECRET_ACCESS_KEY`, [`Place::Sigv4`].
    pub fn places(mut self, places: impl IntoIterator<Item = Place>) -> Self {
        self.places.get_or_insert_default().extend(places);
        self
    }

    /// Lets only these headers carry it.
    pub fn headers(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.headers
            .get_or_insert_default()
            .extend(names.into_iter().map(|name| name.as_ref().to_ascii_lowercase()));
        self
    }

    /// What the placeholder looks like, for a client that checks the form of its token.
    pub fn placeholder(mut self, placeholder: Placeholder) -> Self {
        self.placeholder = placeholder;
        self
    }

    /// Also writes the placeholder to this file in the guest.
    pub fn placeholder_file(mut self, path: impl Into<String>) -> Self {
        self.file = Some(path.into());
        self
    }

    pub(crate) fn from_source(name: impl Into<String>, source: Source) -> Self {
        let (hosts, ttl, places, headers, placeholder, file) = Default::default();
        Self {
            name: name.into(),
            source,
            hosts,
            allows: true,
            may_log_in: true,
            ttl,
            places,
            headers,
            placeholder,
            file,
        }
    }

    /// Checks all but the value.
    pub(crate) fn terms(&self) -> Result<Terms> {
        let name = checked_name(&self.name)?;
        if matches!(self.source, Source::VariableOrStore | Source::Variable(_))
            && std::env::var_os(name).is_none()
            && std::env::vars_os().any(|(_, value)| value == name)
        {
            return Err(invalid(
                "a secret's name is the value of one of your variables",
                "leave out the `$`: write `NAME@HOST`",
            ));
        }
        let refused = |what: &str, hint: &str| Err(invalid(format!("the secret `{name}` {what}"), hint));
        let places = self.places.clone().unwrap_or(vec![if name == AWS_SIGNING_KEY {
            Place::Sigv4
        } else {
            Place::Headers
        }]);
        let is_header = |header: &String| {
            !header.is_empty()
                && header.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        if self.hosts.is_empty() {
            return refused("has no host", &format!("say where it may be sent: `{name}@api.example.com`"));
        } else if places.is_empty() {
            return refused(
                "may go in no part of a request",
                "list `headers`, `query`, `path`, `body` or `sigv4`",
            );
        } else if self
            .headers
            .as_ref()
            .is_some_and(|headers| headers.is_empty() || !headers.iter().all(is_header))
        {
            return refused("has an empty or invalid list of headers", "list their names: `[Authorization]`");
        } else if self.headers.is_some() && !places.contains(&Place::Headers) {
            return refused(
                "lists headers, but may not go in any",
                "add `headers` to the parts that it goes in",
            );
        } else if self
            .ttl
            .is_some_and(|ttl| ttl < Duration::from_secs(1) || !matches!(self.source, Source::Command { .. }))
        {
            return refused(
                "cannot have this time to live",
                "only a command's value expires, after a second or more",
            );
        } else if let Some(file) = self.file.as_ref().filter(|file| !is_fit_for_a_placeholder(file)) {
            return refused(
                &format!("cannot have its placeholder in {}", quoted(file)),
                "give a plain, absolute path: `/run/secrets/token`",
            );
        }
        let hosts: Vec<SecretHost> = self.hosts.iter().map(|host| host.parse()).collect::<Result<_, _>>()?;
        let endpoint = if let Source::Oauth(url) = &self.source { Some(url.parse()?) } else { None };
        if endpoint.is_some() && self.placeholder == Placeholder::Shaped {
            return refused(
                "is a login, whose tokens have no shape to copy yet",
                "give its placeholder a prefix",
            );
        }
        let Self { headers, placeholder, file, .. } = self.clone();
        let (name, allows) = (name.into(), Vec::new());
        let terms = Terms { name, hosts, allows, places, headers, placeholder, file, endpoint };
        Ok(Terms { allows: terms.all_hosts().filter(|_| self.allows).cloned().collect(), ..terms })
    }

    /// It reads the value, so it may block.
    pub(crate) fn spec(&self, reach: &Reach) -> Result<SecretSpec> {
        let spec = self.source.read(self.terms()?, self.ttl, reach)?;
        Ok(SecretSpec { may_log_in: spec.may_log_in && self.may_log_in, ..spec })
    }

    pub(crate) fn file(&self) -> Option<&PathBuf> {
        if let Source::File(path) = &self.source { Some(path) } else { None }
    }
}

/// A secret that is given twice has the hosts of both.
pub(crate) fn merged(secrets: &[Secret], reach: &Reach) -> Result<Vec<SecretSpec>> {
    let mut specs: Vec<SecretSpec> = Vec::new();
    for secret in secrets {
        let new = secret.spec(reach)?;
        let but_for_hosts = |terms: &Terms| Terms { hosts: Vec::new(), allows: Vec::new(), ..terms.clone() };
        match specs.iter_mut().find(|spec| spec.terms.name == new.terms.name) {
            None => specs.push(new),
            Some(spec)
                if spec.value == new.value && but_for_hosts(&spec.terms) == but_for_hosts(&new.terms) =>
            {
                spec.terms.hosts.extend(new.terms.hosts);
                spec.terms.allows.extend(new.terms.allows);
            }
            Some(_) => {
                let message =
                    format!("the secret `{}` is given twice, with different values or settings", secret.name);
                return Err(invalid(message, "give each its own name"));
            }
        }
    }
    Ok(specs)
}

/// An error does not quote the name: it may be `NAME=VALUE`, or a value that a shell put there.
fn checked_name(name: &str) -> Result<&str> {
    let is_word = name.len() <= 200 && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if !is_word || !name.starts_with(|first: char| !first.is_ascii_digit()) {
        let hint = "give the name alone, and put the value in the variable of that name or in the store";
        return Err(invalid("a secret's name must be a variable's: up to 200 letters, digits and `_`", hint));
    }
    Ok(name)
}

fn is_fit_for_a_placeholder(file: &str) -> bool {
    let path = Path::new(file);
    path.has_root()
        && path.components().count() > 2
        && !file.ends_with('/')
        && !file.contains('\0')
        && !path.components().any(|part| part == Component::ParentDir)
        && !SYSTEM_FOLDERS
            .iter()
            .any(|folder| path.starts_with(folder) || Path::new(folder).starts_with(path))
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secret")
            .field("name", &checked_name(&self.name).ok())
            .field("hosts", &self.hosts)
            .finish_non_exhaustive()
    }
}

/// The name of the first of these whose value is in the text.
pub(crate) fn held_in<'a>(text: &[u8], secrets: &'a [SecretSpec]) -> Option<&'a str> {
    secrets.iter().find(|secret| secret.is_in(text)).map(|secret| &*secret.terms.name)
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
            Secret::from_command("TOKEN", ["sh", "-c", "echo marigold; echo marigold >&2; false"])
                .host("a.test"),
            Secret::from_command("TOKEN", ["printf", r"marigold\nmarigold"]).host("a.test"),
        ];
        for secret in secrets {
            assert!(
                !format!("{secret:?} {:?}", secret.spec(&Reach::default()).err().unwrap())
                    .contains("marigold")
            );
        }
        assert!(Secret::new("TOKEN", "marigold").host("a.test").spec(&Reach::default()).is_ok());
    }
}
