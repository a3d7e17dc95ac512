//! Keeps sent events in order, to find the acknowledged prefix and the WAL that it covers.

use std::collections::VecDeque;

use super::router::Route;
use crate::event::{Lsn, Position};

/// A position that Postgres may forget. Only the ledger can make one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Confirmable(Lsn);

impl Confirmable {
    pub fn lsn(self) -> Lsn {
        self.0
    }
}

/// Ties a delivery report to its event. Tickets count up from 0, and wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(pub usize);

#[derive(Debug)]
pub(super) struct Entry {
    pub position: Position,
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
    confirmable: Lsn,
    /// The end of the acknowledged prefix.
    pub delivered: Option<Position>,
}

impl Ledger {
    pub fn new(confirmed: Lsn, delivered: Option<Position>) -> Self {
        Self {
            entries: VecDeque::new(),
            first_ticket: 0,
            bytes: 0,
            confirmable: confirmed,
            delivered,
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn oldest(&self) -> Option<Position> {
        self.entries.front().map(|entry| entry.position)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn confirmable(&self) -> Confirmable {
        Confirmable(self.confirmable)
    }

    pub fn next_ticket(&self) -> Ticket {
        Ticket(self.first_ticket.wrapping_add(self.entries.len()))
    }

    pub fn push(&mut self, position: Position, route: Route, cost: usize) {
        let last = self.entries.back().map(|entry| entry.position).or(self.delivered);
        assert!(last < Some(position), "event {position} is out of order");
        self.entries.push_back(Entry {
            position,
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
            None => self.confirmable = self.confirmable.max(lsn),
        }
    }

    pub fn entry(&self, ticket: Ticket) -> &Entry {
        &self.entries[ticket.0.wrapping_sub(self.first_ticket)]
    }

    pub fn acknowledge(&mut self, ticket: Ticket) {
        self.entries[ticket.0.wrapping_sub(self.first_ticket)].acknowledged = true;
        while let Some(Entry { acknowledged: true, position, cost, boundary, .. }) =
            self.entries.front()
        {
            self.bytes -= cost;
            self.delivered = Some(*position);
            self.confirmable = self.confirmable.max(boundary.unwrap_or_default());
            self.first_ticket = self.first_ticket.wrapping_add(1);
            self.entries.pop_front();
        }
    }
}
