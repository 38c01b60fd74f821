//! A sandbox that is started again, or copied, may reach just what it could before.

use cloche::{Sandbox, Sandboxes, Secret};
use cloche_tests::{Home, Server, TOKEN, sh};

const PROBE: &str =
    "for path in v1/a admin; do curl -sfo /dev/null https://api.test/$path && echo $path; done; true";
const NARROW: &str = "GET api.test/v1/**";

#[tokio::test]
async fn after_any_changes_a_start_gives_the_same_reach() {
    let server = Server::start("api.test", 443);
    server.write("token", TOKEN);
    let secret = || Secret::from_file("TOKEN", server.path("token")).host("api.test");
    let (mut seed, mut reaches) = (1u64, std::collections::BTreeSet::new());
    let mut draw = |choices: u64| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (seed >> 33) % choices
    };
    let drawn: Vec<Vec<u64>> = (0..20).map(|_| (0..2 + draw(5)).map(|_| draw(7)).collect()).collect();
    for steps in [vec![0, 2], vec![0, 2, 1], vec![2, 0, 1], vec![2, 4, 3, 2]].into_iter().chain(drawn) {
        let builder = server.known_to(Sandbox::builder()).detach(true).name("reach");
        let sandbox = builder.max_age(std::time::Duration::from_secs(120)).create().await.unwrap();
        for step in &steps {
            // What is not there cannot be taken away, and that changes nothing.
            let _ = match step {
                0 => sandbox.allow(NARROW).await,
                1 => sandbox.revoke(NARROW).await,
                2 => sandbox.add_secret(secret()).await,
                3 => sandbox.remove_secret("TOKEN").await,
                4 => sandbox.revoke("api.test").await,
                5 => sandbox.allow("api.test").await,
                _ => sandbox.deny(NARROW).await,
            };
        }
        let before = sh(&sandbox, PROBE).await;
        Sandboxes::kill("reach").await.unwrap();
        let after = sh(&Sandboxes::start("reach").await.unwrap(), PROBE).await;
        Sandboxes::remove("reach").await.unwrap();
        assert_eq!(after, before, "{steps:?}");
        reaches.insert(before);
    }
    assert!(reaches.len() >= 3, "{reaches:?}");
}

#[test]
fn flags_for_a_copy_come_after_its_changes() {
    let (server, home) = (Server::start("api.test", 443), Home::default());
    let (known, secret) = (server.flags().join(" "), "--secret TOKEN@api.test");
    let script = format!(
        "try() {{ echo [$(cloche run --from \"$@\" -- sh -c '{PROBE}' 2>/dev/null)]; }}; keep() {{ cloche snapshot create $1 $1 --disk-only; }}
        cloche create --name a {known}; cloche allow a '{NARROW}'; keep a >/dev/null; try a {secret}
        cloche create --name b {known} --allow '{NARROW}' {secret}; cloche revoke b '{NARROW}'; keep b >/dev/null
        try b; try b --deny '{NARROW}'; try b --allow '{NARROW}'; try b --allow api.test"
    );
    assert_eq!(home.script(&script), "a\n[v1/a]\nb\n[]\n[]\n[v1/a]\n[v1/a admin]\n");
}

#[tokio::test]
async fn a_secret_that_took_a_variables_name_does_not_stop_the_next_start() {
    let builder = Sandbox::builder().env("TOKEN", "old").detach(true).name("renamed");
    let sandbox = builder.max_age(std::time::Duration::from_secs(120)).create().await.unwrap();
    sandbox
        .add_secret(Secret::from_command("TOKEN", ["echo", "made-up-value"]).host("api.test"))
        .await
        .unwrap();
    Sandboxes::stop("renamed").await.unwrap();
    let sandbox = Sandboxes::start("renamed").await.unwrap();
    assert!(sh(&sandbox, "echo $TOKEN").await.starts_with("cloche_"));
    Sandboxes::stop("renamed").await.unwrap();
    Sandboxes::remove("renamed").await.unwrap();
}
