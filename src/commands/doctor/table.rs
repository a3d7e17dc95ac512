//! The doctor's checks of the outbox table: its columns, its partitions, and the topics that it names.

use postgres_protocol::escape::escape_identifier;

use super::results::{CheckResults, Level};
use crate::model::advice::Step;
use crate::model::column_type::Kind;
use crate::model::error::{Error, Result};
use crate::model::table::Table;
use crate::observe::status;
use crate::pipeline::catalog::Catalog;
use crate::pipeline::column_values;
use crate::pipeline::context::Outbox;
use crate::pipeline::state::SCHEMA_VERSION;
use crate::postgres::{Connection, Partman};
use crate::resend::recent_topics::recent_topics;
use crate::source::{Layout, OrderColumns};

pub(super) async fn columns(
    db: &mut Connection,
    catalog: &Catalog,
    layout: &Layout,
    results: &mut CheckResults,
) -> Result<()> {
    let Some(table) = &catalog.table else {
        results.skip("columns", "there is no table");
        return Ok(());
    };
    layout.faults(table).for_each(|fault| results.problem("columns", fault));
    if let Some(settings) = catalog.state.as_ref().and_then(|state| state.settings.as_ref()) {
        results.require("columns", settings.check_columns(layout, table));
    }
    let Layout { key, id, version, .. } = layout;
    for (source, without) in [
        (key, "events have no order in Kafka"),
        (id, "verify and recover cannot find events in Kafka"),
    ] {
        if let Some(source) = source
            && source.is_optional
            && table.column(&source.name).is_none()
        {
            results.warn(
                "columns",
                format!("{table} has no column {}, so {without}", source.name),
                format!("name one with {}", source.flag),
            );
        }
    }
    if let Some(order) = results.require("columns", OrderColumns::find(layout, table)) {
        for lack in [order.no_time_warning(), order.no_order_warning()].into_iter().flatten() {
            results.add("columns", Level::Warning, lack);
        }
    }
    if let Some(source) = version
        && let Some((_, column)) = table.column(&source.name)
        && column.kind != Kind::Integer
    {
        results.warn(
            "columns",
            format!(
                "column {} is of type {}, which is no integer, so versions may go unchecked",
                source.name, column.type_name
            ),
            format!("name another with {}, or none with {0} ''", source.flag),
        );
    }
    results.require("columns", column_values::check_payloads(db, catalog, layout).await);
    if let Some(doubt) = column_values::timestamp_zone_doubt(db, catalog, layout).await? {
        results.add("columns", Level::Warning, doubt);
    }
    results.pass("columns", "each mapped column is there, and published");
    Ok(())
}

pub(super) async fn partitions(
    db: &mut Connection,
    catalog: &Catalog,
    results: &mut CheckResults,
) -> Result<()> {
    let figures = match (&catalog.table, catalog.schema_version) {
        (Some(table), Some(..=SCHEMA_VERSION)) => match status::partitions(db, table.oid).await {
            Err(error) if error.is_timeout() => {
                let cause = format!("another transaction has locked {table}");
                results.warn("partitions", cause, "try again when it has ended");
                return Ok(());
            }
            figures => figures?.zip(Some(table)),
        },
        _ => None,
    };
    let Some((figures, table)) = figures else {
        results.pass("partitions", "walpost manages none");
        return Ok(());
    };
    let found = Partman::find(db).await?;
    let Some(partman @ Partman { version: Some(version), .. }) = &found else {
        results.problem(
            "partitions",
            Error::fatal("pg_partman is gone, so no partition is made")
                .next("restore it, and its row in part_config"),
        );
        return Ok(());
    };
    part_config(db, partman, table, results).await?;
    if figures.ahead < 2 {
        let cause = format!("only {} are made ahead", figures.ahead);
        results.warn("partitions", cause, "walpost maintain");
    }
    if figures.default_rows > 0 {
        let cause = format!("the default partition has rows: {}", figures.default_rows);
        results.warn("partitions", cause, "walpost maintain");
    }
    results.pass("partitions", format!("{} ahead, by pg_partman {version}", figures.ahead));
    Ok(())
}

/// pg_partman must know the table, and must leave its maintenance to walpost.
async fn part_config(
    db: &mut Connection,
    partman: &Partman,
    table: &Table,
    results: &mut CheckResults,
) -> Result<()> {
    match partman.config(db, table).await {
        Ok(Some(config)) if config.has_retention => results.problem(
            "partitions",
            Error::fatal("pg_partman has a retention of its own, and can remove undelivered rows")
                .next(config.switch_off),
        ),
        Ok(Some(config)) if config.has_automatic_maintenance => results.warn(
            "partitions",
            "pg_partman's own maintenance is on, and may hold up inserts",
            config.switch_off,
        ),
        Ok(Some(_)) => {}
        Ok(None) => results.problem(
            "partitions",
            Error::fatal(format!("pg_partman does not know {table}, so no partition is made"))
                .next("restore its row in part_config"),
        ),
        Err(error) if error.code() == "42501" => results.skip(
            "pg_partman",
            "this role may not read part_config; walpost init --role grants that",
        ),
        Err(error) => return Err(error.into()),
    }
    Ok(())
}

/// Gives the topics that the checks of Kafka look at, or `None` if the table cannot be read.
pub(super) async fn topics(
    db: &mut Connection,
    catalog: &Catalog,
    Outbox { layout, database, .. }: &Outbox,
    results: &mut CheckResults,
) -> Result<Option<Vec<String>>> {
    if let Some(fixed) = layout.fixed_topic() {
        return Ok(Some(vec![fixed]));
    }
    let Some(table) = &catalog.table else { return Ok(None) };
    match recent_topics(db, layout, table).await {
        Err(error) if error.code() == "42501" => {
            results.warn(
                "role",
                format!("it may not read {table}, as verify and replay must"),
                Step::sql(format!(
                    "GRANT SELECT ON {table} TO {}",
                    escape_identifier(&database.user)
                )),
            );
            Ok(None)
        }
        read => read?,
    }
}
