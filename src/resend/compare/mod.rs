//! Compares rows with Kafka and with the `walpost` schema, to find what has become of each event.
//!
//! 1. `input` reads the rows and every trace of their events, and reduces each to a small `digest`.
//!    It reads `large_rows` whole only if they have a record. `encodings` finds the records that a row
//!    can have become under a registered schema.
//! 2. `matching` joins the rows with their traces by event id.
//! 3. `classify` gives each row a `status`. For a row without a trace, `topic_scan` says whether
//!    Kafka may have removed its record.
//! 4. For `verify`, `order` then checks the order of each key's records.
//!
//! Each step is a sort followed by one pass, so memory use does not depend on the number of rows.

mod classify;
mod digest;
mod encodings;
mod input;
mod large_rows;
mod matching;
mod order;
mod status;
mod topic_scan;

pub use classify::{ClassifiedRow, classify};
pub use digest::{BACKFILLED, OrderInKey, RECOVERED, RecordOrigin};
pub use input::ComparisonInput;
pub use order::{FirstRecord, OrderCheck, Overtaker};
pub use status::DeliveryStatus;
