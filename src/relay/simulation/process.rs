//! A `walpost run` in steps: the real relay and batcher, and models of the loop and of librdkafka.

use std::collections::BTreeMap;
use std::time::Duration;

use super::kafka::{DEAD_LETTERS, Lane, Record, Reply, Request};
use super::postgres::Message;
use super::{Planted, World};
use crate::kafka::batcher::{Amount, Batch, Batcher, Limits};
use crate::kafka::checkpoint::Progress;
use crate::model::event::{Delivery, DeliveryReport, Lsn, TimedPosition};
use crate::model::parking::{ParkedEvent, Written};
use crate::model::poison::{Defect, PoisonRules, Policy};
use crate::relay::{Job, Options, Outcome, Relay, Resume, Step, Ticket, Verdict};

const BATCH_BYTES: usize = 3_000;

pub struct Process {
    id: usize,
    pub is_paused: bool,
    resume: Resume,
    policy: Option<Policy>,
    timeline: u32,
    attempt: Option<Attempt>,
}

enum PendingRow {
    Asked(Job),
    Written(Written),
    Read(Vec<ParkedEvent>),
}

struct Attempt {
    relay: Relay,
    producer: usize,
    /// The next message of the stream.
    cursor: usize,
    batcher: Batcher<(Lane, Record)>,
    /// The next sequence number of each partition.
    sequences: BTreeMap<Lane, usize>,
    errand: Option<PendingRow>,
    decisions: u64,
    last_sent: Option<TimedPosition>,
}

impl Process {
    pub fn new(id: usize) -> Self {
        Self {
            id,
            is_paused: false,
            resume: Resume::new(BATCH_BYTES),
            policy: None,
            timeline: 0,
            attempt: None,
        }
    }

    pub fn crash(&mut self, world: &mut World) {
        world.postgres.holder.take_if(|holder| *holder == self.id);
        *self = Self::new(self.id);
    }

    pub fn terminate(&mut self) {
        self.attempt.iter_mut().for_each(|attempt| attempt.relay.finish());
    }

    pub fn break_producer(&mut self) {
        self.attempt.iter_mut().for_each(|attempt| attempt.relay.handle_producer_failure("fatal"));
    }

    pub fn step(&mut self, world: &mut World) {
        if self.is_paused {
            return;
        }
        let Some(attempt) = &mut self.attempt else { return self.start(world) };
        let has_failed = attempt.relay.failure().is_some();
        match world.rng.u32(..15) {
            0..=4 => attempt.read(world),
            5 | 6 if !has_failed => attempt.flush(world),
            7 | 8 => attempt.take_reply(world),
            9 => attempt.advance(world),
            10 => world.postgres.confirm(self.id, attempt.relay.confirmable().lsn()),
            11 | 12 => attempt.run_errand(world.postgres.holder == Some(self.id), world),
            13 => {
                let verdict = attempt.relay.offer_released(world.now);
                attempt.obey(verdict, world);
            }
            _ => {}
        }
        let ledger = &attempt.relay.ledger;
        assert!(
            ledger.bytes() <= world.max_buffer || ledger.records() == 1,
            "the buffer overflows"
        );
        // It notices a lost slot late, and gives up on reports early, or not at all.
        let gives_up =
            (has_failed || world.postgres.holder != Some(self.id)) && world.rng.u32(..60) == 0;
        match attempt.relay.poll_outcome() {
            None if !gives_up => {}
            outcome => self.end(outcome, world),
        }
    }

