//! The outbox table as the catalog shows it, and which relations in the stream belong to it.

use std::fmt;

use super::types::Kind;
use crate::name::Name;
use crate::pgoutput::Relation;

#[derive(Clone, Debug)]
pub struct Table {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    /// Qualified, and quoted where SQL needs it.
    pub sql_name: String,
    pub partitioned: bool,
    /// Partitions, at any depth.
    pub descendants: Vec<u32>,
    /// In the table's order. A dropped column leaves `None` in its place.
    pub columns: Vec<Option<TableColumn>>,
    pub lineage: Lineage,
}

#[derive(Clone, Debug)]
pub struct TableColumn {
    pub name: String,
    pub type_oid: u32,
    pub modifier: i32,
    pub kind: Kind,
    pub published: bool,
}

/// How to tell a partition that the backlog names, but that has since been detached or dropped.
/// The catalog no longer ties it to the outbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lineage {
    /// No such partition can be named: the publication is older than all that the slot holds.
    Certain,
    /// The outbox is alone in its publication, so its columns are proof enough.
    ByColumns,
    /// Other tables are published too, so it must also be named like a partition.
    ByColumnsAndName,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kinship {
    Itself,
    Partition,
    FormerPartition,
    /// It has the outbox's columns, and nothing else ties it to the outbox.
    Lookalike,
    Unrelated,
}

impl Table {
    pub fn column_names(&self) -> impl Iterator<Item = &str> + Clone {
        self.columns.iter().flatten().map(|column| column.name.as_str())
    }

    /// For a message about a column that is not there.
    pub(super) fn list_of_columns(&self) -> String {
        format!("Its columns are: {}.", self.column_names().collect::<Vec<_>>().join(", "))
    }

    /// The column, and its place in [`Table::columns`].
    pub fn column(&self, name: &Name) -> Option<(usize, &TableColumn)> {
        let names = self.columns.iter().map(|c| c.as_ref().map_or("", |c| c.name.as_str()));
        let place = name.find(names)?;
        Some((place, self.columns[place].as_ref()?))
    }

    pub(super) fn kinship(&self, relation: &Relation<'_>) -> Kinship {
        let same_schema = relation.schema == self.schema;
        if relation.oid == self.oid || (same_schema && relation.name == self.name) {
            return Kinship::Itself;
        }
        // Otherwise a row that names a partition was written before that was attached.
        if self.lineage != Lineage::Certain && self.descendants.contains(&relation.oid) {
            return Kinship::Partition;
        }
        let is_named_so = same_schema && self.names_a_partition(relation.name);
        match self.lineage {
            Lineage::Certain => Kinship::Unrelated,
            _ if !self.shares_most_columns(relation) => Kinship::Unrelated,
            Lineage::ByColumnsAndName if !is_named_so => Kinship::Lookalike,
            Lineage::ByColumns | Lineage::ByColumnsAndName => Kinship::FormerPartition,
        }
    }

    /// Most, not all: the outbox may have gained or lost a column since.
    fn shares_most_columns(&self, relation: &Relation<'_>) -> bool {
        let shared = |name: &&str| relation.columns.iter().any(|column| column.name == *name);
        let larger = self.column_names().count().max(relation.columns.len());
        2 * self.column_names().filter(shared).count() > larger
    }

    /// `outbox_default`, `outbox_p20260131`, `outbox_2026_01`, `outbox_y2026m01` and the like.
    fn names_a_partition(&self, name: &str) -> bool {
        let suffix = name.strip_prefix(&self.name).and_then(|rest| rest.strip_prefix('_'));
        suffix.is_some_and(|suffix| {
            let dated = suffix.bytes().all(|b| b.is_ascii_digit() || b"_pyqmwdh".contains(&b));
            suffix == "default" || (dated && suffix.bytes().any(|b| b.is_ascii_digit()))
        })
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.sql_name)
    }
}
