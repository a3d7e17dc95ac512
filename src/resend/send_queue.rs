//! The rows that a command has decided to send, in the order in which to send them. The queue holds
//! only each row's location. It fetches the events from the snapshot a few at a time, so memory
//! stays bounded.

use borsh::{BorshDeserialize, BorshSerialize};

use super::compare::{ClassifiedRow, OrderInKey};
use super::external_sort::{ExternalSort, SortedItems};
use super::table::TableSnapshot;
use crate::model::error::Result;
use crate::model::event::Event;

/// The limits for one call of [`SendQueue::take`].
pub(super) const MAX_EVENTS: usize = 5_000;
const MAX_BYTES: usize = 4 << 20;

/// The order of the fields is the order of sending.
#[derive(PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
struct PendingRow {
    send_order: i64,
    order: OrderInKey,
    size: u32,
    precedes_parked: bool,
}

pub(super) struct SendQueueBuilder {
    rows: ExternalSort<PendingRow>,
    count: u64,
}

impl SendQueueBuilder {
    pub fn new() -> Self {
        Self { rows: ExternalSort::ascending(), count: 0 }
    }

    pub fn push(
        &mut self,
        &ClassifiedRow { row, send_order, precedes_parked, .. }: &ClassifiedRow<'_>,
    ) -> Result<()> {
        self.count += 1;
        self.rows.push(PendingRow { send_order, order: row.order, size: row.size, precedes_parked })
    }

    pub fn build(self) -> Result<SendQueue> {
        Ok(SendQueue { rows: self.rows.sorted()?, count: self.count })
    }
}

pub(super) struct SendQueue {
    rows: SortedItems<PendingRow>,
    count: u64,
}

impl SendQueue {
    /// The number of rows that the queue began with.
    pub fn total(&self) -> u64 {
        self.count
    }

    /// Returns the next events, each with its [`ClassifiedRow::precedes_parked`]. An empty result
    /// means that the queue is finished.
    pub async fn take(
        &mut self,
        snapshot: &mut TableSnapshot,
        most: usize,
    ) -> Result<Vec<(Event, bool)>> {
        let (mut locators, mut flags, mut bytes) = (Vec::new(), Vec::new(), 0);
        while locators.len() < most
            && bytes < MAX_BYTES
            && let Some(row) = self.rows.next()?
        {
            locators.push(row.order.locator);
            flags.push(row.precedes_parked);
            bytes += row.size as usize;
        }
        Ok(snapshot.fetch(&locators).await?.into_iter().zip(flags).collect())
    }
}
