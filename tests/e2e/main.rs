//! The real binary, on real Postgres and real Apache Kafka. `./dev test` installs both.

#[path = "../harness/src/lib.rs"]
mod harness;

mod architecture;
mod backfill;
mod backpressure;
mod cli;
mod connecting;
mod demo;
mod deploy;
mod doctor;
mod exactly_once;
mod failover;
mod forgotten_producers;
mod guards;
mod harmless;
mod init;
mod kafka_faults;
mod kafka_login;
mod layouts;
mod listen;
mod order;
mod parked_command;
mod parking;
mod parking_faults;
mod pipelines;
mod placement;
mod poison;
mod policies;
mod publications;
mod record;
mod recover;
mod replay;
mod resuming;
mod retention;
mod sample;
mod schema;
mod shutdown;
mod soak;
mod standbys;
mod status;
mod teardown;
mod transaction_ids;
mod verify;
mod versions;
