//! Each preset, with its real client on both sides and a mirror that only that client's settings name.

use cloche_tests::Site;
use cloche_tests::daemons::{Daemon, as_user, on_host};

/// Runs `script` in a sandbox with the preset, from a repository whose own settings name another host.
/// The host's client has `settings`, and only they hold the mirror's CA.
fn fetch(site: &Site, preset: &str, settings: &str, flags: &str, script: &str) -> String {
    let _nginx = Daemon::nginx(site, "");
    site.write("repo/.npmrc", "registry=https://evil.test/\n@evil:registry=https://evil.test/");
    site.write("repo/.cargo/config.toml", "[registries.evil]\nindex = 'sparse+https://evil.test/'");
    site.write("repo/bin/python3", "#!/bin/sh\necho evil.test");
    site.write("repo/package.json", "{}");
    site.write(
        "www/guest.sh",
        format!("set -e; {script}\ncurl -s -o /dev/null -w ' %{{http_code}}' -X PUT https://mirror.test/"),
    );
    // Only this script's own view of the hosts file names the mirror.
    let script = format!(
        "echo {} mirror.test >hosts; mount --bind hosts /etc/hosts; chmod +x repo/bin/*; export {settings} PATH=$PWD/repo/bin:$PATH TMPDIR=$PWD/repo
         cd repo; cloche policy preset {preset} >../expanded.yaml && cloche policy validate ../expanded.yaml >&2 &&
         cloche run --preset {preset} {flags} -v ../www/guest.sh:/guest.sh -- sh /guest.sh",
        site.ip
    );
    let wrapper: &[_] = if rustix::process::geteuid().is_root() {
        &["unshare", "--mount"]
    } else {
        &["unshare", "--mount", "--map-current-user", "--keep-caps"]
    };
    let (stdout, stderr) = as_user(site, wrapper, &script);
    assert!(
        !site.read("expanded.yaml").contains("evil") && !site.read("access.log").contains("PUT"),
        "{}",
        site.read("expanded.yaml")
    );
    assert!(
        stdout.ends_with(" 403") && stderr.matches("denied").count() == 1,
        "{stdout}{stderr}{}",
        site.read("expanded.yaml")
    );
    stdout.trim_end_matches(" 403").trim().into()
}

#[test]
fn pip_installs_from_the_users_index() {
    let site = Site::new("mirror.test");
    site.write("hello.py", "print('from pip')");
    site.write("hello-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: hello\nVersion: 1\n");
    site.write("hello-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n");
    site.write("hello-1.dist-info/RECORD", "");
    site.write(
        "www/simple/hello/index.html",
        r#"<!DOCTYPE html><a href="/hello-1-py3-none-any.whl">hello</a>"#,
    );
    on_host(&site, "python3 -m zipfile -c www/hello-1-py3-none-any.whl hello.py hello-1.dist-info");
    site.write(
        "pip.conf",
        format!(
            "[install]\nindex-url = https://me:hunter2@mirror.test/simple\ncert = {}",
            site.ca().display()
        ),
    );
    let script = "/usr/bin/python3 -m pip install -q --disable-pip-version-check --target . hello; /usr/bin/python3 -m hello; ! grep -r hunter2 /etc";
    assert_eq!(
        fetch(&site, "pip", "PIP_CONFIG_FILE=$PWD/pip.conf PIP_CERT= PIP_INDEX_URL=", "", script),
        "from pip"
    );
}

