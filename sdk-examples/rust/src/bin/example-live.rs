//! Narrows a running sandbox between two steps of a job, and follows the gateway's decisions.
//!
//!     example-live 127.0.0.1 ca.pem

use std::net::IpAddr;

use cloche::Sandbox;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, address, ca] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: example-live ADDRESS CA_FILE".into());
    };
    let builder = Sandbox::builder().resolve("api.test", address.parse::<IpAddr>()?).upstream_ca(ca);
    let mut sandbox = builder.create().await?;
    let mut decisions = sandbox.decisions();
    let download = ["curl", "-sS", "https://api.test/packages/a"];

    sandbox.allow("GET api.test/packages/**").await?;
    sandbox.exec(download).await?;
    sandbox.revoke("GET api.test/packages/**").await?;
    sandbox.exec(download).await?;

    sandbox.close().await?;
    while let Some(decision) = decisions.next().await {
        println!("{:?} {}{}", decision.decision, decision.host, decision.path.unwrap_or_default());
    }
    Ok(())
}
