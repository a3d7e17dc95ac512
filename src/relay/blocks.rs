//! Which keys and topics are blocked, and from where on. It knows nothing of what waits in them.

use std::collections::HashMap;

use crate::model::event::{Event, Position};
use crate::model::parking::ParkedQueueId;

#[derive(Debug)]
pub(super) struct Blocks(HashMap<ParkedQueueId, Position>);

impl Blocks {
    pub fn new(units: Vec<(ParkedQueueId, Position)>) -> Self {
        Self(units.into_iter().collect())
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, unit: ParkedQueueId) -> bool {
        self.0.contains_key(&unit)
    }

    /// An event from before the block is one that streams again, and is sent as it was then.
    pub fn holds(&self, event: &Event) -> bool {
        let blocks = |unit| self.0.get(&unit).is_some_and(|&since| since <= event.position);
        !self.is_empty()
            && (blocks(ParkedQueueId::of_key(event))
                || blocks(ParkedQueueId::of_topic(&event.topic)))
    }

    /// All parked events of a key are in one unit, which is what keeps them in order. That is its
    /// own as soon as one of them is at fault, and otherwise its topic's.
    pub fn unit_for(&self, event: &Event, is_at_fault: bool) -> ParkedQueueId {
        let key = ParkedQueueId::of_key(event);
        if is_at_fault || self.has(key) { key } else { ParkedQueueId::of_topic(&event.topic) }
    }

    /// Says whether the event's key must now leave its topic's unit.
    pub fn add(&mut self, unit: ParkedQueueId, event: &Event) -> bool {
        let splits = !self.has(unit) && self.has(ParkedQueueId::of_topic(&event.topic));
        let since = self.0.entry(unit).or_insert(event.position);
        *since = event.position.min(*since);
        splits
    }

    pub fn remove(&mut self, unit: ParkedQueueId) {
        self.0.remove(&unit);
    }
}
