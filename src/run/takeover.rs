//! Exactly-once: fences the former leader, and finds where it left off. Only the slot's holder may.

use crate::kafka::Transactions;
use crate::kafka::checkpoint::{Checkpoint, History, Progress};
use crate::model::error::Result;
use crate::model::event::Delivery;
use crate::pipeline::gap;
use crate::pipeline::state::PipelineState;

pub(super) struct Takeover {
    pub transactions: Transactions,
    pub record: PipelineState,
    pub history: History,
}

pub(super) enum Found {
    Fitting(Progress),
    /// A rival may have written it after we read the history, so only a later reading can tell.
    Doubtful(Checkpoint),
}

impl Takeover {
    pub async fn run(self) -> Result<Found> {
        let Self { transactions, record, history } = self;
        let stored = transactions.take_over().await?.map(|json| Checkpoint::from_json(&json));
        let stored =
            stored.transpose().map_err(|why| gap::unfit("the checkpoint in Kafka", why))?;
        match (stored.filter(|stored| !record.has_left_behind(stored)), record.delivery) {
            (Some(stored), _) if stored.check(&history, record.epoch).is_err() => {
                Ok(Found::Doubtful(stored))
            }
            (Some(stored), _) => Ok(Found::Fitting(stored.progress)),
            (None, Delivery::ExactlyOnce) => Err(gap::no_checkpoint(&record)),
            // The record changes its mode only after this, so a crash in between alarms nobody.
            (None, Delivery::AtLeastOnce) => {
                transactions
                    .store(Checkpoint::new(&history, Progress::default()).to_json())
                    .await?;
                Ok(Found::Fitting(Progress::default()))
            }
        }
    }
}
