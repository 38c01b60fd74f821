//! Puts values in place of placeholders, in a request that is about to be sent.

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use bytes::Bytes;
use cloche_policy::{Denial, Host, Reason};
use cloche_protocol::secret::Place;
use hyper::header::{AUTHORIZATION, CONTENT_ENCODING, CONTENT_TYPE, HOST, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::replacer::check_what_precedes;
use super::{Pair, Replacer, Secret, Secrets, Suspicion, contains};

/// The most placeholders in a request's head, and in its body, so that the guest cannot multiply a
/// value into gigabytes.
const HEAD_USES: usize = 16;
const BODY_USES: usize = 256;

pub const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const NOT_IN_A_SEGMENT: &AsciiSet = &RESERVED.remove(b':');

/// Where a request goes. The caller has verified the server, if it says `is_secure`.
#[derive(Clone, Copy)]
pub struct Destination<'a> {
    pub host: &'a Host,
    pub port: u16,
    pub is_secure: bool,
}

/// What was done to a request.
#[derive(Default)]
pub struct Revealed {
    pub names: Vec<String>,
    /// Basic credentials as they were sent, and as the guest wrote them.
    pub encoded: Vec<Pair>,
    uses: usize,
}

/// Why a request may not have a secret, with the secret's name.
pub struct Withheld(pub Box<Denial>, pub String);

/// How a value must be written where it goes.
#[derive(Clone, Copy)]
pub(super) enum Syntax {
    Plain,
    Segment,
    Form,
    Json,
}

impl Secrets {
    pub fn reveal_in_head(&self, head: &mut Parts, to: Destination<'_>) -> Result<Revealed, Withheld> {
        let mut revealed = Revealed::default();
        for (name, header) in head.headers.iter_mut().filter(|(name, _)| *name != HOST) {
            let basic = Some(header.as_bytes()).filter(|_| name == AUTHORIZATION).and_then(basic_credentials);
            let text = basic.as_ref().map_or(header.as_bytes(), |(_, plain)| plain);
            if let Some(stray) = self.by_placeholder().find(|secret| secret.is_in(text) && !secret.may_go(to))
            {
                return Err(stray.withheld(to, Reason::SecretHostMismatch, &stray.terms.name));
            }
            let secrets = self.for_place(Place::Headers, to).filter(|secret| secret.goes_in_header(name));
            let Some(mut text) = revealed.replace(secrets, text, Syntax::Plain, to)? else { continue };
            if let Some((written, _)) = basic {
                let sent = BASE64_STANDARD.encode(&text);
                text = format!("Basic {sent}").into();
                revealed.encoded.push(Pair::new(sent, written));
            }
            // Values hold no control character, so this cannot fail; if it did, the placeholder stays.
            if let Ok(value) = HeaderValue::from_maybe_shared(text) {
                *header = value;
                header.set_sensitive(true);
            }
        }
        let (path, query) = (head.uri.path().as_bytes(), head.uri.query().unwrap_or_default().as_bytes());
        let new_path = revealed.replace(self.for_place(Place::Path, to), path, Syntax::Segment, to)?;
        let new_query = revealed.replace(self.for_place(Place::Query, to), query, Syntax::Form, to)?;
        if new_path.is_some() || new_query.is_some() {
            let mark: &[u8] = if head.uri.query().is_some() { b"?" } else { b"" };
            let target =
                [new_path.as_deref().unwrap_or(path), mark, new_query.as_deref().unwrap_or(query)].concat();
            // A target that has grown too long keeps its placeholders.
            head.uri = target.try_into().unwrap_or_else(|_| head.uri.clone());
        }
        Ok(revealed)
    }

    /// Whether a secret may go in this request's body. One that is compressed or framed is left alone.
    pub fn go_in_body(&self, head: &Parts, to: Destination<'_>) -> bool {
        let is_framed = ["grpc", "proto"].iter().any(|framed| content_type(head).contains(framed));
        self.for_place(Place::Body, to).next().is_some()
            && !is_framed
            && !head.headers.contains_key(CONTENT_ENCODING)
    }

    /// What reveals secrets in a body. Unless the `whole` of it is known, each counts as carried.
    pub fn reveal_in_body(
        &self,
        head: &Parts,
        whole: Option<&[u8]>,
        to: Destination<'_>,
        revealed: &mut Revealed,
    ) -> Result<Replacer, Withheld> {
        let syntax = match content_type(head).split(';').next().unwrap_or_default() {
            kind if kind.contains("json") => Syntax::Json,
            kind if kind.contains("x-www-form-urlencoded") => Syntax::Form,
            _ => Syntax::Plain,
        };
        let is_carried = |secret: &&Secret| whole.map_or(!secret.is_removed, |body| secret.is_in(body));
        let secrets = self.for_place(Place::Body, to).filter(is_carried);
        let pairs = secrets.map(|secret| revealed.pair(secret, syntax, to)).collect::<Result<_, _>>()?;
        Ok(Replacer::revealing(pairs, BODY_USES))
    }

