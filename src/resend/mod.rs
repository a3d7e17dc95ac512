//! Works with the rows that the outbox retains: `verify`, `replay`, `recover`, a backfill, a sample
//! and `teardown`.
//!
//! An `archive` reads rows under one snapshot. `evidence` gathers what Kafka and the `walpost` schema
//! have of them, `judge` gives each its standing, and a `sink` sends those that are to be sent.
//! What grows with the number of events goes through a `sorter`, and so to disk.

mod archive;
pub mod backfill;
pub mod checkpoint;
mod coverage;
mod evidence;
mod facts;
pub mod handover;
mod judge;
pub mod list_sender;
mod matching;
pub mod policy;
mod progress;
mod queue;
pub mod recent_topics;
pub mod recover;
pub mod recovery_writes;
pub mod replay;
pub mod sample;
mod selection;
mod send;
mod sink;
mod sorter;
mod sources;
mod status;
mod survey;
pub mod verify;
mod verify_order;
mod wraparound;

pub use facts::DeliveryStatus;
pub use selection::{Moment, Range, Selection};
