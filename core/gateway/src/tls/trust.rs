//! Verified TLS to upstream servers.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use cloche_policy::{Host, Permit};
use cloche_protocol::gateway::UpstreamCa;
use cloche_protocol::{Error, ErrorCode};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::lock;

pub struct Trust {
    /// Trusted for every host.
    extra: Vec<CertificateDer<'static>>,
    /// Each trusted for some hosts.
    scoped: Vec<UpstreamCa>,
    /// One for each set of those, made on first use, as reading the system's certificates would slow every start.
    connectors: Mutex<HashMap<Vec<bool>, TlsConnector>>,
}

impl Trust {
    pub fn new(cas: Vec<UpstreamCa>) -> Result<Self, Error> {
        let certificates = |ca: &UpstreamCa| {
            certificates_in(&ca.contents).ok_or_else(|| {
                Error::new(
                    ErrorCode::InvalidArgument,
                    format!("the upstream CA {} is not a file of valid certificates", ca.origin),
                    "give a PEM file, with a `-----BEGIN CERTIFICATE-----` block for each CA",
                )
            })
        };
        let (scoped, general): (Vec<_>, Vec<_>) = cas.into_iter().partition(|ca| ca.hosts.is_some());
        let extra = general.iter().map(certificates).collect::<Result<Vec<_>, _>>()?.concat();
        Ok(Self { extra, scoped, connectors: Mutex::default() })
    }

    pub fn extra(&self) -> &[CertificateDer<'static>] {
        &self.extra
    }

    /// Offers these `versions` of HTTP.
    pub async fn connect(
        &self,
        permit: &Permit,
        stream: TcpStream,
        versions: Vec<Vec<u8>>,
    ) -> io::Result<VerifiedStream> {
        let vouches =
            |ca: &UpstreamCa| ca.hosts.iter().flatten().any(|rule| rule.covers(permit.host(), permit.port()));
        let connector = match lock(&self.connectors).entry(self.scoped.iter().map(vouches).collect()) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                // A client's own bundle may hold certificates that rustls cannot use, and it would pass over them too.
                let scoped = self
                    .scoped
                    .iter()
                    .filter(|ca| vouches(ca))
                    .flat_map(|ca| CertificateDer::pem_slice_iter(&ca.contents));
                let named = self.extra.iter().cloned().chain(scoped.flatten()).collect();
                new.insert(Self::connector(named).map_err(|error| io::Error::other(error.to_string()))?)
                    .clone()
            }
        };
        let name = match permit.host() {
            Host::Name(name) => ServerName::try_from(name.to_string()).map_err(io::Error::other)?,
            Host::Address(address) => (*address).into(),
        };
        connector.with_alpn(versions).connect(name, stream).await.map(VerifiedStream)
    }

    fn connector(named: Vec<CertificateDer<'static>>) -> Result<TlsConnector, Box<dyn std::error::Error>> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(
            rustls_native_certs::load_native_certs().certs.into_iter().chain(named.clone()),
        );
        let usual = WebPkiServerVerifier::builder_with_provider(roots.into(), super::provider()).build()?;
        let config = ClientConfig::builder_with_provider(super::provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier { usual, named }))
            .with_no_client_auth();
        Ok(Arc::new(config).into())
    }
}

/// Reads PEM in any usual text encoding, or one DER certificate. Keys in the file are passed over.
fn certificates_in(contents: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    let is_valid = |certificate: &CertificateDer| RootCertStore::empty().add(certificate.clone()).is_ok();
    let whole = CertificateDer::from(contents.to_vec());
    if is_valid(&whole) {
        return Some(vec![whole]);
    }
    // PEM is ASCII, so this undoes both a byte-order mark and UTF-16.
    let text: String =
        contents.iter().filter(|byte| (1..128).contains(*byte)).map(|byte| char::from(*byte)).collect();
    let text = text.split(['\r', '\n']).map(str::trim).collect::<Vec<_>>().join("\n");
    let found: Vec<_> = CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<_, _>>().ok()?;
    (!found.is_empty() && found.iter().all(is_valid)).then_some(found)
}

