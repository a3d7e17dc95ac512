//! Chooses each event's partition.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::event::{Event, Partitioner, Placement, Position, TopicInfo};
use crate::poison::Defect;

/// How long a look-up of a topic is relied on.
const FRESH_FOR: Duration = Duration::from_secs(60);
/// How long a size limit or a count of partitions is relied on to condemn an event.
const RECENT_FOR: Duration = Duration::from_secs(1);
/// Events with no key stay on one partition for this many bytes, which fills batches.
const STICKY_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    topic: usize,
    pub partition: u32,
}

#[cfg(test)]
impl Route {
    pub fn of_first_topic(partition: u32) -> Self {
        Self { topic: 0, partition }
    }
}

#[derive(Debug)]
struct Topic {
    name: String,
    info: TopicInfo,
    looked_up: Instant,
    learned_at: Option<Instant>,
    keyless_bytes: usize,
}

#[derive(Debug, Default)]
pub struct Router {
    by_name: HashMap<String, usize>,
    topics: Vec<Topic>,
    stale: BTreeSet<String>,
    first_sent: HashMap<Route, Position>,
}

impl Router {
    /// Returns what was known of the topic before.
    pub fn learn(&mut self, name: &str, info: TopicInfo, now: Instant) -> Option<TopicInfo> {
        let known = self.by_name.get(name).map(|&index| self.topics[index].info);
        let index = *self.by_name.entry(name.into()).or_insert(self.topics.len());
        if known.is_none() {
            let name = name.into();
            self.topics.push(Topic {
                name,
                info,
                looked_up: now,
                learned_at: None,
                keyless_bytes: 0,
            });
        }
        let topic = &mut self.topics[index];
        (topic.info, topic.looked_up, topic.learned_at) = (info, now, Some(now));
        known
    }

    pub fn knows(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    /// `None` until the topic is known. Nothing may be sent on it that is a [`Self::misfit`].
    pub fn route(&self, event: &Event) -> Option<Route> {
        let index = *self.by_name.get(&event.topic)?;
        let topic = &self.topics[index];
        let partition = match (event.placement, partition_hash(event)) {
            (Placement::Partition(partition), _) => partition,
            (_, Some(hash)) => hash % topic.info.partitions,
            (_, None) => (topic.keyless_bytes / STICKY_BYTES) as u32 % topic.info.partitions,
        };
        Some(Route { topic: index, partition })
    }

    /// What the topic is known to refuse. A size says nothing of a record that is compressed.
    pub fn misfit(&self, event: &Event, route: Route, trusts_size: bool) -> Option<Defect> {
        let TopicInfo { partitions, largest_batch } = self.topics[route.topic].info;
        if route.partition >= partitions.get() {
            return Some(Defect::NoSuchPartition(route.partition));
        }
        let is_past = |limit| event.size() > limit && event.bare_size() > limit;
        (trusts_size && largest_batch.is_some_and(is_past))
            .then(|| Defect::TooLargeForTopic(event.size()))
    }

    pub fn topic(&self, route: Route) -> (&str, TopicInfo) {
        let topic = &self.topics[route.topic];
        (&topic.name, topic.info)
    }

    pub fn is_recent(&self, route: Route, now: Instant) -> bool {
        self.topics[route.topic].learned_at.is_some_and(|at| now < at + RECENT_FOR)
    }

    pub fn distrust_limits(&mut self) {
        self.topics.iter_mut().for_each(|topic| topic.learned_at = None);
    }

    /// Whether it is the first event that was sent to its partition.
    pub fn was_first(&self, route: Route, position: Position) -> bool {
        self.first_sent.get(&route) == Some(&position)
    }

    pub fn handle_sent(&mut self, route: Route, event: &Event, now: Instant) {
        self.first_sent.entry(route).or_insert(event.position);
        let topic = &mut self.topics[route.topic];
        if event.key.is_none() {
            topic.keyless_bytes = topic.keyless_bytes.wrapping_add(event.size());
        }
        if now >= topic.looked_up + FRESH_FOR {
            topic.looked_up = now;
            self.stale.insert(topic.name.clone());
        }
    }

    pub fn poll_stale(&mut self) -> Option<String> {
        self.stale.pop_last()
    }
}

/// Its remainder by the number of partitions is the event's partition. `None` when any will do.
pub fn partition_hash(event: &Event) -> Option<u32> {
    let key = event.get(&event.key);
    Some(match event.placement {
        Placement::Partition(partition) => partition,
        Placement::ByKey(Partitioner::Murmur2) => murmur2(key?) & 0x7fff_ffff,
        Placement::ByKey(Partitioner::Fnv1a) => fnv1a(key?).cast_signed().unsigned_abs(),
        Placement::ByKey(Partitioner::Crc32) => crc32fast::hash(key?),
    })
}

fn fnv1a(key: &[u8]) -> u32 {
    key.iter().fold(0x811c_9dc5, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

/// MurmurHash2 with the Java client's seed.
fn murmur2(key: &[u8]) -> u32 {
    const MULTIPLIER: u32 = 0x5bd1_e995;
    let (words, tail) = key.as_chunks::<4>();
    let mut hash = 0x9747_b28c ^ key.len() as u32;
    for word in words {
        let mixed = u32::from_le_bytes(*word).wrapping_mul(MULTIPLIER);
        hash = hash.wrapping_mul(MULTIPLIER) ^ (mixed ^ mixed >> 24).wrapping_mul(MULTIPLIER);
    }
    if !tail.is_empty() {
        let last = tail.iter().rev().fold(0, |last, &byte| last << 8 | u32::from(byte));
        hash = (hash ^ last).wrapping_mul(MULTIPLIER);
    }
    hash = (hash ^ hash >> 13).wrapping_mul(MULTIPLIER);
    hash ^ hash >> 15
}