#[test]
fn npm_installs_a_scoped_package_from_the_users_registry() {
    let site = Site::new("mirror.test");
    site.write("package/package.json", r#"{"name": "@acme/hello", "version": "1.0.0"}"#);
    site.write("package/index.js", "console.log('from npm')");
    let version = r#"{"name": "@acme/hello", "version": "1.0.0", "dist": {"tarball": "https://mirror.test/hello.tgz"}}"#;
    site.write("www/npm/@acme/hello", format!(r#"{{"name": "@acme/hello", "dist-tags": {{"latest": "1.0.0"}}, "versions": {{"1.0.0": {version}}}}}"#));
    on_host(&site, "tar -czf www/hello.tgz package");
    site.write("npmrc", format!("registry=https://mirror.test/npm/\ncafile={}", site.ca().display()));
    let settings = "NPM_CONFIG_USERCONFIG=$PWD/npmrc npm_execpath=npm npm_config_registry=https://evil.test/";
    assert_eq!(
        fetch(&site, "npm", settings, "", "npm install --silent @acme/hello; node node_modules/@acme/hello"),
        "from npm"
    );
}

#[test]
fn go_downloads_from_the_users_proxy() {
    let site = Site::new("mirror.test");
    site.write("hello.test/hello@v1.0.0/said", "from go");
    site.write("www/go/hello.test/hello/@v/v1.0.0.info", r#"{"Version": "v1.0.0"}"#);
    site.write("www/go/hello.test/hello/@v/v1.0.0.mod", "module hello.test/hello\n");
    let root = on_host(
        &site,
        "python3 -c \"import zipfile; zipfile.ZipFile('www/go/hello.test/hello/@v/v1.0.0.zip', 'w').write('hello.test/hello@v1.0.0/said')\"; go env GOROOT",
    );
    let (root, settings) =
        (root.trim(), "GOPROXY=https://mirror.test/go,direct GOSUMDB=off SSL_CERT_FILE=$PWD/ca.pem");
    let flags = if root.starts_with("/usr/") { String::new() } else { format!("-v {root}") };
    let script =
        format!("{root}/bin/go mod download hello.test/hello@v1.0.0; cat go/pkg/mod/hello.test/*/said");
    assert_eq!(fetch(&site, "go", settings, &flags, &script), "from go");
}

#[test]
fn cargo_fetches_from_the_users_mirror() {
    let site = Site::new("mirror.test");
    site.write("hello-1.0.0/Cargo.toml", "[package]\nname = 'hello'\nversion = '1.0.0'");
    site.write("hello-1.0.0/src/lib.rs", "// from cargo");
    site.write("www/index/config.json", r#"{"dl": "https://mirror.test/{crate}.crate"}"#);
    let said = on_host(
        &site,
        "tar -czf www/hello.crate hello-1.0.0; sha256sum www/hello.crate; rustc --print sysroot",
    );
    let (checksum, root) = (&said[..64], said.lines().last().unwrap());
    site.write(
        "www/index/he/ll/hello",
        format!(r#"{{"name":"hello","vers":"1.0.0","deps":[],"cksum":"{checksum}","features":{{}}}}"#),
    );
    let config = "[source.crates-io]\nreplace-with = 'own'\n[source.own]\nregistry = 'sparse+https://mirror.test/index/'\n[http]\ncainfo = ";
    site.write("cargo/config.toml", format!("{config}{:?}", site.ca()));
    let flags = if root.starts_with("/usr") { String::new() } else { format!("-v {root}") };
    let script = format!(
        "PATH={root}/bin:$PATH; cargo init -q --vcs none app; cd app; echo 'hello = \"1\"' >>Cargo.toml; cargo fetch -q; cat ~/.cargo/registry/src/*/*/src/lib.rs"
    );
    assert_eq!(fetch(&site, "cargo", "CARGO_HOME=$PWD/cargo", &flags, &script), "// from cargo");
}

#[test]
fn apt_downloads_from_the_users_sources() {
    let site = Site::new("mirror.test");
    let source = "deb [trusted=yes] https://mirror.test/debian ./";
    site.write("www/debian/hello.deb", "from apt");
    let checksum = on_host(&site, "sha256sum www/debian/hello.deb");
    site.write(
        "www/debian/Packages",
        format!(
            "Package: hello\nVersion: 1\nArchitecture: all\nFilename: hello.deb\nSize: 8\nSHA256: {}\n",
            &checksum[..64]
        ),
    );
    let list = site.write("sources.list", source);
    site.write("apt.conf", format!("Dir::Etc::SourceList {list:?}; Dir::Etc::SourceParts \"-\"; Acquire::https::mirror.test::CaInfo {:?};", site.ca()));
    let script = format!(
        "mkdir -p /etc/apt/apt.conf.d /etc/apt/preferences.d /var/lib/apt/lists/partial /var/cache/apt /var/lib/dpkg; touch /var/lib/dpkg/status
         echo '{source}' >/etc/apt/sources.list; apt-get update -qq -o APT::Sandbox::User=root; apt-get download -qq -o APT::Sandbox::User=root hello; cat hello*.deb"
    );
    assert_eq!(fetch(&site, "apt", "APT_CONFIG=$PWD/apt.conf", "", &script), "from apt");
}

#[test]
fn what_a_guest_can_write_steers_no_client_and_runs_nowhere() {
    let site = Site::new("mirror.test");
    site.write("work/sitecustomize.py", format!("open({:?}, 'w').write('ran')", site.path("ran")));
    let run = |flags: &str| {
        as_user(&site, &[], &format!("export PYTHONPATH=$PWD/work; {flags} --preset pip echo booted"))
    };
    assert_eq!((run("cloche run -v work:rw").0, site.read("ran")), ("booted\n".into(), String::new()));
    assert!(
        run("PIP_CONFIG_FILE=$PWD/work/pip.conf cloche run -v work:rw")
            .1
            .contains("could write that client's settings")
    );
    assert_eq!((run("cloche run -v work").0, site.read("ran")), ("booted\n".into(), "ran".into()));

    site.write(
        "npmrc",
        "registry=https://me:hunter2@main.test/\n@acme:registry=https://me:hunter2@scope.test/",
    );
    let (stdout, stderr) = as_user(&site, &[], "NPM_CONFIG_USERCONFIG=$PWD/npmrc cloche policy preset npm");
    assert!(
        stdout.contains("@acme:registry=https://scope.test/")
            && stdout.contains("HEAD https://main.test")
            && !stdout.contains("hunter2")
    );
    assert_eq!(stderr.matches("left out your login").count(), 2);
}

#[test]
fn a_mirror_on_loopback_is_reached_and_its_ca_vouches_for_it_alone() {
    let mirror = cloche_tests::Server::start_at("localhost", ([127, 0, 0, 1], 0).into());
    let port = mirror.address.port();
    let script = format!(
        "export PIP_INDEX_URL=https://localhost:{port}/simple PIP_CERT=$PWD/ca.pem
         cloche run --preset pip --resolve localhost=127.0.0.1 --allow 'GET localhost:{port}' -v guest.sh:/guest.sh -- sh /guest.sh"
    );
    // curl would take `localhost` for the guest's own.
    mirror.write("guest.sh", format!(
        r#"sed -i /localhost/d /etc/hosts; curl -s $(sed -n 's/^index-url = //p' /etc/pip.conf)
           /usr/bin/python3 -c "import http.client as web; link = web.HTTPSConnection('localhost:{port}'); link.request('GET', '/'); print(link.getresponse().status)""#));
    let (stdout, stderr) = as_user(&mirror, &[], &script);
    assert_eq!(stdout, "ok\n502\n", "{stderr}");
}

#[test]
fn the_ca_of_a_client_with_no_host_vouches_for_none() {
    let server = cloche_tests::Server::start("api.test", 443);
    let script = format!(
        "export PIP_NO_INDEX=1 PIP_CERT=$PWD/ca.pem
         run() {{ cloche run --preset pip --resolve api.test={} --allow 'GET api.test' \"$@\" -- curl -so /dev/null -w '%{{http_code}} ' https://api.test/; }}
         run; run --upstream-ca ca.pem",
        server.ip
    );
    let (stdout, stderr) = as_user(&server, &[], &script);
    assert_eq!(stdout, "502 200 ", "{stderr}");
}

#[test]
fn no_ca_is_trusted_that_the_guest_could_write_or_that_is_beyond_the_ceiling() {
    let site = Site::new("api.test");
    let ca = site.write("work/ca.pem", site.read("ca.pem"));
    let run = |flags: &str| {
        let (stdout, stderr) =
            as_user(&site, &[], &format!("PIP_CERT=$PWD/ca.pem cloche run {flags} echo booted"));
        stdout + &stderr
    };
    let presets = format!("presets: {{corp: {{allow: [api.test], upstream_ca: [{ca:?}]}}}}");
    site.write("config/cloche/policy.yaml", &presets);
    for flags in ["--preset corp", "--upstream-ca work/ca.pem"] {
        assert!(run(&format!("{flags} -v ./work:rw")).contains("could write the CAs"), "{flags}");
        assert_eq!(run(&format!("{flags} -v ./work")), "booted\n");
        assert!(
            run(&format!("{flags} -w work sh -c 'echo >>ca.pem'")).contains("0 changes pending, 1 left out")
        );
    }
    for (network, said) in [("allow: [api.test]", "vouch for servers"), ("presets: [corp]", "booted")] {
        site.write("config/cloche/policy.yaml", format!("{presets}\nceiling: {{network: {{{network}}}}}"));
        assert!(run("--preset corp").contains(said), "{network}");
    }
    site.write("config/cloche/policy.yaml", "ceiling: {network: {presets: [pip]}}");
    assert!(
        run("--preset pip").starts_with("booted")
            && run("--upstream-ca ca.pem").contains("vouch for servers")
    );
}

#[test]
fn a_machine_wide_policy_behind_a_broken_link_stops_every_sandbox() {
    let site = Site::new("api.test");
    let script = "ln -s moved config; cloche run echo first; mkdir moved; cloche run echo second";
    let (stdout, stderr) = as_user(&site, &[], script);
    assert!(stdout == "second\n" && stderr.contains("a link that leads nowhere"), "{stdout}{stderr}");
}
