//! Turns values back into placeholders, in all that a bound host says. That covers every reply, as
//! a server may repeat what an earlier request told it.

use std::collections::BTreeSet;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use cloche_policy::Host;
use hyper::HeaderMap;
use hyper::header::HeaderValue;
use percent_encoding::percent_decode_str;
use tokio::sync::watch;

use super::reveal::Syntax;
use super::{DISTINCTIVE, Pair, Replacer, Secrets, contains};
use crate::Gateway;
use crate::state::State;

pub struct Mask {
    replacer: Replacer,
    /// A stream may outlast a value, and be told the next.
    states: watch::Receiver<Arc<State>>,
    host: Host,
    port: u16,
    /// What only this exchange knows of.
    own: Vec<Pair>,
}

impl Mask {
    /// `None` if there is nothing to hide.
    pub fn new(gateway: &Gateway, host: &Host, port: u16, own: Vec<Pair>) -> Option<Self> {
        let (secrets, mut states) = (&gateway.state().secrets, gateway.state.subscribe());
        states.mark_changed();
        let replacer = Replacer::new(Vec::new(), secrets.suspicion.clone());
        (secrets.are_masked_from(host, port) || !own.is_empty()).then(|| Self {
            replacer,
            states,
            host: host.clone(),
            port,
            own,
        })
    }

    /// It knows the values of this moment.
    pub fn replacer(&mut self) -> &mut Replacer {
        if self.states.has_changed().unwrap_or(false) {
            let echoes = self.states.borrow_and_update().secrets.echoes(&self.host, self.port);
            self.replacer.pairs = [self.own.clone(), echoes].concat();
        }
        &mut self.replacer
    }

    /// A header whose very name holds a value, which HTTP has put in lower case, is left out.
    pub fn headers(&mut self, headers: &HeaderMap) -> HeaderMap {
        let replacer = self.replacer();
        let keeps_length = std::mem::take(&mut replacer.keeps_length);
        let mut masked = HeaderMap::new();
        for (name, value) in headers {
            let is_in_name = |Pair(old, _): &Pair| {
                old.len() <= name.as_str().len() && contains(name.as_ref(), &old.to_ascii_lowercase())
            };
            if !replacer.pairs.iter().any(is_in_name)
                && let Ok(value) =
                    HeaderValue::from_maybe_shared(replacer.apply(value.as_bytes().to_vec().into()))
            {
                masked.append(name, value);
            }
        }
        replacer.keeps_length = keeps_length;
        masked
    }
}

impl Secrets {
    /// Each form in which this host may repeat a value, with the placeholder.
    pub(super) fn echoes(&self, host: &Host, port: u16) -> Vec<Pair> {
        let mut pairs = Vec::new();
        for secret in self.bound_to(host, port).filter(|secret| secret.is_sent()) {
            let of_login = secret.login.iter().flat_map(|login| {
                secret.refresh_tokens.iter().map(|token| (token.expose(), &login.refresh_placeholder))
            });
            let own = secret.values.iter().map(|value| (value.expose(), &secret.placeholder));
            for (value, placeholder) in own.chain(of_login) {
                let mut forms = [Syntax::Plain, Syntax::Segment, Syntax::Form, Syntax::Json]
                    .map(|syntax| syntax.write(value))
                    .to_vec();
                forms.extend(escaped_forms(value));
                // A server may read a cookie, or a body of any type, as a form.
                if value.contains(['+', '%']) {
                    let decoded =
                        percent_decode_str(&value.replace('+', " ")).decode_utf8_lossy().into_owned();
                    forms.extend(escaped_forms(&decoded).into_iter().chain([decoded]));
                }
                forms.extend(
                    base64_forms(value.as_bytes())
                        .flat_map(|form| [form.replace('+', "-").replace('/', "_"), form]),
                );
                forms.sort();
                forms.dedup();
                pairs.extend(forms.into_iter().map(|form| Pair::new(form, &**placeholder)));
            }
        }
        pairs
    }
}

