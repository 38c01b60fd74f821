//! Runs code that a model wrote. It calls a local HTTPS server with a token that it cannot read.
//!
//!     TOKEN=made-up example-code 127.0.0.1:8443 ca.pem

use std::net::SocketAddr;
use std::time::Duration;

use cloche::{Code, Sandbox, Secret};

const STEPS: [&str; 2] = [
    r#"
import os, urllib.request
print("the code holds", os.environ["TOKEN"])
headers = {"Authorization": "Bearer " + os.environ["TOKEN"]}
reply = urllib.request.urlopen(urllib.request.Request(os.environ["API"], headers=headers))
"#,
    "reply.status, reply.read().decode().strip()",
];

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, server, ca] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: example-code ADDRESS:PORT CA_FILE".into());
    };
    let server: SocketAddr = server.parse()?;
    let api = format!("api.test:{}", server.port());

    let sandbox = Sandbox::builder()
        .secret(Secret::from_env("TOKEN").host(&api))
        .resolve("api.test", server.ip())
        .upstream_ca(ca)
        .env("API", format!("https://{api}/"))
        .create()
        .await?;

    for step in STEPS {
        let result = sandbox.run_code(Code::python(step).timeout(Duration::from_secs(60))).await?;
        print!("{}", result.stdout);
        if let Some(error) = result.error {
            println!("{}", error.traceback);
        } else if let Some(value) = result.value {
            println!("=> {value}");
        }
    }
    Ok(())
}
