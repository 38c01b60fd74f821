//! A request that is signed by AWS Signature Version 4, through the relay. What a second signer signs with the
//! placeholder, it finds signed with the key at the key's host. Nothing else is, nor is a body whose chunks are each
//! signed. The body stays as it was, and the key is sent nowhere.
//!
//! The first field is two letters and the cuts. The letters are the place, and `p` to sign with the placeholder. In the
//! request that follows a line ends in CRLF, `$S` is the signature, `$H` the host, `$K` the key's placeholder, and `$P`
//! that of a secret that is sent, as a session's token is.

#![no_main]

mod signatures {
    pub mod signer;
}
mod support;

use std::time::Duration;

use cloche_gateway::fuzzing::Version;
use cloche_protocol::gateway::Change;
use cloche_protocol::secret::{self, Placeholder, SecretSpec, Terms, Value};

use self::signatures::signer::Claim;
use self::support::block_on;
use self::support::input::{contains, fields, replaced};
use self::support::pipes::{End, Place, Relay};
use self::support::reader::Request;
use self::support::rig::Rig;

const KEY: &str = "foxglove/and+yarrow";

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [[place, signer, cuts @ ..], text] = fields(data) else { return };
    let (host, port) = match place {
        b's' => ("api.test", 443),
        b'o' => ("other.test", 443),
        b'p' => ("api.test", 80),
        _ => return,
    };
    // The fuzzer can learn it from comparisons, which no client can.
    if contains(text, &KEY[..4]) {
        return;
    }
    let (rig, placeholder) = rig(host);
    let words = [("\n", "\r\n"), ("$H", host), ("$K", &placeholder), ("$P", &rig.placeholder)];
    let text = words.iter().fold(text.to_vec(), |text, (old, new)| replaced(&text, old, new));
    let signed = |signature: &str| {
        let text = replaced(&text, "$S", signature);
        let request = Request::read(&mut &text[..]).ok().flatten();
        (request.and_then(|request| Some((Claim::of(&request)?, request))), text)
    };
    let own_key = if *signer == b'p' { &placeholder } else { "the guest's own" };
    let signature = signed(&"0".repeat(64)).0.map(|(claim, request)| claim.compute(&request, own_key));
    let (written, text) = signed(&signature.unwrap_or_default());

    let (is_bound, is_secure) = (*place == b's', port == 443);
    let heard = block_on(send(
        &rig,
        Place { host: host.parse().unwrap(), port, is_secure, forwarding: None },
        &text,
        cuts,
    ));
    assert!(!contains(&heard, &KEY[..8]), "the key is in {}", heard.escape_ascii());
    let Some(sent) = Request::read(&mut &heard[..]).unwrap().filter(|sent| sent.is_whole) else { return };
    let has_the_key = Claim::of(&sent).is_some_and(|claim| claim.is_signed_with(&sent, KEY));
    let signs_chunks =
        sent.all("x-amz-content-sha256").first().is_some_and(|hash| hash.starts_with(b"STREAMING-AWS4"));
    assert!(!has_the_key || (is_bound && *signer == b'p' && !signs_chunks), "it is signed: {sent:?}");
    let Some((claim, written)) = written else { return };
    if is_bound && claim.is_signed_with(&written, &placeholder) && is_usual(&claim, &written, &rig) {
        assert!(has_the_key, "it is not signed again: {written:?} {sent:?}");
        assert_eq!(sent.body, written.body);
    }
});

/// Also gives the key's placeholder.
fn rig(host: &str) -> (Rig, String) {
    let (rig, (allows, headers, file, endpoint)) = (Rig::new(b"marigold+thyme").unwrap(), Default::default());
    let (name, hosts, places) = ("KEY".into(), vec!["api.test".parse().unwrap()], vec![secret::Place::Sigv4]);
    let terms =
        Terms { name, hosts, allows, places, headers, placeholder: Placeholder::Random, file, endpoint };
    let (value, (renewal, login_file, may_log_in)) =
        (Value::new("KEY", KEY.as_bytes()).ok(), Default::default());
    let key = SecretSpec { terms, value, renewal, login_file, may_log_in, seed: Some([17; 16]) };
    rig.gateway.apply(Change::AddSecret(key.into())).unwrap();
    rig.gateway.apply(Change::Allow(host.parse().unwrap())).unwrap();
    let placeholder = rig.gateway.placeholders().remove(1).1;
    (rig, placeholder)
}

/// Gives what the server gets.
async fn send(rig: &Rig, place: Place, text: &[u8], cuts: &[u8]) -> Vec<u8> {
    let (relay, pipes) = Relay::start(&rig.gateway, &place, Version::One);
    let [mut client, mut server] = pipes.map(End::new);
    client.say(text, cuts).await;
    tokio::time::sleep(Duration::from_secs(2)).await;
    server.listen().await;
    client.finish().await;
    server.finish().await;
    relay.assert_ends().await;
    server.heard
}

/// Whether it is as AWS's clients write it. Any other may keep the guest's signature, which a server refuses.
fn is_usual(claim: &Claim, request: &Request, rig: &Rig) -> bool {
    let is_name = |name: &String| !request.all(name).is_empty() && name != "connection";
    let is_hash = |hash: &&[u8]| hash.is_ascii() && !contains(hash, &rig.placeholder);
    claim.headers.is_sorted_by(|first, second| first < second)
        && claim.headers.iter().all(is_name)
        && request.all("host") == [b"api.test"]
        && request.all("connection").iter().all(|value| [&b"close"[..], b"keep-alive"].contains(value))
        && request.all("x-amz-content-sha256").iter().all(is_hash)
        && request.target.starts_with('/')
        && !request.target.contains('#')
        && (!claim.is_presigned || request.target.contains(&claim.signature))
}