    fn start(&mut self, world: &mut World) {
        if world.postgres.holder.is_some() {
            return;
        }
        world.postgres.holder = Some(self.id);
        world.kafka.producers_made += 1;
        let producer = world.kafka.producers_made;
        if world.delivery == Delivery::ExactlyOnce {
            world.kafka.requests.push((producer, Request::Fence));
        }
        let options = Options {
            delivery: world.delivery,
            epoch: 1,
            confirmed: world.postgres.confirmed,
            max_buffer: world.max_buffer,
            patience: Duration::from_secs(5),
            longest_transaction: Duration::from_secs(30),
            until: None,
            stop_at: None,
            compresses: world.rng.u32(..4) == 0,
            table: "outbox".into(),
        };
        let rules = PoisonRules {
            policy: *self.policy.get_or_insert_with(|| *world.rng.choice(world.policies).unwrap()),
            skip_events: world.skip_events.clone(),
            dead_letter_topic: DEAD_LETTERS.to_string(),
            topic_wait: Duration::from_millis(50),
            ..PoisonRules::default()
        };
        if std::mem::replace(&mut self.timeline, world.postgres.timeline) != self.timeline {
            self.resume.handle_failover();
        }
        let mut stored = world.store.take();
        match world.planted {
            Some(Planted::ForgottenBlocks) => stored.units.clear(),
            Some(Planted::ForgottenOutcomes) => stored.dropped.clear(),
            _ => {}
        }
        let limits = Limits {
            batch: Amount {
                records: world.rng.choice([1, 3, 100]).unwrap(),
                bytes: self.resume.batch_bytes,
            },
            queue: Amount { records: usize::MAX, bytes: usize::MAX },
            linger: Duration::from_millis(10),
            linger_step: Duration::from_millis(1),
        };
        self.attempt = Some(Attempt {
            relay: Relay::new(options, rules, self.resume.clone(), stored),
            errand: None,
            decisions: world.store.decisions,
            producer,
            cursor: world.postgres.start(self.resume.start()),
            batcher: Batcher::new(limits),
            sequences: BTreeMap::new(),
            last_sent: None,
        });
    }

    fn end(&mut self, outcome: Option<Outcome>, world: &mut World) {
        let Attempt { relay, producer, last_sent, .. } = self.attempt.take().unwrap();
        world.postgres.confirm(self.id, relay.confirmable().lsn());
        let is_leader = world.postgres.holder.take_if(|holder| *holder == self.id).is_some();
        world.kafka.replies.retain(|(to, _)| *to != producer);
        if outcome == Some(Outcome::Finished) {
            assert!(!relay.is_in_transaction() && relay.ledger.is_empty(), "it finished undrained");
        }
        self.resume = relay.into_resume();
        if world.planted == Some(Planted::SkippedResend) {
            self.resume.delivered = last_sent.or(self.resume.delivered);
        }
        match outcome {
            Some(Outcome::Halted(poison)) => {
                // A deposed leader's rows may be lost by now.
                if is_leader {
                    world.promises.check_halt(poison.event.position, world.delivery, &world.store);
                }
                world.skip_events.push(poison.event.position.to_string());
                *self = Self::new(self.id);
            }
            Some(Outcome::Finished) => *self = Self::new(self.id),
            Some(Outcome::Forked(position)) => panic!("a false alarm of a fork at {position}"),
            _ => {}
        }
    }
}

impl Attempt {
    fn read(&mut self, world: &mut World) {
        if self.cursor >= world.postgres.written || !self.relay.wants_events() {
            return;
        }
        let (_, message) = world.postgres.wal[self.cursor];
        match message {
            Message::Begin(commit) => self.relay.handle_begin(commit, 0),
            Message::Keepalive(wal_end) => self.relay.handle_keepalive(wal_end),
            Message::Commit(end) => {
                self.relay.handle_commit(end);
                if world.planted == Some(Planted::EarlyConfirmation) {
                    self.relay.ledger.prefix.confirmable = end;
                    self.relay.transaction.iter_mut().for_each(|open| open.base.confirmable = end);
                }
            }
            Message::Insert(row) => {
                assert_eq!(self.relay.position(), Some(row.position));
                let event = row.event();
                let verdict = self.relay.offer(&event, world.now);
                if !self.obey(verdict, world) {
                    return;
                }
            }
        }
        if let (None, Message::Commit(end) | Message::Keepalive(end)) =
            (self.relay.position(), message)
        {
            world.postgres.streamed = world.postgres.streamed.max(end);
        }
        if world.planted == Some(Planted::UnheldSlot) {
            self.relay.shelf.handle_boundary(Lsn(u64::MAX));
        }
        self.cursor += 1;
    }

