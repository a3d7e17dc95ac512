//! Reads what a `read_committed` consumer finds in a topic, up to where the topic ended when it
//! was surveyed. Every call blocks.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::BorrowedMessage;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use tracing::warn;

use super::admin::Admin;
use super::callbacks::{Callbacks, Notice, login_refused};
use super::checkpoint::CHECKPOINT_TOPIC;
use super::config::{KafkaConfig, invalid_properties};
use super::ffi::headers;
use super::topics::{NoTopic, broker_to_ask, fetch_topic};
use crate::model::error::{Error, Result};

const TIMEOUT: Duration = Duration::from_secs(10);
/// How long an open transaction, which hides what follows it, is waited for.
const TRANSACTION_WAIT: Duration = Duration::from_secs(15);
const DEFAULT_DELETE_RETENTION: Duration = Duration::from_secs(86_400);

/// How much of a topic there is to read.
#[derive(Debug)]
pub struct TopicRange {
    pub partitions: Vec<PartitionRange>,
    /// `delete.retention.ms`, if the topic is compacted or the broker does not tell.
    pub tombstone_life: Option<Duration>,
    /// The broker has said so.
    pub is_compacted: bool,
}

#[derive(Clone, Debug)]
pub struct PartitionRange {
    start: i64,
    end: i64,
    /// Kafka has never cut off its head.
    pub is_whole: bool,
    /// Nothing that was written from this time on is cut off. In milliseconds since 1970.
    pub kept_since: Option<i64>,
    /// No offset lacks a record from this time on, so nothing later is compacted. A transaction's
    /// marker makes such a hole too. `None` when there is none.
    pub holes_until: Option<i64>,
    /// The next offset to read.
    next: i64,
    /// An open transaction hides records that may be committed.
    pub is_hidden: bool,
}

impl TopicRange {
    pub fn offsets(&self) -> u64 {
        self.partitions
            .iter()
            .map(|range| range.end.saturating_sub(range.start).max(0) as u64)
            .sum()
    }
}

/// The counts are of the partition that has fewest. A setting is `None` when the broker does not tell.
#[derive(Debug)]
pub struct TopicFacts {
    pub partitions: NonZeroU32,
    pub replicas: usize,
    pub in_sync: usize,
    pub least_in_sync: Option<usize>,
    pub cleanup_policy: Option<String>,
}

pub struct Record<'a>(BorrowedMessage<'a>);

impl Record<'_> {
    pub fn partition(&self) -> u32 {
        self.0.partition() as u32
    }

    pub fn offset(&self) -> i64 {
        self.0.offset()
    }

    pub fn timestamp(&self) -> Option<i64> {
        self.0.timestamp().to_millis()
    }

    pub fn key(&self) -> Option<&[u8]> {
        self.0.key()
    }

    pub fn value(&self) -> Option<&[u8]> {
        self.0.payload()
    }

    pub fn headers(&self) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        headers(&self.0)
    }
}

struct Clients {
    committed: BaseConsumer<Callbacks>,
    uncommitted: BaseConsumer<Callbacks>,
}

/// Closing a consumer has no deadline, so that gets a thread of its own.
pub struct Scanner(Option<Clients>);

impl Drop for Scanner {
    fn drop(&mut self) {
        let clients = self.0.take();
        std::thread::spawn(move || drop(clients));
    }
}

impl Scanner {
    pub fn new(config: &KafkaConfig) -> Result<Self> {
        let mut config = config.reader_config();
        // The group is never joined.
        config.set("group.id", "walpost-reader").set("enable.partition.eof", "true");
        let create = |config: &ClientConfig| {
            config.create_with_context(Callbacks::new()).map_err(invalid_properties)
        };
        let committed = create(&config)?;
        let uncommitted = create(config.set("isolation.level", "read_uncommitted"))?;
        Ok(Self(Some(Clients { committed, uncommitted })))
    }

    fn clients(&self) -> &Clients {
        self.0.as_ref().expect("they are taken only when dropped")
    }

    pub fn brokers(&self) -> Result<usize> {
        let metadata = self.clients().committed.fetch_metadata(Some(CHECKPOINT_TOPIC), TIMEOUT);
        Ok(metadata.map_err(|error| self.unreachable(&error.to_string()))?.brokers().len())
    }

