//! HTTP that the gateway reads. hyper parses each message and writes it again, so the guest and
//! the server cannot read it differently.

mod client;
mod reply;
mod request;

use std::convert::Infallible;
use std::io;

use cloche_policy::{Denial, Reason};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::Mutex;

use self::client::Client;
use self::reply::ReplyBody;
use crate::connection::{Refusal, Visit};

/// Bounds a message's head, and what is buffered of its body.
const BUFFER_LIMIT: usize = 128 << 10;
const HEADER_LIMIT: usize = 500;

/// Relays the guest's requests, over verified TLS if `secure`.
pub async fn relay(
    guest: impl AsyncRead + AsyncWrite + Unpin,
    visit: Visit,
    upstream: TcpStream,
    secure: bool,
) -> io::Result<()> {
    let state = Mutex::new((visit, Client::new(upstream, secure)));
    let service = service_fn(async |request| {
        let (visit, client) = &mut *state.lock().await;
        exchange(visit, client, request).await
    });
    let served = server().serve_connection(TokioIo::new(guest), service).await;
    if let Some(error) = served.as_ref().err().filter(|error| error.is_parse()) {
        let (visit, _) = &mut *state.lock().await;
        let denial = Denial::new(Reason::UnsupportedProtocol, visit.permit.host(), visit.permit.port());
        visit.deny(denial.because(format_args!("not valid HTTP/1: {error}")), None);
    }
    served.map_err(io::Error::other)
}

/// Answers the guest's first request with a 403.
pub async fn refuse(guest: impl AsyncRead + AsyncWrite + Unpin, refusal: Refusal) -> io::Result<()> {
    let service = service_fn(|_| std::future::ready(Ok::<_, Infallible>(reply::forbidden(&refusal))));
    server().serve_connection(TokioIo::new(guest), service).await.map_err(io::Error::other)
}

fn server() -> http1::Builder {
    let mut server = http1::Builder::new();
    server
        .max_buf_size(BUFFER_LIMIT)
        .max_headers(HEADER_LIMIT)
        .preserve_header_case(true)
        .auto_date_header(false)
        .half_close(true);
    server
}

/// An error closes the guest's connection without a reply, as the server's was closed.
async fn exchange(
    visit: &mut Visit,
    client: &mut Client,
    mut request: Request<Incoming>,
) -> io::Result<Response<ReplyBody>> {
    let gateway = visit.gateway.clone();
    let mut facts = request::facts(&request);
    let revealed = match request::prepare(&mut request, &visit.permit, &gateway.secrets) {
        Ok(revealed) => revealed,
        Err((denial, secret)) => {
            facts.secrets.extend(secret);
            return Ok(reply::forbidden(&visit.deny(*denial, Some(&facts))));
        }
    };
    let connection = match client.connection(visit).await {
        Ok(connection) => connection,
        Err(error) => {
            visit.failed(&facts, &error);
            return Ok(reply::unreachable(&visit.permit, &error));
        }
    };
    facts.secrets.clone_from(&revealed.names);
    let mask = gateway.secrets.mask(revealed, visit.permit.host(), visit.permit.port());
    visit.allow(Some(&facts)).map_err(io::Error::other)?;
    let response = match connection.send_request(request).await {
        Ok(response) => response,
        Err(error) => {
            let (is_unreadable, error) = (error.is_parse(), io::Error::other(error));
            visit.failed(&facts, &error);
            return if is_unreadable { Ok(reply::unreachable(&visit.permit, &error)) } else { Err(error) };
        }
    };
    Ok(reply::relayed(response, mask, &visit.permit)
        .unwrap_or_else(|denial| reply::forbidden(&visit.deny(*denial, Some(&facts)))))
}

/// Removes the headers that are about one hop. Upgrades go too: what follows one could not be read.
fn remove_hop_headers(headers: &mut hyper::HeaderMap) {
    let listed = headers.get_all("connection").iter().filter_map(|value| value.to_str().ok());
    let listed: Vec<_> =
        listed.flat_map(|value| value.split(',')).map(|name| name.trim().to_owned()).collect();
    let always = ["connection", "keep-alive", "proxy-connection", "proxy-authorization", "te", "upgrade"];
    for name in listed.iter().map(String::as_str).chain(always) {
        headers.remove(name);
    }
    if headers.contains_key("transfer-encoding") {
        headers.remove("content-length");
    }
}
