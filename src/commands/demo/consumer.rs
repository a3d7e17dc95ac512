//! Reads the demo's topic, as any consumer would.

use std::time::{Duration, Instant};

use tokio::sync::mpsc;

use crate::kafka::{KafkaConfig, TopicFollower};
use crate::model::error::Result;
use crate::model::header;

pub(super) struct Arrival {
    pub at: Instant,
    pub key: String,
    pub payload: String,
    pub position: String,
}

/// Reads on a thread of its own, until the receiver is dropped.
pub(super) fn watch(kafka: &KafkaConfig, topic: &str) -> Result<mpsc::Receiver<Arrival>> {
    let follower = TopicFollower::new(kafka, topic)?;
    let (sender, receiver) = mpsc::channel(64);
    std::thread::spawn(move || {
        let text =
            |bytes: Option<&[u8]>| String::from_utf8_lossy(bytes.unwrap_or_default()).into_owned();
        while !sender.is_closed() {
            let Some(record) = follower.poll(Duration::from_millis(50)) else { continue };
            let position =
                record.headers().filter(|(name, _)| *name == header::POSITION.as_bytes()).last();
            let arrival = Arrival {
                at: Instant::now(),
                key: text(record.key()),
                payload: text(record.value()),
                position: text(position.and_then(|(_, value)| value)),
            };
            let _ = sender.blocking_send(arrival);
        }
    });
    Ok(receiver)
}
