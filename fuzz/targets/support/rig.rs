//! A gateway with one secret. It serves no link.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, Engine};
use cloche_gateway::Gateway;
use cloche_gateway::fuzzing::Mask;
use cloche_policy::Host;
use cloche_protocol::gateway::GatewaySpec;
use cloche_protocol::secret::{DISTINCTIVE, Place, Placeholder, SecretSpec, Terms, Value};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::support::input::contains;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const HOST: &str = "api.test";

pub struct Rig {
    pub gateway: Arc<Gateway>,
    pub host: Host,
    pub value: String,
    pub placeholder: String,
    /// How a server may repeat the value.
    forms: [String; 6],
}

impl Rig {
    pub fn new(value: &[u8]) -> Option<Self> {
        let secret = Value::new("TOKEN", value).ok().filter(|_| (DISTINCTIVE..=64).contains(&value.len()))?;
        let value = secret.expose().to_owned();
        let terms = Terms {
            name: "TOKEN".into(),
            hosts: vec![HOST.parse().unwrap()],
            allows: Vec::new(),
            places: vec![Place::Headers, Place::Query, Place::Path, Place::Body],
            headers: None,
            placeholder: Placeholder::Random,
            file: None,
            endpoint: None,
        };
        let (renewal, login_file, may_log_in) = Default::default();
        let secret =
            SecretSpec { terms, value: Some(secret), renewal, login_file, may_log_in, seed: Some([0; 16]) };
        let spec = GatewaySpec { secrets: vec![secret], ..GatewaySpec::default() };
        let gateway = Gateway::new("fuzz", spec, None, tokio::sync::mpsc::unbounded_channel().0).unwrap();
        let json = serde_json::to_string(&value).unwrap();
        let forms = [
            value.clone(),
            json[1..json.len() - 1].to_owned(),
            utf8_percent_encode(&value, RESERVED).to_string(),
            BASE64_STANDARD.encode(&value),
            BASE64_STANDARD.encode(format!("a:{value}")),
            BASE64_URL_SAFE.encode(format!("abc:{value}.")),
        ];
        let placeholder = gateway.placeholders().remove(0).1;
        Some(Self { gateway, host: HOST.parse().unwrap(), value, placeholder, forms })
    }

    pub fn mask(&self, keeps_length: bool) -> Mask {
        let mut mask = Mask::new(&self.gateway, &self.host, 443, Vec::new()).unwrap();
        mask.replacer().keeps_length = keeps_length;
        mask
    }

    /// `$0` to `$5` stand for the forms of the value, and `$a` to `$z` for more and more of its start.
    pub fn echoing(&self, mut text: &[u8]) -> Vec<u8> {
        let mut echo = Vec::new();
        loop {
            let (bytes, rest) = match text {
                [b'$', form @ b'0'..=b'5', rest @ ..] => {
                    (self.forms[usize::from(form - b'0')].as_bytes(), rest)
                }
                [b'$', letter @ b'a'..=b'z', rest @ ..] => {
                    (&self.value.as_bytes()[..self.value.len().min(usize::from(letter - b'a') + 1)], rest)
                }
                [_, rest @ ..] => (&text[..1], rest),
                [] => return echo,
            };
            echo.extend_from_slice(bytes);
            text = rest;
        }
    }

    #[track_caller]
    pub fn assert_masked(&self, seen: &[u8]) {
        for form in self.forms.iter().filter(|form| !self.could_come_of_masking(form.as_bytes())) {
            assert!(!contains(seen, form), "{form} is in {}", seen.escape_ascii());
        }
    }

    /// Whether it can overlap a placeholder, which may be cut short or padded.
    fn could_come_of_masking(&self, form: &[u8]) -> bool {
        let start = &self.placeholder.as_bytes()[..DISTINCTIVE];
        let begins_one = |at: usize| form[at..].iter().zip(start).all(|(one, other)| one == other);
        form[0] == b'*' || self.placeholder.as_bytes().contains(&form[0]) || (0..form.len()).any(begins_one)
    }
}
