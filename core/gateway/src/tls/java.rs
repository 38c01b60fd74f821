//! Java reads no PEM bundle, only a key store of its own.

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

const MAGIC: u32 = 0xfeed_feed;
const VERSION: u32 = 2;
const TRUSTED_CERTIFICATE: u32 = 2;
/// That of every JDK's own store. It guards nothing.
const PASSWORD: &str = "changeit";

/// The certificates of a PEM bundle, in the JKS format, which every version of Java reads.
pub fn java_trust_store(bundle: &[u8]) -> Vec<u8> {
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(bundle).flatten().collect();
    let mut store = [MAGIC, VERSION, certificates.len() as u32].map(u32::to_be_bytes).concat();
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    for (index, certificate) in certificates.iter().enumerate() {
        let (alias, created) = (format!("ca-{index}"), 0u64);
        store.extend(
            TRUSTED_CERTIFICATE.to_be_bytes().into_iter().chain(text(&alias)).chain(created.to_be_bytes()),
        );
        store.extend(text("X.509").into_iter().chain((certificate.len() as u32).to_be_bytes()));
        store.extend(certificate.iter());
    }
    let key: Vec<_> = PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let seal = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&key[..], b"Mighty Aphrodite", &store].concat());
    [&store, seal.as_ref()].concat()
}
