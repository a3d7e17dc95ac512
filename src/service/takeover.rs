//! Exactly-once: fences the former leader, and finds where it left off. Only the slot's holder may.

use crate::checkpoint::{Checkpoint, History};
use crate::error::{Error, Result};
use crate::event::{Delivery, Lsn, Position};
use crate::kafka::{CHECKPOINT_TOPIC, Transactions};
use crate::monitor::gap;
use crate::postgres::record::Record;

pub(super) struct Takeover {
    pub transactions: Transactions,
    pub record: Record,
    pub history: History,
    /// The slot's position.
    pub confirmed: Lsn,
}

pub(super) enum Found {
    /// Every event up to this one is delivered.
    Fitting(Position),
    /// A rival may have written it after we read the history, so only a later reading can tell.
    Doubtful(Checkpoint),
}

impl Takeover {
    pub async fn run(self) -> Result<Found> {
        let Self { transactions, record, history, confirmed } = self;
        let stored = transactions.take_over().await?.map(|json| Checkpoint::from_json(&json));
        let stored =
            stored.transpose().map_err(|why| gap::unfit("the checkpoint in Kafka", why))?;
        match (stored, record.delivery) {
            (Some(stored), _) if stored.check(&history, record.epoch, record.ceiling).is_err() => {
                Ok(Found::Doubtful(stored))
            }
            (Some(stored), Delivery::ExactlyOnce) => Ok(Found::Fitting(stored.delivered)),
            (None, Delivery::ExactlyOnce) => Err(Error::fatal(format!(
                "pipeline {} is exactly-once, and topic {CHECKPOINT_TOPIC:?} has no checkpoint for it",
                record.id
            ))
            .note("Either --brokers names another cluster, or the topic was deleted.")
            .next(
                "correct --brokers; or accept that the last events may be repeated, and run once \
                 with --delivery at-least-once --until-caught-up",
            )),
            // The record changes its mode only after this, so a crash in between alarms nobody.
            (_, Delivery::AtLeastOnce) => {
                let by_slot = Position::last_before(record.epoch, confirmed);
                let delivered = stored.map_or(by_slot, |stored| stored.delivered.max(by_slot));
                transactions.store(Checkpoint::new(&history, delivered, record.ceiling).to_json()).await?;
                Ok(Found::Fitting(delivered))
            }
        }
    }
}
