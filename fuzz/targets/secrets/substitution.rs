//! A value takes its placeholder's place and changes nothing else, and only on the way to its host.
//!
//! In the text, `$P` stands for the placeholder.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use cloche_gateway::fuzzing::{Destination, Revealed, secrets_of};
use hyper::Request;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, COOKIE};
use percent_encoding::percent_decode;

use crate::support::input::{contains, cut, pieces, replaced};
use crate::support::rig::Rig;

const HEAD_USES: usize = 16;
const BODY_USES: usize = 256;

pub fn check_body(rig: &Rig, text: &[u8], cuts: &[u8]) {
    let text = replaced(text, "$P", &rig.placeholder);
    let uses = memchr::memmem::find_iter(&text, &rig.placeholder).count();
    let sent = sent_body(rig, "text/plain", &text, cuts);
    assert_eq!(
        sent,
        (uses <= BODY_USES && !opens_an_escape(rig, &text)).then(|| replaced(
            &text,
            &rig.placeholder,
            &rig.value
        ))
    );

    // The last digit of a control's escape could begin a placeholder.
    let text = String::from_utf8_lossy(&text).replace(char::is_control, "");
    if let Some(sent) = sent_body(rig, "application/json", &serde_json::to_vec(&text).unwrap(), cuts) {
        assert_eq!(
            serde_json::from_slice::<String>(&sent).unwrap(),
            text.replace(&rig.placeholder, &rig.value)
        );
    }
}

/// The first line is the target. The rest is a cookie, and Basic credentials too.
pub fn check_head(rig: &Rig, text: &[u8], _: &[u8]) {
    let text = replaced(text, "$P", &rig.placeholder);
    let (target, header) = cut(&text, b"\n");
    let (header, basic) =
        (header.trim_ascii(), |plain: &[u8]| format!("Basic {}", BASE64_STANDARD.encode(plain)));
    let request = Request::get(target).header(COOKIE, header).header(AUTHORIZATION, basic(header));
    let Ok((written, ())) = request.body(()).map(Request::into_parts) else { return };
    let (secrets, other) = (secrets_of(&rig.gateway), "other.test".parse().unwrap());
    for (host, port, is_secure) in [(&other, 443, true), (&rig.host, 8443, true), (&rig.host, 443, false)] {
        let mut head = written.clone();
        let outcome = secrets.reveal_in_head(&mut head, Destination { host, port, is_secure });
        assert_eq!(outcome.is_err(), contains(header, &rig.placeholder));
        assert_eq!((&head.uri, &head.headers), (&written.uri, &written.headers));
    }

    let (mut sent, filled) = (written.clone(), |text: &[u8]| replaced(text, &rig.placeholder, &rig.value));
    let (path, query) = (written.uri.path(), written.uri.query().unwrap_or_default());
    let count = |text: &[u8]| memchr::memmem::find_iter(text, &rig.placeholder).count();
    let uses = 2 * count(header) + count(path.as_bytes()) + count(query.as_bytes());
    let outcome = secrets.reveal_in_head(&mut sent, bound(rig));
    let is_open = [header, path.as_bytes(), query.as_bytes()].iter().any(|text| opens_an_escape(rig, text));
    assert_eq!(outcome.is_ok(), uses <= HEAD_USES && !is_open);
    if outcome.is_err() {
        return;
    }
    assert_eq!(sent.headers[COOKIE].as_bytes(), filled(header));
    assert_eq!(sent.headers[AUTHORIZATION], basic(&filled(header)));
    for (before, after) in [(path, sent.uri.path()), (query, sent.uri.query().unwrap_or_default())] {
        let marks = |text: &str| text.replace(|c: char| !"/?&=;#".contains(c), "");
        assert_eq!(marks(before), marks(after), "a value has changed the target's shape");
        if !before.contains('%') {
            assert_eq!(percent_decode(after.as_bytes()).collect::<Vec<_>>(), filled(before.as_bytes()));
        }
    }
}

fn opens_an_escape(rig: &Rig, text: &[u8]) -> bool {
    memchr::memmem::find_iter(text, &rig.placeholder).any(|start| {
        let shape = |byte: &u8| if byte.is_ascii_hexdigit() { '0' } else { char::from(*byte) };
        [text[..start].to_vec(), percent_decode(&text[..start]).collect()].iter().any(|before| {
            let end: String = before[before.len().saturating_sub(5)..].iter().map(shape).collect();
            ["%", "%0", r"\", r"\u", r"\u0", r"\u00", r"\u000"].iter().any(|open| end.ends_with(open))
        })
    })
}

/// `None` if it is refused.
fn sent_body(rig: &Rig, kind: &str, body: &[u8], cuts: &[u8]) -> Option<Vec<u8>> {
    let (head, ()) = Request::post("/").header(CONTENT_TYPE, kind).body(()).unwrap().into_parts();
    let replacer = secrets_of(&rig.gateway).reveal_in_body(&head, None, bound(rig), &mut Revealed::default());
    let (mut replacer, mut sent) = (replacer.ok().unwrap(), Vec::new());
    for piece in pieces(body, cuts) {
        sent.extend_from_slice(&replacer.push(Bytes::copy_from_slice(piece)));
    }
    sent.extend_from_slice(&replacer.finish_with(Bytes::new()));
    replacer.check().ok().map(|()| sent)
}

fn bound(rig: &Rig) -> Destination<'_> {
    Destination { host: &rig.host, port: 443, is_secure: true }
}
