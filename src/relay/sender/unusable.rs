//! The topics that were missing or forbidden when the stream last tried them.

use std::collections::BTreeMap;
use std::time::Instant;

use crate::model::poison::Defect;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnusableTopic {
    pub defect: Defect,
    /// When a broker last said so.
    pub seen_at: Instant,
    /// A look-up finds the topic, so only an acknowledgement shows that it is usable again.
    refuses_writes: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct UnusableTopics(BTreeMap<String, UnusableTopic>);

impl UnusableTopics {
    pub fn get(&self, topic: &str) -> Option<&UnusableTopic> {
        self.0.get(topic)
    }

    pub fn handle_absent(&mut self, topic: &str, defect: Defect, seen_at: Instant) {
        self.0.insert(topic.into(), UnusableTopic { defect, seen_at, refuses_writes: false });
    }

    pub fn handle_forbidden_write(&mut self, topic: &str, seen_at: Instant) {
        let defect = Defect::ForbiddenTopic;
        self.0.insert(topic.into(), UnusableTopic { defect, seen_at, refuses_writes: true });
    }

    pub fn handle_found(&mut self, topic: &str) {
        if self.get(topic).is_some_and(|known| !known.refuses_writes) {
            self.remove(topic);
        }
    }

    pub fn remove(&mut self, topic: &str) {
        self.0.remove(topic);
    }
}
