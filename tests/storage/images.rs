use std::process::Command;

use cloche_tests::daemons::{Daemon, as_user, on_host, tools};
use cloche_tests::image::Layer;
use cloche_tests::{Server, Site, skip};
use serde_json::json;

/// Every entry's kind, mode, owners, links and target, and a hash of all the files.
const LISTING: &str = "find bin/ etc/alternatives usr var -path usr/local/share/ca-certificates -prune -o -path var/lib/docker -prune -o \
    -type d -printf \"%p %m %U %G\\n\" -o -printf \"%p %y %m %U %G %n %s %l\\n\" | LC_ALL=C sort | sha256sum; cat usr/bin/s* | sha256sum";

#[test]
fn an_image_is_pulled_with_a_login_run_from_the_cache_and_removed() {
    let site = Site::at("localhost", [127, 0, 0, 1].into());
    let image = Layer::usual()
        .save(&site.path("image"), json!({"Entrypoint": ["sh", "-c", "echo $0"], "Cmd": ["default"]}));
    on_host(&site, r#"perl -e 'print "me:", crypt("hunter2", q($2b$04$) . "." x 22)' >users"#);
    let settings = "version: 0.1\nstorage: { filesystem: { rootdirectory: registry } }\nauth: { htpasswd: { realm: test, path: users } }\n\
        http: { addr: '127.0.0.1:5443', tls: { certificate: cert.pem, key: key.pem } }";
    let registry = Daemon::start(
        &site,
        5443,
        Command::new("docker-registry").arg("serve").arg(site.write("registry.yaml", settings)),
    );
    on_host(
        &site,
        &format!(
            "skopeo --insecure-policy copy -q --dest-tls-verify=false --dest-creds me:hunter2 {image} docker://localhost:5443/app:1"
        ),
    );
    site.write("docker/config.json", r#"{"auths": {"localhost:5443": {"auth": "bWU6aHVudGVyMg=="}}}"#);

    let (stdout, stderr) =
        as_user(&site, &[], "cloche image pull --upstream-ca ca.pem localhost:5443/app:1; echo $?");
    assert!(stdout == "125\n" && stderr.contains("login"), "{stderr}");
    let (stdout, stderr) = as_user(
        &site,
        &[],
        "DOCKER_CONFIG=$PWD/docker cloche run --upstream-ca ca.pem -i localhost:5443/app:1",
    );
    assert_eq!((&*stdout, stderr.lines().last()), ("default\n", Some("cloche: layer 1 of 1")));
    drop(registry);
    let script = "run='cloche run -i localhost:5443/app:1'; $run given; $run --entrypoint /busybox echo replaced; cloche image ls | cut -d' ' -f1
        cloche image rm localhost:5443/app:1; cloche image ls --json";
    assert_eq!(
        as_user(&site, &[], script),
        ("given\nreplaced\nlocalhost:5443/app:1\n[]\n".into(), String::new())
    );
}

#[test]
fn a_policy_files_setup_and_volume_are_kept_until_they_are_removed() {
    let server = Server::start("api.test", 80);
    Layer::usual().save(&server.path("conf/image"), json!({}));
    let setup = "setup:\n  - run: wget -qO /got http://api.test/\n    network: { allow: [api.test] }\n  - run: cat /got /got >/twice";
    server.write("conf/p.yaml", format!("image: oci:image\nmounts: ['cache:/cache:rw']\n{setup}"));
    let script = "run() { cloche run $KNOWN -f conf/p.yaml -- sh -c 'cat /twice >>/cache/all; wc -l </cache/all'; }
        cloche volume create cache; run; run; cloche volume ls; cloche prune; cloche image ls; run; cloche volume rm cache; cloche volume ls --json";
    let (stdout, stderr) = as_user(&server, &[], script);
    assert_eq!((&*stdout, server.received().len()), ("2\n4\ncache  12 B\n6\n[]\n", 2), "{stderr}");
    assert_eq!(stderr.matches("cloche: setup `").count(), 4);
}

#[test]
fn debian_is_as_umoci_unpacks_it_and_runs_sudo_apt_and_docker_behind_the_gateway() {
    let debian = tools().join("debian");
    if !debian.join("index.json").exists() || !rustix::process::geteuid().is_root() {
        skip!("only root can make the image, with debootstrap");
    }
    let server = Server::start("api.test", 80);
    let mirror = Site::new("mirror.test");
    let _nginx = Daemon::nginx(&mirror, "");
    mirror.write(
        "hello/DEBIAN/control",
        "Package: hello\nVersion: 1\nArchitecture: all\nMaintainer: tests\nDescription: a test\n",
    );
    mirror.write("hello/usr/share/hello", "from apt\n");
    on_host(&mirror, "dpkg-deb --build hello www/hello.deb; cd www; (dpkg-deb --field hello.deb; echo Filename: hello.deb; echo Size: $(wc -c <hello.deb)
        echo SHA256: $(sha256sum <hello.deb | cut -c-64)) >Packages");
    let expected = on_host(
        &server,
        &format!(
            "umoci unpack --image {}:docker bundle >/dev/null; cd bundle/rootfs; {LISTING}",
            debian.display()
        ),
    );
    server.write("guest.sh", format!(
        r#"set -e; {LISTING}
        echo 'deb [trusted=yes] https://mirror.test ./' >/etc/apt/sources.list; echo 'nobody ALL=NOPASSWD: ALL' >/etc/sudoers.d/nobody
        setpriv --reuid=nobody sudo sh -c 'apt-get update -qq && apt-get install -qq hello' >&2; cat /usr/share/hello
        dockerd >/tmp/log 2>&1 & until docker version >/dev/null 2>&1; do kill -0 $! || {{ cat /tmp/log; exit; }}; sleep 1; done
        mkdir /app; cd /app; cp /busybox .; printf 'FROM scratch\nCOPY busybox /\nRUN ["/busybox", "wget", "http://api.test/built"]' >Dockerfile
        docker build -q -t app . >&2; docker run app /busybox sh -c 'cat built; wget -q http://other.test/ 2>&1' || true"#
    ));
    let flags = format!(
        "--engine qemu --memory 1G --timeout 15m {} --allow 'GET mirror.test' --allow api.test",
        mirror.flags().join(" ")
    );
    let run = format!(
        "cloche run $KNOWN {flags} -i oci:{}:docker -v /usr/bin/busybox:/busybox -v ./guest.sh:/guest.sh -- sh /guest.sh",
        debian.display()
    );
    let (stdout, stderr) = as_user(&server, &[], &run);
    assert_eq!(
        stdout,
        format!("{expected}from apt\nok\nwget: server returned error: HTTP/1.1 403 Forbidden\n"),
        "{stderr}"
    );
    assert!(stderr.contains("denied other.test:80") && server.received()[0].target == "/built");
}
