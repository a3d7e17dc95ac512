//! The ordered sender: decides when a record may go to the producer, and what its report means.
//! Everything that walpost sends as an event goes through it. One sender goes with one producer.
//!
//! Why it is safe:
//! - **Order.** Records go to the producer in the order in which they are offered, and a caller
//!   offers no later record while one has to wait. The producer's `batcher` keeps that order within
//!   each partition. After a failure the sender takes nothing more, so no record can overtake the one
//!   that failed. The caller starts again with a new sender and a new producer.
//! - **No record is blamed for another.** A broker refuses whole batches. A record is rejected only
//!   if the broker refused it alone, or if settings show that the broker would. The sender
//!   that rejects it has sent no later record. `isolation` narrows a refused batch down to that record.

mod batch_size;
mod commit_time;
mod isolation;
mod record;
mod rules;
mod stop;
mod throttle;
mod unusable;
mod window;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use self::batch_size::{BatchSize, SMALL_REQUEST};
use self::commit_time::CommitTime;
use self::isolation::Isolation;
pub use self::record::{
    LoneRecord, NotSent, Origin, Outgoing, Produce, RecordId, RecordKind, RecordNumber, Wait,
};
use self::rules::broken_rule;
use self::stop::Stop;
use self::throttle::Throttle;
use self::unusable::{UnusableTopic, UnusableTopics};
use self::window::Window;
use crate::kafka::router::{Route, Router};
use crate::kafka::{NoTopic, Unsent};
use crate::model::event::{DeliveryReport, Event, FoundTopic, Position, Refresh};
use crate::model::poison::{Defect, Refusal};

#[derive(Clone, Copy, Debug)]
pub struct SenderOptions {
    /// The most memory for unfinished records. A larger record is sent when there is no other.
    pub max_buffer: usize,
    /// How long the oldest record may wait for its report.
    pub report_timeout: Duration,
    /// Compression may make a record fit that looks too large, so only the broker can judge it.
    pub compresses: bool,
    /// A refusal ends the producer. That costs nothing if the stream halts at the record anyway, so
    /// then the broker is left to judge a streamed record that its topic's settings forbid.
    pub halts_on_poison: bool,
}

/// What one sender has learned from failures, for the next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SenderResume {
    isolation: Isolation,
    unusable_topics: UnusableTopics,
    batch_size: BatchSize,
    throttle: Throttle,
}

impl SenderResume {
    pub fn new(batch_bytes: usize) -> Self {
        let (isolation, unusable_topics, throttle) = Default::default();
        Self { isolation, unusable_topics, batch_size: BatchSize::new(batch_bytes), throttle }
    }

    /// The next producer's `batch.size`. A topic's size limit applies to a whole batch, so this must
    /// fit the smallest topic.
    pub fn batch_bytes(&self) -> usize {
        self.batch_size.bytes()
    }
}

#[derive(Debug)]
pub struct Sender {
    options: SenderOptions,
    window: Window,
    router: Router,
    isolation: Isolation,
    unusable_topics: UnusableTopics,
    batch_size: BatchSize,
    throttle: Throttle,
    /// The end of the last pause that a broker has asked for.
    paused_until: Option<Instant>,
    commit_time: Option<CommitTime>,
    stop: Stop,
    /// How many records, checkpoints included, are sent and have no report yet.
    in_flight: usize,
    /// Since when the oldest of them has been the oldest.
    waiting_since: Option<Instant>,
    alone: Option<LoneRecord>,
    /// The record that waits for a look-up, and its topic.
    awaiting_topic: Option<(RecordId, String)>,
    /// The first record that this producer has sent to each partition.
    first_records: HashMap<Route, RecordNumber>,
}

impl Sender {
    pub fn new(options: SenderOptions, resume: SenderResume) -> Self {
        Self {
            options,
            window: Window::default(),
            router: Router::default(),
            isolation: resume.isolation,
            unusable_topics: resume.unusable_topics,
            batch_size: resume.batch_size,
            throttle: resume.throttle,
            paused_until: None,
            commit_time: None,
            stop: Stop::default(),
            in_flight: 0,
            waiting_since: None,
            alone: None,
            awaiting_topic: None,
            first_records: HashMap::default(),
        }
    }

