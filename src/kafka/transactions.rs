//! Kafka transactions, and the topic that keeps each pipeline's checkpoint.
//!
//! Each blocking call is a job of its own, so that dropping a future stops it before the next.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use tracing::info;

use super::admin::Admin;
use super::callbacks::{CHECKPOINT_RECORD, Callbacks, Quiet, STANDALONE_RECORD};
use super::checkpoint::CHECKPOINT_TOPIC;
use super::config::{KafkaConfig, invalid_properties};
use super::enqueue::describe_send_error;
use super::topics::broker_to_ask;
use crate::model::error::{Error, Result};

/// Only closed segments are compacted, and the default one of 1 GiB would take weeks to fill.
const SEGMENT_BYTES: &str = "16777216";
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Transactions {
    pub(super) client: Arc<BaseProducer<Callbacks>>,
    /// The pipeline's uuid, and its key in the topic.
    pub(super) pipeline: String,
    pub(super) config: KafkaConfig,
}

pub(super) fn transactional_id(pipeline: &str) -> String {
    format!("walpost-{pipeline}")
}

async fn blocking<T: Send + 'static>(
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(job).await.map_err(|error| Error::transient(error.to_string()))?
}

impl Transactions {
    /// Fences every earlier producer of the pipeline, and then gives its last checkpoint.
    pub async fn take_over(&self) -> Result<Option<Vec<u8>>> {
        self.begin().await?;
        self.read_checkpoint().await
    }

    /// Fences every earlier producer of the pipeline, and aborts what they have left open.
    pub async fn begin(&self) -> Result<()> {
        let this = self.clone();
        blocking(move || this.fence()).await
    }

    /// It must have begun, and have nothing in its transaction.
    pub async fn read_checkpoint(&self) -> Result<Option<Vec<u8>>> {
        let this = self.clone();
        let reader = blocking(move || {
            let mut config = this.config.reader_config();
            config.set("group.id", transactional_id(&this.pipeline));
            let reader: BaseConsumer<Quiet> =
                config.create_with_context(Quiet).map_err(invalid_properties)?;
            this.ensure_topic(&reader, &config)?;
            Ok(Reader(Some(reader)))
        })
        .await?;
        // A committed record of our own marks the end. An end offset could be a stale leader's, and
        // another pipeline's open transaction hides what follows it.
        let end = self.commit_standalone(format!("{}/claim", self.pipeline), "{}".into()).await?;
        let key = self.pipeline.clone();
        blocking(move || reader.last_before(&key, end)).await
    }

    fn fence(&self) -> Result<()> {
        let fenced =
            self.client.init_transactions(TIMEOUT).and_then(|()| self.client.begin_transaction());
        fenced.map_err(|error| match code(&error) {
            Some(Code::TransactionalIdAuthorizationFailed) => Error::transient(format!(
                "transactional id {:?} is forbidden; waiting for an ACL that allows Write on it",
                transactional_id(&self.pipeline)
            )),
            Some(Code::OperationTimedOut) => Error::transient(
                "no transaction coordinator answers (with fewer than three brokers, lower their \
                 transaction.state.log.replication.factor and transaction.state.log.min.isr)",
            ),
            _ => failed(error),
        })
    }

    /// The reader asks, since the producer's question could create the topic with the wrong policy.
    fn ensure_topic(&self, reader: &BaseConsumer<Quiet>, config: &ClientConfig) -> Result<()> {
        let metadata = reader.fetch_metadata(Some(CHECKPOINT_TOPIC), TIMEOUT).map_err(failed)?;
        match metadata.topics().first().and_then(|topic| topic.error()).map(Code::from) {
            None => {}
            Some(Code::UnknownTopicOrPartition) => {
                return create_topic(config, metadata.brokers().len().min(3));
            }
            Some(Code::TopicAuthorizationFailed) => return Err(forbidden()),
            Some(other) => {
                return Err(Error::transient(format!("topic {CHECKPOINT_TOPIC:?}: {other}")));
            }
        }
        let admin = Admin {
            client: self.client.client(),
            broker: broker_to_ask(&metadata),
            timeout: TIMEOUT,
        };
        match admin.setting(CHECKPOINT_TOPIC, c"cleanup.policy") {
            Some(policy) if policy != "compact" => Err(uncompacted_checkpoints(&policy)),
            _ => Ok(()),
        }
    }

    /// Commits a checkpoint with no events.
    pub async fn store(&self, checkpoint: String) -> Result<()> {
        self.commit_standalone(self.pipeline.clone(), checkpoint).await.map(drop)
    }

    /// Gives the record's offset.
    async fn commit_standalone(&self, key: String, value: String) -> Result<i64> {
        self.send(&key, &value, STANDALONE_RECORD).map_err(Error::transient)?;
        // A commit that has to wait for a report takes 100 ms.
        let (client, deadline) =
            (Arc::clone(&self.client), Instant::now() + Duration::from_millis(100));
        blocking(move || {
            while client.in_flight_count() > 0 && Instant::now() < deadline {
                client.poll(Duration::from_millis(1));
            }
            Ok(())
        })
        .await?;
        self.commit().await?;
        (self.client.context().take_standalone_offset())
            .ok_or_else(|| Error::transient("a checkpoint was acknowledged without an offset"))
    }

    /// Adds a checkpoint to the open transaction. Its report comes as a notice.
    pub fn send_checkpoint(&self, checkpoint: &str) -> Result<(), String> {
        self.send(&self.pipeline, checkpoint, CHECKPOINT_RECORD)
    }

