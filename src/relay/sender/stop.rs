//! The reasons for which a sender sends nothing more. None is ever taken back.

#[derive(Debug, Default)]
pub struct Stop {
    needs_smaller_batches: bool,
    has_rejected: bool,
    was_refused: bool,
    has_timed_out: bool,
    record_failure: Option<String>,
    producer_failure: Option<String>,
}

impl Stop {
    pub fn has_stopped(&self) -> bool {
        self.needs_smaller_batches || self.has_rejected || self.failure().is_some()
    }

    /// The next producer needs a lower `batch.size`. That alone is no failure: what is in flight can
    /// still be delivered.
    pub fn needs_smaller_batches(&self) -> bool {
        self.needs_smaller_batches
    }

    /// The broker has refused a record that was sent alone, and so the record is now rejected.
    pub fn has_rejected(&self) -> bool {
        self.has_rejected
    }

    /// The broker has answered that it did not write some records. After any other failure, nobody
    /// knows whether it did.
    pub fn was_refused(&self) -> bool {
        self.was_refused
    }

    pub fn has_timed_out(&self) -> bool {
        self.has_timed_out
    }

    /// A record's failure comes first, since it says more than the producer's failure that follows.
    pub fn failure(&self) -> Option<&str> {
        self.record_failure.as_deref().or(self.producer_failure.as_deref())
    }

    pub(super) fn has_record_failure(&self) -> bool {
        self.record_failure.is_some()
    }

    pub(super) fn note_smaller_batches(&mut self) {
        self.needs_smaller_batches = true;
    }

    pub(super) fn note_rejection(&mut self) {
        (self.has_rejected, self.was_refused) = (true, true);
    }

    pub(super) fn note_refusal(&mut self) {
        self.was_refused = true;
    }

    pub(super) fn note_timeout(&mut self) {
        self.has_timed_out = true;
    }

    pub(super) fn note_record_failure(&mut self, topic: &str, reason: &str) {
        let failure = || format!("Kafka did not take an event for topic {topic:?}: {reason}");
        self.record_failure.get_or_insert_with(failure);
    }

    pub(super) fn note_producer_failure(&mut self, reason: &str) {
        let failure = || format!("the Kafka producer failed: {reason}");
        self.producer_failure.get_or_insert_with(failure);
    }
}
