//! Real servers, each on a site's address and in its folder.

use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use crate::{Site, eventually};

/// It is killed when dropped.
pub struct Daemon(Child);

impl Daemon {
    /// Returns once it listens on `port`.
    pub fn start(site: &Site, port: u16, command: &mut Command) -> Self {
        let errors = std::fs::File::create(site.path(&format!("{port}.errors"))).unwrap();
        let mut daemon = Self(
            command
                .current_dir(site.path(""))
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(errors)
                .spawn()
                .unwrap(),
        );
        eventually("the server listens", || {
            assert!(daemon.0.try_wait().unwrap().is_none(), "{}", site.read(&format!("{port}.errors")));
            TcpStream::connect((site.ip, port)).is_ok()
        });
        daemon
    }

    /// Serves the site's `www` on ports 80 and 443, with HTTP/2, and writes `access.log`.
    pub fn nginx(site: &Site, settings: &str) -> Self {
        let [http, https] = [80, 443].map(|port| std::net::SocketAddr::new(site.ip, port));
        site.write("www/index.html", "ok\n");
        site.write("nginx.conf", format!(
            "daemon off; master_process off; pid nginx.pid; events {{ worker_connections 4096; }}
             http {{
               client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
               log_format brief '$request $status $http_authorization'; access_log access.log brief;
               types {{ text/html html; application/json json; }} default_type application/octet-stream;
               server {{
                 listen {http}; listen {https} ssl http2; root www; autoindex on;
                 ssl_protocols TLSv1.2 TLSv1.3; ssl_certificate cert.pem; ssl_certificate_key key.pem;
                 {settings}
               }}
             }}"));
        Self::start(
            site,
            443,
            Command::new(tools().join("nginx/usr/sbin/nginx"))
                .arg("-p")
                .arg(site.path(""))
                .args(["-c", "nginx.conf"]),
        )
    }

    /// The script gets the address and the port as its arguments.
    pub fn python(site: &Site, port: u16, script: &str) -> Self {
        Self::start(
            site,
            port,
            Command::new("/usr/bin/python3").args(["-c", script, &site.ip.to_string(), &port.to_string()]),
        )
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Where `scripts/setup` keeps what it does not install.
pub fn tools() -> PathBuf {
    std::env::var_os("CLOCHE_TEST_TOOLS").expect("`tests/run` sets it").into()
}

/// The tester's own `PATH`, which has their toolchains.
pub fn own_path() -> String {
    std::env::var("CLOCHE_TEST_PATH").expect("`tests/run` sets it")
}

/// Runs a shell script on the host, in the site's folder. It must succeed.
pub fn on_host(site: &Site, script: &str) -> String {
    let (code, stdout, stderr) = crate::outcome(
        Command::new("sh").args(["-ec", script]).current_dir(site.path("")).env("PATH", own_path()).output(),
    );
    assert_eq!(code, 0, "{script}\n{stdout}{stderr}");
    stdout
}

/// The same as a user of cloche, whose data and settings are in that folder. Gives stdout and stderr.
pub fn as_user(site: &Site, wrapper: &[&str], script: &str) -> (String, String) {
    let path = format!("{}:{}", crate::program("").display(), own_path());
    let mut shell = Command::new("env");
    shell
        .args(wrapper)
        .args(["sh", "-c", script])
        .current_dir(site.path(""))
        .env("PATH", path)
        .env("KNOWN", site.flags().join(" "));
    shell.envs(
        [("CLOCHE_HOME", "data"), ("XDG_CONFIG_HOME", "config"), ("XDG_DATA_HOME", "share")]
            .map(|(name, folder)| (name, site.path(folder))),
    );
    let (_, stdout, stderr) = crate::outcome(shell.output());
    (stdout, stderr)
}
