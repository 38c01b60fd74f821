//! Runs a command beside an HTTPS server for `api.test`, for tests that are not written in Rust.

use std::process::{Command, ExitCode};

use cloche_tests::{Server, TOKEN};

fn main() -> ExitCode {
    let server = Server::start_at("api.test", ([127, 0, 0, 1], 0).into());
    let mut arguments = std::env::args_os().skip(1);
    let mut command = Command::new(arguments.next().expect("usage: with-server COMMAND..."));
    command.args(arguments).env("API_PORT", server.address.port().to_string()).env("API_CA", server.ca());
    let status = command.env("TOKEN", TOKEN).status().expect("the command starts");
    if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
