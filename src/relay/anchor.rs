//! Proof that the events which a stream passes over are the ones that were delivered.
//!
//! A restored copy of the database writes other commits at the same LSNs, and need not have a new
//! timeline. So a stream that starts before the last delivered commit must show that very commit, with
//! its time. Nothing is confirmed until it has.

use crate::model::event::{Lsn, Position, TimedPosition};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Anchor {
    Holds,
    Awaited(TimedPosition),
    Missed(Position),
}

impl Anchor {
    pub fn new(delivered: Option<TimedPosition>, confirmed: Lsn) -> Self {
        delivered
            .filter(|mark| mark.position.commit >= confirmed)
            .map_or(Self::Holds, Self::Awaited)
    }

    pub fn handle_begin(&mut self, commit: Lsn, committed_at: i64) {
        match *self {
            Self::Awaited(mark)
                if (mark.position.commit, mark.committed_at) == (commit, committed_at) =>
            {
                *self = Self::Holds;
            }
            _ => self.handle_boundary(Lsn(commit.0.saturating_add(1))),
        }
    }

    /// The stream has shown every commit before `lsn`.
    pub fn handle_boundary(&mut self, lsn: Lsn) {
        if let Self::Awaited(TimedPosition { position, .. }) = *self
            && position.commit < lsn
        {
            *self = Self::Missed(position);
        }
    }
}
