//! Checks a request against its connection, and makes it ready to send.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cloche_policy::{Host, Reason, printable};
use hyper::body::Body as _;
use hyper::header::{self, HOST, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, StatusCode, Uri};
use tokio::sync::Notify;

use super::body::{self, Body, Gathered, Rewrite};
use super::exchange::{Link, Stop};
use super::range::Wanted;
use super::{Version, tokens};
use crate::log::RequestFacts;
use crate::secrets::{Destination, Mask, Pair, Replacer, Revealed, Secrets};

/// A body that a signature covers is held whole, up to this.
const SIGNED_LIMIT: u64 = 64 << 20;
/// A body that may hold a secret is too, so that it can state its new length.
const REVEALED_LIMIT: u64 = 1 << 20;
/// As long as curl waits for a `100 Continue`, which some servers never send.
const CONTINUE_PATIENCE: Duration = Duration::from_secs(1);

/// A request that the rules allow.
pub struct Outgoing {
    head: Parts,
    content: Content,
}

enum Content {
    Streamed(Body),
    Gathered(Gathered),
}

/// What the reply's handling needs to know of a request.
pub struct Sent {
    pub secrets: Vec<String>,
    pub mask: Option<Mask>,
    pub range: Option<Wanted>,
    pub is_post: bool,
}

pub fn facts<B>(request: &Request<B>) -> RequestFacts {
    let method = printable(request.method().as_str().as_bytes(), 32);
    RequestFacts {
        method,
        path: printable(request.uri().path().as_bytes(), 1024),
        carried: None,
        secrets: Vec::new(),
    }
}

/// Leaves one `Host`, and only a path as the target, if every authority in the request is the connection's.
pub fn set_authority(head: &mut Parts, host: &Host, port: u16) -> Result<(), String> {
    let headers = head.headers.get_all(HOST).iter().map(HeaderValue::as_bytes);
    let in_target = head.uri.authority().map(|authority| authority.as_str().as_bytes());
    // A client that names no host is owed the one that a server expects.
    let mut names_port = !head.headers.contains_key(HOST) && in_target.is_none() && !matches!(port, 80 | 443);
    for written in headers.chain(in_target) {
        let text = String::from_utf8_lossy(written);
        let name = text.strip_suffix(&format!(":{port}"));
        names_port |= name.is_some();
        if name.unwrap_or(&text).parse().as_ref() != Ok(host) {
            return Err(format!("the request is for {text}"));
        }
    }
    let authority = if names_port { format!("{host}:{port}") } else { host.to_string() };
    head.headers.insert(HOST, HeaderValue::try_from(authority).map_err(|error| error.to_string())?);
    let target =
        head.uri.query().map_or(head.uri.path().to_owned(), |query| format!("{}?{query}", head.uri.path()));
    head.uri = Uri::try_from(target).unwrap_or_default();
    Ok(())
}

impl Outgoing {
    /// Takes in the body, if a secret needs all of it. `holds_room` says that it has been taken in once already.
    pub async fn read(link: &Link, head: Parts, body: Body, holds_room: bool) -> Result<Self, Stop> {
        let (state, length) = (link.visit.gateway.state(), body.size_hint().exact());
        let too_large = || {
            link.visit.denial(Reason::LimitReached, "64 MiB in a signed body without x-amz-content-sha256")
        };
        let is_signed = state
            .secrets
            .signature_on(&head, destination(link))
            .is_some_and(|signed| signed.needs_body(&head));
        let room = match length {
            Some(0) => None,
            Some(length) if is_signed && length > SIGNED_LIMIT => return Err(too_large().into()),
            _ if is_signed => Some(length.unwrap_or(SIGNED_LIMIT)),
            _ => length.filter(|length| {
                *length <= REVEALED_LIMIT && state.secrets.go_in_body(&head, destination(link))
            }),
        };
        let Some(room) = room else { return Ok(Self { head, content: Content::Streamed(body) }) };
        let memory = link.visit.gateway.budget.gathering.clone();
        let room = match memory.clone().try_acquire_many_owned(room as u32) {
            Ok(room) => room,
            // Those that hold some and wait for more could wait for each other.
            Err(_) if holds_room && !is_signed => return Ok(Self { head, content: Content::Streamed(body) }),
            Err(_) if holds_room => {
                return Err(link.visit.denial(Reason::LimitReached, "128 MiB of bodies held at once").into());
            }
            Err(_) => {
                memory.acquire_many_owned(room as u32).await.map_err(|error| Stop::Broken(error.into()))?
            }
        };
        match Gathered::read(body, room, Duration::MAX).await.map_err(Stop::Broken)? {
            gathered if gathered.whole().is_none() => Err(too_large().into()),
            gathered => Ok(Self { head, content: Content::Gathered(gathered) }),
        }
    }

