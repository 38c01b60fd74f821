//! TLS on both sides of the gateway.

mod authority;
mod greeting;
mod trust;

use std::sync::Arc;

pub use authority::Authority;
use base64::prelude::{BASE64_STANDARD, Engine};
pub use greeting::Greeting;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
pub use trust::Trust;

/// The one protocol that inspected connections speak.
const HTTP_1_1: &[u8] = b"http/1.1";

#[expect(deprecated, reason = "the other provider slows every start, and needs more to cross-build")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub fn to_pem(certificate: &CertificateDer<'_>) -> String {
    let lines: String = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}
