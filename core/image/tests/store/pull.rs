//! Pulls from a real registry.

use std::sync::{Arc, Mutex};

use cloche_image::Options;
use cloche_protocol::gateway::{Proxies, Proxy, ProxyKind};

use crate::support::layout::{Layout, greeting};
use crate::support::registry::{AUTH, Server, log_in, trusting};
use crate::support::{Scene, assert_fails, read};

fn registry() -> (Scene, Server) {
    let scene = Scene::new();
    let registry = Server::registry(&scene, "");
    log_in(&scene, &registry.address, AUTH);
    (scene, registry)
}

#[test]
fn every_format_is_pulled_and_then_needs_no_registry() {
    let (scene, registry) = registry();
    let steps = Arc::new(Mutex::new(Vec::new()));
    let seen = steps.clone();
    let options =
        Options { progress: Some(Arc::new(move |it| seen.lock().unwrap().push(it))), ..trusting(&scene) };
    let mut references = Vec::new();
    for (name, flags) in [("oci", ""), ("docker", "--format v2s2"), ("zstd", "--dest-compress-format zstd")] {
        let layout = Layout::index(vec![("riscv64", greeting("other")), ("amd64", greeting(name))]);
        references.push(registry.push(&scene, &layout, &format!("team/{name}:v1"), flags));
        assert_eq!(read(&scene.store.get(references.last().unwrap(), &options).unwrap(), "greeting"), name);
    }
    assert!(steps.lock().unwrap().iter().any(|it| it.step == "layer 1 of 1" && Some(it.done) == it.total));
    let foreign = registry.push(&scene, &Layout::index(vec![("riscv64", greeting("other"))]), "foreign", "");
    assert_fails(scene.store.get(&foreign, &options), "built for linux/riscv64");
    assert_fails(scene.store.get(&foreign.replace("foreign", "absent"), &options), "has no such image");
    drop(registry);
    assert_eq!(read(&scene.get(&references[0]).unwrap(), "greeting"), "oci");
    assert_fails(scene.store.pull(&references[0], &options), "cannot reach");
}

#[test]
fn pull_follows_a_tag_that_moved_and_a_digest_does_not_move() {
    let ((scene, registry), old) = (registry(), greeting("old"));
    let (reference, options) = (registry.push(&scene, &old, "app:v1", ""), trusting(&scene));
    scene.store.get(&reference, &options).unwrap();
    registry.push(&scene, &greeting("new"), "app:v1", "");
    assert_eq!(read(&scene.store.get(&reference, &options).unwrap(), "greeting"), "old");
    assert_eq!(read(&scene.store.pull(&reference, &options).unwrap(), "greeting"), "new");
    assert!(scene.store.prune().unwrap() > 0);
    let pinned = format!("{reference}@{}", old.top_digest());
    assert_eq!(read(&scene.store.get(&pinned, &options).unwrap(), "greeting"), "old");
}

#[test]
fn a_layer_damaged_in_the_registry_is_refused() {
    let ((scene, registry), mut layout) = (registry(), greeting("damaged"));
    let (reference, hex) = (registry.push(&scene, &layout, "app", ""), layout.layers[0][7..].to_owned());
    let pull_with = |bytes: &[u8]| {
        scene.write(&format!("registry/docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]), bytes);
        scene.store.pull(&reference, &trusting(&scene))
    };
    let whole = layout.layer(0);
    assert_fails(pull_with(&whole[..40]), "layer 1 of 1: it is truncated");
    assert_fails(pull_with(&vec![0; whole.len()]), "layer 1 of 1: it was altered");
    scene.assert_nothing_is_left();
    pull_with(whole).unwrap();
}

#[test]
fn a_certificate_is_trusted_only_where_it_was_named() {
    let (scene, registry) = registry();
    let reference = registry.push(&scene, &greeting("hello"), "app", "");
    scene.sh("mkdir -p docker/certs.d/other.test; cp cert.pem docker/certs.d/other.test/ca.crt");
    assert!(assert_fails(scene.get(&reference), "is not trusted").hint().contains("--upstream-ca"));
    scene.sh(&format!("mv docker/certs.d/other.test docker/certs.d/{}", registry.address));
    scene.get(&reference).unwrap();
}

#[test]
fn a_clients_certificate_comes_from_certs_d() {
    let scene = Scene::new();
    scene.sh("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=me -keyout me.key -out me.cert");
    let registry = Server::registry(&scene, "clientcas: [me.cert]");
    let pull = || scene.store.pull(&format!("{}/app", registry.address), &trusting(&scene));
    assert!(!pull().unwrap_err().to_string().contains("wants a login"));
    scene.sh(&format!("mkdir -p docker/certs.d/{0}; cp me.* docker/certs.d/{0}", registry.address));
    assert_fails(pull(), "wants a login");
}

#[test]
fn proxies_carry_a_pull_and_are_never_gone_round() {
    let (scene, registry) = registry();
    let reference = registry.push(&scene, &greeting("hello"), "app", "");
    let http = Server::start(
        &scene,
        r"printf 'Listen 127.0.0.1\nPort %s\nBasicAuth me sesame\n' $PORT >proxy.conf; exec tinyproxy -d -c proxy.conf",
    );
    let socks = Server::start(&scene, "exec microsocks -i 127.0.0.1 -p $PORT -u me -P sesame");
    let pull = |proxy: Result<Proxy, String>, except: &[&str]| {
        let except = except.iter().map(|rule| rule.parse().unwrap()).collect();
        let proxies = Proxies { for_http: None, for_others: Some(proxy), except }.into();
        scene.store.pull(&reference, &Options { proxies, ..trusting(&scene) })
    };
    for (kind, server) in
        [(ProxyKind::Http, &http), (ProxyKind::Socks5, &socks), (ProxyKind::Socks5h, &socks)]
    {
        let with = |password: &str| {
            Ok(Proxy {
                kind,
                address: server.address.clone(),
                login: Some(("me".into(), password.to_owned().into())),
            })
        };
        pull(with("sesame"), &[]).unwrap();
        assert!(
            !format!("{:?}", assert_fails(pull(with("barley"), &[]), "another user name")).contains("barley")
        );
        pull(with("barley"), &["127.0.0.1"]).unwrap();
    }
    assert_fails(pull(Err("the proxy has no valid port".into()), &[]), "has no valid port");
}
