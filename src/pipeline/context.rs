//! What a command that works on a pipeline begins with: its settings, a connection, and the catalog
//! as it is now.

use super::catalog::Catalog;
use super::tables::OutboxTable;
use super::{checks, gap, horizon};
use crate::kafka::KafkaConfig;
use crate::model::error::{Error, Result};
use crate::model::pipeline::Pipeline;
use crate::postgres::{ConnInfo, Connection, NO_TIME_LIMITS, SqlState, connect};
use crate::registry::{Encoder, RegistryLogin};
use crate::source::{Layout, layout_text};

/// An outbox, how its rows become records, and the Kafka cluster that they go to.
#[derive(Clone)]
pub struct Outbox {
    pub database: ConnInfo,
    pub pipeline: Pipeline,
    pub layout: Layout,
    pub kafka: KafkaConfig,
    pub registry: RegistryLogin,
}

impl Outbox {
    /// Gives `None` unless the layout needs registered schemas.
    pub fn encoder(&self) -> Result<Option<Encoder>> {
        Encoder::new(&self.layout, &self.registry)
    }
}

pub struct CommandContext<'a> {
    pub db: Connection,
    pub database: &'a ConnInfo,
    pub pipeline: &'a Pipeline,
    pub catalog: Catalog,
}

impl<'a> CommandContext<'a> {
    /// Connects, and checks that the flags name the same table and publication as the pipeline's
    /// state, if there is any state.
    pub async fn open(database: &'a ConnInfo, pipeline: &'a Pipeline) -> Result<Self> {
        let context = Self::connect(database, pipeline).await?;
        if let Some(state) = &context.catalog.state {
            checks::matches_flags(&context.catalog, state, pipeline)?;
        }
        Ok(context)
    }

    /// Connects without checking the flags against the pipeline's state.
    pub async fn connect(database: &'a ConnInfo, pipeline: &'a Pipeline) -> Result<Self> {
        let mut db = connect(database).await?;
        db.batch_execute(NO_TIME_LIMITS).await?;
        let catalog = Catalog::read(&mut db, pipeline).await?;
        checks::schema(catalog.schema_version)?;
        if catalog.server.is_standby && catalog.slot.as_ref().is_none_or(|slot| slot.synced) {
            return Err(checks::on_a_standby(&db.server()));
        }
        Ok(Self { db, database, pipeline, catalog })
    }

    /// Reads the catalog again.
    pub async fn refresh(&mut self) -> Result<()> {
        self.catalog = Catalog::read(&mut self.db, self.pipeline).await?;
        Ok(())
    }

    /// The tables whose rows the command is about. Only a set that is not narrowed can have none.
    pub fn tables(&self) -> Result<Vec<&OutboxTable>> {
        checks::has_tables(&self.catalog, self.pipeline)?;
        let tables = &self.pipeline.tables;
        for pattern in tables.set().into_iter().flat_map(|set| &set.only) {
            if !self.catalog.tables.iter().any(|table| pattern.matches(&table.schema, &table.name))
            {
                return Err(Error::usage(format!("the pipeline has no table {pattern}"))
                    .next("correct --table, or leave it out to mean all the pipeline's tables"));
            }
        }
        let is_selected =
            |outbox: &&OutboxTable| tables.selects(&outbox.table.schema, &outbox.table.name);
        Ok(self.catalog.tables.outboxes.iter().filter(is_selected).collect())
    }

    /// Describes the difference if the last leader used another layout.
    pub fn layout_difference(&self, layout: &Layout) -> Option<String> {
        let noted = self.catalog.state.as_ref()?.layout.as_ref()?;
        (*noted != layout_text(layout))
            .then(|| format!("the pipeline was last run with other record flags: {noted}"))
    }

    /// The cause of the pipeline's gap, if it has one.
    pub fn gap(&self) -> Option<String> {
        gap::find(&self.catalog, self.catalog.state.as_ref()?, self.pipeline)
    }

    pub async fn horizon(&mut self) -> Result<Option<u64>> {
        match self.catalog.schema_version.is_some() {
            true => Ok(horizon::stored(&mut self.db, &self.pipeline.slot).await?),
            false => Ok(None),
        }
    }

    /// Takes the lock that lets only one command at a time replace or drop the slot. The lock is
    /// held until the connection closes.
    pub async fn lock_slot(&mut self) -> Result<()> {
        let slot = &self.pipeline.slot;
        let settings = "SET LOCAL lock_timeout = '3s'";
        let sql = "SELECT pg_advisory_lock(hashtext('walpost slot'), hashtext($1))";
        match self.db.query_with_settings(settings, sql, &[&slot.as_str()]).await {
            Err(error) if error.sql_state() == SqlState::LOCK_NOT_AVAILABLE => {
                Err(Error::transient(format!(
                    "another walpost recover, teardown or backfill is at work on slot \"{slot}\""
                ))
                .next("wait for it to end"))
            }
            taken => {
                taken?;
                self.refresh().await
            }
        }
    }
}
