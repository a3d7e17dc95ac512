//! What parking writes to the `walpost` schema, and what it reads back. sql/schema/parking/tables.sql has
//! the tables.

use super::event::{Action, ParkedEvent, ParkedQueueId};
use crate::model::event::{Event, Lsn, Position};

/// What parking asks of Postgres, one job at a time.
#[derive(Clone, Debug)]
pub enum Job {
    /// Then call `Parking::handle_written`.
    Write(ParkingWrite),
    /// Read about this many bytes of released events, and then call `Parking::handle_page`.
    Read(usize),
}

/// The note that an event was skipped or dead-lettered.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The event without its payload and headers.
    pub event: Event,
    pub action: Action,
    pub cause: String,
}

/// How far the slot may go without putting a stored event at risk in a failover. It may go to `now` at
/// once, and to `next` when the stream has reached `until`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ConfirmLimit {
    pub now: Lsn,
    pub next: Lsn,
    pub until: Lsn,
}

/// The changes that one Postgres transaction makes.
#[derive(Clone, Debug, Default)]
pub struct ParkingWrite {
    /// Every event up to this one is delivered, parked or noted.
    pub settled: Option<Position>,
    pub confirm_limit: ConfirmLimit,
    pub parked: Vec<ParkedEvent>,
    pub outcomes: Vec<Outcome>,
    /// The last delivered event of each released queue. It is deleted, with all before it in its queue.
    pub released: Vec<Position>,
    /// The key of each of these events moves out of its topic's queue, into a queue of its own.
    pub splits: Vec<Event>,
    /// Released events that could not be sent after all, and why.
    pub stuck: Vec<(Event, String)>,
}

#[derive(Clone, Debug, Default)]
pub struct WriteResult {
    /// Counts the writes of all leaders, this one included.
    pub revision: u64,
    pub settled: Option<Position>,
    /// The write's commit is in the WAL before this.
    pub flushed: Lsn,
    /// A queue that the write has touched has events to release.
    pub has_work: bool,
    pub emptied: Vec<ParkedQueueId>,
    /// How many of the write's events were not parked already.
    pub new_rows: u64,
}

/// What a new leader finds in the schema.
#[derive(Clone, Debug, Default)]
pub struct StoredParking {
    pub revision: u64,
    pub settled: Option<Position>,
    /// The last event that was parked or noted.
    pub newest: Option<Position>,
    /// Every write so far is in the WAL before this.
    pub flushed: Lsn,
    pub confirm_limit: ConfirmLimit,
    /// Each queue, with the position of its first event.
    pub queues: Vec<(ParkedQueueId, Position)>,
    /// A queue has events to release.
    pub has_work: bool,
    /// The skipped and dead-lettered events that can stream again, with their causes.
    pub outcomes: Vec<(Position, Action, String)>,
}

impl StoredParking {
    /// Whether the pipeline has never parked, skipped or dead-lettered an event.
    pub fn is_empty(&self) -> bool {
        let has_events = !self.queues.is_empty() || !self.outcomes.is_empty();
        self.revision == 0 && self.settled.is_none() && self.newest.is_none() && !has_events
    }
}
