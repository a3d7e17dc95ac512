//! Decides what to send, what may be confirmed, and when to stop. No I/O, clock or randomness.
//!
//! Why it is safe:
//! - **No loss.** A boundary (a commit's end, or a keepalive between transactions) is queued behind
//!   the events before it, and becomes confirmable only when all of them are acknowledged.
//! - **Order.** Events go to the producer in commit order, and one that must wait holds up all that
//!   follow. After a failure nothing more is sent: the next attempt has a new producer, reads the
//!   slot again, and passes over the acknowledged prefix.
//! - **Only the guilty are poison.** A broker refuses whole batches. Their events become suspects,
//!   and the next attempt sends each of them alone, with nothing else in flight. Only a refusal of
//!   such an event halts, and by then every earlier event is acknowledged and no later one was sent.

mod ledger;
mod router;

use std::collections::BTreeSet;
use std::time::Instant;

use self::ledger::Ledger;
pub use self::ledger::{Confirmable, Ticket};
pub use self::router::Route;
use self::router::Router;
use crate::event::{Defect, Event, Label, Lsn, Poison, Position, Report, TopicInfo};

/// What the producer allocates beside the bytes of a record, and of each of its headers.
const RECORD_OVERHEAD: usize = 300;
const HEADER_OVERHEAD: usize = 50;

/// What one attempt hands to the next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resume {
    /// Every event up to this one is acknowledged.
    delivered: Option<Position>,
    suspects: BTreeSet<Position>,
    /// The producer's `batch.size`. It must fit the smallest topic, whose limit is for a batch.
    pub batch_bytes: usize,
}

impl Resume {
    pub fn new(batch_bytes: usize) -> Self {
        Self { delivered: None, suspects: BTreeSet::new(), batch_bytes }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub epoch: u16,
    /// The slot's position.
    pub confirmed: Lsn,
    pub max_buffer: usize,
    /// Finish once the stream has reached this.
    pub until: Option<Lsn>,
}

/// What to do with the event that is next in the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Give it to the producer, then call [`Relay::handle_sent`].
    Send(Ticket, Route),
    /// Offer it again after [`Relay::handle_topic`].
    LookUpTopic,
    /// Offer it again after a report.
    Wait,
}

/// How an attempt ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// All that was sent is acknowledged, after [`Relay::finish`] or at [`Options::until`].
    Finished,
    /// A topic needs smaller batches, and so a new producer. Nothing failed.
    Resized,
    Failed(String),
    Halted(Poison),
}

#[derive(Debug)]
pub struct Relay {
    options: Options,
    ledger: Ledger,
    router: Router,
    suspects: BTreeSet<Position>,
    batch_bytes: usize,
    /// The next event's position, while inside a transaction.
    next: Option<Position>,
    /// Sent, and not yet reported on.
    in_flight: usize,
    /// The event in flight that was sent alone, and its size.
    alone: Option<(Label, usize)>,
    finishing: bool,
    resized: bool,
    refusal: Option<String>,
    producer_failure: Option<String>,
    poison: Option<Poison>,
}

impl Relay {
    pub fn new(options: Options, resume: Resume) -> Self {
        Self {
            options,
            ledger: Ledger::new(options.confirmed, resume.delivered),
            router: Router::default(),
            suspects: resume.suspects,
            batch_bytes: resume.batch_bytes,
            next: None,
            in_flight: 0,
            alone: None,
            finishing: options.until.is_some_and(|until| options.confirmed >= until),
            resized: false,
            refusal: None,
            producer_failure: None,
            poison: None,
        }
    }

    pub fn into_resume(mut self) -> Resume {
        self.suspects.retain(|&suspect| Some(suspect) > self.ledger.delivered);
        Resume {
            delivered: self.ledger.delivered,
            suspects: self.suspects,
            batch_bytes: self.batch_bytes,
        }
    }

    pub fn handle_begin(&mut self, commit: Lsn) {
        self.next = Some(Position { epoch: self.options.epoch, commit, ordinal: 0 });
    }

    pub fn handle_commit(&mut self, end: Lsn) {
        self.next = None;
        self.handle_keepalive(end);
    }

    pub fn handle_keepalive(&mut self, wal_end: Lsn) {
        if self.next.is_none() {
            self.ledger.push_boundary(wal_end);
            self.finishing |= self.options.until.is_some_and(|until| wal_end >= until);
        }
    }

    /// The position of the next event; `None` outside a transaction.
    pub fn position(&self) -> Option<Position> {
        self.next
    }

    /// Whether an earlier attempt delivered the event, which is then passed and not offered.
    pub fn is_delivered(&self, event: &Event) -> bool {
        Some(event.position) <= self.ledger.delivered
    }

