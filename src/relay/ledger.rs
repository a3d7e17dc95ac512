//! Keeps sent events in order, to find the acknowledged prefix and the WAL that it covers.

use std::collections::VecDeque;

use super::router::Route;
use crate::event::{Lsn, Mark, Position};

/// A position that Postgres may forget. Only the ledger can make one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Confirmable(Lsn);

impl Confirmable {
    pub fn lsn(self) -> Lsn {
        self.0
    }
}

/// How far every event is acknowledged.
#[derive(Clone, Copy, Debug)]
pub(super) struct Prefix {
    pub confirmable: Lsn,
    pub delivered: Option<Mark>,
}

impl Prefix {
    pub fn covers(self, position: Position) -> bool {
        self.delivered.is_some_and(|mark| position <= mark.position)
    }

    pub fn confirmable(self) -> Confirmable {
        Confirmable(self.confirmable)
    }
}

/// Ties a delivery report to its event. Tickets count up from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(pub usize);

#[derive(Debug)]
pub(super) struct Entry {
    pub position: Position,
    committed_at: i64,
    pub route: Route,
    cost: usize,
    acknowledged: bool,
    /// The last boundary between this event and the next.
    boundary: Option<Lsn>,
}

#[derive(Debug)]
pub(super) struct Ledger {
    /// From the oldest unacknowledged event on.
    entries: VecDeque<Entry>,
    first_ticket: usize,
    bytes: usize,
    pub prefix: Prefix,
}

impl Ledger {
    pub fn new(prefix: Prefix) -> Self {
        Self { entries: VecDeque::new(), first_ticket: 0, bytes: 0, prefix }
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn oldest(&self) -> Option<&Entry> {
        self.entries.front()
    }

    pub fn unacknowledged(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| !entry.acknowledged)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn next_ticket(&self) -> Ticket {
        Ticket(self.first_ticket + self.entries.len())
    }

    pub fn push(&mut self, Mark { position, committed_at }: Mark, route: Route, cost: usize) {
        let last = self
            .entries
            .back()
            .map(|entry| entry.position)
            .or(self.prefix.delivered.map(|mark| mark.position));
        assert!(last < Some(position), "event {position} is out of order");
        self.entries.push_back(Entry {
            position,
            committed_at,
            route,
            cost,
            acknowledged: false,
            boundary: None,
        });
        self.bytes += cost;
    }

    /// Notes that every event committed before `lsn` has been pushed.
    pub fn push_boundary(&mut self, lsn: Lsn) {
        match self.entries.back_mut() {
            Some(entry) => entry.boundary = entry.boundary.max(Some(lsn)),
            None => self.prefix.confirmable = self.prefix.confirmable.max(lsn),
        }
    }

    pub fn entry(&self, ticket: Ticket) -> &Entry {
        &self.entries[ticket.0 - self.first_ticket]
    }

    pub fn acknowledge(&mut self, ticket: Ticket) {
        self.entries[ticket.0 - self.first_ticket].acknowledged = true;
        while let Some(Entry {
            acknowledged: true, position, committed_at, cost, boundary, ..
        }) = self.entries.front()
        {
            self.bytes -= cost;
            self.prefix.delivered = Some(Mark { position: *position, committed_at: *committed_at });
            self.prefix.confirmable = self.prefix.confirmable.max(boundary.unwrap_or_default());
            self.first_ticket += 1;
            self.entries.pop_front();
        }
    }
}
