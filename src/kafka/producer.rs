//! Hands events to librdkafka and collects its reports, with no future for each record.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer as _, PurgeConfig};

use super::config::{KafkaConfig, unusable};
use super::inbox::{DATED, FENCED, Inbox, Notice};
use super::native::{Doorbell, Spur, stop_sending};
use super::topics::{NoTopic, look_up};
use super::transactions::{Transactions, transactional_id};
use crate::error::Result;
use crate::event::{Event, TopicInfo};

#[derive(Debug)]
pub enum Unsent {
    QueueFull,
    TooLarge,
    Failed(String),
}

impl Unsent {
    pub(super) fn new(error: &KafkaError, topic: &str, client: &BaseProducer<Inbox>) -> Self {
        match error.rdkafka_error_code() {
            Some(Code::QueueFull) => Self::QueueFull,
            Some(Code::MessageSizeTooLarge) => Self::TooLarge,
            _ => Self::Failed(
                fatality(client).unwrap_or_else(|| format!("topic {topic:?}: {error}")),
            ),
        }
    }
}

impl fmt::Display for Unsent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::QueueFull => "the producer's queue is full",
            Self::TooLarge => "the record is larger than message.max.bytes",
            Self::Failed(reason) => reason,
        })
    }
}

pub struct Producer {
    client: Arc<BaseProducer<Inbox>>,
    doorbell: Doorbell<Inbox>,
    /// `None` when the user has chosen a `linger.ms`.
    spur: Option<Spur>,
    pub transactions: Option<Transactions>,
}

impl Producer {
    /// With a pipeline's uuid it is transactional.
    pub fn new(config: &KafkaConfig, batch_bytes: usize, pipeline: Option<&str>) -> Result<Self> {
        let mut settings = config.client_config(batch_bytes);
        if let Some(pipeline) = pipeline {
            settings.set("transactional.id", transactional_id(pipeline));
            settings.remove("enable.gapless.guarantee");
        }
        let client = Arc::new(settings.create_with_context(Inbox::new()).map_err(unusable)?);
        let transactions = pipeline.map(|pipeline| Transactions {
            client: Arc::clone(&client),
            pipeline: pipeline.into(),
            config: config.clone(),
        });
        let spur = config.adapts_batches().then(|| Spur::new(Arc::clone(&client)));
        Ok(Self { doorbell: Doorbell::new(Arc::clone(&client)), spur, client, transactions })
    }

    pub fn send(&self, event: &Event, partition: u32, ticket: usize) -> Result<(), Unsent> {
        let empty = OwnedHeaders::new_with_capacity(event.headers().len());
        let headers =
            event.headers().fold(empty, |all, (key, value)| all.insert(Header { key, value }));
        let record = BaseRecord {
            topic: &event.topic,
            partition: Some(partition as i32),
            key: event.get(&event.key),
            payload: event.get(&event.payload),
            headers: Some(headers),
            timestamp: event.timestamp,
            delivery_opaque: if event.timestamp.is_some() { ticket | DATED } else { ticket },
        };
        self.client
            .send(record)
            .map_err(|(error, _)| Unsent::new(&error, &event.topic, &self.client))
    }

    /// No more records are about to come, so those that have should not wait for any.
    pub fn hurry(&self) {
        self.spur.iter().for_each(Spur::hurry);
    }

    /// Waits until [`Self::poll`] may have something.
    pub async fn ready(&self) {
        self.doorbell.wait().await;
    }

    pub fn poll(&self, mut handle: impl FnMut(Notice)) {
        for _ in 0..self.doorbell.waiting() {
            self.client.poll(Duration::ZERO);
        }
        // A commit polls too, on another thread.
        self.client.context().notices().drain(..).for_each(&mut handle);
        if let Some(reason) = fatality(&self.client) {
            handle(Notice::Failed(reason));
        }
    }

    /// A blocking job that looks up a topic.
    pub fn topic_lookup(
        &self,
        name: String,
    ) -> impl FnOnce() -> Result<TopicInfo, NoTopic> + use<> {
        let client = Arc::clone(&self.client);
        move || look_up(&client, &name)
    }

    /// Withdraws the records that have not left yet, and sends nothing more. One that comes back
    /// for a retry is reported only after another call.
    pub fn withdraw(&self) {
        // In a transaction, what may still overtake is aborted with the rest.
        if self.transactions.is_none() {
            stop_sending(&self.client);
        }
        self.client.purge(PurgeConfig::default().queue().non_blocking());
    }

    /// librdkafka's threads end in the background, as that can take a while.
    pub fn close(self) {
        stop_sending(&self.client);
        self.client.purge(PurgeConfig::default().queue().inflight().non_blocking());
        let Self { client, doorbell, spur, transactions } = self;
        drop((doorbell, spur, transactions));
        tokio::task::spawn_blocking(move || drop(client));
    }
}

/// Why the producer is of no more use, if it is not.
fn fatality(client: &BaseProducer<Inbox>) -> Option<String> {
    Some(match client.client().fatal_error()? {
        // A broker gives a producer its id only if it may write to some topic.
        (Code::ClusterAuthorizationFailed, _) => {
            "every topic is forbidden to it; waiting for an ACL that allows Write".into()
        }
        (Code::Fenced, _) => FENCED.into(),
        (_, reason) => reason,
    })
}
