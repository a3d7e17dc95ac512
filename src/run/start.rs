//! Begins an attempt: connects, checks the pipeline, and takes the slot. While another process holds the
//! slot, it stands by. The slot is the only lock: whoever holds it is the leader.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::config::Config;
use super::connection::ProbedConnection;
use super::guards::PipelineChecker;
use super::parking::ParkingStore;
use super::retry_state::RetryState;
use super::rotation::DatabaseLogin;
use crate::kafka::checkpoint::History;
use crate::model::error::{Class, Error, Result};
use crate::model::event::{Delivery, Lsn, Position};
use crate::model::health::Trouble;
use crate::model::pipeline::{Pipeline, describe_sources};
use crate::model::poison::Policy;
use crate::model::table::Table;
use crate::observe::meters::Role;
use crate::pipeline::catalog::{self, Catalog, Slot};
use crate::pipeline::history_check::{CheckError, Checked, HistoryCheck};
use crate::pipeline::horizon::Horizon;
use crate::pipeline::recorded::suggest_another;
use crate::pipeline::state::PipelineState;
use crate::pipeline::{checks, column_values, copy, gap, merge, related_tables, trouble};
use crate::postgres::{Connection, SqlState, Stream, StreamOptions, connect_walsender};
use crate::relay::sender::SenderOptions;
use crate::relay::{RelayOptions, TransactionOptions};
use crate::source::{Layout, RelatedTables};

/// A row may always be this large, however small `--max-buffer` is.
const ROW_LIMIT: usize = 16 << 20;
/// How often a standby asks whether the slot is free.
const POLL_EVERY: Duration = Duration::from_millis(200);

/// All that an attempt begins with. The slot is held, and its stream has begun.
pub(super) struct Started<'a> {
    pub stream: Stream,
    pub checker: PipelineChecker<'a>,
    pub tables: Vec<Table>,
    /// The layout of the flags, with the redirects of the pipeline record.
    pub layout: Layout,
    pub related_tables: RelatedTables,
    pub history: History,
    pub pipeline: Option<PipelineState>,
    pub options: RelayOptions,
    pub parking: ParkingStore,
    pub walsender: i32,
    /// What the last leader has recorded.
    pub trouble: Option<Trouble>,
    server: String,
    has_row_filter: bool,
}

/// A stream that has begun, and what was read just before it did.
struct TakenSlot {
    stream: Stream,
    walsender: i32,
    history: History,
    catalog: Catalog,
    tables: Vec<Table>,
    related_tables: RelatedTables,
}

pub(super) struct Starter<'a> {
    config: &'a Config,
    /// For `--until-caught-up`: the end of the WAL when this process first connected.
    until: Option<Lsn>,
    /// The horizon that goes with `until`.
    horizon: Option<Horizon>,
    login: DatabaseLogin,
    has_logged_in: bool,
    /// The values in the outbox are checked only at the first start.
    has_checked_values: bool,
    stood_by: bool,
    /// Unlike `stood_by`, it is never reset.
    stood_by_once: bool,
    /// The last start has failed because Kafka could not be read.
    waited_for_kafka: bool,
    /// The first server on which this process saw the pipeline record.
    first_server: Option<i64>,
    /// This process has seen the slot held, so any leader that writes to Kafka may be this server's.
    has_seen_leader: bool,
    /// The last server that has passed the history check. A schema of version 3 cannot store that.
    checked_server: Option<i64>,
}

impl<'a> Starter<'a> {
    pub fn new(config: &'a Config) -> Self {
        Self {
            config,
            until: None,
            horizon: None,
            login: DatabaseLogin::default(),
            has_logged_in: false,
            stood_by: false,
            stood_by_once: false,
            waited_for_kafka: false,
            first_server: None,
            has_seen_leader: false,
            checked_server: None,
            has_checked_values: false,
        }
    }

    /// What the last start has logged in with.
    pub fn login(&self) -> &DatabaseLogin {
        &self.login
    }

    /// Whether Postgres has ever accepted this process's credentials on a replication connection.
    pub fn has_logged_in(&self) -> bool {
        self.has_logged_in
    }

    /// Whether this process has stood by since the last call.
    pub fn take_stood_by(&mut self) -> bool {
        std::mem::take(&mut self.stood_by)
    }

    /// Whether the error of the last start came from Kafka.
    pub fn take_waited_for_kafka(&mut self) -> bool {
        std::mem::take(&mut self.waited_for_kafka)
    }

    /// Call it at any sign that the next server may be another, whose transaction ids differ.
    pub fn forget_horizon(&mut self) {
        self.horizon = None;
    }

