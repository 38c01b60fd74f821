//! An HTTP or HTTPS server on loopback, with a CA of its own, that remembers its requests.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use bytes::Bytes;
use cloche::SandboxBuilder;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::http::request::Parts;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
});

/// Its paths: `/echo` repeats the request's headers, `/noise/N` is N bytes, `/gzip` claims to be
/// compressed, `/part` to be a part, `/headers/N` has N headers,
/// `/close` ends the connection, and `/repo.git` is a git repository that takes pushes.
pub struct Server {
    pub name: String,
    pub address: SocketAddr,
    folder: TempDir,
    received: Arc<Mutex<Vec<Received>>>,
}

#[derive(Clone, Debug)]
pub struct Received {
    pub target: String,
    /// As `name: value` lines.
    pub headers: String,
    pub body: Bytes,
}

/// Each server has an address of its own, so that several can have port 443.
pub(crate) fn own_address() -> Ipv4Addr {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    Ipv4Addr::new(127, 0, 1, NEXT.fetch_add(1, Ordering::Relaxed))
}

impl Server {
    /// Speaks plain HTTP on port 80, and HTTPS on any other. Port 0 is any that is free.
    pub fn start(name: &str, port: u16) -> Self {
        Self::start_at(name, (own_address(), port).into())
    }

    pub fn start_at(name: &str, address: SocketAddr) -> Self {
        let listener = RUNTIME.spawn(tokio::net::TcpListener::bind(address));
        let listener = std::thread::spawn(|| RUNTIME.block_on(listener)).join().unwrap().unwrap();
        let listener = listener.expect("`tests/run` gives a network namespace in which low ports are free");
        let (folder, received) = (TempDir::new().unwrap(), Arc::<Mutex<_>>::default());
        let server = Self { name: name.into(), address: listener.local_addr().unwrap(), folder, received };
        let acceptor = tls(name, &server.ca());
        let (root, received) = (server.folder.path().to_owned(), server.received.clone());
        RUNTIME.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (acceptor, root, received) = (acceptor.clone(), root.clone(), received.clone());
                tokio::spawn(async move {
                    if address.port() == 80 {
                        serve(stream, root, received).await;
                    } else if let Ok(stream) = acceptor.accept(stream).await {
                        serve(stream, root, received).await;
                    }
                });
            }
        });
        server
    }

    pub fn ca(&self) -> PathBuf {
        self.folder.path().join("ca.pem")
    }

    /// `NAME:PORT`.
    pub fn host(&self) -> String {
        format!("{}:{}", self.name, self.address.port())
    }

    pub fn url(&self) -> String {
        format!("{}://{}", if self.address.port() == 80 { "http" } else { "https" }, self.host())
    }

    /// Makes the server reachable and trusted, and allows nothing.
    pub fn known_to(&self, builder: SandboxBuilder) -> SandboxBuilder {
        builder.resolve(&self.name, self.address.ip()).upstream_ca(self.ca())
    }

    /// The same as flags, with `$TOKEN` bound to the server.
    pub fn secret_flags(&self) -> Vec<String> {
        let (secret, resolve) =
            (format!("TOKEN@{}", self.host()), format!("{}={}", self.name, self.address.ip()));
        ["--secret", &secret, "--resolve", &resolve, "--upstream-ca", self.ca().to_str().unwrap()]
            .map(Into::into)
            .into()
    }

    pub fn received(&self) -> Vec<Received> {
        self.received.lock().unwrap().clone()
    }

    /// Runs git in the served repository, which is made on first use.
    pub fn git(&self, arguments: &[&str]) -> String {
        let git = |arguments: &[&str]| {
            crate::outcome(Command::new("git").args(arguments).current_dir(&self.folder).output()).1
        };
        git(&["init", "--quiet", "--bare", "--initial-branch=main", "repo.git"]);
        git(&[&["--git-dir=repo.git"], arguments].concat())
    }
}

