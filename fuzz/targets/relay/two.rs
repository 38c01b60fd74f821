//! HTTP/2: h2 is both ends, and each turn is one message, written as in HTTP/1. A line of `0` ends a body, and
//! trailers follow it. The server answers the oldest request that waits.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use cloche_gateway::fuzzing::Version;
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use hyper::header::{HeaderName, HeaderValue};
use hyper::{HeaderMap, Response, StatusCode};
use tokio::io::DuplexStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::support::input::{cut, lines, pieces};
use crate::support::pipes::{Relay, settle};
use crate::support::reader::{Headers, Request};
use crate::{Heard, PAUSE, Scene, Turn};

/// A request or a reply, as far as it has come.
type Growing = Arc<Mutex<Request>>;

pub async fn play(scene: &Scene<'_>) -> Heard {
    let (relay, [client, server]) = Relay::start(&scene.rig.gateway, &scene.place, Version::Two);
    let ((arrivals, mut arrived), mut tasks) = (mpsc::unbounded_channel(), JoinSet::new());
    let (mut sender, connection) = h2::client::handshake(client).await.unwrap();
    let client = tasks.spawn(async move { drop(connection.await) });
    let server = tasks.spawn(serve(server, arrivals));
    let (mut requests, mut replies) = (Vec::<Growing>::new(), Vec::new());
    for turn in scene.turns() {
        match turn {
            Turn::Client(text) => {
                let ([method, target, _], headers, rest) = message(&text);
                let Some(request) = request(scene, method, target, headers) else { continue };
                let Ok(Ok(())) =
                    timeout(Duration::ZERO, std::future::poll_fn(|c| sender.poll_ready(c))).await
                else {
                    continue;
                };
                let Ok((reply, body)) = sender.send_request(request, rest.is_empty()) else { continue };
                let heard = Growing::default();
                replies.push(heard.clone());
                tasks.spawn(async move {
                    let Ok((head, body)) = reply.await.map(Response::into_parts) else { return };
                    heard.lock().unwrap().headers = listed(&head.headers);
                    gather(body, heard).await;
                });
                send(body, rest, scene.cuts).await;
            }
            Turn::Server(_) | Turn::Echo => {
                let Ok((request, mut responder)) = arrived.try_recv() else { continue };
                let text = match turn {
                    Turn::Server(text) => text,
                    _ => [b"HTTP/2 200\r\n\r\n", &flat(&request.lock().unwrap())[..]].concat(),
                };
                requests.push(request);
                let (([_, status, _], headers, rest), mut reply) = (message(&text), Response::new(()));
                let status = StatusCode::from_bytes(status).ok().filter(|status| !status.is_informational());
                (*reply.status_mut(), *reply.headers_mut()) = (status.unwrap_or_default(), headers);
                if let Ok(body) = responder.send_response(reply, rest.is_empty()) {
                    send(body, rest, scene.cuts).await;
                }
            }
            Turn::ClientEnds => {
                let _ = relay.guest_finished.set(());
                client.abort();
            }
            Turn::ServerEnds => server.abort(),
            Turn::Pause => tokio::time::sleep(PAUSE).await,
        }
        settle().await;
    }
    tokio::time::sleep(PAUSE).await;
    tasks.shutdown().await;
    relay.assert_ends().await;
    requests.extend(std::iter::from_fn(|| Some(arrived.try_recv().ok()?.0)));
    let requests: Vec<_> = requests.iter().map(|request| request.lock().unwrap().clone()).collect();
    let by_client = replies.iter().map(|reply| flat(&reply.lock().unwrap())).collect();
    Heard { by_server: requests.iter().flat_map(flat).collect(), requests, by_client }
}

async fn serve(pipe: DuplexStream, arrivals: mpsc::UnboundedSender<(Growing, SendResponse<Bytes>)>) {
    let Ok(mut connection) = h2::server::handshake(pipe).await else { return };
    while let Some(Ok((request, responder))) = connection.accept().await {
        let (head, body) = request.into_parts();
        let mut headers = listed(&head.headers);
        headers.extend(head.uri.authority().map(|authority| ("host".into(), authority.as_str().into())));
        let target = head.uri.path_and_query().map(ToString::to_string).unwrap_or_default();
        let request = Request { method: head.method.to_string(), target, headers, ..Request::default() };
        let request = Arc::new(Mutex::new(request));
        tokio::spawn(gather(body, request.clone()));
        let _ = arrivals.send((request, responder));
    }
}

async fn gather(mut body: RecvStream, message: Growing) {
    while let Some(piece) = body.data().await {
        let Ok(piece) = piece else { return };
        let _ = body.flow_control().release_capacity(piece.len());
        message.lock().unwrap().body.extend(piece);
    }
    if let Ok(trailers) = body.trailers().await {
        let mut message = message.lock().unwrap();
        (message.trailers, message.is_whole) = (listed(&trailers.unwrap_or_default()), true);
    }
}

async fn send(mut body: SendStream<Bytes>, text: &[u8], cuts: &[u8]) {
    let (data, trailers) = cut(text, b"\r\n0\r\n");
    for piece in if cuts.is_empty() { vec![data] } else { pieces(data, cuts) } {
        let _ = body.send_data(Bytes::copy_from_slice(piece), false);
        settle().await;
    }
    let _ = match fields_of(trailers) {
        trailers if trailers.is_empty() => body.send_data(Bytes::new(), true),
        trailers => body.send_trailers(trailers),
    };
}

fn request(
    scene: &Scene<'_>,
    method: &[u8],
    target: &[u8],
    headers: HeaderMap,
) -> Option<hyper::Request<()>> {
    let origin =
        if target.starts_with(b"/") { format!("https://{}", scene.place.host) } else { String::new() };
    let request = hyper::Request::builder().version(hyper::Version::HTTP_2).method(method);
    let mut request = request.uri([origin.as_bytes(), target].concat()).body(()).ok()?;
    *request.headers_mut() = headers;
    Some(request)
}

/// The words of its first line, its headers, and all that follows them.
fn message(text: &[u8]) -> ([&[u8]; 3], HeaderMap, &[u8]) {
    let (head, rest) = cut(text, b"\r\n\r\n");
    let (first, headers) = cut(head, b"\r\n");
    (lines(first).next().unwrap_or_default(), fields_of(headers), rest)
}

fn fields_of(text: &[u8]) -> HeaderMap {
    let field = |line| {
        let (name, value) = cut(line, b":");
        HeaderName::from_bytes(name).ok().zip(HeaderValue::from_bytes(value.trim_ascii()).ok())
    };
    text.split(|byte| *byte == b'\n').filter_map(field).collect()
}

fn listed(headers: &HeaderMap) -> Headers {
    headers.iter().map(|(name, value)| (name.to_string(), value.as_bytes().into())).collect()
}

fn flat(message: &Request) -> Vec<u8> {
    let fields = message.headers.iter().chain(&message.trailers);
    let fields = fields.flat_map(|(name, value)| [name.as_bytes(), value]);
    fields.chain([message.target.as_bytes(), &message.body]).collect::<Vec<_>>().join(&b'\n')
}
