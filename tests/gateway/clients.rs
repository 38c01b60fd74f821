//! Real clients, with no settings, through inspection.

use std::process::Command;

use cloche::{Mount, Sandbox, Secret};
use cloche_tests::daemons::{Daemon, on_host};
use cloche_tests::{Server, Site, TOKEN, eventually, sh, skip};

use crate::{boot, python, reasons, with_token_for};

/// Runs a client that fetches `https://api.test/` with `$TOKEN`, and gives nginx's line for it.
async fn seen_by_nginx(site: &Site, script: &str) -> String {
    let _nginx = Daemon::nginx(site, "");
    let sandbox = boot(with_token_for(site).mount(Mount::new(site.path("www"), "/client"))).await;
    assert_eq!((sh(&sandbox, script).await.trim(), reasons(&sandbox)), ("ok", vec![]));
    eventually("nginx's line", || !site.read("access.log").is_empty());
    site.read("access.log").trim().replace(TOKEN, "TOKEN")
}

#[tokio::test]
async fn curl_speaks_the_version_that_it_would_speak_directly() {
    for (flag, version) in
        [("", "2.0"), ("--http1.1", "1.1"), ("--http1.0", "1.0"), ("--no-alpn --tls-max 1.2", "1.1")]
    {
        let script = format!("curl -sS {flag} -H \"Authorization: $TOKEN\" https://api.test/");
        assert_eq!(
            seen_by_nginx(&Site::new("api.test"), &script).await,
            format!("GET / HTTP/{version} 200 TOKEN")
        );
    }
}

#[tokio::test]
async fn openssl_and_strict_python_trust_the_ca() {
    let script = r"printf 'GET / HTTP/1.0\r\nAuthorization: %s\r\n\r\n' $TOKEN | env -i openssl s_client -quiet -verify_return_error -x509_strict -verify_hostname api.test api.test:443 | tail -n 1";
    assert_eq!(seen_by_nginx(&Site::new("api.test"), script).await, "GET / HTTP/1.0 200 TOKEN");
    // These are the flags that Python 3.13 sets by default.
    let script = r#"/usr/bin/python3 -c "import os, ssl, urllib.request as web
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
print(web.urlopen(web.Request('https://api.test/', headers={'Authorization': os.environ['TOKEN']}), context=context).read().decode())""#;
    assert_eq!(seen_by_nginx(&Site::new("api.test"), script).await, "GET / HTTP/1.1 200 TOKEN");
}

#[tokio::test]
async fn python_3_13_trusts_the_ca() {
    let site = Site::new("api.test");
    let found = on_host(
        &site,
        "ls -d ~/.pyenv/versions/3.1[3-9]*/bin/python3 /usr/bin/python3.1[3-9] 2>/dev/null | head -n 1",
    );
    let Some((prefix, _)) = found.rsplit_once("/bin/") else { skip!("this machine has no Python 3.13") };
    let _nginx = Daemon::nginx(&site, "");
    let builder = if prefix == "/usr" {
        with_token_for(&site)
    } else {
        with_token_for(&site).mount(Mount::same_path(prefix))
    };
    let script = format!(
        "{} -c \"import urllib.request as web; print(web.urlopen('https://api.test/').status)\"",
        found.trim()
    );
    assert_eq!(sh(&boot(builder).await, &script).await, "200\n");
}

#[tokio::test]
async fn node_fetches() {
    let script = r#"node -e "fetch('https://api.test/', { headers: { authorization: process.env.TOKEN } }).then(r => r.text()).then(console.log)""#;
    assert!(seen_by_nginx(&Site::new("api.test"), script).await.ends_with("200 TOKEN"));
}

#[tokio::test]
async fn go_fetches() {
    let site = Site::new("api.test");
    site.write("www/fetch.go", include_str!("programs/fetch.go"));
    on_host(&site, "cd www && GOCACHE=$CLOCHE_TEST_TOOLS/go CGO_ENABLED=0 go build fetch.go");
    assert_eq!(seen_by_nginx(&site, "/client/fetch").await, "GET / HTTP/2.0 200 TOKEN");
}

#[tokio::test]
async fn java_fetches_with_its_variable_or_without() {
    for java in ["java", "env -u JAVA_TOOL_OPTIONS java"] {
        let site = Site::new("api.test");
        site.write("www/Fetch.java", include_str!("programs/Fetch.java"));
        assert_eq!(
            seen_by_nginx(&site, &format!("{java} /client/Fetch.java")).await,
            "GET / HTTP/2.0 200 TOKEN"
        );
    }
    let site = Site::new("api.test");
    let sandbox = boot(with_token_for(&site).env("JAVA_TOOL_OPTIONS", "-Xmx99m")).await;
    assert!(sh(&sandbox, "echo $JAVA_TOOL_OPTIONS").await.ends_with("cacerts -Xmx99m\n"));
}

