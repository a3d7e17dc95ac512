//! The relay's writes to Postgres: parked events, and notes of skipped and dead-lettered ones.
//!
//! Why it is safe:
//! - Such an event has a place in the ledger, and is acknowledged there when its write has committed.
//! - That commit lies far ahead of the event in the WAL, and a failover could keep a confirmation and
//!   lose the commit. So the slot is held before the event until the stream has passed the commit.
//!   Each write hands the holds on to the next leader.
//! - Nothing is sent while a note is unwritten. Were the event to stream again and be sendable by
//!   then, it would otherwise follow its successors.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::Relay;
use super::anchor::Anchor;
use super::ledger::Ticket;
use crate::model::event::{Lsn, Position};
use crate::model::parking::{ConfirmLimit, Dropped, ParkedEvent, Stored, Write, Written};

const WRITE_BYTES: usize = 1 << 20;
/// While the slot is held, this bounds what a crash repeats.
const SETTLE_EVERY: Duration = Duration::from_secs(1);

/// What the relay asks of Postgres, one at a time.
#[derive(Clone, Debug)]
pub enum Job {
    /// Then call [`Relay::handle_written`].
    Write(Write),
    /// Read about this many bytes of what can be released, then call [`Relay::handle_page`].
    Read(usize),
}

#[derive(Debug)]
pub(super) enum Item {
    Parked { parked: ParkedEvent, splits: bool },
    Dropped(Dropped),
}

/// The slot stays at `floor` until the stream has reached `until`.
#[derive(Clone, Copy, Debug)]
struct Hold {
    floor: Lsn,
    until: Lsn,
}

#[derive(Debug)]
pub(super) struct Shelf {
    pub revision: u64,
    pub settled: Option<Position>,
    queue: VecDeque<(Ticket, Item)>,
    /// Notes that wait for their dead letters to be acknowledged.
    letters: BTreeMap<Ticket, Dropped>,
    /// The events of the write that is under way, and how many of them are notes.
    writing: Option<(Vec<Ticket>, usize)>,
    unwritten_notes: usize,
    written_at: Option<Instant>,
    /// At most two. Later ones merge into the second, so that the first always ends.
    holds: VecDeque<Hold>,
    reached: Lsn,
}

impl Shelf {
    pub fn new(stored: &Stored, confirmed: Lsn) -> Self {
        let mut shelf = Self {
            revision: stored.revision,
            settled: stored.settled,
            queue: VecDeque::new(),
            letters: BTreeMap::new(),
            writing: None,
            unwritten_notes: 0,
            written_at: None,
            holds: VecDeque::new(),
            reached: confirmed,
        };
        // A former leader's writes are relied on too. Were each new leader to wait for the end of
        // the WAL, the slot would never move under a backlog that outlasts a leader.
        if stored.newest.is_some_and(|newest| newest.commit >= confirmed) {
            let ConfirmLimit { now, next, until } = stored.leeway;
            shelf.hold(Hold { floor: now.max(confirmed), until });
            shelf.hold(Hold { floor: next.max(confirmed), until: stored.flushed });
        }
        shelf
    }

    pub fn push(&mut self, ticket: Ticket, item: Item) {
        self.unwritten_notes += usize::from(matches!(item, Item::Dropped(_)));
        self.queue.push_back((ticket, item));
    }

    pub fn push_letter(&mut self, ticket: Ticket, note: Dropped) {
        self.unwritten_notes += 1;
        self.letters.insert(ticket, note);
    }

    /// Says whether the record is a dead letter, whose note comes next.
    pub fn handle_acknowledged(&mut self, ticket: Ticket) -> bool {
        let note = self.letters.remove(&ticket);
        note.map(|note| self.queue.push_back((ticket, Item::Dropped(note)))).is_some()
    }

    pub fn has_unwritten_notes(&self) -> bool {
        self.unwritten_notes > 0
    }

    pub fn has_unwritten_events(&self) -> bool {
        let is_writing = self.writing.as_ref().is_some_and(|(tickets, _)| !tickets.is_empty());
        is_writing || !self.queue.is_empty() || !self.letters.is_empty()
    }

    fn hold(&mut self, hold: Hold) {
        match self.holds.get_mut(1) {
            _ if hold.until <= self.reached => {}
            Some(second) => {
                *second = Hold {
                    floor: second.floor.min(hold.floor),
                    until: second.until.max(hold.until),
                };
            }
            None => self.holds.push_back(hold),
        }
    }

    /// The stream has shown every commit before `lsn`.
    pub fn handle_boundary(&mut self, lsn: Lsn) {
        self.reached = self.reached.max(lsn);
        while self.holds.front().is_some_and(|hold| hold.until <= self.reached) {
            self.holds.pop_front();
        }
    }

    pub fn reached(&self) -> Lsn {
        self.reached
    }