    pub fn offer(&self, event: &Event) -> Verdict {
        if !self.wants_events() {
            return Verdict::Wait;
        }
        let Some(route) = self.router.route(event) else { return Verdict::LookUpTopic };
        let may_join_others = self.alone.is_none()
            && self.router.is_open(route)
            && !self.goes_alone(event, route)
            && self.ledger.bytes() + cost(event) <= self.options.max_buffer;
        match self.ledger.is_empty() || may_join_others {
            true => Verdict::Send(self.ledger.next_ticket(), route),
            false => Verdict::Wait,
        }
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
        self.ledger.push(event.position, route, cost(event));
        self.router.handle_sent(route, event, now);
        self.in_flight += 1;
        self.handle_passed();
    }

    /// Moves past the next event.
    pub fn handle_passed(&mut self) {
        if let Some(next) = &mut self.next {
            next.ordinal += 1;
        }
    }

    /// The next event cannot be sent. It halts the stream once all before it are acknowledged.
    pub fn handle_defect(&mut self, event: &Event, defect: Defect) {
        self.poison = Some(Poison { event: event.label(), defect });
    }

    /// Returns what was known of the topic before.
    pub fn handle_topic(&mut self, name: &str, info: TopicInfo, now: Instant) -> Option<TopicInfo> {
        if let Some(limit) = info.largest_batch.filter(|&limit| limit.max(1) < self.batch_bytes) {
            self.batch_bytes = limit.max(1);
            self.resized = true;
        }
        self.router.learn(name, info, now)
    }

    /// A topic in use that should be looked up again.
    pub fn poll_stale_topic(&mut self) -> Option<String> {
        self.router.poll_stale()
    }

    pub fn handle_report(&mut self, ticket: Ticket, report: Report, now: Instant) {
        self.in_flight -= 1;
        let &ledger::Entry { position, route, .. } = self.ledger.entry(ticket);
        match (report, self.alone.take()) {
            (Report::Acknowledged, _) => {
                self.router.handle_acknowledged(route, now);
                self.ledger.acknowledge(ticket);
            }
            (Report::TooLarge, Some((event, size))) => {
                self.poison = Some(Poison { event, defect: Defect::TooLargeForTopic(size) });
            }
            (Report::Invalid(reason), Some((event, _))) => {
                self.poison = Some(Poison { event, defect: Defect::Invalid(reason) });
            }
            (Report::TooLarge, None) => {
                // The limit is unknown or has been lowered, and no single event need be at fault.
                if !std::mem::replace(&mut self.resized, true) {
                    self.batch_bytes = self.batch_bytes.div_ceil(2);
                }
                self.suspect(position, route, "a batch is too large");
            }
            (Report::Invalid(reason), None) => self.suspect(position, route, &reason),
            // Should it fail again, nothing behind it is sent, and so nothing is repeated.
            (Report::Failed(reason), _) if self.refusal.is_none() => {
                self.suspect(position, route, &reason);
            }
            (Report::Failed(_) | Report::Withdrawn, _) => {
                self.handle_producer_failure("it withdrew an event");
            }
        }
    }

    fn suspect(&mut self, position: Position, route: Route, reason: &str) {
        self.suspects.insert(position);
        let topic = self.router.topic(route).0;
        self.refusal.get_or_insert_with(|| {
            format!("Kafka did not take an event for topic {topic:?}: {reason}")
        });
    }

    pub fn handle_producer_failure(&mut self, reason: &str) {
        self.producer_failure.get_or_insert_with(|| format!("the Kafka producer failed: {reason}"));
    }

    /// Asks to stop between transactions: to stop inside one would repeat its first events.
    pub fn finish(&mut self) {
        self.finishing = true;
    }

    /// Once this is false, it stays false.
    pub fn wants_events(&self) -> bool {
        let finished = self.finishing && self.next.is_none_or(|next| next.ordinal == 0);
        !(finished || self.resized || self.poison.is_some() || self.failure().is_some())
    }

    /// A refusal says more than the failure of the producer that follows from it.
    pub fn failure(&self) -> Option<&str> {
        self.refusal.as_deref().or(self.producer_failure.as_deref())
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// Sent, and not yet in the acknowledged prefix.
    pub fn undelivered(&self) -> usize {
        self.ledger.len()
    }

    pub fn confirmable(&self) -> Confirmable {
        self.ledger.confirmable()
    }

    /// How the attempt ends, once every report is in.
    pub fn poll_outcome(&self) -> Option<Outcome> {
        if self.wants_events() || self.in_flight > 0 {
            return None;
        }
        let is_first =
            |poison: &&Poison| self.ledger.oldest().is_none_or(|p| p == poison.event.position);
        Some(match (self.poison.as_ref().filter(is_first), self.failure()) {
            (Some(poison), _) => Outcome::Halted(poison.clone()),
            (None, Some(failure)) => Outcome::Failed(failure.into()),
            (None, None) if self.resized => Outcome::Resized,
            (None, None) => Outcome::Finished,
        })
    }
}

fn cost(event: &Event) -> usize {
    event.size() + RECORD_OVERHEAD + event.headers().len() * HEADER_OVERHEAD
}

#[cfg(test)]
mod tests;
