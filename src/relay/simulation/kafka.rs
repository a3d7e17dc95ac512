//! A broker and the network before it. What was sent arrives even after its sender has died.

use std::collections::BTreeMap;
use std::time::Instant;

use fastrand::Rng;

use super::World;
use super::postgres::{Row, UnsendablePart};
use crate::kafka::checkpoint::Progress;
use crate::model::event::{DeliveryReport, Event, TopicInfo};
use crate::relay::Ticket;

pub const DEAD_LETTERS: usize = 2;

/// A topic and a partition.
pub type Lane = (usize, u32);
const CHECKPOINTS: Lane = (usize::MAX, 0);

/// A row as it was sent.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub row: Row,
    pub is_letter: bool,
    pub size: usize,
    is_invalid: bool,
}

impl Record {
    pub fn new(row: Row, sent: &Event) -> Self {
        let is_letter = sent.topic == DEAD_LETTERS.to_string();
        let is_invalid =
            row.flaw == Some(UnsendablePart::Invalid) && !is_letter && sent.payload.is_some();
        Self { row, is_letter, size: sent.size(), is_invalid }
    }
}

#[derive(Clone)]
pub enum Request {
    Produce { lane: Lane, sequence: usize, records: Vec<(Ticket, Record)> },
    Checkpoint(Progress),
    Fence,
    Commit,
}

pub enum Reply {
    Reports(Vec<Ticket>, DeliveryReport),
    Checkpoint(DeliveryReport),
    Fenced(Progress),
    Committed,
    Failed,
}

impl Request {
    /// Requests of one producer for one lane arrive in order.
    fn lane(&self) -> Lane {
        match self {
            Self::Produce { lane, .. } => *lane,
            _ => CHECKPOINTS,
        }
    }
}

#[derive(Default)]
pub struct Kafka {
    pub requests: Vec<(usize, Request)>,
    pub replies: Vec<(usize, Reply)>,
    pub producers_made: usize,
    /// Topic 1 appears after this many look-ups.
    pub topics_missing_for: u32,
    /// Each topic's `max.message.bytes`.
    pub largest_batch: usize,
    tells_limit: bool,
    /// The next sequence number of each producer in each lane that it has written to.
    sequences: BTreeMap<(usize, Lane), usize>,
    /// The one transactional producer that is not fenced.
    unfenced: Option<usize>,
    uncommitted: Vec<Record>,
    uncommitted_checkpoint: Option<Progress>,
    checkpoint: Progress,
}

impl Kafka {
    pub fn new(rng: &mut Rng) -> Self {
        Self {
            topics_missing_for: rng.choice([0, 30]).unwrap(),
            largest_batch: 1_000,
            tells_limit: rng.bool(),
            ..Self::default()
        }
    }

    pub fn look_up(&mut self, topic: &str, counted_at: Instant) -> Option<TopicInfo> {
        if topic == "1" && self.topics_missing_for > 0 {
            self.topics_missing_for -= 1;
            return None;
        }
        let largest_batch = self.tells_limit.then_some(self.largest_batch);
        Some(TopicInfo { partitions: 2.try_into().unwrap(), counted_at, largest_batch })
    }

    /// As when a transaction times out.
    pub fn abort_and_fence(&mut self) {
        (self.unfenced, self.uncommitted_checkpoint) = (None, None);
        self.uncommitted.clear();
    }

    /// As when a topic is made again, or a producer's last record has an old timestamp.
    pub fn forget_producers(&mut self) {
        self.sequences.clear();
    }
}

impl World {
    pub fn serve_kafka(&mut self) {
        let requests = &mut self.kafka.requests;
        let Some((producer, lane)) = self.rng.choice(&*requests).map(|(p, r)| (*p, r.lane()))
        else {
            return;
        };
        let oldest = requests.iter().position(|(p, r)| (*p, r.lane()) == (producer, lane));
        let (_, request) = requests.remove(oldest.unwrap());
        let is_exactly_once = self.delivery == crate::model::event::Delivery::ExactlyOnce;
        let is_refused = self.fault() || (is_exactly_once && self.kafka.unfenced != Some(producer));
        // Done, but the sender hears otherwise.
        let seems_failed = self.fault() && self.rng.bool();
        let failure = DeliveryReport::Failed("no".into());
        let reply = match request {
            Request::Produce { lane, sequence, records } => {
                let (tickets, rows): (_, Vec<_>) = records.into_iter().unzip();
                let report = if is_refused {
                    failure.clone()
                } else {
                    self.append((producer, lane), sequence, &rows, is_exactly_once)
                };
                Reply::Reports(tickets, if seems_failed { failure } else { report })
            }
            Request::Checkpoint(_) if is_refused => Reply::Checkpoint(failure),
            Request::Checkpoint(position) => {
                self.kafka.uncommitted_checkpoint = Some(position);
                Reply::Checkpoint(if seems_failed { failure } else { DeliveryReport::Acknowledged })
            }
            Request::Fence => {
                self.kafka.abort_and_fence();
                self.kafka.unfenced = Some(producer);
                if seems_failed {
                    Reply::Failed
                } else {
                    Reply::Fenced(self.kafka.checkpoint.clone())
                }
            }
            Request::Commit if is_refused => Reply::Failed,
            Request::Commit => {
                let kafka = &mut self.kafka;
                if let Some(checkpoint) = kafka.uncommitted_checkpoint.take() {
                    kafka.checkpoint = checkpoint;
                }
                self.promises.handle_committed(
                    &std::mem::take(&mut kafka.uncommitted),
                    self.max_buffer,
                    &self.store,
                );
                if seems_failed { Reply::Failed } else { Reply::Committed }
            }
        };
        // A lost reply to a fence or a commit ends in that call's timeout.
        match (self.fault() && self.rng.u32(..4) == 0, reply) {
            (true, Reply::Fenced(_) | Reply::Committed | Reply::Failed) => {
                self.kafka.replies.push((producer, Reply::Failed))
            }
            (true, _) => {}
            (false, reply) => self.kafka.replies.push((producer, reply)),
        }
    }

    /// It checks a sequence number only while it remembers a batch of that producer.
    fn append(
        &mut self,
        writer: (usize, Lane),
        sequence: usize,
        rows: &[Record],
        in_transaction: bool,
    ) -> DeliveryReport {
        if self.kafka.sequences.get(&writer).is_some_and(|&next| next != sequence) {
            return DeliveryReport::Withdrawn;
        }
        if rows.iter().map(|record| record.size).sum::<usize>() > self.kafka.largest_batch {
            return DeliveryReport::TooLarge;
        }
        if rows.iter().any(|record| record.is_invalid) {
            return DeliveryReport::Invalid("no".into());
        }
        self.kafka.sequences.insert(writer, sequence + rows.len());
        match in_transaction {
            true => self.kafka.uncommitted.extend(rows),
            false => {
                let is_late = writer.0 != self.kafka.producers_made;
                rows.iter()
                    .for_each(|record| self.promises.handle_visible(record, is_late, &self.store));
            }
        }
        DeliveryReport::Acknowledged
    }
}
