//! Exactly-once: fences the former leader's producer, and reads the checkpoint that it left. Only the
//! process that holds the slot may do so.

use crate::kafka::Transactions;
use crate::kafka::checkpoint::{Checkpoint, Claim, History, Progress};
use crate::model::error::Result;
use crate::model::event::Delivery;
use crate::pipeline::gap;
use crate::pipeline::state::PipelineState;

pub enum FoundCheckpoint {
    Fitting(Progress),
    /// It does not fit Postgres's history. Another leader may have written it after that history was read,
    /// so only the next attempt can tell whether something is wrong.
    Doubtful(Checkpoint),
}

pub(super) async fn take_over(
    transactions: Transactions,
    pipeline: PipelineState,
    history: History,
) -> Result<FoundCheckpoint> {
    let stored = transactions
        .take_over(Claim { servers: pipeline.provenance.claims })
        .await?
        .map(|json| Checkpoint::from_json(&json));
    let stored = stored
        .transpose()
        .map_err(|why| gap::unusable_checkpoint("the checkpoint in Kafka", why))?;
    match (stored.filter(|stored| !pipeline.is_obsolete_checkpoint(stored)), pipeline.delivery) {
        (Some(stored), _) if stored.check(&history, pipeline.epoch).is_err() => {
            Ok(FoundCheckpoint::Doubtful(stored))
        }
        (Some(stored), _) => Ok(FoundCheckpoint::Fitting(stored.progress)),
        (None, Delivery::ExactlyOnce) => Err(gap::no_checkpoint(&pipeline)),
        // The pipeline is noted as exactly-once only after it has a checkpoint. In the other order, a crash
        // in between would look like a lost checkpoint.
        (None, Delivery::AtLeastOnce) => {
            transactions.store(Checkpoint::new(&history, Progress::default()).to_json()).await?;
            Ok(FoundCheckpoint::Fitting(Progress::default()))
        }
    }
}
