//! The long form of a rule, against real peers: git, GraphQL, MCP and budgets.

use std::process::Command;

use cloche::{ErrorCode, Mount, Reason, Sandbox, SandboxBuilder};
use cloche_tests::daemons::{Daemon, tools};
use cloche_tests::{Server, Site, sh};

use crate::{boot, python, reasons, statuses, with_token_for};

fn details(sandbox: &Sandbox) -> Vec<String> {
    sandbox.denials().into_iter().map(|denial| denial.detail.unwrap_or_default()).collect()
}

fn node_server() -> Command {
    let mut node = Command::new("/usr/bin/node");
    node.env("NODE_PATH", tools().join("protocols/node_modules"));
    node
}

fn with_clients(site: &Site) -> SandboxBuilder {
    let modules = Mount::new(tools().join("protocols/node_modules"), "/node_modules");
    site.known_to(Sandbox::builder()).mount(modules).env("NODE_PATH", "/node_modules")
}

async fn node(sandbox: &Sandbox, script: &str, argument: &str) -> String {
    let command = cloche::Command::new(["/usr/bin/node", "-e", script, argument]);
    let output = sandbox.exec(command.timeout(std::time::Duration::from_secs(120))).await.unwrap();
    assert!(
        output.status.success(),
        "{}{}{:?}",
        output.stdout_text(),
        output.stderr_text(),
        sandbox.denials()
    );
    output.stdout_text()
}

#[tokio::test]
async fn git_pushes_only_to_the_named_refs_and_deletes_none() {
    for server in [Server::start_with_http2("git.test"), Server::start("git.test", 443)] {
        server.git(&["branch"]);
        let sandbox = boot(with_token_for(&server).allow("{rule: git.test/repo.git, git: {}}")).await;
        // Above 1 MiB, git first tries its credentials, and then sends no length.
        let commit = "git clone -q https://me:$TOKEN@git.test/repo.git work && cd work && head -c 3000000 /dev/urandom >big &&
            git add big && git -c user.name=t -c user.email=t@test commit -qm pushed && ! git push -q origin HEAD:agent/a";
        sh(&sandbox, commit).await;
        sandbox.allow("{rule: git.test/repo.git, git: {push: [refs/heads/agent/*]}}").await.unwrap();
        let pushes = "cd work && ! git push -q origin HEAD:main && git push -q origin HEAD:refs/heads/agent/a &&
            ! git push -q origin HEAD:refs/heads/agent/b HEAD:refs/tags/v1 && ! git push -q origin :agent/a &&
            git push -q origin HEAD:refs/heads/agent/c && git clone -qb agent/a https://me:$TOKEN@git.test/repo.git again && cmp big again/big";
        sh(&sandbox, pushes).await;
        assert_eq!(
            server.git(&["for-each-ref", "--format=%(refname)"]),
            "refs/heads/agent/a\nrefs/heads/agent/c\n"
        );
        assert_eq!(
            details(&sandbox),
            [
                "git push",
                "git push refs/heads/main",
                "git push refs/tags/v1",
                "git delete refs/heads/agent/a"
            ]
        );
        let others = "https://git.test/repo.git/config 'https://git.test/repo.git/a/info/refs?service=git-upload-pack' \
            'https://git.test/other.git/info/refs?service=git-upload-pack'";
        assert_eq!(statuses(&sandbox, others).await, "403 403 403");
        // Its short form names each rule that has it.
        sandbox.revoke("git.test/repo.git").await.unwrap();
        sh(&sandbox, "! git -C work fetch -q").await;
    }
}

#[tokio::test]
async fn a_graphql_server_runs_only_the_named_operations_and_fields() {
    let (site, client) = (Site::new("api.test"), include_str!("programs/graphql_client.js"));
    let script = include_str!("programs/graphql_server.js");
    let _server = Daemon::start(&site, 443, node_server().args(["-e", script, &site.ip.to_string()]));
    let builder = with_clients(&site)
        .allow("{rule: api.test/graphql, graphql: {fields: [issue]}}")
        .allow("{rule: POST api.test/graphql, graphql: {operations: [mutation], fields: [comment]}}");
    let sandbox = boot(builder).await;
    let allowed = "{\"title\":\"issue\"}\n{\"issue\":\"issue\"}\n{\"comment\":\"comment\"}\n";
    assert_eq!(node(&sandbox, client, "").await, format!("{allowed}403\n403\n403\n"));
    assert_eq!(site.read("ran"), "issue issue comment ");
    assert_eq!(details(&sandbox), ["graphql mutation drop", "graphql query keys"]);

    let large = r#"printf '{"query": "{issue}", "variables": {"a": "%01100000d"}}' 0 >large"#;
    sh(&sandbox, large).await;
    let post = |more: &str| format!("-H content-type:application/json https://api.test/graphql {more}");
    assert_eq!(statuses(&sandbox, &post("-d @large")).await, "403");
    assert_eq!(statuses(&sandbox, &post("-d '{\"query\": \"{issue\"}'")).await, "403");
    assert_eq!(reasons(&sandbox)[2..], [Reason::LimitReached, Reason::ProtocolRule]);

    sandbox.allow("{rule: api.test/graphql, graphql: {operations: [query, mutation]}}").await.unwrap();
    assert_eq!(
        statuses(&sandbox, &post("-H transfer-encoding:chunked -d '{\"query\": \"{keys}\"}'")).await,
        "200"
    );
    // This server takes no batch, and says so itself.
    let rest = "{\"comment\":\"drop\"}\n{\"issue\":\"issue\",\"keys\":\"keys\"}\n400\n";
    assert_eq!(node(&sandbox, client, "").await, format!("{allowed}{rest}"));
}