    /// The request as the server gets it.
    pub fn prepare(self, link: &Link, is_websocket: bool) -> Result<(Request<Body>, Sent), Stop> {
        let (Self { mut head, content }, to, state) = (self, destination(link), link.visit.gateway.state());
        let secrets = &state.secrets;
        let recipe = secrets
            .signature_on(&head, to)
            .and_then(|signed| secrets.recipe(&signed, &head, content.whole(), to));
        if recipe.as_ref().is_some_and(|recipe| recipe.signs_chunks()) {
            let why = "a body whose chunks are each signed; turn off chunked encoding in the AWS client";
            return Err(link.visit.denial(Reason::UnsupportedProtocol, why).into());
        }
        let closes = tokens(&head.headers, "connection").any(|token| token == "close");
        super::remove_hop_headers(&mut head.headers);
        let hop: &[_] = match (is_websocket, closes) {
            (true, _) => &[(header::CONNECTION, "Upgrade"), (header::UPGRADE, "websocket")],
            (false, true) => &[(header::CONNECTION, "close")],
            (false, false) => &[],
        };
        head.headers.extend(hop.iter().map(|(name, value)| (name.clone(), HeaderValue::from_static(value))));

        let mut revealed = secrets.reveal_in_head(&mut head, to)?;
        let is_awaited = matches!(content, Content::Streamed(_)) && link.client.version == Version::One;
        let body = match recipe.is_none() && secrets.go_in_body(&head, to) {
            true => reveal_in_body(link, secrets, &mut head, content, &mut revealed)?,
            false => content.into_body(),
        };
        // A proxy's error page may quote the request.
        let proxy_login =
            link.client.forwarding.as_ref().and_then(|forwarding| forwarding.credentials.as_ref());
        let hidden = proxy_login
            .map(|login| Pair::new(login.as_str(), ""))
            .into_iter()
            .chain(std::mem::take(&mut revealed.encoded));
        let mut mask = Mask::new(&link.visit.gateway, to.host, to.port, hidden.collect());
        let range = mask.as_mut().and_then(|mask| ask_for_a_maskable_reply(&mut head, mask));
        if let Some(recipe) = recipe {
            secrets.sign(&recipe, &mut head, to, &mut revealed)?;
        }
        let (is_post, request) = (head.method == Method::POST, Request::from_parts(head, body));
        let expects = tokens(request.headers(), "expect").any(|token| token == "100-continue");
        let request = if expects && is_awaited { until_the_server_continues(request) } else { request };
        Ok((request, Sent { secrets: revealed.names, mask, range, is_post }))
    }
}

impl Content {
    fn whole(&self) -> Option<&[u8]> {
        match self {
            Self::Streamed(body) => body.is_end_stream().then_some(&[]),
            Self::Gathered(gathered) => gathered.whole(),
        }
    }

    fn into_body(self) -> Body {
        match self {
            Self::Streamed(body) => body,
            Self::Gathered(gathered) => gathered.into_body(),
        }
    }
}

