//! Reads a pipeline's status again and again. What is costly is read less often, and kept meanwhile.

use std::time::{Duration, Instant};

use super::backlog::{First, first_event};
use super::checks;
use super::status::{self, ParkedFigures, PartitionFigures, SlotFigures, Status};
use crate::error::Result;
use crate::meters::seconds_between;
use crate::name::Pipeline;
use crate::outbox::Table;
use crate::postgres::catalog::Catalog;
use crate::postgres::{ConnInfo, Connection};

/// A costly reading rests this many times as long as it took.
const REST: u32 = 20;
const PEEK_EVERY: Duration = Duration::from_secs(10);

pub struct Watcher {
    pub database: ConnInfo,
    pipeline: Pipeline,
    first: Option<First>,
    /// What the last peek came to.
    oldest: Result<f64, String>,
    peek_at: Instant,
    parked: Option<ParkedFigures>,
    partitions: Option<PartitionFigures>,
    count_at: Instant,
}

impl Watcher {
    pub fn new(database: ConnInfo, pipeline: Pipeline) -> Self {
        let now = Instant::now();
        Self {
            database,
            pipeline,
            first: None,
            oldest: Ok(0.0),
            peek_at: now,
            parked: None,
            partitions: None,
            count_at: now,
        }
    }

    /// Unless it `may_peek` at the backlog, the oldest event counts only if an earlier peek found it.
    pub async fn read(
        &mut self,
        db: &mut Connection,
        may_peek: impl FnOnce(&SlotFigures) -> bool,
    ) -> Result<Status> {
        let catalog = Catalog::read(db, &self.pipeline).await?;
        checks::schema(catalog.schema_version)?;
        let slot = status::slot(db, &self.pipeline.slot).await?;
        let began = Instant::now();
        if catalog.schema_version >= Some(3) && began >= self.count_at {
            self.parked = Some(status::parked(db, &self.pipeline.slot).await?);
            if let Some(table) = &catalog.table {
                match status::partitions(db, table.oid).await {
                    Err(error) if error.code() == "55P03" => {}
                    figures => self.partitions = figures?,
                }
            }
            self.count_at = Instant::now() + began.elapsed() * REST;
        }
        let checked = checks::pipeline(&catalog, &self.pipeline);
        let oldest = match (&checked, &slot) {
            (Ok((table, _)), Some(slot)) => self.oldest(table, slot, may_peek(slot)).await,
            _ => Err("the stream is broken".into()),
        };
        Ok(Status {
            name: self.pipeline.slot.to_string(),
            problem: checked.err().map(|error| error.cause),
            parked: self.parked.clone(),
            partitions: self.partitions,
            slot,
            oldest,
        })
    }

    /// An event stays the oldest until the slot has passed it, so a backlog that waits is decoded once.
    async fn oldest(
        &mut self,
        table: &Table,
        slot: &SlotFigures,
        may_peek: bool,
    ) -> Result<f64, String> {
        self.first.take_if(|first| first.commit < slot.confirmed);
        let began = Instant::now();
        if self.first.is_none() && (slot.lag == 0 || !may_peek) {
            self.oldest = Ok(0.0);
        } else if self.first.is_none() && began >= self.peek_at {
            let found = match first_event(&self.database, &self.pipeline, table).await {
                Ok(Err(error)) if error.code() == "42501" => {
                    Err("it takes a role with REPLICATION".into())
                }
                Ok(Err(error)) if error.code() == "57014" => {
                    Err("none was found in five seconds of decoding".into())
                }
                Ok(found) => found.map_err(|error| error.to_string()),
                Err(error) => Err(error.cause),
            };
            (self.first, self.oldest) = (found.clone().ok().flatten(), found.map(|_| 0.0));
            self.peek_at = Instant::now() + PEEK_EVERY.max(began.elapsed() * REST);
        }
        if let Some(first) = self.first {
            self.oldest = Ok(seconds_between(first.committed_at, slot.now));
        }
        self.oldest.clone()
    }
}
