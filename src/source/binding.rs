//! Finds the layout's columns in a relation, once, so that each row can be read by index.
//!
//! The stream describes a relation as it was when the row was written, which may be before or after
//! walpost read the catalog. A column is looked up by name. If the name is not there, the column
//! was added later, dropped or renamed. Columns never change their order, so its neighbours show
//! which of these happened. If they do not show it for certain, the stream stops with an error.

use tracing::warn;

use super::cloud_events::CloudEvents;
use super::column_check;
use super::filling::BoundTemplate;
use super::layout::{Layout, Style};
use super::layout_column::{LayoutColumn, NamedColumn};
use super::membership::RelationKind;
use super::pgoutput::{Column, Relation};
use super::row::Field;
use super::template::Template;
use super::value::Format;
use crate::model::column_type::{Kind, Types};
use crate::model::encoding::RecordPart;
use crate::model::error::{Error, Result};
use crate::model::table::{Table, TableColumn};

/// A layout in which each column is resolved to a [`Field`].
#[derive(Debug)]
pub(super) struct Binding {
    /// The number of columns in the relation.
    pub width: usize,
    pub topic: BoundTemplate,
    pub payload: Field,
    pub id: Option<Field>,
    pub key: Option<Field>,
    pub key_template: Option<BoundTemplate>,
    pub headers: Option<Field>,
    pub version: Option<Field>,
    pub partition: Option<Field>,
    pub timestamp: Option<Field>,
    pub header_columns: Vec<(String, Option<Field>)>,
    pub header_templates: Vec<(String, BoundTemplate)>,
    pub value_members: Vec<(String, Option<Field>)>,
    pub cloud_events: Option<CloudEvents<Option<Field>>>,
    /// For each encoded part whose schema depends on the row: the templates of its subject and its message.
    pub subjects: Vec<(RecordPart, Vec<BoundTemplate>)>,
    pub style: Style,
}

impl Binding {
    /// The format for this relation's type of payload.
    pub fn payload_format(&self) -> Format {
        let Style { payload_format, keeps_bytea, .. } = self.style;
        let is_kept =
            keeps_bytea && self.payload.kind == Kind::Bytes && self.value_members.is_empty();
        if is_kept && payload_format.is_connect_json() { Format::Text } else { payload_format }
    }

    /// The columns that an event's key may come from.
    pub fn key_fields(&self) -> impl Iterator<Item = Field> {
        let name = self.style.key_header.as_ref();
        let named = self.header_columns.iter().filter(move |(known, _)| Some(known) == name);
        let templates = self.header_templates.iter().filter(move |(known, _)| Some(known) == name);
        let templates = templates.map(|(_, template)| template).chain(&self.key_template);
        (named.map(|(_, field)| *field).chain([self.key, name.and(self.headers)]).flatten())
            .chain(templates.flat_map(BoundTemplate::fields))
    }
}

pub(super) struct Binder<'a> {
    pub table: &'a Table,
    pub relation: &'a Relation<'a>,
    pub relation_kind: RelationKind,
    pub types: &'a Types,
}

