//! Asks the brokers about a topic before anything is sent to it. librdkafka would queue records
//! for a missing topic and then fail them, which leaves a gap.

use std::num::NonZeroU32;
use std::time::Duration;

use rdkafka::ClientContext;
use rdkafka::client::Client;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::producer::{BaseProducer, Producer, ProducerContext};

use super::native::topic_setting;
use crate::event::TopicInfo;

const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NoTopic {
    Missing,
    Forbidden,
    /// The broker will never have a topic of this name.
    Illegal,
    NoAnswer(String),
}

/// It blocks. A broker that creates topics on demand creates this one.
pub(super) fn look_up<C: ProducerContext>(
    producer: &BaseProducer<C>,
    name: &str,
) -> Result<TopicInfo, NoTopic> {
    let (partitions, broker) = describe(producer.client(), name, TIMEOUT)?;
    let limit = topic_setting(producer.client(), broker, name, c"max.message.bytes", TIMEOUT);
    Ok(TopicInfo { partitions, largest_batch: limit.and_then(|limit| limit.parse().ok()) })
}

/// The number of partitions, and the broker that told.
pub(super) fn describe<C: ClientContext>(
    client: &Client<C>,
    name: &str,
    timeout: Duration,
) -> Result<(NonZeroU32, i32), NoTopic> {
    let metadata = (client.fetch_metadata(Some(name), timeout))
        .map_err(|error| NoTopic::NoAnswer(error.to_string()))?;
    let topic = metadata.topics().first().ok_or(NoTopic::Missing)?;
    match topic.error().map(Code::from) {
        None => {}
        Some(Code::UnknownTopicOrPartition | Code::UnknownTopic) => return Err(NoTopic::Missing),
        Some(Code::TopicAuthorizationFailed) => return Err(NoTopic::Forbidden),
        Some(Code::InvalidTopic) => return Err(NoTopic::Illegal),
        Some(other) => return Err(NoTopic::NoAnswer(other.to_string())),
    }
    let partitions = NonZeroU32::new(topic.partitions().len() as u32).ok_or(NoTopic::Missing)?;
    Ok((partitions, metadata.orig_broker_id()))
}
