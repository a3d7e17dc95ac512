//! What reading a topic has shown about its retention and compaction. This decides whether an event
//! without a record is really missing, or may have been delivered and then removed by Kafka.

use super::digest::RowDigest;
use super::status::DeliveryStatus;
use crate::kafka::{PartitionRange, TopicRange};

/// How far the clocks of Postgres and of a producer may differ, in milliseconds.
pub(super) const MAX_CLOCK_SKEW: i64 = 60_000;

#[derive(Debug)]
pub(super) enum TopicScan {
    /// Kafka has no such topic, or the topic was not read.
    Absent,
    Forbidden,
    Read(TopicRange),
}

impl TopicScan {
    /// The partition that the row's key maps to, or all partitions if the row has no key.
    fn partitions_of<'a>(range: &'a TopicRange, row: &RowDigest) -> &'a [PartitionRange] {
        let all = &range.partitions;
        row.partition_hash.map_or(&all[..], |hash| &all[hash as usize % all.len()..][..1])
    }

    /// Whether retention may have deleted a record of the row. If the row's partition has no record
    /// as old as the row, the partition may have been added later. The record would then be in
    /// another partition, so all of them are checked.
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
                .all(|partition| partition.starts_at_zero || reaches_back(partition))
    }

    pub fn is_compacted(&self) -> bool {
        matches!(self, Self::Read(TopicRange { is_compacted: true, .. }))
    }

    pub fn may_be_compacted(&self) -> bool {
        matches!(self, Self::Read(TopicRange { delete_retention: Some(_), .. }))
    }

    /// The status of a row that should have been delivered, but has no record. `may_be_followed`
    /// says that Kafka may have a later record of the same key.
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
        // An old record can be compacted away even if no later record of its key is left: a
        // tombstone removes the key's records, and is later removed itself.
        let may_be_compacted = range.delete_retention.is_some_and(|life| {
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
