//! HTTP requests, and the redirects that follow them.

use std::io;
use std::time::Duration;

use cloche_protocol::Error;
use ureq::http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, LOCATION, RANGE};
use ureq::{Agent, Body};

use super::docker::Docker;
use super::retry::{Failure, Next};
use super::transport::{Dialler, LookUpLater, NotTls};
use super::trust::Trust;
use super::url::Url;
use crate::errors::{shown, unavailable};
use crate::{Options, Result, manifest};

const REDIRECT_LIMIT: usize = 10;

pub struct Client(Agent);

#[derive(Clone, Copy, Default)]
pub struct Request<'a> {
    pub authorization: Option<&'a str>,
    pub first_byte: u64,
    /// Makes it a POST.
    pub form: Option<&'a str>,
}

pub struct Reply {
    /// Who gave it, after any redirects.
    pub url: Url,
    response: ureq::http::Response<Body>,
}

impl Client {
    pub fn new(docker: &Docker, options: &Options) -> Result<Self> {
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(None)
            .user_agent(concat!("cloche/", env!("CARGO_PKG_VERSION")));
        let trust = Trust::new(&options.upstream_cas, docker.certificate_folders())?;
        let dialler = Dialler { proxies: options.proxies.clone(), trust };
        Ok(Self(Agent::with_parts(config.build(), dialler, LookUpLater)))
    }

    /// Credentials go only to the server that `first` names.
    pub fn send(&self, first: &Url, mut request: Request) -> Result<Reply, Failure> {
        let mut url = first.clone();
        for redirects in 0..=REDIRECT_LIMIT {
            let reply =
                self.send_once(&url, request).map_err(|error| unreached(&url, error, redirects == 0))?;
            if !matches!(reply.status(), 301..=303 | 307 | 308) {
                return Ok(reply);
            }
            let next = reply.header(LOCATION.as_str()).and_then(|location| url.join(location));
            url = next.filter(|next| url.may_lead_to(next)).ok_or_else(|| misleading(&url, "a redirect"))?;
            if !url.is_same_server(first) {
                (request.authorization, request.form) = (None, None);
            }
        }
        let message = format!("{} redirects more than {REDIRECT_LIMIT} times", first.authority());
        Err(unavailable(message, "tell the registry's operator").into())
    }

    fn send_once(&self, url: &Url, request: Request) -> Result<Reply, ureq::Error> {
        let mut head = ureq::http::Request::builder()
            .uri(url.origin() + &url.path)
            .header(ACCEPT, format!("{}, */*", manifest::MEDIA_TYPES));
        if let Some(authorization) = request.authorization {
            head = head.header(AUTHORIZATION, authorization);
        }
        if request.first_byte > 0 {
            head = head.header(RANGE, format!("bytes={}-", request.first_byte));
        }
        let response = match request.form {
            Some(form) => self.0.run(
                head.method("POST").header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(form)?,
            ),
            None => self.0.run(head.body(())?),
        };
        Ok(Reply { url: url.clone(), response: response? })
    }
}

impl Reply {
    pub fn status(&self) -> u16 {
        self.response.status().as_u16()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers(name).next()
    }

    pub fn headers<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        self.response.headers().get_all(name).into_iter().filter_map(|value| value.to_str().ok())
    }

    pub fn body(&mut self) -> impl io::Read {
        self.response.body_mut().as_reader()
    }

    pub fn document(mut self) -> Result<Vec<u8>, Failure> {
        let (mut bytes, mut body) = (Vec::new(), io::Read::take(self.body(), crate::limits::DOCUMENT + 1));
        let read = io::Read::read_to_end(&mut body, &mut bytes);
        drop(body);
        read.map_err(|error| Failure::passing(broke_off(&self.url, error)))?;
        Ok(manifest::bounded(bytes)?)
    }

    /// What a status that was not wanted means, where nothing more can be said.
    pub fn unexpected(self) -> Failure {
        let (status, server) = (self.status(), self.url.authority());
        let pause =
            Duration::from_secs(self.header("retry-after").and_then(|it| it.parse().ok()).unwrap_or(0));
        let (next, hint) = match status {
            429 => {
                (Next::Retry(pause), "wait, log in with `docker login` for a higher limit, or use a mirror")
            }
            408 | 500 | 502..=504 => (Next::Retry(pause), "try again later"),
            _ => (Next::GiveUp, "check that it is an OCI registry"),
        };
        Failure {
            error: unavailable(format!("{server} answered with status {status}{}", self.reason()), hint),
            next,
        }
    }

    /// The registry's own words, in brackets, if it gave any.
    pub fn reason(self) -> String {
        let answer = self.document().ok().filter(|bytes| bytes.len() < 64 << 10);
        let answer = answer.and_then(|bytes| serde_json::from_slice::<serde_json::Value>(&bytes).ok());
        let words = answer.as_ref().and_then(|answer| answer["errors"][0]["message"].as_str());
        words.map(|words| format!(" ({})", shown(words))).unwrap_or_default()
    }
}

pub fn misleading(server: &Url, what: &str) -> Error {
    unavailable(
        format!(
            "{} sent {what} to an address that is not valid, is not HTTPS, or is this machine's",
            server.authority()
        ),
        "tell the registry's operator",
    )
}

fn broke_off(url: &Url, error: impl std::fmt::Display) -> Error {
    unavailable(
        format!("the connection to {} failed: {}", url.authority(), shown(error)),
        "check the network, and try again",
    )
}

fn unreached(url: &Url, error: ureq::Error, is_first: bool) -> Failure {
    let server = url.authority();
    let error = match error.into_io().downcast::<Error>() {
        Ok(explained) => return explained.into(),
        Err(error) => error,
    };
    let cause = error.get_ref();
    if cause.is_some_and(|cause| cause.is::<NotTls>()) {
        let error = unavailable(
            format!("{server} does not answer in TLS"),
            "give it a certificate: plain HTTP is only for a registry on loopback",
        );
        let next = if is_first && url.is_loopback() { Next::TryPlain } else { Next::Retry(Duration::ZERO) };
        return Failure { error, next };
    }
    match cause.and_then(|cause| cause.downcast_ref::<rustls::Error>()) {
        Some(refusal @ rustls::Error::InvalidCertificate(_)) => Failure::from(unavailable(
            format!("the certificate of {server} is not trusted: {}", shown(refusal)),
            format!(
                "name its CA with `--upstream-ca FILE`, or put it in /etc/docker/certs.d/{server}/ca.crt"
            ),
        )),
        Some(refusal @ rustls::Error::AlertReceived(_)) => Failure::from(unavailable(
            format!("{server} refused the TLS connection: {refusal}"),
            format!(
                "if it wants a client's certificate, put client.cert and client.key in /etc/docker/certs.d/{server}"
            ),
        )),
        _ => Failure::passing(broke_off(url, error)),
    }
}
