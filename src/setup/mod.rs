//! `walpost init`: creates what a pipeline lacks, and adopts what it has.

mod preflight;
mod script;

use std::convert::Infallible;
use std::time::Duration;

use tracing::{debug, info, warn};

pub use self::script::{PayloadType, Plan, Script};
use crate::error::{Error, Result};
use crate::monitor::checks;
use crate::postgres::catalog::{self, Catalog};
use crate::postgres::record::SCHEMA_VERSION;
use crate::postgres::{ConnInfo, Connection, connect};

/// One of the pipeline's objects, after `init`.
#[derive(Debug)]
pub struct Object {
    pub kind: &'static str,
    pub name: String,
    pub created: bool,
}

pub async fn init(database: &ConnInfo, plan: &Plan) -> Result<Vec<Object>> {
    let script = Script::new(plan)?;
    let pipeline = &plan.pipeline;
    let mut db = connect(database).await?;
    checks::server(&catalog::server(&mut db).await?)?;
    // With this the server stops making a slot for a client that has gone. Not all platforms have it.
    if let Err(error) = db.query("SET client_connection_check_interval = 100", &[]).await {
        debug!("the server cannot watch for a lost client: {error}");
    }
    take_turn(&mut db).await?;

    let before = Catalog::read(&mut db, pipeline).await?;
    preflight::check(&mut db, &before, plan).await?;
    execute(&mut db, database, &script.objects).await?;
    if let Some(version) = before.schema_version.filter(|&version| version < SCHEMA_VERSION) {
        info!("upgraded the walpost schema from version {version} to {SCHEMA_VERSION}");
    }
    let rest = async {
        let after = Catalog::read(&mut db, pipeline).await?;
        let table = checks::table(&after, pipeline)?.clone();
        execute(&mut db, database, &script.slot).await.map(|()| table)
    };
    let table = rest.await.map_err(|error| match before.table {
        None => error.note(
            "The table was made, and stays. Rows inserted before it has a slot are not streamed.",
        ),
        Some(_) => error,
    })?;
    db.close().await;

    let object = |kind, name: &str, created| Object { kind, name: name.into(), created };
    Ok(vec![
        object("table", &table.sql_name, before.table.is_none()),
        object("publication", &pipeline.publication.text, before.publication.is_none()),
        object("slot", pipeline.slot.as_str(), before.slot.is_none()),
        object("record", "walpost.pipelines", before.record.is_none()),
    ])
}

/// Replicas that start together each run `init`; one at a time does the work. It polls, since a
/// waiting statement would be a long transaction.
async fn take_turn(db: &mut Connection) -> Result<()> {
    let sql = "SELECT pg_try_advisory_lock(hashtext('walpost init'))";
    for round in 0u64.. {
        if db.query_one(sql, &[]).await?.is_true(0) {
            break;
        }
        if round % 300 == 20 {
            warn!("waiting for another walpost init on this database");
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

/// Runs one step, and names whoever holds it up.
async fn execute(db: &mut Connection, database: &ConnInfo, sql: &str) -> Result<()> {
    let mut blocker = None;
    let pid = db.backend_pid;
    let result = tokio::select! {
        result = db.query(sql, &[]) => result,
        never = watch_blockers(database, pid, &mut blocker) => match never {},
    };
    match (result, blocker) {
        (Ok(_), _) => Ok(()),
        (Err(error), Some(Blocker { who, fix })) if error.code() == "55P03" => {
            Err(Error::transient(format!("gave up waiting for {who}"))
                .note("No slot was made. --lock-timeout sets how long init waits.")
                .next(format!("let it finish, or end it with {fix}; then walpost init")))
        }
        (Err(error), _) => Err(error.into()),
    }
}

struct Blocker {
    who: String,
    fix: String,
}

async fn watch_blockers(database: &ConnInfo, pid: i32, latest: &mut Option<Blocker>) -> Infallible {
    // A prepared transaction has no process, and blocks under pid 0.
    let sql = "
        SELECT format('the open transaction of pid %s (role %s, database %s)', pid, usename, datname),
               format('SELECT pg_terminate_backend(%s)', pid)
        FROM pg_stat_activity WHERE pid = ANY (pg_blocking_pids($1))
        UNION ALL
        (SELECT format('the prepared transaction %L', gid), format('ROLLBACK PREPARED %L', gid)
         FROM pg_prepared_xacts WHERE 0 = ANY (pg_blocking_pids($1)) ORDER BY prepared LIMIT 1)";
    let watch = async {
        let mut db = connect(database).await?;
        for round in 0u64.. {
            if let Some(row) = db.query_opt(sql, &[&pid.to_string()]).await? {
                let blocker = Blocker { who: row.get(0)?, fix: row.get(1)? };
                if round % 50 == 10 {
                    warn!("waiting for {}", blocker.who);
                }
                *latest = Some(blocker);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok::<_, Error>(())
    };
    if let Err(error) = watch.await {
        debug!("cannot see who holds init up: {}", error.cause);
    }
    std::future::pending().await
}
