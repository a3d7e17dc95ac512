//! The user's choice of rows (`--event-id`, `--key`, `--topic`, `--since`, `--until` and
//! `--where`), and its translation to SQL.

use std::str::FromStr;
use std::time::Duration;

use postgres_protocol::escape::escape_literal;

use crate::model::error::{Error, Result};
use crate::model::event::Event;
use crate::postgres::Connection;
use crate::source::{RowTime, Selectable, StoredRows};

/// The value of `--since` or `--until`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TimeBound {
    Ago(Duration),
    /// Postgres parses this text. It accepts dates, RFC 3339 and its own output.
    At(String),
}

impl FromStr for TimeBound {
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

/// A row must match every part. An empty list matches every row.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub event_ids: Vec<String>,
    pub keys: Vec<String>,
    pub topics: Vec<String>,
    pub since: Option<TimeBound>,
    pub until: Option<TimeBound>,
    /// The user's own SQL.
    pub condition: Option<String>,
    /// The flag that gave `condition`, for error messages. `None` means `--where`.
    pub condition_flag: Option<&'static str>,
}

/// `--since` and `--until` as absolute times, in RFC 3339.
#[derive(Clone, Debug, Default)]
pub struct TimeRange {
    pub since: Option<String>,
    pub until: Option<String>,
}

impl TimeRange {
    /// SQL that is true of a row that may have been written in this range, if it has any bound.
    pub(super) fn condition(&self, time: &RowTime) -> Option<String> {
        let bounds = [(time.latest(), ">=", &self.since), (time.earliest(), "<", &self.until)];
        let conditions = bounds.into_iter().filter_map(|(time, operator, bound)| {
            Some(format!("{time} {operator} {}::timestamptz", escape_literal(bound.as_ref()?)))
        });
        conditions.reduce(|since, until| format!("{since} AND {until}"))
    }
}

impl Selection {
    pub fn is_everything(&self) -> bool {
        let lists = [&self.event_ids, &self.keys, &self.topics];
        lists.iter().all(|list| list.is_empty()) && !self.is_by_time() && self.condition.is_none()
    }

    pub(super) fn is_by_time(&self) -> bool {
        self.since.is_some() || self.until.is_some()
    }

    /// A time without a zone is in the session's time zone, as in psql.
    pub(super) async fn range(&self, db: &mut Connection) -> Result<TimeRange> {
        let range = TimeRange {
            since: resolve(db, &self.since, "--since").await?,
            until: resolve(db, &self.until, "--until").await?,
        };
        if let TimeRange { since: Some(since), until: Some(until) } = &range
            && db.value("SELECT $1::timestamptz >= $2::timestamptz", &[since, until]).await?
        {
            return Err(Error::usage(format!("--since ({since}) is not before --until ({until})"))
                .next("correct one of them; --until is the first moment that is left out"));
        }
        Ok(range)
    }

    /// Applies the filters that [`Self::conditions`] cannot express in SQL, because the value is
    /// known only once the row is mapped.
    pub(super) fn admits(&self, rows: &StoredRows, event: &Event) -> bool {
        let admits = |values: &[String], selectable: &Selectable, part: Option<&[u8]>| {
            *selectable != Selectable::AfterMapping
                || values.is_empty()
                || values.iter().any(|value| part == Some(value.as_bytes()))
        };
        admits(&self.event_ids, &rows.id, event.get(&event.id))
            && admits(&self.keys, &rows.key, event.get(&event.key))
            && admits(&self.topics, &rows.topic, Some(event.topic.as_bytes()))
    }

    /// The SQL conditions that a selected row must meet.
    pub(super) fn conditions(
        &self,
        rows: &StoredRows,
        time: Option<&RowTime>,
        range: &TimeRange,
    ) -> Result<Vec<String>> {
        let mut conditions = Vec::new();
        for (values, column, flag) in [
            (&self.event_ids, &rows.id, "--event-id"),
            (&self.keys, &rows.key, "--key"),
            (&self.topics, &rows.topic, "--topic"),
        ] {
            let literals: Vec<_> = values.iter().map(|value| escape_literal(value)).collect();
            match column {
                _ if literals.is_empty() => {}
                Selectable::AfterMapping => {}
                Selectable::BySql(column) => {
                    conditions.push(format!("{column} IN ({})", literals.join(", ")))
                }
                Selectable::Absent => {
                    return Err(Error::usage(format!("the table has no column for {flag}"))
                        .next(format!("name it with {flag}-column")));
                }
            }
        }
        conditions.extend(time.and_then(|time| range.condition(time)));
        // The user's SQL gets lines of its own, in case it ends in a comment.
        conditions.extend(
            self.condition.iter().map(|sql| format!("(\n{}\n)", sql.trim().trim_end_matches(';'))),
        );
        Ok(conditions)
    }
}

async fn resolve(
    db: &mut Connection,
    moment: &Option<TimeBound>,
    flag: &str,
) -> Result<Option<String>> {
    let (time, text) = match moment {
        Some(TimeBound::Ago(age)) => {
            ("now() - $1::interval", format!("{} seconds", age.as_secs_f64()))
        }
        Some(TimeBound::At(text)) => ("$1::timestamptz", text.clone()),
        None => return Ok(None),
    };
    match db.value(&format!("SELECT to_json({time}) #>> '{{}}'"), &[&text]).await {
        Err(error) if error.code().starts_with("22") => Err(Error::usage(format!(
            "{flag} is not a time: {error}"
        ))
        .next("write an age such as 6h, a date such as 2026-12-24, or 2026-12-24T09:30:00Z")),
        time => Ok(Some(time?)),
    }
}
