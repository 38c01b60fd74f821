//! TLS on both sides of the gateway.

mod authority;
mod greeting;
mod java;
mod trust;

pub use authority::Authority;
use cloche_trust::provider;
pub use cloche_trust::to_pem;
pub use greeting::Greeting;
pub use java::java_trust_store;
pub use trust::{Trust, VerifiedStream};

/// The protocols that inspected connections speak, by their ALPN names, the best first.
const HTTP_VERSIONS: [&[u8]; 3] = [HTTP_2, b"http/1.1", b"http/1.0"];
pub const HTTP_2: &[u8] = b"h2";
