//! OpenSSH's own clients, through `cloche ssh`.

use cloche_tests::Home;

#[test]
fn a_client_gets_commands_terminals_and_files() {
    let script = r#"cloche create --name dev -e KIND=own; cloche ssh --config >config; S='ssh -F config'
        cloche ssh dev -- 'echo $KIND $(id -u); echo err >&2; exit 7' 2>/dev/null; echo status $?
        cloche ssh 1000@dev id -u; $S -tt dev.cloche 'test -t 0 && echo $TERM' | tr -d '\r' | grep -c .; echo 'echo from a shell' | $S -T dev.cloche
        head -c 30M /dev/urandom >noise; $S dev.cloche 'sleep 1; cat' <noise | cmp - noise && echo whole
        scp -qF config noise dev.cloche:/tmp/ && scp -qOF config dev.cloche:/tmp/noise back && cmp noise back && echo copied
        eval "$(ssh-agent)" >/dev/null; $S -A dev.cloche 'echo "[$SSH_AUTH_SOCK]"'; ssh-agent -k >/dev/null
        $S -o ExitOnForwardFailure=yes -R 9000:localhost:9000 dev.cloche true 2>/dev/null; echo status $?
        $S nemo@dev.cloche true 2>&1 | cut -c1-42; cloche stop dev; $S dev.cloche true 2>&1 | head -n 1"#;
    let expected = "dev\nown 0\nstatus 7\n1000\n1\nfrom a shell\nwhole\ncopied\n[]\nstatus 255\n\
        cloche: the guest has no user or group `ne\nerror: the sandbox `dev` is not running: it was stopped\n";
    assert_eq!(Home::default().script(script), expected);
}

/// As VS Code does it: a server that outlives the session that started it, reached through a forwarded port.
#[test]
fn an_editor_reaches_its_server_with_no_port_published() {
    let script = r#"cloche create --name dev; cloche ssh --config >config; S='ssh -F config'
        $S dev.cloche 'cd /tmp; echo served >page; nohup python3 -m http.server -b 127.0.0.1 8000 >/dev/null 2>&1 &
            until curl -so /dev/null localhost:8000; do sleep 0.1; done'
        $S -N -D 127.0.0.1:41080 -L $PWD/socket:localhost:8000 dev.cloche & until test -S socket; do sleep 0.05; done
        curl -s --socks5-hostname 127.0.0.1:41080 localhost:8000/page; curl -s --unix-socket socket localhost/page; kill $!
        $S -W localhost:8001 dev.cloche 2>/dev/null; echo status $?; cloche inspect dev | grep ports"#;
    assert_eq!(Home::default().script(script), "dev\nserved\nserved\nstatus 255\n  \"ports\": [],\n");
}
