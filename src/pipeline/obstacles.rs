//! Finds what would make an outbox's maintenance fail, and words the fix. The query is
//! sql/maintenance_obstacles.sql, which `walpost.maintain` runs too.

use crate::model::advice::Step;
use crate::model::error::Error;
use crate::postgres::{Connection, PgError, Row};

/// What maintenance does for an outbox.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Job {
    /// It makes, detaches and drops partitions.
    Partitions,
    /// It deletes the rows that are old by this column.
    Deletes { time_column: String },
}

impl Job {
    /// The job that is stored for the outbox. The `walpost` schema must exist.
    pub async fn stored(db: &mut Connection, table: u32) -> Result<Option<Self>, PgError> {
        // Version 3 of the schema lacks the columns about deleting, so they are read through JSON.
        let sql = "
            SELECT CASE WHEN detach_after IS NULL THEN to_jsonb(r) ->> 'time_column' END FROM walpost.retention r
            WHERE outbox = $1 AND (detach_after IS NOT NULL OR to_jsonb(r) ->> 'delete_after' IS NOT NULL)";
        let time_column: Option<Option<String>> = db.value_opt(sql, &[&table]).await?;
        Ok(time_column
            .map(|name| name.map_or(Self::Partitions, |time_column| Self::Deletes { time_column })))
    }
}

struct Obstacle {
    cause: String,
    fix: String,
    /// These two are set only if the time column is the obstacle.
    new_column: Option<String>,
    other_column: Option<String>,
}

/// One error for all that is in the job's way. `init` is the step that gives `walpost init` another
/// flag, and `retry` is the step that follows an SQL fix.
pub async fn find(
    db: &mut Connection,
    table: u32,
    job: &Job,
    init: Step,
    retry: Step,
) -> Result<Option<Error>, PgError> {
    let (time_column, former_partitions) = match job {
        Job::Deletes { time_column } => (Some(time_column.as_str()), Vec::new()),
        Job::Partitions => {
            let sql = concat!(
                "SELECT relation::oid FROM (",
                include_str!("../../sql/known_partitions.sql"),
                ") known WHERE outbox = $1 AND state IN ('detached', 'aside') AND present_name IS NOT NULL"
            );
            (None, db.values::<u32>(sql, &[&table]).await?)
        }
    };
    let sql = include_str!("../../sql/maintenance_obstacles.sql");
    let rows = db.query(sql, &[&table, &time_column, &former_partitions]).await?;
    let obstacles = rows.iter().map(Obstacle::read).collect::<Result<Vec<_>, _>>()?;
    if let Some(error) = obstacles.iter().find_map(|obstacle| obstacle.of_time_column(&init)) {
        return Ok(Some(error));
    }
    let (causes, mut fixes): (Vec<_>, Vec<_>) =
        obstacles.into_iter().map(|obstacle| (obstacle.cause, obstacle.fix)).unzip();
    fixes.dedup();
    Ok((!causes.is_empty()).then(|| {
        Error::fatal(causes.join("; and "))
            .next(Step::sql(fixes.join(" ")).lead_in("as a superuser"))
            .then(retry)
    }))
}

impl Obstacle {
    fn read(row: &Row) -> Result<Self, PgError> {
        Ok(Self {
            cause: row.try_get("cause")?,
            fix: row.try_get("fix")?,
            new_column: row.try_get("new_column")?,
            other_column: row.try_get("other_column")?,
        })
    }

    fn of_time_column(&self, init: &Step) -> Option<Error> {
        let with_column = |name: &String| init.clone().with("--time-column", name);
        let (error, add) = (Error::fatal(&self.cause), Step::sql(&self.fix));
        let error = match &self.other_column {
            Some(other) => error
                .next(with_column(other).lead_in("if this column says when a row was written"))
                .or(add.lead_in("to add such a column")),
            None => error.next(add),
        };
        Some(error.then(with_column(self.new_column.as_ref()?)))
    }
}