    /// The furthest that the slot may go, if it is held.
    pub fn floor(&self) -> Option<Lsn> {
        self.holds.iter().map(|hold| hold.floor).min()
    }

    /// Every event before `confirmable` is delivered or stored, and the holds cover those writes.
    fn leeway(&self, confirmable: Lsn) -> ConfirmLimit {
        let now = self.floor().unwrap_or(confirmable);
        let next = self.holds.get(1).map_or(confirmable.max(now), |second| second.floor);
        let until = self.holds.front().map_or(Lsn::default(), |first| first.until);
        let most = if self.has_unwritten_events() { confirmable } else { next };
        ConfirmLimit { now: now.min(most), next: next.min(most), until }
    }

    fn take_write(&mut self) -> Write {
        let (mut write, mut tickets, mut bytes) = (Write::default(), Vec::new(), 0);
        while bytes < WRITE_BYTES
            && let Some((ticket, item)) = self.queue.pop_front()
        {
            tickets.push(ticket);
            match item {
                Item::Parked { parked, splits } => {
                    bytes += parked.event.size();
                    write.splits.extend(splits.then(|| parked.event.stub()));
                    write.parked.push(parked);
                }
                Item::Dropped(dropped) => {
                    bytes += dropped.event.size();
                    write.dropped.push(dropped);
                }
            }
        }
        self.writing = Some((tickets, write.dropped.len()));
        write
    }
}

impl Relay {
    pub fn poll_job(&mut self, now: Instant) -> Option<Job> {
        if self.is_in_job() || self.awaits_fence {
            return None;
        }
        let is_due = self.is_ending() || self.settle_at().is_none_or(|at| now >= at);
        let mut write = match self.poll_forgetting() {
            Some(write) => {
                self.shelf.writing = Some(Default::default());
                write
            }
            None if !self.shelf.queue.is_empty() || (self.owes_mark() && is_due) => {
                self.shelf.take_write()
            }
            None => return self.poll_read(now),
        };
        write.settled = self.provable_mark();
        write.leeway = self.shelf.leeway(self.prefix().confirmable);
        self.shelf.written_at = Some(now);
        Some(Job::Write(write))
    }

    pub fn handle_written(&mut self, written: &Written, now: Instant) {
        let (tickets, notes) = self.shelf.writing.take().expect("a write is under way");
        (self.shelf.revision, self.shelf.settled) = (written.revision, written.settled);
        self.shelf.unwritten_notes -= notes;
        if !tickets.is_empty() {
            let floor = self.prefix().confirmable;
            self.shelf.hold(Hold { floor, until: written.flushed });
        }
        let oldest = self.ledger.oldest().map(|entry| entry.position);
        tickets.into_iter().for_each(|ticket| self.ledger.acknowledge(ticket));
        if oldest != self.ledger.oldest().map(|entry| entry.position) {
            self.waiting_since = self.waiting_since.and(Some(now));
        }
        self.handle_release_news(written, now);
    }

    fn is_in_job(&self) -> bool {
        self.shelf.writing.is_some() || self.release.is_reading()
    }

    /// Whether the attempt should not end yet.
    pub(super) fn owes_job(&self) -> bool {
        let has_more = !self.shelf.queue.is_empty() || self.owes_mark() || self.can_forget();
        self.is_in_job() || (has_more && !self.awaits_fence)
    }

    /// The delivered prefix, unless it may be of another history.
    fn provable_mark(&self) -> Option<Position> {
        let mark = self.prefix().delivered.filter(|_| self.anchor == Anchor::Holds)?;
        Some(mark.position)
    }

    /// Whether more is delivered than either the slot or the stored mark can tell the next leader.
    fn owes_mark(&self) -> bool {
        self.shelf.floor().is_some() && self.provable_mark() > self.shelf.settled
    }

    pub(super) fn settle_at(&self) -> Option<Instant> {
        let at = self.shelf.written_at.filter(|_| self.owes_mark() && !self.is_in_job())?;
        Some(at + SETTLE_EVERY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slot_advances_though_no_leader_lives_to_see_the_end_of_the_wal() {
        let (mut leeway, mut confirmed) = (ConfirmLimit::default(), Lsn(1));
        for turn in 1..=20 {
            let (reached, flushed) = (Lsn(turn * 100), Lsn(turn * 100 + 250));
            let newest = Some(Position { epoch: 0, commit: reached, ordinal: 0 });
            let stored = Stored { newest, flushed, leeway, ..Stored::default() };
            let mut shelf = Shelf::new(&stored, confirmed);
            shelf.handle_boundary(reached);
            shelf.hold(Hold { floor: reached, until: flushed });
            (leeway, confirmed) = (shelf.leeway(reached), shelf.floor().unwrap());
        }
        assert!((Lsn(1_000)..=Lsn(1_750)).contains(&confirmed), "{confirmed:?}");
    }
}
