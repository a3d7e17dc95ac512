//! Connects, checks the pipeline, stands by while another process holds the slot, and takes it.

use std::future::Future;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::Config;
use super::guard::{Inspector, Watch};
use super::memory::Memory;
use crate::kafka::checkpoint::History;
use crate::model::error::{Error, Result};
use crate::model::event::{Delivery, Lsn, Position};
use crate::model::parking::Stored;
use crate::model::poison::Policy;
use crate::model::table::Table;
use crate::observe::meters::State;
use crate::parking::store::leader::Store;
use crate::pipeline::catalog::{self, Catalog};
use crate::pipeline::horizon::Horizon;
use crate::pipeline::state::PipelineState;
use crate::pipeline::{checks, gap, lineage};
use crate::postgres::{Connection, Stream, StreamOptions, connect, connect_walsender};
use crate::relay::Options;
use crate::source::Lineage;

/// A row may always be this large, however small `--max-buffer` is.
const ROW_LIMIT: usize = 16 << 20;
/// How often a standby asks whether the slot is free.
const POLL_EVERY: Duration = Duration::from_millis(200);

pub(super) struct Opened<'a> {
    pub stream: Stream,
    pub inspector: Inspector<'a>,
    pub table: Table,
    pub lineage: Lineage,
    pub history: History,
    pub record: Option<PipelineState>,
    pub options: Options,
    pub store: Option<Store>,
    pub stored: Stored,
    has_row_filter: bool,
}

impl Opened<'_> {
    pub fn announce(&self, Config { pipeline, layout, kafka, delivery, .. }: &Config) {
        let table = &self.table;
        let absent = layout.absent_columns(table).join(", ");
        info!(
            postgres = self.inspector.watch.db.server(),
            slot = %pipeline.slot,
            from = %self.options.confirmed,
            kafka = kafka.brokers(),
            delivery = delivery.name(),
            absent_columns = Some(absent).filter(|absent| !absent.is_empty()),
            parked_keys = Some(self.stored.units.len()).filter(|&count| count > 0),
            "streaming {table}"
        );
        layout.lack_of_key(table).inspect(|lack| warn!("{lack}"));
        if let Some(Error { cause, next, .. }) =
            checks::other_outboxes(&self.lineage, table, pipeline)
        {
            warn!("{cause}; {}", next.unwrap_or_default());
        }
        if self.has_row_filter {
            warn!(
                "publication {} has a row filter: rows for which it is false or NULL are never sent",
                pipeline.publication
            );
        }
    }
}

/// Gives `None` when `--until-caught-up` is met by another process.
pub(super) async fn open<'a>(
    config: &'a Config,
    memory: &mut Memory,
) -> Result<Option<Opened<'a>>> {
    let mut watch = Watch::new(config, connect(&config.database).await?);
    checks::server(&in_time(config, catalog::server(&mut watch.db)).await?)?;
    if config.until_caught_up && memory.until.is_none() {
        let horizon = Horizon::flushed(&mut watch.db, config.lease()).await?;
        (memory.until, memory.horizon) = (Some(horizon.lsn), Some(horizon));
    }
    loop {
        if let Some(taken) = take_slot(config, memory, &mut watch.db).await? {
            return in_time(config, lead(config, memory, watch, taken)).await.map(Some);
        }
        if stand_by(config, memory, &mut watch).await? {
            return Ok(None);
        }
    }
}

pub(super) async fn in_time<T, E: Into<Error>>(
    config: &Config,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    let silent = |_| {
        Error::transient(format!("Postgres has not answered for {} s", config.lease().as_secs()))
    };
    timeout(config.lease(), work).await.map_err(silent)?.map_err(Into::into)
}

struct Taken {
    stream: Stream,
    walsender: i32,
    history: History,
    catalog: Catalog,
    table: Table,
    lineage: Lineage,
}

/// Checks everything, also when it then finds the slot held: a standby that could never lead
/// should say so now.
async fn take_slot(
    config: &Config,
    memory: &mut Memory,
    db: &mut Connection,
) -> Result<Option<Taken>> {
    let pipeline = &config.pipeline;
    let limit = config.database.connect_timeout + config.lease();
    let silent = |_| Error::transient("Postgres does not answer on a replication connection");
    let mut walsender =
        timeout(limit, connect_walsender(&config.database, db)).await.map_err(silent)??;
    memory.postgres_took_login = true;
    let history = in_time(config, walsender.history()).await?;
    let catalog = in_time(config, Catalog::read(db, pipeline)).await?;
    let has_own_slot = catalog.slot.as_ref().is_some_and(|slot| !slot.synced);
    if catalog.server.is_standby && (catalog.record.is_some() || !has_own_slot) {
        return Err(Error::transient(format!(
            "Postgres at {} is a standby; waiting for a primary",
            db.server()
        )));
    }
    checks::not_synchronous(&catalog.server)?;
    let (table, slot) = checks::pipeline(&catalog, pipeline)?;
    config.layout.check_published(table)?;
    if config.delivery == Delivery::ExactlyOnce {
        checks::supports(&catalog, pipeline, "exactly-once", 1)?;
    }
    if config.rules.policy == Policy::Park {
        checks::supports(&catalog, pipeline, "--on-poison park", 2)?;
    }
    let is_unconverted = memory.unconverted.is_some();
    let known = memory.compare(config, &history, &catalog, table)?;
    known.handle_holder(slot.holder);
    if slot.holder.is_some() {
        walsender.close().await;
        return Ok(None);
    }
    let table = Table { columns: known.table.columns.clone(), ..table.clone() };
    let lineage =
        in_time(config, lineage::read(db, &catalog, pipeline, &table, history.flushed)).await?;
    let options = StreamOptions {
        start: memory.resume.start(),
        row_limit: ROW_LIMIT.max(config.max_buffer),
        sender_timeout: config.leader_timeout,
        unconverted: is_unconverted,
    };
    let pid = walsender.pid();
    let started = async { Ok::<_, Error>(walsender.into_stream(pipeline, options).await) };
    match in_time(config, started).await? {
        Err(error) if error.code() == "55006" => {
            memory.known.iter_mut().for_each(|known| known.confirmed = None);
            Ok(None)
        }
        stream => {
            Ok(Some(Taken { stream: stream?, walsender: pid, history, catalog, table, lineage }))
        }
    }
}

