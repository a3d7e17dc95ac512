//! The doctor's checks of the outbox table: its columns, its partitions, and the topics that it names.

use std::collections::BTreeSet;

use postgres_protocol::escape::escape_identifier;

use super::findings::Level;
use super::postgres::Exam;
use crate::model::error::{Error, Result};
use crate::model::event::Event;
use crate::observe::status;
use crate::pipeline::context::Outbox;
use crate::pipeline::state::SCHEMA_VERSION;
use crate::postgres::{RowExt, TextRow, VALUE_SETTINGS};
use crate::source::{Handle, Layout, OrderColumns, StoredRows};

const MOST_TOPICS: usize = 100;

impl Exam<'_> {
    pub async fn columns(&mut self) -> Result<()> {
        let Self { db, catalog, findings, outbox: Outbox { layout, .. } } = self;
        let Some(table) = &catalog.table else {
            findings.skip("columns", "there is no table");
            return Ok(());
        };
        layout.faults(table).for_each(|fault| findings.problem("columns", fault));
        let Layout { key, id, headers, version, .. } = layout;
        for (source, without) in [
            (key, "events have no order in Kafka"),
            (id, "verify and recover cannot find events in Kafka"),
        ] {
            if let Some(source) = source
                .as_ref()
                .filter(|source| source.optional && table.column(&source.column).is_none())
            {
                findings.warn(
                    "columns",
                    format!("{table} has no column {}, so {without}", source.column),
                    format!("name one with {}", source.flag),
                );
            }
        }
        let clues = findings.require("columns", OrderColumns::find(layout, table));
        for lack in
            clues.iter().flat_map(|clues| [clues.lack_of_time(), clues.lack_of_order()]).flatten()
        {
            findings.add("columns", Level::Warning, lack);
        }
        let kinds = [
            (
                headers,
                "typcategory = 'S' OR typoutput IN ('json_out'::regproc, 'jsonb_out'::regproc)",
                "holds no JSON object, so its events are poison",
            ),
            (
                version,
                "typoutput IN ('int2out'::regproc, 'int4out'::regproc, 'int8out'::regproc)",
                "is no integer, so versions may go unchecked",
            ),
        ];
        for (source, fits, harm) in kinds {
            let Some((source, (_, column))) =
                source.as_ref().and_then(|source| Some((source, table.column(&source.column)?)))
            else {
                continue;
            };
            let sql =
                format!("SELECT oid::regtype::text FROM pg_type WHERE oid = $1 AND NOT ({fits})");
            if let Some(name) = db.values::<String>(&sql, &[&column.type_oid]).await?.pop() {
                let cause = format!("column {} is of type {name}, which {harm}", source.column);
                findings.warn(
                    "columns",
                    cause,
                    format!("name another with {}, or none with {0} ''", source.flag),
                );
            }
        }
        findings.pass("columns", "each mapped column is there, and published");
        Ok(())
    }

    pub async fn partitions(&mut self) -> Result<()> {
        let Self { db, catalog, findings, .. } = self;
        let figures = match (&catalog.table, catalog.schema_version) {
            (Some(table), Some(..=SCHEMA_VERSION)) => {
                match status::partitions(db, table.oid).await {
                    Err(error) if error.is_timeout() => {
                        findings.warn(
                            "partitions",
                            format!("another transaction has locked {table}"),
                            "try again when it has ended",
                        );
                        return Ok(());
                    }
                    figures => figures?.zip(Some(table)),
                }
            }
            _ => None,
        };
        let Some((figures, table)) = figures else {
            findings.pass("partitions", "walpost manages none");
            return Ok(());
        };
        let sql = "SELECT extnamespace::regnamespace::text AS schema, extversion FROM pg_extension WHERE extname = 'pg_partman'";
        let Some(partman) = db.query_opt(sql, &[]).await? else {
            findings.problem(
                "partitions",
                Error::fatal("pg_partman is gone, so no partition is made")
                    .next("restore it, and its row in part_config"),
            );
            return Ok(());
        };
        let (schema, parent) =
            (partman.try_get::<_, &str>("schema")?, format!("{}.{}", table.schema, table.name));
        let sql = format!(
            "SELECT retention IS NOT NULL AS has_retention, automatic_maintenance <> 'off' AS is_automatic,
                    quote_literal($1) AS parent
             FROM {schema}.part_config WHERE parent_table = $1"
        );
        match db.query_opt(&sql, &[&parent]).await {
            Ok(Some(row)) if row.is_true("has_retention")? || row.is_true("is_automatic")? => {
                let fix = format!(
                    "UPDATE {schema}.part_config SET retention = NULL, automatic_maintenance = 'off' WHERE parent_table = {};",
                    row.try_get::<_, &str>("parent")?
                );
                match row.is_true("has_retention")? {
                    true => findings.problem("partitions", Error::fatal("pg_partman has a retention of its own, and can remove undelivered rows").next(fix)),
                    false => findings.warn("partitions", "pg_partman's own maintenance is on, and may hold up inserts", fix),
                }
            }
            Ok(None) => findings.problem(
                "partitions",
                Error::fatal(format!("pg_partman does not know {table}, so no partition is made"))
                    .next("restore its row in part_config"),
            ),
            Err(error) if error.code() == "42501" => findings.skip(
                "pg_partman",
                "this role may not read part_config; walpost init --role grants that",
            ),
            other => drop(other?),
        }
        if figures.ahead < 2 {
            findings.warn(
                "partitions",
                format!("only {} are made ahead", figures.ahead),
                "walpost maintain",
            );
        }
        if figures.default_rows > 0 {
            findings.warn(
                "partitions",
                format!("the default partition has rows: {}", figures.default_rows),
                "walpost maintain",
            );
        }
        findings.pass(
            "partitions",
            format!(
                "{} ahead, by pg_partman {}",
                figures.ahead,
                partman.try_get::<_, &str>("extversion")?
            ),
        );
        Ok(())
    }

    /// Those of the last day's rows, as far as five seconds find them.
    pub async fn topics(&mut self) -> Result<Option<Vec<String>>> {
        let Outbox { layout, database, .. } = self.outbox;
        if let Some(fixed) = layout.fixed_topic() {
            return Ok(Some(vec![fixed]));
        }
        // Another column that is wrong must not hide the topics.
        let found = self.catalog.table.as_ref().and_then(|table| {
            Some((table, StoredRows::new(&layout.of_topics_alone(), table).ok()?))
        });
        let Some((table, rows)) = found else { return Ok(None) };
        let time = OrderColumns::find(layout, table).ok().and_then(|clues| clues.time("UTC"));
        let recent =
            time.map(|time| format!("WHERE {time} > now() - interval '1 day'")).unwrap_or_default();
        let sql = match &rows.topic {
            Handle::Sql(topic) => format!(
                "SELECT DISTINCT left(name, 250) FROM (SELECT {topic} FROM {table} {recent} LIMIT 100000) topics(name) ORDER BY 1 LIMIT {MOST_TOPICS}"
            ),
            _ => format!(
                "SELECT {} FROM {table} {recent} LIMIT 10000",
                TextRow::select_list(&rows.columns)
            ),
        };
        self.db.batch_execute(&format!("{VALUE_SETTINGS} SET statement_timeout = '5s'")).await?;
        let (mut topics, mut event, mut text) =
            (BTreeSet::new(), Event::default(), TextRow::default());
        let read = self.db.for_each(&sql, &[], |row| {
            text.read(row, row.len())?;
            let topic = match rows.topic {
                Handle::Sql(_) => String::from_utf8_lossy(&text.bytes).into(),
                _ => {
                    rows.map(&text.bytes, &text.spans, &mut event).map(|()| event.label().topic)?
                }
            };
            topics.insert(topic);
            Ok::<_, Error>(())
        });
        match read.await {
            Err(error) if error.code() == "42501" => {
                let fix =
                    format!("GRANT SELECT ON {table} TO {};", escape_identifier(&database.user));
                self.findings.warn(
                    "role",
                    format!("it may not read {table}, as verify and replay must"),
                    fix,
                );
                Ok(None)
            }
            Err(error) if error.is_timeout() => Ok(None),
            read => read?.map(|()| Some(topics.into_iter().take(MOST_TOPICS).collect())),
        }
    }
}
