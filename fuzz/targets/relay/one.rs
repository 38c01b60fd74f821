//! HTTP/1: both ends send the script's bytes as they are.

use cloche_gateway::fuzzing::Version;

use crate::support::input::contains;
use crate::support::pipes::{End, Relay};
use crate::support::reader::Request;
use crate::{Heard, PAUSE, Scene, Turn};

pub async fn play(scene: &Scene<'_>) -> Heard {
    let (relay, pipes) = Relay::start(&scene.rig.gateway, &scene.place, Version::One);
    let ([mut client, mut server], mut echoed) = (pipes.map(End::new), 0);
    for turn in scene.turns().chain([Turn::Pause, Turn::ClientEnds, Turn::ServerEnds]) {
        match turn {
            Turn::Client(text) => client.say(&text, scene.cuts).await,
            Turn::Server(text) => server.say(&text, scene.cuts).await,
            Turn::Echo => {
                let body = &server.heard[std::mem::replace(&mut echoed, server.heard.len())..];
                let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len());
                server.say(&[head.as_bytes(), body].concat(), scene.cuts).await;
            }
            Turn::ClientEnds => {
                let _ = relay.guest_finished.set(());
                client.finish().await;
            }
            Turn::ServerEnds => server.finish().await,
            Turn::Pause => tokio::time::sleep(PAUSE).await,
        }
        tokio::join!(biased; client.listen(), server.listen());
    }
    relay.assert_ends().await;
    tokio::join!(biased; client.listen(), server.listen());

    let (mut stream, mut requests) = (&server.heard[..], Vec::new());
    let is_switched = contains(&client.heard, "HTTP/1.1 101") || contains(&client.heard, "HTTP/1.0 101");
    let doubt = |why| panic!("{why}: {}", server.heard.escape_ascii());
    while let Some(request) = Request::read(&mut stream).unwrap_or_else(doubt) {
        if is_switched && !request.all("upgrade").is_empty() {
            stream = &[];
        }
        requests.push(request);
    }
    let by_client = vec![without_chunk_sizes(&client.heard), client.heard];
    Heard { requests, by_server: server.heard, by_client }
}

/// Joins the chunks of every body, with no need to know which replies have one.
fn without_chunk_sizes(mut text: &[u8]) -> Vec<u8> {
    let mut joined = Vec::new();
    while let Some((first, rest)) = text.split_first() {
        let after_size = text.strip_prefix(b"\r\n").and_then(|line| {
            let digits = line.iter().take_while(|byte| byte.is_ascii_hexdigit()).count();
            line[digits..].strip_prefix(b"\r\n").filter(|_| digits > 0)
        });
        joined.extend(after_size.is_none().then_some(first));
        text = after_size.unwrap_or(rest);
    }
    joined
}
