//! Compares walpost's records with another relay's, which are saved in tests/fixtures.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::environment::{in_repository, is_blessing};
use crate::kafka::Kafka;
use crate::reader::Record;

/// How many partitions each captured topic has.
const PARTITIONS: i32 = 5;
/// Settings for a topic whose records have old timestamps, and would otherwise expire at once.
pub const KEEP_FOREVER: &[(&str, &str)] = &[("retention.ms", "-1")];

/// A few rows, and the records that another relay produced from them.
pub struct Capture {
    /// `table` and `rows` are the SQL that creates them.
    pub table: String,
    pub rows: String,
    /// The flags with which walpost must produce the same records.
    pub flags: Vec<String>,
    pub topics: Vec<String>,
    pub records: Vec<Value>,
}

impl Capture {
    fn path(name: &str) -> PathBuf {
        in_repository(&format!("tests/fixtures/{name}.jsonl"))
    }

    pub fn load(name: &str) -> Self {
        let text = fs::read_to_string(Self::path(name)).unwrap();
        let mut lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let head = lines.next().unwrap();
        let list = |name: &str| serde_json::from_value(head[name].clone()).unwrap();
        let [table, rows] = ["table", "rows"].map(|name| head[name].as_str().unwrap().into());
        Self { table, rows, flags: list("flags"), topics: list("topics"), records: lines.collect() }
    }

    /// Checks that the fixture has these records. With `WALPOST_TEST_BLESS`, it is written first.
    #[track_caller]
    pub fn assert_is_stored_as(&self, name: &str) {
        if is_blessing() {
            let head = json!({ "table": self.table, "rows": self.rows, "flags": self.flags, "topics": self.topics });
            let lines = [&head].into_iter().chain(&self.records).map(|line| format!("{line}\n"));
            fs::write(Self::path(name), lines.collect::<String>()).unwrap();
        }
        assert_same(&self.records, &Self::load(name).records);
    }

    pub fn flags(&self) -> Vec<&str> {
        self.flags.iter().map(String::as_str).collect()
    }

    pub fn create_topics(&self, kafka: &Kafka, prefix: &str) {
        for topic in &self.topics {
            kafka.create_topic_named(&format!("{prefix}{topic}"), PARTITIONS, KEEP_FOREVER);
        }
    }

    /// Reads the topics under `prefix`. It leaves out what may differ between relays: each relay's
    /// own headers, the order of headers, the time of sending, and the partition of a record with
    /// no key.
    pub fn read(&self, kafka: &Kafka, prefix: &str) -> Vec<Value> {
        let is_dated = self.flags().contains(&"--timestamp-column");
        let describe =
            |topic: &str, Record { partition, timestamp, key, value, headers }: Record| {
                let is_own =
                    |name: &str| name.starts_with("walpost-") || name.starts_with("__debezium.");
                let mut headers: Vec<_> =
                    headers.into_iter().filter(|(name, _)| !is_own(name)).collect();
                headers.sort();
                let bytes = |bytes: Vec<u8>| bytes.escape_ascii().to_string();
                json!({
                    "topic": topic,
                    "partition": key.is_some().then_some(partition),
                    "timestamp": is_dated.then_some(timestamp),
                    "key": key.map(bytes),
                    "value": value.map(bytes),
                    "headers": headers,
                })
            };
        let mut all = Vec::new();
        for topic in &self.topics {
            let records = kafka.reader(&format!("{prefix}{topic}")).all();
            let mut records: Vec<_> =
                records.into_iter().map(|record| describe(topic, record)).collect();
            // Each partition stays in its order.
            records.sort_by_cached_key(|record| {
                record["partition"].as_i64().ok_or_else(|| record.to_string())
            });
            all.extend(records);
        }
        all
    }
}

#[track_caller]
pub fn assert_same(ours: &[Value], theirs: &[Value]) {
    for (index, (ours, theirs)) in ours.iter().zip(theirs).enumerate() {
        assert!(ours == theirs, "record {index} differs:\n{ours}\n{theirs}");
    }
    assert_eq!(ours.len(), theirs.len());
}
