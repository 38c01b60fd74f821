//! AWS Signature Version 4. The guest signs with a placeholder as its key. That signature tells
//! which secret is meant and how the client read the path; the gateway then signs with the value.

use cloche_protocol::secret::Place;
use hyper::header::{AUTHORIZATION, HeaderValue};
use hyper::http::request::Parts;
use percent_encoding::{percent_decode_str, percent_encode, utf8_percent_encode};
use ring::{digest, hmac};
use zeroize::Zeroizing;

use super::reveal::RESERVED;
use super::{Destination, Revealed, Secrets, Withheld};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const PAYLOAD_HEADER: &str = "x-amz-content-sha256";
const SIGNATURE_PARAMETER: &str = "X-Amz-Signature";

/// The signature on a request, in its `Authorization` header or its query.
pub struct Signed {
    /// `KEY-ID/DATE/REGION/SERVICE/aws4_request`.
    credential: String,
    time: String,
    headers: String,
    signature: String,
    is_in_query: bool,
}

/// All that signing a request again needs to know of how the guest signed it.
pub struct Recipe {
    placeholder: String,
    path_style: PathStyle,
    payload: String,
}

#[derive(Clone, Copy)]
enum PathStyle {
    /// S3.
    AsSent,
    /// Every other service.
    EncodedAgain,
}

impl Secrets {
    /// The request's signature, if a secret could be what it was made with.
    pub fn signature_on(&self, head: &Parts, to: Destination<'_>) -> Option<Signed> {
        self.for_place(Place::Sigv4, to).next().and_then(|_| Signed::parse(head))
    }

    /// `None` if the guest signed with a key of its own.
    pub fn recipe(
        &self,
        signed: &Signed,
        head: &Parts,
        body: Option<&[u8]>,
        to: Destination<'_>,
    ) -> Option<Recipe> {
        let payloads = match (head.headers.get(PAYLOAD_HEADER), body) {
            (Some(declared), _) => vec![declared.to_str().ok()?.to_owned()],
            (None, body) => vec![sha256(body.unwrap_or_default()), "UNSIGNED-PAYLOAD".into()],
        };
        for secret in self.for_place(Place::Sigv4, to) {
            for (payload, path_style) in payloads
                .iter()
                .flat_map(|payload| [(payload, PathStyle::AsSent), (payload, PathStyle::EncodedAgain)])
            {
                let recipe =
                    Recipe { placeholder: secret.placeholder.clone(), path_style, payload: payload.clone() };
                if signed.compute(head, &recipe, &secret.placeholder) == signed.signature {
                    return Some(recipe);
                }
            }
        }
        None
    }

    /// Signs the request as it now is.
    pub fn sign(
        &self,
        recipe: &Recipe,
        head: &mut Parts,
        to: Destination<'_>,
        revealed: &mut Revealed,
    ) -> Result<(), Withheld> {
        let secret = self.for_place(Place::Sigv4, to).find(|secret| secret.placeholder == recipe.placeholder);
        let Some((secret, mut signed)) = secret.zip(Signed::parse(head)) else { return Ok(()) };
        let key = revealed.take(secret, to)?;
        if signed.is_in_query {
            let target = head.uri.to_string().replace(&signed.signature, &signed.compute(head, recipe, key));
            head.uri = target.try_into().unwrap_or_else(|_| head.uri.clone());
            return Ok(());
        }
        signed.headers = signed
            .headers
            .split(';')
            .filter(|name| head.headers.contains_key(*name))
            .collect::<Vec<_>>()
            .join(";");
        let (signature, Signed { credential, headers, .. }) = (signed.compute(head, recipe, key), signed);
        let value =
            format!("{ALGORITHM} Credential={credential}, SignedHeaders={headers}, Signature={signature}");
        if let Ok(value) = HeaderValue::try_from(value) {
            head.headers.insert(AUTHORIZATION, value);
        }
        Ok(())
    }
}

impl Recipe {
    /// Whether each chunk of the body has a signature of its own.
    pub fn signs_chunks(&self) -> bool {
        self.payload.starts_with("STREAMING-AWS4")
    }
}

impl Signed {
    /// Whether it covers a body whose hash no header declares. A presigned URL of S3 covers none.
    pub fn needs_body(&self, head: &Parts) -> bool {
        !(head.headers.contains_key(PAYLOAD_HEADER)
            || self.is_in_query && self.credential.ends_with("/s3/aws4_request"))
    }

