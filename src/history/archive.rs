//! The retained rows, in the outbox and in the partitions that have left it, under one snapshot.

use std::collections::{HashMap, HashSet};

use postgres_protocol::escape::escape_identifier;
use tracing::warn;

use super::facts::{Locator, Row, parse};
use super::selection::{Range, Selection, time_sql};
use super::site::Site;
use crate::error::{Error, Result};
use crate::event::{Event, Span};
use crate::name::Name;
use crate::outbox::{Layout, StoredRows, Table};
use crate::postgres::{Connection, NO_TIME_LIMITS, PgError, VALUE_SETTINGS, connect};

const INTEGERS: [u32; 3] = [20, 21, 23];

/// Which rows there are to read.
#[derive(Default)]
pub(super) struct Scope<'a> {
    pub horizon: Option<u64>,
    /// Rows below the horizon are left out.
    pub is_past_horizon: bool,
    /// A slot's, in place of the present one.
    pub snapshot: Option<&'a str>,
    /// A table that was the outbox before that was made again.
    pub former: Option<u32>,
}

struct Source {
    name: String,
    /// The table, with NULL for each column that the outbox has gained since it left.
    from: String,
}

pub(super) struct Archive {
    db: Connection,
    rows: StoredRows,
    sources: Vec<Source>,
    /// What is selected after the layout's columns.
    extras: String,
    condition: String,
    has_filter: bool,
    pub range: Range,
    /// Every transaction below this one is visible, or has rolled back.
    pub xmin: u64,
    /// Postgres's clock, in milliseconds since 1970.
    pub now: i64,
}

impl Archive {
    pub async fn open(
        site: &Site<'_>,
        layout: &Layout,
        selection: &Selection,
        scope: Scope<'_>,
    ) -> Result<Self> {
        let table = site.table()?;
        site.other_layout(layout).inspect(|difference| warn!("{difference}"));
        let mut db = connect(site.database).await?;
        let types =
            db.query("SELECT oid FROM pg_type WHERE typoutput = 'byteaout'::regproc", &[]).await?;
        let bytea_types: HashSet<u32> =
            types.iter().map(|row| row.get(0)).collect::<Result<_, _>>()?;
        let rows = StoredRows::new(layout, table, &bytea_types)?;
        let zone: String = db.query_one("SHOW TimeZone", &[]).await?.get(0)?;
        let time = time_sql(table, selection.time_column(table)?.as_deref(), &zone);
        let range = selection.range(&mut db).await?;
        let mut conditions = selection.conditions(&rows, &time, &range)?;

        // The lock keeps maintenance from moving rows between the tables.
        let prepare = format!(
            "{VALUE_SETTINGS} {NO_TIME_LIMITS}; SET row_security = off; SET jit = off;
             SELECT pg_advisory_lock_shared(hashtext('walpost maintain'), $1::oid::int)"
        );
        db.query(&prepare, &[&table.oid.to_string()]).await?;
        db.query("BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY", &[]).await?;
        if let Some(snapshot) = scope.snapshot {
            db.query("SET TRANSACTION SNAPSHOT $1", &[snapshot]).await?;
        }
        let sql = "SELECT pg_snapshot_xmin(pg_current_snapshot()), (extract(epoch FROM now()) * 1000)::bigint";
        let moment = db.query_one(sql, &[]).await?;

        let is_new = match scope.horizon {
            Some(horizon) => format!("age(xmin) BETWEEN 0 AND age('{horizon}'::xid8::xid)"),
            None => "true".into(),
        };
        conditions.extend(scope.is_past_horizon.then(|| is_new.clone()));
        conditions.extend(row_filter(&mut db, site, table).await?);
        // A time that lies ahead is not when its row was written.
        let millis = format!(
            "CASE WHEN {time} BETWEEN 'epoch' AND now() THEN (extract(epoch FROM {time}) * 1000)::bigint END"
        );
        let sequence = match table.column(&Name::exact("id")) {
            Some((_, column)) if INTEGERS.contains(&column.type_oid) => "id",
            _ => "-age(xmin)",
        };
        Ok(Self {
            sources: sources(&mut db, site, table, &scope).await?,
            extras: format!("tableoid, ctid, {sequence}, {millis}, {is_new}"),
            condition: if conditions.is_empty() { "true".into() } else { conditions.join(" AND ") },
            has_filter: !selection.is_everything(),
            xmin: moment.get(0)?,
            now: moment.get(1)?,
            db,
            rows,
            range,
        })
    }

