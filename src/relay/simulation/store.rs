//! The parked events in Postgres, as sql/ keeps them, and an operator who decides on them.

use std::collections::{BTreeMap, BTreeSet};

use super::World;
use super::postgres::{Row, UnsendablePart};
use crate::model::event::{Lsn, Position};
use crate::model::parking::{
    Action, ConfirmLimit, ParkedEvent, ParkedQueueId, Stored, Write, Written,
};

#[derive(Clone)]
pub struct Stay {
    row: Row,
    unit: ParkedQueueId,
    is_stuck: bool,
    pub action: Action,
    is_replaced: bool,
    /// The stream has passed its commit once it is here.
    pub stored_at: Lsn,
}

#[derive(Clone, Default)]
pub struct Store {
    revision: u64,
    pub decisions: u64,
    settled: Option<Position>,
    newest: Option<Position>,
    flushed: Lsn,
    leeway: ConfirmLimit,
    pub parked: BTreeMap<Position, Stay>,
    outcomes: BTreeMap<Position, Action>,
}

impl Store {
    fn heads(&self) -> BTreeMap<ParkedQueueId, &Stay> {
        self.parked.values().rev().map(|stay| (stay.unit, stay)).collect()
    }

    pub fn take(&self) -> Stored {
        let (heads, outcomes) = (self.heads(), self.outcomes.iter());
        Stored {
            revision: self.revision,
            settled: self.settled,
            newest: self.newest,
            flushed: self.flushed,
            leeway: self.leeway,
            units: heads.iter().map(|(&unit, stay)| (unit, stay.row.position)).collect(),
            has_work: heads.values().any(|stay| !stay.is_stuck),
            dropped: (outcomes.filter(|(at, _)| Some(**at) > self.settled))
                .map(|(&at, &action)| (at, action, String::new()))
                .collect(),
        }
    }

    /// Each row, and whether it is stuck or behind one that is.
    fn holdings(&self) -> impl Iterator<Item = (&Stay, bool)> {
        let mut held = BTreeSet::new();
        self.parked.values().map(move |stay| {
            held.extend(stay.is_stuck.then_some(stay.unit));
            (stay, held.contains(&stay.unit))
        })
    }

    pub fn read(&self, most_rows: usize) -> Vec<ParkedEvent> {
        let parked = |(stay, _): (&Stay, bool)| {
            let mut event = stay.row.event();
            event.defect = None;
            if stay.is_replaced && stay.action == Action::Send {
                event = event.stub();
            }
            ParkedEvent { event, unit: stay.unit, cause: None, flaw: None, action: stay.action }
        };
        self.holdings().filter(|(_, is_held)| !is_held).take(most_rows).map(parked).collect()
    }
}

impl World {
    pub fn write(&mut self, write: Write) -> Written {
        let outcomes = write.dropped.iter().map(|dropped| (dropped.event.position, dropped.action));
        if !self.has_store {
            outcomes.for_each(|(at, action)| self.promises.handle_dropped(at, action));
            return Written::default();
        }
        let flushed = self.postgres.log_commit();
        match write.dropped.is_empty() && write.released.is_empty() && write.stuck.is_empty() {
            true => self.losable.push((flushed, self.store.clone())),
            false => self.losable.clear(),
        }
        let (store, mut touched) = (&mut self.store, BTreeSet::new());
        for ParkedEvent { event, unit, cause, .. } in &write.parked {
            let row = self.promises.row(event.position);
            assert!(
                cause.is_none() || row.flaw.is_some() || row.topic == 1,
                "it blames the innocent {row:?}"
            );
            let (unit, is_stuck, action) = (*unit, cause.is_some(), Action::Send);
            let stay = Stay { row, unit, is_stuck, action, is_replaced: false, stored_at: flushed };
            touched.insert(store.parked.entry(row.position).or_insert(stay).unit);
            store.newest = store.newest.max(Some(row.position));
        }
        for (at, action) in outcomes.filter(|(at, _)| !store.parked.contains_key(at)) {
            self.promises.handle_dropped(at, action);
            store.outcomes.insert(at, action);
            store.newest = store.newest.max(Some(at));
        }
        for &last in &write.released {
            let Some(unit) = store.parked.get(&last).map(|stay| stay.unit) else { continue };
            store.parked.retain(|&at, stay| {
                let goes = stay.unit == unit && at <= last;
                if goes && stay.action == Action::Skip {
                    self.promises.handle_skipped(at);
                }
                !goes
            });
            touched.insert(unit);
            store.settled = store.settled.max(Some(last));
        }
        for event in &write.splits {
            let (old, new) = (ParkedQueueId::of_topic(&event.topic), ParkedQueueId::of_key(event));
            let moves = |stay: &&mut Stay| {
                stay.unit == old && ParkedQueueId::of_key(&stay.row.event()) == new
            };
            store.parked.values_mut().filter(moves).for_each(|stay| stay.unit = new);
            touched.extend([old, new]);
        }
        for (event, _) in &write.stuck {
            store.parked.entry(event.position).and_modify(|stay| stay.is_stuck = true);
        }
        (store.revision, store.flushed, store.leeway) = (store.revision + 1, flushed, write.leeway);
        store.settled = store.settled.max(write.settled);
        let heads = store.heads();
        Written {
            revision: store.revision,
            settled: store.settled,
            flushed,
            has_work: touched.iter().any(|unit| heads.get(unit).is_some_and(|stay| !stay.is_stuck)),
            emptied: touched.into_iter().filter(|unit| !heads.contains_key(unit)).collect(),
            ..Written::default()
        }
    }

    /// Any command on any row that `walpost.decide` lets an operator touch.
    pub fn decide(&mut self) {
        let wants_stuck = self.rng.u32(..4) > 0;
        let open = self
            .store
            .holdings()
            .filter(|&(stay, is_held)| is_held && stay.is_stuck == wants_stuck);
        let open: Vec<_> = open.map(|(stay, _)| stay.row.position).collect();
        let Some(stay) = self.rng.choice(open).and_then(|at| self.store.parked.get_mut(&at)) else {
            return;
        };
        match self.rng.u32(..6) {
            0 => stay.action = Action::Skip,
            1 => stay.action = Action::DeadLetter,
            2 => (stay.action, stay.is_replaced) = (Action::Send, true),
            _ if stay.row.flaw == Some(UnsendablePart::Defect) && !stay.is_replaced => return,
            _ => stay.action = Action::Send,
        }
        stay.is_stuck = false;
        self.store.decisions += 1;
        self.losable.clear();
    }

    /// The standby has all that was streamed, and the slot's position, but not the latest parked rows.
    pub fn fail_over(&mut self) {
        let lost = self.losable.drain(..).find(|(lsn, _)| *lsn > self.postgres.streamed);
        if let Some((_, before)) = lost {
            self.store = before;
        }
        (self.postgres.holder, self.postgres.timeline) = (None, self.postgres.timeline + 1);
    }
}
