//! Follows the stream's descriptions of relations, and picks out the outbox's rows.

use std::collections::{HashMap, HashSet};

use tracing::warn;

use super::binding::{Binder, Binding};
use super::layout::Layout;
use super::mapping::Values;
use super::table::{Kinship, Table};
use crate::error::{Error, Result};
use crate::event::{Defect, Event, Position, Span};
use crate::pgoutput::{Malformed, Relation, Tuple};

const BYTEA: u32 = 17;

pub struct Capture {
    layout: Layout,
    table: Table,
    /// The outbox and its partitions; other tables cost no memory. A shape that does not fit the
    /// layout is an error only once a row has it.
    bindings: HashMap<u32, Result<Binding>>,
    bytea_types: HashSet<u32>,
    unannounced_former_partitions: HashSet<u32>,
    values: Vec<Span>,
}

/// What an insert turned out to be.
#[derive(Debug, PartialEq)]
pub enum Row {
    OfAnotherTable,
    Event,
    /// The event is filled in as far as it could be, to name it.
    Defective(Defect),
}

impl Capture {
    pub fn new(layout: Layout, table: Table) -> Self {
        Self {
            layout,
            table,
            bindings: HashMap::new(),
            bytea_types: HashSet::from([BYTEA]),
            unannounced_former_partitions: HashSet::new(),
            values: Vec::new(),
        }
    }

    pub fn handle_type(&mut self, oid: u32, schema: &str, name: &str) {
        // pgoutput writes pg_catalog as the empty string.
        if schema.is_empty() && name == "bytea" {
            self.bytea_types.insert(oid);
        }
    }

    pub fn handle_relation(&mut self, relation: &Relation<'_>) {
        let kinship = self.table.kinship(relation);
        match kinship {
            Kinship::Unrelated => {
                self.bindings.remove(&relation.oid);
                return;
            }
            Kinship::FormerPartition => {
                self.unannounced_former_partitions.insert(relation.oid);
            }
            Kinship::Itself | Kinship::Partition => {}
        }
        let binder =
            Binder { table: &self.table, relation, kinship, bytea_types: &self.bytea_types };
        self.bindings.insert(relation.oid, binder.bind(&self.layout));
    }

    /// Fills `event` from an insert. `cut_from` is the full size of a row of which only the
    /// beginning was kept.
    pub fn handle_insert(
        &mut self,
        relation: u32,
        tuple: Tuple<'_>,
        cut_from: Option<usize>,
        position: Position,
        event: &mut Event,
    ) -> Result<Row> {
        let Some(binding) = self.bindings.get(&relation) else {
            return Ok(Row::OfAnotherTable);
        };
        let binding = binding.as_ref().map_err(Error::clone)?;
        let former = &mut self.unannounced_former_partitions;
        if !former.is_empty() && former.remove(&relation) {
            warn!(relation, "sending rows of what looks like a former partition of {}", self.table);
        }
        let located = tuple.locate(&mut self.values);
        if cut_from.is_none() {
            located?;
            if self.values.len() != binding.width {
                return Err(Malformed::Cut.into());
            }
        }
        event.reset(position);
        let mapped = Values { text: tuple.0, spans: &self.values }.map(binding, event)?;
        Ok(cut_from.map(Defect::RowTooLarge).or(mapped).map_or(Row::Event, Row::Defective))
    }
}
