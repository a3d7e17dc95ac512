//! Keeps sent events in order, to find the acknowledged prefix and the WAL that it covers.

use std::collections::{BTreeMap, VecDeque};

use crate::kafka::router::Route;
use crate::model::event::{Lsn, Position, TimedPosition};
use crate::model::parking::ParkedQueueId;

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
    pub delivered: Option<TimedPosition>,
}

impl Prefix {
    pub fn covers(self, position: Position) -> bool {
        self.delivered.is_some_and(|mark| position <= mark.position)
    }

    /// `floor` is where the slot is held, if it is.
    pub fn confirmable(self, floor: Option<Lsn>) -> Confirmable {
        Confirmable(floor.map_or(self.confirmable, |floor| floor.min(self.confirmable)))
    }
}

/// Ties a delivery report to its event. Tickets count up from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub usize);

#[derive(Clone, Copy, Debug)]
enum Origin {
    Stream { committed_at: i64 },
    Parked(ParkedQueueId),
}

#[derive(Debug)]
pub(super) struct Entry {
    pub position: Position,
    origin: Origin,
    /// `None` while it waits for Postgres, and not for Kafka.
    pub route: Option<Route>,
    cost: usize,
    acknowledged: bool,
    /// The last boundary between this event and the next.
    boundary: Option<Lsn>,
}

impl Entry {
    pub fn committed_at(&self) -> Option<i64> {
        match self.origin {
            Origin::Stream { committed_at } => Some(committed_at),
            Origin::Parked(_) => None,
        }
    }
}

#[derive(Debug)]
pub(super) struct Ledger {
    /// From the oldest unacknowledged event on.
    entries: VecDeque<Entry>,
    first_ticket: usize,
    bytes: usize,
    pub prefix: Prefix,
    /// How far the released events of each unit are acknowledged.
    pub released: BTreeMap<ParkedQueueId, Position>,
}

impl Ledger {
    pub fn new(prefix: Prefix) -> Self {
        Self {
            entries: VecDeque::new(),
            first_ticket: 0,
            bytes: 0,
            prefix,
            released: BTreeMap::new(),
        }
    }

    #[cfg(test)]
    pub fn records(&self) -> usize {
        self.entries.iter().filter(|entry| entry.cost > 0).count()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn oldest(&self) -> Option<&Entry> {
        self.entries.front()
    }

    /// Those that Kafka has yet to acknowledge.
    pub fn in_kafka(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| !entry.acknowledged && entry.route.is_some())
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn next_ticket(&self) -> Ticket {
        Ticket(self.first_ticket + self.entries.len())
    }

    pub fn push(
        &mut self,
        TimedPosition { position, committed_at }: TimedPosition,
        route: Option<Route>,
        cost: usize,
    ) -> Ticket {
        let last = self
            .entries
            .back()
            .map(|entry| entry.position)
            .or(self.prefix.delivered.map(|mark| mark.position));
        assert!(last < Some(position), "event {position} is out of order");
        self.append(position, Origin::Stream { committed_at }, route, cost)
    }

    pub fn push_released(
        &mut self,
        position: Position,
        unit: ParkedQueueId,
        route: Option<Route>,
        cost: usize,
    ) -> Ticket {
        self.append(position, Origin::Parked(unit), route, cost)
    }

    fn append(
        &mut self,
        position: Position,
        origin: Origin,
        route: Option<Route>,
        cost: usize,
    ) -> Ticket {
        let ticket = self.next_ticket();
        self.entries.push_back(Entry {
            position,
            origin,
            route,
            cost,
            acknowledged: false,
            boundary: None,
        });
        self.bytes += cost;
        ticket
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

    pub fn leave_to_postgres(&mut self, ticket: Ticket) {
        self.entries[ticket.0 - self.first_ticket].route = None;
    }

    pub fn acknowledge(&mut self, ticket: Ticket) {
        self.entries[ticket.0 - self.first_ticket].acknowledged = true;
        while let Some(&Entry { acknowledged: true, position, origin, cost, boundary, .. }) =
            self.entries.front()
        {
            self.bytes -= cost;
            match origin {
                Origin::Stream { committed_at } => {
                    self.prefix.delivered = Some(TimedPosition { position, committed_at })
                }
                Origin::Parked(unit) => drop(self.released.insert(unit, position)),
            }
            self.prefix.confirmable = self.prefix.confirmable.max(boundary.unwrap_or_default());
            self.first_ticket += 1;
            self.entries.pop_front();
        }
    }
}
