//! Maps rows that are read back from the table to events, with the same mapping as the stream uses.

use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::binding::{Binder, Binding};
use super::layout::Layout;
use super::layout_column::LayoutColumn;
use super::mapping::RowValues;
use super::membership::RelationKind;
use super::pgoutput::{Column, Relation};
use super::template::Part;
use crate::model::column_type::Types;
use crate::model::error::Result;
use crate::model::event::{Event, Position, Span};
use crate::model::header;
use crate::model::table::{Table, TableColumn};

/// How a query can select rows by their topic, key or id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selectable {
    /// This SQL expression gives the value.
    BySql(String),
    /// The value is inside another value or may be redirected, so it is known only once the row is mapped.
    AfterMapping,
    /// The table has no column for the value.
    Absent,
}

pub struct StoredRows {
    binding: Binding,
    /// The columns that a query must select first, in this order.
    pub columns: Vec<TableColumn>,
    pub topic: Selectable,
    pub key: Selectable,
    pub id: Selectable,
}

impl StoredRows {
    pub fn new(layout: &Layout, table: &Table) -> Result<Self> {
        layout.check(table)?;
        let find = |column: &LayoutColumn| table.column(&column.name).map(|(_, column)| column);
        let columns: Vec<_> = layout.columns().filter_map(find).cloned().collect();
        let relation = Relation {
            oid: table.oid,
            schema: &table.schema,
            name: &table.name,
            columns: columns
                .iter()
                .map(|c| Column { name: &c.name, type_oid: c.type_oid, modifier: c.modifier })
                .collect(),
        };
        let types = &Types(columns.iter().map(|column| (column.type_oid, column.kind)).collect());
        let binder =
            Binder { table, relation: &relation, relation_kind: RelationKind::Outbox, types };
        let quoted =
            |column: &LayoutColumn| find(column).map(|column| escape_identifier(&column.name));
        let selectable = |column: &Option<LayoutColumn>, is_inside| match is_inside {
            true => Selectable::AfterMapping,
            false => column.as_ref().and_then(quoted).map_or(Selectable::Absent, Selectable::BySql),
        };
        let part = |part: &Part| match part {
            Part::Text(text) => Some(escape_literal(text)),
            Part::Schema => Some(escape_literal(&table.schema)),
            Part::Table => Some(escape_literal(&table.name)),
            Part::Value(value) if value.path.is_empty() => quoted(&value.column),
            Part::Value(_) | Part::Topic => None,
        };
        let is_changed = layout.style.topic_rewrite.is_some() || !layout.style.redirects.is_empty();
        let parts: Option<Vec<_>> = layout.topic.0.iter().map(part).collect();
        let has_key_column = layout.style.key_header.is_none() && layout.key_template.is_none();
        let prefix = escape_literal(&layout.style.topic_prefix);
        Ok(Self {
            binding: binder.bind(layout)?,
            topic: match parts.filter(|parts| !parts.is_empty() && !is_changed) {
                Some(parts) => Selectable::BySql(format!("concat({prefix}, {})", parts.join(", "))),
                None => Selectable::AfterMapping,
            },
            key: selectable(&layout.key, !has_key_column),
            id: selectable(&layout.id, layout.style.has_envelope),
            columns,
        })
    }

    /// [`Self::columns`] as a SELECT list.
    pub fn select_list(&self) -> String {
        self.columns
            .iter()
            .map(|column| escape_identifier(&column.name))
            .collect::<Vec<_>>()
            .join(", ")
    }

    /// Whether the column at `index` gives the event its topic, id, key, version or partition, rather than
    /// only its payload or headers.
    pub fn names_event(&self, index: usize) -> bool {
        let Binding { topic, id, version, partition, payload, style, .. } = &self.binding;
        let others = [*id, *version, *partition, style.has_envelope.then_some(*payload)];
        let mut fields =
            topic.fields().chain(others.into_iter().flatten()).chain(self.binding.key_fields());
        fields.any(|field| field.index == index)
    }

    /// `spans` says where each column's value is in `text`.
    pub fn map(&self, text: &[u8], spans: &[Span], event: &mut Event) -> Result<()> {
        event.reset(Position::default());
        RowValues { text, spans, binding: &self.binding }.map(event)?;
        // The row's own headers may have a position, forwarded from another record. In the stream the true
        // position follows it and wins. Here there is none, and consumers would believe the row's.
        event.remove_header(header::POSITION);
        Ok(())
    }
}
