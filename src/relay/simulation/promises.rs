//! What a consumer sees, against what was committed. It knows nothing of the relay.

use super::kafka::Record;
use super::postgres::{Postgres, Row};
use super::store::Store;
use crate::model::event::{Delivery, Position};
use crate::model::parking::Action;

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Waiting,
    Visible,
    DeadLettered,
    Skipped,
    /// It is noted as dead-lettered, and the letter is yet to be seen.
    Owed,
}

pub struct Promises {
    rows: Vec<Row>,
    fates: Vec<Fate>,
    /// The first that is still waiting.
    oldest: usize,
}

impl Promises {
    pub fn new(postgres: &Postgres) -> Self {
        let rows = postgres.rows();
        Self { fates: vec![Fate::Waiting; rows.len()], rows, oldest: 0 }
    }

    fn index(&self, position: Position) -> usize {
        self.rows.binary_search_by_key(&position, |row| row.position).unwrap()
    }

    fn waiting(&self) -> impl Iterator<Item = &Row> {
        let rows = self.rows.iter().zip(&self.fates).skip(self.oldest);
        rows.filter(|(_, fate)| **fate == Fate::Waiting).map(|(row, _)| row)
    }

    fn settle(&mut self, position: Position, fate: Fate) {
        let index = self.index(position);
        self.fates[index] = fate;
        self.oldest +=
            self.fates[self.oldest..].iter().take_while(|f| **f != Fate::Waiting).count();
    }

    pub fn row(&self, position: Position) -> Row {
        self.rows[self.index(position)]
    }

    fn fate(&self, position: Position) -> Fate {
        self.fates[self.index(position)]
    }

    /// The first that is neither dealt with nor parked.
    fn first_unsent(&self, store: &Store) -> Option<&Row> {
        self.waiting().find(|row| !store.parked.contains_key(&row.position))
    }

    /// A parked row counts once the stream has passed its commit.
    pub fn check_slot(&self, postgres: &Postgres, store: &Store) {
        let is_safe = |row: &&Row| {
            store.parked.get(&row.position).is_some_and(|stay| stay.stored_at <= postgres.streamed)
        };
        let mut passed = self.waiting().take_while(|row| row.position.commit < postgres.confirmed);
        let lost = passed.find(|row| !is_safe(row));
        assert!(lost.is_none(), "the slot is confirmed past {lost:?}");
    }

    /// `is_late` says that its sender has been deposed, and knows nothing of later decisions.
    pub fn handle_visible(
        &mut self,
        &Record { row, is_letter, .. }: &Record,
        is_late: bool,
        store: &Store,
    ) {
        let is_given_up = |other: &Row| {
            store.parked.get(&other.position).is_some_and(|stay| stay.action != Action::Send)
        };
        match self.fate(row.position) {
            Fate::Visible => return,
            _ if is_letter => return self.settle(row.position, Fate::DeadLettered),
            fate if is_late && (fate != Fate::Waiting || is_given_up(&row)) => {
                return self.settle(row.position, Fate::Visible);
            }
            _ => {}
        }
        let is_kin = |other: &Row| (other.topic, other.key) == (row.topic, row.key);
        let mut earlier = self.waiting().take_while(|other| other.position < row.position);
        let overtaken = earlier.find(|other| is_kin(other) && !is_given_up(other));
        assert!(overtaken.is_none(), "{row:?} overtook {overtaken:?}");
        drop(earlier);
        let mut later = self.rows.iter().zip(&self.fates).skip(self.index(row.position));
        let ahead = later
            .find(|(other, fate)| is_kin(other) && **fate == Fate::Visible)
            .map(|(other, _)| other);
        assert!(ahead.is_none(), "{ahead:?} overtook {row:?}");
        self.settle(row.position, Fate::Visible);
    }

    pub fn handle_committed(&mut self, records: &[Record], max_buffer: usize, store: &Store) {
        for record in records {
            // A dead letter's note is written before its transaction commits.
            let fate = self.fate(record.row.position);
            assert!(
                fate == Fate::Waiting || (fate == Fate::Owed && record.is_letter),
                "{record:?} is there twice"
            );
            self.handle_visible(record, false, store);
        }
        let streamed = records
            .iter()
            .map(|record| record.row.position)
            .filter(|at| !store.parked.contains_key(at));
        let Some(commit) = streamed.map(|at| at.commit).max() else { return };
        let whole = self.rows.iter().filter(|row| row.position.commit == commit);
        let size = |row: &Row| row.event().size() + if row.flaw.is_some() { 200 } else { 0 };
        let fits = whole.map(size).sum::<usize>() <= max_buffer;
        let missing = (self.first_unsent(store))
            .filter(|row| row.position.commit < commit || (fits && row.position.commit == commit));
        assert!(missing.is_none(), "a Kafka transaction was committed without {missing:?}");
    }

    /// The relay has skipped or dead-lettered it by itself.
    pub fn handle_dropped(&mut self, position: Position, action: Action) {
        let row = self.row(position);
        assert!(row.flaw.is_some(), "it dropped the innocent {row:?}");
        match (action, self.fate(position)) {
            (Action::DeadLetter, Fate::Waiting) => self.settle(position, Fate::Owed),
            (Action::Skip, Fate::Owed) => self.settle(position, Fate::Skipped),
            _ => self.handle_skipped(position),
        }
    }

    pub fn check_drained(&self) {
        let owed = self
            .rows
            .iter()
            .zip(&self.fates)
            .find(|(_, fate)| matches!(fate, Fate::Waiting | Fate::Owed));
        assert!(owed.is_none(), "it has lost {:?}", owed.map(|(row, _)| row));
    }

    pub fn handle_skipped(&mut self, position: Position) {
        if self.fate(position) == Fate::Waiting {
            self.settle(position, Fate::Skipped);
        }
    }

    pub fn check_halt(&self, position: Position, delivery: Delivery, store: &Store) {
        let row = self.row(position);
        assert!(row.flaw.is_some(), "it halted on the innocent {row:?}");
        let unsent = self.first_unsent(store).filter(|oldest| match delivery {
            Delivery::AtLeastOnce => oldest.position < position,
            Delivery::ExactlyOnce => oldest.position.commit < position.commit,
        });
        assert!(unsent.is_none(), "it halted on {row:?} before it had delivered {unsent:?}");
    }
}