    /// Gives `None` if another process has reached the goal of `--until-caught-up`. With `unconverted`,
    /// the stream has text as it is stored, and the attempt ends after that commit.
    pub async fn start(
        &mut self,
        state: &mut RetryState,
        unconverted: Option<Lsn>,
    ) -> Result<Option<Started<'a>>> {
        let config = self.config;
        self.login = DatabaseLogin::take_newest(config);
        let mut db = ProbedConnection::open(&config.database).await?;
        checks::server(&config.within_lease(catalog::server(db.current())).await?)?;
        if config.until_caught_up && self.until.is_none() {
            let horizon = Horizon::flushed(db.current(), config.lease()).await?;
            (self.until, self.horizon) = (Some(horizon.lsn), Some(horizon));
        }
        loop {
            if let Some(taken) = self.take_slot(state, db.current(), unconverted.is_some()).await? {
                return config
                    .within_lease(self.lead(state, db, taken, unconverted))
                    .await
                    .map(Some);
            }
            if self.stand_by(state, &mut db).await? {
                return Ok(None);
            }
            if self.login.is_replaced(config) {
                self.login = DatabaseLogin::take_newest(config);
                std::mem::replace(&mut db, ProbedConnection::open(&config.database).await?)
                    .close()
                    .await;
            }
        }
    }

    /// Gives `None` if another process holds the slot. Everything is checked even then, because a
    /// standby that could never lead should say so now.
    async fn take_slot(
        &mut self,
        state: &mut RetryState,
        db: &mut Connection,
        unconverted: bool,
    ) -> Result<Option<TakenSlot>> {
        let (config, pipeline) = (self.config, &self.config.pipeline);
        let limit =
            config.database.password_time() + config.database.connect_timeout + config.lease();
        let silent = |_| Error::transient("Postgres does not answer on a replication connection");
        let mut walsender =
            timeout(limit, connect_walsender(&config.database, db)).await.map_err(silent)??;
        self.has_logged_in = true;
        let history = config.within_lease(walsender.history()).await?;
        let catalog = config.within_lease(Catalog::read(db, pipeline)).await?;
        let slot = match check_catalog(config, &catalog, db) {
            Err(error) if is_not_set_up(&catalog) => {
                let suggest = async { Ok::<_, Error>(suggest_another(db, error, pipeline).await) };
                return Err(config.within_lease(suggest).await?);
            }
            checked => checked?,
        };
        match config.until_caught_up {
            true => config.within_lease(merge::check_finished(db, &pipeline.slot)).await?,
            false => config.within_lease(merge::check_not_merging(db, &pipeline.slot)).await?,
        }
        let server = state.check_server(config, &history, &catalog)?;
        if !self.has_checked_values {
            config.within_lease(column_values::check(db, &catalog, &config.layout)).await?;
            self.has_checked_values = true;
        }
        self.until = self.until.map(|until| until.min(history.flushed));
        if server.has_failed_over {
            self.forget_horizon();
        }
        self.first_server = self.first_server.or(server_of(&catalog));
        self.has_seen_leader |= slot.holder.is_some();
        if slot.holder.is_some()
            || self.check_history(&catalog, &history).await? == Checked::SlotIsHeld
        {
            state.last_seen().handle_held_slot(slot.holder);
            walsender.close().await;
            return Ok(None);
        }

        let (tables, pid) = (server.tables, walsender.pid());
        let related_tables = match one_table(&tables, &catalog) {
            Some(table) => {
                config
                    .within_lease(related_tables::read(
                        db,
                        &catalog,
                        pipeline,
                        table,
                        history.flushed,
                    ))
                    .await?
            }
            None => RelatedTables::default(),
        };
        let options = StreamOptions {
            start: state.relay().start(),
            row_limit: ROW_LIMIT.max(config.max_buffer),
            sender_timeout: config.leader_timeout,
            unconverted,
        };
        let stream = async { Ok::<_, Error>(walsender.into_stream(pipeline, options).await) };
        match config.within_lease(stream).await? {
            Ok(stream) => {
                state.last_seen().handle_taken_slot(pid);
                Ok(Some(TakenSlot {
                    stream,
                    walsender: pid,
                    history,
                    catalog,
                    tables,
                    related_tables,
                }))
            }
            Err(error) if error.sql_state() == SqlState::OBJECT_IN_USE => {
                state.last_seen().handle_held_slot(None);
                Ok(None)
            }
            Err(error) => Err(error.in_stream()),
        }
    }

    /// Makes sure, as far as that is possible, that this is no copy of the server whose pipeline it would take.
    async fn check_history(&mut self, catalog: &Catalog, history: &History) -> Result<Checked> {
        let Config { database, kafka, pipeline, layout, delivery, .. } = self.config;
        let server = server_of(catalog);
        if server == self.checked_server {
            return Ok(Checked::Fits);
        }
        let check =
            HistoryCheck { database, kafka, pipeline, catalog, history, delivery: *delivery };
        let mut checked = check.run().await.map_err(|error| self.handle_check_error(error))?;
        // A process that has seen the pipeline on an earlier server was not started for a copy.
        if checked == Checked::Fits && server == self.first_server {
            copy::check_leader_topics(catalog, pipeline, layout)?;
            if !self.has_seen_leader {
                checked = check
                    .check_no_other_leader()
                    .await
                    .map_err(|error| self.handle_check_error(error))?;
            }
        }
        if checked == Checked::Fits {
            self.checked_server = server;
        }
        Ok(checked)
    }

    fn handle_check_error(&mut self, error: CheckError) -> Error {
        self.waited_for_kafka = matches!(error, CheckError::Kafka(_));
        match error {
            // Credentials that have never worked are not in the middle of a rotation.
            CheckError::Kafka(error)
                if error.class == Class::Login
                    && self.checked_server.is_none()
                    && !self.stood_by_once =>
            {
                Error { class: Class::Fatal, ..error }
            }
            error => error.into(),
        }
    }

    /// Reads the slot's position again, because until now another process could have moved it.
    async fn lead(
        &self,
        state: &mut RetryState,
        db: ProbedConnection<'a>,
        TakenSlot { stream, walsender, history, catalog: before, tables, related_tables }: TakenSlot,
        unconverted: Option<Lsn>,
    ) -> Result<Started<'a>> {
        let config = self.config;
        let mut checker = PipelineChecker::new(
            config,
            db,
            walsender,
            &before,
            one_table(&tables, &before),
            self.horizon,
        );
        let mut catalog = checker.check().await?;
        if let Some(PipelineState { provenance, id, .. }) =
            catalog.state.as_mut().filter(|state| state.can_note_leader())
        {
            let claims_id = config.delivery == Delivery::ExactlyOnce;
            if !provenance.note_leader(checker.db(), id, claims_id).await? {
                return Err(Error::transient("the pipeline record has changed"));
            }
        }
        let slot = checks::slot(&catalog, &config.pipeline)?;
        if let (None, Some(confirmed)) = (&catalog.state, state.last_seen().confirmed()) {
            gap::check_not_moved(slot, confirmed, &config.pipeline).map_err(|error| {
                error.note("If another walpost held it meanwhile, just start again. After walpost init, walpost can tell.")
            })?;
        }
        let options = RelayOptions {
            epoch: catalog.state.as_ref().map_or(0, |pipeline| pipeline.epoch),
            confirmed: slot.confirmed,
            until: self.until,
            stop_at: unconverted.map(|commit| Lsn(commit.0 + 1)),
            sender: SenderOptions {
                max_buffer: config.max_buffer,
                report_timeout: config.kafka.response_timeout(),
                compresses: config.kafka.compresses(),
                halts_on_poison: config.rules.policy == Policy::Halt,
            },
            transactions: TransactionOptions {
                delivery: config.delivery,
                max_bytes: config.max_buffer,
                longest_wait: config.kafka.transaction_timeout() / 2,
            },
        };
        let first = Position { epoch: options.epoch, commit: options.confirmed, ordinal: 0 };
        let parking =
            ParkingStore::take_over(config, checker.db(), before.state, walsender, first).await?;
        let trouble = trouble::read(checker.db(), &catalog, &config.pipeline.slot).await?;
        checker.record_trouble(trouble.clone());
        let mut layout = config.layout.clone();
        layout.style.redirects = checker.follow_redirects().await?;
        Ok(Started {
            layout,
            walsender,
            trouble,
            server: checker.db().server(),
            has_row_filter: catalog.tables.has_row_filter(),
            pipeline: catalog.state,
            stream,
            checker,
            tables,
            related_tables,
            history,
            options,
            parking,
        })
    }

    /// Waits until the slot is free or has passed `self.until`, or the login is replaced. Says whether it has passed.
    async fn stand_by(
        &mut self,
        state: &mut RetryState,
        db: &mut ProbedConnection<'_>,
    ) -> Result<bool> {
        let (config, name) = (self.config, &self.config.pipeline.slot);
        for round in 0u64.. {
            sleep(POLL_EVERY).await;
            let read = async { Ok::<_, Error>(catalog::slot(db.probed().await?, name).await?) };
            let Some(slot) = config.within_lease(read).await? else { break };
            let Some(holder) = slot.holder.filter(|_| !self.login.is_replaced(config)) else {
                break;
            };
            state.last_seen().handle_held_slot(slot.holder);
            if self.until.is_some_and(|until| slot.confirmed >= until) {
                return Ok(true);
            }
            if round == 0 {
                info!(
                    state = "standing_by",
                    "standing by: pid {holder} in Postgres holds slot \"{name}\""
                );
                (self.stood_by, self.stood_by_once) = (true, true);
                config.meters.set_role(Role::Standby);
                config.meters.set_oldest_commit(None);
            }
        }
        Ok(false)
    }
}