    pub fn to_resume(&self) -> SenderResume {
        SenderResume {
            isolation: self.isolation.clone(),
            unusable_topics: self.unusable_topics.clone(),
            batch_size: self.batch_size,
            throttle: self.throttle,
        }
    }

    // Sending

    /// Gives the record to `produce` if it may go now.
    pub fn send(
        &mut self,
        record: &Event,
        id: RecordId,
        produce: &mut Produce<'_>,
        now: Instant,
    ) -> Result<RecordNumber, NotSent> {
        self.awaiting_topic = None;
        if self.stop.has_stopped() {
            return Err(Wait::ForTurn.into());
        }
        if let Some(defect) = self.known_defect(record, id) {
            return Err(NotSent::Rejected(defect.clone()));
        } else if record.encoding.is_due() {
            return Err(Wait::ForEncoding.into());
        }
        let route = self.route(record, id, now)?;
        let topic_limit = self.router.topic(route).1.largest_batch;
        let size_limit = self.batch_size.largest_shared_record(topic_limit);
        let goes_alone = record.size() > size_limit || self.isolation.must_go_alone(id);
        let may_join = !goes_alone
            && self.has_room(record)
            && self.window.has_room(record, self.throttle.limit(now))
            && self.isolation.may_join(id, self.in_flight);
        if !may_join && !self.is_idle() {
            return Err(Wait::ForTurn.into());
        }

        let number = self.window.next_number();
        produce(Outgoing { record, id, number, route }).map_err(|unsent| match unsent {
            Unsent::QueueFull => Wait::ForTurn.into(),
            Unsent::TooLarge => self.reject(id, Defect::TooLargeForProducer(record.size())),
        })?;
        self.window.push(record, Some((id, route)));
        self.alone = goes_alone.then(|| LoneRecord {
            event: record.label(),
            size: record.size(),
            bare_size: record.bare_size(),
            is_dropped: false,
        });
        self.router.handle_routed(route, record);
        self.first_records.entry(route).or_insert(number);
        self.expect_report(now);
        Ok(number)
    }

    /// The stream's next records were committed at `committed_at`, which was no later than `seen_at`.
    pub(super) fn handle_commit_time(&mut self, committed_at: i64, seen_at: Instant) {
        self.commit_time = Some(CommitTime::following(self.commit_time, committed_at, seen_at));
    }

    /// What is wrong with the record itself, or why Kafka has rejected it before.
    pub fn known_defect<'a>(&'a self, record: &'a Event, id: RecordId) -> Option<&'a Defect> {
        self.isolation.rejection(id).or(record.defect.as_ref())
    }

    /// Chooses the partition. If fresh facts about the topic show that the broker would refuse the
    /// record, it is rejected here, which spares the producer.
    fn route(&mut self, record: &Event, id: RecordId, now: Instant) -> Result<Route, NotSent> {
        let SenderOptions { compresses, halts_on_poison, .. } = self.options;
        let foretells = !halts_on_poison || id.origin == Origin::Table;
        if let Some(route) = self.router.route(record, now) {
            let commit = self.commit_time.filter(|_| id.origin == Origin::Slot);
            let by_rules = || {
                let committed_at = commit.map(CommitTime::millis_since_1970);
                broken_rule(record, self.router.rules(route), committed_at).filter(|_| foretells)
            };
            let committed_by = commit.map(CommitTime::no_later_than);
            match self
                .router
                .known_rejection(record, route, foretells && !compresses)
                .or_else(by_rules)
            {
                None => return Ok(route),
                Some(defect) if self.router.has_fresh_limits(route, committed_by, now) => {
                    return Err(self.reject(id, defect));
                }
                Some(_) => {}
            }
        }
        self.awaiting_topic = Some((id, record.topic.clone()));
        let event = Some(record.label().into());
        Err(Wait::ForTopic { topic: record.topic.clone(), event }.into())
    }

    fn reject(&mut self, id: RecordId, defect: Defect) -> NotSent {
        self.isolation.reject(id, defect.clone());
        NotSent::Rejected(defect)
    }

    fn has_room(&self, record: &Event) -> bool {
        self.alone.is_none() && self.window.has_room(record, self.options.max_buffer)
    }

