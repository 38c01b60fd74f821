//! An allowed HTTP connection, between a client and a server that both follow the input. The server finds only requests
//! for its host that the rules allow. A secret's value reaches no other host and never the client, and neither does a
//! proxy's login. The relay ends once both ends have.
//!
//! The first field is three letters and the cuts. The letters are the place, `r` for request rules, and HTTP's version.
//! Each other field is a [`Turn`], by its first byte. In those a line ends in CRLF, `$L` is a bare LF, `$H` the host, `$P`
//! the placeholder and `$B` that in Basic credentials. The secret's own server also has the forms of [`Rig::echoing`].

#![no_main]

mod relay {
    pub mod one;
    pub mod rules;
    pub mod two;
}
mod support;

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use cloche_gateway::fuzzing::Forwarding;

use self::relay::{one, rules, two};
use self::support::block_on;
use self::support::input::{contains, cut, replaced};
use self::support::pipes::Place;
use self::support::reader::Request;
use self::support::rig::Rig;

const VALUE: &str = "marigold/and+thyme";
const PROXY_LOGIN: &str = "bWU6Zm94Z2xvdmU=";
/// Longer than the gateway waits for a `100 Continue`, or for the rest of a reply.
const PAUSE: Duration = Duration::from_secs(2);

struct Scene<'a> {
    rig: Rig,
    place: Place,
    is_bound: bool,
    has_request_rules: bool,
    cuts: &'a [u8],
    script: &'a [u8],
}

enum Turn {
    /// `>`
    Client(Vec<u8>),
    /// `<`
    Server(Vec<u8>),
    /// `=`: the server replies with what it was sent.
    Echo,
    /// `.`
    ClientEnds,
    /// `!`
    ServerEnds,
    Pause,
}

struct Heard {
    requests: Vec<Request>,
    by_server: Vec<u8>,
    /// Each is a text to search.
    by_client: Vec<Vec<u8>>,
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let ([place, rules, version, cuts @ ..], script) = cut(data, b"\n--\n") else { return };
    let (host, port) = match place {
        b's' => ("api.test", 443),
        b'o' => ("other.test", 443),
        b'p' | b'f' => ("api.test", 80),
        _ => return,
    };
    let host: cloche_policy::Host = host.parse().unwrap();
    let forwarding = Forwarding { target: host.clone(), credentials: Some(PROXY_LOGIN.to_owned().into()) };
    let forwarding = (*place == b'f' && *version != b'2').then_some(forwarding);
    let (is_bound, place) = (*place == b's', Place { host, port, is_secure: port == 443, forwarding });
    let rig = Rig::new(VALUE.as_bytes()).unwrap();
    // The fuzzer can learn these from comparisons, which no client can.
    if !["mari", "bWFy", "1hcm", "tYXJ", "bWU6"].iter().any(|known| contains(script, known)) {
        block_on(check(
            Scene { rig, place, is_bound, has_request_rules: *rules == b'r', cuts, script },
            *version,
        ));
    }
});

async fn check(scene: Scene<'_>, version: u8) {
    rules::give(&scene);
    let heard = if version == b'2' { two::play(&scene).await } else { one::play(&scene).await };
    rules::check(&scene, &heard.requests);
    if !scene.is_bound {
        scene.rig.assert_masked(&heard.by_server);
    }
    for text in &heard.by_client {
        scene.rig.assert_masked(text);
        assert!(!contains(text, PROXY_LOGIN), "the proxy's login is in {}", text.escape_ascii());
    }
}

impl Scene<'_> {
    fn turns(&self) -> impl Iterator<Item = Turn> {
        let mut rest = self.script;
        let fields = std::iter::from_fn(move || {
            let field;
            (field, rest) = cut(Some(rest).filter(|rest| !rest.is_empty())?, b"\n--\n");
            Some(field)
        });
        fields.take(32).map(|field| match field {
            [b'>', text @ ..] => Turn::Client(self.expand(text)),
            [b'<', text @ ..] if self.is_bound => Turn::Server(self.rig.echoing(&self.expand(text))),
            [b'<', text @ ..] => Turn::Server(self.expand(text)),
            [b'=', ..] => Turn::Echo,
            [b'.', ..] => Turn::ClientEnds,
            [b'!', ..] => Turn::ServerEnds,
            _ => Turn::Pause,
        })
    }

    fn expand(&self, text: &[u8]) -> Vec<u8> {
        let (host, placeholder) = (self.place.host.to_string(), &*self.rig.placeholder);
        let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("me:{placeholder}")));
        let words = [("\n", "\r\n"), ("$L", "\n"), ("$H", &host), ("$P", placeholder), ("$B", &basic)];
        words.iter().fold(text.into(), |text: Vec<u8>, (old, new)| replaced(&text, old, new))
    }
}
