//! Warns when a topic's number of partitions changes, also from one attempt to the next.

use std::collections::HashMap;

use tracing::warn;

use crate::model::event::TopicInfo;

#[derive(Default)]
pub(super) struct PartitionCounts(HashMap<String, TopicInfo>);

impl PartitionCounts {
    /// Says whether the count has changed. An answer that a later one has overtaken changes nothing.
    pub fn handle_answer(&mut self, topic: &str, info: TopicInfo) -> bool {
        let known = self.0.entry(topic.into()).or_insert(info);
        if info.counted_at < known.counted_at {
            return false;
        }
        let (before, after) = (std::mem::replace(known, info).partitions, info.partitions);
        if before != after {
            warn!(
                "topic {topic:?} went from {before} to {after} partitions; consumers may see a \
                 moved key out of order"
            );
        }
        before != after
    }
}
