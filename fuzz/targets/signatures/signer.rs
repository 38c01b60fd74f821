//! Signature Version 4, as both an AWS client and its server compute it.

use percent_encoding::percent_decode_str;
use ring::{digest, hmac};

use crate::support::reader::Request;

const ALGORITHM: &str = "AWS4-HMAC-SHA256";

/// What a request says of its signature.
#[derive(Debug)]
pub struct Claim {
    scope: String,
    time: String,
    pub headers: Vec<String>,
    pub signature: String,
    pub is_presigned: bool,
}

impl Claim {
    pub fn of(request: &Request) -> Option<Self> {
        let text = |bytes: &[u8]| String::from_utf8(bytes.into()).ok();
        let header = |name| text(request.all(name).first()?).filter(|value| value.is_ascii());
        let fields =
            header("authorization").and_then(|value| Some(value.strip_prefix(ALGORITHM)?.to_owned()));
        let field = |name: &str| match &fields {
            Some(_) if name == "Date" => header("x-amz-date"),
            Some(fields) => {
                let mut pairs = fields.split(',').filter_map(|field| field.trim().split_once('='));
                pairs.find(|(known, _)| *known == name).map(|(_, value)| value.into())
            }
            None => text(&query(request).find(|[known, _]| *known == format!("X-Amz-{name}").as_bytes())?[1]),
        };
        Some(Self {
            scope: field("Credential")?.split_once('/').map_or("", |(_, scope)| scope).into(),
            time: field("Date")?,
            headers: field("SignedHeaders")?.split(';').map(Into::into).collect(),
            signature: field("Signature")?,
            is_presigned: fields.is_none(),
        })
    }

    pub fn is_signed_with(&self, request: &Request, key: &str) -> bool {
        self.compute(request, key) == self.signature
    }

    pub fn compute(&self, request: &Request, key: &str) -> String {
        let (is_s3, path) =
            (self.scope.ends_with("/s3/aws4_request"), request.target.split('?').next().unwrap());
        let mut path = if is_s3 { path.into() } else { encoded(path.as_bytes()).replace("%2F", "/") };
        while !is_s3 && path.contains("//") {
            path = path.replace("//", "/");
        }
        let pairs = query(request).filter(|[name, _]| name != b"X-Amz-Signature");
        let mut pairs: Vec<_> = pairs.map(|pair| pair.map(|part| encoded(&part))).collect();
        pairs.sort();
        let pairs: Vec<_> = pairs.iter().map(|pair| pair.join("=")).collect();
        let mut lines = vec![request.method.clone().into_bytes(), path.into(), pairs.join("&").into()];
        for name in &self.headers {
            let values: Vec<_> = request.all(name).into_iter().map(trimmed).collect();
            lines.push([name.as_bytes(), b":", &values.join(&b',')].concat());
        }
        let payload = match request.all("x-amz-content-sha256").first() {
            Some(declared) => declared.to_vec(),
            None if is_s3 && self.is_presigned => "UNSIGNED-PAYLOAD".into(),
            None => sha256(&request.body).into(),
        };
        lines.extend([Vec::new(), self.headers.join(";").into(), payload]);
        let text = format!("{ALGORITHM}\n{}\n{}\n{}", self.time, self.scope, sha256(&lines.join(&b'\n')));
        let mut key = format!("AWS4{key}").into_bytes();
        for part in self.scope.splitn(4, '/').chain([&*text]) {
            key = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes()).as_ref().into();
        }
        hex(&key)
    }
}

fn query(request: &Request) -> impl Iterator<Item = [Vec<u8>; 2]> {
    let pairs = request.target.split_once('?').unwrap_or_default().1.split('&');
    pairs.filter(|pair| !pair.is_empty()).map(|pair| {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        [name, value].map(|part| percent_decode_str(&part.replace('+', " ")).collect())
    })
}

fn encoded(bytes: &[u8]) -> String {
    let encode = |byte: &u8| match byte {
        b'A'..=b'Z' | b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.' | b'_' | b'~' => char::from(*byte).into(),
        _ => format!("%{byte:02X}"),
    };
    bytes.iter().map(encode).collect()
}

fn trimmed(value: &[u8]) -> Vec<u8> {
    let mut value: Vec<_> = value.iter().map(|byte| if *byte == b'\t' { b' ' } else { *byte }).collect();
    value.dedup_by(|second, first| [*first, *second] == *b"  ");
    value.trim_ascii().into()
}

fn sha256(bytes: &[u8]) -> String {
    hex(digest::digest(&digest::SHA256, bytes).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
