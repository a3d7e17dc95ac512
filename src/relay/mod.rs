//! Decides what to send, what may be confirmed, and when to stop. No I/O, clock or randomness.
//!
//! Why it is safe:
//! - **No loss.** A boundary (a commit's end, or a keepalive between transactions) is queued behind
//!   the events before it, and becomes confirmable only when all of them are delivered: acknowledged,
//!   and in exactly-once also committed.
//! - **Order.** Events go to the producer in commit order, and one that must wait holds up all that
//!   follow. The producer's `batcher` keeps that order in each partition. After a failure nothing more
//!   is sent: the next attempt has a new producer, reads the slot again, and passes over the delivered prefix.
//! - **Only the guilty are poison.** A broker refuses whole batches. Their events become suspects,
//!   and a later attempt sends each of them alone, with nothing else in flight. Only a refusal of
//!   such an event is poison, and by then every earlier event is acknowledged and no later one was sent.
//!
//! `shelf` and `release` say why parking is safe.

mod anchor;
mod blocks;
mod ending;
mod ledger;
mod letter;
mod policy;
mod release;
mod sending;
mod shelf;
mod topics;
mod transaction;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use self::anchor::Anchor;
use self::blocks::Blocks;
use self::ending::Ending;
pub use self::ending::{Outcome, Resume};
pub use self::ledger::{Confirmable, Ticket};
use self::ledger::{Ledger, Prefix};
use self::policy::Lessons;
use self::release::Release;
use self::sending::Accused;
pub use self::sending::{Nature, Verdict};
pub use self::shelf::Job;
use self::shelf::Shelf;
use self::topics::Obstacles;
pub use self::transaction::Step;
use self::transaction::{Barrier, Phase, Transaction};
use crate::kafka::checkpoint::Progress;
use crate::kafka::router::{Route, Router};
use crate::model::event::{Delivery, DeliveryReport, Lsn, Position, TimedPosition};
use crate::model::parking::{Action, Stored};
use crate::model::poison::PoisonRules;

#[derive(Clone, Debug)]
pub struct Options {
    pub delivery: Delivery,
    pub epoch: u16,
    /// The slot's position.
    pub confirmed: Lsn,
    pub max_buffer: usize,
    /// How long the oldest event may wait for its report.
    pub patience: Duration,
    /// How long a Kafka transaction may wait for the rest of a Postgres transaction.
    pub longest_transaction: Duration,
    /// Finish once this can be confirmed, and nothing is left to release.
    pub until: Option<Lsn>,
    /// Finish once the stream has reached this.
    pub stop_at: Option<Lsn>,
    pub compresses: bool,
    /// For dead letters that point to their row.
    pub table: String,
}

#[derive(Debug)]
pub struct Relay {
    options: Options,
    rules: PoisonRules,
    ledger: Ledger,
    router: Router,
    lessons: Lessons,
    obstacles: Obstacles,
    barrier: Option<Barrier>,
    batch_bytes: usize,
    /// Exactly-once reads nothing until [`Self::handle_fenced`].
    awaits_fence: bool,
    /// A checkpoint's revision that Postgres lacked in the last attempt.
    doubted_revision: Option<u64>,
    /// Where the stream begins.
    start: Lsn,
    anchor: Anchor,
    transaction: Option<Transaction>,
    /// The next event's position, while inside a Postgres transaction.
    next: Option<Position>,
    committed_at: i64,
    /// Records that are sent, and not yet reported on.
    in_flight: usize,
    /// The first record that this producer has sent to each partition.
    first_tickets: HashMap<Route, Ticket>,
    /// Since when the oldest record in flight has been the oldest.
    waiting_since: Option<Instant>,
    /// The record in flight that was sent alone.
    alone: Option<Accused>,
    /// The last record that had to wait for a look-up of this topic.
    awaited: Option<(String, Accused)>,
    blocks: Blocks,
    /// What an earlier attempt skipped or dead-lettered, and why. It fares the same again.
    dropped: BTreeMap<Position, (Action, String)>,
    shelf: Shelf,
    release: Release,
    ending: Ending,
}

