//! The doctor's checks of the server, the role and the pipeline.

use super::provider::{self, Provider};
use super::results::{CheckResults, Level, Options};
use super::{health, table};
use crate::kafka::checkpoint::History;
use crate::model::advice::{Advice, Step};
use crate::model::error::{Class, Error, Result};
use crate::model::event::{Delivery, Lsn};
use crate::model::pipeline::first_few;
use crate::model::poison::Policy;
use crate::observe::backlog;
use crate::pipeline::catalog::Catalog;
use crate::pipeline::context::Outbox;
use crate::pipeline::history_check::HistoryCheck;
use crate::pipeline::schema::{SCHEMA_VERSION, Schema};
use crate::pipeline::state::PipelineState;
use crate::pipeline::{checks, copy, gap, merge, related_tables};
use crate::postgres::catalog::{self, has_standby, is_pooled, setting};
use crate::postgres::server_settings::{alter_system, reload};
use crate::postgres::{Connection, awaited_standby, connect, connect_walsender};

const SETTINGS_PAGE: &str = "docs/deployment.md has the settings for Patroni and CloudNativePG";

/// What the checks of Kafka need to know from Postgres.
#[derive(Default)]
pub(super) struct PostgresFacts {
    /// `None` when the table could not be read.
    pub topics: Option<Vec<String>>,
    pub state: Option<PipelineState>,
    pub history: Option<History>,
    /// A leader has dealt with all but the newest rows, so their events wait for no topic.
    pub is_caught_up: bool,
}

struct Checker<'a> {
    outbox: &'a Outbox,
    db: Connection,
    catalog: Catalog,
    results: &'a mut CheckResults,
}

pub(super) async fn check_all(
    outbox: &Outbox,
    options: &Options,
    results: &mut CheckResults,
) -> PostgresFacts {
    let facts = check_until_error(outbox, options, results).await;
    results.require("postgres", facts).unwrap_or_default()
}

/// An error is a problem after which no further check of Postgres can be made.
async fn check_until_error(
    outbox: &Outbox,
    options: &Options,
    results: &mut CheckResults,
) -> Result<PostgresFacts> {
    let mut db = connect(&outbox.database).await?;
    let server = catalog::server(&mut db).await?;
    // Stop at a server that is too old, because the queries below would fail on it.
    if server.version < 140_000 {
        checks::server(&server)?;
    }
    let catalog = Catalog::read(&mut db, &outbox.pipeline).await?;
    let mut checker = Checker { outbox, db, catalog, results };
    checker.server().await?;
    let history = checker.replication().await?;
    checker.publication().await?;
    let has_backlog = checker.slot(history.is_some()).await?;
    checker.record(options).await?;
    let is_well =
        health::check(&mut checker.db, &checker.catalog, &outbox.pipeline, checker.results).await?;
    if let Some(history) = &history {
        checker.history(options, history).await;
    }
    table::columns(&mut checker.db, &checker.catalog, &outbox.layout, checker.results).await?;
    super::retention::check(&mut checker.db, &checker.catalog, checker.results).await?;
    if let Some(prefix) = &outbox.pipeline.messages {
        super::messages::check(&mut checker.db, &checker.catalog, prefix, checker.results).await?;
    }
    checker.failover().await?;
    let topics = table::topics(&mut checker.db, &checker.catalog, outbox, checker.results).await?;
    checker.db.close().await;
    Ok(PostgresFacts {
        topics,
        state: checker.catalog.state,
        history,
        is_caught_up: is_well && !has_backlog,
    })
}

