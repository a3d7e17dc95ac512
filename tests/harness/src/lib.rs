//! Real servers on loopback, and the real binary, for end-to-end tests and benchmarks.
//!
//! Postgres is reached through the `postgres` crate and Kafka through a plain consumer, so no
//! expectation passes through the product's own code.

#![allow(clippy::new_without_default, reason = "`new` starts a server or runs a program")]

mod advice;
mod background;
mod certificates;
mod connect;
mod database;
mod docs;
mod environment;
mod fixtures;
mod flags;
mod http_server;
mod kafka;
mod order;
mod outbox;
mod process;
mod proxy;
mod rds;
mod reader;
mod registry;
mod scram;
mod secrets;
mod signal;
mod versioned_writers;
mod wait;
mod web;
mod writers;

pub use advice::Advice;
pub use background::BackgroundProcess;
pub use certificates::Authority;
pub use connect::Connect;
pub use database::{Database, Postgres};
pub use docs::{from_migration_guide, from_setup_page};
pub use environment::{
    free_port, in_repository, installed, is_blessing, read_from_repository, succeeds, unique,
};
pub use fixtures::{Capture, KEEP_FOREVER, assert_same};
pub use flags::{AT_LEAST_ONCE, EXACTLY_ONCE, MODES, PARK, SKIP};
pub use http_server::MockHttpServer;
pub use kafka::{CHECKPOINT_TOPIC, Kafka, PASSWORD, SUPER_USERS, block_on};
pub use order::{assert_complete_and_ordered, assert_ordered, versions_of};
pub use outbox::{OVERSIZED, Outbox, event_id};
pub use process::{Exit, Running, Walpost, binary};
pub use proxy::Proxy;
pub use rds::MockRds;
pub use reader::{Reader, Record};
pub use registry::{Apicurio, MockRegistry, avro_longs, avro_record};
pub use scram::ScramUsers;
pub use secrets::{SecretFiles, UNSIGNED, unsigned_token};
pub use versioned_writers::VersionedWriters;
pub use wait::{wait_at_most, wait_until};
pub use web::{Listening, http, http_with_json};
pub use writers::Writers;
