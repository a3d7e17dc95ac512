//! What a consumer sees, against what was committed. It knows nothing of the relay.

use super::postgres::{Postgres, Row};
use crate::event::{Delivery, Position};

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Waiting,
    Visible,
    Skipped,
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

    pub fn is_skipped(&self, position: Position) -> bool {
        self.fates[self.index(position)] == Fate::Skipped
    }

    pub fn check_slot(&self, postgres: &Postgres) {
        let lost = self.waiting().next().filter(|row| row.position.commit < postgres.confirmed);
        assert!(lost.is_none(), "the slot is confirmed past {lost:?}");
    }

    pub fn handle_visible(&mut self, row: &Row) {
        let mut earlier = self.waiting().take_while(|other| other.position < row.position);
        let overtaken = earlier.find(|other| (other.topic, other.key) == (row.topic, row.key));
        assert!(overtaken.is_none(), "{row:?} overtook {overtaken:?}");
        drop(earlier);
        self.settle(row.position, Fate::Visible);
    }

    pub fn handle_committed(&mut self, rows: &[Row], max_buffer: usize) {
        for row in rows {
            assert!(
                self.fates[self.index(row.position)] != Fate::Visible,
                "{row:?} is there twice"
            );
            self.handle_visible(row);
        }
        let Some(commit) = rows.iter().map(|row| row.position.commit).max() else { return };
        let whole = self.rows.iter().filter(|row| row.position.commit == commit);
        let fits = whole.map(|row| row.event().size()).sum::<usize>() <= max_buffer;
        let missing = self
            .waiting()
            .next()
            .filter(|row| row.position.commit < commit || (fits && row.position.commit == commit));
        assert!(missing.is_none(), "a Kafka transaction was committed without {missing:?}");
    }

    /// The operator then skips the event.
    pub fn handle_halt(&mut self, position: Position, delivery: Delivery) {
        let row = self.rows[self.index(position)];
        assert!(row.flaw.is_some(), "it halted on the innocent {row:?}");
        let unsent = self.waiting().next().filter(|oldest| match delivery {
            Delivery::AtLeastOnce => oldest.position < position,
            Delivery::ExactlyOnce => oldest.position.commit < position.commit,
        });
        assert!(unsent.is_none(), "it halted on {row:?} before it had delivered {unsent:?}");
        self.settle(position, Fate::Skipped);
    }
}