impl Checker<'_> {
    async fn server(&mut self) -> Result<()> {
        let Self { db, catalog: Catalog { server, slot, tables, .. }, results, outbox } = self;
        let provider = Provider::find(db).await?;
        let with_providers_fix = |error: Error| match provider {
            Some(provider) => Error::fatal(error.cause).next(provider.how_to_enable_decoding()),
            None => error,
        };
        results.require("server", checks::server(server).map_err(with_providers_fix));
        results.require("server", checks::not_synchronous(server));
        if server.is_standby && slot.as_ref().is_none_or(|slot| slot.synced) {
            results.problem("server", checks::on_a_standby(&db.server()));
        }
        results.pass(
            "server",
            format!(
                "Postgres {} at {}, with wal_level = logical",
                server.version / 10_000,
                db.server()
            ),
        );
        let idle_timeout = setting(db, "idle_replication_slot_timeout").await?;
        if !matches!(idle_timeout.as_str(), "" | "0") {
            results.warn(
                "slot timeout",
                format!("idle_replication_slot_timeout is {idle_timeout}, so the slot is lost if walpost is stopped for that long"),
                Advice::from(alter_system("idle_replication_slot_timeout", "0")).then(reload()),
            );
        }
        match setting(db, "max_slot_wal_keep_size").await?.as_str() {
            "-1" => results.warn(
                "WAL limit",
                "max_slot_wal_keep_size is not set, so a long outage can fill the database's disk",
                provider.map(Provider::how_to_limit_wal).unwrap_or_else(|| {
                    let limit = alter_system("max_slot_wal_keep_size", "'50GB'");
                    Advice::from(
                        limit.lead_in("as a superuser, with a size that the disk can spare"),
                    )
                    .then(reload())
                }),
            ),
            size => results.pass("WAL limit", format!("max_slot_wal_keep_size is {size}")),
        }
        if let Some(provider) = provider {
            provider.check(db, &outbox.database, results).await?;
        }
        for table in tables.iter() {
            provider::check_not_in_public_api(db, table, results).await?;
        }
        Ok(())
    }

    async fn replication(&mut self) -> Result<Option<History>> {
        let Self { db, results, outbox, .. } = self;
        if is_pooled(db).await? {
            let cause = "a pooler is in between, and walpost's settings and locks need sessions of their own";
            results.warn(
                "pooler",
                cause,
                "point --database-url straight at Postgres, or pool by session",
            );
        }
        let Some(mut walsender) =
            results.require("role", connect_walsender(&outbox.database, db).await)
        else {
            return Ok(None);
        };
        let history = walsender.history().await?;
        walsender.close().await;
        if setting(db, "is_superuser").await? == "on" {
            results.warn(
                "role",
                format!("role {:?} is a superuser", outbox.database.user),
                Advice::from(
                    Step::walpost("init")
                        .with_variable("--role", "ROLE", "a name for walpost's own role")
                        .lead_in("to make a role with only what walpost needs"),
                )
                .then("connect as that role"),
            );
        }
        results.pass("role", format!("{:?} may replicate", outbox.database.user));
        results.pass("pooler", "none is in between");
        Ok(Some(history))
    }

    /// Looks for a copy of the data files, as `run` would. The checks of Kafka report any other failure.
    async fn history(&mut self, options: &Options, history: &History) {
        let Self { catalog, results, outbox: Outbox { database, kafka, pipeline, .. }, .. } = self;
        let check = HistoryCheck {
            database,
            kafka,
            pipeline,
            catalog,
            history,
            delivery: options.delivery,
        };
        if checks::pipeline(catalog, pipeline).is_err() {
            return;
        }
        if let Ok(Some(fork)) = check.find_fork().await {
            results.problem("checkpoint", fork);
        } else if let Err(error) = check.check_no_other_leader().await.map_err(Error::from)
            && error.class == Class::Fatal
        {
            results.problem("checkpoint", error);
        }
    }

    async fn publication(&mut self) -> Result<()> {
        let Self { db, catalog, results, outbox: Outbox { pipeline, .. } } = self;
        for error in checks::table_faults(catalog, pipeline) {
            let error = if catalog.state.is_some() {
                gap::then_recover(error, catalog, pipeline)
            } else {
                error
            };
            results.problem("publication", error);
        }
        if catalog.tables.has_row_filter() {
            results.warn(
                "publication",
                "it has a row filter: rows for which that is false or NULL are never sent",
                "remove it, unless that is meant",
            );
        }
        if catalog.state.is_some() {
            results.require("publication", checks::all_can_join(catalog, pipeline));
        }
        if let Some(table) = catalog.table() {
            let related_tables =
                related_tables::read(db, catalog, pipeline, table, Lsn::default()).await?;
            if let Some(warning) = checks::other_outboxes(&related_tables, table, pipeline) {
                results.add("publication", Level::Warning, warning);
            }
        }
        let name = &pipeline.publication;
        results.pass(
            "publication",
            match first_few(catalog.tables.iter()) {
                _ if pipeline.tables.is_none() => {
                    format!("{name} exists, as Postgres requires even for messages")
                }
                none if none.is_empty() => {
                    format!("{name} exists, and no table matches {} yet", pipeline.tables)
                }
                tables => format!("{name} publishes the inserts of {tables}"),
            },
        );
        Ok(())
    }

    /// Says whether events may be waiting in a slot that nothing reads.
    async fn slot(&mut self, may_peek: bool) -> Result<bool> {
        let Self { catalog, results, outbox: Outbox { pipeline, database, .. }, .. } = self;
        let is_beside_original = copy::check_not_beside_original(catalog, pipeline).is_err();
        if (catalog.slot.is_some() && !is_beside_original) || catalog.state.is_none() {
            results.require("slot", checks::slot(catalog, pipeline));
        }
        if let Some(state) = &catalog.state
            && results.require("slot", gap::check_backfilled(state, pipeline)).is_some()
            && let Some(cause) = gap::find(catalog, state, pipeline)
        {
            let mut error = gap::suspected(cause);
            error.notes.extend(catalog.slot.is_none().then(|| gap::WHO_DROPS_SLOTS.into()));
            results.problem("slot", copy::with_both_ways(error, catalog, pipeline));
        }
        let mut has_backlog = true;
        if let (Ok(slot), true) = (checks::pipeline(catalog, pipeline), may_peek) {
            match backlog::first_event(database, pipeline, catalog).await? {
                Err(error) if error.lacks_publication() => {
                    results.problem("slot", checks::publication_after_slot(pipeline));
                }
                Err(error) if error.is_timeout() => {
                    results.skip("backlog", "it takes over five seconds to decode")
                }
                Err(error) => results.warn(
                    "slot",
                    format!("its backlog could not be read: {error}"),
                    "keep a replication slot free, for status and recover",
                ),
                Ok(first) => has_backlog = first.is_some() && slot.holder.is_none(),
            }
        }
        results.pass("slot", format!("\"{}\" uses pgoutput, and has its WAL", pipeline.slot));
        Ok(has_backlog)
    }

    async fn record(&mut self, options: &Options) -> Result<()> {
        let Self { db, catalog, results, outbox: Outbox { pipeline, .. } } = self;
        results.require("record", checks::schema(catalog.schema_version));
        if let Some(schema) = Schema::read(db).await? {
            for fault in schema.faults() {
                let init = schema.as_owner(db, Step::walpost("init")).await?;
                results.warn("record", format!("the walpost schema {fault}"), init);
            }
        }
        if let Some(state) = &catalog.state {
            results.require("record", checks::matches_flags(catalog, state, pipeline));
        }
        results.require("record", merge::check_not_merging(db, &pipeline.slot).await);
        let needs = [
            (options.delivery == Delivery::ExactlyOnce, "exactly-once"),
            (options.policy == Policy::Park, "--on-poison park"),
            (pipeline.tables.set().is_some(), "a set of tables"),
        ];
        for (_, feature) in needs.into_iter().filter(|(is_wanted, _)| *is_wanted) {
            results.require("record", checks::is_recorded(catalog, pipeline, feature));
        }
        if let Err(lack) = checks::is_recorded(catalog, pipeline, "to recover from a gap")
            .and(checks::is_upgraded(catalog, pipeline, "a safe move to a logical replica"))
        {
            let first = "upgrade every walpost run on this database, as an older one stops at a newer schema";
            let fix = match catalog.schema_version {
                Some(..SCHEMA_VERSION) => Advice::from(first),
                _ => Advice::default(),
            };
            results.warn("record", lack.cause, fix.then(Schema::init_as_owner(db).await?));
        }
        results.pass("record", "the pipeline is recorded");
        Ok(())
    }

    async fn failover(&mut self) -> Result<()> {
        let Self { db, catalog, results, outbox } = self;
        if !has_standby(db).await? {
            results.pass("failover", "Postgres has no standby");
        } else if catalog.server.version < 170_000 {
            results.warn(
                "failover",
                "before Postgres 17 a promotion loses the slot",
                format!("plan for walpost recover after one, or upgrade; {SETTINGS_PAGE}"),
            );
        } else {
            if catalog.slot.as_ref().is_some_and(|slot| !slot.failover) {
                let alter =
                    format!("ALTER_REPLICATION_SLOT \"{}\" (FAILOVER true)", outbox.pipeline.slot);
                let meaning = "the connection string, with the setting replication=database added";
                let fix = Step::shell(["psql"])
                    .with_variable("-d", "REPLICATION_URL", meaning)
                    .with("-c", alter)
                    .lead_in("while walpost run is stopped");
                results.warn(
                    "failover",
                    "the slot is no failover slot, so a promotion loses it",
                    fix,
                );
            }
            if catalog.slot.as_ref().is_some_and(|slot| slot.failover)
                && let Some(standby) =
                    awaited_standby(db).await?.filter(|standby| !standby.is_connected)
            {
                results.problem("failover", standby.to_error());
            }
            if setting(db, "synchronized_standby_slots").await?.is_empty() {
                // Naming a slot that no standby reads would stop the stream.
                let fix = match catalog::standby_slots(db).await?.join(", ") {
                    none if none.is_empty() => Advice::from(
                        "connect the standby through a physical slot, and name that slot in synchronized_standby_slots",
                    ),
                    slots => {
                        let set = alter_system("synchronized_standby_slots", &format!("'{slots}'"));
                        Advice::from(
                            set.lead_in(
                                "as a superuser, if each of these standbys may be promoted",
                            ),
                        )
                        .then(reload())
                    }
                };
                let fix = fix.or(format!("let your failover manager set it: {SETTINGS_PAGE}"));
                results.warn("failover", "synchronized_standby_slots is empty, so Kafka can get a commit that a failover loses", fix);
            }
            results.pass(
                "failover",
                format!("the primary is ready; on the standby, check that the slot is synced; {SETTINGS_PAGE}"),
            );
        }
        Ok(())
    }
}
