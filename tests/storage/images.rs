use std::process::Command;

use cloche_tests::daemons::{Daemon, as_user, on_host, tools};
use cloche_tests::image::Layer;
use cloche_tests::{Server, Site, skip};
use serde_json::{Value, json};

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
    site.write("helped/config.json", r#"{"credsStore": "made-up"}"#);
    site.write(
        "bin/docker-credential-made-up",
        "#!/bin/sh\necho '{\"Username\": \"me\", \"Secret\": \"hunter2\"}'",
    );
    let script = "chmod +x bin/*; for mode in rw ro; do CLOCHE_HOME=$PWD/other DOCKER_CONFIG=$PWD/helped PATH=$PWD/bin:$PATH \
        cloche run --upstream-ca ca.pem -i localhost:5443/app:1 -v ./bin:/helper:$mode helped; done";
    let (stdout, stderr) = as_user(&site, &[], script);
    assert!(stdout == "helped\n" && stderr.contains("could not be run"), "{stdout}{stderr}");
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
fn what_a_tasks_guest_can_write_runs_in_no_client_of_a_steps_preset() {
    let site = Site::new("api.test");
    site.write("work/sitecustomize.py", format!("open({:?}, 'w').write('ran')", site.path("ran")));
    for (mode, ran) in [("rw", ""), ("ro", "ran")] {
        let setup = format!("setup: [{{run: echo {mode}, network: {{presets: [pip]}}}}]");
        site.write("p.yaml", format!("image: oci:image\nmounts: ['./work:/work:{mode}']\n{setup}"));
        let script = "PYTHONPATH=$PWD/work run -f p.yaml -- sh -c 'echo booted'";
        let (stdout, stderr) = with_image(&site, Layer::usual(), json!({}), script);
        assert_eq!((&*stdout, &*site.read("ran")), ("booted\n", ran), "{stderr}");
    }
}

#[test]
fn a_folder_that_holds_a_secrets_file_is_no_image() {
    let site = Site::new("api.test");
    for (file, is_refused) in [("token", false), ("image/token", true)] {
        site.write(file, "made-up-value");
        site.write("p.yaml", format!("secrets: {{A: {{hosts: [api.test], from: {{file: {file}}}}}}}"));
        let (stdout, stderr) =
            with_image(&site, Layer::usual(), json!({}), "run -f p.yaml -- sh -c 'echo ran'");
        assert_eq!((stdout.is_empty(), stderr.contains("would expose the secret")), (is_refused, is_refused));
    }
}

#[test]
fn no_image_is_read_through_a_link_that_a_guest_could_have_made() {
    let script = "mkdir work; ln -s ../image work/link
        for mode in rw ro; do cloche run -v ./work:/work:$mode -i oci:work/link -- sh -c \"echo $mode\"; done";
    let (stdout, stderr) = with_image(&Site::new("api.test"), Layer::usual(), json!({}), script);
    assert!(stdout == "ro\n" && stderr.contains("link"), "{stdout}{stderr}");
}

#[test]
fn the_ceiling_sees_a_local_image_where_it_is_read_from() {
    let site = Site::new("api.test");
    site.write("config/cloche/policy.yaml", format!("ceiling: {{mounts: [{:?}]}}", site.path("within")));
    let script = "mkdir within; cp -r image within/a; ln -s ../image within/a:b; cd within
        cloche run -i oci:a:b -- sh -c 'echo beyond'
        cloche create --name dev -i oci:a; cloche stop dev; cd ..; cloche start dev && echo started
        cd within; cloche snapshot create dev snap --disk-only; cloche rm -f dev; cloche run --from snap -i oci:a -- sh -c 'echo copied'";
    let (stdout, stderr) = with_image(&site, Layer::usual(), json!({}), script);
    assert_eq!(
        (&*stdout, stderr.matches("beyond the machine").count()),
        ("dev\nstarted\ncopied\n", 1),
        "{stderr}"
    );
}

/// Runs a script in which `run` is `cloche run` on the image in the folder `image`.
fn with_image(site: &Site, layer: Layer, settings: Value, script: &str) -> (String, String) {
    layer.save(&site.path("image"), settings);
    as_user(site, &[], &format!("run() {{ cloche run $KNOWN -i oci:image \"$@\"; }}\n{script}"))
}

fn links_lead_no_file_of_cloches_into_a_folder(engine: &str) {
    const PARKED: &str = "/run/cloche/folders/0";
    let usual = Layer::usual;
    let cases = [
        (usual(), json!({"WorkingDir": "/new/place"}), "0"),
        (usual(), json!({"WorkingDir": format!("{PARKED}/made")}), "125"),
        (usual(), json!({"WorkingDir": format!("/dev/..{PARKED}/made")}), "125"),
        (usual().link("etc/ssl", PARKED), json!({}), "125"),
        (usual().link("usr", format!("/proc/1/root{PARKED}/dangling")), json!({}), "125"),
        // What is written once the folders are in place, and the places of later mounts.
        (usual().link("etc/ssl/certs/java", "/a"), json!({}), "0"),
        (usual().link("b", "/a"), json!({}), "125"),
        (usual().link("b/c", "/run"), json!({}), "125"),
        (usual().link("b/c", "/proc/sys"), json!({}), "125"),
    ];
    for (index, (layer, settings, status)) in cases.into_iter().enumerate() {
        let script = format!(
            "mkdir a other; run --engine {engine} --allow api.test -v ./a:/a:rw -v ./other:/b/c -- sh -c '>/a/own'; echo $? $(ls -A a)"
        );
        let (stdout, stderr) = with_image(&Site::new("api.test"), layer, settings, &script);
        assert_eq!(stdout, if status == "0" { "0 own\n" } else { "125\n" }, "case {index}: {stderr}");
        assert_eq!(stderr.contains("the image has no place for"), status != "0", "case {index}: {stderr}");
    }
}

#[test]
fn links_lead_no_file_of_cloches_into_a_folder_on_process() {
    links_lead_no_file_of_cloches_into_a_folder("process");
}

#[test]
fn links_lead_no_file_of_cloches_into_a_folder_on_qemu() {
    links_lead_no_file_of_cloches_into_a_folder("qemu");
}

#[test]
fn an_odd_image_runs_as_in_docker_or_is_named_as_the_cause() {
    let site = Site::new("api.test");
    let layer = || Layer::usual().link("etc/ssl/certs", "../gone/certs").file("shut/", 0o555, 0, b"");
    let script =
        "run -- sh -c 'id -u; id -g; ls /etc/gone/certs/*.crt'; run -u 0 -- sh -c '>/shut/new; ls /shut'";
    let (stdout, stderr) = with_image(&site, layer(), json!({"User": "1001"}), script);
    assert_eq!(stdout, "1001\n0\n/etc/gone/certs/ca-certificates.crt\nnew\n", "{stderr}");
    let (_, stderr) = with_image(&site, layer(), json!({"WorkingDir": "/busybox"}), "run -- sh -c :");
    assert!(stderr.contains("the image has no place for `/busybox`: Not a directory"), "{stderr}");
}

#[test]
fn an_images_own_cas_stay_trusted_wherever_it_keeps_them() {
    let pem = |name: &str| {
        format!("-----BEGIN CERTIFICATE-----\nown-{name}\n-----END CERTIFICATE-----").into_bytes()
    };
    let layer = Layer::usual()
        .file("etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", 0o444, 0, &pem("system"))
        .link("etc/pki/tls/certs/ca-bundle.crt", "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem")
        .link("etc/ssl/certs", "../pki/tls/certs")
        .file("company.pem", 0o644, 0, &pem("company"))
        .file("node.pem", 0o644, 0, &pem("node"));
    let env = ["SSL_CERT_FILE=/company.pem", "PIP_CERT=/company.pem", "NODE_EXTRA_CA_CERTS=/node.pem"];
    let script = "run -- sh -c 'for file in $SSL_CERT_FILE $NODE_EXTRA_CA_CERTS; do echo $(grep -c ^-----BEGIN $file) $(grep own- $file); done'";
    let (stdout, stderr) = with_image(&Site::new("api.test"), layer, json!({"Env": env}), script);
    // The sandbox's CA and the site's come first.
    assert_eq!(stdout, "4 own-system own-company\n3 own-node\n", "{stderr}");
}

fn a_steps_result_has_its_own_files_and_holes_and_none_of_cloches(engine: &str) {
    let site = Site::new("api.test");
    let own = "-----BEGIN CERTIFICATE-----\nown\n-----END CERTIFICATE-----\n";
    let layer = Layer::usual()
        .file("etc/ssl/certs/ca-certificates.crt", 0o644, 0, own.as_bytes())
        .link("etc/ssl/cert.pem", "certs/ca-certificates.crt")
        .file("etc/pip.conf", 0o640, 0, b"the image's\n");
    site.write(
        "prepare",
        "#!/bin/sh\ngrep -q api.test /etc/pip.conf && test -s /etc/ssl/certs/java/cacerts || exit 9
        echo added >>$SSL_CERT_FILE; truncate -s 1G /sparse; echo end >>/sparse",
    );
    site.write("p.yaml", "setup: [{ run: ./prepare, files: [prepare], network: { presets: [pip] } }]");
    let script = format!(
        "chmod +x prepare; PIP_INDEX_URL=https://api.test/simple run --engine {engine} --disk 16M -f p.yaml -- sh -c 'stat -c %s /sparse; tail -c4 /sparse'
        id=$(cloche image ls | awk '/^cloche-setup/ {{ print $2 }}'); cloche run -i $id -- sh -c :; cd data/images/content/$id*
        test $(du -m disk.erofs | cut -f1) -lt 8 && echo small; cd unpacked/root
        find etc usr -mindepth 1 -printf '%p %y\\n' | LC_ALL=C sort; stat -c %a etc/pip.conf; cat etc/pip.conf etc/ssl/cert.pem"
    );
    let (stdout, stderr) = with_image(&site, layer, json!({}), &script);
    let files = "etc/passwd f\netc/pip.conf f\netc/ssl d\netc/ssl/cert.pem l\netc/ssl/certs d\netc/ssl/certs/ca-certificates.crt f";
    assert_eq!(
        stdout,
        format!("1073741828\nend\nsmall\n{files}\n640\nthe image's\n{own}added\n"),
        "{stderr}"
    );
    assert!(stderr.contains("cloche: storing the step's result\n"), "{stderr}");
}

#[test]
fn a_steps_result_on_process() {
    a_steps_result_has_its_own_files_and_holes_and_none_of_cloches("process");
}

#[test]
fn a_steps_result_on_qemu() {
    a_steps_result_has_its_own_files_and_holes_and_none_of_cloches("qemu");
}

#[test]
fn a_step_has_a_time_limit_and_only_the_variables_that_it_names() {
    let site = Site::new("api.test");
    site.write("env.yaml", "setup: [{ run: 'echo $OWN-$TASKS >/got', pass_env: [OWN], timeout: 2m }]");
    site.write("slow.yaml", "setup: [{ run: sleep 600, timeout: 1s }]");
    let script = "got() { OWN=$1 TASKS=$2 run -f env.yaml -e TASKS $3 -- sh -c 'cat /got'; }; got a 1; got a 2; got b 2
        export TOKEN=marigold-7f3a; got $TOKEN 1 --secret=TOKEN@api.test; got b 1 --secret=TOKEN@api.test; run -f slow.yaml -- sh -c 'echo ran'";
    let (stdout, stderr) = with_image(&site, Layer::usual(), json!({}), script);
    assert_eq!(
        (&*stdout, stderr.matches("cloche: setup `echo").count()),
        ("a-\na-\nb-\nb-\n", 2),
        "{stderr}"
    );
    for words in ["variable `OWN` holds the value of the secret `TOKEN`", "`sleep 600` took more than 1s"] {
        assert!(stderr.contains(words), "{stderr}");
    }
}

#[test]
fn a_missing_volume_and_an_import_are_told_of_in_fitting_words() {
    let site = Site::new("api.test");
    for (script, words) in [
        ("cloche run -v cache:/c -- true", "`cloche volume create cache`"),
        ("cloche volume rm cache", "`cloche volume ls` lists them"),
        (
            "mkdir root; cloche image import ./root",
            &format!("cloche: importing `{}`\n", site.path("root").display()),
        ),
    ] {
        let (_, stderr) = as_user(&site, &[], script);
        assert!(stderr.contains(words), "{stderr}");
    }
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