    pub(super) fn for_place(&self, place: Place, to: Destination<'_>) -> impl Iterator<Item = &Secret> {
        self.by_placeholder().filter(move |secret| secret.goes_in(place) && secret.may_go(to))
    }

    /// A login that is added again has the placeholder that it had.
    fn by_placeholder(&self) -> impl Iterator<Item = &Secret> {
        let is_taken_over = |old: &Secret| self.live().any(|live| live.placeholder == old.placeholder);
        self.all.iter().filter(move |secret| !secret.is_removed || !is_taken_over(secret))
    }
}

impl Revealed {
    /// The one way from a secret to a value that may be sent.
    pub(super) fn take<'a>(&mut self, secret: &'a Secret, to: Destination<'_>) -> Result<&'a str, Withheld> {
        let name = &secret.terms.name;
        if let Some(why) = secret.is_removed.then(|| format!("{name} was removed")).or(secret.failure.clone())
        {
            return Err(secret.withheld(to, Reason::SecretUnavailable, &why));
        }
        if !self.names.contains(name) {
            self.names.push(name.clone());
        }
        Ok(secret.values[0].expose())
    }

    fn pair(&mut self, secret: &Secret, syntax: Syntax, to: Destination<'_>) -> Result<Pair, Withheld> {
        Ok(Pair::new(&*secret.placeholder, syntax.write(self.take(secret, to)?)))
    }

    /// `None` if the text holds none of these secrets.
    fn replace<'a>(
        &mut self,
        secrets: impl Iterator<Item = &'a Secret>,
        text: &[u8],
        syntax: Syntax,
        to: Destination<'_>,
    ) -> Result<Option<Bytes>, Withheld> {
        let mut pairs = Vec::new();
        for secret in secrets.filter(|secret| secret.is_in(text)) {
            for start in memchr::memmem::find_iter(text, &secret.placeholder) {
                check_what_precedes(&text[..start])
                    .map_err(|(reason, why)| secret.withheld(to, reason, why))?;
                self.uses += 1;
            }
            if self.uses > HEAD_USES {
                return Err(secret.withheld(
                    to,
                    Reason::LimitReached,
                    &format!("{HEAD_USES} placeholders in a request's head"),
                ));
            }
            pairs.push(self.pair(secret, syntax, to)?);
        }
        Ok((!pairs.is_empty())
            .then(|| Replacer::new(pairs, Suspicion::default()).apply(text.to_vec().into())))
    }
}

impl Secret {
    fn is_in(&self, text: &[u8]) -> bool {
        contains(text, self.placeholder.as_bytes())
    }

    fn may_go(&self, to: Destination<'_>) -> bool {
        self.terms
            .hosts
            .iter()
            .any(|bound| bound.is(to.host, to.port) && (to.is_secure || bound.takes_plain_http()))
    }

    fn goes_in_header(&self, name: &HeaderName) -> bool {
        self.terms.headers.as_ref().is_none_or(|listed| listed.iter().any(|listed| listed == name.as_str()))
    }

    fn withheld(&self, to: Destination<'_>, reason: Reason, detail: &str) -> Withheld {
        Withheld::new(&self.terms.name, to, reason, detail)
    }
}

impl Withheld {
    pub fn new(secret: &str, to: Destination<'_>, reason: Reason, detail: &str) -> Self {
        Self(Denial::new(reason, to.host, to.port).because(detail).into(), secret.into())
    }
}

