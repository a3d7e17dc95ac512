//! What the catalog says of the other relations that a stream may name. It takes no lock on any table.

use super::catalog::Catalog;
use crate::model::event::Lsn;
use crate::model::name::Pipeline;
use crate::model::table::Table;
use crate::postgres::PgError;
use crate::postgres::{Connection, Row};
use crate::source::{Lineage, Lookalike, Switch};

type Result<T> = std::result::Result<T, PgError>;

/// No transaction stays open for a week, in microseconds.
const LONGEST_TRANSACTION: i64 = 7 * 86_400_000_000;

/// The tables and schemas that publication `$1` lists.
const LISTED: &str = "
    SELECT target.refclassid, target.refobjid FROM pg_publication p
    JOIN pg_depend entry ON (entry.refclassid, entry.refobjid) = ('pg_publication'::regclass, p.oid)
    JOIN pg_depend target USING (classid, objid)
    WHERE pubname = $1 AND target.refobjsubid = 0 AND target.refclassid IN ('pg_class'::regclass, 'pg_namespace'::regclass)";

/// `backlog_end` is the end of the WAL before `catalog` was read.
pub async fn read(
    db: &mut Connection,
    catalog: &Catalog,
    pipeline: &Pipeline,
    table: &Table,
    backlog_end: Lsn,
) -> Result<Lineage> {
    let switch = switch(db, catalog, pipeline, table).await?;
    let lookalikes = lookalikes(db, catalog, pipeline, table, switch.is_some()).await?;
    Ok(Lineage { backlog_end, switch, lookalikes })
}

/// `None` when everything in the slot is published via the root, as it is now. That is so if walpost made
/// the slot, or if the publication's row is older than any catalog that the slot decodes with. A frozen
/// row keeps its `xmin`, whose age is then negative for half of all transaction ids.
async fn switch(
    db: &mut Connection,
    catalog: &Catalog,
    pipeline: &Pipeline,
    table: &Table,
) -> Result<Option<Switch>> {
    let record = catalog.record.as_ref();
    if !table.partitioned || record.is_some_and(|record| !record.has_adopted_slot) {
        return Ok(None);
    }
    let sql = format!(
        "SELECT p.xmin, NOT puballtables AND NOT EXISTS (
                    SELECT FROM ({LISTED}) listed WHERE refclassid = 'pg_namespace'::regclass OR refobjid <> ALL ($3::oid[])),
                (SELECT string_agg(inhrelid::text, ' ') FROM pg_inherits i
                 WHERE inhrelid = ANY ($3::oid[]) AND age(i.xmin) NOT BETWEEN 0 AND age(p.xmin))
         FROM pg_publication p, pg_replication_slots s
         WHERE pubname = $1 AND slot_name = $2 AND age(p.xmin) BETWEEN 0 AND age(s.catalog_xmin)"
    );
    let params = [&*pipeline.publication.text, pipeline.slot.as_str(), &table.family()];
    let Some(row) = db.query_opt(&sql, &params).await? else { return Ok(None) };
    let old_partitions = row.text(2).unwrap_or_default().split(' ').flat_map(str::parse).collect();
    Ok(Some(Switch {
        xid: row.get(0)?,
        // A record is made only after the switch.
        over_at: record.map_or(i64::MAX, |record| record.created_at + LONGEST_TRANSACTION),
        is_alone: row.is_true(1),
        old_partitions,
    }))
}

/// Only those that are published, unless `wants_all`.
///
/// To attach or detach a table rewrites the catalog row of each of its columns, but not of a system column.
pub async fn lookalikes(
    db: &mut Connection,
    catalog: &Catalog,
    pipeline: &Pipeline,
    table: &Table,
    wants_all: bool,
) -> Result<Vec<Lookalike>> {
    let known = match catalog.schema_version {
        None => "SELECT 0::oid",
        Some(..3) => "SELECT table_oid FROM walpost.pipelines",
        Some(_) => {
            "SELECT table_oid FROM walpost.pipelines UNION SELECT relation::oid FROM walpost.partitions"
        }
    };
    let sql = format!(
        "WITH listed AS ({LISTED}),
              names AS (SELECT attname FROM pg_attribute WHERE attrelid = $2 AND attnum > 0 AND NOT attisdropped),
              others AS MATERIALIZED (
                  SELECT * FROM (
                      SELECT c.oid, relname, relnamespace, relispartition,
                             ('pg_class'::regclass::oid, c.oid) IN (TABLE listed) OR relpersistence = 'p' AND NOT relispartition
                             AND (puballtables OR ('pg_namespace'::regclass::oid, relnamespace) IN (TABLE listed)) AS is_published
                      FROM pg_class c, pg_publication
                      WHERE pubname = $1 AND relkind IN ('r', 'p') AND c.oid >= 16384 AND c.oid <> ALL ($3::oid[])) tables
                  WHERE is_published OR $4::bool)
         SELECT oid, format('%s.%I', relnamespace::regnamespace, relname), has_changed_parent,
                is_published AND shared = least(own, ours) AND NOT has_changed_parent AND oid NOT IN ({known})
                AND NOT (relname LIKE 'template%' AND relnamespace IN (SELECT extnamespace FROM pg_extension WHERE extname = 'pg_partman'))
         FROM others, (SELECT count(*) FROM names) outbox(ours), LATERAL (
             SELECT count(*) AS own, count(*) FILTER (WHERE a.attname IN (TABLE names)) AS shared,
                    NOT bool_or(a.xmin = made.xmin) AS has_changed_parent
             FROM pg_attribute a JOIN pg_attribute made ON (made.attrelid, made.attname) = (a.attrelid, 'tableoid')
             WHERE a.attrelid = others.oid AND a.attnum > 0 AND NOT a.attisdropped) columns
         WHERE 2 * shared > greatest(own, ours) ORDER BY 2"
    );
    let (oid, wants_all) = (table.oid.to_string(), wants_all.to_string());
    let rows =
        db.query(&sql, &[&pipeline.publication.text, &oid, &table.family(), &wants_all]).await?;
    let lookalike = |row: &Row| {
        Ok(Lookalike {
            oid: row.get(0)?,
            sql_name: row.get(1)?,
            has_changed_parent: row.is_true(2),
            is_passed_over: row.is_true(3),
        })
    };
    rows.iter().map(lookalike).collect()
}
