//! What outlives an attempt, and whether the server that the next one finds still fits it.

use std::time::Instant;

use super::Config;
use super::health::KafkaHealth;
use super::partition_counts::PartitionCounts;
use super::tally::Tally;
use super::upkeep::Upkeep;
use crate::kafka::checkpoint::{Checkpoint, CheckpointError, History};
use crate::model::error::Result;
use crate::model::event::{Lsn, Position, TimedPosition};
use crate::model::table::Table;
use crate::observe::versions::Versions;
use crate::pipeline::catalog::Catalog;
use crate::pipeline::gap;
use crate::pipeline::horizon::Horizon;
use crate::relay::Resume;

pub(super) struct Memory {
    pub resume: Resume,
    pub known: Option<Known>,
    pub until: Option<Lsn>,
    /// The one that goes with `until`. It is forgotten at any sign that the server may be another.
    pub horizon: Option<Horizon>,
    /// The commit that the next attempt reads without conversion, and stops after.
    pub unconverted: Option<Lsn>,
    pub stood_by: bool,
    pub postgres_took_login: bool,
    pub kafka_took_login: bool,
    pub kafka_health: KafkaHealth,
    /// Kafka ended an attempt, and nothing has been confirmed since.
    pub is_stuck: bool,
    pub furthest_sent: Option<Position>,
    pub partition_counts: PartitionCounts,
    pub versions: Versions,
    pub tally: Tally,
    pub upkeep: Upkeep,
}

/// The pipeline as this process last saw it. With no record, nothing else remembers it.
pub(super) struct Known {
    record_id: Option<String>,
    epoch: u16,
    fingerprint: String,
    /// As at the first start, when its columns had the names that the flags give.
    pub table: Table,
    pub checkpoint: Checkpoint,
    timeline: u32,
    /// The furthest that the slot can be, unless another process has held it.
    pub confirmed: Option<Lsn>,
    /// Ours, from the last attempt.
    pub walsender: Option<i32>,
}

impl Memory {
    pub fn new(config: &Config) -> Self {
        Self {
            resume: Resume::new(config.kafka.batch_bytes()),
            known: None,
            until: None,
            horizon: None,
            unconverted: None,
            stood_by: false,
            postgres_took_login: false,
            kafka_took_login: false,
            kafka_health: KafkaHealth::new(Instant::now()),
            is_stuck: false,
            furthest_sent: None,
            partition_counts: PartitionCounts::default(),
            versions: Versions::default(),
            tally: Tally::new(&config.meters),
            upkeep: Upkeep::default(),
        }
    }

    /// `catalog` has passed its own checks, and `table` is its table.
    pub fn compare(
        &mut self,
        config: &Config,
        history: &History,
        catalog: &Catalog,
        table: &Table,
    ) -> Result<&mut Known> {
        let record = catalog.record.as_ref();
        let record_id = record.map(|record| record.id.clone());
        let epoch = record.map_or(0, |record| record.epoch);
        if let Some(known) = &self.known {
            // A new record is an operator's fresh start, but only in the same cluster.
            let is_fresh = record.is_some() && record_id != known.record_id;
            let is_recovered = record_id == known.record_id && epoch > known.epoch;
            let what = config.witness();
            match known.checkpoint.check(history, epoch) {
                Err(other @ CheckpointError::OtherCluster { .. }) if !is_recovered => {
                    return Err(gap::unfit(what, other));
                }
                _ if is_fresh || is_recovered => {
                    (self.known, self.resume) = (None, Resume::new(self.resume.batch_bytes));
                    self.versions = Versions::default();
                }
                _ if record_id != known.record_id => {
                    return Err(gap::suspected("the pipeline record is gone".into()));
                }
                Err(unfit) => return Err(gap::unfit(what, unfit)),
                Ok(()) => gap::same_entry(&known.fingerprint, catalog, &config.pipeline)?,
            }
        }
        self.until = self.until.map(|until| until.min(history.flushed));
        let mut known = match self.known.take() {
            Some(known) => known,
            None => {
                config.layout.check(table)?;
                Known {
                    record_id,
                    epoch,
                    fingerprint: catalog.fingerprint().into(),
                    table: table.clone(),
                    checkpoint: Checkpoint::new(history, TimedPosition::default()),
                    timeline: history.timeline,
                    confirmed: None,
                    walsender: None,
                }
            }
        };
        if std::mem::replace(&mut known.timeline, history.timeline) != history.timeline {
            self.resume.handle_failover();
            self.horizon = None;
        }
        Ok(self.known.insert(known))
    }
}

impl Known {
    pub fn handle_holder(&mut self, holder: Option<i32>) {
        if holder.is_some() && holder != self.walsender {
            self.confirmed = None;
        }
    }
}
