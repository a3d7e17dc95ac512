//! Reads the demo's topic, as any consumer would.

use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaResult;
use rdkafka::message::Headers;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use tokio::sync::mpsc;

pub(super) struct Arrival {
    pub at: Instant,
    pub key: String,
    pub payload: String,
    pub position: String,
}

/// Reads on a thread of its own, until the receiver is dropped.
pub(super) fn watch(brokers: &str, topic: &str) -> KafkaResult<mpsc::Receiver<Arrival>> {
    let consumer: BaseConsumer = ClientConfig::new()
        .set("bootstrap.servers", brokers)
        .set("group.id", "walpost-demo")
        .set("enable.auto.commit", "false")
        // The mock broker answers an empty fetch only when this is up.
        .set("fetch.wait.max.ms", "2")
        .create()?;
    let mut partitions = TopicPartitionList::new();
    partitions.add_partition_offset(topic, 0, Offset::Offset(0))?;
    consumer.assign(&partitions)?;

    let (sender, receiver) = mpsc::channel(64);
    std::thread::spawn(move || {
        let text =
            |bytes: Option<&[u8]>| String::from_utf8_lossy(bytes.unwrap_or_default()).into_owned();
        while !sender.is_closed() {
            let Some(Ok(record)) = consumer.poll(Duration::from_millis(50)) else { continue };
            let position = record.headers().and_then(|headers| headers.iter().last()?.value);
            let arrival = Arrival {
                at: Instant::now(),
                key: text(record.key()),
                payload: text(record.payload()),
                position: text(position),
            };
            let _ = sender.blocking_send(arrival);
        }
    });
    Ok(receiver)
}
