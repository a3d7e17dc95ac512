//! Notices when the checkpoint topic is deleted, is created again, or stops being compacted, while a leader
//! runs. Every call blocks.
//!
//! The ACLs that walpost needs show the topic's id, which changes when the topic is created again. They do not
//! show its settings. In that case a record with no key is written, which Apache Kafka refuses only if the
//! topic is compacted. Other brokers may accept that record anyway, so the result is only ever a warning.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use super::admin::{Admin, CONTROLLER};
use super::callbacks::{Callbacks, STANDALONE_RECORD};
use super::checkpoint::CHECKPOINT_TOPIC;
use super::checkpoint_topic::{create, uncompacted_checkpoints};
use super::client;
use super::config::KafkaConfig;
use super::errors::NoTopic;
use super::tools;
use crate::model::error::Error;

const TIMEOUT: Duration = Duration::from_secs(10);
/// Each test takes a new login, and leaves either a record in the topic or an error in the broker's log.
const TEST_EVERY: Duration = Duration::from_secs(3_600);
/// A test that has shown nothing is repeated after this long.
const RETRY_AFTER: Duration = Duration::from_secs(10);

pub struct CheckpointTopicWatch {
    producer: Arc<BaseProducer<Callbacks>>,
    config: KafkaConfig,
    id: Option<(i64, i64)>,
    was_missing: bool,
    last_test: Option<KeylessTest>,
}

/// What came of writing a record with no key, which a compacted topic refuses.
struct KeylessTest {
    was_taken: bool,
    holds_until: Instant,
}

pub enum CheckpointTopicState {
    /// No broker has answered, or the topic has only just been created.
    Unknown,
    /// The topic is gone, and this is why walpost cannot create it.
    Missing(Error),
    Present {
        /// It has been created again since the last check, and so has lost its records.
        is_new: bool,
        /// Why it may lose checkpoints.
        warning: Option<Error>,
    },
}

impl CheckpointTopicWatch {
    pub(super) fn new(producer: Arc<BaseProducer<Callbacks>>, config: &KafkaConfig) -> Self {
        Self { producer, config: config.clone(), id: None, was_missing: false, last_test: None }
    }

    /// Creates the topic if it is missing.
    pub fn check(&mut self) -> CheckpointTopicState {
        let client = self.producer.client();
        let admin = Admin::new(client, CONTROLLER, client.context().timeout(TIMEOUT));
        let topics = [CHECKPOINT_TOPIC.into()];
        let found = admin.describe(&topics).ok().and_then(|mut answers| answers.pop());
        let id = match found.map(|answer| answer.map_err(NoTopic::from)) {
            Some(Ok(topic)) => topic.id,
            Some(Err(NoTopic::Missing)) => {
                self.was_missing = true;
                let refusal = create(&self.config, client, false).err();
                return refusal
                    .map_or(CheckpointTopicState::Unknown, CheckpointTopicState::Missing);
            }
            _ => return CheckpointTopicState::Unknown,
        };
        let has_other_id = self.id.replace(id).is_some_and(|known| known != id);
        let is_new = std::mem::take(&mut self.was_missing) || has_other_id;
        self.last_test.take_if(|test| is_new || Instant::now() > test.holds_until);
        let warning = match admin.settings(&topics, [c"cleanup.policy"]).as_deref() {
            Ok([[Some(policy)]]) if policy != "compact" => {
                Some(uncompacted_checkpoints(&self.config, policy))
            }
            Ok([[None]]) => self.takes_keyless_records().then(|| self.seems_uncompacted()),
            _ => None,
        };
        CheckpointTopicState::Present { is_new, warning }
    }

    fn takes_keyless_records(&mut self) -> bool {
        if let Some(test) = &self.last_test {
            return test.was_taken;
        }
        let (holds_for, was_taken) = match self.write_keyless_record() {
            Some(Ok(_)) => (TEST_EVERY, true),
            Some(Err(Code::InvalidRecord)) => (TEST_EVERY, false),
            _ => (RETRY_AFTER, false),
        };
        self.last_test = Some(KeylessTest { was_taken, holds_until: Instant::now() + holds_for });
        was_taken
    }

    /// Gives the record's offset or the broker's refusal, if either has come.
    fn write_keyless_record(&self) -> Option<Result<i64, Code>> {
        let tester = client::auxiliary_producer(&self.config.login()).ok()?;
        let record = BaseRecord::<(), _, _>::with_opaque_to(CHECKPOINT_TOPIC, STANDALONE_RECORD);
        tester.send(record.partition(0).payload("{}")).ok()?;
        tester.flush(TIMEOUT).ok()?;
        tester.context().take_standalone_report()
    }

    fn seems_uncompacted(&self) -> Error {
        let cause = format!(
            "topic {CHECKPOINT_TOPIC:?} takes a record with no key, so it seems not to have \
             cleanup.policy=compact, and a checkpoint could expire"
        );
        let allow = tools::allow(&self.config, CHECKPOINT_TOPIC, &["DescribeConfigs"]);
        let compact = tools::set_topic(&self.config, CHECKPOINT_TOPIC, "cleanup.policy=compact");
        Error::fatal(cause).next(compact).or(allow.lead_in("to let walpost read the setting"))
    }
}
