//! Reads rows back from the outbox table, as events.
//!
//! `snapshot` does the reading. `selection` turns the user's filters into SQL, `retained` lists the
//! tables to read, and `wraparound` builds the SQL for "past the horizon". `time_zone` checks the
//! zone of a time column that has none.

mod retained;
mod selection;
mod snapshot;
mod time_zone;
mod wraparound;

pub use selection::{Selection, TimeBound, TimeRange};
pub use snapshot::{RowLocator, RowMetadata, SnapshotScope, TableSnapshot};
