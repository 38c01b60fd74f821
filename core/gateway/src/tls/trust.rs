//! Verified TLS to upstream servers.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use cloche_policy::Host;
use cloche_protocol::{ByteBuf, Error, ErrorCode};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

pub struct Trust {
    extra: Vec<CertificateDer<'static>>,
    /// Made on first use, as reading the system's certificates would slow every start.
    connector: OnceLock<Result<TlsConnector, String>>,
}

impl Trust {
    pub fn new(files: &[(String, ByteBuf)]) -> Result<Self, Error> {
        let mut extra = Vec::new();
        for (path, contents) in files {
            extra.extend(certificates_in(contents).ok_or_else(|| {
                Error::new(
                    ErrorCode::InvalidArgument,
                    format!("the upstream CA {path} is not a file of valid certificates"),
                    "give a PEM file, with a `-----BEGIN CERTIFICATE-----` block for each CA",
                )
            })?);
        }
        Ok(Self { extra, connector: OnceLock::new() })
    }

    pub fn extra(&self) -> &[CertificateDer<'static>] {
        &self.extra
    }

    pub async fn connect(&self, host: &Host, stream: TcpStream) -> io::Result<VerifiedStream> {
        let connector = self.connector.get_or_init(|| self.connector().map_err(|error| error.to_string()));
        let name = match host {
            Host::Name(name) => ServerName::try_from(name.to_string()).map_err(io::Error::other)?,
            Host::Address(address) => (*address).into(),
        };
        connector.clone().map_err(io::Error::other)?.connect(name, stream).await.map(VerifiedStream)
    }

    fn connector(&self) -> Result<TlsConnector, Box<dyn std::error::Error>> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(
            rustls_native_certs::load_native_certs().certs.into_iter().chain(self.extra.clone()),
        );
        let usual = WebPkiServerVerifier::builder_with_provider(roots.into(), super::provider()).build()?;
        let mut config = ClientConfig::builder_with_provider(super::provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier { usual, named: self.extra.clone() }))
            .with_no_client_auth();
        config.alpn_protocols = vec![super::HTTP_1_1.to_vec()];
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
/// as OpenSSL does.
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

/// TLS to a verified server. Many close without saying so; HTTP's own framing shows a cut reply.
pub struct VerifiedStream(TlsStream<TcpStream>);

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
