//! The rows that are to be sent, in their order, and their events a few at a time.

use borsh::{BorshDeserialize, BorshSerialize};

use super::archive::TableSnapshot;
use super::facts::Place;
use super::judge::Verdict;
use super::sorter::{Sorted, Sorter};
use crate::model::error::Result;
use crate::model::event::Event;

pub(super) const MOST_EVENTS: usize = 5_000;
const MOST_BYTES: usize = 4 << 20;

#[derive(PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
struct PendingRow {
    turn: i64,
    place: Place,
    size: u32,
    precedes_parked: bool,
}

pub(super) struct Errands(Sorter<PendingRow>, u64);

impl Errands {
    pub fn new() -> Self {
        Self(Sorter::ascending(), 0)
    }

    pub fn push(
        &mut self,
        &Verdict { row, turn, precedes_parked, .. }: &Verdict<'_>,
    ) -> Result<()> {
        self.1 += 1;
        self.0.push(PendingRow { turn, place: row.place, size: row.size, precedes_parked })
    }

    pub fn into_queue(self) -> Result<Queue> {
        Ok(Queue { errands: self.0.sorted()?, count: self.1 })
    }
}

pub(super) struct Queue {
    errands: Sorted<PendingRow>,
    /// At the start.
    pub count: u64,
}

impl Queue {
    /// The next events, each with its [`Verdict::precedes_parked`]. None are left when it is empty.
    pub async fn take(
        &mut self,
        archive: &mut TableSnapshot,
        most: usize,
    ) -> Result<Vec<(Event, bool)>> {
        let (mut locators, mut flags, mut bytes) = (Vec::new(), Vec::new(), 0);
        while locators.len() < most
            && bytes < MOST_BYTES
            && let Some(errand) = self.errands.next()?
        {
            locators.push(errand.place.locator);
            flags.push(errand.precedes_parked);
            bytes += errand.size as usize;
        }
        Ok(archive.fetch(&locators).await?.into_iter().zip(flags).collect())
    }
}
