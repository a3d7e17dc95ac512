//! What a topic's having no record of an event proves.

use super::facts::{DeliveryStatus, Row};
use crate::kafka::{PartitionRange, TopicRange};

/// How far the clocks of Postgres and of a producer may differ, in milliseconds.
pub(super) const SKEW: i64 = 60_000;

#[derive(Debug)]
pub(super) enum Survey {
    /// Kafka has no such topic, or was not asked.
    Absent,
    Forbidden,
    Read(TopicRange),
}

impl Survey {
    /// The partition that the row's key goes to, or each that the row could be in.
    fn stretches<'a>(extent: &'a TopicRange, row: &Row) -> &'a [PartitionRange] {
        let all = &extent.partitions;
        row.key_hash.map_or(&all[..], |hash| &all[hash as usize % all.len()..][..1])
    }

    /// Whether retention may have cut off a record of the row. A partition that is younger than the
    /// row may have been added since, and then the record went to another.
    pub fn may_have_cut(&self, row: &Row) -> bool {
        let Self::Read(extent) = self else { return false };
        let reaches_back = |stretch: &PartitionRange| {
            stretch.kept_since.zip(row.time).is_some_and(|(since, time)| since < time - SKEW)
        };
        !Self::stretches(extent, row).iter().all(reaches_back)
            && !extent.partitions.iter().all(|stretch| stretch.is_whole || reaches_back(stretch))
    }

    pub fn is_compacted(&self) -> bool {
        matches!(self, Self::Read(TopicRange { is_compacted: true, .. }))
    }

    pub fn may_be_compacted(&self) -> bool {
        matches!(self, Self::Read(TopicRange { tombstone_life: Some(_), .. }))
    }

    /// A forecast for an unreadable row, if the transaction that hides its partition's end is aborted.
    pub fn explain_once_visible(&self, row: &Row) -> DeliveryStatus {
        if self.may_have_cut(row) || self.may_be_compacted() {
            DeliveryStatus::MayBeRemoved
        } else {
            DeliveryStatus::Missing
        }
    }

    /// Of a row that is due and has no record. `may_be_followed` by a record of its key that Kafka has.
    pub fn explain_absence(&self, row: &Row, may_be_followed: bool, now: i64) -> DeliveryStatus {
        let extent = match self {
            Self::Absent => return DeliveryStatus::Missing,
            Self::Forbidden => return DeliveryStatus::Unreadable,
            Self::Read(extent) => extent,
        };
        // A tombstone takes its key's records with it, and then goes itself.
        let may_be_compacted = extent.tombstone_life.is_some_and(|life| {
            let is_old = row
                .time
                .is_none_or(|time| i128::from(now - time + SKEW) > life.as_millis() as i128);
            let has_hole = |stretch: &PartitionRange| {
                stretch
                    .holes_until
                    .is_some_and(|until| row.time.is_none_or(|time| until >= time - SKEW))
            };
            row.key.is_some()
                && (may_be_followed || is_old)
                && extent.partitions.iter().any(has_hole)
        });
        if Self::stretches(extent, row).iter().any(|stretch| stretch.is_hidden) {
            DeliveryStatus::Unreadable
        } else if may_be_compacted || self.may_have_cut(row) {
            DeliveryStatus::MayBeRemoved
        } else {
            DeliveryStatus::Missing
        }
    }
}