    // Reports

    pub fn handle_report(&mut self, number: RecordNumber, report: DeliveryReport, now: Instant) {
        let (id, route) = self.window.unacknowledged(number).expect("a record gets one report");
        self.count_report(number == self.window.first_unfinished(), now);
        if report == DeliveryReport::Forbidden {
            self.handle_forbidden_write(now);
        }
        let is_first_failure = !self.stop.has_record_failure();
        match (report, self.alone.take()) {
            (DeliveryReport::Acknowledged, _) => {
                self.isolation.handle_acknowledged(id);
                self.unusable_topics.remove(self.router.topic(route).0);
                self.window.acknowledge(number);
            }
            (DeliveryReport::TooLarge, Some(LoneRecord { size, .. })) => {
                self.handle_refused_alone(id, Defect::TooLargeForTopic(size));
            }
            (DeliveryReport::Invalid(refusal), Some(_)) => {
                self.handle_refused_alone(id, Defect::Invalid(refusal));
            }
            (DeliveryReport::TooLarge, None) => {
                // The topic's limit is unknown or has been lowered, so no single record need be at fault.
                if !self.stop.needs_smaller_batches() {
                    self.batch_size.handle_refused_batch();
                    self.stop.note_smaller_batches();
                }
                self.handle_refused_batch(id, route, "a batch is too large");
            }
            (DeliveryReport::Invalid(refusal), None) => {
                self.handle_refused_batch(id, route, &refusal.reason);
            }
            (DeliveryReport::Failed(reason), _) if is_first_failure => {
                self.handle_failed_record(id, route, &reason);
            }
            (DeliveryReport::Forbidden, _) if is_first_failure => {
                let reason = "writing to it is forbidden; waiting for an ACL that allows it";
                self.handle_failed_record(id, route, reason);
            }
            (
                DeliveryReport::Failed(_) | DeliveryReport::Forbidden | DeliveryReport::Withdrawn,
                _,
            ) => {
                // A transaction that may not write to a partition fails without saying which. Sending
                // each partition's first record alone finds out.
                if self.first_records.get(&route) == Some(&number) {
                    self.isolation.send_alone(id);
                }
                self.stop.note_producer_failure("it withdrew an event");
            }
        }
    }

    fn handle_refused_alone(&mut self, id: RecordId, defect: Defect) {
        self.isolation.reject(id, defect);
        self.stop.note_rejection();
    }

    fn handle_refused_batch(&mut self, id: RecordId, route: Route, reason: &str) {
        self.isolation.handle_refused_batch(id, self.in_flight);
        self.stop.note_refusal();
        self.stop.note_record_failure(self.router.topic(route).0, reason);
    }

    /// The record goes alone next time. If it fails again, nothing behind it has been sent, and so
    /// nothing is repeated.
    fn handle_failed_record(&mut self, id: RecordId, route: Route, reason: &str) {
        self.isolation.send_alone(id);
        self.stop.note_record_failure(self.router.topic(route).0, reason);
    }

    /// The broker forbids writing to one of the topics in flight. It does not always say which, so
    /// a topic is blamed only when it is the only one.
    pub fn handle_forbidden_write(&mut self, now: Instant) {
        let topics: Vec<_> = self.topics_in_flight().into_iter().map(String::from).collect();
        if !topics.is_empty() {
            self.stop.note_refusal();
        }
        let [topic] = &topics[..] else { return };
        for (id, _) in self.window.all_unacknowledged() {
            match id.origin {
                Origin::Slot => return self.unusable_topics.handle_forbidden_write(topic, now),
                Origin::Table => self.isolation.reject(id, Defect::ForbiddenTopic),
            }
        }
    }

    /// A broker reads nothing for `pause`, because a quota is exceeded. That time is not silence.
    pub fn handle_throttling(&mut self, pause: Duration, now: Instant) {
        self.paused_until = self.paused_until.max(Some(now + pause));
        self.throttle.handle_pause(pause, self.window.bytes(), now);
    }

