//! Secrets and their placeholders. No other module reads a value.

mod login;
mod mask;
mod placeholder;
mod renewal;
mod replacer;
mod reveal;
mod sigv4;

use std::sync::Arc;

use cloche_policy::{Host, SecretHost, printable};
use cloche_protocol::secret::{DISTINCTIVE, Place, SecretSpec, Terms, Value, missing};
use cloche_protocol::{Error, ErrorCode};
pub use login::{Turn, follow_logins};
pub use mask::Mask;
pub use renewal::renew_expired;
pub use replacer::{Pair, Replacer};
pub use reveal::{Destination, RESERVED, Revealed, Withheld};

use self::login::Login;
use self::renewal::Renewer;
use self::replacer::Suspicion;

/// A server may repeat an old value, so this many of each secret are still masked.
const VALUES_KEPT: usize = 8;
/// Likewise, this many removed secrets.
const REMOVED_KEPT: usize = 64;

#[derive(Clone, Default)]
pub struct Secrets {
    all: Vec<Secret>,
    suspicion: Suspicion,
}

#[derive(Clone)]
struct Secret {
    terms: Arc<Terms>,
    placeholder: String,
    /// The current one first. With none, there is a `failure`.
    values: Vec<Value>,
    renewer: Option<Arc<Renewer>>,
    login: Option<Arc<Login>>,
    /// A login's, which are only here to be masked.
    refresh_tokens: Vec<Value>,
    /// Why it has no fresh value, if it has none.
    failure: Option<String>,
    is_removed: bool,
}

impl Secrets {
    pub fn add(&mut self, spec: SecretSpec) -> Result<(), Error> {
        let SecretSpec { terms, value, renewal, login_file, may_log_in, seed } = spec;
        if self.has(&terms.name) {
            let message = format!("the sandbox already has a secret `{}`", terms.name);
            return Err(Error::new(ErrorCode::InvalidArgument, message, "rotate it, or remove it first"));
        }
        let (placeholder, login) = match (&value, terms.endpoint.clone().zip(login_file)) {
            (Some(value), _) => (placeholder::new(&terms, value, seed)?, None),
            (None, Some((endpoint, file))) => {
                self.check_is_only_login_at(&endpoint)?;
                let login = Arc::new(Login::new(&terms, endpoint, file, may_log_in)?);
                (login.access_placeholder.clone(), Some(login))
            }
            (None, None) => return Err(missing(&terms.name, "it was given none")),
        };
        let mut secret = Secret {
            terms: terms.into(),
            placeholder,
            renewer: renewal.zip(value.as_ref()).map(|(renewal, value)| Renewer::new(renewal, value).into()),
            values: value.into_iter().collect(),
            login: login.clone(),
            refresh_tokens: Vec::new(),
            failure: None,
            is_removed: false,
        };
        login.inspect(|login| login.supply(&mut secret));
        self.all.push(secret);
        Ok(())
    }

    /// The value stays until it is rotated again, even if it came from a command before.
    pub fn rotate(&mut self, name: &str, value: Value) -> Result<(), Error> {
        let position = self.position(name)?;
        let secret = &mut self.all[position];
        if secret.login.is_some() {
            let message = format!("the secret `{name}` is a login, and cannot be given a value");
            return Err(Error::new(ErrorCode::InvalidArgument, message, "have the guest refresh it"));
        }
        secret.renewer = None;
        secret.set(value);
        Ok(())
    }