#[expect(deprecated, reason = "the provider that the gateway uses")]
fn tls(name: &str, ca_file: &Path) -> TlsAcceptor {
    let mut ca = CertificateParams::default();
    ca.distinguished_name.push(DnType::CommonName, format!("CA in {}", ca_file.display()));
    ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate().unwrap()).unwrap();
    std::fs::write(ca_file, ca.pem()).unwrap();
    let (mut leaf, key) = (CertificateParams::new([name.to_owned()]).unwrap(), KeyPair::generate().unwrap());
    leaf.use_authority_key_identifier_extension = true;
    let config = rustls::ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let chain = vec![leaf.signed_by(&key, &ca).unwrap().into()];
    Arc::new(config.with_single_cert(chain, key.serialize_der().try_into().unwrap()).unwrap()).into()
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    root: PathBuf,
    received: Arc<Mutex<Vec<Received>>>,
) {
    let service = hyper::service::service_fn(move |request: Request<Incoming>| {
        let (root, received) = (root.clone(), received.clone());
        async move {
            let (head, body) = request.into_parts();
            let line = |(name, value): (_, &hyper::header::HeaderValue)| {
                format!("{name}: {}\n", value.to_str().unwrap())
            };
            let headers = head.headers.iter().map(line).collect();
            let request =
                Received { target: head.uri.to_string(), headers, body: body.collect().await?.to_bytes() };
            received.lock().unwrap().push(request.clone());
            Ok::<_, hyper::Error>(respond(&head, request, &root))
        }
    });
    let _ = hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service).await;
}

fn respond(head: &Parts, request: Received, root: &Path) -> Response<Full<Bytes>> {
    let (reply, authorization) = (Response::builder(), head.headers.get("authorization"));
    let response = match head.uri.path() {
        "/echo" => reply.header("x-echo", authorization.unwrap()).body(request.headers.into()),
        "/gzip" => reply.header("content-encoding", "gzip").body(request.headers.into()),
        "/part" => reply.status(206).body(request.headers.into()),
        path if path.starts_with("/headers/") => (0..path[9..].parse().unwrap())
            .fold(reply, |reply, n: u32| reply.header(format!("x-{n}"), n))
            .body("ok\n".into()),
        "/close" => reply.header("connection", "close").body("ok\n".into()),
        path if path.starts_with("/noise/") => reply.body(crate::noise(path[7..].parse().unwrap()).into()),
        path if path.starts_with("/repo.git/") && authorization.is_some() => {
            return git_backend(head, &request.body, root);
        }
        path if path.starts_with("/repo.git/") => {
            reply.status(401).header("www-authenticate", "Basic").body("".into())
        }
        _ => reply.body("ok\n".into()),
    };
    response.unwrap()
}

fn git_backend(head: &Parts, body: &[u8], root: &Path) -> Response<Full<Bytes>> {
    let content_type = head.headers.get("content-type").map_or("", |value| value.to_str().unwrap());
    let mut backend = Command::new("git");
    backend.arg("http-backend").env("GIT_PROJECT_ROOT", root).stdin(Stdio::piped()).stdout(Stdio::piped());
    backend.envs([("GIT_HTTP_EXPORT_ALL", "1"), ("REMOTE_USER", "tester"), ("CONTENT_TYPE", content_type)]);
    backend.envs([("REQUEST_METHOD", head.method.as_str()), ("PATH_INFO", head.uri.path())]);
    let mut backend = backend.env("QUERY_STRING", head.uri.query().unwrap_or_default()).spawn().unwrap();
    backend.stdin.take().unwrap().write_all(body).unwrap();
    let output = backend.wait_with_output().unwrap().stdout;
    let end = memchr::memmem::find(&output, b"\r\n\r\n").unwrap();
    let headers = str::from_utf8(&output[..end]).unwrap().lines().filter_map(|line| line.split_once(": "));
    let reply = headers.fold(Response::builder(), |reply, (name, value)| reply.header(name, value));
    reply.body(output[end + 4..].to_vec().into()).unwrap()
}