    pub fn has_ids(&self) -> bool {
        self.rows.id.is_some()
    }

    fn select(&self, source: usize, condition: &str) -> String {
        let columns = self.rows.columns.iter().map(|column| escape_identifier(&column.name) + ", ");
        format!(
            "SELECT {}{} FROM {} WHERE {condition}",
            columns.collect::<String>(),
            self.extras,
            self.sources[source].from
        )
    }

    /// The planner's guess at the number of rows.
    pub async fn estimate(&mut self) -> Result<u64> {
        let mut total = 0;
        for source in 0..self.sources.len() {
            let sql = format!("EXPLAIN (FORMAT JSON) {}", self.select(source, &self.condition));
            let read = self.db.for_each(&sql, |text, spans| {
                let plan = spans.first().cloned().flatten().map_or(&[][..], |span| &text[span]);
                let plan: serde_json::Value = serde_json::from_slice(plan).unwrap_or_default();
                total += plan[0]["Plan"]["Plan Rows"].as_f64().unwrap_or_default() as u64;
                Ok::<_, Error>(())
            });
            read.await.map_err(|error| self.explain(source, error))??;
        }
        Ok(total)
    }

    /// Gives each selected row, in no order.
    pub async fn scan(&mut self, mut see: impl FnMut(&Event, Row) -> Result<()>) -> Result<()> {
        for source in 0..self.sources.len() {
            self.read(source, &self.condition.clone(), &mut see).await?;
        }
        Ok(())
    }

    /// Gives the rows in the order of `locators`.
    pub async fn fetch(&mut self, locators: &[Locator]) -> Result<Vec<Event>> {
        let mut by_leaf = HashMap::<_, Vec<_>>::new();
        for Locator { source, leaf, block, item } in locators {
            by_leaf.entry((*source, *leaf)).or_default().push(format!("\"({block},{item})\""));
        }
        self.db.query("SET LOCAL enable_seqscan = off", &[]).await?;
        let mut found = HashMap::new();
        for ((source, leaf), items) in by_leaf {
            let condition =
                format!("tableoid = {leaf} AND ctid = ANY ('{{{}}}'::tid[])", items.join(","));
            let mut keep = |event: &Event, row: Row| {
                found.insert(row.place.locator, event.clone());
                Ok(())
            };
            self.read(source as usize, &condition, &mut keep).await?;
        }
        let changed = || {
            Error::transient("the outbox's partitions have changed under this command")
                .next("try again")
        };
        locators.iter().map(|locator| found.remove(locator).ok_or_else(changed)).collect()
    }

    async fn read(
        &mut self,
        source: usize,
        condition: &str,
        see: &mut impl FnMut(&Event, Row) -> Result<()>,
    ) -> Result<()> {
        let (sql, rows, mut event) = (self.select(source, condition), &self.rows, Event::default());
        let read = self.db.for_each(&sql, |text, spans| {
            rows.map(text, spans, &mut event)?;
            let extras = spans.get(rows.columns.len()..).unwrap_or_default();
            let row = describe(&event, source as u32, text, extras);
            see(&event, row.ok_or_else(|| Error::usage("--where is not just a condition"))?)
        });
        read.await.map_err(|error| self.explain(source, error))?
    }

