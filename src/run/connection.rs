//! An ordinary connection for a long-running process.

use std::time::{Duration, Instant};

use crate::model::error::Result;
use crate::postgres::{ConnInfo, Connection, connect, renew};

const RENEW_EVERY: Duration = Duration::from_secs(5);

/// Logs in again every few seconds. A smart shutdown of Postgres waits for all sessions to end, so a
/// session that was kept open would hold it up.
pub(super) struct RenewedConnection<'a> {
    database: &'a ConnInfo,
    db: Connection,
    renewed_at: Instant,
}

impl<'a> RenewedConnection<'a> {
    pub async fn open(database: &'a ConnInfo) -> Result<Self> {
        Ok(Self { database, db: connect(database).await?, renewed_at: Instant::now() })
    }

    /// Gives the connection, after renewing it if that is due.
    pub async fn renewed(&mut self) -> Result<&mut Connection> {
        if self.renewed_at.elapsed() > RENEW_EVERY {
            renew(self.database, &mut self.db).await?;
            self.renewed_at = Instant::now();
        }
        Ok(&mut self.db)
    }

    /// Gives the same session as the last call did.
    pub fn current(&mut self) -> &mut Connection {
        &mut self.db
    }

    pub async fn close(self) {
        self.db.close().await;
    }
}
