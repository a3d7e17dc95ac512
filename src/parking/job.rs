//! What parking writes to the `walpost` schema, and what it reads back. sql/schema/parking/tables.sql has
//! the tables.

use super::event::{Action, ParkedEvent, ParkedQueueId};
use crate::model::event::{Event, Lsn, Position};

/// What parking asks of Postgres, one job at a time.
#[derive(Clone, Debug)]
pub enum Job {
    /// Then call `Parking::handle_written`.
    Write(Write),
    /// Read about this many bytes of released events, and then call `Parking::handle_page`.
    Read(usize),
}

/// An event that was skipped or dead-lettered.
#[derive(Clone, Debug)]
pub struct Dropped {
    /// Without its payload and headers.
    pub event: Event,
    pub action: Action,
    pub cause: String,
}

/// How far the slot may go with no stored event at risk in a failover: to `now` at once, and to
/// `next` when the stream has reached `until`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ConfirmLimit {
    pub now: Lsn,
    pub next: Lsn,
    pub until: Lsn,
}

/// One atomic change.
#[derive(Clone, Debug, Default)]
pub struct Write {
    /// Every event up to this one is delivered or stored.
    pub settled: Option<Position>,
    pub leeway: ConfirmLimit,
    pub parked: Vec<ParkedEvent>,
    pub dropped: Vec<Dropped>,
    /// The last released event of each unit. It goes, with all of the unit before it.
    pub released: Vec<Position>,
    /// Events whose keys leave their topic's unit, with all their rows.
    pub splits: Vec<Event>,
    /// Released events that could not be sent after all, and why.
    pub stuck: Vec<(Event, String)>,
}

#[derive(Clone, Debug, Default)]
pub struct Written {
    pub revision: u64,
    pub settled: Option<Position>,
    /// The write's commit is in the WAL before this.
    pub flushed: Lsn,
    /// A unit that it touched has rows to release.
    pub has_work: bool,
    pub emptied: Vec<ParkedQueueId>,
    /// How many of its events were not parked yet.
    pub new_rows: u64,
}

/// What a new leader finds.
#[derive(Clone, Debug, Default)]
pub struct Stored {
    pub revision: u64,
    pub settled: Option<Position>,
    /// The last event that is stored.
    pub newest: Option<Position>,
    /// Every write so far is in the WAL before this.
    pub flushed: Lsn,
    pub leeway: ConfirmLimit,
    /// Each with its first event.
    pub units: Vec<(ParkedQueueId, Position)>,
    pub has_work: bool,
    /// Those that can stream again, with their causes.
    pub dropped: Vec<(Position, Action, String)>,
}

impl Stored {
    /// Whether the pipeline has never parked, skipped or dead-lettered an event.
    pub fn is_empty(&self) -> bool {
        let has_events = !self.units.is_empty() || !self.dropped.is_empty();
        self.revision == 0 && self.settled.is_none() && self.newest.is_none() && !has_events
    }
}
