//! One request and its reply.

use std::io;
use std::sync::{Arc, Mutex};

use cloche_policy::{Denial, Permit, Reason, Traffic};
use cloche_protocol::gateway::Warning;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};

use super::body::{self, Body, BoxError};
use super::framing::LastHead;
use super::request::{self, Outgoing};
use super::websocket::Tunnel;
use super::{BUFFER_LIMIT, Client, EXCHANGE_LIMIT, Version, login, metered, protocol, reply};
use crate::lock;
use crate::log::RequestFacts;
use crate::secrets::{Withheld, follow_logins, renew_expired};
use crate::view::View;
use crate::visit::{InFlight, Visit};

/// What the requests of one connection share.
pub struct Link {
    pub visit: Arc<Visit>,
    pub client: Client,
    pub head: LastHead,
    /// Set by the request that was upgraded.
    pub tunnel: Mutex<Option<Tunnel>>,
}

/// Why the server's reply is not what the guest gets.
pub enum Stop {
    /// With the secret that it is about, if any.
    Denied(Box<Denial>, Option<String>),
    Unreached(io::Error),
    /// The guest gets no reply, as the gateway got none.
    Broken(BoxError),
}

impl Link {
    pub async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Body>, BoxError> {
        let (mut facts, mut permit, version) =
            (request::facts(&request), self.visit.permit.clone(), self.client.version);
        match self.exchange(request, &mut facts, &mut permit).await {
            Ok(response) => Ok(response),
            Err(Stop::Denied(denial, secret)) => {
                facts.secrets.extend(secret.filter(|secret| !facts.secrets.contains(secret)));
                Ok(reply::forbidden(&self.visit.deny(*denial, Some(&facts)), version))
            }
            Err(Stop::Unreached(error)) => {
                self.visit.failed(&permit, &facts, &error);
                self.visit.gateway.log.warn_unreached(&permit, &error);
                Ok(reply::unreachable(&permit, &error, version))
            }
            Err(Stop::Broken(error)) => {
                self.visit.failed(&permit, &facts, &io::Error::other(error.to_string()));
                Err(error)
            }
        }
    }

