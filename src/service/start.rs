//! Connects, checks the pipeline, and starts the stream.

use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::{Config, Memory};
use crate::error::{Error, Result};
use crate::event::Lsn;
use crate::monitor::checks;
use crate::outbox::Table;
use crate::postgres::catalog::{self, Catalog};
use crate::postgres::{Connection, Stream, Walsender, connect, connect_walsender};
use crate::relay::{Options, Resume};

/// A row may always be this large, however small `--max-buffer` is.
const ROW_LIMIT: usize = 16 << 20;

pub(super) struct Opened {
    pub stream: Stream,
    pub table: Table,
    pub options: Options,
    server: String,
}

impl Opened {
    pub fn announce(&self, Config { pipeline, layout, kafka, .. }: &Config) {
        info!(
            postgres = self.server,
            slot = %pipeline.slot,
            from = %self.options.confirmed,
            kafka = kafka.brokers(),
            "streaming {}",
            self.table
        );
        if layout.key.as_ref().is_some_and(|key| self.table.column(&key.column).is_none()) {
            warn!(
                "{} has no key column, so its events have no order in Kafka: see --key-column",
                self.table
            );
        }
    }
}

pub(super) async fn open(config: &Config, memory: &mut Memory) -> Result<Opened> {
    let pipeline = &config.pipeline;
    let mut db = connect(&config.database).await?;
    checks::server(&catalog::server(&mut db).await?)?;
    let mut walsender = connect_walsender(&config.database, &db).await?;
    memory.postgres_took_login = true;
    let catalog = Catalog::read(&mut db, pipeline).await?;
    checks::record(&catalog, pipeline)?;
    let table = checks::table(&catalog, pipeline)?;
    config.layout.check(table)?;
    checks::slot(&catalog, pipeline)?;

    // After a failover or a restore the same LSNs name other commits.
    let identity = walsender.identify().await?;
    if memory.history.replace(identity).is_some_and(|old| {
        (old.system, old.timeline) != (identity.system, identity.timeline)
            || identity.flushed < old.flushed
    }) {
        warn!("Postgres has another history now; going on from the slot's own position");
        (memory.resume, memory.until) = (Resume::new(memory.resume.batch_bytes), None);
    }
    if config.until_caught_up && memory.until.is_none() {
        memory.until = Some(end_of_commits(&mut db, &mut walsender).await?);
    }

    let pid = walsender.pid();
    let stream = match walsender.into_stream(pipeline, ROW_LIMIT.max(config.max_buffer)).await {
        Err(error) if error.code() == "55006" => {
            return Err(Error::transient(format!("waiting for the slot: {error}")));
        }
        stream => stream?,
    };
    // Only now can nobody else move it.
    let slot =
        catalog::slot(&mut db, &pipeline.slot).await?.filter(|slot| slot.holder == Some(pid));
    let slot =
        slot.ok_or_else(|| Error::transient("the replication connection does not hold the slot"))?;
    let options = Options {
        epoch: catalog.record.as_ref().map_or(0, |record| record.epoch),
        confirmed: slot.confirmed,
        max_buffer: config.max_buffer,
        until: memory.until,
    };
    let server = db.server();
    db.close().await;
    Ok(Opened { stream, table: table.clone(), options, server })
}

/// A position past every commit so far. The flushed end of WAL is one only after asynchronous
/// commits have been flushed, which takes three times `wal_writer_delay` at most.
async fn end_of_commits(db: &mut Connection, walsender: &mut Walsender) -> Result<Lsn> {
    let sql = "
        SELECT CASE WHEN NOT pg_is_in_recovery() THEN pg_current_wal_insert_lsn() END, setting
        FROM pg_settings WHERE name = 'wal_writer_delay'";
    let row = db.query_one(sql, &[]).await?;
    let written: Lsn = row.get_opt(0)?.unwrap_or_default();
    let deadline = Instant::now() + 3 * Duration::from_millis(row.get(1)?);
    loop {
        let flushed = walsender.identify().await?.flushed;
        if flushed >= written || Instant::now() > deadline {
            return Ok(flushed);
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