impl Relay {
    /// The stream begins at the slot, or at [`Resume::start`] if that is later.
    pub fn new(options: Options, rules: PoisonRules, mut resume: Resume, stored: Stored) -> Self {
        let mut ending = Ending::default();
        // A restore has lost what was stored. The stream may have begun past it, so that starts again.
        if resume.revision > stored.revision {
            (resume, ending.again) = (Resume::new(resume.batch_bytes), true);
        }
        // A row may have been stuck since, and decided on afresh.
        if resume.revision != stored.revision {
            resume.release_lessons.sentences.clear();
        }
        let (confirmed, start) = (options.confirmed, options.confirmed.max(resume.start));
        let mut relay = Self {
            ledger: Ledger::new(Prefix { confirmable: confirmed, delivered: resume.delivered }),
            router: Router::default(),
            lessons: resume.lessons,
            obstacles: resume.obstacles,
            barrier: resume.barrier,
            batch_bytes: resume.batch_bytes,
            awaits_fence: options.delivery == Delivery::ExactlyOnce,
            doubted_revision: resume.doubted_revision,
            start,
            anchor: Anchor::Holds,
            transaction: None,
            next: None,
            committed_at: 0,
            in_flight: 0,
            first_tickets: HashMap::default(),
            waiting_since: None,
            alone: None,
            awaited: None,
            shelf: Shelf::new(&stored, confirmed),
            release: Release::new(stored.has_work, resume.release_lessons),
            blocks: Blocks::new(stored.units),
            dropped: stored
                .dropped
                .into_iter()
                .map(|(at, action, why)| (at, (action, why)))
                .collect(),
            ending,
            options,
            rules,
        };
        relay.carry(resume.released);
        relay.handle_keepalive(confirmed);
        relay.anchor = Anchor::new(resume.delivered, start);
        relay
    }

    /// No earlier producer can commit any more, and this is its checkpoint.
    pub fn handle_fenced(&mut self, Progress { delivered, revision, released }: Progress) {
        if revision > self.shelf.revision {
            // A rival may have written it since we read the schema, so only a second reading can tell.
            match self.doubted_revision.replace(revision) == Some(revision) {
                true => self.anchor = Anchor::Missed(delivered.position),
                false => self.ending.again = true,
            }
            return;
        }
        self.awaits_fence = false;
        // Events that were only stored are in no checkpoint.
        let own = self.ledger.prefix.delivered.filter(|own| own.position > delivered.position);
        self.ledger.prefix.delivered = own.or(Some(delivered));
        self.anchor = Anchor::new(self.ledger.prefix.delivered, self.start);
        self.carry(released);
    }

    fn carry(&mut self, released: Vec<Position>) {
        if !self.blocks.is_empty() {
            self.release.carry(released);
        }
    }

    pub fn start(&self) -> Lsn {
        self.start
    }

    /// The stream has shown every commit before this.
    pub fn reached(&self) -> Lsn {
        self.shelf.reached()
    }

    pub fn parked_keys(&self) -> usize {
        self.blocks.len()
    }

    pub fn awaits_fence(&self) -> bool {
        self.awaits_fence
    }

    pub fn handle_begin(&mut self, commit: Lsn, committed_at: i64) {
        self.anchor.handle_begin(commit, committed_at);
        self.committed_at = committed_at;
        self.next = Some(Position { epoch: self.options.epoch, commit, ordinal: 0 });
    }

    pub fn handle_commit(&mut self, end: Lsn) {
        self.next = None;
        self.handle_keepalive(end);
    }

    pub fn handle_keepalive(&mut self, wal_end: Lsn) {
        if self.next.is_some() {
            return;
        }
        self.anchor.handle_boundary(wal_end);
        if self.anchor == Anchor::Holds {
            self.ledger.push_boundary(wal_end);
            self.shelf.handle_boundary(wal_end);
            self.check_caught_up();
        }
    }

    /// The position of the next event; `None` outside a transaction.
    pub fn position(&self) -> Option<Position> {
        self.next
    }

    /// Whether the event is known to be delivered or stored.
    fn is_settled(&self, position: Position) -> bool {
        self.ledger.prefix.covers(position) || Some(position) <= self.shelf.settled
    }

    fn mark(&self, position: Position) -> TimedPosition {
        TimedPosition { position, committed_at: self.committed_at }
    }

    fn is_full(&self, open: &Transaction) -> bool {
        let barrier = self.barrier.as_ref().map(|barrier| barrier.commit);
        open.is_full(self.next, barrier, self.options.max_buffer)
    }

    /// Moves on to the next position.
    pub fn pass(&mut self) {
        if let Some(next) = &mut self.next {
            next.ordinal += 1;
        }
    }

