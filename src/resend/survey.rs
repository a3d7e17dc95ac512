//! What a topic's having no record of an event proves.

use super::facts::RowDigest;
use super::status::DeliveryStatus;
use crate::kafka::{PartitionRange, TopicRange};

/// How far the clocks of Postgres and of a producer may differ, in milliseconds.
pub(super) const MAX_CLOCK_SKEW: i64 = 60_000;

#[derive(Debug)]
pub(super) enum Survey {
    /// Kafka has no such topic, or was not asked.
    Absent,
    Forbidden,
    Read(TopicRange),
}

impl Survey {
    /// The partition that the row's key goes to, or each that the row could be in.
    fn partitions_of<'a>(range: &'a TopicRange, row: &RowDigest) -> &'a [PartitionRange] {
        let all = &range.partitions;
        row.partition_hash.map_or(&all[..], |hash| &all[hash as usize % all.len()..][..1])
    }

    /// Whether retention may have cut off a record of the row. A partition that is younger than the
    /// row may have been added since, and then the record went to another.
    pub fn may_have_expired(&self, row: &RowDigest) -> bool {
        let Self::Read(range) = self else { return false };
        let reaches_back = |partition: &PartitionRange| {
            partition
                .kept_since
                .zip(row.time)
                .is_some_and(|(since, time)| since < time - MAX_CLOCK_SKEW)
        };
        !Self::partitions_of(range, row).iter().all(reaches_back)
            && !range
                .partitions
                .iter()
                .all(|partition| partition.is_whole || reaches_back(partition))
    }

    pub fn is_compacted(&self) -> bool {
        matches!(self, Self::Read(TopicRange { is_compacted: true, .. }))
    }

    pub fn may_be_compacted(&self) -> bool {
        matches!(self, Self::Read(TopicRange { tombstone_life: Some(_), .. }))
    }

    /// A forecast for an unreadable row, if the transaction that hides its partition's end is aborted.
    pub fn explain_once_visible(&self, row: &RowDigest) -> DeliveryStatus {
        if self.may_have_expired(row) || self.may_be_compacted() {
            DeliveryStatus::MayBeRemoved
        } else {
            DeliveryStatus::Missing
        }
    }

    /// Of a row that is due and has no record. `may_be_followed` by a record of its key that Kafka has.
    pub fn explain_absence(
        &self,
        row: &RowDigest,
        may_be_followed: bool,
        now: i64,
    ) -> DeliveryStatus {
        let range = match self {
            Self::Absent => return DeliveryStatus::Missing,
            Self::Forbidden => return DeliveryStatus::Unreadable,
            Self::Read(range) => range,
        };
        // A tombstone takes its key's records with it, and then goes itself.
        let may_be_compacted = range.tombstone_life.is_some_and(|life| {
            let is_old = row.time.is_none_or(|time| {
                i128::from(now - time + MAX_CLOCK_SKEW) > life.as_millis() as i128
            });
            let has_hole = |partition: &PartitionRange| {
                partition
                    .holes_until
                    .is_some_and(|until| row.time.is_none_or(|time| until >= time - MAX_CLOCK_SKEW))
            };
            row.key.is_some()
                && (may_be_followed || is_old)
                && range.partitions.iter().any(has_hole)
        });
        if Self::partitions_of(range, row).iter().any(|partition| partition.is_hidden) {
            DeliveryStatus::Unreadable
        } else if may_be_compacted || self.may_have_expired(row) {
            DeliveryStatus::MayBeRemoved
        } else {
            DeliveryStatus::Missing
        }
    }
}
