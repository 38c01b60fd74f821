//! OAuth logins: the gateway keeps the tokens, and the guest gets placeholders.

use cloche::{PolicyFile, Reason, Sandbox, Secret, SecretStore};
use cloche_tests::oauth::{ISSUED, grants};
use cloche_tests::{Server, sh};

use crate::{boot, reasons, statuses};

const ENDPOINT: &str = "https://auth.test/oauth/token";
const LOG_IN: &str = "-d grant_type=authorization_code -d code=good-code";
const USE: &str = r#"-H "Authorization: Bearer $(cat /tmp/access)" https://api.test/echo"#;
const REFRESH: &str = "-d grant_type=refresh_token -d refresh_token=$(cat /tmp/refresh)";

struct Provider {
    api: Server,
    auth: Server,
    login: String,
}

impl Provider {
    fn start(login: &str) -> Self {
        let _ = SecretStore::open().unwrap().remove(login);
        Self {
            api: Server::start("api.test", 443),
            auth: Server::start_with_http2("auth.test"),
            login: login.into(),
        }
    }

    async fn sandbox(&self) -> Sandbox {
        let secret = Secret::from_oauth(&self.login, ENDPOINT).host("api.test");
        boot(self.api.known_to(self.auth.known_to(Sandbox::builder())).secret(secret)).await
    }

    /// Also gives the reply, with its headers.
    async fn logged_in(&self) -> (Sandbox, String) {
        let sandbox = self.sandbox().await;
        let keep = r#"for kind in access refresh; do sed -n "s/.*\"${kind}_token\":\"\([^\"]*\).*/\1/p" /tmp/reply >/tmp/$kind; done"#;
        let reply = sh(&sandbox, &format!("curl -si {LOG_IN} {ENDPOINT} | tee /tmp/reply; {keep}")).await;
        (sandbox, reply)
    }

    /// One that has the files of the first.
    async fn beside(&self, first: &Sandbox) -> Sandbox {
        let second = self.sandbox().await;
        for path in ["/tmp/access", "/tmp/refresh"] {
            second.files().write(path, first.files().read(path).await.unwrap()).await.unwrap();
        }
        second
    }

    async fn expect_newest_token_from(&self, sandbox: &Sandbox) {
        let echo = sh(sandbox, &format!("curl -si {USE}")).await;
        let sent = self.api.received().pop().unwrap().headers;
        assert!(sent.contains(&format!("Bearer {ISSUED}access-{}-", grants(&self.auth.path("")))), "{sent}");
        assert!(echo.contains("Bearer cloche_") && !echo.contains(ISSUED), "{echo}");
    }
}

