//! The real binary, on real Postgres and real Apache Kafka. `./dev test` installs both.

#[path = "../harness/mod.rs"]
mod harness;

mod backpressure;
mod cli;
mod connecting;
mod demo;
mod exactly_once;
mod failover;
mod guards;
mod harmless;
mod init;
mod kafka_faults;
mod kafka_login;
mod order;
mod poison;
mod publications;
mod record;
mod resuming;
mod shutdown;
mod soak;
mod standbys;
