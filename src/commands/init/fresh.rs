//! `walpost init --fresh`: forgets the pipelines that came here in a copy of a database, so that `init` can
//! start a new one. A pipeline that shows no sign of being a copy is never touched.

use std::collections::BTreeSet;
use std::sync::Arc;

use tracing::{info, warn};

use super::plan::Plan;
use super::roles;
use crate::kafka::KafkaConfig;
use crate::model::advice::Step;
use crate::model::error::{Class, Error, Result};
use crate::model::event::Delivery;
use crate::model::name::SlotName;
use crate::model::pipeline::{Pipeline, Tables};
use crate::pipeline::catalog::{self, Catalog};
use crate::pipeline::history_check::HistoryCheck;
use crate::pipeline::origin::Origin;
use crate::pipeline::recorded::{self, RecordedPipeline};
use crate::pipeline::schema::Schema;
use crate::pipeline::state::{self, PipelineState};
use crate::pipeline::tables::PipelineTables;
use crate::pipeline::{checks, copy, gap, lifecycle};
use crate::postgres::{ConnInfo, Connection, connect_walsender, privileges};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Own,
    Copied,
    /// Its slot works, but the server is another than its last leader's, or has restarted.
    Undecided,
}

pub(super) struct Fresh<'a> {
    pub db: &'a mut Connection,
    pub database: &'a ConnInfo,
    /// With Kafka, a copy of the data files can be recognised by the original's checkpoint.
    pub kafka: Option<&'a KafkaConfig>,
    pub is_source_given: bool,
    pub is_publication_given: bool,
}

/// A copied pipeline, as it was recorded.
struct Copied {
    pipeline: Pipeline,
    state: PipelineState,
    tables: Arc<PipelineTables>,
}