    pub fn inspect(&self, topic: &str) -> Result<Result<TopicFacts, NoTopic>> {
        let client = self.clients().committed.client();
        let (count, metadata) = match fetch_topic(client, topic, TIMEOUT) {
            Err(NoTopic::NoAnswer(reason)) => return Err(self.unreachable(&reason)),
            Err(absent) => return Ok(Err(absent)),
            Ok(found) => found,
        };
        let partitions = || metadata.topics().iter().flat_map(|topic| topic.partitions());
        let admin = Admin { client, broker: broker_to_ask(&metadata), timeout: TIMEOUT };
        let setting = |name| admin.setting(topic, name);
        Ok(Ok(TopicFacts {
            partitions: count,
            replicas: partitions()
                .map(|partition| partition.replicas().len())
                .min()
                .unwrap_or_default(),
            in_sync: partitions().map(|partition| partition.isr().len()).min().unwrap_or_default(),
            least_in_sync: setting(c"min.insync.replicas").and_then(|count| count.parse().ok()),
            cleanup_policy: setting(c"cleanup.policy"),
        }))
    }

    /// Leaves out what was written before `since`, in milliseconds since 1970.
    pub fn survey(&self, topic: &str, since: Option<i64>) -> Result<Result<TopicRange, NoTopic>> {
        let Clients { committed, uncommitted } = self.clients();
        let (count, metadata) = match fetch_topic(committed.client(), topic, TIMEOUT) {
            Err(NoTopic::NoAnswer(reason)) => return Err(self.unreachable(&reason)),
            Err(absent) => return Ok(Err(absent)),
            Ok(found) => found,
        };
        let ends = offsets(uncommitted, topic, count, Offset::End)?;
        let (began, mut stable) = (Instant::now(), vec![0; ends.len()]);
        while stable.iter().zip(&ends).any(|(stable, end)| stable < end)
            && began.elapsed() < TRANSACTION_WAIT
        {
            std::thread::sleep(began.elapsed().min(Duration::from_millis(200)));
            stable = offsets(committed, topic, count, Offset::End)?;
        }
        let lows = offsets(uncommitted, topic, count, Offset::Beginning)?;
        let starts = match since.filter(|&since| since > 0) {
            Some(since) => offsets(uncommitted, topic, count, Offset::Offset(since))?,
            None => lows.clone(),
        };
        let range = |index: usize| {
            let (low, start, end) = (lows[index], starts[index].min(ends[index]), ends[index]);
            let is_hidden = stable[index] < end;
            PartitionRange {
                start,
                end,
                is_whole: low == 0,
                kept_since: since.filter(|_| start > low),
                holes_until: None,
                next: low,
                is_hidden,
            }
        };
        let partitions: Vec<_> = (0..ends.len()).map(range).collect();
        if partitions.iter().any(|range| range.is_hidden) {
            warn!("an open Kafka transaction hides the end of topic {topic:?}");
        }
        let admin = Admin {
            client: committed.client(),
            broker: broker_to_ask(&metadata),
            timeout: TIMEOUT,
        };
        let setting = |name| admin.setting(topic, name);
        let is_compacted = setting(c"cleanup.policy").map(|policy| policy.contains("compact"));
        let tombstone_life = match is_compacted {
            Some(false) => None,
            Some(true) => {
                let millis = setting(c"delete.retention.ms").and_then(|millis| millis.parse().ok());
                Some(millis.map_or(DEFAULT_DELETE_RETENTION, Duration::from_millis))
            }
            None => {
                warn!(
                    "taking topic {topic:?} for compacted: an ACL for DescribeConfigs would tell"
                );
                Some(DEFAULT_DELETE_RETENTION)
            }
        };
        Ok(Ok(TopicRange { partitions, tombstone_life, is_compacted: is_compacted == Some(true) }))
    }