    async fn exchange(
        &self,
        request: Request<Incoming>,
        facts: &mut RequestFacts,
        permit: &mut Permit,
    ) -> Result<Response<Body>, Stop> {
        let Self { visit, client, .. } = self;
        let (gateway, host, port) = (&visit.gateway, visit.host(), visit.port());
        let (mut head, body) = request.map(body::boxed).into_parts();
        let mut body = if client.version == Version::Two { body::lingering(body) } else { body };
        // hyper stops reading an endless head, but takes a longer one that came in one piece.
        if head.headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum::<usize>()
            > BUFFER_LIMIT
        {
            return Err(visit.denial(Reason::LimitReached, "128 KiB of headers").into());
        }
        self.head.check(&head.headers).map_err(|why| visit.denial(Reason::InvalidRequest, why))?;
        request::set_authority(&mut head, host, port)
            .map_err(|why| visit.denial(Reason::NameMismatch, why))?;
        super::remove_listed_headers(&mut head.headers);
        // HTTP/1.0 has no upgrades. It is sent as a plain request, so it is judged as one.
        if head.extensions.get::<OnUpgrade>().is_none() {
            head.headers.remove(hyper::header::UPGRADE);
        }
        let headers = head.headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
        let mut asked = cloche_policy::Request::new(head.method.as_str(), head.uri.path(), headers);
        facts.carried = asked.carried();
        let by_head = visit.state().policy.decide(host, port, Traffic::Request(&asked));
        let is_plainly_allowed = by_head.is_ok();
        let protocols = match &by_head {
            Ok(permit) if permit.budgets().is_empty() => Vec::new(),
            Err(denial) if denial.reason != Reason::NoMatchingRule => Vec::new(),
            _ => visit.state().policy.protocols(host, port, &asked),
        };
        // One that waits for an answer holds its body meanwhile, so it counts.
        let place = gateway.budget.exchanges.clone().try_acquire_owned();
        let place = place.map_err(|_| {
            visit.denial(Reason::LimitReached, format_args!("{EXCHANGE_LIMIT} requests at once"))
        })?;
        // What a protocol rule covers is not asked about: an answer would lift that rule.
        let view = match &by_head {
            Err(denial) if protocols.is_empty() => {
                View::default().with(visit.while_wanted(gateway.appeal(denial.clone(), Some(&asked))).await?)
            }
            _ => View::default(),
        };
        let decide = |asked: &_| view.on(visit.state()).policy.decide(host, port, Traffic::Request(asked));
        if protocols.is_empty() {
            *permit = by_head.or_else(|_| decide(&asked))?;
        }
        if !protocols.is_empty() {
            let actions;
            (actions, body) = protocol::read_actions(visit, &protocols, &head, body).await?;
            match actions {
                Ok(actions) => asked = asked.doing(actions),
                Err(unread) if !is_plainly_allowed => return Err(protocol::refusal(visit, &asked, unread)),
                Err(_) => {}
            }
            *permit = decide(&asked)?;
        }
        visit.while_wanted(gateway.vet(host, port, &asked)).await.map_err(|denial| denial.of(&asked))?;
        // A rule with no protocol allows every tool.
        let listing = (protocol::may_list_tools(&asked) && !is_plainly_allowed).then(|| asked.clone());
        if listing.is_some() {
            protocol::ask_for_a_plain_reply(&mut head);
        }
        let (room, charged) = (protocol::room_for(visit, &asked)?, permit.budgets().to_vec());
        let body = metered::charged(visit, permit, facts, &head, body)?;
        let upgrade = head.extensions.remove::<OnUpgrade>().filter(|_| asked.is_websocket());
        let (grant, body) = login::read(self, &mut head, body).await?;
        let outgoing = Outgoing::read(self, head, body, !protocols.is_empty()).await?;
        renew_expired(gateway, host, port).await;
        client.connect(visit).await.map_err(Stop::Unreached)?;
        follow_logins(gateway, host, port);

        // Nothing waits from here until it is tracked, so no change of the rules can slip between.
        *permit = decide(&asked)?;
        visit.check_budgets(&gateway.state(), permit, &charged)?;
        let (request, mut sent) = outgoing.prepare(self, upgrade.is_some())?;
        let refreshed = grant.as_ref().and_then(login::Grant::carried);
        sent.secrets.extend(refreshed.filter(|name| !sent.secrets.contains(name)));
        facts.secrets.clone_from(&sent.secrets);
        let tracked = InFlight {
            request: asked,
            view,
            secrets: sent.secrets.clone(),
            is_masked: sent.mask.is_some(),
            charged,
            _room: room,
        };
        let ticket = Arc::new(visit.track(tracked, place));
        visit.allow(permit, Some(facts)).map_err(|error| Stop::Broken(error.into()))?;
        let request = request.map(|body| body::keeping(body, ticket.clone()));
        if let Some(grant) = grant {
            return grant.send(self, request, sent.mask, ticket).await;
        }
        let mut response = client.send(visit, request).await.map_err(unanswered)?;

        if reply::rejects_credentials(&response) {
            // That is how a login's client learns that it must refresh.
            for secret in sent.secrets.iter().filter(|secret| !gateway.state().secrets.is_login(secret)) {
                gateway.state().secrets.doubt(secret);
                gateway
                    .log
                    .warn(Warning::SecretRejected { secret: secret.clone(), host: format!("{host}:{port}") });
            }
        }
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let server = hyper::upgrade::on(&mut response);
            let switched = reply::switched(response, sent.mask.as_mut());
            let refusal = || {
                visit.denial(
                    Reason::UnsupportedProtocol,
                    "the server switched to something other than was asked",
                )
            };
            let (guest, response) = upgrade.zip(switched).ok_or_else(refusal)?;
            *lock(&self.tunnel) = Some(Tunnel { guest, server, mask: sent.mask, _ticket: ticket });
            return Ok(response);
        }
        let mut response = reply::relayed(response, sent, visit).await?;
        if let Some(request) = listing {
            response = protocol::without_denied_tools(visit, request, response)?;
        }
        Ok(response.map(|body| body::keeping(body, ticket)))
    }
}

pub fn unanswered(error: BoxError) -> Stop {
    let causes = || std::iter::successors(Some(&*error as &dyn std::error::Error), |cause| cause.source());
    let was_turned_away = |cause: &h2::Error| cause.is_go_away() && cause.is_remote();
    if causes().filter_map(|cause| cause.downcast_ref()).any(was_turned_away) {
        // The server never began it, and this tells the client that it may try again.
        return Stop::Broken(h2::Error::from(h2::Reason::REFUSED_STREAM).into());
    }
    if error.downcast_ref().is_some_and(hyper::Error::is_parse) {
        return Stop::Unreached(io::Error::other(error));
    }
    error.downcast().map_or_else(Stop::Broken, |error| Stop::Unreached(*error))
}

impl From<Denial> for Stop {
    fn from(denial: Denial) -> Self {
        Self::Denied(denial.into(), None)
    }
}

impl From<Withheld> for Stop {
    fn from(Withheld(denial, secret): Withheld) -> Self {
        Self::Denied(denial, Some(secret))
    }
}
