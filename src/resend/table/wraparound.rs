//! Builds the SQL that tells which rows are past the horizon, allowing for transaction id
//! wraparound.
//!
//! A row stores only the low 32 bits of its transaction's id, in `xmin`. A frozen row keeps those
//! bits for good, and SQL does not show that a row is frozen. So once a cluster has used 2^32 ids,
//! a very old row can have the same `xmin` as a transaction of the gap. Only the row's time and its
//! value in the order column can tell them apart, and an application may set both as it likes.
//!
//! # Why it is safe
//!
//! A row is left out only if both its time and its order value put it before some row that was
//! written a billion transactions before the horizon. A row that merely looks old is marked as
//! doubtful, and the operator decides whether to send it.

use super::retained::RetainedTable;
use crate::postgres::{Connection, PgError, RowExt};
use crate::source::XMIN_AGE;

const XID_CYCLE: u64 = 1 << 32;
const LONG_BEFORE: u64 = 1 << 30;

/// SQL conditions on a row.
pub(super) struct PastHorizon {
    /// The row is past the horizon.
    pub is_past: String,
    /// The row may instead be 2^32 transactions older.
    pub is_doubtful: String,
}

/// SQL for a row's time and for its order column. Each is NULL if the table has no such column.
pub(super) struct RowAge<'a> {
    pub time: &'a str,
    pub number: &'a str,
}

impl PastHorizon {
    /// Judges by `xmin` alone. Without a horizon, any row may be undelivered.
    pub fn by_xmin(horizon: Option<u64>) -> Self {
        let is_past =
            horizon.map_or("true".into(), |horizon| format!("{XMIN_AGE} <= {}", age_of(horizon)));
        Self { is_past, is_doubtful: "false".into() }
    }

    /// Allows for wraparound. If ids have wrapped around, this scans every table once.
    /// `recorded_at` is when the pipeline was created, in microseconds since 2000.
    pub async fn find(
        db: &mut Connection,
        horizon: u64,
        recorded_at: i64,
        tables: &[RetainedTable],
        RowAge { time, number }: RowAge<'_>,
    ) -> Result<Self, PgError> {
        let by_xmin = Self::by_xmin(Some(horizon));
        let sql = "SELECT pg_snapshot_xmax(pg_current_snapshot()) AS next_id";
        if db.query_one(sql, &[]).await?.unsigned::<u64>("next_id")? < XID_CYCLE {
            return Ok(by_xmin);
        }
        let select = |RetainedTable { from, .. }: &RetainedTable| {
            format!("SELECT {XMIN_AGE} - {}, {time}, {number} FROM {from}", age_of(horizon))
        };
        let sql = format!(
            "SELECT quote_nullable(greatest(max(at) FILTER (WHERE at <= now()), to_timestamp(946684800 + $1 / 1e6))
                                   - interval '1 day') AS lately,
                    quote_nullable(max(at) FILTER (WHERE at <= now() AND distance > {LONG_BEFORE})) AS ancient_time,
                    quote_nullable(max(number) FILTER (WHERE distance > {LONG_BEFORE})) AS ancient_number
             FROM ({}) rows(distance, at, number) WHERE distance > 0",
            tables.iter().map(select).collect::<Vec<_>>().join(" UNION ALL ")
        );
        // Each of these values comes back as a quoted SQL literal.
        let row = db.query_one(&sql, &[&recorded_at]).await?;
        let lately: &str = row.try_get("lately")?;
        let ancient_time: &str = row.try_get("ancient_time")?;
        let ancient_number: &str = row.try_get("ancient_number")?;
        let is_before = format!("{number} < {ancient_number}");
        Ok(Self {
            is_past: format!(
                "({} AND ({is_before} AND {time} < least({ancient_time}::timestamptz, {lately})
                          AND {ancient_time} IS NOT NULL) IS NOT TRUE)",
                by_xmin.is_past
            ),
            is_doubtful: format!("coalesce({time} < {lately}, {is_before}, false)"),
        })
    }
}

fn age_of(xid: u64) -> String {
    format!("age('{xid}'::xid8::xid)")
}
