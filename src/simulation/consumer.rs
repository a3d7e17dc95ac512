//! Checks the promises: compares what a consumer sees with what was committed. It knows nothing of the relay.

use super::kafka::Record;
use super::postgres::{Postgres, Row};
use super::store::Store;
use crate::model::event::{Delivery, Position};
use crate::parking::event::Action;

#[derive(Clone, Copy, PartialEq)]
enum EventState {
    Waiting,
    Visible,
    DeadLettered,
    Skipped,
    /// It is noted as dead-lettered, and the dead letter is yet to be seen.
    DeadLetterDue,
}

pub struct Consumer {
    rows: Vec<Row>,
    states: Vec<EventState>,
    /// The index of the first row that is still waiting.
    oldest: usize,
    duplicates: usize,
}

impl Consumer {
    pub fn new(postgres: &Postgres) -> Self {
        let rows = postgres.rows();
        Self { states: vec![EventState::Waiting; rows.len()], rows, oldest: 0, duplicates: 0 }
    }

    fn index(&self, position: Position) -> usize {
        self.rows.binary_search_by_key(&position, |row| row.position).unwrap()
    }

    fn waiting(&self) -> impl Iterator<Item = &Row> {
        let rows = self.rows.iter().zip(&self.states).skip(self.oldest);
        rows.filter(|(_, state)| **state == EventState::Waiting).map(|(row, _)| row)
    }

    fn settle(&mut self, position: Position, state: EventState) {
        let index = self.index(position);
        self.states[index] = state;
        self.oldest += self.states[self.oldest..]
            .iter()
            .take_while(|state| **state != EventState::Waiting)
            .count();
    }

    pub fn row(&self, position: Position) -> Row {
        self.rows[self.index(position)]
    }

    fn state(&self, position: Position) -> EventState {
        self.states[self.index(position)]
    }

    /// The first row that is still waiting, and is not parked.
    fn first_unsent(&self, store: &Store) -> Option<&Row> {
        self.waiting().find(|row| !store.parked.contains_key(&row.position))
    }

    /// No loss: the slot passes no waiting row, unless it is parked by a commit that the stream has passed.
    pub fn check_slot(&self, postgres: &Postgres, store: &Store) {
        let is_safe = |row: &&Row| {
            store
                .parked
                .get(&row.position)
                .is_some_and(|parked| parked.stored_at <= postgres.streamed)
        };
        let mut passed = self.waiting().take_while(|row| row.position.commit < postgres.confirmed);
        let lost = passed.find(|row| !is_safe(row));
        assert!(lost.is_none(), "the slot is confirmed past {lost:?}");
    }

    /// Order: the record overtakes no earlier event of its key. `is_late` says that its sender is no longer
    /// the leader, and so knows nothing of an operator's later decisions.
    pub fn handle_visible(
        &mut self,
        &Record { row, is_dead_letter, .. }: &Record,
        is_late: bool,
        store: &Store,
    ) {
        let is_not_to_be_sent = |other: &Row| {
            store.parked.get(&other.position).is_some_and(|parked| parked.action != Action::Send)
        };
        match self.state(row.position) {
            EventState::Visible => return self.duplicates += 1,
            _ if is_dead_letter => return self.settle(row.position, EventState::DeadLettered),
            state if is_late && (state != EventState::Waiting || is_not_to_be_sent(&row)) => {
                return self.settle(row.position, EventState::Visible);
            }
            _ => {}
        }
        let has_same_key = |other: &Row| (other.topic, other.key) == (row.topic, row.key);
        let mut earlier = self.waiting().take_while(|other| other.position < row.position);
        let overtaken = earlier.find(|other| has_same_key(other) && !is_not_to_be_sent(other));
        assert!(overtaken.is_none(), "{row:?} overtook {overtaken:?}");
        drop(earlier);
        let mut later = self.rows.iter().zip(&self.states).skip(self.index(row.position));
        let ahead = later
            .find(|(other, state)| has_same_key(other) && **state == EventState::Visible)
            .map(|(other, _)| other);
        assert!(ahead.is_none(), "{ahead:?} overtook {row:?}");
        self.settle(row.position, EventState::Visible);
    }

    /// Exactly-once: no event is there twice, and a Postgres transaction that fits the buffer is whole.
    pub fn handle_committed(&mut self, records: &[Record], max_buffer: usize, store: &Store) {
        for record in records {
            // A dead letter's note is written before its transaction commits.
            let state = self.state(record.row.position);
            assert!(
                state == EventState::Waiting
                    || (state == EventState::DeadLetterDue && record.is_dead_letter),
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
        let size = |row: &Row| row.event().size() + if row.poison.is_some() { 200 } else { 0 };
        let fits = whole.map(size).sum::<usize>() <= max_buffer;
        let missing = (self.first_unsent(store))
            .filter(|row| row.position.commit < commit || (fits && row.position.commit == commit));
        assert!(missing.is_none(), "a Kafka transaction was committed without {missing:?}");
    }

    /// The poison policy has skipped or dead-lettered the event.
    pub fn handle_noted(&mut self, position: Position, action: Action) {
        let row = self.row(position);
        assert!(row.poison.is_some(), "it gave up on the innocent {row:?}");
        match (action, self.state(position)) {
            (Action::DeadLetter, EventState::Waiting) => {
                self.settle(position, EventState::DeadLetterDue)
            }
            (Action::Skip, EventState::DeadLetterDue) => self.settle(position, EventState::Skipped),
            _ => self.handle_skipped(position),
        }
    }

    pub fn check_nothing_is_lost(&self, store: &Store) {
        let mut rows = self.rows.iter().zip(&self.states);
        let due = rows.find(|(_, state)| **state == EventState::DeadLetterDue).map(|(row, _)| row);
        let lost = self.first_unsent(store).or(due);
        assert!(lost.is_none(), "it has lost {lost:?}");
    }

    pub fn duplicates(&self) -> usize {
        self.duplicates
    }

    pub fn handle_skipped(&mut self, position: Position) {
        if self.state(position) == EventState::Waiting {
            self.settle(position, EventState::Skipped);
        }
    }

    /// The stream halts only at a poison event, and only after all that comes before it.
    pub fn check_halt(&self, position: Position, delivery: Delivery, store: &Store) {
        let row = self.row(position);
        assert!(row.poison.is_some(), "it halted on the innocent {row:?}");
        let unsent = self.first_unsent(store).filter(|oldest| match delivery {
            Delivery::AtLeastOnce => oldest.position < position,
            Delivery::ExactlyOnce => oldest.position.commit < position.commit,
        });
        assert!(unsent.is_none(), "it halted on {row:?} before it had delivered {unsent:?}");
    }
}
