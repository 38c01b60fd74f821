//! Requests for one repository on one server, logged in as that server asks.

use std::sync::{Mutex, MutexGuard, PoisonError};

use cloche_protocol::Error;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::challenge::Challenge;
use super::client::{Client, Reply, Request, misleading};
use super::docker::Docker;
use super::login::{Login, Secret, basic};
use super::mirrors::Endpoint;
use super::retry::{Failure, Next, persistently};
use super::url::Url;
use crate::Result;
use crate::digest::Digest;
use crate::errors::{quoted, unavailable};
use crate::reference::Reference;

pub struct Session<'a> {
    client: &'a Client,
    docker: &'a Docker<'a>,
    registry: String,
    repository: &'a str,
    state: Mutex<State>,
}

struct State {
    base: Url,
    /// After that, a handshake that breaks off is no sign of a plain server, and the login must not be sent to one.
    has_answered: bool,
    /// Found only when the server asks, as a helper may be slow or prompt the user.
    login: Option<Login>,
    authorization: Option<Secret>,
}

#[derive(Deserialize)]
struct Grant {
    token: Option<Secret>,
    access_token: Option<Secret>,
}

impl<'a> Session<'a> {
    pub fn new(client: &'a Client, docker: &'a Docker, endpoint: Endpoint, reference: &'a Reference) -> Self {
        let state =
            State { base: endpoint.url, has_answered: false, login: None, authorization: None }.into();
        Self { client, docker, registry: endpoint.registry, repository: &reference.repository, state }
    }

    /// A manifest or a configuration, and the digest that the server claims for it.
    pub fn document(&self, path: &str) -> Result<(Vec<u8>, Option<Digest>)> {
        persistently(|| {
            let reply = self.get(path, 0)?;
            // The digest of Docker's first, signed format is not that of its bytes.
            let is_signed = reply.header("content-type").is_some_and(|kind| kind.contains("prettyjws"));
            let claimed = reply.header("docker-content-digest").filter(|_| !is_signed);
            let claimed = claimed.and_then(|digest| digest.to_owned().try_into().ok());
            Ok((reply.document()?, claimed))
        })
    }

    /// The reply's status is 200, or with a `first_byte` also 206 or 416.
    pub fn get(&self, path: &str, first_byte: u64) -> Result<Reply, Failure> {
        let mut may_log_in = true;
        loop {
            let state = self.state();
            let (mut url, authorization) = (state.base.clone(), state.authorization.clone());
            drop(state);
            url.path += &format!("{}/{path}", self.repository);
            let request = Request {
                authorization: authorization.as_deref().map(String::as_str),
                first_byte,
                form: None,
            };
            let reply = match self.client.send(&url, request) {
                Err(Failure { next: Next::TryPlain, error }) if url.is_secure => {
                    let mut state = self.state();
                    if state.has_answered && state.base.is_secure {
                        return Err(Failure::passing(error));
                    }
                    state.base.is_secure = false;
                    continue;
                }
                reply => reply?,
            };
            self.state().has_answered = true;
            // Another server, reached by a redirect, gets no login even if it asks.
            match (reply.status(), reply.url.is_same_server(&url)) {
                (200, _) => return Ok(reply),
                (206 | 416, _) if first_byte > 0 => return Ok(reply),
                (401, true) if std::mem::take(&mut may_log_in) => self.log_in(reply)?,
                (401 | 403, true) => return Err(self.refused(reply).into()),
                (404, true) => return Err(self.missing(path, reply).into()),
                _ => return Err(reply.unexpected()),
            }
        }
    }

