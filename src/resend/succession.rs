//! Lets a recovery go on under a new uuid, where the old uuid may still be in use by the database that this
//! one was copied from. The old checkpoint is read, and never written.
//!
//! # Why it is safe
//!
//! - The new uuid has a transactional id and a checkpoint of its own. It enters the pipeline record only in
//!   the step that closes the gap, so an attempt that dies is simply repeated.
//! - In exactly-once, the recovery is refused if the old uuid writes to Kafka, from a few seconds before the
//!   recovery begins until it has compared the rows with Kafka. A leader that has no events writes heartbeats.
//! - After a restart or a failover, a former leader may only be paused. So its transactional id is fenced. If
//!   that leader really is the paused one of an original, it reconnects and finds its checkpoint as it was.
//! - In another database or cluster nobody is fenced. The comparison with Kafka instead waits until any
//!   transaction that the former leader left open has timed out.

use super::checkpoint;
use super::sink::ResendSink;
use crate::kafka::checkpoint::Checkpoint;
use crate::kafka::{Activity, CheckpointReader, KafkaConfig};
use crate::model::error::Result;
use crate::model::event::Delivery;
use crate::model::pipeline::Pipeline;
use crate::pipeline::context::CommandContext;
use crate::pipeline::copy;
use crate::pipeline::origin::{self, Origin};
use crate::pipeline::state::PipelineState;

pub(super) struct Succession<'a> {
    state: &'a PipelineState,
    pipeline: &'a Pipeline,
    id: String,
    /// In exactly-once: a reader of the old uuid's records, and the offset of the last of them.
    watched: Option<(CheckpointReader, Option<i64>)>,
}

impl<'a> Succession<'a> {
    /// Gives `None` if the uuid is known to be this database's own. It changes nothing.
    pub async fn begin<'c: 'a>(
        context: &mut CommandContext<'c>,
        kafka: &KafkaConfig,
        state: &'a PipelineState,
        delivery: Delivery,
    ) -> Result<Option<Self>> {
        let (provenance, is_exactly_once) = (&state.provenance, delivery == Delivery::ExactlyOnce);
        if provenance.origin == Origin::ThisServer
            && (provenance.is_claimed_here || !is_exactly_once)
        {
            return Ok(None);
        }
        let id = origin::successor_id(&mut context.db, &state.id).await?;
        let mut succession = Self { state, pipeline: context.pipeline, id, watched: None };
        if is_exactly_once {
            succession.watch(kafka).await?;
        }
        Ok(Some(succession))
    }

    /// The new uuid.
    pub fn id(&self) -> &str {
        &self.id
    }

    async fn watch(&mut self, kafka: &KafkaConfig) -> Result<()> {
        let reader = CheckpointReader::new(kafka, &self.state.id)?;
        match reader.watch().await? {
            Activity::Quiet(offset) => {
                self.watched = Some((reader, offset));
                Ok(())
            }
            Activity::Running => Err(copy::original_is_running(self.state, self.pipeline, false)),
            Activity::Forbidden => Err(checkpoint::forbidden(kafka)),
        }
    }

    /// Fails if the old uuid has written to Kafka since the recovery began.
    pub async fn check_quiet(&self) -> Result<()> {
        match &self.watched {
            Some((reader, offset)) if reader.last_offset_after(*offset).await?.is_some() => {
                Err(copy::original_is_running(self.state, self.pipeline, false))
            }
            _ => Ok(()),
        }
    }

    /// Fences the former leader if it may have been this database's, and gives its last checkpoint.
    pub async fn take_over(&self, kafka: &KafkaConfig) -> Result<Option<Checkpoint>> {
        let Some((reader, _)) = &self.watched else { return Ok(None) };
        if self.state.provenance.origin != Origin::OtherDatabase
            && self.state.delivery == Delivery::ExactlyOnce
        {
            ResendSink::new(kafka, None, Some(&self.state.id)).transactions().await?;
        }
        Ok(checkpoint::parse(reader.committed().await?.checkpoint)?.and_then(Result::ok))
    }
}
