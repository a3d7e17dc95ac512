//! The model of the parked events in Postgres, as sql/schema/parking keeps them, and of an operator who
//! decides on them.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::postgres::{Poison, Row};
use crate::model::event::{Lsn, Position};
use crate::parking::event::{Action, ParkedEvent, ParkedQueueId};
use crate::parking::job::{ConfirmLimit, ParkingWrite, StoredParking, WriteResult};

#[derive(Clone)]
pub struct ParkedRow {
    row: Row,
    queue: ParkedQueueId,
    is_stuck: bool,
    pub action: Action,
    is_replaced: bool,
    /// The commit that stored it is in the WAL before this.
    pub stored_at: Lsn,
}

#[derive(Clone, Default)]
pub struct Store {
    revision: u64,
    pub decisions: u64,
    settled: Option<Position>,
    newest: Option<Position>,
    flushed: Lsn,
    confirm_limit: ConfirmLimit,
    pub parked: BTreeMap<Position, ParkedRow>,
    outcomes: BTreeMap<Position, Action>,
}

impl Store {
    /// The first row of each queue.
    fn heads(&self) -> BTreeMap<ParkedQueueId, &ParkedRow> {
        self.parked.values().rev().map(|parked| (parked.queue, parked)).collect()
    }

    /// Each row, and whether it is stuck or behind a row that is.
    fn rows(&self) -> impl Iterator<Item = (&ParkedRow, bool)> {
        let mut stuck = BTreeSet::new();
        self.parked.values().map(move |parked| {
            stuck.extend(parked.is_stuck.then_some(parked.queue));
            (parked, stuck.contains(&parked.queue))
        })
    }

    pub fn take_over(&self) -> StoredParking {
        let (heads, outcomes) = (self.heads(), self.outcomes.iter());
        StoredParking {
            revision: self.revision,
            settled: self.settled,
            newest: self.newest,
            flushed: self.flushed,
            confirm_limit: self.confirm_limit,
            queues: heads.iter().map(|(&queue, head)| (queue, head.row.position)).collect(),
            has_work: heads.values().any(|head| !head.is_stuck),
            outcomes: (outcomes.filter(|(at, _)| Some(**at) > self.settled))
                .map(|(&at, &action)| (at, action, String::new()))
                .collect(),
        }
    }

    pub fn read(&self, most_rows: usize) -> Vec<ParkedEvent> {
        let read = |(parked, _): (&ParkedRow, bool)| {
            let mut event = parked.row.event();
            event.defect = None;
            if parked.is_replaced && parked.action == Action::Send {
                event = event.name_only();
            }
            ParkedEvent { action: parked.action, ..ParkedEvent::new(event, parked.queue, None) }
        };
        self.rows().filter(|(_, is_blocked)| !is_blocked).take(most_rows).map(read).collect()
    }

    /// Gives the queue that the row is in. A row that is parked already stays as it is.
    pub fn park(&mut self, row: Row, parked: &ParkedEvent, stored_at: Lsn) -> ParkedQueueId {
        let (queue, action, is_stuck) = (parked.queue, parked.action, parked.cause.is_some());
        let parked = ParkedRow { row, queue, is_stuck, action, is_replaced: false, stored_at };
        self.newest = self.newest.max(Some(row.position));
        self.parked.entry(row.position).or_insert(parked).queue
    }

    /// `rows` has the row of each parked event. It also gives the released rows that were skipped.
    pub fn write(
        &mut self,
        write: &ParkingWrite,
        rows: Vec<Row>,
        flushed: Lsn,
    ) -> (WriteResult, Vec<Position>) {
        let (mut touched, mut skipped) = (BTreeSet::new(), Vec::new());
        for (row, parked) in rows.into_iter().zip(&write.parked) {
            touched.insert(self.park(row, parked, flushed));
        }
        for note in
            write.outcomes.iter().filter(|note| !self.parked.contains_key(&note.event.position))
        {
            self.outcomes.insert(note.event.position, note.action);
            self.newest = self.newest.max(Some(note.event.position));
        }
        for &last in &write.released {
            let Some(queue) = self.parked.get(&last).map(|parked| parked.queue) else { continue };
            self.parked.retain(|&at, parked| {
                let is_deleted = parked.queue == queue && at <= last;
                skipped.extend((is_deleted && parked.action == Action::Skip).then_some(at));
                !is_deleted
            });
            touched.insert(queue);
            self.settled = self.settled.max(Some(last));
        }
        for event in &write.splits {
            let (old, new) = (ParkedQueueId::of_topic(&event.topic), ParkedQueueId::of_key(event));
            let moves = |parked: &&mut ParkedRow| {
                parked.queue == old && ParkedQueueId::of_key(&parked.row.event()) == new
            };
            self.parked.values_mut().filter(moves).for_each(|parked| parked.queue = new);
            touched.extend([old, new]);
        }
        for (event, _) in &write.stuck {
            self.parked.entry(event.position).and_modify(|parked| parked.is_stuck = true);
        }
        self.revision += 1;
        (self.flushed, self.confirm_limit) = (flushed, write.confirm_limit);
        self.settled = self.settled.max(write.settled);
        let heads = self.heads();
        let written = WriteResult {
            revision: self.revision,
            settled: self.settled,
            flushed,
            has_work: touched
                .iter()
                .any(|queue| heads.get(queue).is_some_and(|head| !head.is_stuck)),
            emptied: touched.into_iter().filter(|queue| !heads.contains_key(queue)).collect(),
            ..WriteResult::default()
        };
        (written, skipped)
    }

    /// Gives any command on any row that `walpost.decide` lets an operator touch. Says whether it did.
    pub fn decide(&mut self, rng: &mut Rng) -> bool {
        let wants_stuck = rng.u32(..4) > 0;
        let open = self
            .rows()
            .filter(|&(parked, is_blocked)| is_blocked && parked.is_stuck == wants_stuck);
        let open: Vec<_> = open.map(|(parked, _)| parked.row.position).collect();
        let Some(parked) = rng.choice(open).and_then(|at| self.parked.get_mut(&at)) else {
            return false;
        };
        match rng.u32(..6) {
            0 => parked.action = Action::Skip,
            1 => parked.action = Action::DeadLetter,
            2 => (parked.action, parked.is_replaced) = (Action::Send, true),
            _ if parked.row.poison == Some(Poison::Unreadable) && !parked.is_replaced => {
                return false;
            }
            _ => parked.action = Action::Send,
        }
        parked.is_stuck = false;
        self.decisions += 1;
        true
    }
}