#[tokio::test]
async fn git_clones_under_a_read_only_rule_and_pushes_only_when_that_is_allowed() {
    let server = Server::start_with_http2("git.test");
    server.git(&["branch"]);
    let builder = with_token_for(&server)
        .allow("GET git.test/repo.git/**")
        .allow("POST git.test/repo.git/git-upload-pack");
    let sandbox = boot(builder).await;
    let commit = "git clone -q https://me:$TOKEN@git.test/repo.git work && cd work && head -c 5000000 /dev/urandom >big && git add big &&
        git -c user.name=t -c user.email=t@test commit -qm pushed && ! git push -q origin HEAD:main";
    sh(&sandbox, commit).await;
    assert_eq!(
        sandbox.denials()[0].allowing_flag().unwrap(),
        "--allow 'POST git.test/repo.git/git-receive-pack'"
    );
    sandbox.allow("POST git.test/repo.git/git-receive-pack").await.unwrap();
    sh(&sandbox, "git -C work push -q origin HEAD:main && git clone -q https://me:$TOKEN@git.test/repo.git again && cmp work/big again/big").await;
    assert_eq!(server.git(&["log", "--format=%s", "main"]), "pushed\n");
}

#[tokio::test]
async fn psql_connects_with_tls_and_without() {
    let site = Site::new("db.test");
    // PostgreSQL refuses to run as root.
    let user = if rustix::process::geteuid().is_root() {
        "chown -R nobody . && exec setpriv --reuid=nobody --regid=nogroup --clear-groups"
    } else {
        "exec"
    };
    let programs = on_host(&site, "chmod 600 key.pem; ls -d /usr/lib/postgresql/*/bin | tail -n 1");
    let programs = programs.trim();
    on_host(&site, &format!("{user} {programs}/initdb --no-sync --auth=trust -U tester data"));
    on_host(&site, "echo 'host all all 127.0.0.0/8 trust' >>data/pg_hba.conf");
    let start = format!(
        "{user} {programs}/postgres -D data -h {} -k '' -l -c ssl_cert_file=../cert.pem -c ssl_key_file=../key.pem",
        site.ip
    );
    let _postgres = Daemon::start(&site, 5432, Command::new("sh").args(["-c", &start]));
    eventually("PostgreSQL is ready", || site.read("5432.errors").contains("ready to accept"));

    let sandbox = boot(site.known_to(Sandbox::builder()).inspect(true)).await;
    let query = |mode| {
        format!(
            "{programs}/psql 'host=db.test user=tester dbname=postgres sslmode={mode} sslrootcert=/etc/ssl/certs/cloche.pem' -Atc 'select 6 * 7' 2>&1"
        )
    };
    assert!(sh(&sandbox, &format!("! {}", query("disable"))).await.contains("Connection refused"));
    sandbox.allow("db.test:5432").await.unwrap();
    assert_eq!(sh(&sandbox, &format!("{}; {}", query("disable"), query("verify-full"))).await, "42\n42\n");
}

#[tokio::test]
async fn an_aws_sdk_signs_with_a_placeholder_and_the_server_gets_a_true_signature() {
    let site = Site::new("aws.test");
    let _server = Daemon::python(&site, 443, include_str!("programs/aws_server.py"));
    let with_key = |key| {
        let secrets = [
            ("AWS_ACCESS_KEY_ID", "AKIAMADEUP0123456789"),
            ("AWS_SECRET_ACCESS_KEY", key),
            ("AWS_SESSION_TOKEN", "made-up/session+token="),
        ];
        let secret = |(name, value): (&str, &str)| match Secret::new(name, value).host("aws.test") {
            key if name == "AWS_SECRET_ACCESS_KEY" => key,
            other => other.places([cloche::Place::Headers, cloche::Place::Query]),
        };
        secrets
            .map(secret)
            .into_iter()
            .fold(site.known_to(Sandbox::builder()), |builder, secret| builder.secret(secret))
    };
    let client = include_str!("programs/aws_client.py");
    assert_eq!(
        python(&boot(with_key("made-up/signing+key")).await, client).await,
        "stored\nranges agree\npresigned 200\nsts ok\nkey withheld\n"
    );
    assert_eq!(python(&boot(with_key("another-key")).await, client).await, "SignatureDoesNotMatch\n");
}
