//! The model of a broker, and of the network in front of it. A request arrives even if its sender has died.

use std::collections::BTreeMap;
use std::time::Instant;

use fastrand::Rng;

use super::faults::Faults;
use super::postgres::{Poison, Row};
use crate::kafka::checkpoint::Progress;
use crate::model::event::{Delivery, DeliveryReport, Event, TopicInfo};
use crate::model::poison::Refusal;
use crate::relay::sender::RecordNumber;

/// Topics are named by numbers. Events go to topics 0 and 1.
pub const DEAD_LETTERS: usize = 2;
/// This topic may be missing at first.
pub const LATE_TOPIC: usize = 1;

/// A topic, and the number of one of its partitions.
pub type Partition = (usize, u32);
const CHECKPOINTS: Partition = (usize::MAX, 0);

/// A row as it was sent.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub row: Row,
    pub is_dead_letter: bool,
    pub size: usize,
    is_invalid: bool,
}

impl Record {
    pub fn new(row: Row, sent: &Event) -> Self {
        let is_dead_letter = sent.topic == DEAD_LETTERS.to_string();
        let is_invalid =
            row.poison == Some(Poison::Invalid) && !is_dead_letter && sent.payload.is_some();
        Self { row, is_dead_letter, size: sent.size(), is_invalid }
    }
}

pub enum Request {
    Produce { partition: Partition, sequence: usize, records: Vec<(RecordNumber, Record)> },
    Checkpoint(Progress),
    Fence,
    Commit,
}

impl Request {
    /// One producer's requests for one partition arrive in order.
    fn partition(&self) -> Partition {
        match self {
            Self::Produce { partition, .. } => *partition,
            _ => CHECKPOINTS,
        }
    }
}

pub enum Reply {
    Reports(Vec<RecordNumber>, DeliveryReport),
    Checkpoint(DeliveryReport),
    Fenced(Progress),
    Committed,
    /// Of a fence or a commit.
    Failed,
}

/// Records that consumers can now see.
pub enum Visible {
    /// `is_late` says that a later producer has started since they were sent.
    Appended {
        records: Vec<Record>,
        is_late: bool,
    },
    Committed(Vec<Record>),
}

#[derive(Default)]
pub struct Kafka {
    is_transactional: bool,
    /// Each with its producer.
    requests: Vec<(usize, Request)>,
    replies: Vec<(usize, Reply)>,
    producers_made: usize,
    /// [`LATE_TOPIC`] appears after this many look-ups.
    pub topic_missing_for: u32,
    /// Each topic's `max.message.bytes`.
    pub largest_batch: usize,
    tells_limit: bool,
    /// The next sequence number of each producer in each partition that it has written to.
    sequences: BTreeMap<(usize, Partition), usize>,
    /// The one transactional producer that is not fenced.
    unfenced: Option<usize>,
    uncommitted: Vec<Record>,
    uncommitted_checkpoint: Option<Progress>,
    checkpoint: Progress,
    visible: Option<Visible>,
}

impl Kafka {
    pub fn new(rng: &mut Rng, delivery: Delivery) -> Self {
        Self {
            is_transactional: delivery == Delivery::ExactlyOnce,
            topic_missing_for: rng.choice([0, 30]).unwrap(),
            largest_batch: 1_000,
            tells_limit: rng.bool(),
            ..Self::default()
        }
    }

    /// Gives the new producer's id. A transactional one begins by fencing the others.
    pub fn new_producer(&mut self) -> usize {
        self.producers_made += 1;
        if self.is_transactional {
            self.request(self.producers_made, Request::Fence);
        }
        self.producers_made
    }

    pub fn request(&mut self, producer: usize, request: Request) {
        self.requests.push((producer, request));
    }

    pub fn take_reply(&mut self, producer: usize) -> Option<Reply> {
        let index = self.replies.iter().position(|(to, _)| *to == producer)?;
        Some(self.replies.remove(index).1)
    }

    pub fn close_producer(&mut self, producer: usize) {
        self.replies.retain(|(to, _)| *to != producer);
    }

    pub fn look_up(&mut self, topic: &str, counted_at: Instant) -> Option<TopicInfo> {
        if topic.parse() == Ok(LATE_TOPIC) && self.topic_missing_for > 0 {
            self.topic_missing_for -= 1;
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

    /// Serves one request. It may fail, it may succeed and be reported as failed, and its reply may be lost.
    pub fn serve(&mut self, rng: &mut Rng, faults: &mut Faults) -> Option<Visible> {
        let connection = |(producer, request): &(usize, Request)| (*producer, request.partition());
        let chosen = connection(rng.choice(&self.requests)?);
        let oldest = self.requests.iter().position(|request| connection(request) == chosen)?;
        let (producer, request) = self.requests.remove(oldest);

        let failure = DeliveryReport::Failed("no".into());
        let failed_reply = match &request {
            Request::Produce { records, .. } => {
                Reply::Reports(records.iter().map(|(number, _)| *number).collect(), failure)
            }
            Request::Checkpoint(_) => Reply::Checkpoint(failure),
            Request::Fence | Request::Commit => Reply::Failed,
        };
        let is_fenced = self.is_transactional && self.unfenced != Some(producer);
        let is_refused = !matches!(request, Request::Fence) && (is_fenced || faults.strikes());
        let reply = (!is_refused).then(|| self.carry_out(producer, request));
        let reply = reply.filter(|_| !faults.strikes_rarely(2)).unwrap_or(failed_reply);
        match (faults.strikes_rarely(4), reply) {
            (false, reply) => self.replies.push((producer, reply)),
            (true, Reply::Reports(..) | Reply::Checkpoint(_)) => {}
            // The call that waits for it times out.
            (true, _) => self.replies.push((producer, Reply::Failed)),
        }
        self.visible.take()
    }

    fn carry_out(&mut self, producer: usize, request: Request) -> Reply {
        match request {
            Request::Produce { partition, sequence, records } => {
                let (numbers, records) = records.into_iter().unzip();
                Reply::Reports(numbers, self.append(producer, partition, sequence, records))
            }
            Request::Checkpoint(progress) => {
                self.uncommitted_checkpoint = Some(progress);
                Reply::Checkpoint(DeliveryReport::Acknowledged)
            }
            Request::Fence => {
                self.abort_and_fence();
                self.unfenced = Some(producer);
                Reply::Fenced(self.checkpoint.clone())
            }
            Request::Commit => {
                if let Some(checkpoint) = self.uncommitted_checkpoint.take() {
                    self.checkpoint = checkpoint;
                }
                self.visible = Some(Visible::Committed(std::mem::take(&mut self.uncommitted)));
                Reply::Committed
            }
        }
    }

    /// A broker checks a sequence number only while it remembers a batch of that producer.
    fn append(
        &mut self,
        producer: usize,
        partition: Partition,
        sequence: usize,
        records: Vec<Record>,
    ) -> DeliveryReport {
        if self.sequences.get(&(producer, partition)).is_some_and(|&next| next != sequence) {
            return DeliveryReport::Withdrawn;
        }
        if records.iter().map(|record| record.size).sum::<usize>() > self.largest_batch {
            return DeliveryReport::TooLarge;
        }
        if records.iter().any(|record| record.is_invalid) {
            return DeliveryReport::Invalid(Refusal::default());
        }
        self.sequences.insert((producer, partition), sequence + records.len());
        match self.is_transactional {
            true => self.uncommitted.extend(records),
            false => {
                let is_late = producer != self.producers_made;
                self.visible = Some(Visible::Appended { records, is_late });
            }
        }
        DeliveryReport::Acknowledged
    }
}
