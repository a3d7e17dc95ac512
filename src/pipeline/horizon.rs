//! Ties transaction ids to the WAL, which tells from a row alone whether the stream has passed it.

use std::io;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use crate::model::event::Lsn;
use crate::model::name::SlotName;
use crate::postgres::{Connection, PgError, RowExt};

/// Every transaction below `xid` has ended, and has its commit before `lsn`.
#[derive(Clone, Copy, Debug)]
pub struct Horizon {
    pub xid: u64,
    pub lsn: Lsn,
}

impl Horizon {
    /// A statement takes its snapshot before it reads the position.
    pub async fn now(db: &mut Connection) -> Result<Self, PgError> {
        let sql = "
            SELECT pg_snapshot_xmin(pg_current_snapshot()) AS xid,
                   CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_insert_lsn() END AS lsn";
        let row = db.query_one(sql, &[]).await?;
        Ok(Self { xid: row.unsigned("xid")?, lsn: row.try_get("lsn")? })
    }

    /// With a position that a stream can reach though nothing more is written. The flushed end of WAL
    /// is past every commit once asynchronous ones are flushed, which takes three times
    /// `wal_writer_delay` at most. `query_timeout` is for each answer.
    pub async fn flushed(db: &mut Connection, query_timeout: Duration) -> Result<Self, PgError> {
        let written = timeout(query_timeout, Self::now(db)).await.map_err(io::Error::from)??;
        let sql = "
            SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END AS lsn,
                   setting::int AS delay
            FROM pg_settings WHERE name = 'wal_writer_delay'";
        let began = Instant::now();
        loop {
            let row =
                timeout(query_timeout, db.query_one(sql, &[])).await.map_err(io::Error::from)??;
            let (lsn, delay) = (row.try_get("lsn")?, Duration::from_millis(row.unsigned("delay")?));
            if lsn >= written.lsn || began.elapsed() >= 3 * delay {
                return Ok(Self { lsn, ..written });
            }
            sleep(Duration::from_millis(10)).await;
        }
    }
}

/// The pipeline's horizon, if this cluster's rows can be compared with it.
///
/// The system id proves nothing: a clone keeps it, and then numbers its own transactions. The proof is the
/// row that holds the horizon. It names the transaction that wrote it, and its `xmin` is still that only if
/// it has come here in the data files, with the outbox's rows. Should a copy get the same id by chance, logical
/// replication has emptied its horizon, and a restore on another system has made the table before the row.
/// After `pg_upgrade` the table is younger than its row.
///
/// A row keeps only 32 bits of its transaction id, so the horizon must also be recent.
pub async fn recorded(db: &mut Connection, slot: &SlotName) -> Result<Option<u64>, PgError> {
    let sql = "
        SELECT known FROM walpost.pipelines p JOIN walpost.progress g ON pipeline = id
                          JOIN pg_attribute made ON attrelid = g.tableoid AND attname = 'tableoid',
                          pg_control_system(), LATERAL coalesce(g.horizon, p.horizon) known
        WHERE slot = $1 AND g.xmin = noted_by::xid
          AND (system_id = system_identifier OR age(made.xmin) >= 0 AND age(made.xmin) < age(g.xmin))
          AND pg_snapshot_xmax(pg_current_snapshot())::text::bigint - known::text::bigint BETWEEN 0 AND 2000000000";
    db.query_opt(sql, &[&slot.as_str()]).await?.map(|row| row.unsigned("known")).transpose()
}
