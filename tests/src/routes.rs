//! The paths of a [`Server`](crate::Server).
//!
//! `/echo` repeats the request's headers, `/repeat…` its target and body, and `/mirror` streams its
//! body back. `/noise/N` is N bytes, `/gzip` claims to be compressed, `/part` to be a part,
//! `/headers/N` has N headers, `/close` ends the connection, `/to/URL` redirects, `/401` is that,
//! and so is `/whoami` without the token; `/repo.git` is a git repository that takes pushes.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use bytes::Bytes;
use http_body_util::Full;
use hyper::Response;
use hyper::http::request::Parts;

use crate::Received;

pub fn respond(head: &Parts, request: Received, root: &Path) -> Response<Full<Bytes>> {
    let (reply, authorization) = (Response::builder(), head.headers.get("authorization"));
    let response = match head.uri.path() {
        "/echo" => reply.header("x-echo", authorization.unwrap()).body(request.headers.into()),
        "/gzip" => reply.header("content-encoding", "gzip").body(request.headers.into()),
        "/part" => reply.status(206).body(request.headers.into()),
        path if path.starts_with("/headers/") => (0..path[9..].parse().unwrap())
            .fold(reply, |reply, n: u32| reply.header(format!("x-{n}"), n))
            .body("ok\n".into()),
        "/whoami" if authorization.is_some_and(|value| *value == format!("Bearer {}", crate::TOKEN)) => {
            reply.body("ok\n".into())
        }
        "/401" | "/whoami" => reply.status(401).body("".into()),
        path if path.starts_with("/to/") => reply.status(307).header("location", &path[4..]).body("".into()),
        path if path.starts_with("/repeat") => {
            reply.body([request.target.as_bytes(), b" ", &request.body].concat().into())
        }
        "/close" => reply.header("connection", "close").body("ok\n".into()),
        path if path.starts_with("/noise/") => reply.body(crate::noise(path[7..].parse().unwrap()).into()),
        path if path.starts_with("/repo.git/") && authorization.is_some() => {
            return git_backend(head, &request.body, root);
        }
        path if path.starts_with("/repo.git/") => {
            reply.status(401).header("www-authenticate", "Basic").body("".into())
        }
        _ => reply.body("ok\n".into()),
    };
    response.unwrap()
}

fn git_backend(head: &Parts, body: &[u8], root: &Path) -> Response<Full<Bytes>> {
    let content_type = head.headers.get("content-type").map_or("", |value| value.to_str().unwrap());
    let mut backend = Command::new("git");
    backend.arg("http-backend").env("GIT_PROJECT_ROOT", root).stdin(Stdio::piped()).stdout(Stdio::piped());
    backend.envs([("GIT_HTTP_EXPORT_ALL", "1"), ("REMOTE_USER", "tester"), ("CONTENT_TYPE", content_type)]);
    backend.envs([("REQUEST_METHOD", head.method.as_str()), ("PATH_INFO", head.uri.path())]);
    let mut backend = backend.env("QUERY_STRING", head.uri.query().unwrap_or_default()).spawn().unwrap();
    backend.stdin.take().unwrap().write_all(body).unwrap();
    let output = backend.wait_with_output().unwrap().stdout;
    let end = memchr::memmem::find(&output, b"\r\n\r\n").unwrap();
    let headers = str::from_utf8(&output[..end]).unwrap().lines().filter_map(|line| line.split_once(": "));
    let reply = headers.fold(Response::builder(), |reply, (name, value)| reply.header(name, value));
    reply.body(output[end + 4..].to_vec().into()).unwrap()
}