/// The usual checks. It also takes a server's self-signed certificate that the user named as a CA,
/// as OpenSSL does, and lets `host.internal` prove itself as the loopback that it is.
#[derive(Debug)]
struct Verifier {
    usual: Arc<WebPkiServerVerifier>,
    named: Vec<CertificateDer<'static>>,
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
        if name.to_str() == "host.internal" {
            let aliases =
                ["localhost", "127.0.0.1"].into_iter().filter_map(|alias| ServerName::try_from(alias).ok());
            let mut verdicts =
                aliases.map(|alias| self.verify_server_cert(certificate, chain, &alias, ocsp, now));
            if let Some(verified) = verdicts.find(Result::is_ok) {
                return verified;
            }
        }
        match self.usual.verify_server_cert(certificate, chain, name, ocsp, now) {
            // webpki checks the dates before it makes this complaint.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(why)))
                if matches!(why.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
                    && self.named.contains(certificate) =>
            {
                verify_server_name(&certificate.try_into()?, name).map(|()| ServerCertVerified::assertion())
            }
            // Its own words for this are a puzzle.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(why)))
                if matches!(why.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity)) =>
            {
                Err(CertificateError::UnknownIssuer.into())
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

/// TLS to a verified server. Many close without saying so; HTTP's own framing shows a cut reply.
pub struct VerifiedStream(TlsStream<TcpStream>);

impl VerifiedStream {
    /// The version of HTTP that the server chose.
    pub fn version(&self) -> Option<Vec<u8>> {
        self.0.get_ref().1.alpn_protocol().map(Into::into)
    }
}

impl AsyncRead for VerifiedStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.0).poll_read(context, buffer) {
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            other => other,
        }
    }
}

impl AsyncWrite for VerifiedStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};

    use super::*;

    fn self_signed(until_year: i32) -> CertificateDer<'static> {
        let mut params = CertificateParams::new(["api.test".to_string()]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_after = date_time_ymd(until_year, 1, 1);
        params.self_signed(&KeyPair::generate().unwrap()).unwrap().into()
    }

    #[test]
    fn a_self_signed_server_must_be_named_current_and_for_this_host() {
        let (good, expired) = (self_signed(3000), self_signed(2001));
        let named = vec![good.clone(), expired.clone()];
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(named.clone());
        let usual = WebPkiServerVerifier::builder_with_provider(roots.into(), crate::tls::provider())
            .build()
            .unwrap();
        let verifier = Verifier { usual, named };
        let passes = |certificate: &CertificateDer, name: &'static str| {
            verifier
                .verify_server_cert(certificate, &[], &name.try_into().unwrap(), &[], UnixTime::now())
                .is_ok()
        };
        assert!(passes(&good, "api.test"));
        assert!(
            !passes(&good, "other.test")
                && !passes(&expired, "api.test")
                && !passes(&self_signed(3000), "api.test")
        );
    }

    #[test]
    fn a_ca_file_reads_the_same_however_it_was_saved() {
        let certificate = self_signed(3000);
        let pem = crate::tls::to_pem(&certificate);
        let saved = [
            certificate.to_vec(),
            format!("\u{feff}{}", pem.replace('\n', " \r\n  ")).into_bytes(),
            format!("\u{feff}{pem}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            format!("{}{pem}", KeyPair::generate().unwrap().serialize_pem()).into_bytes(),
        ];
        for contents in saved {
            assert_eq!(certificates_in(&contents), Some(vec![certificate.clone()]));
        }
        for damaged in ["", "text", &pem[..200], &pem.replacen("MII", "AAA", 1)] {
            assert_eq!(certificates_in(damaged.as_bytes()), None);
        }
    }
}