    /// A broker closed a new connection when `next` was the next number, although every broker answers other
    /// requests. `limit` is the largest request that any broker takes, if they tell.
    ///
    /// A closed connection names no cause, so a record is rejected only if it is certainly over the limit.
    pub fn handle_dropped_request(&mut self, next: RecordNumber, limit: Option<usize>) {
        let oldest = self.window.oldest_unacknowledged().filter(|&(number, ..)| number < next);
        let Some((_, id, route)) = oldest.filter(|_| self.window.bytes() > SMALL_REQUEST) else {
            return;
        };
        let is_over_limit = |lone: &LoneRecord| limit.is_some_and(|limit| lone.bare_size > limit);
        match &mut self.alone {
            Some(lone) if is_over_limit(lone) && !self.options.compresses => {
                let defect = Defect::TooLargeForBroker(lone.size);
                self.handle_refused_alone(id, defect);
                self.stop.note_producer_failure("a request is too large");
            }
            Some(lone) => lone.is_dropped = true,
            None => {
                self.batch_size.handle_dropped_request(limit);
                self.stop.note_smaller_batches();
                self.stop.note_refusal();
                let reason =
                    "the broker closes the connection, as it does at a request that is too large";
                self.handle_failed_record(id, route, reason);
            }
        }
    }

    /// The record at which a broker keeps closing the connection.
    pub fn dropped_record(&self) -> Option<&LoneRecord> {
        self.alone.as_ref().filter(|lone| lone.is_dropped)
    }

    pub fn handle_producer_failure(&mut self, reason: &str) {
        self.stop.note_producer_failure(reason);
    }

    /// Counts a record as in flight. A checkpoint is the only one that does not come through `send`.
    pub(super) fn expect_report(&mut self, now: Instant) {
        self.in_flight += 1;
        self.waiting_since.get_or_insert(now);
    }

    pub fn handle_checkpoint_report(&mut self, report: DeliveryReport, now: Instant) {
        self.count_report(false, now);
        match report {
            DeliveryReport::Acknowledged => {}
            DeliveryReport::Invalid(Refusal { reason, .. }) | DeliveryReport::Failed(reason) => {
                self.handle_producer_failure(&format!("its checkpoint was refused: {reason}"));
            }
            DeliveryReport::TooLarge | DeliveryReport::Forbidden | DeliveryReport::Withdrawn => {
                self.handle_producer_failure("it could not write its checkpoint");
            }
        }
    }

    fn count_report(&mut self, is_of_the_oldest: bool, now: Instant) {
        self.in_flight -= 1;
        if is_of_the_oldest || self.in_flight == 0 {
            self.waiting_since = (self.in_flight > 0).then_some(now);
        }
    }

    pub fn handle_time(&mut self, now: Instant) {
        if self.timeout_at().is_some_and(|at| now >= at) {
            let reason = match self.dropped_record() {
                Some(lone) => lone.why_dropped(),
                None => format!("no answer for {} s", self.options.report_timeout.as_secs()),
            };
            self.stop.note_timeout();
            let oldest = self.window.all_unacknowledged().next();
            match oldest {
                Some((id, route)) => self.handle_failed_record(id, route, &reason),
                None => self.handle_producer_failure(&reason),
            }
        }
    }

    /// When [`Self::handle_time`] or [`Self::poll_refresh`] would do something.
    pub fn wake_at(&self) -> Option<Instant> {
        self.timeout_at().into_iter().chain(self.router.wake_at()).min()
    }

    fn timeout_at(&self) -> Option<Instant> {
        let since = self.waiting_since?;
        Some(since.max(self.paused_until.unwrap_or(since)) + self.options.report_timeout)
    }

    // Topics

    pub fn handle_topic(&mut self, name: &str, found: impl Into<FoundTopic>, now: Instant) {
        let found = found.into();
        if found.info.largest_batch.is_some_and(|limit| self.batch_size.fit_topic(limit)) {
            self.stop.note_smaller_batches();
        }
        self.unusable_topics.handle_found(name);
        self.router.learn(name, found, now);
    }

