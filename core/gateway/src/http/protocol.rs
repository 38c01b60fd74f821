//! Reads an exchange in the protocol that its rules name.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cloche_policy::{Action, Protocol, Reason, Request};
use hyper::Response;
use hyper::body::Body as _;
use hyper::header::{ACCEPT_ENCODING, CONTENT_LENGTH, HeaderValue};
use hyper::http::request::Parts;
use tokio::sync::OwnedSemaphorePermit;

use super::body::{self, Body, Gathered, Rewrite};
use super::exchange::Stop;
use super::tokens;
use crate::protocols::{self, Start, ToolFilter, Unread};
use crate::visit::Visit;

/// What a request does, in the first of these protocols that can read it; and its body again.
pub async fn read_actions(
    visit: &Visit,
    protocols: &[Protocol],
    head: &Parts,
    body: Body,
) -> Result<(Result<Vec<Action>, Unread>, Body), Stop> {
    let limit = protocols.iter().map(protocols::size_limit).max().unwrap_or(0) as u64;
    let length = body.size_hint().exact();
    let room = length.unwrap_or(limit).min(limit);
    let room = visit.gateway.budget.gathering.clone().acquire_many_owned(room as u32).await;
    let room = room.map_err(|error| Stop::Broken(error.into()))?;
    let gathered = Gathered::read(body, room, Duration::MAX).await.map_err(Stop::Broken)?;
    let start = Start { data: &gathered.data, is_whole: gathered.whole().is_some() };
    let read = protocols.iter().map(|protocol| protocols::read(protocol, head, start));
    let actions = read.reduce(|first, next| if first.is_ok() || next.is_err() { first } else { next });
    let body = if gathered.whole() == Some(&[]) && gathered.trailers.is_none() {
        Body::default()
    } else {
        body::of_length(gathered.into_body(), length)
    };
    Ok((actions.unwrap_or(Ok(Vec::new())), body))
}

pub fn refusal(visit: &Visit, request: &Request, unread: Unread) -> Stop {
    let denial = match unread {
        Unread::Invalid(why) => visit.denial(Reason::ProtocolRule, why),
        Unread::Beyond(limit) => visit.denial(Reason::LimitReached, limit),
    };
    denial.of(request).into()
}

/// A request's actions are kept until its reply ends, so they count among the bodies that are held.
pub fn room_for(visit: &Visit, request: &Request) -> Result<Option<OwnedSemaphorePermit>, Stop> {
    if request.actions().is_empty() {
        return Ok(None);
    }
    let size: usize = request.actions().iter().map(|action| 2 * action.size()).sum();
    let room = visit.gateway.budget.gathering.clone().try_acquire_many_owned(size as u32);
    Ok(Some(room.map_err(|_| visit.denial(Reason::LimitReached, "128 MiB of requests that are held"))?))
}

/// Whether the reply may list an MCP server's tools. A stream of the server's may hold any reply.
pub fn may_list_tools(request: &Request) -> bool {
    let lists = |action: &Action| match action {
        Action::McpMethod(method) => method == "tools/list",
        _ => *action == Action::McpSession && request.listed_as() == "GET",
    };
    request.actions().iter().any(lists)
}

pub fn ask_for_a_plain_reply(head: &mut Parts) {
    head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
}

pub fn without_denied_tools(
    visit: &Arc<Visit>,
    request: Request,
    mut reply: Response<Body>,
) -> Result<Response<Body>, Stop> {
    let kind = tokens(reply.headers(), "content-type").next().unwrap_or_default();
    let is_stream = kind.starts_with("text/event-stream");
    if !is_stream && !kind.starts_with("application/json") {
        return Ok(reply);
    } else if tokens(reply.headers(), "content-encoding").any(|coding| coding != "identity") {
        return Err(visit
            .denial(Reason::ProtocolRule, "its list of tools is compressed, though it was asked not to be")
            .into());
    }
    let (memory, visit) = (visit.gateway.budget.gathering.clone(), visit.clone());
    let is_offered = move |tool: &str| visit.state().policy.offers_tool(&visit.permit, &request, tool);
    reply.headers_mut().remove(CONTENT_LENGTH);
    Ok(reply.map(|body| body::rewritten(body, ToolFilter::new(is_stream, memory, is_offered))))
}

impl Rewrite for ToolFilter {
    fn push(&mut self, piece: Bytes) -> io::Result<Bytes> {
        ToolFilter::push(self, &piece)
    }

    fn finish(&mut self) -> io::Result<Bytes> {
        Ok(ToolFilter::finish(self))
    }
}
