//! Which keys and topics have a parked queue, and from which position on. A later event of such a key
//! or topic must join the queue, or it would overtake the events in it.

use std::collections::HashMap;

use super::event::ParkedQueueId;
use crate::model::event::{Event, Position};

#[derive(Debug, Default)]
pub struct Blocks(HashMap<ParkedQueueId, Position>);

impl Blocks {
    /// Each queue comes with the position of its first event.
    pub fn new(queues: Vec<(ParkedQueueId, Position)>) -> Self {
        Self(queues.into_iter().collect())
    }

    /// These queues block every event of their key or topic, whatever its position.
    pub fn from_start(queues: impl IntoIterator<Item = ParkedQueueId>) -> Self {
        Self(queues.into_iter().map(|queue| (queue, Position::default())).collect())
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn has(&self, queue: ParkedQueueId) -> bool {
        self.0.contains_key(&queue)
    }

    /// The queue that blocks this event. An event from before its queue's first one is streaming for
    /// the second time, and is sent as it was the first time.
    pub fn blocking(&self, event: &Event) -> Option<ParkedQueueId> {
        if self.0.is_empty() {
            return None;
        }
        let blocks = |queue: &_| self.0.get(queue).is_some_and(|&since| since <= event.position);
        let key = Some(ParkedQueueId::of_key(event)).filter(blocks);
        key.or_else(|| Some(ParkedQueueId::of_topic(&event.topic)).filter(blocks))
    }

    /// All parked events of a key are in one queue, which is what keeps them in order. That is the key's
    /// own queue as soon as one of them is at fault, and otherwise its topic's.
    pub fn queue_for(&self, event: &Event, is_at_fault: bool) -> ParkedQueueId {
        let key = ParkedQueueId::of_key(event);
        if is_at_fault || self.has(key) { key } else { ParkedQueueId::of_topic(&event.topic) }
    }

    /// Says whether the event's key must now move out of its topic's queue, into its own.
    pub fn add(&mut self, queue: ParkedQueueId, event: &Event) -> bool {
        let splits = !self.has(queue) && self.has(ParkedQueueId::of_topic(&event.topic));
        let since = self.0.entry(queue).or_insert(event.position);
        *since = event.position.min(*since);
        splits
    }

    pub fn add_from_start(&mut self, queue: ParkedQueueId) {
        self.0.insert(queue, Position::default());
    }

    pub fn remove(&mut self, queue: ParkedQueueId) {
        self.0.remove(&queue);
    }
}
