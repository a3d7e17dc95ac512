//! Decides what to send, what may be confirmed, and when to stop. No I/O, clock or randomness.
//!
//! Why it is safe:
//! - **No loss.** A boundary (a commit's end, or a keepalive between transactions) is queued behind
//!   the events before it, and becomes confirmable only when all of them are delivered: acknowledged,
//!   and in exactly-once also committed.
//! - **Order.** Events go to the producer in commit order, and one that must wait holds up all that
//!   follow. After a failure nothing more is sent: the next attempt has a new producer, reads the
//!   slot again, and passes over the delivered prefix.
//! - **Only the guilty are poison.** A broker refuses whole batches. Their events become suspects,
//!   and the next attempt sends each of them alone, with nothing else in flight. Only a refusal of
//!   such an event halts, and by then every earlier event is acknowledged and no later one was sent.

mod anchor;
mod ending;
mod ledger;
mod router;
mod transaction;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use self::anchor::Anchor;
use self::ending::Ending;
pub use self::ending::{Outcome, Resume};
pub use self::ledger::{Confirmable, Ticket};
use self::ledger::{Ledger, Prefix};
pub use self::router::Route;
use self::router::Router;
pub use self::transaction::Step;
use self::transaction::{Barrier, Phase, Transaction};
use crate::event::{
    Defect, Delivery, Event, Label, Lsn, Mark, Poison, Position, Report, TopicInfo,
};

/// What the producer allocates beside the bytes of a record, and of each of its headers.
const RECORD_OVERHEAD: usize = 300;
const HEADER_OVERHEAD: usize = 50;

#[derive(Clone, Copy, Debug)]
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
    /// Finish once the stream has reached this.
    pub until: Option<Lsn>,
}

/// What to do with the event that is next in the stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Give it to the producer, then call [`Relay::handle_sent`].
    Send(Ticket, Route),
    /// Offer it again after [`Relay::handle_topic`].
    LookUpTopic(String),
    /// Offer it again after a report or a commit.
    Wait,
}

#[derive(Debug)]
pub struct Relay {
    options: Options,
    ledger: Ledger,
    router: Router,
    suspects: BTreeSet<Position>,
    barrier: Option<Barrier>,
    batch_bytes: usize,
    /// Exactly-once reads nothing until [`Self::handle_fenced`].
    awaits_fence: bool,
    anchor: Anchor,
    transaction: Option<Transaction>,
    /// The next event's position, while inside a Postgres transaction.
    next: Option<Position>,
    committed_at: i64,
    /// Records that are sent, and not yet reported on.
    in_flight: usize,
    /// Since when the oldest of them has been the oldest.
    waiting_since: Option<Instant>,
    /// The event in flight that was sent alone, and its size.
    alone: Option<(Label, usize)>,
    ending: Ending,
}

impl Relay {
    pub fn new(options: Options, resume: Resume) -> Self {
        let prefix = Prefix { confirmable: options.confirmed, delivered: resume.delivered };
        let mut relay = Self {
            options,
            ledger: Ledger::new(prefix),
            router: Router::default(),
            suspects: resume.suspects,
            barrier: resume.barrier,
            batch_bytes: resume.batch_bytes,
            awaits_fence: options.delivery == Delivery::ExactlyOnce,
            anchor: Anchor::Holds,
            transaction: None,
            next: None,
            committed_at: 0,
            in_flight: 0,
            waiting_since: None,
            alone: None,
            ending: Ending::default(),
        };
        relay.handle_keepalive(options.confirmed);
        relay.anchor = Anchor::new(resume.delivered, options.confirmed);
        relay
    }

