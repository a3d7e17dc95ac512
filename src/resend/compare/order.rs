//! Checks for `verify` that each key's events first appear in Kafka in the right order.
//!
//! The records are read as a consumer would get them. An event was overtaken if an earlier record
//! of its key has a higher position or a higher version.

use borsh::{BorshDeserialize, BorshSerialize};

use super::digest::{OrderInKey, RecordOrigin};

/// The offset of a later event's record that came first, and what shows that the event is later:
/// its "position" or its "version".
pub type Overtaker = (i64, &'static str);

/// An event's first record. These sort by key and partition, and then by offset.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub struct FirstRecord {
    pub key: u64,
    pub partition: u32,
    pub offset: i64,
    pub origin: RecordOrigin,
    pub order: OrderInKey,
    pub copies: u32,
    /// Retention or compaction may have removed an earlier copy of this record.
    pub may_be_a_repeat: bool,
}

/// The highest position and the highest version seen so far, for one key in one partition.
#[derive(Default)]
pub struct OrderCheck {
    key_and_partition: (u64, u32),
    by_position: Option<FirstRecord>,
    by_version: Option<FirstRecord>,
}

impl OrderCheck {
    /// Call it with every first record, in sorted order.
    pub fn find_overtaker(&mut self, record: FirstRecord) -> Option<Overtaker> {
        let key_and_partition = (record.key, record.partition);
        if self.key_and_partition != key_and_partition {
            *self = Self { key_and_partition, ..Self::default() };
        }
        let (origin, version) = (record.origin, record.order.version());
        let is_streamed = matches!(origin, RecordOrigin::Stream(..));
        let by_position = self.by_position.filter(|highest| is_streamed && highest.origin > origin);
        let by_version = self
            .by_version
            .filter(|highest| version.is_some() && highest.order.version() > version);
        if is_streamed && by_position.is_none() {
            self.by_position = Some(record);
        }
        if version.is_some() && by_version.is_none() {
            self.by_version = Some(record);
        }
        // A restart can write versions 6, 7, 6, 7. If Kafka then removes the first 6, it looks as
        // if 7 had overtaken 6. So a repeated record proves nothing where records may be removed.
        let is_proof =
            |(earlier, _): &(FirstRecord, _)| earlier.copies == 1 || !record.may_be_a_repeat;
        let overtakers = [by_position.zip(Some("position")), by_version.zip(Some("version"))];
        overtakers.into_iter().flatten().find(is_proof).map(|(earlier, by)| (earlier.offset, by))
    }
}
