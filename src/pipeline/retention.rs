//! Calls `walpost.maintain`, the SQL function that creates, detaches and drops an outbox's
//! partitions. It is defined in sql/schema/retention/maintain.sql. One call is a round.

use std::time::Duration;

use super::state;
use crate::model::error::Result;
use crate::model::table::Table;
use crate::postgres::{ConnInfo, Connection, PgError, connect};

/// This pause lets through the inserts that a round has held up.
const PAUSE_BETWEEN_ROUNDS: Duration = Duration::from_millis(250);
const MAX_ROUNDS: usize = 1_000;

/// The `action` column of `walpost.maintain`.
#[derive(Clone, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum MaintenanceAction {
    /// A partition was created, detached, dropped or set aside, or rows were moved. This holds the
    /// function's word for the change, which walpost only prints.
    #[strum(default)]
    Changed(String),
    /// A partition is old enough to be dropped, but must stay.
    Kept,
    /// `init` did not partition the table.
    Unmanaged,
    /// Another session had locked the table. A later round may succeed.
    Busy,
    /// Nothing is removed, because rows may be undelivered.
    Held,
    /// Work is left for another round.
    More,
}

/// Something that a round did, or the reason why it did not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MaintenanceStep {
    pub action: MaintenanceAction,
    pub detail: String,
}

impl MaintenanceStep {
    /// The round could not do its work: the table was busy, or rows may be undelivered.
    pub fn is_put_off(&self) -> bool {
        matches!(self.action, MaintenanceAction::Busy | MaintenanceAction::Held)
    }
}

/// Whether `init` partitioned the table, so that [`maintain`] looks after it.
pub async fn is_managed(db: &mut Connection, table: &Table) -> Result<bool, PgError> {
    db.exists("SELECT FROM walpost.retention WHERE outbox = $1", &[&table.oid]).await
}

/// Runs rounds for as long as each changes something and leaves work for the next.
pub async fn maintain(db: &mut Connection, table: u32) -> Result<Vec<MaintenanceStep>, PgError> {
    let sql = "SELECT action, detail FROM walpost.maintain($1::regclass)";
    let mut steps = Vec::new();
    for _ in 0..MAX_ROUNDS {
        let (known, mut has_more) = (steps.len(), false);
        for row in db.write("", sql, &[&table]).await? {
            let action = MaintenanceAction::from(row.try_get::<_, &str>("action")?);
            let step = MaintenanceStep { action, detail: row.try_get("detail")? };
            if step.action == MaintenanceAction::More {
                has_more = true;
            } else if !steps.contains(&step) {
                steps.push(step);
            }
        }
        if !has_more || steps.len() == known {
            break;
        }
        tokio::time::sleep(PAUSE_BETWEEN_ROUNDS).await;
    }
    Ok(steps)
}

/// The leader calls this on a timer. It does nothing on a Postgres standby, or before `init` has
/// run.
pub async fn maintain_if_primary(database: &ConnInfo, table: u32) -> Result<Vec<MaintenanceStep>> {
    let mut db = connect(database).await?;
    let is_primary = db.value("SELECT NOT pg_is_in_recovery()", &[]).await?;
    let steps = match state::schema_version(&mut db).await? {
        Some(_) if is_primary => maintain(&mut db, table).await?,
        _ => Vec::new(),
    };
    db.close().await;
    Ok(steps)
}