impl Syntax {
    pub(super) fn write(self, value: &str) -> String {
        match self {
            Self::Plain => value.into(),
            Self::Segment => utf8_percent_encode(value, NOT_IN_A_SEGMENT).collect(),
            Self::Form => utf8_percent_encode(value, RESERVED).collect(),
            Self::Json => value.replace('\\', r"\\").replace('"', r#"\""#),
        }
    }
}

fn content_type(head: &Parts) -> String {
    String::from_utf8_lossy(head.headers.get(CONTENT_TYPE).map_or(b"", HeaderValue::as_bytes))
        .to_ascii_lowercase()
}

/// The encoded and the plain form of `Basic …`.
fn basic_credentials(header: &[u8]) -> Option<(Vec<u8>, Vec<u8>)> {
    let (scheme, encoded) = header.split_at_checked(6)?;
    let encoded = scheme.eq_ignore_ascii_case(b"basic ").then(|| encoded.trim_ascii())?;
    let plain = BASE64_STANDARD.decode(encoded).or_else(|_| BASE64_STANDARD_NO_PAD.decode(encoded)).ok()?;
    Some((encoded.to_vec(), plain))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const VALUE: &str = "marigold/and+thyme";

    fn reveal(
        secrets: &Secrets,
        place: (&str, u16, bool),
        target: &str,
        header: &str,
    ) -> Result<(Parts, Revealed), Reason> {
        let mut head =
            hyper::Request::get(target).header(AUTHORIZATION, header).body(()).unwrap().into_parts().0;
        let to = Destination { host: &place.0.parse().unwrap(), port: place.1, is_secure: place.2 };
        let revealed = secrets.reveal_in_head(&mut head, to).map_err(|withheld| withheld.0.reason)?;
        Ok((head, revealed))
    }

    const BOUND: (&str, u16, bool) = ("api.test", 443, true);

    #[test]
    fn a_placeholder_is_replaced_over_tls_to_its_host_and_port_alone() {
        let (secrets, placeholder) = Secrets::one(VALUE, &[Place::Headers]);
        let forms = |token: &str| {
            [
                format!("Bearer {token},{token}"),
                format!("Basic {}", BASE64_STANDARD.encode(format!("me:{token}"))),
            ]
        };
        for (written, sent) in forms(&placeholder).iter().zip(forms(VALUE)) {
            for other in [("other.test", 443, true), ("api.test", 8443, true), ("api.test", 443, false)] {
                assert_eq!(reveal(&secrets, other, "/", written).err(), Some(Reason::SecretHostMismatch));
            }
            let (head, revealed) = reveal(&secrets, BOUND, "/", written).unwrap();
            assert_eq!(
                (head.headers[AUTHORIZATION].to_str().unwrap(), revealed.names),
                (&*sent, vec!["TOKEN".into()])
            );
        }
    }

    #[test]
    fn a_value_goes_only_where_it_was_asked_to_and_cannot_change_the_target() {
        for (place, expected) in [
            (Place::Path, "/marigold%2Fand%2Bthyme/a?k=P P"),
            (Place::Query, "/P/a?k=marigold%2Fand%2Bthyme P"),
            (Place::Headers, "/P/a?k=P marigold/and+thyme"),
            (Place::Sigv4, "/P/a?k=P P"),
        ] {
            let (secrets, placeholder) = Secrets::one(VALUE, &[place]);
            let (head, _) =
                reveal(&secrets, BOUND, &"/P/a?k=P".replace('P', &placeholder), &placeholder).unwrap();
            let sent = format!("{} {}", head.uri, head.headers[AUTHORIZATION].to_str().unwrap());
            assert_eq!(sent.replace(&placeholder, "P"), expected);
        }
    }

    #[test]
    fn a_request_cannot_multiply_a_value() {
        let (secrets, placeholder) = Secrets::one(VALUE, &[Place::Headers]);
        let refusal = |count| reveal(&secrets, BOUND, "/", &placeholder.repeat(count)).err();
        assert_eq!([refusal(HEAD_USES), refusal(HEAD_USES + 1)], [None, Some(Reason::LimitReached)]);
    }

    #[test]
    fn a_value_never_finishes_an_escape() {
        let (secrets, placeholder) = Secrets::one(VALUE, &[Place::Headers, Place::Body]);
        let open = ["%", "a%4", r"\", r"\u", r"\u0", r"\u00A", "%5Cu0", "%5c%75%30%30%30"]
            .map(|text| (text, Some(Reason::InvalidRequest)));
        for (before, refusal) in
            open.into_iter().chain(["", "%20", "%z", r"\n", r"\u00A0"].map(|text| (text, None)))
        {
            let text = format!("{before}{placeholder}");
            assert_eq!(reveal(&secrets, BOUND, "/", &text).err(), refusal, "{text}");
            for size in 1..=text.len() {
                let mut body = Replacer::revealing(vec![Pair::new(&*placeholder, VALUE)], 1);
                let pieces = text.as_bytes().chunks(size).map(|piece| body.push(piece.to_vec().into()));
                let sent =
                    [pieces.collect::<Vec<_>>().concat(), body.finish_with(Bytes::new()).into()].concat();
                assert_eq!(body.check().err().map(|(reason, _)| reason), refusal, "{text}");
                assert_eq!(contains(&sent, VALUE.as_bytes()), refusal.is_none());
            }
        }
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 100, ..crate::seeded() })]

        #[test]
        fn basic_credentials_are_masked_now_and_in_later_replies(user in "[a-z]{0,7}", tail in "[a-z]{0,3}") {
            let (secrets, placeholder) = Secrets::one(VALUE, &[Place::Headers]);
            let written = format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{placeholder}{tail}")));
            let (head, revealed) = reveal(&secrets, BOUND, "/", &written).unwrap();
            let echo = |encoded: Vec<Pair>| {
                let pairs = encoded.into_iter().chain(secrets.echoes(&"api.test".parse().unwrap(), 443)).collect();
                Replacer::new(pairs, Suspicion::default()).apply(head.headers[AUTHORIZATION].as_bytes().to_vec().into())
            };
            prop_assert_eq!(echo(revealed.encoded), written);
            let later = String::from_utf8(echo(Vec::new()).into()).unwrap();
            prop_assert!(later.contains(&placeholder) && later.len() - placeholder.len() < 30, "{}", later);
        }
    }
}
