//! Where the replication stream is: inside which transaction, and at which of its events.

use crate::model::event::{Lsn, Position, TimedPosition};

#[derive(Debug)]
pub struct Cursor {
    epoch: u16,
    start: Lsn,
    reached: Lsn,
    next: Option<Position>,
    committed_at: i64,
}

impl Cursor {
    pub(super) fn new(epoch: u16, confirmed: Lsn, start: Lsn) -> Self {
        Self { epoch, start: start.max(confirmed), reached: confirmed, next: None, committed_at: 0 }
    }

    /// Where the stream began.
    pub fn start(&self) -> Lsn {
        self.start
    }

    /// The stream has shown every commit before this.
    pub fn reached(&self) -> Lsn {
        self.reached
    }

    /// The position of the next event, or `None` between transactions.
    pub fn next(&self) -> Option<Position> {
        self.next
    }

    /// When the latest transaction was committed, in microseconds since 2000.
    pub fn committed_at(&self) -> i64 {
        self.committed_at
    }

    /// The position that the first event of this commit has.
    pub fn first_of(&self, commit: Lsn) -> Position {
        Position { epoch: self.epoch, commit, ordinal: 0 }
    }

    /// Adds the time of the latest transaction to the position of one of its events.
    pub(super) fn timed(&self, position: Position) -> TimedPosition {
        TimedPosition { position, committed_at: self.committed_at }
    }

    pub(super) fn handle_begin(&mut self, commit: Lsn, committed_at: i64) {
        (self.next, self.committed_at) = (Some(self.first_of(commit)), committed_at);
    }

    pub(super) fn handle_event(&mut self) {
        if let Some(next) = &mut self.next {
            next.ordinal += 1;
        }
    }

    pub(super) fn handle_commit(&mut self) {
        self.next = None;
    }

    pub(super) fn handle_boundary(&mut self, lsn: Lsn) {
        self.reached = self.reached.max(lsn);
    }
}
