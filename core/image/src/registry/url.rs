//! The address of a request. Its host is parsed once, and that value is checked, dialled and verified.

use cloche_policy::Host;
use ureq::http::uri::PathAndQuery;

use crate::reference::host_and_port;

#[derive(Clone, Debug, PartialEq)]
pub struct Url {
    pub is_secure: bool,
    pub host: Host,
    port: Option<u16>,
    /// With the query, which may hold a credential, so it is never shown.
    pub path: String,
}

impl Url {
    pub fn parse(text: &str) -> Option<Self> {
        let (scheme, rest) = text.split('#').next()?.split_once("://")?;
        let is_secure = match scheme.to_ascii_lowercase().as_str() {
            "https" => true,
            "http" => false,
            _ => return None,
        };
        let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let (host, port) = host_and_port(authority)?;
        let path = format!("/{}", path.strip_prefix('/').unwrap_or(path));
        PathAndQuery::try_from(&path).ok()?;
        Some(Self { is_secure, host, port, path })
    }

    /// Where a `Location` header leads.
    pub fn join(&self, location: &str) -> Option<Self> {
        let (origin, path) = (self.origin(), self.path.split('?').next()?);
        let has_scheme = location.split(['/', '?']).next()?.ends_with(':');
        Self::parse(&match location.as_bytes() {
            _ if has_scheme => location.into(),
            [b'/', b'/', ..] => format!("{}:{location}", self.scheme()),
            [b'/', ..] => format!("{origin}{location}"),
            [b'?', ..] => format!("{origin}{path}{location}"),
            _ => format!("{origin}{}/{location}", path.rsplit_once('/')?.0),
        })
    }

    pub fn port(&self) -> u16 {
        self.port.unwrap_or(if self.is_secure { 443 } else { 80 })
    }

    pub fn authority(&self) -> String {
        self.port.map_or_else(|| self.host.to_string(), |port| format!("{}:{port}", self.host))
    }

    pub fn origin(&self) -> String {
        format!("{}://{}", self.scheme(), self.authority())
    }

    pub fn is_same_server(&self, other: &Self) -> bool {
        (self.is_secure, &self.host, self.port()) == (other.is_secure, &other.host, other.port())
    }

    pub fn is_loopback(&self) -> bool {
        is_loopback(&self.host)
    }

    /// Whether this server may send a client there. Only one on loopback may name loopback, or plain HTTP.
    pub fn may_lead_to(&self, next: &Self) -> bool {
        let is_unspecified = matches!(next.host, Host::Address(address) if address.is_unspecified());
        if next.is_loopback() { self.is_loopback() } else { next.is_secure && !is_unspecified }
    }

    fn scheme(&self) -> &str {
        if self.is_secure { "https" } else { "http" }
    }
}

pub fn is_loopback(host: &Host) -> bool {
    match host {
        Host::Name(name) => name.as_str() == "localhost",
        Host::Address(address) => address.to_canonical().is_loopback(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(text: &str) -> Url {
        Url::parse(text).unwrap()
    }

    #[test]
    fn locations_in_every_form() {
        let base = url("https://a.test:5000/v2/x?y=/z");
        for (location, expected) in [
            ("HTTPS://B.test?q#f", "https://b.test/?q"),
            ("//b.test/p", "https://b.test/p"),
            ("/p?u=http://c.test", "https://a.test:5000/p?u=http://c.test"),
            ("p", "https://a.test:5000/v2/p"),
            ("?q", "https://a.test:5000/v2/x?q"),
        ] {
            assert_eq!(base.join(location), Some(url(expected)));
        }
        for bad in ["file:///etc/passwd", "https://a.test@b.test/", "https://0x7f.1/", "/a b"] {
            assert_eq!(base.join(bad), None, "{bad}");
        }
    }

    #[test]
    fn only_loopback_leads_to_loopback_and_nothing_to_plain_http_elsewhere() {
        let (far, near) = (url("https://a.test"), url("http://127.0.0.1:5000"));
        assert!(far.may_lead_to(&url("https://b.test")) && near.may_lead_to(&url("https://b.test")));
        assert!(near.may_lead_to(&url("http://[::1]:1")) && !near.may_lead_to(&url("http://b.test")));
        for bad in ["http://a.test", "https://localhost", "https://[::ffff:127.0.0.1]", "https://0.0.0.0"] {
            assert!(Url::parse(bad).is_none_or(|bad| !far.may_lead_to(&bad)), "{bad}");
        }
    }
}
