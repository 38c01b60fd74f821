//! Calls a local HTTPS server with a token that the guest cannot read.
//!
//!     TOKEN=made-up example-secret 127.0.0.1:8443 ca.pem

use std::net::SocketAddr;

use cloche::{Sandbox, Secret};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, server, ca] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: example-secret ADDRESS:PORT CA_FILE".into());
    };
    let server: SocketAddr = server.parse()?;
    let api = format!("api.test:{}", server.port());

    let sandbox = Sandbox::builder()
        .secret(Secret::from_env("TOKEN").host(&api))
        .resolve("api.test", server.ip())
        .upstream_ca(ca)
        .env("API", &api)
        .create()
        .await?;

    let script = r#"echo "the guest holds $TOKEN"
        curl -sS -H "Authorization: Bearer $TOKEN" "https://$API/"
        curl -s -o /dev/null http://elsewhere.test/"#;
    print!("{}", sandbox.exec(["sh", "-c", script]).await?.stdout_text());
    for denial in sandbox.denials() {
        println!("denied {denial}");
    }
    Ok(())
}
