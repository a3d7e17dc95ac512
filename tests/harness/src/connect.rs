//! Debezium, on a standalone Kafka Connect worker.

use std::fs;

use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use crate::background::BackgroundProcess;
use crate::database::Postgres;
use crate::environment::{free_port, installed};
use crate::kafka::Kafka;
use crate::wait::wait_until;
use crate::web::{http, http_with_json};

/// The heap size and the garbage collector that Kafka's start script uses.
const DEFAULT_JAVA_OPTIONS: &[&str] =
    &["-Xms256M", "-Xmx2G", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20"];

pub struct Connect {
    worker: Option<BackgroundProcess>,
    command: Vec<String>,
    port: u16,
    database_port: u16,
    dir: TempDir,
}

impl Connect {
    pub fn start(kafka: &Kafka, postgres: &Postgres, properties: &str) -> Self {
        Self::with_java_options(kafka, postgres, DEFAULT_JAVA_OPTIONS, properties)
    }

    pub fn with_java_options(
        kafka: &Kafka,
        postgres: &Postgres,
        java: &[&str],
        properties: &str,
    ) -> Self {
        let (dir, port) = (tempfile::tempdir().unwrap(), free_port());
        let file = format!("{}/worker.properties", dir.path().display());
        let properties = format!(
            "bootstrap.servers={}
             listeners=http://127.0.0.1:{port}
             plugin.discovery=service_load
             offset.storage.file.filename={}/offsets
             key.converter=org.apache.kafka.connect.storage.StringConverter
             value.converter=org.apache.kafka.connect.storage.StringConverter
             {properties}",
            kafka.brokers(),
            dir.path().display()
        );
        fs::write(&file, properties).unwrap();
        let rest = [
            "-XX:-UsePerfData",
            "-Dfile.encoding=UTF-8",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            "-cp",
            &format!("{}/*", installed("WALPOST_TEST_CONNECT").display()),
            "org.apache.kafka.connect.cli.ConnectStandalone",
            &file,
        ];
        let command = [&["java"], java, &rest].concat().into_iter().map(String::from).collect();
        let mut connect = Self { worker: None, command, port, database_port: postgres.port, dir };
        connect.start_worker();
        connect
    }

    /// Starts the worker, with no connectors.
    pub fn start_worker(&mut self) {
        self.worker = Some(BackgroundProcess::spawn(&self.dir.path().join("log"), &self.command));
        wait_until("Connect is up", || matches!(http(self.port, "GET", "/health"), Some((200, _))));
    }

    /// Starts an outbox router with these properties, one on each line.
    pub fn add(&self, name: &str, properties: &str) {
        let properties = format!(
            "topic.prefix={name}
             connector.class=io.debezium.connector.postgresql.PostgresConnector
             database.hostname=127.0.0.1
             database.port={}
             database.user=postgres
             database.dbname=postgres
             plugin.name=pgoutput
             snapshot.mode=no_data
             transforms=outbox
             transforms.outbox.type=io.debezium.transforms.outbox.EventRouter
             {properties}",
            self.database_port
        );
        let pairs = properties.lines().filter_map(|line| line.trim().split_once('='));
        self.put(name, &pairs.collect());
    }

    /// Starts a connector that has only these properties.
    pub fn put(&self, name: &str, config: &Value) {
        self.request("PUT", &format!("/connectors/{name}/config"), &config.to_string());
    }

    /// The path of the worker's properties.
    pub fn worker_config(&self) -> String {
        self.command.last().unwrap().clone()
    }

    pub fn remove(&self, name: &str) {
        self.request("DELETE", &format!("/connectors/{name}"), "");
    }

    fn request(&self, method: &str, path: &str, json: &str) {
        let (status, body) = http_with_json(self.port, method, path, json).unwrap();
        assert!(status < 300, "{body}");
    }

    pub fn kill(&mut self) {
        self.worker = None;
    }

    /// Has the same effect as deleting a stopped connector's offsets through the API.
    pub fn delete_offsets(&self) {
        fs::remove_file(self.dir.path().join("offsets")).unwrap();
    }

    pub fn pid(&self) -> Pid {
        self.worker.as_ref().expect("it is running").pid
    }
}

impl Drop for Connect {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!(
                "Connect's log:\n{}",
                fs::read_to_string(self.dir.path().join("log")).unwrap()
            );
        }
    }
}
