//! Calls the routine that maintains an outbox's partitions. sql/schema_3_maintain.sql is that routine.

use std::time::Duration;

use super::state;
use crate::model::error::Result;
use crate::model::name::TableName;
use crate::postgres::{ConnInfo, Connection, PgError, connect};

/// Between two rounds, for the inserts that the first has held up.
const REST: Duration = Duration::from_millis(250);
const MOST_ROUNDS: usize = 1_000;

/// What a round did, or why it did not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    pub action: String,
    pub detail: String,
}

impl Step {
    /// Something else had the table, and a later try may get it.
    pub fn is_busy(&self) -> bool {
        self.action == "busy"
    }

    /// The round could not do its work: the table was busy, or rows may be undelivered.
    pub fn is_put_off(&self) -> bool {
        self.is_busy() || self.action == "held"
    }
}

/// Goes on for as long as a round changes something and leaves work for the next.
pub async fn maintain(db: &mut Connection, table: &TableName) -> Result<Vec<Step>, PgError> {
    let sql = "BEGIN READ WRITE; SELECT * FROM walpost.maintain($1::regclass); COMMIT";
    let mut steps = Vec::new();
    for _ in 0..MOST_ROUNDS {
        let (known, mut has_more) = (steps.len(), false);
        for row in db.query(sql, &[&table.to_string()]).await? {
            let step = Step { action: row.get(0)?, detail: row.get(1)? };
            has_more |= step.action == "more";
            if step.action != "more" && !steps.contains(&step) {
                steps.push(step);
            }
        }
        if !has_more || steps.len() == known {
            break;
        }
        tokio::time::sleep(REST).await;
    }
    Ok(steps)
}

/// For the leader's timer. It does nothing on a standby, or before `init`.
pub async fn maintain_if_primary(database: &ConnInfo, table: &TableName) -> Result<Vec<Step>> {
    let mut db = connect(database).await?;
    let is_primary = db.query_one("SELECT NOT pg_is_in_recovery()", &[]).await?.is_true(0);
    let steps = match state::schema_version(&mut db).await? {
        Some(3..) if is_primary => maintain(&mut db, table).await?,
        _ => Vec::new(),
    };
    db.close().await;
    Ok(steps)
}