    pub fn remove(&mut self, name: &str) -> Result<(), Error> {
        let removed = self.all.remove(self.position(name)?);
        if self.all.len() - self.live().count() == REMOVED_KEPT {
            self.all.extract_if(.., |secret| secret.is_removed).next();
        }
        // Last, so that they are forgotten in the order of their removal.
        self.all.push(Secret { is_removed: true, renewer: None, ..removed });
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn has(&self, name: &str) -> bool {
        self.live().any(|secret| secret.terms.name == name)
    }

    pub fn placeholders(&self) -> impl Iterator<Item = (&str, &str)> {
        self.live().map(|secret| (&*secret.terms.name, &*secret.placeholder))
    }

    pub fn allowed_hosts(&self) -> impl Iterator<Item = &SecretHost> {
        self.live().flat_map(|secret| &secret.terms.allows)
    }

    /// Whether a secret is, or was, bound to this host.
    pub fn watch(&self, host: &Host, port: u16) -> bool {
        self.bound_to(host, port).next().is_some()
    }

    /// Whether this host may have been sent a value. A key that only signs is never sent.
    pub fn are_masked_from(&self, host: &Host, port: u16) -> bool {
        self.bound_to(host, port).any(Secret::is_sent)
    }

    pub fn names_for(&self, host: &Host, port: u16) -> Vec<String> {
        self.bound_to(host, port)
            .filter(|secret| !secret.is_removed)
            .map(|secret| secret.terms.name.clone())
            .collect()
    }

    pub fn name_port(&self, port: u16) -> bool {
        self.all.iter().flat_map(|secret| secret.terms.all_hosts()).any(|host| host.port() == port)
    }

    pub fn found_in(&self, bytes: &[u8]) -> Option<&str> {
        let is_in =
            |value: &Value| value.expose().len() >= DISTINCTIVE && contains(bytes, value.expose().as_bytes());
        let is_held = |secret: &&Secret| secret.values.iter().chain(&secret.refresh_tokens).any(is_in);
        self.all.iter().find(is_held).map(|secret| &*secret.terms.name)
    }

    fn live(&self) -> impl Iterator<Item = &Secret> {
        self.all.iter().filter(|secret| !secret.is_removed)
    }

    fn bound_to(&self, host: &Host, port: u16) -> impl Iterator<Item = &Secret> {
        self.all.iter().filter(move |secret| secret.terms.all_hosts().any(|bound| bound.is(host, port)))
    }

    fn position(&self, name: &str) -> Result<usize, Error> {
        self.all.iter().position(|secret| !secret.is_removed && secret.terms.name == name).ok_or_else(|| {
            let message = format!("the sandbox has no secret `{}`", printable(name.as_bytes(), 100));
            Error::new(ErrorCode::SecretMissing, message, "name one that was added")
        })
    }
}

impl Secret {
    fn set(&mut self, value: Value) {
        put_first(&mut self.values, value);
        self.failure = None;
    }

    fn goes_in(&self, place: Place) -> bool {
        self.terms.places.contains(&place)
    }

    fn is_sent(&self) -> bool {
        self.login.is_some() || self.terms.places.iter().any(|place| *place != Place::Sigv4)
    }
}

fn put_first(values: &mut Vec<Value>, value: Value) {
    values.retain(|old| *old != value);
    values.insert(0, value);
    values.truncate(VALUES_KEPT);
}

fn contains(text: &[u8], part: &[u8]) -> bool {
    memchr::memmem::find(text, part).is_some()
}

#[cfg(test)]
impl Secrets {
    /// One secret, `TOKEN`, for `api.test`. Also gives its placeholder.
    fn one(value: &str, places: &[Place]) -> (Self, String) {
        let mut secrets = Self::default();
        secrets.give("TOKEN", value, places);
        let placeholder = secrets.all[0].placeholder.clone();
        (secrets, placeholder)
    }

    fn give(&mut self, name: &str, value: &str, places: &[Place]) {
        let (hosts, places) = (vec!["api.test".parse().unwrap()], places.to_vec());
        let (allows, headers, placeholder, file, endpoint) = Default::default();
        let terms = Terms { name: name.into(), hosts, allows, places, headers, placeholder, file, endpoint };
        let value = Some(Value::new(name, value.as_bytes()).unwrap());
        let (renewal, login_file, may_log_in, seed) = Default::default();
        self.add(SecretSpec { terms, value, renewal, login_file, may_log_in, seed }).unwrap();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(number: usize) -> String {
        format!("marigold-value-{number:03}")
    }

    fn known(secrets: &Secrets) -> Vec<usize> {
        (0..200).filter(|number| secrets.found_in(value(*number).as_bytes()).is_some()).collect()
    }

    #[test]
    fn the_latest_values_of_a_secret_are_kept() {
        let (mut secrets, _) = Secrets::one(&value(0), &[]);
        for number in 1..20 {
            secrets.rotate("TOKEN", Value::new("TOKEN", value(number).as_bytes()).unwrap()).unwrap();
        }
        assert_eq!(known(&secrets), Vec::from_iter(12..20));
    }

    #[test]
    fn the_secrets_that_were_removed_last_are_kept_whatever_their_names() {
        let (mut secrets, _) = Secrets::one(&value(0), &[]);
        let cycle = |secrets: &mut Secrets, number| {
            secrets.give("SAME", &value(number), &[]);
            secrets.remove("SAME").unwrap();
        };
        (1..=100).for_each(|number| cycle(&mut secrets, number));
        assert_eq!(known(&secrets), Vec::from_iter([0].into_iter().chain(37..=100)));
        secrets.remove("TOKEN").unwrap();
        cycle(&mut secrets, 101);
        assert_eq!(known(&secrets), Vec::from_iter([0].into_iter().chain(39..=101)));
    }
}
