//! Everything that talks to Kafka, through librdkafka.
//!
//! - **Settings.** `sources` gathers the user's `properties`, also from a `property_file`. `config` holds them,
//!   and gives the newest `login`, which `login_trial` can try. `java` translates a file of Java's client.
//! - **Clients.** `client` creates every client from a login, and `callbacks` collects what each client
//!   reports. `errors` says what each error means.
//! - **Sending.** `router` picks an event's partition from what `topics` has looked up. `producer`
//!   holds it as an `owned_record` in `batcher`, which keeps the order, until `enqueue` gives its
//!   batch to librdkafka. `absent_topic` explains a topic that the look-up has not found.
//! - **Exactly-once.** `transactions` commits events together with a `checkpoint`, which is stored
//!   in the `checkpoint_topic`. `checkpoint_reader` reads it without fencing the leader, and watches
//!   for the leader's `heartbeat`. The leader's `checkpoint_watch` notices a topic that is damaged.
//! - **Reading.** `reader` reads ranges of offsets, `scanner` uses it to read whole topics, and
//!   `follower` reads records as they arrive. `cluster` puts a question to each broker.
//!
//! `admin` and `ffi` wrap the librdkafka calls that the rdkafka crate lacks. `batcher`, `router`
//! and `checkpoint` do no I/O, so the relay and its simulation use them directly.

mod absent_topic;
mod admin;
pub mod batcher;
mod blocking;
mod callbacks;
pub mod checkpoint;
mod checkpoint_reader;
mod checkpoint_topic;
mod checkpoint_watch;
mod client;
pub mod cluster;
mod config;
mod enqueue;
mod errors;
mod ffi;
mod follower;
mod heartbeat;
mod java;
mod login;
mod login_trial;
mod owned_record;
mod producer;
mod properties;
mod property_file;
mod reader;
pub mod router;
mod scanner;
mod sources;
pub mod tools;
mod topics;
mod transactions;

pub use absent_topic::{absent_topic, redirect};
pub use blocking::blocking;
pub use checkpoint_reader::{Activity, CheckpointReader, LastWrites};
pub use checkpoint_topic::{forbidden_checkpoints, uncompacted_checkpoints};
pub use checkpoint_watch::{CheckpointTopicState, CheckpointTopicWatch};
pub use config::KafkaConfig;
pub use errors::{NoTopic, Notice, login_refused};
pub use follower::TopicFollower;
pub use heartbeat::Heartbeats;
pub use java::read_java_properties;
pub use login::{Login, TokenFlag};
pub use login_trial::try_login;
pub use producer::{Producer, Unsent};
pub use reader::Record;
pub use scanner::{PartitionRange, Scanner, TopicDescription, TopicRange};
pub use sources::KafkaSources;
pub use topics::{TopicAnswer, Topics};
pub use transactions::Transactions;