impl Binder<'_> {
    pub fn bind(&self, layout: &Layout) -> Result<Binding> {
        let optional =
            |wanted: &Option<LayoutColumn>| wanted.as_ref().map_or(Ok(None), |s| self.field(s));
        let template = |template| self.template(template, |it| self.field(it));
        let named = |columns: &[NamedColumn]| {
            let fields = columns.iter().map(|it| Ok((it.name.clone(), self.field(&it.column)?)));
            fields.collect::<Result<Vec<_>>>()
        };
        let header_templates = (layout.header_templates.iter())
            .map(|header| Ok((header.name.clone(), template(&header.value)?)));
        let cloud_events = layout.cloud_events.as_ref().map(|it| {
            let (event_type, time) = (optional(&it.event_type)?, optional(&it.time)?);
            Ok::<_, Error>(CloudEvents { source: it.source.clone(), event_type, time })
        });
        let by_row = layout.encoded_parts().filter(|(_, _, it)| it.fixed_pattern().is_none());
        let subjects = by_row
            .map(|(part, _, it)| Ok((part, it.templates().map(template).collect::<Result<_>>()?)));
        Ok(Binding {
            width: self.relation.columns.len(),
            topic: self.template(&layout.topic, |it| self.required_field(it).map(Some))?,
            payload: self.required_field(&layout.payload)?,
            id: optional(&layout.id)?,
            key: optional(&layout.key)?,
            key_template: layout.key_template.as_ref().map(template).transpose()?,
            headers: optional(&layout.headers)?,
            version: optional(&layout.version)?,
            partition: optional(&layout.partition)?,
            timestamp: optional(&layout.timestamp)?,
            header_columns: named(&layout.header_columns)?,
            header_templates: header_templates.collect::<Result<_>>()?,
            value_members: named(&layout.value_members)?,
            cloud_events: cloud_events.transpose()?,
            subjects: subjects.collect::<Result<_>>()?,
            style: layout.style.clone(),
        })
    }

    /// A row of the outbox has the names that the outbox had when the row was written. A partition has other names.
    fn template(
        &self,
        template: &Template,
        find: impl Fn(&LayoutColumn) -> Result<Option<Field>>,
    ) -> Result<BoundTemplate> {
        let names = match self.relation_kind {
            RelationKind::Outbox => (self.relation.schema, self.relation.name),
            _ => (&*self.table.schema, &*self.table.name),
        };
        BoundTemplate::new(template, names, |value| find(&value.column))
    }

    fn required_field(&self, wanted: &LayoutColumn) -> Result<Field> {
        self.field(wanted)?.ok_or_else(|| self.not_found(wanted))
    }

    /// Returns `None` if the relation's rows were written without the column.
    fn field(&self, wanted: &LayoutColumn) -> Result<Option<Field>> {
        let names = self.relation.columns.iter().map(|column| column.name);
        let index = match (wanted.name.find(names), self.table.column(&wanted.name)) {
            (Some(index), _) => Some(index),
            (None, Some((table_index, _))) => self.find_renamed(wanted, table_index)?,
            (None, None) => None,
        };
        let Some(index) = index else {
            if self.table.column(&wanted.name).is_some() {
                let LayoutColumn { name, flag, .. } = wanted;
                warn!(
                    "some rows of {} are written without its column {name}, so their records lack what {flag} gives",
                    self.table
                );
            }
            return Ok(None);
        };
        let Column { type_oid, modifier, .. } = self.relation.columns[index];
        match self.types.kind(type_oid) {
            Kind::Reference => Err(column_check::references_in_stream(self.table, wanted)),
            kind => Ok(Some(Field { index, kind, modifier })),
        }
    }

    fn index_of(&self, column: &Option<TableColumn>) -> Option<usize> {
        let name = &column.as_ref()?.name;
        self.relation.columns.iter().position(|other| other.name == name)
    }

    /// Looks for a column that the table has at `table_index`, and that the relation may have under
    /// another name. It takes the nearest neighbours that both have by the same name, and compares
    /// the unmatched columns between them in the table with those in the relation.
    fn find_renamed(&self, wanted: &LayoutColumn, table_index: usize) -> Result<Option<usize>> {
        let unknown = |column: &Column<'_>| self.table.column_names().all(|n| n != column.name);
        let streamed = &self.relation.columns;
        if !streamed.iter().any(unknown) {
            return Ok(None);
        }
        if self.relation_kind != RelationKind::Outbox {
            // A partition may have its columns in any order, so the neighbours prove nothing.
            return Err(self.not_found(wanted));
        }
        let columns = &self.table.columns;
        let before =
            (0..table_index).rev().find_map(|p| Some((p + 1, self.index_of(&columns[p])? + 1)));
        let (first_table_index, first_index) = before.unwrap_or((0, 0));
        let run: Vec<_> = columns[first_table_index..]
            .iter()
            .take_while(|c| self.index_of(c).is_none())
            .collect();
        let candidates = streamed[first_index..].iter().take_while(|c| unknown(c)).count();
        let aligned = run.len() == candidates || run.iter().all(|column| column.is_some());
        let offset = table_index - first_table_index;
        if candidates == 0 || (aligned && offset >= candidates) {
            return Ok(None);
        }
        let index = first_index + offset;
        let type_oid = columns[table_index].as_ref().map(|column| column.type_oid);
        if !aligned || type_oid != Some(streamed[index].type_oid) {
            return Err(self.not_found(wanted));
        }
        warn!(
            "column {} is called {:?} in some rows, and is read under that name there; \
             at the next start, {} must give the name that it has then",
            wanted.name, streamed[index].name, wanted.flag
        );
        Ok(Some(index))
    }

    fn not_found(&self, LayoutColumn { name: column, flag, .. }: &LayoutColumn) -> Error {
        let Relation { schema, name, columns, .. } = self.relation;
        let names: Vec<_> = columns.iter().map(|column| column.name).collect();
        Error::fatal(format!("rows were written to {schema}.{name} without a column {column}"))
            .note(format!("Their columns are: {}. They were not confirmed.", names.join(", ")))
            .next(format!(
                "name one of these with {flag}; if the table has lost it, add a column of that \
                 name until the rows are sent"
            ))
    }
}
