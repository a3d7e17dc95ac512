//! The tables that hold an outbox's retained rows: itself, the partitions that have left it, and a
//! table that was the outbox before. Each row is in exactly one source.

use std::collections::HashSet;

use postgres_protocol::escape::escape_identifier;

use crate::model::error::Result;
use crate::pipeline::context::CommandContext;
use crate::postgres::Connection;

pub(super) struct Source {
    pub name: String,
    /// The table, with NULL for each column that the outbox has gained since it left.
    pub from: String,
}

/// The outbox comes first. A partition that left it below the horizon `delivered` is left out.
pub(super) async fn sources(
    db: &mut Connection,
    context: &CommandContext<'_>,
    former: Option<u32>,
    delivered: Option<u64>,
) -> Result<Vec<Source>> {
    let table = context.table()?;
    let left = "
        UNION SELECT relation::oid FROM walpost.partitions
        WHERE outbox::oid IN ($1, $2) AND to_regclass(name) = relation AND (left_by < nullif($3, '')::xid8) IS NOT TRUE";
    let sql = format!(
        "SELECT format('%I.%I', nspname, relname), relkind = 'p',
                (SELECT string_agg(format(', NULL::%s AS %I', format_type(atttypid, atttypmod), attname), '')
                 FROM pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
                 AND attname NOT IN (SELECT attname FROM pg_attribute WHERE attrelid = c.oid)),
                concat_ws(' ', c.oid, (SELECT string_agg(relid::oid::text, ' ') FROM pg_partition_tree(c.oid)))
         FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
         WHERE c.oid IN (SELECT $1::oid UNION SELECT $2::oid {}) ORDER BY c.oid <> $1, c.oid <> $2, 1",
        if context.has_schema(3) { left } else { "" }
    );
    let params = [
        table.oid.to_string(),
        former.unwrap_or(table.oid).to_string(),
        delivered.map(|xid| xid.to_string()).unwrap_or_default(),
    ];
    let rows = db.query(&sql, &params.each_ref().map(String::as_str)).await?;

    // Any of these tables may have been attached to any other since.
    let (mut sources, mut covered) = (Vec::new(), HashSet::new());
    for row in &rows {
        let (name, lacking) = (row.get::<String>(0)?, row.text(2).unwrap_or_default());
        let tree: HashSet<_> = row.text(3).unwrap_or_default().split(' ').collect();
        if tree.is_subset(&covered) {
            continue;
        }
        let overlap: Vec<_> = tree.intersection(&covered).copied().collect();
        covered.extend(tree);
        // The stream has no rows of a table that only inherits from this one.
        let only = if row.is_true(1) { "" } else { "ONLY " };
        let from = format!(
            "(SELECT *, tableoid, ctid, xmin{lacking} FROM {only}{name} WHERE tableoid <> ALL ('{{{}}}')) {}",
            overlap.join(","),
            escape_identifier(&table.name)
        );
        sources.push(Source { name, from });
    }
    Ok(sources)
}
