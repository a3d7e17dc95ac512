//! Creates, checks and reads the compacted topic that holds each exactly-once pipeline's
//! checkpoint, under the pipeline's uuid as its key. Checkpoints are written inside Kafka
//! transactions, by `transactions.rs`. Every call blocks.

use std::ops::Range;
use std::time::Duration;

use rdkafka::admin::{AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::Client;
use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode as Code;
use tracing::info;

use super::admin::Admin;
use super::callbacks::{Callbacks, transient};
use super::checkpoint::CHECKPOINT_TOPIC;
use super::client;
use super::config::KafkaConfig;
use super::reader::{ReadFailure, Reader};
use super::tools;
use super::topics::broker_to_ask;
use crate::model::error::{Error, Result};

/// Kafka compacts only closed segments, and a segment of the default 1 GiB would take weeks to
/// fill.
const SEGMENT_BYTES: &str = "16777216";
const TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct CheckpointTopic {
    reader: Reader,
}

impl CheckpointTopic {
    /// Creates the topic if it is missing, and otherwise checks that it is compacted. `group` names
    /// the consumer's group. The topic's settings are read over `producer`'s connections.
    pub fn open(config: &KafkaConfig, group: &str, producer: &Client<Callbacks>) -> Result<Self> {
        let reader = Reader::new(config, group, &[])?;
        // The consumer fetches the metadata, because a producer's request could make the broker
        // create the topic with its default cleanup policy.
        let metadata =
            reader.consumer().fetch_metadata(Some(CHECKPOINT_TOPIC), TIMEOUT).map_err(transient)?;
        match metadata.topics().first().and_then(|topic| topic.error()).map(Code::from) {
            None => {
                check_compacted(config, &Admin::new(producer, broker_to_ask(&metadata), TIMEOUT))?
            }
            Some(Code::UnknownTopicOrPartition) => create(config, metadata.brokers().len().min(3))?,
            Some(Code::TopicAuthorizationFailed) => return Err(forbidden_checkpoints()),
            Some(other) => {
                return Err(Error::transient(format!("topic {CHECKPOINT_TOPIC:?}: {other}")));
            }
        }
        Ok(Self { reader })
    }

    /// The last committed value of `key` before offset `claim`, which must hold a committed record.
    /// The value is usually among the last few records, so the search starts there and widens.
    pub fn last_value_before(&self, key: &str, claim: i64) -> Result<Option<Vec<u8>>> {
        let mut window: i64 = 256;
        loop {
            let found = self.last_value_in(key, (claim - window).max(0)..claim)?;
            if found.is_some() || window >= claim {
                return Ok(found);
            }
            window = window.saturating_mul(32);
        }
    }

    fn last_value_in(&self, key: &str, offsets: Range<i64>) -> Result<Option<Vec<u8>>> {
        let mut found = None;
        // Only seeing the claim record proves that no earlier record is still hidden.
        let through_claim = [(0, offsets.start..offsets.end + 1)].into();
        let outcome = self.reader.read(CHECKPOINT_TOPIC, through_claim, TIMEOUT, |record| {
            if record.offset() < offsets.end && record.key() == Some(key.as_bytes()) {
                found = record.value().map(Vec::from);
            }
            Ok(())
        })?;
        match outcome {
            Ok(()) => Ok(found),
            Err(ReadFailure::Forbidden) => Err(forbidden_checkpoints()),
            Err(ReadFailure::Assignment(error)) => Err(transient(error)),
            Err(ReadFailure::TimedOut { last_error }) => {
                let likely_cause = "another pipeline may have left a transaction open";
                let cause = last_error.map_or(likely_cause.into(), |error| error.to_string());
                Err(Error::transient(format!(
                    "cannot read topic {CHECKPOINT_TOPIC:?} to its end: {cause}"
                )))
            }
        }
    }
}

/// The check passes if the broker does not report the policy.
fn check_compacted(config: &KafkaConfig, admin: &Admin<'_>) -> Result<()> {
    match admin.setting(CHECKPOINT_TOPIC, c"cleanup.policy") {
        Some(policy) if policy != "compact" => Err(uncompacted_checkpoints(config, &policy)),
        _ => Ok(()),
    }
}

fn create(config: &KafkaConfig, replicas: usize) -> Result<()> {
    let admin = client::admin(config.properties())?;
    let topic = NewTopic::new(CHECKPOINT_TOPIC, 1, TopicReplication::Fixed(replicas as i32));
    let topic = topic.set("cleanup.policy", "compact").set("segment.bytes", SEGMENT_BYTES);
    let options =
        AdminOptions::new().request_timeout(Some(TIMEOUT)).operation_timeout(Some(TIMEOUT / 2));
    let results =
        tokio::runtime::Handle::current().block_on(admin.create_topics([&topic], &options));
    match results.map_err(transient)?.pop().and_then(Result::err).map(|(_, code)| code) {
        None => info!("created topic {CHECKPOINT_TOPIC:?}"),
        Some(Code::TopicAlreadyExists) => {}
        Some(
            code @ (Code::RequestTimedOut | Code::NotController | Code::ThrottlingQuotaExceeded),
        ) => {
            return Err(Error::transient(format!(
                "cannot create topic {CHECKPOINT_TOPIC:?}: {code}"
            )));
        }
        Some(code) => {
            let create = tools::create_topic(config, CHECKPOINT_TOPIC)
                .with("--partitions", 1)
                .with("--replication-factor", replicas)
                .with("--config", "cleanup.policy=compact")
                .with("--config", format!("segment.bytes={SEGMENT_BYTES}"));
            let cause = format!("cannot create topic {CHECKPOINT_TOPIC:?}: {code}");
            return Err(Error::fatal(cause).next(create));
        }
    }
    Ok(())
}

pub fn uncompacted_checkpoints(config: &KafkaConfig, policy: &str) -> Error {
    Error::fatal(format!(
        "topic {CHECKPOINT_TOPIC:?} has cleanup.policy={policy}, so a checkpoint could expire"
    ))
    .next(tools::set_topic(config, CHECKPOINT_TOPIC, "cleanup.policy=compact"))
}

pub fn forbidden_checkpoints() -> Error {
    Error::transient(format!(
        "topic {CHECKPOINT_TOPIC:?} is forbidden; waiting for an ACL that allows Read and Write on it"
    ))
}
