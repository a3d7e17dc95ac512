//! Runs the real relay, parking, list sender and batcher between models of Postgres and Kafka, in an order
//! that a seed decides. `WALPOST_TEST_SEED=N` runs one seed.
//!
//! - `stream` simulates `walpost run`, and `resend` simulates `replay`, `recover` and the backfill.
//! - `postgres`, `store`, `kafka` and `producer` are the models, and `world` connects them.
//! - `consumer` checks the promises after every step.
//!
//! Each simulation is also run with bugs planted in it, to show that it would find them.

mod consumer;
mod faults;
mod kafka;
mod postgres;
mod process;
mod producer;
mod resend;
mod seeds;
mod store;
mod stream;
mod world;
