//! Runs a secret's command again when its value has expired.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use cloche_policy::Host;
use cloche_protocol::secret::{Renewal, Value};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::Secrets;
use crate::Gateway;

/// Neither a failure nor a 401 lets the guest run the command more often than this.
const RETRY: Duration = Duration::from_secs(5);
/// A token is renewed this long before it says that it expires.
const EARLY: Duration = Duration::from_secs(30);

pub struct Renewer {
    renewal: Renewal,
    /// Locked while the command runs.
    term: Arc<Mutex<Term>>,
}

/// By the wall clock, which goes on while the machine sleeps.
struct Term {
    began: SystemTime,
    length: Duration,
}

/// Waits until each secret of this host has a fresh value, or a failure.
pub async fn renew_expired(gateway: &Arc<Gateway>, host: &Host, port: u16) {
    let state = gateway.state();
    let renewers: Vec<_> = state
        .secrets
        .bound_to(host, port)
        .filter_map(|secret| Some((secret.terms.name.clone(), secret.renewer.clone()?)))
        .collect();
    for (name, renewer) in renewers {
        let term = renewer.term.clone().lock_owned().await;
        if !term.began.elapsed().is_ok_and(|age| age < term.length) {
            // A task of its own, so that a guest that hangs up cannot start a second one.
            let _ = tokio::spawn(renewer.renew(gateway.clone(), name, term)).await;
        }
    }
}

impl Secrets {
    /// A server has rejected this secret, so its command may have a better value.
    pub fn doubt(&self, name: &str) {
        let renewers = self
            .live()
            .filter(|secret| secret.terms.name == name)
            .filter_map(|secret| secret.renewer.as_ref());
        for mut term in renewers.filter_map(|renewer| renewer.term.try_lock().ok()) {
            term.length = term.length.min(RETRY);
        }
    }
}

impl Renewer {
    pub(super) fn new(renewal: Renewal, value: &Value) -> Self {
        Self { term: Arc::new(Term::of(value, renewal.ttl).into()), renewal }
    }

    async fn renew(self: Arc<Self>, gateway: Arc<Gateway>, name: String, mut term: OwnedMutexGuard<Term>) {
        let command = self.renewal.command();
        let fresh = match tokio::task::spawn_blocking(|| cloche_platform::programs::output_of(command)).await
        {
            Ok(Ok(output)) => Value::from_text(&name, &output).map_err(|error| error.to_string()),
            Ok(Err(error)) => Err(format!("the command of {name} failed: {error}")),
            Err(error) => Err(error.to_string()),
        };
        *term = match &fresh {
            Ok(value) => Term::of(value, self.renewal.ttl),
            Err(_) => Term { began: SystemTime::now(), length: RETRY.min(self.renewal.ttl) },
        };
        gateway.state.send_modify(|state| {
            let mut secrets = Arc::make_mut(state).secrets.all.iter_mut();
            // Unless it was rotated or removed meanwhile.
            match (
                secrets.find(|secret| secret.renewer.as_ref().is_some_and(|its| Arc::ptr_eq(its, &self))),
                fresh,
            ) {
                (Some(secret), Ok(value)) => secret.set(value),
                (Some(secret), Err(why)) => secret.failure = Some(why),
                (None, _) => {}
            }
        });
    }
}

impl Term {
    fn of(value: &Value, ttl: Duration) -> Self {
        let began = SystemTime::now();
        let left = jwt_expiry(value)
            .map(|expiry| expiry.duration_since(began + EARLY).unwrap_or_default().max(RETRY));
        Self { began, length: left.unwrap_or(ttl).min(ttl) }
    }
}

fn jwt_expiry(value: &Value) -> Option<SystemTime> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(value.expose().split('.').nth(1)?).ok()?;
    let seconds = serde_json::from_slice::<serde_json::Value>(&claims).ok()?.get("exp")?.as_u64()?;
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_that_says_when_it_expires_is_renewed_by_then() {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let term = |expiry: u64| {
            let token =
                format!("e30.{}.sig", BASE64_URL_SAFE_NO_PAD.encode(format!(r#"{{"exp":{expiry}}}"#)));
            Term::of(&Value::new("TOKEN", token.as_bytes()).unwrap(), Duration::from_secs(3000))
                .length
                .as_secs()
        };
        assert!((900..=970).contains(&term(now + 1000)));
        assert_eq!([term(1), term(now + 9000), term(u64::MAX)], [5, 3000, 3000]);
    }
}
