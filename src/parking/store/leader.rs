//! The leader's way to the parked events. sql/schema_2_leader.sql has the other half.

use std::time::Duration;

use serde_json::{Value, json};

use super::row::{self, COLUMNS, ascii};
use crate::model::event::{Lsn, Position};
use crate::model::parking::{Action, ConfirmLimit, Dropped, ParkedEvent, Stored, Write, Written};
use crate::postgres::Connection;
use crate::postgres::PgError;

type Result<T> = std::result::Result<T, PgError>;

#[derive(Clone, Debug)]
pub struct Store {
    pub pipeline: String,
    pub walsender: i32,
    /// As read before the slot was taken.
    pub last_leader: i32,
}

impl Store {
    /// `from` is the first position that can be streamed.
    pub async fn take(&self, db: &mut Connection, from: Position) -> Result<Stored> {
        let sql = "
            BEGIN READ WRITE; SET LOCAL synchronous_commit = local; SET LOCAL lock_timeout = '1s';
            SELECT * FROM walpost.take_parking($1, $2, $3, $4); COMMIT";
        let (walsender, last_leader) = (self.walsender.to_string(), self.last_leader.to_string());
        let rows =
            db.query(sql, &[&self.pipeline, &walsender, &last_leader, &from.to_string()]).await?;
        let sql = "
            SELECT revision, settled, newest, pg_current_wal_flush_lsn(), leeway[1], leeway[2], leeway[3]
            FROM walpost.parking WHERE pipeline = $1";
        let totals = db.query_one(sql, &[&self.pipeline]).await?;
        let mut stored = Stored {
            revision: totals.get(0)?,
            settled: totals.get_opt(1)?,
            newest: totals.get_opt(2)?,
            flushed: totals.get(3)?,
            leeway: ConfirmLimit {
                now: totals.get(4)?,
                next: totals.get(5)?,
                until: totals.get(6)?,
            },
            ..Stored::default()
        };
        for row in rows {
            let (kind, position) = (row.text(0).unwrap_or_default(), row.get(1)?);
            match (kind, Action::named(kind)) {
                ("stuck" | "released", _) => stored.units.push((row.get(2)?, position)),
                (_, Some(action)) => {
                    stored.dropped.push((position, action, row.get_opt(2)?.unwrap_or_default()));
                }
                // A replacement is an operator's, and so is below the settled mark.
                (_, None) => {}
            }
            stored.has_work |= kind == "released";
        }
        Ok(stored)
    }

    pub async fn read(&self, db: &mut Connection, most_bytes: usize) -> Result<Vec<ParkedEvent>> {
        db.allow_long_rows();
        let sql = format!(
            "SELECT {COLUMNS} FROM walpost.read_parked($1, $2, $3) ORDER BY position COLLATE \"C\""
        );
        let params = [&*self.pipeline, &self.walsender.to_string(), &most_bytes.to_string()];
        db.query(&sql, &params).await?.iter().map(row::read).collect()
    }

    /// Returns once the commit is on every standby that the database waits for.
    pub async fn write(&self, db: &mut Connection, write: &Write) -> Result<Written> {
        fn list<T>(items: &[T], one: impl Fn(&T) -> Value) -> String {
            items.iter().map(one).collect::<Value>().to_string()
        }
        let dropped = |Dropped { event, action, cause }: &Dropped| {
            row::name(event, json!({ "outcome": action.name(), "cause": ascii(cause) }))
        };
        let released: Vec<_> = write.released.iter().map(Position::to_string).collect();
        let ConfirmLimit { now, next, until } = write.leeway;
        let params = [
            &*self.pipeline,
            &self.walsender.to_string(),
            &write.settled.map(|position| position.to_string()).unwrap_or_default(),
            &released.join(" "),
            &list(&write.parked, row::whole),
            &list(&write.dropped, dropped),
            &list(&write.splits, row::split),
            &list(&write.stuck, |(event, cause)| {
                row::name(event, json!({ "cause": ascii(cause) }))
            }),
            &format!("{{{now},{next},{until}}}"),
        ];
        let sql = "
            BEGIN READ WRITE; SET LOCAL synchronous_commit = on; SET LOCAL lock_timeout = '30s';
            SELECT * FROM walpost.write_parking($1, $2, nullif($3, ''), string_to_array($4, ' '), $5, $6, $7, $8, $9);
            COMMIT";
        let row = db.query_one(sql, &params).await?;
        let flushed = db.query_one("SELECT pg_current_wal_flush_lsn()", &[]).await?.get(0)?;
        self.wait_for_standbys(db, flushed).await?;
        let emptied = row.text(3).unwrap_or_default().split_whitespace().map(str::parse);
        Ok(Written {
            revision: row.get(0)?,
            settled: row.get_opt(1)?,
            flushed,
            has_work: row.is_true(2),
            new_rows: row.get(4)?,
            emptied: emptied.collect::<std::result::Result<_, _>>().map_err(PgError::protocol)?,
        })
    }

    /// `synchronized_standby_slots` keeps from Kafka the commits that a failover could lose. A
    /// checkpoint must not rely on one of ours either.
    pub async fn wait_for_standbys(&self, db: &mut Connection, lsn: Lsn) -> Result<()> {
        let sql = r#"
            SELECT FROM unnest(string_to_array(current_setting('synchronized_standby_slots', true), ',')) name
            LEFT JOIN pg_replication_slots ON slot_name = lower(btrim(name, ' "'))
            WHERE (restart_lsn >= $1) IS NOT TRUE AND btrim(name) <> '' AND EXISTS (
                SELECT FROM pg_replication_slots s WHERE active_pid = $2 AND (to_jsonb(s) ->> 'failover')::bool)"#;
        let mut pause = Duration::from_millis(1);
        while db.query_opt(sql, &[&lsn.to_string(), &self.walsender.to_string()]).await?.is_some() {
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(200));
        }
        Ok(())
    }
}
