//! Reads a table's columns, whatever their types, as the text that the replication stream carries.

use std::error::Error;

use postgres_protocol::escape::escape_identifier;
use tokio_postgres::Row;
use tokio_postgres::types::{FromSql, Type, accepts};

use super::error::PgError;
use crate::model::event::Span;
use crate::model::table::TableColumn;

/// The values of one row. The buffers are used again for the next row.
#[derive(Default)]
pub struct TextRow {
    pub bytes: Vec<u8>,
    /// Where each value is in `bytes`.
    pub spans: Vec<Span>,
}

impl TextRow {
    /// SQL that selects `columns` as text.
    ///
    /// `format` calls the type's output function, as pgoutput does. A cast to text would not do: it
    /// spells a boolean differently, and trims a `char(n)`. Nor would IS NULL, which is also true of a
    /// composite value whose fields are all NULL.
    pub fn select_list(columns: &[TableColumn]) -> String {
        let as_text = |column: &TableColumn| {
            let name = escape_identifier(&column.name);
            format!(
                "CASE pg_catalog.num_nulls({name}) WHEN 0 THEN pg_catalog.format('%s', {name}) END"
            )
        };
        columns.iter().map(as_text).collect::<Vec<_>>().join(", ")
    }

    /// Takes the first `count` values of `row`.
    pub fn read(&mut self, row: &Row, count: usize) -> Result<(), PgError> {
        self.bytes.clear();
        self.spans.clear();
        for column in 0..count {
            let span = row.try_get::<_, Option<RawText>>(column)?.map(|RawText(value)| {
                self.bytes.extend_from_slice(value);
                self.bytes.len() - value.len()..self.bytes.len()
            });
            self.spans.push(span);
        }
        Ok(())
    }
}

/// Text as Postgres sends it, even if the database holds bytes that are not valid UTF-8.
struct RawText<'a>(&'a [u8]);

impl<'a> FromSql<'a> for RawText<'a> {
    fn from_sql(_: &Type, raw: &'a [u8]) -> Result<Self, Box<dyn Error + Sync + Send>> {
        Ok(Self(raw))
    }

    accepts!(TEXT);
}