impl Fresh<'_> {
    /// Forgets every copied pipeline of the wanted table, because each would hold back that table's retention.
    /// Those of other tables are left for an `init --fresh` of their own. `plan` gets the table's present
    /// name, and the copied publication unless another was given.
    pub async fn forget_copies(&mut self, plan: &mut Plan) -> Result<()> {
        let wanted = &plan.pipeline;
        let catalog = match Catalog::read(self.db, wanted).await {
            // A grant would only let this role get as far as the next refusal.
            Err(error) if error.class == Class::Fatal => {
                let schema = Schema::read(self.db).await?.filter(|schema| !schema.is_owner());
                return Err(self.not_the_owner(schema).await?.unwrap_or(error));
            }
            catalog => catalog?,
        };
        checks::schema(catalog.schema_version)?;
        if catalog.schema_version.is_none() || self.is_own(&catalog, wanted).await? {
            return Ok(());
        }
        let copies = self.copies_of_the_table(&catalog, wanted).await?;
        // After `teardown --force`, the next pipeline on the slot would inherit the parked events.
        let has_leftovers =
            catalog.slot.is_none() && lifecycle::has_parking(self.db, &wanted.slot).await?;
        if copies.is_empty() && !has_leftovers {
            return Ok(());
        }
        copies.iter().try_for_each(|copied| check_slot_name(copied, wanted))?;
        catalog.slot.iter().try_for_each(|slot| checks::is_usable(slot, wanted))?;
        self.check_role(&catalog, plan).await?;

        // A slot of the wanted name holds the rows that the restore wrote, so it must go too.
        let slots: Vec<_> =
            copies.iter().map(|copied| &copied.pipeline.slot).chain([&wanted.slot]).collect();
        for slot in &slots {
            self.check_idle(slot).await?;
        }
        let tables = copies.iter().flat_map(|copied| copied.tables.iter());
        lifecycle::forget(
            self.db,
            &slots,
            &tables.clone().map(|table| table.oid).collect::<Vec<_>>(),
        )
        .await?;
        for Copied { pipeline, .. } in &copies {
            info!("forgot the copied pipeline of slot \"{}\"", pipeline.slot);
        }
        let names = copies.iter().flat_map(|copied| copied.state.table_names());
        plan.former_table_names =
            names.map(String::from).collect::<BTreeSet<_>>().into_iter().collect();
        if let Some(Copied { pipeline, .. }) = copies.first().filter(|_| !self.is_source_given) {
            plan.pipeline.messages.clone_from(&pipeline.messages);
            if pipeline.tables.one().is_none() {
                plan.pipeline.tables = pipeline.tables.clone();
            }
        }
        let renamed = copies.iter().find_map(|copied| copied.tables.one());
        if let (Tables::One(name), Some(outbox)) = (&mut plan.pipeline.tables, renamed) {
            *name = outbox.table.qualified_name();
        }
        if let Some(copied) =
            copies.first().filter(|_| catalog.state.is_none() && !self.is_publication_given)
        {
            plan.pipeline.publication = copied.pipeline.publication.clone();
        }
        Ok(())
    }

    /// This comes before anything is forgotten, because a second attempt needs the copied record for the
    /// names that were not given.
    async fn check_role(&mut self, catalog: &Catalog, plan: &Plan) -> Result<()> {
        if state::missing_owner(self.db).await?.is_some() {
            let schema = Schema::read(self.db).await?;
            self.not_the_owner(schema).await?.map_or(Ok(()), Err)?;
        }
        match privileges::to_replicate(self.db).await? {
            Some(fix) => Err(roles::lacks_privileges(self.db, catalog, plan, &[fix]).await?),
            None => Ok(()),
        }
    }

    async fn not_the_owner(&mut self, schema: Option<Schema>) -> Result<Option<Error>> {
        let Some(schema) = schema else { return Ok(None) };
        let error = Error::fatal("only the owner of the walpost schema can forget a pipeline");
        Ok(Some(error.next(schema.as_owner(self.db, Step::again()).await?)))
    }

    /// Whether the wanted slot has a pipeline that is to be kept.
    async fn is_own(&mut self, catalog: &Catalog, wanted: &Pipeline) -> Result<bool> {
        let Some(state) = &catalog.state else { return Ok(false) };
        match self.judge(catalog, state, wanted).await? {
            Verdict::Copied => checks::matches_flags(catalog, state, wanted).map(|()| false),
            Verdict::Undecided if !state.provenance.is_fresh => Err(undecided(state, wanted)),
            Verdict::Undecided | Verdict::Own => {
                info!(
                    "the pipeline of slot \"{}\" shows no sign of being a copy, and is kept",
                    wanted.slot
                );
                Ok(true)
            }
        }
    }

    /// With a new slot name and no `--table`, the table is the one that the copied pipelines have.
    async fn copies_of_the_table(
        &mut self,
        catalog: &Catalog,
        wanted: &Pipeline,
    ) -> Result<Vec<Copied>> {
        let mut copies = Vec::new();
        for RecordedPipeline { pipeline, .. } in recorded::list(self.db).await? {
            let found = Catalog::read(self.db, &pipeline).await?;
            let Some(state) = found.state.clone() else { continue };
            if pipeline.slot == wanted.slot
                || self.judge(&found, &state, &pipeline).await? == Verdict::Copied
            {
                copies.push(Copied { pipeline, state, tables: found.tables });
            }
        }
        if catalog.state.is_none() && !self.is_source_given {
            let is_other = |copied: &&Copied| {
                copied.state.describe_sources() != copies[0].state.describe_sources()
            };
            return match copies.iter().find(is_other) {
                None => Ok(copies),
                Some(other) => Err(Error::usage("the copied pipelines read more than one table")
                    .next(copies[0].state.with_sources(Step::again()))
                    .or(other.state.with_sources(Step::again()))),
            };
        }
        let oids: BTreeSet<_> = catalog.tables.iter().map(|table| table.oid).collect();
        let (of_the_table, others): (Vec<_>, Vec<_>) =
            copies.into_iter().partition(|copied| match &wanted.tables {
                _ if copied.pipeline.slot == wanted.slot => true,
                _ if !oids.is_empty() => {
                    copied.tables.iter().any(|table| oids.contains(&table.oid))
                }
                Tables::One(table) => copied.state.table_names().any(|name| table.may_be(name)),
                Tables::Set(set) => set.is_same(&copied.state.table_set()),
                Tables::None => copied.state.messages == wanted.messages,
            });
        for Copied { pipeline: Pipeline { slot, .. }, state, .. } in others {
            warn!(
                "the pipeline of slot \"{slot}\" is copied too, and its {} needs an init --fresh of its own",
                state.describe_sources()
            );
        }
        Ok(of_the_table)
    }

    async fn check_idle(&mut self, name: &SlotName) -> Result<()> {
        let slot = catalog::slot(self.db, name).await?.filter(|slot| slot.in_this_database);
        let Some(holder) = slot.and_then(|slot| slot.holder) else { return Ok(()) };
        let end_it = format!(
            "SELECT pg_terminate_backend(active_pid, 10000) FROM pg_replication_slots WHERE slot_name = '{name}'"
        );
        Err(Error::fatal(format!("slot \"{name}\" is in use, by pid {holder} in Postgres"))
            .next("stop whatever reads it in this database")
            .then(Step::sql(end_it).lead_in("if its connection stays"))
            .then(Step::again()))
    }

    async fn judge(
        &mut self,
        catalog: &Catalog,
        state: &PipelineState,
        pipeline: &Pipeline,
    ) -> Result<Verdict> {
        let is_held = catalog
            .slot
            .as_ref()
            .is_some_and(|slot| slot.in_this_database && slot.holder.is_some());
        match state.provenance.origin {
            Origin::ThisServer => Ok(Verdict::Own),
            Origin::OtherDatabase => Ok(Verdict::Copied),
            Origin::OtherServer if is_held => Ok(Verdict::Own),
            Origin::OtherServer if state.provenance.is_fresh && state.awaits_backfill() => {
                Ok(Verdict::Own)
            }
            Origin::OtherServer if gap::find(catalog, state, pipeline).is_some() => {
                Ok(Verdict::Copied)
            }
            Origin::OtherServer => self.ask_kafka(catalog, pipeline).await,
        }
    }

    async fn ask_kafka(&mut self, catalog: &Catalog, pipeline: &Pipeline) -> Result<Verdict> {
        let (database, Some(kafka)) = (self.database, self.kafka) else {
            return Ok(Verdict::Undecided);
        };
        let mut walsender = connect_walsender(database, self.db).await?;
        let history = &walsender.history().await?;
        walsender.close().await;
        // In this mode, only a checkpoint that contradicts the server is an error.
        let delivery = Delivery::AtLeastOnce;
        let fork = HistoryCheck { database, kafka, pipeline, catalog, history, delivery }
            .find_fork()
            .await?;
        Ok(if fork.is_some() { Verdict::Copied } else { Verdict::Undecided })
    }
}

/// Checks that the new pipeline does not take a slot name that the original has, or will need for a recovery.
fn check_slot_name(
    Copied { pipeline: copied, state, .. }: &Copied,
    wanted: &Pipeline,
) -> Result<()> {
    if copied.slot != wanted.slot || state.provenance.slot_for_copy.is_none() {
        return Ok(());
    }
    Err(Error::fatal(format!("slot name \"{}\" is that of another database on this server", copied.slot))
        .note("Slot names are shared by the whole server, so a copy needs a name of its own. Nothing was changed.")
        .next(copy::start_fresh(state, copied, false)))
}

fn undecided(state: &PipelineState, pipeline: &Pipeline) -> Error {
    Error::fatal(format!(
        "slot \"{}\" works, and nothing shows that this database is a copy",
        pipeline.slot
    ))
    .note("A copy of the data files looks like the original after a restart. Nothing was changed.")
    .next(Step::again().without("--fresh").lead_in("if this database is the original"))
    .or(copy::start_fresh(state, pipeline, true))
}
