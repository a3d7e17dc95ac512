//! Finds the topics that the outbox's recent rows name, for `walpost doctor` to check.

use std::collections::BTreeSet;

use crate::model::error::{Error, Result};
use crate::model::event::Event;
use crate::model::table::Table;
use crate::postgres::{Connection, PgError, TextRow, VALUE_SETTINGS};
use crate::source::{Layout, OrderColumns, Selectable, StoredRows};

const MAX_TOPICS: usize = 100;

/// Returns the topics of the last day's rows, or `None` if the layout's topic columns do not fit
/// the table or the query takes over five seconds. The outer error is the query's.
pub async fn recent_topics(
    db: &mut Connection,
    layout: &Layout,
    table: &Table,
) -> Result<Result<Option<Vec<String>>>, PgError> {
    // A mistake in another column's flag must not hide the topics.
    let Ok(rows) = StoredRows::new(&layout.topic_only(), table) else { return Ok(Ok(None)) };
    let time = OrderColumns::find(layout, table).ok().and_then(|columns| columns.time("UTC"));
    let recent = time
        .map(|time| format!("WHERE {} > now() - interval '1 day'", time.latest()))
        .unwrap_or_default();
    let sql = match &rows.topic {
        Selectable::BySql(topic) => format!(
            "SELECT DISTINCT left(name, 250) FROM (SELECT {topic} FROM {table} {recent} LIMIT 100000) topics(name)
             ORDER BY 1 LIMIT {MAX_TOPICS}"
        ),
        _ => format!(
            "SELECT {} FROM {table} {recent} LIMIT 10000",
            TextRow::select_list(&rows.columns)
        ),
    };
    db.batch_execute(&format!("{VALUE_SETTINGS} SET statement_timeout = '5s'")).await?;
    let (mut topics, mut event, mut text) = (BTreeSet::new(), Event::default(), TextRow::default());
    let read = db.for_each(&sql, &[], |row| {
        text.read(row, row.len())?;
        topics.insert(match rows.topic {
            Selectable::BySql(_) => String::from_utf8_lossy(&text.bytes).into(),
            _ => rows.map(&text.bytes, &text.spans, &mut event).map(|()| event.label().topic)?,
        });
        Ok::<_, Error>(())
    });
    match read.await {
        Err(error) if error.is_timeout() => Ok(Ok(None)),
        read => Ok(read?.map(|()| Some(topics.into_iter().take(MAX_TOPICS).collect()))),
    }
}