    fn parse(head: &Parts) -> Option<Self> {
        let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
        if let Some(fields) = header("authorization").and_then(|value| value.strip_prefix(ALGORITHM)) {
            let field =
                |name| fields.split(',').find_map(|field| field.trim().strip_prefix(name)).map(str::to_owned);
            let (credential, headers, signature) =
                (field("Credential=")?, field("SignedHeaders=")?, field("Signature=")?);
            return Self {
                credential,
                time: header("x-amz-date")?.into(),
                headers,
                signature,
                is_in_query: false,
            }
            .bounded();
        }
        let parameters = parameters(head);
        let parameter = |wanted: &str| {
            parameters
                .iter()
                .find(|(name, _)| name == wanted.as_bytes())
                .and_then(|(_, value)| String::from_utf8(value.clone()).ok())
        };
        let (credential, time) = (parameter("X-Amz-Credential")?, parameter("X-Amz-Date")?);
        let (headers, signature) = (parameter("X-Amz-SignedHeaders")?, parameter(SIGNATURE_PARAMETER)?);
        Self { credential, time, headers, signature, is_in_query: true }.bounded()
    }

    /// The names are sorted and distinct, so listing one many times cannot multiply the work.
    fn bounded(self) -> Option<Self> {
        self.headers
            .split(';')
            .is_sorted_by(|first, second| first < second && **first == first.to_ascii_lowercase())
            .then_some(self)
    }

    fn compute(&self, head: &Parts, recipe: &Recipe, key: &str) -> String {
        let scope = self.credential.split_once('/').map_or("", |(_, scope)| scope);
        let text = format!("{ALGORITHM}\n{}\n{scope}\n{}", self.time, sha256(&self.canonical(head, recipe)));
        let keyed = |key: Zeroizing<Vec<u8>>, text: &str| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec().into()
        };
        hex(&scope.splitn(4, '/').chain([&*text]).fold([b"AWS4", key.as_bytes()].concat().into(), keyed))
    }

    fn canonical(&self, head: &Parts, recipe: &Recipe) -> Vec<u8> {
        let path = match recipe.path_style {
            PathStyle::AsSent => head.uri.path().to_owned(),
            PathStyle::EncodedAgain => {
                let segments = head
                    .uri
                    .path()
                    .split('/')
                    .map(|segment| utf8_percent_encode(segment, RESERVED).to_string());
                let mut path: Vec<_> = segments.collect::<Vec<_>>().join("/").chars().collect();
                path.dedup_by(|second, first| (*first, *second) == ('/', '/'));
                path.into_iter().collect()
            }
        };
        let encode = |text: &[u8]| percent_encode(text, RESERVED).to_string();
        let unsigned =
            parameters(head).into_iter().filter(|(name, _)| name != SIGNATURE_PARAMETER.as_bytes());
        let mut query: Vec<_> = unsigned.map(|(name, value)| [encode(&name), encode(&value)]).collect();
        query.sort();
        let query = query.iter().map(|pair| pair.join("=")).collect::<Vec<_>>().join("&");
        let mut text = format!("{}\n{path}\n{query}\n", head.method).into_bytes();
        for name in self.headers.split(';') {
            let tidy = |value: &HeaderValue| {
                value
                    .as_bytes()
                    .split(u8::is_ascii_whitespace)
                    .filter(|word| !word.is_empty())
                    .collect::<Vec<_>>()
                    .join(&b' ')
            };
            let values: Vec<_> = head.headers.get_all(name).iter().map(tidy).collect();
            text.extend([name.as_bytes(), b":", &values.join(&b','), b"\n"].concat());
        }
        text.extend(format!("\n{}\n{}", self.headers, recipe.payload).bytes());
        text
    }
}

fn parameters(head: &Parts) -> Vec<(Vec<u8>, Vec<u8>)> {
    let decode = |text: &str| percent_decode_str(&text.replace('+', " ")).collect();
    let pairs = head.uri.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty());
    pairs
        .map(|pair| pair.split_once('=').unwrap_or((pair, "")))
        .map(|(name, value)| (decode(name), decode(value)))
        .collect()
}

fn sha256(bytes: &[u8]) -> String {
    hex(digest::digest(&digest::SHA256, bytes).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
