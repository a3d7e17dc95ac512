//! An outbox and its topics, on which either binary can run any command with the same settings.

use std::path::Path;

use harness::*;

/// The topic's `max.message.bytes`. It is small so that the fixtures are small.
const SIZE_LIMIT: &str = "1000";
pub const OVERSIZED_BYTES: usize = 1200;

/// The column for `--timestamp-column`. A parked event must keep its timestamp.
pub const ADD_TIMESTAMP_COLUMN: &str =
    "ALTER TABLE outbox ADD happened_at timestamptz DEFAULT '2020-01-01 00:00:00+00'";
pub const TIMESTAMP: i64 = 1_577_836_800_000;

pub struct Pipeline {
    pub outbox: Outbox<'static>,
    pub mode: &'static [&'static str],
}

impl Pipeline {
    /// Starts an empty database, and makes the topic and a dead-letter topic.
    pub fn new(topic: &str, mode: &'static [&'static str]) -> Self {
        let (postgres, kafka) = (Postgres::start("timezone = UTC"), Kafka::shared());
        let outbox =
            Outbox { db: postgres.connect("postgres"), postgres, kafka, topic: topic.into() };
        let pipeline = Self { outbox, mode };
        kafka.create_topic_named(
            topic,
            3,
            &[KEEP_FOREVER, &[("max.message.bytes", SIZE_LIMIT)]].concat(),
        );
        kafka.create_topic_named(&pipeline.dead_letter_topic(), 1, KEEP_FOREVER);
        pipeline
    }

    pub fn dead_letter_topic(&self) -> String {
        format!("{}.dead-letter", self.outbox.topic)
    }

    pub fn raise_size_limit(&self) {
        self.outbox.kafka.set_topic_settings(
            &self.outbox.topic,
            &[KEEP_FOREVER, &[("max.message.bytes", "1000000")]].concat(),
        );
    }

    /// The settings are given as variables, because each command ignores the ones that it lacks.
    pub fn command(&self, binary: &Path, arguments: &[&str]) -> Walpost {
        Walpost::at(binary, arguments)
            .env("WALPOST_DATABASE_URL", &self.outbox.db.url)
            .env("WALPOST_BROKERS", &self.outbox.kafka.brokers())
            .env("WALPOST_DELIVERY", self.mode[1])
            .env("WALPOST_ON_POISON", "park")
            .env("WALPOST_TOPIC_WAIT", "1s")
            .env("WALPOST_DEAD_LETTER_TOPIC", &self.dead_letter_topic())
            .env("WALPOST_HEADER", "aggregate=key")
            .env("WALPOST_TIMESTAMP_COLUMN", "happened_at")
    }

    #[track_caller]
    pub fn finish(&self, binary: &Path, arguments: &[&str]) -> Exit {
        self.command(binary, arguments).finish()
    }

    /// Runs `init` on the empty database, and adds the column that the record flags name.
    #[track_caller]
    pub fn create(&self, binary: &Path, flags: &[&str]) -> Exit {
        let init = Walpost::at(binary, &["init", "--database-url", &self.outbox.db.url]);
        let exit = init.args(flags).finish();
        exit.succeeds();
        self.outbox.sql(ADD_TIMESTAMP_COLUMN);
        exit
    }

    #[track_caller]
    pub fn catch_up(&self, binary: &Path) {
        self.finish(binary, &["run", "--until-caught-up"]).succeeds();
    }

    /// Runs `parked retry`, `skip`, `dead-letter` or `replace` on version 2 of the key.
    #[track_caller]
    pub fn decide(&self, binary: &Path, action: &str, key: &str) -> Exit {
        let id = self.event_id(key, 2);
        let command = self.command(binary, &["parked", action, "--json", "--event-id", &id]);
        let replacement = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&replacement, "2 replaced").unwrap();
        let exit = match action {
            "replace" => command.args(&["--payload-file", replacement.path().to_str().unwrap()]),
            _ => command,
        }
        .finish();
        exit.succeeds();
        exit
    }

    pub fn event_id(&self, key: &str, version: u32) -> String {
        self.outbox.db.value(&format!("SELECT md5('{key}' || {version})::uuid"))
    }

    /// Inserts the key's next version, as `walpost.next_version` counts them.
    #[track_caller]
    pub fn insert(&self, key: &str, row: Row) {
        let Row { topic, padded_to, headers, created_at } = row;
        let topic = topic.unwrap_or(&self.outbox.topic);
        self.outbox.sql(&format!(
            "INSERT INTO outbox (event_id, topic, key, aggregate_version, payload, headers, created_at)
             SELECT md5('{key}' || version)::uuid, '{topic}', '{key}', version,
                    rpad(version::text, greatest({padded_to}, length(version::text)))::json,
                    '{headers}', '{created_at}'
             FROM walpost.next_version('{key}') version"
        ));
    }
}

/// The columns in which one inserted row differs from another. Its payload is its version.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    /// `None` is the pipeline's own topic.
    pub topic: Option<&'a str>,
    /// The payload is filled with spaces to this length.
    pub padded_to: usize,
    pub headers: &'a str,
    pub created_at: &'a str,
}

impl Row<'_> {
    pub const ORDINARY: Self = Self {
        topic: None,
        padded_to: 0,
        headers: r#"{"none": null, "trace": "é"}"#,
        created_at: "now",
    };
    pub const OVERSIZED: Self = Self { padded_to: OVERSIZED_BYTES, ..Self::ORDINARY };
}
