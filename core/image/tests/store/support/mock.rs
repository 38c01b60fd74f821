//! A registry in plain HTTP on loopback, for what a real one cannot be made to do.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use super::layout::Layout;

pub struct Mock {
    pub address: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Mock {
    /// `answer` gets a whole request, and how many for the same path came before it.
    pub fn start(answer: impl Fn(&str, usize) -> Vec<u8> + Send + Sync + 'static) -> Self {
        let (listener, answer) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(answer));
        let mock = Self { address: listener.local_addr().unwrap().to_string(), requests: Arc::default() };
        let requests = mock.requests.clone();
        std::thread::spawn(move || {
            for mut socket in listener.incoming().flatten() {
                let (answer, requests) = (answer.clone(), requests.clone());
                std::thread::spawn(move || {
                    let Some(request) = receive(&socket) else {
                        return socket.write_all(&reply(400, "", b""));
                    };
                    let mut seen = requests.lock().unwrap();
                    let earlier = seen.iter().filter(|earlier| path(earlier) == path(&request)).count();
                    seen.push(request.clone());
                    drop(seen);
                    socket.write_all(&answer(&request, earlier))
                });
            }
        });
        mock
    }

    pub fn serving(layout: Layout) -> Self {
        Self::start(move |request, _| serve(&layout, request))
    }

    pub fn reference(&self) -> String {
        format!("{}/app:v1", self.address)
    }

    pub fn requests_with(&self, words: &str) -> usize {
        self.requests.lock().unwrap().iter().filter(|request| request.contains(words)).count()
    }
}

pub fn serve(layout: &Layout, request: &str) -> Vec<u8> {
    let name = path(request).rsplit('/').next().unwrap();
    let Some(blob) = layout.blobs.get(if name == "v1" { layout.top_digest() } else { name }) else {
        return reply(404, "", b"");
    };
    match request
        .split_once("range: bytes=")
        .map(|(_, range)| range.split('-').next().unwrap().parse().unwrap())
    {
        Some(start) if start >= blob.len() => reply(416, "", b""),
        Some(start) => reply(206, "", &blob[start..]),
        None => reply(200, "", blob),
    }
}

pub fn reply(status: u16, header: &str, body: &[u8]) -> Vec<u8> {
    let head =
        format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n{header}", body.len());
    [head.trim_end().as_bytes(), b"\r\n\r\n", body].concat()
}

pub fn path(request: &str) -> &str {
    request.split(' ').nth(1).unwrap()
}

/// `None` for a TLS greeting.
fn receive(socket: &TcpStream) -> Option<String> {
    let (mut reader, mut request) = (BufReader::new(socket), String::new());
    reader.fill_buf().ok()?.first().filter(|byte| byte.is_ascii_uppercase())?;
    while !request.ends_with("\r\n\r\n") {
        reader.read_line(&mut request).ok().filter(|length| *length > 0)?;
    }
    let length = request.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    reader.take(length.unwrap_or(0)).read_to_string(&mut request).ok().map(|_| request)
}