    /// A look-up has not found the topic. A record from a table is rejected for that, since an operator
    /// waits for the result. The stream goes on waiting, unless the topic can never exist.
    pub fn handle_absent_topic(&mut self, name: &str, defect: Defect, now: Instant) {
        let may_appear = defect.is_about_topic();
        match self.awaiting_topic.take_if(|(_, topic)| topic == name) {
            Some((id, _)) if id.origin == Origin::Table || !may_appear => {
                self.isolation.reject(id, defect);
            }
            _ if may_appear => self.unusable_topics.handle_absent(name, defect, now),
            _ => {}
        }
    }

    /// The topics in use that are due to be looked up again, ahead of their next records.
    pub fn poll_refresh(&mut self, now: Instant) -> Option<Refresh> {
        self.router.poll_refresh(now)
    }

    pub fn handle_refresh(
        &mut self,
        name: &str,
        answer: Result<FoundTopic, NoTopic>,
        has_limits: bool,
        now: Instant,
    ) {
        match answer {
            Ok(found) if has_limits => self.handle_topic(name, found, now),
            Ok(found) => self.router.learn_count(name, found.info),
            // The producer would hold the topic's records in silence. The next one looks the topic
            // up, and so says what it waits for.
            Err(NoTopic::Missing) if self.topics_in_flight().contains(name) => {
                self.handle_producer_failure(&format!("topic {name:?} has been deleted"));
            }
            // The topic's count of partitions expires, and then its next record waits for a look-up.
            Err(_) => {}
        }
    }

    pub fn knows_topic(&self, name: &str) -> bool {
        self.router.knows(name)
    }

    pub fn unusable_topic(&self, name: &str) -> Option<&UnusableTopic> {
        self.unusable_topics.get(name)
    }

    pub fn topics_in_flight(&self) -> BTreeSet<&str> {
        self.window.all_unacknowledged().map(|(_, route)| self.router.topic(route).0).collect()
    }

    /// The topic of the record that has waited longest for its report.
    pub fn oldest_topic(&self) -> Option<&str> {
        self.window.oldest_unacknowledged().map(|(.., route)| self.router.topic(route).0)
    }

    // Progress

    pub fn stop(&self) -> &Stop {
        &self.stop
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn buffer_bytes(&self) -> usize {
        self.window.bytes()
    }

    /// Whether every record is finished.
    pub fn is_idle(&self) -> bool {
        self.window.is_empty()
    }

    /// Every record before this one is finished: it is acknowledged, and nobody holds its place.
    pub fn first_unfinished(&self) -> RecordNumber {
        self.window.first_unfinished()
    }

    pub fn next_number(&self) -> RecordNumber {
        self.window.next_number()
    }

    pub fn is_acknowledged(&self, number: RecordNumber) -> bool {
        self.window.unacknowledged(number).is_none()
    }

    // For callers that go on after a rejection

    /// Takes a place in the order, and in the buffer, for an event that is not sent. It is held.
    pub(super) fn reserve(&mut self, event: &Event) -> Result<RecordNumber, Wait> {
        if !self.has_room(event) && !self.is_idle() {
            return Err(Wait::ForTurn);
        }
        let number = self.window.next_number();
        self.window.push(event, None);
        self.window.hold(number);
        Ok(number)
    }

    /// Keeps a record that was just sent unfinished, even once Kafka has acknowledged it.
    pub fn hold(&mut self, number: RecordNumber) {
        self.window.hold(number);
    }

    pub(super) fn end_hold(&mut self, number: RecordNumber, now: Instant) {
        let oldest = self.window.first_unfinished();
        self.window.end_hold(number);
        if self.window.first_unfinished() != oldest {
            self.waiting_since = self.waiting_since.and(Some(now));
        }
    }

    pub fn has_held(&self) -> bool {
        self.window.has_held()
    }

    /// Drops all that is known against these events.
    pub fn forget(&mut self, is_over: impl Fn(Origin, Position) -> bool) {
        self.isolation.forget(is_over);
    }

    /// These events get another try if they are offered again.
    pub fn forget_rejections(&mut self, is_over: impl Fn(Origin, Position) -> bool) {
        self.isolation.forget_rejections(is_over);
    }

    pub fn forget_unusable_topic(&mut self, name: &str) {
        self.unusable_topics.remove(name);
    }

    /// No record is rejected for a topic's limit until that limit has been looked up again.
    pub fn expire_limits(&mut self) {
        self.router.expire_limits();
    }
}