/// Only now that the slot is ours can nobody else move it, so it is read again.
async fn lead<'a>(
    config: &'a Config,
    memory: &mut Memory,
    watch: Watch<'a>,
    taken: Taken,
) -> Result<Opened<'a>> {
    let Taken { stream, walsender, history, catalog: before, table, lineage } = taken;
    let fingerprint = before.fingerprint().into();
    let store =
        (before.record.as_ref().filter(|record| record.decisions.is_some())).map(|record| Store {
            pipeline: record.id.clone(),
            walsender,
            last_leader: record.last_leader,
        });
    let mut inspector =
        Inspector { watch, walsender, record: before.record, fingerprint, horizon: memory.horizon };
    if let Some(known) = &mut memory.known {
        known.walsender = Some(walsender);
    }
    let catalog = inspector.check().await?;
    let slot = checks::slot(&catalog, &config.pipeline)?;
    if let (None, Some(ours)) =
        (&catalog.record, memory.known.as_ref().and_then(|known| known.confirmed))
    {
        gap::not_moved(slot, ours, &config.pipeline).map_err(|error| {
            error.note("If another walpost held it meanwhile, just start again. After walpost init, walpost can tell.")
        })?;
    }
    let options = Options {
        delivery: config.delivery,
        epoch: catalog.record.as_ref().map_or(0, |record| record.epoch),
        confirmed: slot.confirmed,
        max_buffer: config.max_buffer,
        patience: config.kafka.patience(),
        longest_transaction: config.kafka.transaction_timeout() / 2,
        until: memory.until,
        stop_at: memory.unconverted.map(|commit| Lsn(commit.0 + 1)),
        compresses: config.kafka.compresses(),
        table: table.sql_name.clone(),
    };
    let stored = match &store {
        Some(store) => take_store(config, store, &mut inspector.watch.db, &options).await?,
        None => Stored::default(),
    };
    let has_row_filter = catalog.publication.is_some_and(|found| found.has_row_filter);
    Ok(Opened {
        stream,
        inspector,
        table,
        lineage,
        history,
        record: catalog.record,
        options,
        store,
        stored,
        has_row_filter,
    })
}

async fn take_store(
    config: &Config,
    store: &Store,
    db: &mut Connection,
    options: &Options,
) -> Result<Stored> {
    let from = Position { epoch: options.epoch, commit: options.confirmed, ordinal: 0 };
    let stored = store.take(db, from).await.map_err(|error| match error.code() {
        "55P03" => Error::transient(
            "another session is still changing the parked events: is a synchronous standby away?",
        ),
        _ => error.into(),
    })?;
    if stored.revision > 0 {
        let away = |_| Error::transient("a standby in synchronized_standby_slots is behind");
        timeout(config.lease() / 2, store.wait_for_standbys(db, stored.flushed))
            .await
            .map_err(away)??;
    }
    Ok(stored)
}

/// Waits until the slot is free, or has passed `memory.until`, and says whether it is the latter.
async fn stand_by(config: &Config, memory: &mut Memory, watch: &mut Watch<'_>) -> Result<bool> {
    let name = &config.pipeline.slot;
    for round in 0u64.. {
        sleep(POLL_EVERY).await;
        let read = async { Ok::<_, Error>(catalog::slot(watch.db().await?, name).await?) };
        let Some(slot) = in_time(config, read).await? else { break };
        let Some(holder) = slot.holder else { break };
        memory.known.iter_mut().for_each(|known| known.handle_holder(slot.holder));
        if memory.until.is_some_and(|until| slot.confirmed >= until) {
            return Ok(true);
        }
        if round == 0 {
            info!("standing by: pid {holder} in Postgres holds slot \"{name}\"");
            memory.stood_by = true;
            config.meters.set_state(State::Standby);
            config.meters.set_oldest_commit(None);
        }
    }
    Ok(false)
}
