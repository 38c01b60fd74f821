//! Wraps a stdio MCP server, so that it sees one folder and no network, whatever it is told.
//!
//!     npm install --prefix server @modelcontextprotocol/server-filesystem
//!     example-mcp server notes
//!
//! An MCP client starts this program in place of the server.

use cloche::{Command, Engine, Event, Mount, Sandbox, Workspace};
use tokio::io::AsyncWriteExt;

const SERVER: &str = "/opt/server/node_modules/@modelcontextprotocol/server-filesystem/dist/index.js";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, installed, folder] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: example-mcp NPM_PREFIX FOLDER".into());
    };
    let mut sandbox = Sandbox::builder()
        .engine(Engine::Process)
        .mount(Mount::new(installed, "/opt/server"))
        .workspace(Workspace::read_write(folder))
        .create()
        .await?;

    // The server may use all that it can see: the sandbox is the limit, not its own checks.
    let mut server = sandbox.spawn(Command::new(["node", SERVER, "/"]).stdin_piped()).await?;
    let mut requests = server.stdin().ok_or("stdin is piped")?;
    tokio::spawn(async move { tokio::io::copy(&mut tokio::io::stdin(), &mut requests).await });
    let mut replies = tokio::io::stdout();
    let status = loop {
        match server.next().await? {
            Event::Stdout(bytes) => {
                replies.write_all(&bytes).await?;
                replies.flush().await?;
            }
            Event::Stderr(bytes) => eprint!("{}", String::from_utf8_lossy(&bytes)),
            Event::Exited(status) => break status,
        }
    };

    sandbox.close().await?;
    for change in sandbox.protected_changes() {
        eprintln!("warning: {change}");
    }
    // Returning would wait for the read of stdin.
    std::process::exit(status.code().into())
}
