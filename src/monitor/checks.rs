//! What must be true of the server, table, publication and slot. Each finding carries its fix.

use crate::error::{Error, Result};
use crate::name::Pipeline;
use crate::outbox::Table;
use crate::postgres::catalog::{Catalog, SCHEMA_VERSION, Server, Slot};

pub fn server(server: &Server) -> Result<()> {
    if server.version < 140_000 {
        return Err(Error::fatal(format!("Postgres {} is too old", server.version / 10_000))
            .next("upgrade to Postgres 14 or later"));
    }
    if server.wal_level != "logical" {
        return Err(Error::fatal(format!(
            "wal_level is {}, and must be logical",
            server.wal_level
        ))
        .note("On a managed service, switch on logical replication in its settings instead.")
        .next("ALTER SYSTEM SET wal_level = logical; then restart Postgres"));
    }
    Ok(())
}

/// The pipeline record, if there is one, fits the flags and still has its slot.
pub fn record(catalog: &Catalog, pipeline: &Pipeline) -> Result<()> {
    let slot = &pipeline.slot;
    if let Some(version) = catalog.schema_version.filter(|&version| version != SCHEMA_VERSION) {
        return Err(Error::fatal(format!(
            "the walpost schema has version {version}, and this release reads version {SCHEMA_VERSION}"
        ))
        .next("upgrade walpost"));
    }
    let Some(record) = &catalog.record else { return Ok(()) };
    if catalog.slot.is_none() {
        return Err(Error::fatal(format!("replication slot \"{slot}\" is gone, though its pipeline is recorded"))
            .note("Events committed since it went have not reached Kafka, and a new slot would hide that gap.")
            .next(start_anew(pipeline)));
    }
    if !record.is_for_table || record.publication != pipeline.publication.text {
        return Err(Error::fatal(format!(
            "slot \"{slot}\" is recorded for table {} and publication {:?}",
            record.table, record.publication
        ))
        .note("To read it for another table would pass over their events.")
        .next("give those to --table and --publication, or use another --slot"));
    }
    Ok(())
}

fn start_anew(Pipeline { slot, .. }: &Pipeline) -> String {
    format!(
        "follow \"After a gap\" in docs/operating.md, which begins with \
         DELETE FROM walpost.pipelines WHERE slot = '{slot}'; and walpost init"
    )
}

/// The table exists and its inserts are published.
pub fn table<'a>(catalog: &'a Catalog, pipeline: &Pipeline) -> Result<&'a Table> {
    let name = &pipeline.publication;
    let table = catalog.table.as_ref().ok_or_else(|| {
        Error::fatal(format!("table {} does not exist", pipeline.table))
            .next("walpost init, or name the outbox with --table")
    })?;
    let publication = catalog.publication.as_ref().ok_or_else(|| {
        Error::fatal(format!("publication {name} does not exist"))
            .next("walpost init, or name it with --publication")
    })?;
    if table.partitioned && !publication.via_root {
        return Err(Error::fatal(format!(
            "table {table} is partitioned, and publication {name} does not publish it via its root"
        ))
        .next(format!("ALTER PUBLICATION {name} SET (publish_via_partition_root = true);")));
    }
    let unpublished = "Rows inserted until then are not in the stream.";
    if !publication.has_table {
        return Err(Error::fatal(format!("publication {name} does not include table {table}"))
            .note(unpublished)
            .next(format!("ALTER PUBLICATION {name} ADD TABLE {table};")));
    }
    if !publication.inserts {
        return Err(Error::fatal(format!("publication {name} does not publish inserts"))
            .note(unpublished)
            .next(format!("ALTER PUBLICATION {name} SET (publish = 'insert');")));
    }
    Ok(table)
}

/// The slot exists and gives what walpost reads.
pub fn slot<'a>(catalog: &'a Catalog, pipeline: &Pipeline) -> Result<&'a Slot> {
    let name = &pipeline.slot;
    let slot = catalog.slot.as_ref().ok_or_else(|| {
        Error::fatal(format!("replication slot \"{name}\" does not exist"))
            .note("run never creates one: a new slot holds nothing that was committed before it.")
            .next("walpost init, or name it with --slot")
    })?;
    let unfit = |why: String| {
        Err(Error::fatal(format!("replication slot \"{name}\" {why}"))
            .next("choose another name with --slot, and make it with walpost init"))
    };
    match (slot.plugin.as_deref(), &slot.database) {
        (None, _) => unfit("is a physical slot".into()),
        (_, Some(other)) if !slot.in_this_database => {
            unfit(format!("belongs to database {other:?}"))
        }
        (Some(plugin), _) if plugin != "pgoutput" => unfit(format!("uses {plugin}, not pgoutput")),
        _ if slot.two_phase => unfit("is two-phase, so it streams rows that may roll back".into()),
        _ if slot.lost => {
            Err(Error::fatal(format!("replication slot \"{name}\" has lost its WAL"))
                .note(format!(
                    "Events committed since {} may not have reached Kafka.",
                    slot.confirmed
                ))
                .next(format!(
                    "SELECT pg_drop_replication_slot('{name}'); then {}",
                    start_anew(pipeline)
                )))
        }
        _ => Ok(slot),
    }
}

/// The slot holds a change from before its publication existed.
pub fn publication_after_slot(Pipeline { slot, publication, .. }: &Pipeline) -> Error {
    Error::fatal(format!("slot \"{slot}\" holds changes from a time without publication {publication}"))
        .note("Postgres cannot publish those. A publication must be made before its slot.")
        .next("name the slot's own publication with --publication, or make a new slot with walpost init --slot NAME")
}
