//! Talks to Kafka through librdkafka.

mod config;
mod inbox;
mod native;
mod producer;
mod topics;
mod transactions;

pub use config::KafkaConfig;
pub use inbox::Notice;
pub use producer::{Producer, Unsent};
pub use topics::NoTopic;
pub use transactions::Transactions;