    fn log_in(&self, reply: Reply) -> Result<(), Failure> {
        let known = self.state().login.clone();
        let login = known.map_or_else(|| Login::find(&self.registry, self.docker), Ok)?;
        self.state().login = Some(login.clone());
        let authorization = match (Challenge::choose(reply.headers("www-authenticate")), &login) {
            (_, Login::RegistryToken(token)) => bearer(token),
            (Some(Challenge::Basic), Login::Password(user, password)) => basic(user, password),
            (Some(Challenge::Bearer { realm, service, scope }), _) => {
                let realm = Url::parse(&realm).filter(|realm| reply.url.may_lead_to(realm));
                let realm = realm.ok_or_else(|| misleading(&reply.url, "the login"))?;
                let scope = scope.unwrap_or_else(|| format!("repository:{}:pull", self.repository));
                bearer(&self.token(realm, service.as_deref(), &scope, &login)?)
            }
            _ => return Err(self.refused(reply).into()),
        };
        self.state().authorization = Some(authorization);
        Ok(())
    }

    fn token(
        &self,
        mut realm: Url,
        service: Option<&str>,
        scope: &str,
        login: &Login,
    ) -> Result<Secret, Failure> {
        let mut fields: Vec<_> = service.map(|service| ("service", service)).into_iter().collect();
        let (mut authorization, mut form) = (None, None);
        if let Login::IdentityToken(token) = login {
            fields.extend([("scope", scope), ("grant_type", "refresh_token"), ("client_id", "cloche")]);
            fields.push(("refresh_token", token));
            form = Some(encoded(&fields));
        } else {
            fields.extend(scope.split(' ').map(|scope| ("scope", scope)));
            realm.path.extend([if realm.path.contains('?') { "&" } else { "?" }, &encoded(&fields)]);
        }
        if let Login::Password(user, password) = login {
            authorization = Some(basic(user, password));
        }
        let [authorization, form] = [&authorization, &form].map(|it| it.as_deref().map(String::as_str));
        let reply = self.client.send(&realm, Request { authorization, form, first_byte: 0 });
        let reply = reply.map_err(|it| if it.next == Next::TryPlain { it.error.into() } else { it })?;
        match reply.status() {
            200 => {}
            400 | 401 | 403 => return Err(self.refused(reply).into()),
            _ => return Err(reply.unexpected()),
        }
        let grant = serde_json::from_slice::<Grant>(&zeroize::Zeroizing::new(reply.document()?)).ok();
        let mut tokens = grant.into_iter().flat_map(|grant| [grant.token, grant.access_token]).flatten();
        let is_valid = |token: &Secret| {
            (1..=64 << 10).contains(&token.len()) && token.bytes().all(|it| it.is_ascii_graphic())
        };
        let none = || {
            unavailable(format!("{} sent no valid token", realm.authority()), "tell the registry's operator")
        };
        Ok(tokens.find(is_valid).ok_or_else(none)?)
    }

    fn refused(&self, reply: Reply) -> Error {
        let (registry, repository, reason) = (&self.registry, quoted(self.repository), reply.reason());
        let message = match &self.state().login {
            Some(Login::None(Some(trouble))) => format!("{registry} wants a login{reason}, and {trouble}"),
            Some(Login::None(None)) | None => {
                format!("{registry} wants a login for {repository}, or has no such repository{reason}")
            }
            Some(_) => format!("{registry} refused the login for {repository}{reason}"),
        };
        unavailable(message, format!("check the name, and run `docker login {registry}`"))
    }

    fn missing(&self, path: &str, reply: Reply) -> Error {
        let (what, hint) = match path.strip_prefix("blobs/") {
            Some(digest) => (format!("has lost the blob {digest}"), "push the image again"),
            None => ("has no such image".into(), "check the name and the tag"),
        };
        unavailable(format!("{} {what}{}", self.registry, reply.reason()), hint)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn bearer(token: &str) -> Secret {
    format!("Bearer {token}").into()
}

fn encoded(fields: &[(&str, &str)]) -> Secret {
    let mut text = Secret::default();
    for (name, value) in fields {
        let separator = if text.is_empty() { "" } else { "&" };
        text.extend([separator, name, "="].into_iter().chain(utf8_percent_encode(value, NON_ALPHANUMERIC)));
    }
    text
}
