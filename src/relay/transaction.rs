//! Exactly-once: which events share a Kafka transaction, and when that is committed.
//!
//! Why it is safe: an acknowledgement counts for nothing until its transaction has committed, and
//! each transaction carries a checkpoint with the position of its last event. So the events and the
//! place to resume from appear together or not at all, and an attempt that does not know which
//! leaves it to the next, which fences this producer and reads the checkpoint.

use std::time::{Duration, Instant};

use super::ledger::Prefix;
use crate::kafka::checkpoint::Progress;
use crate::model::event::{Lsn, Position, TimedPosition};

/// A busy stream commits this often. A consumer sees nothing of a transaction before that.
const LONGEST: Duration = Duration::from_millis(100);

/// What the producer does next for its transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Send it, and give its report to [`super::Relay::handle_checkpoint_report`].
    Checkpoint(Progress),
    /// Then call [`super::Relay::handle_committed`].
    Commit,
}

/// A Postgres transaction that has spoiled a Kafka transaction. It starts one of its own, so that
/// what lies before it gets committed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Barrier {
    pub commit: Lsn,
    /// None of it is sent until this topic exists.
    pub topic: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Filling,
    /// The checkpoint has been sent.
    Closing,
    Committing,
}

#[derive(Debug)]
pub(super) struct Transaction {
    pub phase: Phase,
    /// What had been committed when it opened.
    pub base: Prefix,
    /// The commit LSN of its first event.
    pub first: Lsn,
    pub last: Position,
    last_committed_at: i64,
    pub opened_at: Instant,
    /// Postgres is too slow with the rest of its transaction.
    pub must_split: bool,
    /// It holds released events, and leaves the stream's position as it is.
    pub is_a_page: bool,
    is_due: bool,
    /// Of the Postgres transaction that `last` belongs to.
    last_bytes: usize,
}

impl Transaction {
    pub fn open(base: Prefix, first: Position, now: Instant) -> Self {
        Self {
            phase: Phase::Filling,
            base,
            first: first.commit,
            last: first,
            last_committed_at: 0,
            opened_at: now,
            must_split: false,
            is_a_page: false,
            is_due: false,
            last_bytes: 0,
        }
    }

    pub fn for_a_page(base: Prefix, now: Instant) -> Self {
        let mark = base.delivered.unwrap_or_default();
        Self {
            is_a_page: true,
            last_committed_at: mark.committed_at,
            ..Self::open(base, mark.position, now)
        }
    }

    pub fn push(&mut self, TimedPosition { position, committed_at }: TimedPosition, size: usize) {
        self.last_bytes = if position.commit == self.last.commit { self.last_bytes } else { 0 };
        self.last_bytes += size;
        (self.last, self.last_committed_at) = (position, committed_at);
    }

    pub fn mark(&self) -> TimedPosition {
        TimedPosition { position: self.last, committed_at: self.last_committed_at }
    }

    pub fn handle_time(&mut self, now: Instant) {
        self.is_due |= now >= self.opened_at + LONGEST;
    }

    pub fn wake_at(&self) -> Option<Instant> {
        (self.phase == Phase::Filling && !self.is_due).then_some(self.opened_at + LONGEST)
    }

    /// Whether to commit now would show consumers a part of a Postgres transaction.
    pub fn would_split(&self, next: Option<Position>) -> bool {
        !self.is_a_page && next.is_some_and(|next| next.commit == self.last.commit)
    }

    /// Whether the event at `next` belongs in another transaction.
    pub fn is_full(&self, next: Option<Position>, barrier: Option<Lsn>, max_buffer: usize) -> bool {
        let at_barrier = next.zip(barrier).is_some_and(|(next, barrier)| next.commit == barrier);
        self.must_split
            || self.last_bytes > max_buffer
            || (!self.would_split(next) && (self.is_due || at_barrier))
    }
}