    /// No earlier producer can commit any more, and its checkpoint is at `delivered`.
    pub fn handle_fenced(&mut self, delivered: Mark) {
        self.awaits_fence = false;
        self.anchor = Anchor::new(Some(delivered), self.options.confirmed);
        self.ledger.prefix.delivered = Some(delivered);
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
            self.ending.caught_up |= self.options.until.is_some_and(|until| wal_end >= until);
        }
    }

    /// The position of the next event; `None` outside a transaction.
    pub fn position(&self) -> Option<Position> {
        self.next
    }

    /// Whether an earlier attempt delivered the event, which is then passed and not offered.
    pub fn is_delivered(&self, event: &Event) -> bool {
        self.ledger.prefix.covers(event.position)
    }

    pub fn offer(&self, event: &Event) -> Verdict {
        let is_closed = |open: &Transaction| open.phase != Phase::Filling || self.is_full(open);
        if !self.wants_events() || self.transaction.as_ref().is_some_and(is_closed) {
            return Verdict::Wait;
        }
        if let Some(Barrier { commit, topic: Some(topic) }) = &self.barrier
            && *commit == event.position.commit
            && !self.router.knows(topic)
        {
            return Verdict::LookUpTopic(topic.clone());
        }
        let Some(route) = self.router.route(event) else {
            return Verdict::LookUpTopic(event.topic.clone());
        };
        let may_join_others = self.alone.is_none()
            && self.router.is_open(route)
            && !self.goes_alone(event, route)
            && self.ledger.bytes() + cost(event) <= self.options.max_buffer;
        match self.ledger.is_empty() || may_join_others {
            true => Verdict::Send(self.ledger.next_ticket(), route),
            false => Verdict::Wait,
        }
    }

    fn is_full(&self, open: &Transaction) -> bool {
        let barrier = self.barrier.as_ref().map(|barrier| barrier.commit);
        open.is_full(self.next, barrier, self.options.max_buffer)
    }

    /// The broker judges an event that looks too large, since compression may yet make it fit.
    fn goes_alone(&self, event: &Event, route: Route) -> bool {
        let limit = self.router.topic(route).1.largest_batch.unwrap_or(self.batch_bytes);
        event.size() > limit || self.suspects.contains(&event.position)
    }

    pub fn handle_sent(&mut self, event: &Event, route: Route, now: Instant) {
        if self.goes_alone(event, route) {
            self.alone = Some((event.label(), event.size()));
        }
        let mark = Mark { position: event.position, committed_at: self.committed_at };
        if self.options.delivery == Delivery::ExactlyOnce {
            let open = || Transaction::open(self.ledger.prefix, event.position, now);
            self.transaction.get_or_insert_with(open).push(mark, event.size());
        }
        self.ledger.push(mark, route, cost(event));
        self.router.handle_sent(route, event, now);
        self.in_flight += 1;
        self.waiting_since.get_or_insert(now);
        self.handle_passed();
    }

    /// Moves past the next event.
    pub fn handle_passed(&mut self) {
        if let Some(next) = &mut self.next {
            next.ordinal += 1;
        }
    }

    /// The next event cannot be sent. It halts the stream once all before it are delivered.
    pub fn handle_defect(&mut self, event: &Event, defect: Defect) {
        self.ending.poison = Some(Poison { event: event.label(), defect });
    }

    /// Returns what was known of the topic before.
    pub fn handle_topic(&mut self, name: &str, info: TopicInfo, now: Instant) -> Option<TopicInfo> {
        if let Some(limit) = info.largest_batch.filter(|&limit| limit.max(1) < self.batch_bytes) {
            self.batch_bytes = limit.max(1);
            self.ending.again = true;
        }
        self.router.learn(name, info, now)
    }

    /// The next event's topic may take long to appear. An open transaction would hold consumers up
    /// meanwhile, so one that cannot be committed first is given up.
    pub fn handle_missing_topic(&mut self, name: &str) {
        if let Some(open) = &self.transaction
            && open.phase == Phase::Filling
            && open.would_split(self.next)
        {
            self.barrier = Some(Barrier { commit: open.last.commit, topic: Some(name.into()) });
            self.ending.again = true;
        }
    }

    /// No topic can have the name that `next` waits for.
    pub fn handle_illegal_topic(&mut self, name: &str, next: &Event) {
        if next.topic == name {
            self.handle_defect(next, Defect::RefusedTopic);
        }
        if let Some(barrier) = &mut self.barrier {
            barrier.topic.take_if(|topic| topic == name);
        }
    }

    /// A topic in use that should be looked up again.
    pub fn poll_stale_topic(&mut self) -> Option<String> {
        self.router.poll_stale()
    }

    pub fn handle_report(&mut self, ticket: Ticket, report: Report, now: Instant) {
        let &ledger::Entry { position, route, .. } = self.ledger.entry(ticket);
        self.count_report(self.ledger.oldest().is_some_and(|old| old.position == position), now);
        match (report, self.alone.take()) {
            (Report::Acknowledged, alone) => {
                if alone.is_some() {
                    self.suspects.remove(&position);
                }
                self.router.handle_acknowledged(route, now);
                self.ledger.acknowledge(ticket);
            }
            (Report::TooLarge, Some((event, size))) => {
                self.ending.poison = Some(Poison { event, defect: Defect::TooLargeForTopic(size) });
            }
            (Report::Invalid(reason), Some((event, _))) => {
                self.ending.poison = Some(Poison { event, defect: Defect::Invalid(reason) });
            }
            (Report::TooLarge, None) => {
                // The limit is unknown or has been lowered, and no single event need be at fault.
                if !std::mem::replace(&mut self.ending.again, true) {
                    self.batch_bytes = self.batch_bytes.div_ceil(2);
                }
                self.suspect(position, route, "a batch is too large");
            }
            (Report::Invalid(reason), None) => self.suspect(position, route, &reason),
            // Should it fail again, nothing behind it is sent, and so nothing is repeated.
            (Report::Failed(reason), _) if self.ending.refusal.is_none() => {
                self.suspect(position, route, &reason);
            }
            (Report::Failed(_) | Report::Withdrawn, _) => {
                // A partition that a transaction may not write to fails it with no report of that.
                if !self.router.is_open(route) {
                    self.suspects.insert(position);
                }
                self.handle_producer_failure("it withdrew an event");
            }
        }
    }

    fn count_report(&mut self, is_of_the_oldest: bool, now: Instant) {
        self.in_flight -= 1;
        if is_of_the_oldest || self.in_flight == 0 {
            self.waiting_since = (self.in_flight > 0).then_some(now);
        }
    }

    fn suspect(&mut self, position: Position, route: Route, reason: &str) {
        self.suspects.insert(position);
        let topic = self.router.topic(route).0;
        self.ending.refusal.get_or_insert_with(|| {
            format!("Kafka did not take an event for topic {topic:?}: {reason}")
        });
    }

    pub fn handle_producer_failure(&mut self, reason: &str) {
        let failure = || format!("the Kafka producer failed: {reason}");
        self.ending.producer_failure.get_or_insert_with(failure);
    }

    pub fn handle_time(&mut self, now: Instant) {
        if let Some(open) = &mut self.transaction {
            open.handle_time(now);
        }
        if self.waiting_since.is_some_and(|since| now >= since + self.options.patience) {
            let silence = format!("no answer for {} s", self.options.patience.as_secs());
            match self.ledger.oldest() {
                Some(&ledger::Entry { position, route, .. }) => {
                    self.suspect(position, route, &silence)
                }
                None => self.handle_producer_failure(&silence),
            }
        }
    }

    /// When [`Self::handle_time`] would change something.
    pub fn wake_at(&self) -> Option<Instant> {
        let silent_at = self.waiting_since.map(|since| since + self.options.patience);
        silent_at.into_iter().chain(self.transaction.as_ref().and_then(Transaction::wake_at)).min()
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
        let may_close = (lull || !self.wants_events()) && !open.would_split(self.next);
        let (phase, step) = match open.phase {
            Phase::Filling if may_close || self.is_full(open) => {
                self.in_flight += 1;
                self.waiting_since.get_or_insert(now);
                (Phase::Closing, open.checkpoint())
            }
            Phase::Closing if self.in_flight == 0 => (Phase::Committing, Step::Commit),
            _ => return None,
        };
        self.transaction.as_mut()?.phase = phase;
        Some(step)
    }

    pub fn handle_checkpoint_report(&mut self, report: Report, now: Instant) {
        self.count_report(false, now);
        match report {
            Report::Acknowledged => {}
            Report::Invalid(reason) | Report::Failed(reason) => {
                self.handle_producer_failure(&format!("its checkpoint was refused: {reason}"));
            }
            Report::TooLarge | Report::Withdrawn => {
                self.handle_producer_failure("it could not write its checkpoint");
            }
        }
    }

    pub fn handle_committed(&mut self) {
        let phase = self.transaction.take().map(|committed| committed.phase);
        assert_eq!(phase, Some(Phase::Committing));
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn topics_in_flight(&self) -> BTreeSet<&str> {
        self.ledger.unacknowledged().map(|entry| self.router.topic(entry.route).0).collect()
    }

    /// Whether a Kafka transaction has events, and is not known to have committed.
    pub fn is_in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    fn prefix(&self) -> Prefix {
        self.transaction.as_ref().map_or(self.ledger.prefix, |open| open.base)
    }

    pub fn confirmable(&self) -> Confirmable {
        self.prefix().confirmable()
    }
}

fn cost(event: &Event) -> usize {
    event.size() + RECORD_OVERHEAD + event.headers().len() * HEADER_OVERHEAD
}

#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
