//! What goes wrong in a simulation: failures of the servers, and bugs that a test plants in walpost.

use fastrand::Rng;

#[derive(Clone, Copy, PartialEq)]
pub enum PlantedBug {
    /// Confirms what has been read, and not what has been delivered.
    EarlyConfirmation,
    /// Takes a failed record for an acknowledged one.
    IgnoredFailure,
    /// Has several batches of a partition in flight.
    PipelinedBatches,
    /// Lets the client split a batch into several requests.
    SplitBatch,
    IgnoredCheckpoint,
    /// Confirms past parked events whose write a failover could still lose.
    UnheldSlot,
    /// A new leader does not learn which keys are parked.
    ForgottenBlocks,
    /// A new leader does not learn which events were skipped or dead-lettered.
    ForgottenOutcomes,
    /// A new leader does not learn from the checkpoint which released rows are delivered.
    IgnoredRelease,
    /// A resend parks an event, and sends the later events of its key.
    UnblockedKey,
}

pub struct Faults {
    rng: Rng,
    /// One step in this many goes wrong. None does when it is 0.
    odds: u32,
}

impl Faults {
    pub fn new(rng: &mut Rng, odds: u32) -> Self {
        Self { rng: rng.fork(), odds }
    }

    pub fn can_strike(&self) -> bool {
        self.odds > 0
    }

    pub fn strikes(&mut self) -> bool {
        self.strikes_rarely(1)
    }

    /// Strikes this many times less often.
    pub fn strikes_rarely(&mut self, factor: u32) -> bool {
        self.can_strike() && self.rng.u32(..self.odds * factor) == 0
    }

    pub fn end(&mut self) {
        self.odds = 0;
    }
}
