//! Docker's logins, and who gets to see them.

use crate::support::layout::greeting;
use crate::support::mock::{Mock, path, reply, serve};
use crate::support::registry::{AUTH, Server, log_in, trusting};
use crate::support::{Scene, assert_fails};

/// A registry that wants the token `granted`, and the server that gives it for requests with these words.
fn with_tokens(wanted: &'static str) -> (Mock, Mock) {
    let tokens = Mock::start(move |request, _| match request.contains(wanted) {
        true => reply(200, "", br#"{"token": "", "access_token": "granted"}"#),
        false => reply(401, "", b""),
    });
    let challenge =
        format!(r#"www-authenticate: Bearer realm="http://{}/token",service="mock""#, tokens.address);
    let registry = Mock::start(move |request, _| match request.contains("Bearer granted") {
        true => serve(&greeting("hello"), request),
        false => reply(401, &challenge, b""),
    });
    (registry, tokens)
}

#[test]
fn a_password_from_the_file_or_from_a_helper() {
    let scene = Scene::new();
    let registry = Server::registry(&scene, "");
    let (reference, address) = (registry.push(&scene, &greeting("hello"), "app", ""), &registry.address);
    let pull = || scene.store.pull(&reference, &trusting(&scene));
    assert!(assert_fails(pull(), "wants a login").hint().contains("docker login"));
    log_in(&scene, "other.test", AUTH);
    assert_fails(pull(), "wants a login");
    log_in(&scene, address, "Z2FyZGVuZXI6d2VlZA==");
    assert_fails(pull(), "refused the login");
    scene.assert_nothing_is_left();
    log_in(&scene, &format!("https://{address}/v1/"), AUTH);
    pull().unwrap();

    let answer = r#"{"Username": "gardener", "Secret": "marigold"}"#;
    scene.write("good", format!("#!/bin/sh\n[ \"$1 $(cat)\" = 'get {address}' ] && echo '{answer}'"));
    scene.write("bad", "#!/bin/sh\necho marigold; exit 3");
    scene.sh("install good docker-credential-good; install bad docker-credential-bad");
    let pull_with = |settings: &str| {
        scene.write("docker/config.json", settings);
        pull()
    };
    pull_with(r#"{"credsStore": "good"}"#).unwrap();
    pull_with(&format!(r#"{{"credsStore": "bad", "credHelpers": {{"{address}": "good"}}}}"#)).unwrap();
    for (settings, words) in [
        (r#"{"credsStore": "bad"}"#, "`docker-credential-bad` ended with exit status: 3"),
        (r#"{"credsStore": "absent"}"#, "could not be run"),
        (r#"{"auths": "marigold"}"#, "is not valid at line 1"),
    ] {
        assert!(!format!("{:?}", assert_fails(pull_with(settings), words)).contains("marigold"));
    }
}

#[test]
fn a_public_image_needs_no_login_even_if_the_helper_is_broken() {
    let (scene, (registry, tokens)) =
        (Scene::new(), with_tokens("?service=mock&scope=repository%3Aapp%3Apull "));
    scene.write("docker/config.json", r#"{"credsStore": "absent"}"#);
    scene.get(&registry.reference()).unwrap();
    assert_eq!(tokens.requests_with(""), 1);
}

#[test]
fn a_token_for_a_password_or_for_an_identity_token() {
    for (wanted, field, right) in
        [(AUTH, "auth", AUTH), ("refresh_token=foxglove", "identitytoken", "foxglove")]
    {
        let (scene, (registry, _tokens)) = (Scene::new(), with_tokens(wanted));
        let get_with = |value: &str| {
            let settings = format!(r#"{{"auths": {{"{}": {{"{field}": "{value}"}}}}}}"#, registry.address);
            scene.write("docker/config.json", settings);
            scene.get(&registry.reference())
        };
        assert_fails(get_with("YTpi"), "refused the login");
        get_with(right).unwrap();
        assert_eq!(registry.requests_with(right), 0);
    }
}

#[test]
fn a_redirect_carries_the_login_only_to_the_same_server() {
    let (scene, storage) = (Scene::new(), Mock::serving(greeting("hello")));
    let elsewhere = storage.address.clone();
    let registry = Mock::start(move |request, _| match path(request) {
        _ if !request.contains(AUTH) => reply(401, "www-authenticate: Basic", b""),
        path if path.starts_with("/v2/") => reply(307, &format!("location: /moved{path}"), b""),
        path => reply(302, &format!("location: http://{elsewhere}{path}"), b""),
    });
    log_in(&scene, &registry.address, AUTH);
    scene.get(&registry.reference()).unwrap();
    assert_eq!((storage.requests_with("GET"), storage.requests_with("authorization")), (3, 0));
}

#[test]
fn a_server_reached_by_a_redirect_cannot_ask_for_the_login() {
    let (scene, (other, tokens)) = (Scene::new(), with_tokens(""));
    let location = format!("location: http://{}/", other.address);
    let registry = Mock::start(move |_, _| reply(307, &location, b""));
    log_in(&scene, &registry.address, AUTH);
    assert_fails(scene.get(&registry.reference()), "status 401");
    assert_eq!(tokens.requests_with(""), 0);
}