    /// Says whether the relay has moved past the event.
    fn obey(&mut self, verdict: Verdict<'_>, world: &mut World) -> bool {
        let relay = &mut self.relay;
        match verdict {
            Verdict::Taken => return true,
            Verdict::Wait | Verdict::Again => {}
            Verdict::LookUpTopic(topic) => match world.kafka.look_up(&topic, world.now) {
                Some(info) => relay.handle_topic(&topic, info, world.now),
                None => relay.handle_absent_topic(&topic, Defect::MissingTopic, world.now),
            },
            Verdict::Send(dispatch) => {
                let (sent, route) = (&dispatch.record, dispatch.route);
                let lane = (sent.topic.parse().unwrap(), route.partition);
                let record = Record::new(world.promises.row(sent.position), sent);
                self.batcher.push(route, dispatch.ticket.0, record.size, (lane, record), world.now);
                self.last_sent = Some(TimedPosition { position: sent.position, committed_at: 0 });
                relay.handle_sent(dispatch, world.now);
                return true;
            }
        }
        false
    }

    /// Postgres serves only the leader, and its answer takes a step of its own.
    fn run_errand(&mut self, is_leader: bool, world: &mut World) {
        self.errand = match self.errand.take() {
            None => self.relay.poll_job(world.now).map(PendingRow::Asked),
            Some(PendingRow::Asked(job)) if !is_leader => Some(PendingRow::Asked(job)),
            Some(PendingRow::Asked(Job::Write(write))) => {
                Some(PendingRow::Written(world.write(write)))
            }
            Some(PendingRow::Asked(Job::Read(_))) => {
                Some(PendingRow::Read(world.store.read(world.rng.usize(1..8))))
            }
            Some(PendingRow::Written(written)) => {
                self.relay.handle_written(&written, world.now);
                None
            }
            Some(PendingRow::Read(rows)) => {
                self.relay.handle_page(rows, world.now);
                None
            }
        };
    }

    fn flush(&mut self, world: &mut World) {
        for Batch { records, .. } in self.batcher.poll_batches(world.rng.bool(), world.now) {
            let lane = records[0].1.0;
            let records: Vec<_> =
                records.into_iter().map(|(ticket, (_, record))| (Ticket(ticket), record)).collect();
            if world.planted == Some(Planted::PipelinedBatches) {
                records
                    .iter()
                    .for_each(|(ticket, _)| self.batcher.handle_report(ticket.0, true, world.now));
            }
            let longest =
                if world.planted == Some(Planted::SplitBatch) { 1 } else { records.len() };
            for records in records.chunks(longest).map(Vec::from) {
                let next = self.sequences.entry(lane).or_default();
                let sequence = std::mem::replace(next, *next + records.len());
                world
                    .kafka
                    .requests
                    .push((self.producer, Request::Produce { lane, sequence, records }));
            }
        }
    }

    fn take_reply(&mut self, world: &mut World) {
        let (relay, replies, now) = (&mut self.relay, &mut world.kafka.replies, world.now);
        if relay.failure().is_some() {
            self.batcher.stop();
        }
        for ticket in self.batcher.poll_withdrawn() {
            relay.handle_report(Ticket(ticket), DeliveryReport::Withdrawn, now);
        }
        let Some(index) = replies.iter().position(|(to, _)| *to == self.producer) else { return };
        match replies.remove(index).1 {
            Reply::Reports(tickets, report) => {
                for ticket in tickets {
                    self.batcher.handle_report(
                        ticket.0,
                        report == DeliveryReport::Acknowledged,
                        now,
                    );
                    relay.handle_report(ticket, report.clone(), now);
                }
            }
            Reply::Checkpoint(report) => relay.handle_checkpoint_report(report, now),
            Reply::Fenced(_) if world.planted == Some(Planted::IgnoredCheckpoint) => {
                relay.handle_fenced(Progress::default());
            }
            Reply::Fenced(checkpoint) if world.planted == Some(Planted::IgnoredRelease) => {
                relay.handle_fenced(Progress { released: Vec::new(), ..checkpoint });
            }
            Reply::Fenced(checkpoint) => relay.handle_fenced(checkpoint),
            Reply::Committed => relay.handle_committed(),
            Reply::Failed => relay.handle_producer_failure("no answer"),
        }
    }

    fn advance(&mut self, world: &mut World) {
        if std::mem::replace(&mut self.decisions, world.store.decisions) != self.decisions {
            self.relay.handle_decision();
        }
        self.relay.handle_time(world.now);
        let request = match self.relay.poll_step(world.rng.u32(..4) == 0, world.now) {
            Some(Step::Checkpoint(progress)) => Request::Checkpoint(progress),
            Some(Step::Commit) => Request::Commit,
            None => return,
        };
        world.kafka.requests.push((self.producer, request));
    }
}
