//! Charges a request to its budgets, as the guest sent it: a count that took in a secret's value would tell its length.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use cloche_policy::Permit;
use hyper::HeaderMap;
use hyper::body::{Frame, SizeHint};
use hyper::header::CONTENT_LENGTH;
use hyper::http::request::Parts;

use super::body::{self, Body, BoxError};
use super::exchange::Stop;
use crate::log::RequestFacts;
use crate::meters::Charge;
use crate::visit::Visit;

struct Metered {
    body: Body,
    /// What is left of the length that it stated.
    prepaid: u64,
    charge: Charge,
    visit: Arc<Visit>,
    facts: RequestFacts,
}

/// A request that states its length is refused before any of it is sent.
pub fn charged(
    visit: &Arc<Visit>,
    permit: &Permit,
    facts: &RequestFacts,
    head: &Parts,
    body: Body,
) -> Result<Body, Stop> {
    if permit.budgets().is_empty() {
        return Ok(body);
    }
    let charge = visit.gateway.state().meters.of(permit.budgets());
    let prepaid =
        head.headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok()).unwrap_or(0);
    let line =
        head.method.as_str().len() + head.uri.path_and_query().map_or(0, |target| target.as_str().len());
    let bytes = (line as u64 + size(&head.headers)).saturating_add(prepaid);
    charge.begin(bytes).map_err(|spent| spent.at(visit.host(), visit.port()))?;
    Ok(body::boxed(Metered { body, prepaid, charge, visit: visit.clone(), facts: facts.clone() }))
}

fn size(headers: &HeaderMap) -> u64 {
    headers.iter().map(|(name, value)| (name.as_str().len() + value.len()) as u64).sum()
}

impl hyper::body::Body for Metered {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { body, prepaid, charge, visit, facts } = self.get_mut();
        let Some(frame) = ready!(Pin::new(body).poll_frame(context)?) else { return Poll::Ready(None) };
        let bytes =
            frame.data_ref().map(|data| data.len() as u64).or(frame.trailers_ref().map(size)).unwrap_or(0);
        let covered = bytes.min(*prepaid);
        *prepaid -= covered;
        Poll::Ready(Some(match charge.add(bytes - covered) {
            Ok(()) => Ok(frame),
            Err(spent) => {
                Err(visit.deny(spent.at(visit.host(), visit.port()), Some(facts)).0.to_string().into())
            }
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
