//! Which rows a command is about, as the user says it and as SQL.

use std::str::FromStr;
use std::time::Duration;

use postgres_protocol::escape::{escape_identifier, escape_literal};

use crate::error::{Error, Result};
use crate::name::Name;
use crate::outbox::{StoredRows, Table};
use crate::postgres::Connection;

const TIMESTAMP: u32 = 1114;
const TIMESTAMPTZ: u32 = 1184;
const USUAL_TIME_COLUMN: &str = "created_at";

/// A time as people type it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Moment {
    Ago(Duration),
    /// Left to Postgres, which reads dates, RFC 3339 and its own output.
    At(String),
}

impl FromStr for Moment {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().trim_matches(['\'', '"']).trim();
        let age = text.trim_start_matches('-').trim_end_matches("ago").trim();
        match humantime::parse_duration(age) {
            _ if text.is_empty() => {
                Err("write an age such as 6h, or a time such as 2026-12-24".into())
            }
            Ok(age) => Ok(Self::Ago(age)),
            Err(_) => Ok(Self::At(text.into())),
        }
    }
}

/// An empty list lets every row through.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub event_ids: Vec<String>,
    pub keys: Vec<String>,
    pub topics: Vec<String>,
    pub since: Option<Moment>,
    pub until: Option<Moment>,
    /// The user's own SQL.
    pub condition: Option<String>,
    pub time_column: Option<Name>,
}

/// The times that a selection came to, in RFC 3339.
#[derive(Clone, Debug, Default)]
pub struct Range {
    pub since: Option<String>,
    pub until: Option<String>,
}

impl Selection {
    pub fn is_everything(&self) -> bool {
        let lists = [&self.event_ids, &self.keys, &self.topics];
        let has_time = self.since.is_some() || self.until.is_some();
        lists.iter().all(|list| list.is_empty()) && !has_time && self.condition.is_none()
    }

    /// The name of the column that says when a row was written, if the table has one.
    pub(super) fn time_column(&self, table: &Table) -> Result<Option<String>> {
        let name = self.time_column.clone().unwrap_or(Name::exact(USUAL_TIME_COLUMN));
        let found = table
            .column(&name)
            .filter(|(_, column)| matches!(column.type_oid, TIMESTAMP | TIMESTAMPTZ));
        if found.is_none()
            && (self.time_column.is_some() || self.since.is_some() || self.until.is_some())
        {
            return Err(Error::usage(format!("table {table} has no timestamp column {name}"))
                .next("name the one that says when a row was written with --time-column"));
        }
        Ok(found.map(|(_, column)| column.name.clone()))
    }

    /// A time with no zone is in the session's, as in psql.
    pub(super) async fn range(&self, db: &mut Connection) -> Result<Range> {
        let range = Range {
            since: resolve(db, &self.since, "--since").await?,
            until: resolve(db, &self.until, "--until").await?,
        };
        if let Range { since: Some(since), until: Some(until) } = &range
            && db
                .query_one("SELECT $1::timestamptz >= $2::timestamptz", &[since, until])
                .await?
                .is_true(0)
        {
            return Err(Error::usage(format!("--since ({since}) is not before --until ({until})"))
                .next("correct one of them; --until is the first moment that is left out"));
        }
        Ok(range)
    }

    /// `time` is SQL for a row's time.
    pub(super) fn conditions(
        &self,
        rows: &StoredRows,
        time: &str,
        range: &Range,
    ) -> Result<Vec<String>> {
        let mut conditions = Vec::new();
        for (values, column, flag) in [
            (&self.event_ids, rows.id.as_ref(), "--event-id"),
            (&self.keys, rows.key.as_ref(), "--key"),
            (&self.topics, Some(&rows.topic), "--topic"),
        ] {
            let literals: Vec<_> = values.iter().map(|value| escape_literal(value)).collect();
            match column {
                _ if literals.is_empty() => {}
                Some(column) => conditions.push(format!("{column} IN ({})", literals.join(", "))),
                None => {
                    return Err(Error::usage(format!("the table has no column for {flag}"))
                        .next(format!("name it with {flag}-column")));
                }
            }
        }
        for (bound, operator) in [(&range.since, ">="), (&range.until, "<")] {
            let compare = |bound: &String| {
                format!("{time} {operator} {}::timestamptz", escape_literal(bound))
            };
            conditions.extend(bound.iter().map(compare));
        }
        // On a line of its own, in case it ends in a comment.
        conditions.extend(
            self.condition.iter().map(|sql| format!("(\n{}\n)", sql.trim().trim_end_matches(';'))),
        );
        Ok(conditions)
    }
}

/// SQL for a column's time. One with no zone is taken to be in `zone`.
pub(super) fn time_sql(table: &Table, column: Option<&str>, zone: &str) -> String {
    match column.and_then(|name| table.column(&Name::exact(name))) {
        Some((_, column)) if column.type_oid == TIMESTAMP => {
            format!("({} AT TIME ZONE {})", escape_identifier(&column.name), escape_literal(zone))
        }
        Some((_, column)) => escape_identifier(&column.name),
        None => "NULL::timestamptz".into(),
    }
}

async fn resolve(
    db: &mut Connection,
    moment: &Option<Moment>,
    flag: &str,
) -> Result<Option<String>> {
    let (time, text) = match moment {
        Some(Moment::Ago(age)) => {
            ("now() - $1::interval", format!("{} seconds", age.as_secs_f64()))
        }
        Some(Moment::At(text)) => ("$1::timestamptz", text.clone()),
        None => return Ok(None),
    };
    match db.query_one(&format!("SELECT to_json({time}) #>> '{{}}'"), &[&text]).await {
        Err(error) if error.code().starts_with("22") => Err(Error::usage(format!(
            "{flag} is not a time: {error}"
        ))
        .next("write an age such as 6h, a date such as 2026-12-24, or 2026-12-24T09:30:00Z")),
        row => Ok(Some(row?.get(0)?)),
    }
}
