//! Secrets and their placeholders. No other module reads a value.

mod mask;

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use cloche_policy::Host;
use cloche_protocol::Error;
use cloche_protocol::control::SecretSpec;
use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, HeaderValue};
pub use mask::Mask;
use memchr::memmem;
use zeroize::Zeroizing;

/// Shorter text turns up by chance, so finding it proves nothing.
const DISTINCTIVE: usize = 8;

/// The most placeholders in one request, so that the guest cannot multiply a value into gigabytes.
pub const USE_LIMIT: usize = 16;

pub struct Secrets(Vec<Secret>);

struct Secret {
    spec: SecretSpec,
    placeholder: String,
}

/// What was done to a request's headers.
#[derive(Default)]
pub struct Revealed {
    pub names: Vec<String>,
    /// Basic credentials as they were sent, and as the guest wrote them.
    encoded: Vec<(Vec<u8>, Vec<u8>)>,
}

/// Why a request may not have a secret, with the secret's name.
#[derive(Debug, PartialEq)]
pub enum Withheld {
    NotBound(String),
    TooOften(String),
}

impl Secrets {
    pub fn new(specs: Vec<SecretSpec>) -> Result<Self, Error> {
        let with_placeholder = |spec| {
            let random = cloche_platform::machine::random_bytes()
                .map_err(|error| Error::io("get randomness", error))?;
            Ok(Secret { spec, placeholder: format!("cloche_{:032x}", u128::from_ne_bytes(random)) })
        };
        specs.into_iter().map(with_placeholder).collect::<Result<_, _>>().map(Self)
    }

    pub fn placeholders(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|secret| (&*secret.spec.name, &*secret.placeholder))
    }

    pub fn bound_to(&self, host: &Host, port: u16) -> bool {
        self.0.iter().any(|secret| secret.is_bound_to(host, port))
    }

    pub fn name_port(&self, port: u16) -> bool {
        self.0.iter().flat_map(|secret| &secret.spec.hosts).any(|host| host.port() == port)
    }

    pub fn found_in(&self, bytes: &[u8]) -> Option<&str> {
        let is_in =
            |secret: &&Secret| secret.expose().len() >= DISTINCTIVE && contains(bytes, secret.expose());
        self.0.iter().find(is_in).map(|secret| &*secret.spec.name)
    }

    /// Puts values in place of placeholders. The caller sends the headers only over verified TLS to
    /// `host`; no secret can be bound to the port of plain HTTP.
    pub fn reveal(&self, headers: &mut HeaderMap, host: &Host, port: u16) -> Result<Revealed, Withheld> {
        let (mut revealed, mut uses) = (Revealed::default(), 0);
        for (name, header) in headers.iter_mut() {
            let basic = Some(header.as_bytes()).filter(|_| name == AUTHORIZATION).and_then(basic_credentials);
            let mut text =
                Zeroizing::new(basic.as_ref().map_or(header.as_bytes(), |(_, plain)| plain).to_vec());
            let carried: Vec<_> =
                self.0.iter().filter(|secret| contains(&text, secret.placeholder.as_bytes())).collect();
            if carried.is_empty() {
                continue;
            }
            for secret in carried {
                if !secret.is_bound_to(host, port) {
                    return Err(Withheld::NotBound(secret.spec.name.clone()));
                }
                uses += memmem::find_iter(&text, &secret.placeholder).count();
                if uses > USE_LIMIT {
                    return Err(Withheld::TooOften(secret.spec.name.clone()));
                }
                text = replace(&text, secret.placeholder.as_bytes(), secret.expose());
                if !revealed.names.contains(&secret.spec.name) {
                    revealed.names.push(secret.spec.name.clone());
                }
            }
            if let Some((written, _)) = basic {
                let sent = BASE64_STANDARD.encode(&text);
                text = format!("Basic {sent}").into_bytes().into();
                revealed.encoded.push((sent.into(), written));
            }
            // Values hold no control character, so this cannot fail; if it did, the placeholder stays.
            if let Ok(value) = HeaderValue::from_bytes(&text) {
                *header = value;
                header.set_sensitive(true);
            }
        }
        Ok(revealed)
    }

    /// What hides values in a reply from `host`. It covers every reply, as a server may repeat
    /// what an earlier request told it.
    pub fn mask(&self, revealed: Revealed, host: &Host, port: u16) -> Option<Mask> {
        let mut pairs = revealed.encoded;
        for secret in self.0.iter().filter(|secret| secret.is_bound_to(host, port)) {
            let forms = std::iter::once(secret.expose().to_vec()).chain(base64_forms(secret.expose()));
            pairs.extend(forms.map(|form| (form, secret.placeholder.clone().into())));
        }
        (!pairs.is_empty()).then(|| Mask::new(pairs))
    }
}