/// How the usual libraries differ from the forms that the gateway itself writes.
fn escaped_forms(value: &str) -> Vec<String> {
    if value.chars().all(is_never_escaped) {
        return Vec::new();
    }
    // Each request needs these, and libraries that agree on the value's own characters write it alike.
    let distinct = |lists: &[&str]| -> BTreeSet<String> {
        lists.iter().map(|list| list.chars().filter(|c| value.contains(*c)).collect()).collect()
    };
    // RFC 3986, Python, PHP, Java, Ruby, JavaScript and .NET.
    let bare_in_a_url = distinct(&["~", "~/", "", "*", "~*", "~!'()*", "!()*"]);
    // Most, Go, Gson and .NET. PHP escapes slashes too.
    let escaped_in_json = distinct(&["", "<>&", "<>&'=", "<>&'+`\""]);
    let mut forms = Vec::new();
    for digits in [b"0123456789ABCDEF", b"0123456789abcdef"] {
        for bare in &bare_in_a_url {
            let form = in_a_url(value, bare, digits);
            forms.extend([form.replace("%20", "+"), form]);
        }
        for escaped in &escaped_in_json {
            let with_unicode = in_json(value, |c| escaped.contains(c), digits);
            let in_ascii =
                (!value.is_ascii()).then(|| in_json(value, |c| escaped.contains(c) || !c.is_ascii(), digits));
            forms.extend(
                in_ascii.into_iter().chain([with_unicode]).flat_map(|form| [form.replace('/', r"\/"), form]),
            );
        }
    }
    forms
}

fn is_never_escaped(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '-' | '.' | '_')
}

fn in_a_url(value: &str, bare: &str, digits: &[u8; 16]) -> String {
    let mut form = String::new();
    for byte in value.bytes() {
        match char::from(byte) {
            c if is_never_escaped(c) || bare.contains(c) => form.push(c),
            _ => form.extend(['%'].into_iter().chain(hex(byte, digits))),
        }
    }
    form
}

fn in_json(value: &str, is_escaped: impl Fn(char) -> bool, digits: &[u8; 16]) -> String {
    let mut form = String::new();
    for c in value.chars() {
        match c {
            _ if is_escaped(c) => {
                for [high, low] in c.encode_utf16(&mut [0; 2]).iter().map(|unit| unit.to_be_bytes()) {
                    form.extend([['\\', 'u'], hex(high, digits), hex(low, digits)].as_flattened());
                }
            }
            '\\' | '"' => form.extend(['\\', c]),
            _ => form.push(c),
        }
    }
    form
}

fn hex(byte: u8, digits: &[u8; 16]) -> [char; 2] {
    [byte >> 4, byte & 15].map(|half| digits[usize::from(half)].into())
}

/// The characters that `value` alone decides, at each of the three offsets that it can have inside
/// Base64 text.
fn base64_forms(value: &[u8]) -> impl Iterator<Item = String> {
    let form = move |offset: usize| {
        let encoded = BASE64_STANDARD_NO_PAD.encode([&[0, 0][..offset], value].concat());
        encoded.get((offset * 8).div_ceil(6)..(offset + value.len()) * 8 / 6).map(str::to_owned)
    };
    (0..3).filter_map(form).filter(|form| form.len() >= DISTINCTIVE)
}

#[cfg(test)]
mod tests {
    use cloche_protocol::secret::Place;

    use super::*;

    #[test]
    fn a_value_that_was_read_as_a_form_is_masked() {
        let (secrets, placeholder) = Secrets::one("mari+gold%41/", &[Place::Headers]);
        let pairs = secrets.echoes(&"api.test".parse().unwrap(), 443);
        let mut replacer = Replacer::new(pairs, secrets.suspicion.clone());
        for echo in ["mari goldA/", r"mari goldA\/", "mari%20goldA%2F"] {
            assert_eq!(replacer.apply(echo.into()), placeholder, "{echo}");
        }
    }

    #[test]
    fn a_value_is_masked_as_each_usual_library_writes_it() {
        let (secrets, placeholder) = Secrets::one("a~b*c!d@e/f<g\"h\u{e4}", &[Place::Headers]);
        let mut replacer =
            Replacer::new(secrets.echoes(&"api.test".parse().unwrap(), 443), secrets.suspicion.clone());
        for echo in [
            "a~b%2Ac%21d%40e/f%3Cg%22h%C3%A4",
            "a%7Eb*c%21d%40e%2Ff%3Cg%22h%C3%A4",
            "a%7Eb%2Ac%21d%40e%2Ff%3Cg%22h%C3%A4",
            "a~b*c!d%40e%2Ff%3Cg%22h%C3%A4",
            "a%7eb*c!d%40e%2ff%3cg%22h%c3%a4",
            r#"a~b*c!d@e/f<g\"h\u00e4"#,
            r#"a~b*c!d@e\/f<g\"h\u00e4"#,
            "a~b*c!d@e/f\\u003cg\\\"h\u{e4}",
            r"a~b*c!d@e/f\u003Cg\u0022h\u00E4",
        ] {
            assert_eq!(replacer.apply(echo.into()), placeholder, "{echo}");
        }
    }
}
