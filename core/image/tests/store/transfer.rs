//! Servers that fail, lie or stand in for another.

use std::net::{Shutdown, TcpListener, TcpStream};

use crate::support::layout::{Layout, digest, greeting};
use crate::support::mock::{Mock, reply, serve};
use crate::support::registry::{AUTH, Server, log_in, trusting};
use crate::support::tar::tar;
use crate::support::{Scene, assert_fails, noise, read};

#[test]
fn failures_that_pass_are_tried_again_from_where_they_broke_off() {
    for knows_ranges in [true, false] {
        let (scene, layout) =
            (Scene::new(), Layout::of(&[tar().file("a", noise(99_000)).file("b", "b").end()]));
        let mock = Mock::start(move |request, earlier| match earlier {
            0 if request.contains("manifests") => reply(429, "retry-after: 0", b""),
            0 => serve(&layout, request).split_last_chunk::<50>().unwrap().0.into(),
            _ => serve(&layout, &request.replace("range", if knows_ranges { "range" } else { "ignored" })),
        });
        assert_eq!(read(&scene.get(&mock.reference()).unwrap(), "b"), "b");
        assert_eq!(mock.requests_with("range: bytes="), 1);
    }
}

#[test]
fn a_failure_that_lasts_is_reported_in_printable_words() {
    let (scene, mock) =
        (Scene::new(), Mock::start(|_, _| reply(503, "", br#"{"errors": [{"message": "down\u001b"}]}"#)));
    assert_fails(scene.get(&mock.reference()), "status 503 (down\\u{1b})");
    assert_eq!(mock.requests_with("GET"), 4);
}

#[test]
fn a_registry_that_has_answered_in_tls_is_never_asked_in_plain_text() {
    let scene = Scene::new();
    let layers: Vec<_> = (0..9).map(|index| tar().file("last", index.to_string()).end()).collect();
    let registry = Server::registry(&scene, "");
    registry.push(&scene, &Layout::of(&layers), "app:v1", "");
    // A tunnel that notes how each connection begins, and drops the second.
    let tunnel = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, behind, (note, first_bytes)) =
        (tunnel.local_addr().unwrap().to_string(), registry.address.clone(), std::sync::mpsc::channel());
    std::thread::spawn(move || {
        for (number, client) in tunnel.incoming().flatten().enumerate() {
            let mut first = [0];
            client.peek(&mut first).unwrap();
            note.send(first[0]).unwrap();
            if number == 1 {
                client.shutdown(Shutdown::Write).unwrap();
                continue;
            }
            let server = TcpStream::connect(&behind).unwrap();
            for (mut from, mut to) in
                [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)]
            {
                std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            }
        }
    });
    log_in(&scene, &address, AUTH);
    let image = scene.store_with(&[]).get(&format!("{address}/app:v1"), &trusting(&scene));
    assert_eq!(read(&image.unwrap(), "last"), "8");
    let first_bytes: Vec<_> = first_bytes.try_iter().collect();
    assert!(first_bytes.len() > 1 && first_bytes.iter().all(|byte| *byte == 0x16), "{first_bytes:?}");
}

#[test]
fn many_layers_are_applied_in_order() {
    let layers: Vec<_> = (0..9).map(|index| tar().file("last", index.to_string()).end()).collect();
    let (scene, mock) = (Scene::new(), Mock::serving(Layout::of(&layers)));
    assert_eq!(read(&scene.get(&mock.reference()).unwrap(), "last"), "8");
}

#[test]
fn answers_that_are_no_image_are_refused() {
    let scene = Scene::new();
    let manifest = greeting("hello").blobs[greeting("hello").top_digest()].clone();
    for (answer, words) in [
        (reply(200, "", &vec![b' '; 5 << 20]), "is over 4 MiB"),
        (reply(200, "", b"<html>"), "its manifest is not valid"),
        (reply(200, "", br#"{"schemaVersion": 1}"#), "neither OCI nor"),
        (
            reply(200, &format!("docker-content-digest: {}", digest(b"")), &manifest),
            "its manifest: it was altered",
        ),
        (reply(302, "location: /again", b""), "redirects more than 10 times"),
        (reply(302, "location: file:///etc/passwd", b""), "sent a redirect to an address"),
    ] {
        assert_fails(scene.get(&Mock::start(move |_, _| answer.clone()).reference()), words);
    }
    let liar = Mock::start(move |_, _| reply(200, "", &manifest));
    assert_fails(scene.get(&format!("{}@{}", liar.reference(), digest(b""))), "its manifest: it was altered");
    scene.assert_nothing_is_left();
}

#[test]
fn mirrors_come_first_and_do_not_see_the_registrys_login() {
    let (scene, registry) = (Scene::new(), Mock::serving(greeting("origin")));
    let (closed, mirror) =
        (Mock::start(|_, _| reply(401, "www-authenticate: Basic", b"")), Mock::serving(greeting("mirror")));
    log_in(&scene, &registry.address, AUTH);
    let pull = |mirrors: &[&Mock]| {
        let list: Vec<_> =
            mirrors.iter().map(|it| format!("{}=http://{}/cache", registry.address, it.address)).collect();
        let store = scene.store_with(&[("CLOCHE_REGISTRY_MIRRORS", &list.join(","))]);
        read(&store.pull(&registry.reference(), &Default::default()).unwrap(), "greeting")
    };
    assert_eq!((pull(&[&closed, &mirror]), registry.requests_with("")), ("mirror".into(), 0));
    assert_eq!(mirror.requests_with("/v2/cache/app/"), 3);
    assert_eq!((pull(&[&closed]), closed.requests_with(AUTH)), ("origin".into(), 0));
}
