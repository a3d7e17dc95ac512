//! Debezium, on a standalone Kafka Connect worker.

use std::fs;

use nix::unistd::Pid;
use tempfile::TempDir;

use crate::harness::{Kafka, Postgres, Tethered, free_port, installed};

pub struct Connect {
    worker: Option<Tethered>,
    command: Vec<String>,
    dir: TempDir,
}

impl Connect {
    /// Each connector is a name and its own properties, beside those of an outbox router on `postgres`.
    pub fn start(
        kafka: &Kafka,
        postgres: &Postgres,
        worker: &str,
        connectors: &[(&str, &str)],
    ) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let save = |name: &str, properties: String| {
            let path = dir.path().join(format!("{name}.properties"));
            fs::write(&path, properties).unwrap();
            path.display().to_string()
        };
        let worker = format!(
            "bootstrap.servers={}
             listeners=http://127.0.0.1:{}
             plugin.discovery=service_load
             offset.storage.file.filename={}/offsets
             key.converter=org.apache.kafka.connect.storage.StringConverter
             value.converter=org.apache.kafka.connect.storage.StringConverter
             {worker}",
            kafka.brokers(),
            free_port(),
            dir.path().display()
        );
        let connector = |(name, own): &(&str, &str)| {
            let properties = format!(
                "name={name}
                 topic.prefix={name}
                 connector.class=io.debezium.connector.postgresql.PostgresConnector
                 database.hostname=127.0.0.1
                 database.port={}
                 database.user=postgres
                 database.dbname=postgres
                 plugin.name=pgoutput
                 snapshot.mode=no_data
                 transforms=outbox
                 transforms.outbox.type=io.debezium.transforms.outbox.EventRouter
                 {own}",
                postgres.port
            );
            save(name, properties)
        };
        let jars = format!("{}/*", installed("WALPOST_TEST_CONNECT").display());
        // The heap and the collector are those of Kafka's own script.
        let java = [
            "java",
            "-Xms256M",
            "-Xmx2G",
            "-XX:+UseG1GC",
            "-XX:MaxGCPauseMillis=20",
            "-XX:-UsePerfData",
            "-Dfile.encoding=UTF-8",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            "-cp",
            &jars,
            "org.apache.kafka.connect.cli.ConnectStandalone",
            &save("worker", worker),
        ];
        let command =
            java.into_iter().map(String::from).chain(connectors.iter().map(connector)).collect();
        let mut connect = Self { worker: None, command, dir };
        connect.revive();
        connect
    }

    pub fn revive(&mut self) {
        self.worker = Some(Tethered::spawn(&self.dir.path().join("log"), &self.command));
    }

    pub fn kill(&mut self) {
        self.worker = None;
    }

    /// As deleting a stopped connector's offsets does.
    pub fn forget_offsets(&self) {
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
