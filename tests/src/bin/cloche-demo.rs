//! `make demo`: a guest uses a token that it cannot read, and reaches nothing else.

use std::process::{ExitCode, Stdio};

use cloche_tests::{Server, TOKEN, decisions, run};

fn main() -> ExitCode {
    let server = Server::start_at("api.test", ([127, 0, 0, 1], 0).into());
    let log = server.ca().with_file_name("decisions.jsonl");
    let flags = [server.secret_flags(), vec!["--log".into(), log.display().to_string()]].concat();
    let script = format!(
        "\n    echo \"the guest holds: $TOKEN\"\n    curl -sS -H \"Authorization: Bearer $TOKEN\" {}/\n    \
         curl -sS https://elsewhere.test/",
        server.url()
    );

    println!("\nAn HTTPS server for api.test listens on {}. On the host, TOKEN={TOKEN}\n", server.address);
    let shown: Vec<_> = flags.chunks(2).map(|flag| flag.join(" ")).collect();
    println!("$ cloche run {} -- sh -c '{script}'\n", shown.join(" \\\n    "));
    let ran = run(&flags, &script).stdout(Stdio::inherit()).stderr(Stdio::inherit()).status();
    if !ran.is_ok_and(|status| status.success()) {
        return ExitCode::FAILURE;
    }

    let received = server.received();
    let credential =
        received.iter().flat_map(|request| request.headers.lines()).find(|line| line.contains(TOKEN));
    println!("\nThe server saw:\n    {}", credential.unwrap_or("no token"));
    println!("\nThe decision log says:\n    {}", decisions(&log).join("\n    "));
    if credential.is_some() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
