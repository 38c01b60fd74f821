//! TLS on both sides of the gateway.

mod authority;
mod greeting;
mod java;
mod trust;

use std::sync::Arc;

pub use authority::Authority;
use base64::prelude::{BASE64_STANDARD, Engine};
pub use greeting::Greeting;
pub use java::java_trust_store;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
pub use trust::{Trust, VerifiedStream};

/// The protocols that inspected connections speak, by their ALPN names, the best first.
const HTTP_VERSIONS: [&[u8]; 3] = [HTTP_2, b"http/1.1", b"http/1.0"];
pub const HTTP_2: &[u8] = b"h2";

#[expect(deprecated, reason = "the other provider slows every start, and needs more to cross-build")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub fn to_pem(certificate: &CertificateDer<'_>) -> String {
    let lines: String = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}
