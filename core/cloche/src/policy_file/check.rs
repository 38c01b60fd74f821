//! Asks a policy about one request, with the gateway's own `decide()`.

use cloche_policy::{Denial, Host, Request, Traffic};

use super::PolicyFile;
use crate::programs::Reach;
use crate::{Result, invalid, quoted};

/// What a policy says of a request.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// It is allowed, by this rule.
    Allow(String),
    /// It is denied.
    Deny(Denial),
}

impl PolicyFile {
    /// Decides on `HOST:PORT` or `METHOD URL`, where the method may be `WEBSOCKET`, and the URL may be
    /// followed by what the request does: `git push refs/heads/main`. No name is looked
    /// up, so a name that the gateway finds to have a special address may still be denied there. A
    /// preset asks its client, so this may block.
    pub fn check(&self, request: &str) -> Result<Verdict> {
        if self.builder.snapshot.is_some() {
            return Err(invalid(
                "the file's snapshot brings rules that the file does not show",
                "check a file without `from`",
            ));
        }
        let (asked, host, port) = split(request.trim()).ok_or_else(|| {
            invalid(
                format!("{} is not a request", quoted(request)),
                "write `HOST:PORT`, or `METHOD URL`: `GET https://example.com/`; docs/protocols.md has what may follow the URL",
            )
        })?;
        let policy = self.builder.network.policy(&Reach::default())?.0;
        let decide = || {
            let host: Host =
                host.parse().map_err(|why| Denial::invalid_host(host.as_bytes(), port).because(why))?;
            let permit =
                policy.decide(&host, port, asked.as_ref().map_or(Traffic::Opaque, Traffic::Request))?;
            if let Some(addresses) = policy.fixed_addresses(&permit) {
                policy.route(
                    &permit,
                    &addresses,
                    &cloche_platform::machine::own_addresses().unwrap_or_default(),
                )?;
            }
            Ok(permit.rule().to_string())
        };
        Ok(decide().map_or_else(Verdict::Deny, Verdict::Allow))
    }
}

/// The request, or nothing for an opaque connection; the host as it was written; the port.
fn split(request: &str) -> Option<(Option<Request>, &str, u16)> {
    let (asked, authority, default_port) = match request.split_once(' ') {
        None => (None, request, None),
        Some((method, url)) => {
            let url = url.trim_start();
            let (url, action) = url.split_once(' ').map_or((url, None), |(url, action)| (url, Some(action)));
            let actions = action.map(str::parse).transpose().ok()?.into_iter().collect();
            let (scheme, rest) = url.split_once("://")?;
            let port = [("http", 80), ("https", 443), ("ws", 80), ("wss", 443)]
                .into_iter()
                .find(|(known, _)| scheme.eq_ignore_ascii_case(known))?
                .1;
            let place = rest.split(['?', '#']).next()?;
            let (authority, path) = place.find('/').map_or((place, "/"), |start| place.split_at(start));
            let asked = Request::listed(method, path).doing(actions);
            method.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'-').then_some((
                Some(asked),
                authority,
                Some(port),
            ))?
        }
    };
    let (host, port) = match authority.rsplit_once(':').filter(|_| !authority.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok().filter(|_| !port.starts_with('+'))),
        None => (authority, default_port),
    };
    Some((asked, host, port.filter(|port| *port != 0)?))
}
