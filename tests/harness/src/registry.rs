//! Schema registries: a mock that fails on demand, and real Apicurio.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::background::BackgroundProcess;
use crate::certificates::Authority;
use crate::environment::{free_port, installed};
use crate::http_server::MockHttpServer;
use crate::wait::wait_until;
use crate::web::{http, http_with_json};

/// An Avro record whose fields are these names, each of the type `long`. Those that end in `?` have the default 0.
pub fn avro_record(fields: &[&str]) -> String {
    let field = |name: &&str| match name.strip_suffix('?') {
        Some(name) => json!({ "name": name, "type": "long", "default": 0 }),
        None => json!({ "name": name, "type": "long" }),
    };
    json!({ "type": "record", "name": "Event", "fields": fields.iter().map(field).collect::<Value>() }).to_string()
}

/// A key or value in the wire format, whose body is these Avro longs. Each must be from 0 to 63.
pub fn avro_longs(schema_id: u32, longs: &[u8]) -> Vec<u8> {
    [0].into_iter()
        .chain(schema_id.to_be_bytes())
        .chain(longs.iter().map(|long| long * 2))
        .collect()
}

#[derive(Default)]
struct State {
    /// Each schema's subject and its answer. The id is one more than the index.
    schemas: Vec<(String, Value)>,
    is_down: bool,
    /// A line that each request must have.
    login: Option<String>,
}

pub struct MockRegistry {
    server: MockHttpServer,
    state: Arc<Mutex<State>>,
}

impl MockRegistry {
    pub fn start() -> Self {
        Self::around(MockHttpServer::start(None, |_| (503, String::new())))
    }

    /// It speaks HTTPS, and demands a client certificate from the same authority.
    pub fn with_tls(authority: &Authority) -> Self {
        Self::around(MockHttpServer::with_tls(Some(authority.acceptor(true)), |_| {
            (503, String::new())
        }))
    }

    fn around(server: MockHttpServer) -> Self {
        let state = Arc::<Mutex<State>>::default();
        let shared = Arc::clone(&state);
        server.answer_with(move |request| shared.lock().unwrap().answer(request));
        Self { server, state }
    }

    pub fn url(&self) -> &str {
        &self.server.url
    }

    /// Adds a version to the subject, and gives the schema's id.
    pub fn register(&self, subject: &str, schema_type: &str, schema: &str) -> u32 {
        let schemas = &mut self.state.lock().unwrap().schemas;
        let (id, version) =
            (schemas.len() + 1, schemas.iter().filter(|it| it.0 == subject).count() + 1);
        let answer =
            json!({ "id": id, "version": version, "schemaType": schema_type, "schema": schema });
        schemas.push((subject.into(), answer));
        id as u32
    }

    pub fn set_down(&self, is_down: bool) {
        self.state.lock().unwrap().is_down = is_down;
    }

    pub fn require_authorization(&self, value: &str) {
        self.state.lock().unwrap().login = Some(format!("authorization: {value}"));
    }

    pub fn requests(&self) -> Vec<String> {
        self.server.requests()
    }
}

impl State {
    fn answer(&self, request: &str) -> (u16, String) {
        assert!(request.starts_with("GET "), "walpost must only read: {request}");
        if self.is_down {
            return (503, String::new());
        } else if self.login.as_ref().is_some_and(|login| request.lines().all(|line| line != login))
        {
            // Some proxies repeat the request.
            return (401, request.into());
        }
        let path: Vec<_> = request.split(' ').nth(1).unwrap().split('/').collect();
        let is_wanted = |(own, answer): &&(String, Value)| match path[1..] {
            ["subjects", subject, "versions", "latest"] => own == subject,
            ["subjects", subject, "versions", version] => {
                own == subject && answer["version"].as_u64() == version.parse().ok()
            }
            ["schemas", "ids", id] => answer["id"].as_u64() == id.parse().ok(),
            _ => false,
        };
        match self.schemas.iter().rfind(is_wanted) {
            Some((_, answer)) => (200, answer.to_string()),
            None => (404, json!({ "error_code": 40401 }).to_string()),
        }
    }
}

pub struct Apicurio {
    pub process: BackgroundProcess,
    port: u16,
    _directory: TempDir,
}

impl Apicurio {
    const API: &str = "/apis/ccompat/v6";

    pub fn start() -> Self {
        let (directory, port) = (tempfile::tempdir().unwrap(), free_port());
        let jar = installed("WALPOST_TEST_APICURIO").display().to_string();
        let port_option = format!("-Dquarkus.http.port={port}");
        let command = [
            "java",
            "-Xmx256m",
            "-XX:TieredStopAtLevel=1",
            "-Dquarkus.http.host=127.0.0.1",
            &port_option,
            "-jar",
            &jar,
        ];
        let process =
            BackgroundProcess::spawn(&directory.path().join("log"), &command.map(String::from));
        let subjects = format!("{}/subjects", Self::API);
        wait_until("Apicurio is up", || matches!(http(port, "GET", &subjects), Some((200, _))));
        Self { process, port, _directory: directory }
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}{}", self.port, Self::API)
    }

    /// Adds a version to the subject, and gives the schema's id. Each reference is to the first version of the subject
    /// of its name.
    pub fn register(
        &self,
        subject: &str,
        schema_type: &str,
        schema: &str,
        references: &[&str],
    ) -> u32 {
        let reference = |name| json!({ "name": name, "subject": name, "version": 1 });
        let references: Value = references.iter().map(reference).collect();
        let request =
            json!({ "schemaType": schema_type, "schema": schema, "references": references });
        let path = format!("{}/subjects/{subject}/versions", Self::API);
        let (status, body) =
            http_with_json(self.port, "POST", &path, &request.to_string()).unwrap();
        assert_eq!(status, 200, "{body}");
        serde_json::from_str::<Value>(&body).unwrap()["id"].as_u64().unwrap() as u32
    }
}
