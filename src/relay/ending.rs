//! How an attempt ends, and what it hands to the next.

use super::sender::SenderResume;
use super::transactions::TransactionResume;
use crate::model::event::{Lsn, Poison, Position, TimedPosition};

/// The stream's own reasons to end an attempt. The sender has others. None is ever taken back.
#[derive(Debug, Default)]
pub(super) struct Ending {
    /// Stop at the next place where the next start would repeat nothing.
    pub should_finish: bool,
    pub must_restart: bool,
    /// Where the next attempt's stream is to begin.
    pub restart_at: Option<Lsn>,
    /// The event at which the stream halts.
    pub poison: Option<Poison>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AttemptEnd {
    /// The relay was asked to finish or has caught up, and all that it sent is delivered.
    Finished,
    /// Start the next attempt at once. It knows more: a rejected record, a batch size, or where to commit.
    Again,
    /// Kafka has failed, for this reason. Start the next attempt after a pause.
    Failed(String),
    /// This event cannot be sent, and all before it are delivered.
    Halted(Poison),
    /// This event was delivered, but the database no longer has the history that led to it.
    Forked(Position),
}

/// What one attempt hands to the next. It only spares work and duplicates: a process that starts
/// without it loses nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resume {
    pub(super) last_delivered: Option<TimedPosition>,
    pub(super) start: Lsn,
    pub(super) sender: SenderResume,
    pub(super) transactions: TransactionResume,
}

impl Resume {
    pub fn new(batch_bytes: usize) -> Self {
        Self {
            last_delivered: None,
            start: Lsn::default(),
            sender: SenderResume::new(batch_bytes),
            transactions: TransactionResume::default(),
        }
    }

    /// Forgets all about the stream, and keeps what is known about Kafka's size limits.
    pub fn reset(&mut self) {
        *self = Self::new(self.batch_bytes());
    }

    /// Where the next stream begins, unless the slot is further on.
    pub fn start(&self) -> Lsn {
        self.start
    }

    /// Every event up to this one is delivered.
    pub fn last_delivered(&self) -> Option<TimedPosition> {
        self.last_delivered
    }

    pub fn batch_bytes(&self) -> usize {
        self.sender.batch_bytes()
    }
}
