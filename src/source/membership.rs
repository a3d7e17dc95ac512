//! Decides whether a row that names another relation is really a row of the outbox.
//!
//! walpost needs `publish_via_partition_root`, with which every row names the outbox itself. But a
//! slot that walpost has adopted may hold a backlog from before that option was switched on, and
//! those rows name partitions. The stream does not say whether a relation was a partition, so this
//! module decides by the catalog and by the relation's name. "The switch" below is the change that
//! turned the option on.
//!
//! # Why it is safe
//!
//! An event must get the same position each time its transaction is streamed, even though the
//! catalog can change in between. So in a transaction from before the switch, every row that has
//! the outbox's columns takes an ordinal, whether or not it is sent. The switch can be found for as
//! long as it matters, because a slot's `catalog_xmin` stays below it while the slot holds such a
//! transaction.

use super::pgoutput::Relation;
use crate::model::event::Lsn;
use crate::model::table::Table;

/// What the catalog said about the other relations when the stream began.
#[derive(Clone, Debug, Default)]
pub struct RelatedTables {
    /// The end of the WAL when the catalog was read.
    pub backlog_end: Lsn,
    /// `None` if the slot holds no transaction from before the switch.
    pub switch: Option<ViaRootSwitch>,
    pub similar_tables: Vec<SimilarTable>,
}

/// The last change of the publication, which is taken to have turned on
/// `publish_via_partition_root`.
#[derive(Clone, Debug)]
pub struct ViaRootSwitch {
    pub xid: u32,
    /// No transaction from before the switch commits after this time, in microseconds since 2000.
    /// The limit keeps `xid` from matching again after transaction ids have wrapped around.
    pub over_at: i64,
    /// The outbox is the publication's only table.
    pub is_alone: bool,
    /// The outbox's partitions that were attached before the switch.
    pub old_partitions: Vec<u32>,
}

/// Another table that has most of the outbox's columns.
#[derive(Clone, Debug)]
pub struct SimilarTable {
    pub oid: u32,
    pub sql_name: String,
    /// The table has been attached or detached since it was created. Otherwise it cannot be a
    /// former partition of the outbox.
    pub has_changed_parent: bool,
    /// The table is published and has the outbox's columns, but no pipeline is known to read it. It
    /// is not a known partition, a template of pg_partman or another pipeline's outbox.
    pub has_no_pipeline: bool,
}

/// The fields of a transaction's Begin message.
#[derive(Clone, Copy, Debug, Default)]
pub struct Transaction {
    pub xid: u32,
    pub commit: Lsn,
    pub committed_at: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RelationKind {
    Outbox,
    /// The catalog lists it as a partition of the outbox.
    Partition,
    /// It has most of the outbox's columns, and has been detached or dropped.
    MaybeFormerPartition {
        has_partition_name: bool,
    },
    /// It has most of the outbox's columns, and was never its partition.
    NeverPartition,
    Unrelated,
}

/// What a row is to the pipeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Membership {
    Event,
    /// The row is not an event, but takes an ordinal.
    OrdinalOnly,
    None,
}

impl ViaRootSwitch {
    fn is_at_or_after(&self, transaction: Transaction) -> bool {
        self.xid.wrapping_sub(transaction.xid).cast_signed() >= 0
    }
}

impl RelatedTables {
    pub(super) fn relation_kind(&self, table: &Table, relation: &Relation<'_>) -> RelationKind {
        if relation.oid == table.oid
            || (relation.schema == table.schema && relation.name == table.name)
        {
            return RelationKind::Outbox;
        }
        if table.descendants.contains(&relation.oid) {
            return RelationKind::Partition;
        }
        // Most columns are enough, because the outbox may have gained or lost a column since.
        let larger = table.column_names().count().max(relation.columns.len());
        if 2 * shared_columns(table, relation) <= larger {
            return RelationKind::Unrelated;
        }
        match self.similar_table(relation.oid) {
            Some(SimilarTable { has_changed_parent: false, .. }) => RelationKind::NeverPartition,
            _ => RelationKind::MaybeFormerPartition {
                has_partition_name: has_partition_name(table, relation),
            },
        }
    }

    /// The switch, if the transaction may have been open before it was committed.
    pub(super) fn overlapping_switch(&self, transaction: Transaction) -> Option<&ViaRootSwitch> {
        self.switch.as_ref().filter(|switch| transaction.committed_at < switch.over_at)
    }

    /// Decides about a row that names relation `oid`. A transaction with a later id than the switch
    /// may still have written before the switch committed, so its row counts as an event if nothing
    /// else explains it.
    pub(super) fn membership(
        &self,
        oid: u32,
        relation_kind: RelationKind,
        transaction: Transaction,
    ) -> Membership {
        let Some(switch) = self.overlapping_switch(transaction) else {
            return if relation_kind == RelationKind::Outbox {
                Membership::Event
            } else {
                Membership::None
            };
        };
        let is_earlier = switch.is_at_or_after(transaction);
        let is_event = match relation_kind {
            RelationKind::Outbox => true,
            // If neither holds, the row was written before its table became a partition.
            RelationKind::Partition => is_earlier || switch.old_partitions.contains(&oid),
            RelationKind::MaybeFormerPartition { has_partition_name } => {
                transaction.commit < self.backlog_end
                    && (switch.is_alone || (is_earlier && has_partition_name))
            }
            RelationKind::NeverPartition => false,
            RelationKind::Unrelated => return Membership::None,
        };
        match (is_event, is_earlier) {
            (true, _) => Membership::Event,
            (false, true) => Membership::OrdinalOnly,
            (false, false) => Membership::None,
        }
    }

    /// Whether the relation looks like another outbox, created after the catalog was read.
    pub(super) fn is_new_outbox(&self, table: &Table, relation: &Relation<'_>) -> bool {
        let smaller = table.column_names().count().min(relation.columns.len());
        self.similar_table(relation.oid).is_none()
            && !has_partition_name(table, relation)
            && shared_columns(table, relation) == smaller
    }

    fn similar_table(&self, oid: u32) -> Option<&SimilarTable> {
        self.similar_tables.iter().find(|similar_table| similar_table.oid == oid)
    }
}

fn shared_columns(table: &Table, relation: &Relation<'_>) -> usize {
    let is_shared = |name: &&str| relation.columns.iter().any(|column| column.name == *name);
    table.column_names().filter(is_shared).count()
}

/// Matches `outbox_default`, `outbox_p20260131`, `outbox_2026_01`, `outbox_y2026m01` and the like.
fn has_partition_name(table: &Table, relation: &Relation<'_>) -> bool {
    let suffix = relation.name.strip_prefix(&table.name).and_then(|rest| rest.strip_prefix('_'));
    relation.schema == table.schema
        && suffix.is_some_and(|suffix| {
            let dated = suffix.bytes().all(|b| b.is_ascii_digit() || b"_pyqmwdh".contains(&b));
            suffix == "default" || (dated && suffix.bytes().any(|b| b.is_ascii_digit()))
        })
}
