//! A mock HTTP server on loopback. It stands in for AWS, and for an OIDC issuer or a schema registry
//! that has to fail on demand.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::thread::spawn;

use openssl::ssl::SslAcceptor;

use crate::certificates::Authority;

type Answer = dyn Fn(&str) -> (u16, String) + Send;

struct State {
    answer: Box<Answer>,
    requests: Vec<String>,
}

pub struct MockHttpServer {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl MockHttpServer {
    /// `answer` gets each request's whole text, and gives a status and a body. With an authority it speaks HTTPS.
    pub fn start(
        authority: Option<&Authority>,
        answer: impl Fn(&str) -> (u16, String) + Send + 'static,
    ) -> Self {
        Self::with_tls(authority.map(|authority| authority.acceptor(false)), answer)
    }

    pub(crate) fn with_tls(
        tls: Option<SslAcceptor>,
        answer: impl Fn(&str) -> (u16, String) + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { answer: Box::new(answer), requests: Vec::new() }));
        let shared = Arc::downgrade(&state);
        spawn(move || {
            for socket in listener.incoming().map(Result::unwrap) {
                let Some(state) = shared.upgrade() else { return };
                // A client may hang up at any point.
                let _ = match &tls {
                    Some(tls) => tls.accept(socket).ok().and_then(|socket| serve(socket, &state)),
                    None => serve(socket, &state),
                };
            }
        });
        Self { url, state }
    }

    pub fn answer_with(&self, answer: impl Fn(&str) -> (u16, String) + Send + 'static) {
        self.state.lock().unwrap().answer = Box::new(answer);
    }

    pub fn requests(&self) -> Vec<String> {
        self.state.lock().unwrap().requests.clone()
    }
}

fn serve(socket: impl Read + Write, state: &Mutex<State>) -> Option<()> {
    let (mut socket, mut request) = (BufReader::new(socket), String::new());
    while !request.ends_with("\r\n\r\n") {
        socket.read_line(&mut request).ok().filter(|&read| read > 0)?;
    }
    let length =
        request.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    socket.by_ref().take(length.unwrap_or(0)).read_to_string(&mut request).ok()?;
    let mut state = state.lock().unwrap();
    let (status, body) = (state.answer)(&request);
    // Instance metadata repeats the lifetime that was asked for.
    let echoed = request.lines().filter(|line| line.starts_with("x-aws-ec2-metadata-token-ttl"));
    let echoed: String = echoed.map(|line| format!("{line}\r\n")).collect();
    state.requests.push(request);
    let head = format!("{echoed}Connection: close\r\nContent-Length: {}", body.len());
    write!(socket.get_mut(), "HTTP/1.1 {status} Mock\r\n{head}\r\n\r\n{body}").ok()
}
