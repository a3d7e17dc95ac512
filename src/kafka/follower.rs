//! Follows a topic as an application's consumer would, so that `walpost demo` can show each record
//! as it arrives.

use std::time::Duration;

use super::config::KafkaConfig;
use super::reader::{Reader, Record};
use crate::model::error::{Error, Result};

pub struct TopicFollower(Reader);

impl TopicFollower {
    /// Starts at offset 0 of the topic's first partition.
    pub fn new(config: &KafkaConfig, topic: &str) -> Result<Self> {
        // The demo's mock broker holds an empty fetch for this long, even if a record arrives.
        let reader = Reader::new(config, "walpost-demo", &[("fetch.wait.max.ms", "2")])?;
        (reader.assign(topic, [(0, 0)]))
            .map_err(|error| Error::transient(format!("cannot read topic {topic:?}: {error}")))?;
        Ok(Self(reader))
    }

    /// Blocks for up to `timeout`. Errors are left out, because librdkafka retries by itself.
    pub fn poll(&self, timeout: Duration) -> Option<Record<'_>> {
        self.0.poll(timeout)?.ok()
    }
}