    /// Says whether the topic may be read. It completes what `topic_range` says of Kafka's retention.
    pub fn scan(
        &self,
        topic: &str,
        topic_range: &mut TopicRange,
        mut see: impl FnMut(&Record<'_>) -> Result<()>,
    ) -> Result<bool> {
        let Clients { committed, uncommitted } = self.clients();
        let mut open: BTreeMap<_, _> = (0..)
            .zip(&mut topic_range.partitions)
            .filter(|(_, range)| range.start < range.end)
            .collect();
        let mut assignment = TopicPartitionList::new();
        for (&partition, range) in &open {
            assignment
                .add_partition_offset(topic, partition, Offset::Offset(range.start))
                .map_err(failed)?;
        }
        committed.assign(&assignment).map_err(failed)?;
        let (mut heard_at, mut cause) = (Instant::now(), "no record comes".to_owned());
        while !open.is_empty() {
            match committed.poll(Duration::from_millis(100)) {
                Some(Ok(message)) => {
                    let (partition, record) = (message.partition(), Record(message));
                    let Some(range) = open.get_mut(&partition) else { continue };
                    range.kept_since = range.kept_since.or(record.timestamp());
                    if record.offset() > std::mem::replace(&mut range.next, record.offset() + 1) {
                        range.holes_until =
                            range.holes_until.max(record.timestamp().or(Some(i64::MAX)));
                    }
                    if record.offset() < range.end {
                        see(&record)?;
                    }
                    if record.offset() + 1 >= range.end {
                        open.remove(&partition);
                    }
                    heard_at = Instant::now();
                }
                Some(Err(KafkaError::PartitionEOF(partition))) => drop(open.remove(&partition)),
                Some(Err(error)) => match error.rdkafka_error_code() {
                    Some(Code::TopicAuthorizationFailed) => return Ok(false),
                    Some(Code::GroupAuthorizationFailed) => {}
                    _ => cause = error.to_string(),
                },
                None => {}
            }
            if heard_at.elapsed() > 3 * TIMEOUT {
                return Err(self.unreachable(&format!("topic {topic:?}: {cause}")));
            }
        }
        committed.unassign().map_err(failed)?;
        self.refusal();
        for range in topic_range.partitions.iter_mut().filter(|range| range.next < range.end) {
            range.holes_until = Some(i64::MAX);
        }

        // Retention may have overtaken the reading.
        let count = NonZeroU32::new(topic_range.partitions.len() as u32).unwrap_or(NonZeroU32::MIN);
        let lows = offsets(uncommitted, topic, count, Offset::Beginning)?;
        for (range, _) in
            topic_range.partitions.iter_mut().zip(lows).filter(|(range, low)| *low > range.start)
        {
            (range.is_whole, range.kept_since) = (false, None);
        }
        Ok(true)
    }

    /// Empties both clients' queues of errors, and gives the one that says most.
    fn refusal(&self) -> Option<Notice> {
        let Clients { committed, uncommitted } = self.clients();
        let notices = [committed, uncommitted].into_iter().flat_map(|client| {
            client.poll(Duration::from_millis(1));
            while client.poll(Duration::from_millis(1)).is_some() {}
            std::mem::take(&mut *client.context().notices())
        });
        notices.max_by_key(|notice| match notice {
            Notice::LoginRefused(_) => 2,
            Notice::ConnectionFailed(_) | Notice::HungUp(_) => 1,
            _ => 0,
        })
    }

    fn unreachable(&self, reason: &str) -> Error {
        let error = Error::transient(format!("Kafka does not answer: {reason}"))
            .next("check --brokers, and try again");
        match self.refusal() {
            Some(Notice::LoginRefused(reason)) => login_refused(&reason),
            Some(Notice::ConnectionFailed(reason) | Notice::HungUp(reason)) => error.note(reason),
            _ => error,
        }
    }
}

/// Each partition's beginning, its end, or its first offset from a time on; `i64::MAX` if there is none.
fn offsets(
    client: &BaseConsumer<Callbacks>,
    topic: &str,
    count: NonZeroU32,
    at: Offset,
) -> Result<Vec<i64>> {
    let mut wanted = TopicPartitionList::new();
    wanted.add_partition_range(topic, 0, count.get() as i32 - 1);
    wanted.set_all_offsets(at).map_err(failed)?;
    let found = client.offsets_for_times(wanted, TIMEOUT).map_err(failed)?;
    let offset = |partition| {
        let element =
            found.find_partition(topic, partition).ok_or(KafkaError::NoMessageReceived)?;
        element.error()?;
        Ok(element.offset().to_raw().filter(|&offset| offset >= 0).unwrap_or(i64::MAX))
    };
    (0..count.get() as i32).map(offset).collect::<Result<_, _>>().map_err(failed)
}

fn failed(error: KafkaError) -> Error {
    Error::transient(format!("cannot read from Kafka: {error}")).next("try again")
}
