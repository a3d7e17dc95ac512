//! Finds the one record that is to blame when a broker refuses a whole batch.
//!
//! The records of a refused batch are sent again in small batches, and those that are refused again
//! are sent alone. Only a record that is refused alone is rejected. Each refusal ends the producer,
//! so this state is handed from one sender to the next.

use std::collections::{BTreeMap, BTreeSet};

use super::record::{Origin, RecordId};
use crate::model::event::Position;
use crate::model::poison::Defect;

/// Sending each record of a large batch alone would take thousands of round trips, so at first they
/// go this many at a time.
const SMALL_BATCH: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Isolation {
    small_batch: BTreeSet<(Origin, Position)>,
    send_alone: BTreeSet<(Origin, Position)>,
    rejections: BTreeMap<RecordId, Defect>,
}

impl Isolation {
    pub fn must_go_alone(&self, id: RecordId) -> bool {
        self.send_alone.contains(&event_of(id))
    }

    /// Whether the record may be sent while this many others are in flight.
    pub fn may_join(&self, id: RecordId, in_flight: usize) -> bool {
        in_flight < SMALL_BATCH || !self.small_batch.contains(&event_of(id))
    }

    pub fn rejection(&self, id: RecordId) -> Option<&Defect> {
        self.rejections.get(&id)
    }

    pub fn handle_acknowledged(&mut self, id: RecordId) {
        self.small_batch.remove(&event_of(id));
        self.send_alone.remove(&event_of(id));
    }

    /// The record's batch was refused while this many other records were in flight.
    pub fn handle_refused_batch(&mut self, id: RecordId, in_flight: usize) {
        if in_flight < SMALL_BATCH || !self.small_batch.insert(event_of(id)) {
            self.send_alone(id);
        }
    }

    pub fn send_alone(&mut self, id: RecordId) {
        self.send_alone.insert(event_of(id));
    }

    pub fn reject(&mut self, id: RecordId, defect: Defect) {
        self.rejections.insert(id, defect);
    }

    pub fn forget_rejections(&mut self, is_over: impl Fn(Origin, Position) -> bool) {
        self.rejections.retain(|id, _| !is_over(id.origin, id.position));
    }

    pub fn forget(&mut self, is_over: impl Fn(Origin, Position) -> bool) {
        self.small_batch.retain(|&(origin, position)| !is_over(origin, position));
        self.send_alone.retain(|&(origin, position)| !is_over(origin, position));
        self.forget_rejections(is_over);
    }
}

/// An event's dead letter may be refused for the same reason as the event, so both are isolated.
fn event_of(id: RecordId) -> (Origin, Position) {
    (id.origin, id.position)
}