#[tokio::test]
async fn an_mcp_client_sees_and_calls_only_the_named_tools() {
    let (site, client) = (Site::new("mcp.test"), include_str!("programs/mcp_client.js"));
    let everything =
        tools().join("protocols/node_modules/@modelcontextprotocol/server-everything/dist/index.js");
    let _servers = [("streamableHttp", 3001), ("sse", 3002)].map(|(transport, port): (_, u16)| {
        Daemon::start(
            &site,
            port,
            node_server().arg(&everything).arg(transport).env("PORT", port.to_string()),
        )
    });
    let _front = Daemon::nginx(
        &site,
        "location /mcp { proxy_pass http://127.0.0.1:3001; proxy_http_version 1.1; proxy_buffering off; gzip on; gzip_types *; }",
    );
    for (place, url) in
        [("mcp.test/mcp", "https://mcp.test/mcp"), ("mcp.test:3002/*", "http://mcp.test:3002/sse")]
    {
        let sandbox =
            boot(with_clients(&site).allow(format!("{{rule: '{place}', mcp: {{tools: [echo, get-s*]}}}}")))
                .await;
        assert_eq!(
            node(&sandbox, client, url).await,
            "echo,get-structured-content,get-sum\nEcho: hi\ndenied denied ok\n"
        );
        assert_eq!(details(&sandbox), ["mcp tools/call get-env", "mcp resources/list"]);
        sandbox.allow(format!("{{rule: '{place}', mcp: {{methods: ['*'], tools: ['*']}}}}")).await.unwrap();
        assert_eq!(node(&sandbox, client, url).await, "all\nEcho: hi\nok ok ok\n");
    }
}

#[tokio::test]
async fn a_budget_counts_requests_and_bytes_and_spares_what_is_free() {
    for server in [Server::start_with_http2("api.test"), Server::start("api.test", 443)] {
        let builder = (server.known_to(Sandbox::builder()).allow("api.test/free"))
            .allow("{rule: GET api.test/*, limit: {requests: 2, per: 1h}}")
            .allow("{rule: POST api.test/*, limit: {upload: 100K}}");
        let sandbox = boot(builder).await;
        assert_eq!(
            statuses(&sandbox, "'https://api.test/{free,a,free,b,c,free}'").await,
            "200 200 200 200 403 200"
        );
        sandbox.deny("other.test").await.unwrap();
        assert_eq!(statuses(&sandbox, "https://api.test/a").await, "403");

        sh(&sandbox, "head -c 40000 /dev/zero >part").await;
        assert_eq!(statuses(&sandbox, "--data-binary @part 'https://api.test/{a,b,c}'").await, "200 200 403");
        let unstated = "-X POST -T - https://api.test/a";
        assert_eq!(statuses(&sandbox, &format!("{unstated} </etc/hosts")).await, "200");
        assert_ne!(statuses(&sandbox, &format!("{unstated} <part")).await, "200");
        assert_eq!(server.received().iter().filter(|request| request.body.len() > 30_000).count(), 2);
        assert!(reasons(&sandbox).iter().all(|reason| *reason == Reason::BudgetSpent));
        assert!(details(&sandbox).last().unwrap().starts_with("the upload of {rule: POST api.test/*,"));

        sandbox.revoke("GET api.test/*").await.unwrap();
        sandbox.allow("{rule: GET api.test/*, limit: {requests: 2, per: 1h}}").await.unwrap();
        assert_eq!(statuses(&sandbox, "https://api.test/a").await, "200");
        let refused = sandbox.deny("{rule: api.test, limit: {requests: 1}}").await.unwrap_err();
        assert_eq!(refused.code(), ErrorCode::InvalidRule);
    }
}

#[tokio::test]
async fn a_rule_that_expires_ends_its_streams_and_its_dials() {
    let site = Site::new("api.test");
    let _server = Daemon::python(&site, 443, include_str!("programs/slow_server.py"));
    let sandbox = boot(site.known_to(Sandbox::builder())).await;
    sandbox.allow("{rule: api.test, limit: {expires: 5s}}").await.unwrap();
    // The server never ends this stream.
    let script = "import urllib.request\nreply = urllib.request.urlopen('https://api.test/events')\nprint(reply.read1())\n\
        try: reply.read()\nexcept Exception: print('cut')";
    assert_eq!(python(&sandbox, script).await, "b'data: 1\\n\\n'\ncut\n");
    drop(_server);
    // With no server, a dial would be refused and not explained.
    assert_eq!(statuses(&sandbox, "https://api.test/next").await, "403");
    assert_eq!(reasons(&sandbox), [Reason::BudgetSpent]);
}

#[tokio::test]
async fn a_rule_counts_on_no_header_that_the_server_will_not_get() {
    let server = Server::start("api.test", 443);
    let sandbox =
        boot(server.known_to(Sandbox::builder()).allow("{rule: api.test/graphql, graphql: {}}")).await;
    let query = r#"--http1.1 --json '{"query": "{ a }"}' https://api.test/graphql"#;
    assert_eq!(statuses(&sandbox, &format!("-H 'Connection: content-type' {query}")).await, "403");
    assert_eq!(statuses(&sandbox, query).await, "200");
}
