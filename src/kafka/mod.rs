//! Talks to Kafka through librdkafka.

mod admin;
pub mod batcher;
pub mod checkpoint;
mod config;
mod handoff;
mod inbox;
mod native;
mod producer;
pub mod router;
mod scanner;
mod topics;
mod transactions;

pub use config::KafkaConfig;
pub use inbox::{Notice, login_refused};
pub use producer::{Producer, Unsent};
pub use scanner::{PartitionRange, Record, Scanner, TopicFacts, TopicRange};
pub use topics::{NoTopic, TopicAnswer, Topics};
pub use transactions::{Transactions, uncompacted_checkpoints};
