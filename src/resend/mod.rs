//! Works with the rows that the outbox table still holds, rather than with the stream.
//!
//! The commands are `verify`, `replay`, `recover` and `backfill`. `sample` and `recent_topics`
//! serve `walpost doctor`. A command takes up to three steps:
//!
//! 1. **Read.** `table` reads the selected rows under one snapshot.
//! 2. **Compare.** `compare` finds what Kafka and the `walpost` schema have of each row, and gives
//!    the row a [`DeliveryStatus`]. `verify` stops here.
//! 3. **Send.** The rows to send wait in a `send_queue`. `sink` sends them through `list_sender`,
//!    which drives the same ordered sender as the stream uses. For `recover` and a backfill, `send`
//!    also applies the poison `policy`.
//!
//! `recover` and a backfill then give the pipeline a new slot. `replace_slot` holds their common
//! steps, with `recovery_plan`, `lost_rows`, `checkpoint` and `recovery_writes`. In a database that may be a
//! copy, `succession` gives the pipeline a new uuid.
//!
//! Anything that grows with the number of rows goes through `external_sort`, and so to disk.

pub mod backfill;
pub mod checkpoint;
mod compare;
mod external_sort;
pub mod list_sender;
mod lost_rows;
pub mod policy;
mod progress;
pub mod recent_topics;
pub mod recover;
pub mod recovery_plan;
mod recovery_writes;
mod replace_slot;
pub mod replay;
pub mod sample;
mod send;
mod send_queue;
mod sink;
mod succession;
mod table;
pub mod verify;

pub use compare::DeliveryStatus;
pub use table::{Selection, TimeBound, TimeRange};