/// The first of `tables`, unless the pipeline reads a set.
fn one_table<'t>(tables: &'t [Table], catalog: &Catalog) -> Option<&'t Table> {
    catalog.table().and(tables.first())
}

/// Identifies the server, if the pipeline is recorded.
fn server_of(catalog: &Catalog) -> Option<i64> {
    catalog.state.as_ref().map(|state| state.provenance.server)
}

/// Whether the server is fit to stream, and only lacks a pipeline of this name.
fn is_not_set_up(Catalog { server, slot, state, schema_version, .. }: &Catalog) -> bool {
    let is_fit = checks::not_named_synchronous(server).and(checks::schema(*schema_version)).is_ok();
    let has_slot =
        slot.as_ref().is_some_and(|slot| slot.in_this_database || slot.database.is_none());
    is_fit && !server.is_standby && !has_slot && state.is_none()
}

/// Checks that this server can stream the pipeline as the flags ask.
fn check_catalog<'c>(config: &Config, catalog: &'c Catalog, db: &Connection) -> Result<&'c Slot> {
    let has_own_slot = catalog.slot.as_ref().is_some_and(|slot| !slot.synced);
    // A standby decodes from Postgres 16 on, but walpost cannot write a pipeline record there.
    let can_use_standby =
        has_own_slot && catalog.state.is_none() && catalog.server.version >= 160_000;
    if catalog.server.is_standby && !can_use_standby {
        let server = db.server();
        let cause = format!("Postgres at {server} is a standby; waiting for a primary");
        return Err(Error::transient(cause));
    }
    checks::not_named_synchronous(&catalog.server)?;
    if config.pipeline.tables.set().is_some() {
        checks::is_recorded(catalog, &config.pipeline, "a set of tables")?;
    }
    let slot = checks::pipeline(catalog, &config.pipeline)?;
    catalog.tables.members().try_for_each(|outbox| config.layout.check_published(&outbox.table))?;
    if config.delivery == Delivery::ExactlyOnce {
        checks::is_recorded(catalog, &config.pipeline, "exactly-once")?;
    }
    if config.rules.policy == Policy::Park {
        checks::is_recorded(catalog, &config.pipeline, "--on-poison park")?;
    }
    Ok(slot)
}

