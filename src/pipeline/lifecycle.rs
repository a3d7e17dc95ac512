//! The statements with which `init` and `teardown` begin and end a pipeline. The objects themselves
//! are made by the script in sql/.

use std::time::Duration;

use tracing::warn;

use crate::model::name::SlotName;
use crate::model::pipeline::Pipeline;
use crate::postgres::{Connection, PgError, SqlState};

type Result<T> = std::result::Result<T, PgError>;

/// Waits until no other `init` is at work on the database, as happens when several replicas start
/// together. The lock lasts as long as the connection.
pub async fn lock_for_init(db: &mut Connection) -> Result<()> {
    // A statement that waited for the lock would be a long transaction, so this polls.
    let sql = "SELECT pg_try_advisory_lock(hashtext('walpost init'))";
    for round in 0u64.. {
        if db.value(sql, &[]).await? {
            break;
        }
        if round % 300 == 20 {
            warn!("waiting for another walpost init on this database");
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

/// Whether the slot holds no change. Call it only while the publication does not exist.
///
/// Decoding then complains of the missing publication at the slot's first change: with an error
/// before Postgres 18, and with a warning since.
pub async fn slot_is_empty(db: &mut Connection, pipeline: &Pipeline) -> Result<bool> {
    let sql = "
        SELECT count(*) FROM pg_logical_slot_peek_binary_changes(
            $1, NULL, NULL, 'proto_version', '1', 'publication_names', quote_ident($2))";
    match db.query(sql, &[&pipeline.slot.as_str(), &pipeline.publication.text]).await {
        Ok(_) => Ok(db.take_notice().is_none()),
        Err(error) if error.sql_state() == SqlState::UNDEFINED_OBJECT => Ok(false),
        Err(error) => Err(error),
    }
}

/// Which parts of a pipeline to drop.
pub struct Parts {
    pub publication: bool,
    /// The row in `walpost.pipelines`.
    pub state: bool,
    pub slot: bool,
    /// The pipeline has been merged into another, which inherits its skipped and dead-lettered events.
    pub is_merged: bool,
}

/// The events get the epoch 0, so that none has the position of an event that the other pipeline will send. If an
/// earlier merge has brought events of the same commit, these are numbered after them. A position is stored as the
/// hexadecimal text `EPOCH-COMMIT-ORDINAL`, of 4, 16 and 8 digits, so `commit` is all but its last 8 digits.
const HAND_OVER_OUTCOMES: [&str; 2] = [
    "INSERT INTO walpost.parking (pipeline, slot)
     SELECT id, slot FROM walpost.pipelines WHERE slot = (SELECT merged_into FROM walpost.pipelines WHERE slot = $1)
     ON CONFLICT DO NOTHING",
    "INSERT INTO walpost.outcomes (pipeline, position, topic, key, event_id, outcome, cause, at)
     SELECT target.pipeline, commit || upper(lpad(to_hex(('x' || right(position, 8))::bit(32)::bigint + taken), 8, '0')),
            topic, key, event_id, outcome, cause, at
     FROM walpost.pipelines p JOIN walpost.parking target ON target.slot = merged_into
          JOIN walpost.parking own ON own.slot = p.slot JOIN walpost.outcomes o ON o.pipeline = own.pipeline,
          LATERAL (SELECT '0000' || substr(o.position, 5, 18)) prefix(commit),
          LATERAL (SELECT coalesce(('x' || right(max(position), 8))::bit(32)::bigint + 1, 0) FROM walpost.outcomes
                   WHERE pipeline = target.pipeline AND position BETWEEN commit AND commit || 'FFFFFFFF') ordinals(taken)
     WHERE p.slot = $1 ON CONFLICT DO NOTHING",
];

/// Drops all of `parts`, or none of them.
pub async fn drop_parts(db: &mut Connection, pipeline: &Pipeline, parts: Parts) -> Result<()> {
    let drop_publication = format!("DROP PUBLICATION {}", pipeline.publication);
    // A rollback does not bring a dropped slot back, so the slot goes last.
    let statements = [
        parts.publication.then_some(drop_publication.as_str()),
        parts.state.then_some("DELETE FROM walpost.pipelines WHERE slot = $1"),
        parts.slot.then_some("SELECT pg_drop_replication_slot($1)"),
    ];
    let hand_over = HAND_OVER_OUTCOMES.into_iter().filter(|_| parts.is_merged);
    let statements: Vec<_> = hand_over.chain(statements.into_iter().flatten()).collect();
    db.write_all("SET LOCAL lock_timeout = '10s'", &statements, &[&pipeline.slot.as_str()]).await
}

/// Whether the slot has a row in `walpost.parking`, as it does if any event was ever parked, skipped or dead-lettered.
pub async fn has_parking(db: &mut Connection, slot: &SlotName) -> Result<bool> {
    db.exists("SELECT FROM walpost.parking WHERE slot = $1", &[&slot.as_str()]).await
}

/// Deletes all that is stored about the pipelines of `slots`, and drops those of the slots that belong to
/// this database.
///
/// What retention knows of `tables` was noted in another database. So the rows of tables that did not come
/// along are deleted, and each table that has left the outbox counts as having left now.
pub async fn forget(db: &mut Connection, slots: &[&SlotName], tables: &[u32]) -> Result<()> {
    let slots: Vec<_> = slots.iter().map(|slot| slot.as_str()).collect();
    let of_the_slots =
        "WHERE pipeline IN (SELECT pipeline FROM walpost.parking WHERE slot = ANY ($1))";
    let deletes = ["parked", "outcomes", "actions"]
        .map(|events| format!("DELETE FROM walpost.{events} {of_the_slots}"));
    let others = [
        "DELETE FROM walpost.parking WHERE slot = ANY ($1)",
        "DELETE FROM walpost.pipelines WHERE slot = ANY ($1)",
        "DELETE FROM walpost.retention WHERE outbox NOT IN (SELECT oid FROM pg_class WHERE relkind IN ('r', 'p'))",
        "DELETE FROM walpost.partitions
         WHERE outbox NOT IN (SELECT oid FROM pg_class)
            OR outbox::oid = ANY ($2) AND NOT EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                                           WHERE c.oid = relation AND format('%I.%I', nspname, relname) = name)",
        "UPDATE walpost.partitions SET left_by = pg_current_xact_id(), left_at = pg_current_wal_insert_lsn()
         WHERE outbox::oid = ANY ($2) AND state <> 'attached'",
        "UPDATE walpost.partitions SET moved = least(moved, pg_stat_get_tuples_deleted(relation)) WHERE outbox::oid = ANY ($2)",
        // A rollback does not bring a dropped slot back, so the slots go last.
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots
         WHERE slot_name = ANY ($1) AND database = current_database()",
    ];
    let statements: Vec<_> = deletes.iter().map(String::as_str).chain(others).collect();
    db.write_all("SET LOCAL lock_timeout = '10s'", &statements, &[&slots, &tables]).await
}