#[tokio::test]
async fn tokens_are_issued_used_refreshed_and_stored_and_the_guest_sees_none() {
    let provider = Provider::start("ISSUED");
    let (sandbox, reply) = provider.logged_in().await;
    assert!(
        reply.contains(r#""expires_in":60,"id_token":"head.claims."#) && !reply.contains(ISSUED),
        "{reply}"
    );
    assert_eq!(sh(&sandbox, "printf $ISSUED").await, sh(&sandbox, "cat /tmp/access").await);
    provider.expect_newest_token_from(&sandbox).await;

    let as_json = r#"--json "{\"grant_type\":\"refresh_token\",\"refresh_token\":\"$(cat /tmp/refresh)\"}""#;
    let chunked = "-H Transfer-Encoding:chunked -H Accept:application/xml -d format=xml";
    let (as_form, chunked) = (format!("{REFRESH} -d scope=form"), format!("{REFRESH} {chunked}"));
    for request in
        [format!("--http2 {as_json}"), format!("--http2 {as_form}"), format!("--http1.1 {chunked}")]
    {
        let reply = sh(&sandbox, &format!("curl -si {request} {ENDPOINT}")).await;
        assert!(
            reply.contains(" 200") && reply.contains("refresh_token") && !reply.contains(ISSUED),
            "{reply}"
        );
        provider.expect_newest_token_from(&sandbox).await;
    }
    let echo = sh(&sandbox, &format!("curl -si {REFRESH} -d scope=echo {ENDPOINT}")).await;
    assert!(echo.contains("refresh_token=cloche_") && !echo.contains(ISSUED), "{echo}");
    assert_eq!(grants(&provider.auth.path("")), 4);

    sandbox.remove_secret("ISSUED").await.unwrap();
    assert_eq!(statuses(&sandbox, USE).await, "403");
    sandbox.add_secret(Secret::from_oauth("ISSUED", ENDPOINT).host("api.test")).await.unwrap();
    provider.expect_newest_token_from(&sandbox).await;

    let later = provider.beside(&sandbox).await;
    drop(sandbox);
    provider.expect_newest_token_from(&later).await;
    SecretStore::open().unwrap().remove("ISSUED").unwrap();
    assert_eq!(statuses(&later, USE).await, "403");
    assert_eq!(statuses(&later, &format!("{LOG_IN} {ENDPOINT}")).await, "403");
    assert_eq!(reasons(&later), [Reason::SecretUnavailable, Reason::ProtocolRule]);
}

#[tokio::test]
async fn a_guest_can_neither_replace_the_login_nor_send_its_refresh_token_elsewhere() {
    let provider = Provider::start("GUARDED");
    let (sandbox, _) = provider.logged_in().await;
    for refused in [
        format!("{LOG_IN} {ENDPOINT}"),
        format!("{LOG_IN} {ENDPOINT}/"),
        format!("{LOG_IN} -G {ENDPOINT}"),
        format!("{REFRESH} {LOG_IN} {ENDPOINT}"),
        format!("{REFRESH} '{ENDPOINT}?grant_type=authorization_code'"),
        format!("-d grant_type=refresh_token -d refresh_token=good-code {ENDPOINT}"),
        format!("{REFRESH} -d scope=$(printf %070000d 0) {ENDPOINT}"),
        USE.replace("api.test", "auth.test"),
    ] {
        assert_eq!(statuses(&sandbox, &refused).await, "403", "{refused}");
    }
    let elsewhere =
        format!(r#"{REFRESH} -H "X-Key: $(cat /tmp/refresh)" https://api.test/ https://auth.test/"#);
    assert_eq!(statuses(&sandbox, &elsewhere).await, "200 200");
    let received = [provider.api.received(), provider.auth.received()].concat();
    assert!(received.len() == 3 && !format!("{received:?}").contains(ISSUED));

    let seven = [ENDPOINT; 7].join(" ");
    assert_eq!(statuses(&sandbox, &format!("{REFRESH} {seven}")).await, "200 200 200 200 200 200 403");
    assert!(sandbox.rotate_secret("GUARDED", "another").await.is_err());
}

#[tokio::test]
async fn sandboxes_take_turns_to_refresh_and_one_that_hangs_up_loses_nothing() {
    let provider = Provider::start("SHARED");
    let (mut first, _) = provider.logged_in().await;
    let (mut second, slowly) = (provider.beside(&first).await, format!("{REFRESH} -d scope=slow {ENDPOINT}"));
    assert_eq!(
        tokio::join!(statuses(&first, &slowly), statuses(&second, &slowly)),
        ("200".into(), "200".into())
    );
    provider.expect_newest_token_from(&first).await;
    provider.expect_newest_token_from(&second).await;

    let begin = async |sandbox: &Sandbox, version: &str| {
        let spent = format!("refresh-{}-", grants(&provider.auth.path("")));
        let request = sandbox.spawn(["sh", "-c", &format!("exec curl {version} {slowly}")]).await.unwrap();
        while !String::from_utf8_lossy(&provider.auth.received().pop().unwrap().body).contains(&spent) {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        request
    };
    let at_once = format!("{REFRESH} {ENDPOINT}");
    for version in ["--http1.1", "--http2"] {
        begin(&first, version).await.control().signal(cloche::Signal(9));
        assert_eq!(statuses(&second, &at_once).await, "200", "{version}");
    }
    let _request = begin(&first, "").await;
    first.close().await.unwrap();
    assert_eq!(statuses(&second, &at_once).await, "200");

    let (_request, store) = (begin(&second, "").await, SecretStore::open().unwrap());
    store.remove("SHARED").unwrap();
    second.close().await.unwrap();
    assert!(!store.list().unwrap().iter().any(|stored| stored.name == "SHARED"));
}

#[tokio::test]
async fn a_reply_that_cannot_be_read_is_withheld() {
    let provider = Provider::start("UNREAD");
    let sandbox = provider.sandbox().await;
    assert_eq!(statuses(&sandbox, &format!("{LOG_IN} -d scope=xml {ENDPOINT}")).await, "403");
    assert_eq!(statuses(&sandbox, r#"-H "X-Key: $UNREAD" https://api.test/"#).await, "403");
    assert_eq!(reasons(&sandbox), [Reason::UnmaskableResponse, Reason::SecretUnavailable]);
    assert_eq!(
        statuses(&sandbox, &format!("-d code=bad {ENDPOINT} --next -s {LOG_IN} {ENDPOINT}")).await,
        "400"
    );
    assert_eq!(statuses(&sandbox, r#"-H "X-Key: $UNREAD" https://api.test/"#).await, "200");
}

#[tokio::test]
async fn a_stored_login_serves_only_its_own_endpoint() {
    let provider = Provider::start("BOUND");
    let second =
        provider.logged_in().await.0.add_secret(Secret::from_oauth("OTHER", ENDPOINT).host("api.test")).await;
    assert!(second.unwrap_err().to_string().contains("already has the login `BOUND`"));
    let create = async |from: &str| {
        let policy = format!("secrets: {{ BOUND: {{ hosts: [api.test], from: {{ {from} }} }} }}");
        let file = PolicyFile::load(provider.api.write("p.yaml", policy))?;
        file.into_builder().create().await.map(drop)
    };
    assert_eq!(create("oauth: 'https://AUTH.test:443/oauth/token'").await, Ok(()));
    for (from, why) in [
        ("oauth: 'https://api.test/oauth/token'", "is a login at another endpoint"),
        ("store: BOUND", "is a login, and has no value"),
        ("oauth: auth.test/oauth/token", "is not the URL of a token endpoint"),
    ] {
        let error = create(from).await.unwrap_err().to_string();
        assert!(error.contains(why) && !error.contains(ISSUED), "{error}");
    }
}
