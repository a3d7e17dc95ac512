//! A `walpost run` in steps: the real relay, and models of the loop and the producer around it.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::kafka::{Lane, Reply, Request};
use super::postgres::{Flaw, Message, Row};
use super::{Planted, World};
use crate::event::{Defect, Delivery, Mark, Report};
use crate::relay::{Options, Outcome, Relay, Resume, Step, Ticket, Verdict};

const BATCH_BYTES: usize = 3_000;

pub struct Process {
    id: usize,
    pub is_paused: bool,
    resume: Resume,
    attempt: Option<Attempt>,
}

struct Attempt {
    relay: Relay,
    producer: usize,
    /// The next message of the stream.
    cursor: usize,
    /// The producer's queues, each with its next sequence number.
    queues: BTreeMap<Lane, (usize, VecDeque<(Ticket, Row)>)>,
    last_sent: Option<Mark>,
}

impl Process {
    pub fn new(id: usize) -> Self {
        Self { id, is_paused: false, resume: Resume::new(BATCH_BYTES), attempt: None }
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
        match world.rng.u32(..12) {
            0..=4 => attempt.read(world),
            5 | 6 if !has_failed => attempt.flush(world),
            7 | 8 => attempt.take_reply(world),
            9 => attempt.advance(world),
            10 => world.postgres.confirm(self.id, attempt.relay.confirmable().lsn()),
            _ => {}
        }
        let ledger = &attempt.relay.ledger;
        assert!(ledger.bytes() <= world.max_buffer || ledger.len() == 1, "the buffer overflows");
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
        };
        self.attempt = Some(Attempt {
            relay: Relay::new(options, self.resume.clone()),
            producer,
            cursor: world.postgres.start(),
            queues: BTreeMap::new(),
            last_sent: None,
        });
    }

    fn end(&mut self, outcome: Option<Outcome>, world: &mut World) {
        let Attempt { relay, producer, last_sent, .. } = self.attempt.take().unwrap();
        world.postgres.confirm(self.id, relay.confirmable().lsn());
        world.postgres.holder.take_if(|holder| *holder == self.id);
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
                world.promises.handle_halt(poison.event.position, world.delivery);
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
            Message::Insert(row) if !self.offer(row, world) => return,
            Message::Insert(_) => {}
        }
        self.cursor += 1;
    }

    /// Says whether the relay has moved past the row.
    fn offer(&mut self, row: Row, world: &mut World) -> bool {
        let (relay, event) = (&mut self.relay, row.event());
        assert_eq!(relay.position(), Some(row.position));
        if relay.is_delivered(&event) || world.promises.is_skipped(row.position) {
            relay.handle_passed();
            return true;
        }
        if row.flaw == Some(Flaw::Defect) {
            relay.handle_defect(&event, Defect::IllegalTopic);
            return false;
        }
        match relay.offer(&event) {
            Verdict::Wait => {}
            Verdict::LookUpTopic(topic) => match world.kafka.look_up(&topic) {
                Some(info) => drop(relay.handle_topic(&topic, info, world.now)),
                None => relay.handle_missing_topic(&topic),
            },
            Verdict::Send(ticket, route) => {
                relay.handle_sent(&event, route, world.now);
                if world.planted == Some(Planted::Overtaking) {
                    relay.router.handle_acknowledged(route, world.now);
                }
                self.queues
                    .entry((row.topic, route.partition))
                    .or_default()
                    .1
                    .push_back((ticket, row));
                self.last_sent = Some(Mark { position: row.position, committed_at: 0 });
                return true;
            }
        }
        false
    }

    /// Puts one batch on the wire, however many are there already.
    fn flush(&mut self, world: &mut World) {
        let waiting: Vec<_> =
            self.queues.iter_mut().filter(|(_, (_, queue))| !queue.is_empty()).collect();
        let Some((&lane, (sequence, queue))) = world.rng.choice(waiting) else { return };
        let mut bytes = 0;
        let fitting = queue.iter().take_while(|(_, row)| {
            bytes += row.event().size();
            bytes <= self.relay.batch_bytes
        });
        let records: Vec<_> = queue.drain(..fitting.count().max(1)).collect();
        let first = std::mem::replace(sequence, *sequence + records.len());
        world
            .kafka
            .requests
            .push((self.producer, Request::Produce { lane, sequence: first, records }));
    }

    fn take_reply(&mut self, world: &mut World) {
        let (relay, replies, now) = (&mut self.relay, &mut world.kafka.replies, world.now);
        if relay.failure().is_some() {
            for (ticket, _) in self.queues.values_mut().flat_map(|(_, queue)| queue.drain(..)) {
                relay.handle_report(ticket, Report::Withdrawn, now);
            }
        }
        let Some(index) = replies.iter().position(|(to, _)| *to == self.producer) else { return };
        match replies.remove(index).1 {
            Reply::Reports(tickets, report) => {
                tickets
                    .into_iter()
                    .for_each(|ticket| relay.handle_report(ticket, report.clone(), now));
            }
            Reply::Checkpoint(report) => relay.handle_checkpoint_report(report, now),
            Reply::Fenced(_) if world.planted == Some(Planted::IgnoredCheckpoint) => {
                relay.handle_fenced(Mark::default());
            }
            Reply::Fenced(checkpoint) => relay.handle_fenced(checkpoint),
            Reply::Committed => relay.handle_committed(),
            Reply::Failed => relay.handle_producer_failure("no answer"),
        }
    }

    fn advance(&mut self, world: &mut World) {
        self.relay.handle_time(world.now);
        let request = match self.relay.poll_step(world.rng.u32(..4) == 0, world.now) {
            Some(Step::Checkpoint(mark)) => Request::Checkpoint(mark),
            Some(Step::Commit) => Request::Commit,
            None => return,
        };
        world.kafka.requests.push((self.producer, request));
    }
}
