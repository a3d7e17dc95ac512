//! What has become of an event, as a comparison of its row with Kafka finds it.

use borsh::{BorshDeserialize, BorshSerialize};

/// What has become of an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub enum DeliveryStatus {
    Delivered,
    /// It is in Kafka only because it was sent from the table afterwards.
    Repaired,
    Missing,
    Changed,
    OutOfOrder,
    Parked,
    Skipped,
    DeadLettered,
    Replaced,
    OnItsWay,
    /// It is not in Kafka, whose retention or compaction may have removed it.
    MayBeRemoved,
    /// Its topic is forbidden, or an open Kafka transaction hides the end of its partition.
    Unreadable,
    NoId,
}

impl DeliveryStatus {
    pub fn is_problem(self) -> bool {
        matches!(self, Self::Missing | Self::Changed | Self::OutOfOrder)
    }

    pub fn is_unchecked(self) -> bool {
        matches!(self, Self::OnItsWay | Self::MayBeRemoved | Self::Unreadable | Self::NoId)
    }
}
