//! Talks to Kafka through librdkafka.

mod config;
mod native;
mod producer;
mod topics;

pub use config::KafkaConfig;
pub use producer::{Notice, Producer, Unsent};
pub use topics::NoTopic;
