//! Real servers on loopback: Debian's registry, with TLS and a login, and proxies.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use cloche_image::Options;

use super::Scene;
use super::layout::Layout;

/// `gardener:marigold`, in Base64.
pub const AUTH: &str = "Z2FyZGVuZXI6bWFyaWdvbGQ=";
const HTPASSWD: &str = "gardener:$2b$04$XQKuuY6/MpHMdK9wNuMnxe5ZB8dHTLTFFtwyygKlbflVPYJcwfpt6";

pub struct Server {
    child: Child,
    pub address: String,
}

impl Server {
    /// `script` listens on `$PORT`.
    pub fn start(scene: &Scene, script: &str) -> Self {
        for _ in 0..5 {
            let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
            let mut command = Command::new("sh");
            command.args(["-ec", script]).env("PORT", address.port().to_string()).current_dir(scene.path(""));
            let child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
            let mut server = Self { child, address: address.to_string() };
            while server.child.try_wait().unwrap().is_none() {
                if TcpStream::connect(address).is_ok() {
                    return server;
                }
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
        }
        panic!("cannot start: {script}");
    }

    /// Its certificate, `cert.pem`, is self-signed, as `openssl req -x509` makes them. `more_tls` is YAML.
    pub fn registry(scene: &Scene, more_tls: &str) -> Self {
        scene.write("htpasswd", HTPASSWD);
        scene.sh("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=registry \
            -addext subjectAltName=IP:127.0.0.1,DNS:localhost -keyout key.pem -out cert.pem");
        let settings = format!(
            "version: 0.1\nstorage: {{filesystem: {{rootdirectory: {}}}}}\n\
            auth: {{htpasswd: {{realm: test, path: htpasswd}}}}\n\
            http: {{tls: {{certificate: cert.pem, key: key.pem, {more_tls}}}}}\n",
            scene.text("registry")
        );
        scene.write("registry.yml", settings);
        Self::start(scene, "REGISTRY_HTTP_ADDR=127.0.0.1:$PORT exec docker-registry serve registry.yml")
    }

    /// Gives the image's reference.
    pub fn push(&self, scene: &Scene, layout: &Layout, name: &str, flags: &str) -> String {
        let (source, reference) = (layout.save(scene), format!("{}/{name}", self.address));
        scene.sh(&format!(
            "skopeo --insecure-policy copy --all --dest-tls-verify=false --dest-creds gardener:marigold {flags} \
            {source} docker://{reference}"
        ));
        reference
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn log_in(scene: &Scene, registry: &str, auth: &str) {
    scene.write("docker/config.json", format!(r#"{{"auths": {{"{registry}": {{"auth": "{auth}"}}}}}}"#));
}

pub fn trusting(scene: &Scene) -> Options {
    Options { upstream_cas: vec![scene.path("cert.pem")], ..Options::default() }
}
