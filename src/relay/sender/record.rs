//! The words in which the sender and its callers talk about one record.

use crate::kafka::Unsent;
use crate::kafka::router::Route;
use crate::model::event::{Event, Label, Position};
use crate::model::poison::Defect;

/// Ties a delivery report to its record. A sender numbers its records in order, from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecordNumber(pub usize);

/// Names a record in a way that stays the same when it is sent again by another producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecordId {
    pub origin: Origin,
    pub position: Position,
    pub kind: RecordKind,
}

/// Where a record's event was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Slot,
    /// It was read back from a table, because an operator asked for that.
    Table,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RecordKind {
    Event,
    /// It goes to the dead-letter topic in the event's place.
    DeadLetter,
    /// A dead letter that names the event's row, and leaves out its payload.
    Pointer,
}

/// A record that may go to the producer now.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing<'a> {
    pub record: &'a Event,
    pub id: RecordId,
    pub number: RecordNumber,
    pub route: Route,
}

/// A record that is in flight with no other.
#[derive(Debug)]
pub struct LoneRecord {
    pub event: Label,
    pub(super) size: usize,
    pub(super) bare_size: usize,
    /// A broker closes the connection at this record, and no setting is known to explain that.
    pub(super) is_dropped: bool,
}

impl LoneRecord {
    pub fn why_dropped(&self) -> String {
        format!(
            "the broker closes the connection at {}, whose {} bytes may be more than its socket.request.max.bytes",
            self.event, self.size
        )
    }
}

/// Puts a record into the producer's queue. A record that is taken gets exactly one report.
pub type Produce<'a> = dyn FnMut(Outgoing<'_>) -> Result<(), Unsent> + 'a;

/// Why a record has to be offered again later.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::enum_variant_names, reason = "each reads as a phrase, as in `Wait::ForTurn`")]
pub enum Wait {
    /// Earlier work must finish first: a report, a commit or a write is due.
    ForTurn,
    /// The caller must encode the record against its schemas.
    ForEncoding,
    /// The caller must look this topic up, and pass the answer on.
    ForTopic { topic: String, event: Option<Box<Label>> },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NotSent {
    Wait(Wait),
    /// Kafka will not take this record. The caller's poison policy decides what happens next.
    Rejected(Defect),
}

impl From<Wait> for NotSent {
    fn from(wait: Wait) -> Self {
        Self::Wait(wait)
    }
}