    fn send(&self, key: &str, value: &str, number: usize) -> Result<(), String> {
        let record = BaseRecord::with_opaque_to(CHECKPOINT_TOPIC, number).partition(0);
        self.client
            .send(record.key(key).payload(value))
            .map_err(|(error, _)| describe_send_error(&error, CHECKPOINT_TOPIC, &self.client))
    }

    /// Also begins the next, which costs nothing until it has a record. After an error nobody knows
    /// whether it has committed.
    pub async fn commit(&self) -> Result<()> {
        let (client, timeout) = (Arc::clone(&self.client), self.config.patience());
        blocking(move || {
            client
                .commit_transaction(timeout)
                .and_then(|()| client.begin_transaction())
                .map_err(failed)
        })
        .await
    }

    /// Lets consumers go on before the next producer, or the transaction's timeout, would.
    pub async fn abort(&self, timeout: Duration) -> Result<()> {
        let client = Arc::clone(&self.client);
        blocking(move || {
            client.flush(timeout).and_then(|()| client.abort_transaction(timeout)).map_err(failed)
        })
        .await
    }
}

fn create_topic(config: &ClientConfig, replicas: usize) -> Result<()> {
    let admin: AdminClient<Quiet> =
        config.create_with_context(Quiet).map_err(invalid_properties)?;
    let topic = NewTopic::new(CHECKPOINT_TOPIC, 1, TopicReplication::Fixed(replicas as i32));
    let topic = topic.set("cleanup.policy", "compact").set("segment.bytes", SEGMENT_BYTES);
    let options =
        AdminOptions::new().request_timeout(Some(TIMEOUT)).operation_timeout(Some(TIMEOUT / 2));
    let results =
        tokio::runtime::Handle::current().block_on(admin.create_topics([&topic], &options));
    match results.map_err(failed)?.pop().and_then(Result::err).map(|(_, code)| code) {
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
            return Err(Error::fatal(format!("cannot create topic {CHECKPOINT_TOPIC:?}: {code}")).next(format!(
                "kafka-topics.sh --bootstrap-server HOST:PORT --create --topic {CHECKPOINT_TOPIC} --partitions 1 \
                 --replication-factor {replicas} --config cleanup.policy=compact --config segment.bytes={SEGMENT_BYTES}"
            )));
        }
    }
    Ok(())
}

/// Closing a consumer has no deadline, so it gets a thread of its own.
struct Reader(Option<BaseConsumer<Quiet>>);

impl Drop for Reader {
    fn drop(&mut self) {
        let consumer = self.0.take();
        std::thread::spawn(move || drop(consumer));
    }
}

impl Reader {
    /// The last committed value of `key` below offset `end`. It is usually among the last few.
    fn last_before(&self, key: &str, end: i64) -> Result<Option<Vec<u8>>> {
        let mut window: i64 = 256;
        loop {
            let found = self.scan(key, (end - window).max(0), end)?;
            if found.is_some() || window >= end {
                return Ok(found);
            }
            window = window.saturating_mul(32);
        }
    }

    fn scan(&self, key: &str, start: i64, end: i64) -> Result<Option<Vec<u8>>> {
        let consumer = self.0.as_ref().expect("it is taken only when dropped");
        let mut assignment = TopicPartitionList::new();
        (assignment.add_partition_offset(CHECKPOINT_TOPIC, 0, Offset::Offset(start)))
            .and_then(|()| consumer.assign(&assignment))
            .map_err(failed)?;
        let (mut found, mut heard_at) = (None, Instant::now());
        let mut cause = "another pipeline may have left a transaction open".to_owned();
        while heard_at.elapsed() < TIMEOUT {
            match consumer.poll(Duration::from_millis(100)) {
                Some(Ok(record)) if record.offset() >= end => return Ok(found),
                Some(Ok(record)) => {
                    if record.key() == Some(key.as_bytes()) {
                        found = record.payload().map(Vec::from);
                    }
                    heard_at = Instant::now();
                }
                Some(Err(error)) => match code(&error) {
                    Some(Code::TopicAuthorizationFailed) => return Err(forbidden()),
                    // The group is never joined.
                    Some(Code::GroupAuthorizationFailed) => {}
                    _ => cause = error.to_string(),
                },
                None => {}
            }
        }
        Err(Error::transient(format!("cannot read topic {CHECKPOINT_TOPIC:?} to its end: {cause}")))
    }
}

pub fn uncompacted_checkpoints(policy: &str) -> Error {
    Error::fatal(format!(
        "topic {CHECKPOINT_TOPIC:?} has cleanup.policy={policy}, so a checkpoint could expire"
    ))
    .next(format!(
        "kafka-configs.sh --bootstrap-server HOST:PORT --alter --topic {CHECKPOINT_TOPIC} \
         --add-config cleanup.policy=compact"
    ))
}

fn forbidden() -> Error {
    Error::transient(format!(
        "topic {CHECKPOINT_TOPIC:?} is forbidden; waiting for an ACL that allows Read and Write on it"
    ))
}

fn code(error: &KafkaError) -> Option<Code> {
    match error {
        KafkaError::Transaction(error) => Some(error.code()),
        other => other.rdkafka_error_code(),
    }
}

fn failed(error: KafkaError) -> Error {
    Error::transient(error.to_string())
}
