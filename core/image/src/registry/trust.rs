//! Whom TLS trusts: the system's CAs, the caller's, and for each server those in Docker's `certs.d`.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use cloche_protocol::{Error, ErrorCode};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use crate::Result;
use crate::errors::{cannot_read, quoted_path, unavailable};

type Certificates = Vec<CertificateDer<'static>>;

pub struct Trust {
    named: Certificates,
    folders: Vec<PathBuf>,
    system: OnceLock<Certificates>,
    configs: Mutex<HashMap<String, Arc<ClientConfig>>>,
}

impl Trust {
    pub fn new(cas: &[PathBuf], folders: Vec<PathBuf>) -> Result<Self> {
        let named = cas.iter().map(|path| authorities_in(path)).collect::<Result<Vec<_>>>()?.concat();
        Ok(Self { named, folders, system: OnceLock::new(), configs: Mutex::default() })
    }

    pub fn config(&self, authority: &str) -> Result<Arc<ClientConfig>> {
        let mut configs = self.configs.lock().unwrap_or_else(PoisonError::into_inner);
        if !configs.contains_key(authority) {
            configs.insert(authority.into(), self.new_config(authority)?.into());
        }
        Ok(configs[authority].clone())
    }

    fn new_config(&self, authority: &str) -> Result<ClientConfig> {
        let listings = self.folders.iter().filter_map(|folder| fs::read_dir(folder.join(authority)).ok());
        let mut files: Vec<_> = listings.flatten().flatten().map(|entry| entry.path()).collect();
        files.sort();
        let ending_in =
            |ending| files.iter().filter(move |path| path.extension().is_some_and(|it| it == ending));
        let mut named = self.named.clone();
        for path in ending_in("crt") {
            named.extend(authorities_in(path)?);
        }

        let (mut roots, provider) = (RootCertStore::empty(), provider());
        let system = self.system.get_or_init(|| rustls_native_certs::load_native_certs().certs);
        roots.add_parsable_certificates(system.iter().chain(&named).cloned());
        let usual = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone())
            .build()
            .map_err(|_| {
                unavailable(
                    "this machine trusts no CA",
                    "install `ca-certificates`, or give `--upstream-ca FILE`",
                )
            })?;
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::io("set up TLS", error))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier { usual, named }));
        let Some(path) = ending_in("cert").next() else { return Ok(builder.with_no_client_auth()) };
        let with_identity = || {
            let chain = CertificateDer::pem_file_iter(path).ok()?.collect::<Result<_, _>>().ok()?;
            builder
                .with_client_auth_cert(chain, PrivateKeyDer::from_pem_file(path.with_extension("key")).ok()?)
                .ok()
        };
        with_identity().ok_or_else(|| {
            unavailable(
                format!("cannot use the client's certificate {}", quoted_path(path)),
                "keep its key beside it, readable and in PEM, with the ending `.key`",
            )
        })
    }
}

#[expect(deprecated, reason = "the other provider slows every start, and needs more to cross-build")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Reads PEM in any usual text encoding, or one DER certificate.
fn authorities_in(path: &Path) -> Result<Certificates> {
    let contents = fs::read(path).map_err(|error| cannot_read(path, error))?;
    // PEM is ASCII, so this undoes both a byte-order mark and UTF-16.
    let text: String =
        contents.iter().filter(|byte| (1..128).contains(*byte)).map(|byte| char::from(*byte)).collect();
    let text = text.split(['\r', '\n']).map(str::trim).collect::<Vec<_>>().join("\n");
    let candidates = CertificateDer::pem_slice_iter(text.as_bytes()).flatten().chain([contents.into()]);
    let found: Vec<_> = candidates.filter(|it| RootCertStore::empty().add(it.clone()).is_ok()).collect();
    if found.is_empty() {
        return Err(Error::new(
            ErrorCode::InvalidArgument,
            format!("the CA {} is not a file of valid certificates", quoted_path(path)),
            "give a PEM file, with a `-----BEGIN CERTIFICATE-----` block for each CA",
        ));
    }
    Ok(found)
}

/// The usual checks. As Docker does, it also takes a server's self-signed certificate that was named as a CA.
#[derive(Debug)]
struct Verifier {
    usual: Arc<WebPkiServerVerifier>,
    named: Certificates,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self.usual.verify_server_cert(certificate, chain, name, ocsp, now) {
            // webpki checks the dates before it makes this complaint.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(why)))
                if matches!(why.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
                    && self.named.contains(certificate) =>
            {
                verify_server_name(&certificate.try_into()?, name).map(|()| ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