impl Started<'_> {
    /// The name of the one table, or the patterns of the set.
    pub fn table_names(&self, pipeline: &Pipeline) -> Option<String> {
        pipeline
            .tables
            .set()
            .map(ToString::to_string)
            .or(self.tables.first().map(ToString::to_string))
    }

    /// Logs what is streamed from where to where, and what about that may surprise.
    pub fn announce(&self, Config { pipeline, layout, kafka, delivery, .. }: &Config) {
        let table = pipeline.tables.one().and(self.tables.first());
        let absent = table.map(|table| layout.absent_columns(table).join(", "));
        info!(
            postgres = self.server,
            slot = %pipeline.slot,
            from = %self.options.confirmed,
            kafka = kafka.brokers(),
            delivery = delivery.name(),
            absent_columns = absent.filter(|absent| !absent.is_empty()),
            parked_keys = Some(self.parking.parked_queues()).filter(|&count| count > 0),
            tables = pipeline.tables.set().map(|_| self.tables.len()),
            "streaming {}", describe_sources(self.table_names(pipeline), pipeline.messages.as_ref())
        );
        for (topic, meant) in &self.layout.style.redirects {
            info!("events for topic {topic:?} go to {meant:?}, as walpost redirect has asked");
        }
        if let Some(table) = table {
            layout.no_key_warning(table).inspect(|lack| warn!("{lack}"));
            checks::other_outboxes(&self.related_tables, table, pipeline).inspect(Error::warn);
        }
        layout.unpinned_key_warning().inspect(Error::warn);
        if self.has_row_filter {
            warn!(
                "publication {} has a row filter: rows for which it is false or NULL are never sent",
                pipeline.publication
            );
        }
    }
}