    fn explain(&self, source: usize, error: PgError) -> Error {
        let name = &self.sources[source].name;
        match error.code() {
            "42501" => Error::fatal(format!("cannot read {name}: {error}")).next(format!(
                "use a role that sees all its rows, as after GRANT SELECT ON {name} TO that role"
            )),
            "22P05" | "22021" => {
                Error::fatal(format!("a row of {name} cannot be converted to UTF-8: {error}"))
                    .next("correct that row")
            }
            code if self.has_filter && code.starts_with(['2', '4']) => {
                Error::usage(format!("the rows of {name} cannot be chosen that way: {error}"))
                    .next("correct --event-id, --key or --where")
            }
            _ => error.into(),
        }
    }

    pub async fn close(self) {
        self.db.close().await;
    }
}

/// `extras` are the values of [`Archive::extras`].
fn describe(event: &Event, source: u32, text: &[u8], extras: &[Span]) -> Option<Row> {
    let value = |index: usize| text.get(extras.get(index)?.clone()?);
    let tid = str::from_utf8(value(1)?).ok()?;
    let (block, item) = tid.trim_matches(['(', ')']).split_once(',')?;
    let locator = Locator {
        source,
        leaf: parse(value(0)?)?,
        block: block.parse().ok()?,
        item: item.parse().ok()?,
    };
    Some(Row {
        time: value(3).and_then(parse),
        is_past_horizon: value(4)? == b"t",
        ..Row::of(event, value(2).and_then(parse).unwrap_or(i64::MAX), locator)
    })
}

/// What the publication leaves out of the stream is no event here either.
async fn row_filter(db: &mut Connection, site: &Site<'_>, table: &Table) -> Result<Option<String>> {
    if !site.catalog.publication.as_ref().is_some_and(|publication| publication.has_row_filter) {
        return Ok(None);
    }
    let sql = "
        SELECT '(' || pg_get_expr(prqual, prrelid) || ')' FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid
        WHERE pubname = $1 AND prrelid = $2";
    let row = db.query_one(sql, &[&site.pipeline.publication.text, &table.oid.to_string()]).await?;
    Ok(row.get_opt(0)?)
}

async fn sources(
    db: &mut Connection,
    site: &Site<'_>,
    table: &Table,
    scope: &Scope<'_>,
) -> Result<Vec<Source>> {
    let left = "
        UNION SELECT relation::oid FROM walpost.partitions
        WHERE outbox::oid IN ($1, $2) AND to_regclass(name) = relation AND (left_by < nullif($3, '')::xid8) IS NOT TRUE
          AND relation NOT IN (SELECT relid FROM pg_partition_tree($1::oid) UNION SELECT relid FROM pg_partition_tree($2::oid))";
    let sql = format!(
        "SELECT format('%I.%I', nspname, relname),
                (SELECT string_agg(format(', NULL::%s AS %I', format_type(atttypid, atttypmod), attname), '')
                 FROM pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
                 AND attname NOT IN (SELECT attname FROM pg_attribute WHERE attrelid = c.oid))
         FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
         WHERE c.oid IN (SELECT $1::oid UNION SELECT $2::oid {}) ORDER BY c.oid <> $1, 1",
        if site.has_schema(3) { left } else { "" }
    );
    let delivered = scope.horizon.filter(|_| scope.is_past_horizon).map(|xid| xid.to_string());
    let params = [
        table.oid.to_string(),
        scope.former.unwrap_or(table.oid).to_string(),
        delivered.unwrap_or_default(),
    ];
    let rows = db.query(&sql, &params.each_ref().map(String::as_str)).await?;
    let source = |row: &crate::postgres::Row| {
        let (name, lacking) = (row.get::<String>(0)?, row.text(1).unwrap_or_default());
        let from = format!(
            "(SELECT *, tableoid, ctid, xmin{lacking} FROM {name}) {}",
            escape_identifier(&table.name)
        );
        Ok(Source { name, from })
    };
    rows.iter().map(source).collect()
}
