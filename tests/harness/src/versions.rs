//! Versioned events on a topic with a small size limit.

use std::ops::RangeInclusive;

use crate::{Kafka, Outbox, Postgres, Record};

pub const LIMIT: u32 = 20_000;
pub const OVERSIZED: u32 = 30_000;

/// The id of a key's version.
pub fn event_id(key: &str, version: u32) -> String {
    let digits = hex::encode(format!("{key:_>6}"));
    format!("{version:08x}-0000-4000-8000-{digits}")
}

impl Outbox<'static> {
    pub fn limited() -> Self {
        let mut outbox = Self::plain_on(Postgres::start(""), Kafka::shared());
        outbox.topic = outbox.kafka.create_topic(3, &[("max.message.bytes", &LIMIT.to_string())]);
        outbox
    }
}

impl Outbox<'_> {
    pub fn raise_limit(&self) {
        self.kafka.set_topic(&self.topic, "max.message.bytes", "1000000");
    }

    /// One transaction of a key's versions. Each payload is its version, and that of `oversized` is padded.
    #[track_caller]
    pub fn insert_versions(&self, key: &str, versions: RangeInclusive<u32>, oversized: u32) {
        self.sql(&format!(
            "INSERT INTO outbox (event_id, topic, key, aggregate_version, payload)
             SELECT (lpad(to_hex(n), 8, '0') || '{}')::uuid, $topic, '{key}', n,
                    CASE n WHEN {oversized} THEN rpad(n::text, {OVERSIZED})::json ELSE to_json(n) END
             FROM generate_series({}, {}) n",
            &event_id(key, 0)[8..],
            versions.start(),
            versions.end()
        ));
    }
}

/// A key's versions as they first appear. In exactly-once none may appear again.
#[track_caller]
pub fn versions_of(key: &str, records: &[Record], mode: &[&str]) -> Vec<u32> {
    let own = records.iter().filter(|record| record.key.as_deref() == Some(key.as_bytes()));
    let mut versions: Vec<u32> =
        own.map(|record| record.header("aggregate-version").unwrap().parse().unwrap()).collect();
    let mut seen = std::collections::HashSet::new();
    versions.retain(|&version| seen.insert(version) || mode == crate::EXACTLY_ONCE);
    versions
}
