//! Follows the stream's descriptions of relations, and picks out the outbox's rows.

use foldhash::HashMap;
use tracing::warn;

use super::binding::{Binder, Binding};
use super::layout::Layout;
use super::mapping::Values;
use super::table::{Kinship, Table};
use super::types::Types;
use crate::error::{Error, Result};
use crate::event::{Event, Lsn, Position, Span};
use crate::parking::Flaw;
use crate::pgoutput::{Cut, Malformed, Relation, Tuple};
use crate::poison::Defect;

pub struct Capture {
    layout: Layout,
    table: Table,
    /// The outbox and its partitions; other tables cost no memory. A shape that does not fit the
    /// layout is an error only once a row has it.
    bindings: HashMap<u32, Result<Binding>>,
    types: Types,
    /// Relations that the catalog does not tie to the outbox, but that may have been its partitions.
    /// Each has a warning, until its first row.
    doubtful: HashMap<u32, Option<String>>,
    /// What commits from here on is published via the root, and names no partition.
    backlog_end: Lsn,
    values: Vec<Span>,
}

/// What an insert turned out to be.
#[derive(Debug, PartialEq)]
pub enum Row {
    OfAnotherTable,
    /// It is the outbox's, whose columns the stream has not told. Postgres 14 forgets to, when a
    /// publication of all tables starts to publish via the root.
    Undescribed,
    Event,
}

impl Capture {
    pub fn new(layout: Layout, table: Table, backlog_end: Lsn) -> Self {
        Self {
            layout,
            table,
            bindings: HashMap::default(),
            types: Types::built_in(),
            doubtful: HashMap::default(),
            backlog_end,
            values: Vec::new(),
        }
    }

    pub fn handle_type(&mut self, oid: u32, schema: &str, name: &str) {
        // pgoutput writes pg_catalog as the empty string.
        if schema.is_empty() {
            self.types.learn_domain(oid, name);
        }
    }

    pub fn handle_relation(&mut self, relation: &Relation<'_>) {
        let kinship = self.table.kinship(relation);
        let (name, table) = (format_args!("{}.{}", relation.schema, relation.name), &self.table);
        let warning = match kinship {
            Kinship::FormerPartition => Some(format!(
                "sending rows of {name}, which looks like a former partition of {table}"
            )),
            Kinship::Lookalike => Some(format!(
                "passing over rows of {name}, which has the columns of {table}: if it was a \
                 partition of it, attach it again and use walpost replay --missing"
            )),
            Kinship::Itself | Kinship::Partition | Kinship::Unrelated => None,
        };
        match warning {
            Some(_) => drop(self.doubtful.entry(relation.oid).or_insert(warning)),
            None => drop(self.doubtful.remove(&relation.oid)),
        }
        if matches!(kinship, Kinship::Unrelated | Kinship::Lookalike) {
            self.bindings.remove(&relation.oid);
            return;
        }
        let binder = Binder { table: &self.table, relation, kinship, types: &self.types };
        self.bindings.insert(relation.oid, binder.bind(&self.layout));
    }

    /// Fills `event` from an insert. `cut` is what was not kept of a row past the limit.
    pub fn handle_insert(
        &mut self,
        relation: u32,
        tuple: Tuple<'_>,
        cut: Option<Cut>,
        position: Position,
        event: &mut Event,
    ) -> Result<Row> {
        if let Some(doubt) = self.doubtful.get_mut(&relation) {
            if position.commit >= self.backlog_end {
                return Ok(Row::OfAnotherTable);
            }
            doubt.take().inspect(|warning| warn!("{warning}"));
        }
        let binding = match self.bindings.get(&relation) {
            Some(binding) => binding.as_ref().map_err(Error::clone)?,
            None if relation == self.table.oid => return Ok(Row::Undescribed),
            None => return Ok(Row::OfAnotherTable),
        };
        let lost = match cut {
            Some(cut) => tuple.locate_around(cut, &mut self.values),
            None => tuple.locate(&mut self.values).map(|()| 0..0)?,
        };
        if cut.is_none() && self.values.len() != binding.width {
            return Err(Malformed::Cut.into());
        }
        event.reset(position);
        Values { text: tuple.0, spans: &self.values, binding }.map(event)?;
        event.add_header("walpost-position", &position.to_text());
        if let Some(cut) = cut {
            let size = tuple.0.len() + cut.missing;
            let has_topic = event.defect.as_ref().and_then(Flaw::of) != Some(Flaw::Topic);
            let has_key = binding.key_fields().all(|key| !lost.contains(&key.index));
            event.defect = Some(match has_topic && has_key {
                true => Defect::RowTooLarge(size),
                false => Defect::RowUnreadable(size),
            });
        }
        Ok(Row::Event)
    }
}
