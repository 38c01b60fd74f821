//! Checks a request against its connection, and makes it ready to send.

use cloche_policy::{Denial, Host, Permit, Reason, printable};
use hyper::header::{ACCEPT_ENCODING, HOST, HeaderValue};
use hyper::{Method, Request, Uri};

use crate::log::RequestFacts;
use crate::secrets::{Revealed, Secrets, USE_LIMIT, Withheld};

pub fn facts<B>(request: &Request<B>) -> RequestFacts {
    let method = printable(request.method().as_str().as_bytes(), 32);
    RequestFacts { method, path: printable(request.uri().path().as_bytes(), 1024), secrets: Vec::new() }
}

/// Fails with the denial, and the secret that caused it, if one did.
pub fn prepare<B>(
    request: &mut Request<B>,
    permit: &Permit,
    secrets: &Secrets,
) -> Result<Revealed, (Box<Denial>, Option<String>)> {
    let (host, port) = (permit.host(), permit.port());
    let denial = |reason, detail: &str| Box::new(Denial::new(reason, host, port).because(detail));
    if request.method() == Method::CONNECT {
        return Err((denial(Reason::UnsupportedProtocol, "CONNECT"), None));
    }
    let authority = checked_authority(request, host, port)
        .map_err(|detail| (denial(Reason::NameMismatch, &detail), None))?;
    *request.uri_mut() = request.uri().path_and_query().cloned().map_or_else(Uri::default, Uri::from);
    let headers = request.headers_mut();
    super::remove_hop_headers(headers);
    headers.insert(HOST, authority);
    if secrets.bound_to(host, port) {
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        // Slices of an echo would each pass the mask.
        for name in ["range", "if-range", "request-range"] {
            headers.remove(name);
        }
    }
    secrets.reveal(headers, host, port).map_err(|withheld| match withheld {
        Withheld::NotBound(name) => (denial(Reason::SecretHostMismatch, &name), Some(name)),
        Withheld::TooOften(name) => {
            (denial(Reason::LimitReached, &format!("{USE_LIMIT} placeholders in a request")), Some(name))
        }
    })
}

/// The `Host` header to send, if every authority in the request is the connection's.
fn checked_authority<B>(request: &Request<B>, host: &Host, port: u16) -> Result<HeaderValue, String> {
    let headers = request.headers().get_all(HOST).iter().map(HeaderValue::as_bytes);
    let in_target = request.uri().authority().map(|authority| authority.as_str().as_bytes());
    let mut names_port = false;
    for written in headers.chain(in_target) {
        let text = String::from_utf8_lossy(written);
        let name = text.strip_suffix(&format!(":{port}"));
        names_port |= name.is_some();
        if name.unwrap_or(&text).parse().as_ref() != Ok(host) {
            return Err(format!("the request is for {text}"));
        }
    }
    let authority = if names_port { format!("{host}:{port}") } else { host.to_string() };
    HeaderValue::try_from(authority).map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn authority(target: &str, hosts: &[&str]) -> Option<String> {
        let request = hosts.iter().fold(Request::get(target), |request, host| request.header(HOST, *host));
        let checked = checked_authority(&request.body(()).unwrap(), &"api.test".parse().unwrap(), 8443);
        checked.ok().map(|value| value.to_str().unwrap().to_owned())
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