impl Secret {
    fn is_bound_to(&self, host: &Host, port: u16) -> bool {
        self.spec.hosts.iter().any(|bound| bound.is(host, port))
    }

    fn expose(&self) -> &[u8] {
        self.spec.value.as_bytes()
    }
}

/// The encoded and the plain form of `Basic …`.
fn basic_credentials(header: &[u8]) -> Option<(Vec<u8>, Vec<u8>)> {
    let (scheme, encoded) = header.split_at_checked(6)?;
    let encoded = scheme.eq_ignore_ascii_case(b"basic ").then(|| encoded.trim_ascii())?;
    let plain = BASE64_STANDARD.decode(encoded).or_else(|_| BASE64_STANDARD_NO_PAD.decode(encoded)).ok()?;
    Some((encoded.to_vec(), plain))
}

/// The characters that `value` alone decides, at each of the three offsets that it can have inside
/// Base64 text.
fn base64_forms(value: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let form = move |offset: usize| {
        let encoded = BASE64_STANDARD_NO_PAD.encode([&[0, 0][..offset], value].concat());
        encoded.as_bytes().get((offset * 8).div_ceil(6)..(offset + value.len()) * 8 / 6).map(<[u8]>::to_vec)
    };
    (0..3).filter_map(form).filter(|form| form.len() >= DISTINCTIVE)
}

fn contains(text: &[u8], part: &[u8]) -> bool {
    memmem::find(text, part).is_some()
}

fn replace(text: &[u8], old: &[u8], new: &[u8]) -> Zeroizing<Vec<u8>> {
    let (mut result, mut copied) = (Zeroizing::new(Vec::new()), 0);
    for start in memmem::find_iter(text, old) {
        result.extend(text[copied..start].iter().chain(new));
        copied = start + old.len();
    }
    result.extend(&text[copied..]);
    result
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const VALUE: &str = "marigold-and-thyme";

    fn fixture() -> (Secrets, String, Host) {
        let spec = SecretSpec {
            name: "TOKEN".into(),
            value: VALUE.to_string().into(),
            hosts: vec!["api.test".parse().unwrap()],
        };
        let secrets = Secrets::new(vec![spec]).unwrap();
        let placeholder = secrets.0[0].placeholder.clone();
        (secrets, placeholder, "api.test".parse().unwrap())
    }

    fn authorization(value: String) -> HeaderMap {
        HeaderMap::from_iter([(AUTHORIZATION, value.parse().unwrap())])
    }

    #[test]
    fn a_placeholder_is_replaced_for_its_host_and_port_alone() {
        let (secrets, placeholder, host) = fixture();
        let plain = format!("Bearer {placeholder},{placeholder}");
        let basic = format!("basic {}", BASE64_STANDARD.encode(format!("me:{placeholder}")));
        let expected = [
            format!("Bearer {VALUE},{VALUE}"),
            format!("Basic {}", BASE64_STANDARD.encode(format!("me:{VALUE}"))),
        ];
        for (written, sent) in [plain, basic].into_iter().zip(expected) {
            let mut headers = authorization(written);
            for (other, port) in [("other.test".parse().unwrap(), 443), (host.clone(), 80)] {
                assert_eq!(
                    secrets.reveal(&mut headers, &other, port).err(),
                    Some(Withheld::NotBound("TOKEN".into()))
                );
            }
            assert_eq!(secrets.reveal(&mut headers, &host, 443).unwrap().names, ["TOKEN"]);
            assert_eq!(headers[AUTHORIZATION], sent);
        }
    }

    #[test]
    fn a_request_cannot_multiply_a_value() {
        let (secrets, placeholder, host) = fixture();
        let reveal = |count| secrets.reveal(&mut authorization(placeholder.repeat(count)), &host, 443).err();
        assert_eq!(
            [reveal(USE_LIMIT), reveal(USE_LIMIT + 1)],
            [None, Some(Withheld::TooOften("TOKEN".into()))]
        );
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 100, ..crate::seeded() })]

        #[test]
        fn basic_credentials_are_masked_now_and_in_later_replies(user in "[a-z]{0,7}", tail in "[a-z]{0,3}") {
            let (secrets, placeholder, host) = fixture();
            let written = format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{placeholder}{tail}")));
            let mut headers = authorization(written.clone());
            let revealed = secrets.reveal(&mut headers, &host, 443).unwrap();
            let echo = |revealed| secrets.mask(revealed, &host, 443).unwrap().apply(headers[AUTHORIZATION].as_bytes());
            prop_assert_eq!(echo(revealed), written.as_bytes());
            let later = String::from_utf8(echo(Revealed::default())).unwrap();
            prop_assert!(later.contains(&placeholder) && later.len() - placeholder.len() < 30, "{}", later);
        }
    }
}