pub fn destination(link: &Link) -> Destination<'_> {
    Destination { host: link.visit.host(), port: link.visit.port(), is_secure: link.client.is_secure() }
}

fn reveal_in_body(
    link: &Link,
    secrets: &Secrets,
    head: &mut Parts,
    content: Content,
    revealed: &mut Revealed,
) -> Result<Body, Stop> {
    let mut replacer = secrets.reveal_in_body(head, content.whole(), destination(link), revealed)?;
    match content {
        content if replacer.pairs.is_empty() => Ok(content.into_body()),
        Content::Gathered(mut gathered) => {
            gathered.data = replacer.apply(gathered.data);
            replacer.check().map_err(|(reason, why)| link.visit.denial(reason, why))?;
            head.headers.insert(header::CONTENT_LENGTH, gathered.data.len().into());
            Ok(gathered.into_body())
        }
        Content::Streamed(body) => {
            if head.headers.remove(header::CONTENT_LENGTH).is_some() && link.client.version == Version::One {
                head.version = hyper::Version::HTTP_11;
                head.headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
            }
            Ok(body::rewritten(body, replacer))
        }
    }
}

fn ask_for_a_maskable_reply(head: &mut Parts, mask: &mut Mask) -> Option<Wanted> {
    let identity = HeaderValue::from_static("identity");
    head.headers.insert(header::ACCEPT_ENCODING, identity.clone());
    for name in ["grpc-accept-encoding", "connect-accept-encoding"] {
        head.headers.get_mut(name).into_iter().for_each(|value| value.clone_from(&identity));
    }
    for name in ["request-range", "sec-websocket-extensions"] {
        head.headers.remove(name);
    }
    (head.method == Method::GET)
        .then(|| Wanted::widen(&mut head.headers, mask.replacer().longest() as u64))
        .flatten()
}

/// hyper tells the guest to continue when the body is first read, so that waits for the server's word.
fn until_the_server_continues(mut request: Request<Body>) -> Request<Body> {
    let continued = Arc::new(Notify::new());
    let told = continued.clone();
    hyper::ext::on_informational(&mut request, move |reply| {
        if reply.status() == StatusCode::CONTINUE {
            told.notify_one();
        }
    });
    request.map(|body| {
        body::gated(
            body,
            async move { drop(tokio::time::timeout(CONTINUE_PATIENCE, continued.notified()).await) },
        )
    })
}

impl Rewrite for Replacer {
    fn push(&mut self, piece: Bytes) -> io::Result<Bytes> {
        let certain = Replacer::push(self, piece);
        self.check().map(|()| certain).map_err(|(_, why)| io::Error::other(why))
    }

    fn finish(&mut self) -> io::Result<Bytes> {
        let rest = self.finish_with(Bytes::new());
        self.check().map(|()| rest).map_err(|(_, why)| io::Error::other(why))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn authority(target: &str, hosts: &[&str]) -> Option<String> {
        let request = hosts.iter().fold(Request::get(target), |request, host| request.header(HOST, *host));
        let mut head = request.body(()).unwrap().into_parts().0;
        set_authority(&mut head, &"api.test".parse().unwrap(), 8443).ok()?;
        assert_eq!(head.uri, "/");
        Some(head.headers[HOST].to_str().unwrap().to_owned())
    }

    #[test]
    fn every_authority_must_be_the_connections() {
        assert_eq!(authority("/", &["API.test.:8443"]).unwrap(), "api.test:8443");
        assert_eq!(authority("https://api.test/", &[]).unwrap(), "api.test");
        for host in [
            "other.test",
            "api.test:443",
            "api.test@other.test",
            "api.test, other.test",
            "api.test:8443:8443",
            "",
        ] {
            assert_eq!(authority("/", &[host]), None, "{host}");
            assert_eq!(authority("/", &["api.test", host]), None, "{host}");
        }
        assert_eq!(authority("https://other.test/", &["api.test"]), None);
        assert_eq!(authority("https://me@api.test/", &["api.test"]), None);
    }
}
