//! Talks to Kafka through librdkafka.

mod admin;
pub mod batcher;
mod callbacks;
pub mod checkpoint;
mod config;
mod enqueue;
mod ffi;
mod producer;
pub mod router;
mod scanner;
mod topics;
mod transactions;

pub use callbacks::{Notice, login_refused};
pub use config::KafkaConfig;
pub use producer::{Producer, Unsent};
pub use scanner::{PartitionRange, Record, Scanner, TopicFacts, TopicRange};
pub use topics::{NoTopic, TopicAnswer, Topics};
pub use transactions::{Transactions, uncompacted_checkpoints};
