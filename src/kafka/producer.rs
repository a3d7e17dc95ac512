//! Hands events to librdkafka and collects its reports, with no future for each record.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{
    BaseProducer, BaseRecord, DeliveryResult, Producer as _, ProducerContext, PurgeConfig,
};
use rdkafka::{ClientContext, Message};
use tracing::debug;

use super::config::{KafkaConfig, unusable};
use super::native::Doorbell;
use super::topics::{NoTopic, look_up};
use crate::error::Result;
use crate::event::{Event, Report, TopicInfo};

#[derive(Debug)]
pub enum Notice {
    /// About the record that was sent with this ticket.
    Report(usize, Report),
    /// The producer is of no more use.
    Failed(String),
    /// A broker turned down our credentials, or we its certificate.
    LoginRefused(String),
    /// A connection failed. librdkafka keeps trying.
    ConnectionFailed(String),
    AllBrokersDown,
}

#[derive(Debug)]
pub enum Unsent {
    QueueFull,
    TooLarge,
    Failed(String),
}

pub struct Producer {
    client: Arc<BaseProducer<Inbox>>,
    doorbell: Doorbell<Inbox>,
}

impl Producer {
    pub fn new(config: &KafkaConfig, batch_bytes: usize) -> Result<Self> {
        let client = config.client_config(batch_bytes).create_with_context(Inbox::default());
        let client = Arc::new(client.map_err(unusable)?);
        Ok(Self { doorbell: Doorbell::new(Arc::clone(&client)), client })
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
            timestamp: None,
            delivery_opaque: ticket,
        };
        self.client.send(record).map_err(|(error, _)| match error.rdkafka_error_code() {
            Some(Code::QueueFull) => Unsent::QueueFull,
            Some(Code::MessageSizeTooLarge) => Unsent::TooLarge,
            _ => Unsent::Failed(format!("topic {:?}: {error}", event.topic)),
        })
    }

    /// Waits until [`Self::poll`] may have something.
    pub async fn ready(&self) {
        self.doorbell.wait().await;
    }

    pub fn poll(&self, mut handle: impl FnMut(Notice)) {
        for _ in 0..self.doorbell.waiting() {
            self.client.poll(Duration::ZERO);
            self.client.context().notices().drain(..).for_each(&mut handle);
        }
        match self.client.client().fatal_error() {
            // A broker gives a producer its id only if it may write to some topic.
            Some((Code::ClusterAuthorizationFailed, _)) => handle(Notice::Failed(
                "every topic is forbidden to it; waiting for an ACL that allows Write".into(),
            )),
            Some((_, reason)) => handle(Notice::Failed(reason)),
            None => {}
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

    /// Withdraws the records that have not left yet.
    pub fn withdraw(&self) {
        self.client.purge(PurgeConfig::default().queue().non_blocking());
    }

    /// Sends nothing more. librdkafka's threads end in the background, as that can take a while.
    pub fn close(self) {
        self.client.purge(PurgeConfig::default().queue().inflight().non_blocking());
        let Self { client, doorbell } = self;
        drop(doorbell);
        tokio::task::spawn_blocking(move || drop(client));
    }
}

/// Filled by librdkafka's callbacks, which run inside `poll`.
#[derive(Default)]
struct Inbox(Mutex<Vec<Notice>>);

impl Inbox {
    fn notices(&self) -> MutexGuard<'_, Vec<Notice>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ClientContext for Inbox {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        debug!("librdkafka {facility}: {message}");
    }

    fn stats_raw(&self, _: &[u8]) {}

    fn error(&self, error: KafkaError, reason: &str) {
        // A connection that breaks during the login also counts as an authentication error.
        let broke = reason.contains("Local: ") || reason.contains("Disconnected");
        let untrusted = reason.contains("certificate");
        let reason = reason.to_owned();
        self.notices().push(match error.rdkafka_error_code() {
            Some(Code::Authentication) if !broke => Notice::LoginRefused(reason),
            Some(Code::SSL) if untrusted => Notice::LoginRefused(reason),
            Some(Code::AllBrokersDown) => Notice::AllBrokersDown,
            _ => Notice::ConnectionFailed(reason),
        });
    }
}

impl ProducerContext for Inbox {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, ticket: usize) {
        let report = match result {
            Ok(record) if record.offset() >= 0 => Report::Acknowledged,
            // librdkafka infers these from a later batch's success, and can be wrong.
            Ok(_) => Report::Failed("it was acknowledged without an offset".into()),
            Err((error, _)) => match error.rdkafka_error_code() {
                Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge) => Report::TooLarge,
                Some(code @ (Code::InvalidRecord | Code::InvalidMessage | Code::InvalidTopic)) => {
                    Report::Invalid(code.to_string())
                }
                Some(Code::PurgeQueue | Code::PurgeInflight | Code::InvalidDifferentRecord) => {
                    Report::Withdrawn
                }
                Some(Code::TopicAuthorizationFailed) => Report::Failed(
                    "writing to it is forbidden; waiting for an ACL that allows it".into(),
                ),
                Some(code) => Report::Failed(code.to_string()),
                None => Report::Failed(error.to_string()),
            },
        };
        self.notices().push(Notice::Report(ticket, report));
    }
}
