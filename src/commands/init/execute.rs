//! Runs a part of the script, and names any transaction that blocks it.

use crate::model::error::Result;
use crate::postgres::{ConnInfo, Connection, PgError, ServerError, naming_blockers};

pub(super) async fn execute(db: &mut Connection, database: &ConnInfo, sql: &str) -> Result<()> {
    catching(&[], db, database, sql).await.map(drop)
}

/// Gives back an error that has one of these SQLSTATEs, so that the caller can explain it.
pub(super) async fn catching(
    codes: &[&str],
    db: &mut Connection,
    database: &ConnInfo,
    sql: &str,
) -> Result<Option<ServerError>> {
    let pid = db.backend_pid();
    let work = async {
        match db.batch_execute(sql).await {
            Err(PgError::Server(error)) if codes.contains(&&*error.code) => Ok(Some(error)),
            done => done.map(|()| None),
        }
    };
    naming_blockers(database, pid, "init", work).await
}
