//! The pipeline record in the `walpost` schema. sql/schema.sql says what each part is for.

use crate::kafka::checkpoint::Checkpoint;
use crate::model::event::{Delivery, Lsn};
use crate::model::name::SlotName;
use crate::parking::store::row::ascii;
use crate::postgres::Connection;
use crate::postgres::PgError;

/// The newest format of the `walpost` schema that this release reads.
pub const SCHEMA_VERSION: u32 = 4;
/// The gap of a pipeline that has no slot until its backfill is through.
pub const UNFINISHED_BACKFILL: &str = "its backfill has not finished";

#[derive(Clone, Debug)]
pub struct PipelineState {
    pub id: String,
    /// Of the schema that it is in.
    pub version: u32,
    pub epoch: u16,
    pub is_of_this_cluster: bool,
    pub table_oid: u32,
    pub table: String,
    pub publication: String,
    pub fingerprint: String,
    pub delivery: Delivery,
    /// `None` for an adopted slot that no leader has noted progress of.
    pub ceiling: Option<Lsn>,
    /// Counts operators' commands on parked events. `None` in version 1, which cannot park.
    pub decisions: Option<u64>,
    /// The walsender of the last process to take the parked events over, or 0.
    pub last_leader: i32,
    /// The cause of a gap that `recover` has yet to close.
    pub gap: Option<String>,
    /// The last leader's record flags.
    pub layout: Option<String>,
    /// The condition of the backfill that it began with.
    pub backfill: Option<String>,
    /// In microseconds since 2000.
    pub created_at: i64,
    /// Another reader made the slot, perhaps when the table was published in another way.
    pub has_adopted_slot: bool,
}

pub struct Progress {
    pub walsender: i32,
    pub delivery: Delivery,
    pub reached: Lsn,
    pub is_last: bool,
    pub horizon: Option<u64>,
    pub layout: String,
}

pub async fn schema_version(db: &mut Connection) -> Result<Option<u32>, PgError> {
    let sql = "SELECT FROM pg_tables WHERE schemaname = 'walpost' AND tablename = 'schema_version'";
    if db.query_opt(sql, &[]).await?.is_none() {
        return Ok(None);
    }
    db.query_one("SELECT version FROM walpost.schema_version", &[]).await?.get(0).map(Some)
}

pub(super) async fn read(
    db: &mut Connection,
    slot: &SlotName,
    version: u32,
) -> Result<Option<PipelineState>, PgError> {
    let (parking, join) = match version {
        1 => ("NULL, 0", ""),
        _ => (
            "coalesce(decisions, 0), coalesce(leader, 0)",
            "LEFT JOIN walpost.parking USING (slot)",
        ),
    };
    let gap = if version < 3 { "NULL, NULL, NULL" } else { "gap, layout, backfill" };
    let sql = format!(
        "SELECT id, epoch, system_id = system_identifier, table_oid, table_name, publication,
                fingerprint, delivery = 'exactly-once', ceiling, {parking}, {gap},
                ((extract(epoch FROM created_at) - 946684800) * 1e6)::bigint, pipelines.horizon IS NULL
         FROM pg_control_system(), walpost.pipelines LEFT JOIN walpost.progress ON pipeline = id {join}
         WHERE slot = $1"
    );
    let Some(row) = db.query_opt(&sql, &[slot.as_str()]).await? else { return Ok(None) };
    Ok(Some(PipelineState {
        id: row.get(0)?,
        version,
        epoch: row.get(1)?,
        is_of_this_cluster: row.is_true(2),
        table_oid: row.get(3)?,
        table: row.get(4)?,
        publication: row.get(5)?,
        fingerprint: row.get(6)?,
        delivery: if row.is_true(7) { Delivery::ExactlyOnce } else { Delivery::AtLeastOnce },
        ceiling: row.get_opt(8)?,
        decisions: row.get_opt(9)?,
        last_leader: row.get(10)?,
        gap: row.get_opt(11)?,
        layout: row.get_opt(12)?,
        backfill: row.get_opt(13)?,
        created_at: row.get(14)?,
        has_adopted_slot: row.is_true(15),
    }))
}

/// Keeps every `run` from starting until `recover` is through.
pub async fn note_gap(db: &mut Connection, slot: &SlotName, cause: &str) -> Result<(), PgError> {
    let sql = "
        BEGIN READ WRITE; SET LOCAL synchronous_commit = local; SELECT walpost.note_gap($1, $2); COMMIT";
    db.query(sql, &[slot.as_str(), &ascii(cause)]).await.map(drop)
}

impl PipelineState {
    pub fn awaits_backfill(&self) -> bool {
        self.gap.as_deref() == Some(UNFINISHED_BACKFILL)
    }

    /// A recovery in at-least-once leaves the checkpoint of an earlier epoch where it is.
    pub fn has_left_behind(&self, checkpoint: &Checkpoint) -> bool {
        let epoch = checkpoint.progress.delivered.position.epoch;
        self.delivery == Delivery::AtLeastOnce && epoch < self.epoch
    }

    /// Says whether the walsender still holds the slot; if not, nothing is noted.
    ///
    /// The commit is durable here, but waits for no standby: with one down, each new attempt would
    /// leave another backend waiting.
    pub async fn note(&self, db: &mut Connection, progress: Progress) -> Result<bool, PgError> {
        let Progress { walsender, delivery, reached, is_last, horizon, layout } = progress;
        let since_3 = if self.version < 3 { "" } else { ", nullif($6, '')::xid8, $7" };
        let sql = format!(
            "BEGIN READ WRITE; SET LOCAL synchronous_commit = local; SET LOCAL lock_timeout = '5s';
             SELECT walpost.note_progress($1, $2, $3, $4, $5{since_3}); COMMIT"
        );
        let params = [
            &self.id,
            &walsender.to_string(),
            delivery.name(),
            &reached.to_string(),
            &is_last.to_string(),
            &horizon.map(|xid| xid.to_string()).unwrap_or_default(),
            &layout,
        ];
        Ok(db.query_one(&sql, &params).await?.is_true(0))
    }
}
