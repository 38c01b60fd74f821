//! The exporters' HTTP client. It blocks, as each exporter has a thread of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use ureq::tls::{Certificate, TlsConfig};

const TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_LIMIT: u64 = 64 << 10;

/// The SDK keeps a failed export to itself.
static HAS_FAILED: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Debug)]
pub struct Client(ureq::Agent);

impl Client {
    pub fn has_failed() -> bool {
        HAS_FAILED.load(Relaxed)
    }

    pub fn new() -> Self {
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned());
        #[expect(deprecated, reason = "the provider that the gateway uses")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder().root_certs(roots.into()).unversioned_rustls_crypto_provider(provider);
        let config = ureq::Agent::config_builder().tls_config(tls.build()).timeout_global(Some(TIMEOUT));
        Self(config.proxy(None).max_redirects(0).http_status_as_error(false).build().into())
    }
}

#[async_trait::async_trait]
impl HttpClient for Client {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let send = || {
            let (head, mut body) = self.0.run(request.map(Vec::from))?.into_parts();
            Ok(Response::from_parts(head, body.with_config().limit(REPLY_LIMIT).read_to_vec()?.into()))
        };
        let reply = send();
        HAS_FAILED.fetch_or(!reply.as_ref().is_ok_and(|reply| reply.status().is_success()), Relaxed);
        reply
    }
}
