//! What has become of an event, as a comparison of its row with Kafka finds it.

use borsh::{BorshDeserialize, BorshSerialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub enum DeliveryStatus {
    /// Kafka has a record that matches the row.
    Delivered,
    /// Kafka has the event only because it was sent from the table afterwards.
    Repaired,
    /// Kafka should have the event, and does not.
    Missing,
    /// Kafka has a record with the event's id, but with another key, value or headers.
    Changed,
    /// A later event of the same key reached Kafka first.
    OutOfOrder,
    Parked,
    Skipped,
    DeadLettered,
    /// An operator replaced the event's payload while it was parked.
    Replaced,
    /// The stream may not have reached the event yet.
    OnItsWay,
    /// Kafka does not have the event, but retention or compaction may have removed it.
    MayBeRemoved,
    /// An ACL forbids reading the topic, or an open Kafka transaction hides the end of the
    /// partition.
    Unreadable,
    /// The row has no event id, so its record cannot be found.
    NoId,
}

impl DeliveryStatus {
    pub fn is_problem(self) -> bool {
        matches!(self, Self::Missing | Self::Changed | Self::OutOfOrder)
    }

    /// The event was skipped, replaced or dead-lettered, so Kafka is not meant to have it as it is.
    pub fn has_outcome(self) -> bool {
        matches!(self, Self::Skipped | Self::Replaced | Self::DeadLettered)
    }

    /// The comparison could not tell whether the event was delivered.
    pub fn is_unchecked(self) -> bool {
        matches!(self, Self::OnItsWay | Self::MayBeRemoved | Self::Unreadable | Self::NoId)
    }
}
