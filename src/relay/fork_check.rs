//! Checks that the events which a stream passes over are the very ones that were delivered.
//!
//! A restored copy of the database writes other commits at the same LSNs, and need not have a new
//! timeline. So a stream that starts before the last delivered commit must show that commit, with the
//! same commit time. Nothing is confirmed until it has.

use crate::model::event::{Lsn, Position, TimedPosition};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ForkCheck {
    Passed,
    /// The stream has yet to show the commit of this event.
    Pending(TimedPosition),
    /// The stream lacks the commit of this event.
    Failed(Position),
}

impl ForkCheck {
    pub fn new(last_delivered: Option<TimedPosition>, stream_start: Lsn) -> Self {
        last_delivered
            .filter(|last| last.position.commit >= stream_start)
            .map_or(Self::Passed, Self::Pending)
    }

    pub fn handle_begin(&mut self, commit: Lsn, committed_at: i64) {
        match *self {
            Self::Pending(last)
                if (last.position.commit, last.committed_at) == (commit, committed_at) =>
            {
                *self = Self::Passed;
            }
            _ => self.handle_boundary(Lsn(commit.0.saturating_add(1))),
        }
    }

    /// The stream has shown every commit before `lsn`.
    pub fn handle_boundary(&mut self, lsn: Lsn) {
        if let Self::Pending(TimedPosition { position, .. }) = *self
            && position.commit < lsn
        {
            *self = Self::Failed(position);
        }
    }
}
