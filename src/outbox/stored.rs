//! Maps rows that are read back from the table, just as the stream's are mapped.

use std::collections::HashSet;

use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::binding::{Binder, Binding};
use super::layout::{Layout, Part, Source};
use super::mapping::Values;
use super::table::{Kinship, Table, TableColumn};
use crate::error::Result;
use crate::event::{Event, Position, Span};
use crate::pgoutput::{Column, Relation};

pub struct StoredRows {
    binding: Binding,
    /// What a query must select first, in this order.
    pub columns: Vec<TableColumn>,
    /// SQL for a row's topic, and for its key and id if it has them.
    pub topic: String,
    pub key: Option<String>,
    pub id: Option<String>,
}

impl StoredRows {
    pub fn new(layout: &Layout, table: &Table, bytea_types: &HashSet<u32>) -> Result<Self> {
        layout.check(table)?;
        let find = |source: &Source| table.column(&source.column).map(|(_, column)| column);
        let columns: Vec<_> = layout.sources().filter_map(find).cloned().collect();
        let relation = Relation {
            oid: table.oid,
            schema: &table.schema,
            name: &table.name,
            columns: columns
                .iter()
                .map(|c| Column { name: &c.name, type_oid: c.type_oid })
                .collect(),
        };
        let binder = Binder { table, relation: &relation, kinship: Kinship::Itself, bytea_types };
        let quoted = |source: &Source| find(source).map(|column| escape_identifier(&column.name));
        let part = |part: &Part<Source>| match part {
            Part::Text(text) => Some(escape_literal(text)),
            Part::Column(source) => quoted(source),
        };
        Ok(Self {
            binding: binder.bind(layout)?,
            topic: format!(
                "concat({})",
                layout.topic.0.iter().filter_map(part).collect::<Vec<_>>().join(", ")
            ),
            key: layout.key.as_ref().and_then(quoted),
            id: layout.id.as_ref().and_then(quoted),
            columns,
        })
    }

    /// `spans` are the values' places in `text`.
    pub fn map(&self, text: &[u8], spans: &[Span], event: &mut Event) -> Result<()> {
        event.reset(Position::default());
        Ok(Values { text, spans }.map(&self.binding, event)?)
    }
}
