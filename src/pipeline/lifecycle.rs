//! The statements with which `init` and `teardown` begin and end a pipeline. The objects themselves
//! are made by the script in sql/.

use std::time::Duration;

use tracing::warn;

use crate::model::name::Pipeline;
use crate::postgres::{Connection, PgError};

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
        Err(error) if error.code() == "42704" => Ok(false),
        Err(error) => Err(error),
    }
}

/// Which parts of a pipeline to drop.
pub struct Parts {
    pub publication: bool,
    /// The row in `walpost.pipelines`.
    pub state: bool,
    pub slot: bool,
}

/// Drops all of `parts`, or none of them.
pub async fn drop_parts(db: &mut Connection, pipeline: &Pipeline, parts: Parts) -> Result<()> {
    let drop_publication = format!("DROP PUBLICATION {}", pipeline.publication);
    // A rollback does not bring a dropped slot back, so the slot goes last.
    let statements = [
        parts.publication.then_some(drop_publication.as_str()),
        parts.state.then_some("DELETE FROM walpost.pipelines WHERE slot = $1"),
        parts.slot.then_some("SELECT pg_drop_replication_slot($1)"),
    ];
    let statements: Vec<_> = statements.into_iter().flatten().collect();
    db.write_all("SET LOCAL lock_timeout = '10s'", &statements, &[&pipeline.slot.as_str()]).await
}