    pub fn handle_producer_failure(&mut self, reason: &str) {
        let failure = || format!("the Kafka producer failed: {reason}");
        self.ending.producer_failure.get_or_insert_with(failure);
    }

    pub fn handle_time(&mut self, now: Instant) {
        self.release.handle_time(now);
        self.check_caught_up();
        if let Some(open) = &mut self.transaction {
            open.handle_time(now);
        }
        if self.waiting_since.is_some_and(|since| now >= since + self.options.patience) {
            let silence = format!("no answer for {} s", self.options.patience.as_secs());
            let oldest =
                self.ledger.in_kafka().find_map(|entry| Some((entry.position, entry.route?)));
            match oldest {
                Some((position, route)) => self.suspect(position, route, &silence),
                None => self.handle_producer_failure(&silence),
            }
        }
    }

    /// When [`Self::handle_time`] or [`Self::poll_refresh`] would change something.
    pub fn wake_at(&self) -> Option<Instant> {
        let silent_at = self.waiting_since.map(|since| since + self.options.patience);
        let due_at = self.transaction.as_ref().and_then(Transaction::wake_at);
        let timers =
            [silent_at, due_at, self.router.wake_at(), self.release.wake_at(), self.settle_at()];
        timers.into_iter().flatten().min()
    }

    /// No event waits to be sent. Says whether the open Kafka transaction gives up, just now, on the
    /// rest of its Postgres transaction: it would time out, and so would every later attempt's.
    pub fn handle_dry_stream(&mut self, now: Instant) -> bool {
        let Some(open) = &mut self.transaction else { return false };
        let is_overdue = now >= open.opened_at + self.options.longest_transaction;
        let is_stuck =
            open.phase == Phase::Filling && open.would_split(self.next) && self.in_flight == 0;
        is_overdue && is_stuck && !std::mem::replace(&mut open.must_split, true)
    }

    /// `lull` says that no more events are about to come.
    pub fn poll_step(&mut self, lull: bool, now: Instant) -> Option<Step> {
        let open = self.transaction.as_ref().filter(|_| !self.is_spoiled())?;
        let is_pausing = lull || !self.wants_events() || self.release.wants_the_stream_to_wait();
        let may_close = match open.is_a_page {
            true => self.is_page_through(),
            false => (is_pausing && !open.would_split(self.next)) || self.is_full(open),
        };
        let (phase, step) = match open.phase {
            Phase::Filling if may_close && !self.shelf.has_unwritten_events() => {
                let progress = Progress {
                    delivered: open.mark(),
                    revision: self.shelf.revision,
                    released: self.released(),
                };
                self.in_flight += 1;
                self.waiting_since.get_or_insert(now);
                (Phase::Closing, Step::Checkpoint(progress))
            }
            Phase::Closing if self.in_flight == 0 => (Phase::Committing, Step::Commit),
            _ => return None,
        };
        self.transaction.as_mut()?.phase = phase;
        Some(step)
    }

    pub fn handle_checkpoint_report(&mut self, report: DeliveryReport, now: Instant) {
        self.count_report(false, now);
        match report {
            DeliveryReport::Acknowledged => {}
            DeliveryReport::Invalid(reason) | DeliveryReport::Failed(reason) => {
                self.handle_producer_failure(&format!("its checkpoint was refused: {reason}"));
            }
            DeliveryReport::TooLarge | DeliveryReport::Forbidden | DeliveryReport::Withdrawn => {
                self.handle_producer_failure("it could not write its checkpoint");
            }
        }
    }

    pub fn handle_committed(&mut self) {
        let phase = self.transaction.take().map(|committed| committed.phase);
        assert_eq!(phase, Some(Phase::Committing));
    }

    pub fn buffer_bytes(&self) -> usize {
        self.ledger.bytes()
    }

    /// When the oldest event that is read and not acknowledged was committed. `is_holding` says that
    /// the stream's next event waits to be offered.
    pub fn oldest_commit(&self, is_holding: bool) -> Option<i64> {
        self.ledger
            .oldest()
            .and_then(ledger::Entry::committed_at)
            .or(is_holding.then_some(self.committed_at))
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// Whether a Kafka transaction has events, and is not known to have committed.
    pub fn is_in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    fn prefix(&self) -> Prefix {
        self.transaction.as_ref().map_or(self.ledger.prefix, |open| open.base)
    }

    pub fn confirmable(&self) -> Confirmable {
        self.prefix().confirmable(self.shelf.floor())
    }
}

#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
