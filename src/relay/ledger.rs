//! Works out which LSN may be confirmed. Nothing else can make a [`Confirmable`].
//!
//! The ledger lists the stream's events in commit order. A boundary, which is the end of a commit or
//! a keepalive between transactions, is noted behind the last event before it. It becomes confirmable
//! when that event and all earlier ones are delivered.

use std::collections::VecDeque;

use super::sender::RecordNumber;
use crate::model::event::{Lsn, Position, TimedPosition};

/// An LSN before which every event is delivered, so that Postgres may forget it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Confirmable(Lsn);

impl Confirmable {
    pub fn lsn(self) -> Lsn {
        self.0
    }
}

/// The start of the stream, up to the first event that is still on its way.
#[derive(Clone, Copy, Debug)]
struct Prefix {
    last_boundary: Lsn,
    last_event: Option<TimedPosition>,
}

#[derive(Debug)]
struct Entry {
    event: TimedPosition,
    record: RecordNumber,
    /// The last boundary between this event and the next.
    boundary: Option<Lsn>,
}

#[derive(Debug)]
pub struct Ledger {
    /// The events behind `acknowledged`.
    entries: VecDeque<Entry>,
    acknowledged: Prefix,
    /// While a Kafka transaction is open, only what was acknowledged before it counts as delivered.
    before_transaction: Option<Prefix>,
    /// The furthest that the slot may go. It is `None` unless parking sets it.
    slot_limit: Option<Lsn>,
}

impl Ledger {
    /// `confirmed` is the slot's LSN. `delivered` is the last event that an earlier attempt delivered.
    pub(super) fn new(confirmed: Lsn, delivered: Option<TimedPosition>) -> Self {
        Self {
            entries: VecDeque::new(),
            acknowledged: Prefix { last_boundary: confirmed, last_event: delivered },
            before_transaction: None,
            slot_limit: None,
        }
    }

    pub(super) fn push_event(&mut self, event: TimedPosition, record: RecordNumber) {
        let last = self.entries.back().map(|entry| entry.event).or(self.acknowledged.last_event);
        let position = event.position;
        assert!(
            last.is_none_or(|last| last.position < position),
            "event {position} is out of order"
        );
        self.entries.push_back(Entry { event, record, boundary: None });
    }

    /// Notes that every event committed before `lsn` has been pushed.
    pub(super) fn push_boundary(&mut self, lsn: Lsn) {
        match self.entries.back_mut() {
            Some(entry) => entry.boundary = entry.boundary.max(Some(lsn)),
            None => self.acknowledged.last_boundary = self.acknowledged.last_boundary.max(lsn),
        }
    }

    /// Takes the sender's word that every record before `first_unfinished` is finished.
    pub(super) fn advance(&mut self, first_unfinished: RecordNumber) {
        while let Some(&Entry { event, record, boundary }) = self.entries.front()
            && record < first_unfinished
        {
            self.entries.pop_front();
            let last_boundary = self.acknowledged.last_boundary.max(boundary.unwrap_or_default());
            self.acknowledged = Prefix { last_boundary, last_event: Some(event) };
        }
    }

    pub fn confirmable(&self) -> Confirmable {
        let lsn = self.delivered_before();
        Confirmable(self.slot_limit.map_or(lsn, |limit| limit.min(lsn)))
    }

    /// Every event that was committed before this LSN is delivered.
    pub fn delivered_before(&self) -> Lsn {
        self.delivered().last_boundary
    }

    /// Every event up to this one is delivered.
    pub fn last_delivered(&self) -> Option<TimedPosition> {
        self.delivered().last_event
    }

    /// A stream starts at the slot, so it may begin with events that need not be sent again.
    pub fn has_delivered(&self, position: Position) -> bool {
        self.last_delivered().is_some_and(|last| position <= last.position)
    }

    pub fn oldest_unacknowledged(&self) -> Option<TimedPosition> {
        self.entries.front().map(|entry| entry.event)
    }

    fn delivered(&self) -> Prefix {
        self.before_transaction.unwrap_or(self.acknowledged)
    }

    /// Exactly-once: the checkpoint in Kafka shows that every event up to this one is delivered.
    pub(super) fn handle_checkpoint(&mut self, delivered: TimedPosition) {
        // What this process knows can be later, since an event that is not sent makes no checkpoint.
        let own = self.acknowledged.last_event.filter(|own| own.position > delivered.position);
        self.acknowledged.last_event = own.or(Some(delivered));
    }

    pub(super) fn handle_open_transaction(&mut self) {
        self.before_transaction.get_or_insert(self.acknowledged);
    }

    pub(super) fn handle_committed_transaction(&mut self) {
        self.before_transaction = None;
    }

    pub(super) fn slot_limit(&self) -> Option<Lsn> {
        self.slot_limit
    }

    /// Keeps the confirmable LSN at or before `limit`. A limit can only hold it back.
    pub(super) fn set_slot_limit(&mut self, limit: Option<Lsn>) {
        self.slot_limit = limit;
    }
}
