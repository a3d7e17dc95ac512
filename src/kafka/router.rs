//! Chooses each event's partition, using a partition count that is at most five seconds old.
//!
//! The router asks for the topics in use to be refreshed before their counts expire. An event for
//! any other topic has to wait until its topic is looked up. The router does no I/O: its caller
//! makes the requests, and passes in the answers.

use std::ops::Range;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::model::encoding::RecordPart;
use crate::model::event::{
    Event, FoundTopic, Partitioner, Placement, RecordRules, Refresh, TopicInfo,
};
use crate::model::poison::Defect;

/// Operators rely on this when they add partitions: see docs/guarantees.md.
const MAX_COUNT_AGE: Duration = Duration::from_secs(5);
/// This leaves time for a second refresh if a broker does not answer the first.
const COUNT_EVERY: Duration = Duration::from_secs(2);
/// How often a refresh also reads each topic's limits.
const LIMITS_EVERY: Duration = Duration::from_secs(60);
/// A topic counts as in use for this long after its last event.
const IN_USE_FOR: Duration = Duration::from_secs(300);
/// An event is rejected without being sent only if its topic's limits and partition count were
/// read this recently.
const RECENT_FOR: Duration = Duration::from_secs(1);
/// Events with no key stay on one partition for this many bytes, which fills batches.
const STICKY_BYTES: usize = 16 << 10;

/// A partition of a topic that the router knows.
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
    used_at: Instant,
    rules: RecordRules,
    /// From the request for the limits until its answer.
    limits_read: Option<Range<Instant>>,
    /// The total size of the events without a key. It picks the partition for the next such event.
    keyless_bytes: usize,
}

#[derive(Debug, Default)]
pub struct Router {
    by_name: HashMap<String, usize>,
    topics: Vec<Topic>,
    /// `None` while no topic is in use.
    refresh_at: Option<Instant>,
    limits_due_at: Option<Instant>,
}

impl Router {
    /// Stores a topic's partition count and its limits.
    pub fn learn(&mut self, name: &str, found: impl Into<FoundTopic>, now: Instant) {
        let FoundTopic { info, rules } = found.into();
        self.learn_count(name, info);
        let index = *self.by_name.entry(name.into()).or_insert(self.topics.len());
        if index == self.topics.len() {
            let name = name.into();
            self.topics.push(Topic {
                name,
                info,
                used_at: now,
                rules,
                limits_read: None,
                keyless_bytes: 0,
            });
        }
        let topic = &mut self.topics[index];
        if topic.limits_read.as_ref().is_none_or(|read| read.start <= info.counted_at) {
            (topic.info.largest_batch, topic.rules) = (info.largest_batch, rules);
            topic.limits_read = Some(info.counted_at..now);
        }
    }

    /// Stores only the partition count of a known topic. It ignores an answer that is older than
    /// the stored count.
    pub fn learn_count(&mut self, name: &str, info: TopicInfo) {
        let Some(&index) = self.by_name.get(name) else { return };
        let known = &mut self.topics[index].info;
        if info.counted_at >= known.counted_at {
            *known = TopicInfo { largest_batch: known.largest_batch, ..info };
        }
    }

    pub fn knows(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    /// Returns `None` if the topic must be looked up first. Check the route with
    /// [`Self::known_rejection`] before sending on it.
    pub fn route(&mut self, event: &Event, now: Instant) -> Option<Route> {
        let index = *self.by_name.get(&event.topic)?;
        let topic = &mut self.topics[index];
        topic.used_at = now;
        self.refresh_at.get_or_insert(now + COUNT_EVERY);
        if now > topic.info.counted_at + MAX_COUNT_AGE {
            return None;
        }
        let partition = match (event.placement, partition_hash(event)) {
            (Placement::Partition(partition), _) => partition,
            (_, Some(hash)) => hash % topic.info.partitions,
            (_, None) => (topic.keyless_bytes / STICKY_BYTES) as u32 % topic.info.partitions,
        };
        Some(Route { topic: index, partition })
    }

    /// Why the topic is known to refuse the event, if it is. Pass `trusts_size: false` when records
    /// are compressed, because an event's size then says nothing about its batch's size.
    pub fn known_rejection(
        &self,
        event: &Event,
        route: Route,
        trusts_size: bool,
    ) -> Option<Defect> {
        let TopicInfo { partitions, largest_batch, .. } = self.topics[route.topic].info;
        if route.partition >= partitions.get() {
            return Some(Defect::NoSuchPartition(route.partition));
        }
        let exceeds = |limit| event.size() > limit && event.bare_size() > limit;
        (trusts_size && largest_batch.is_some_and(exceeds))
            .then(|| Defect::TooLargeForTopic(event.size()))
    }

    pub fn topic(&self, route: Route) -> (&str, TopicInfo) {
        let topic = &self.topics[route.topic];
        (&topic.name, topic.info)
    }

    pub fn rules(&self, route: Route) -> &RecordRules {
        &self.topics[route.topic].rules
    }

    /// Whether the topic's limits are fresh enough to reject an event by them. They must also be younger than
    /// the event, which was committed no later than `committed_by`.
    pub fn has_fresh_limits(
        &self,
        route: Route,
        committed_by: Option<Instant>,
        now: Instant,
    ) -> bool {
        let read = self.topics[route.topic].limits_read.as_ref();
        read.is_some_and(|read| now < read.end + RECENT_FOR && Some(read.start) >= committed_by)
    }

    /// Makes every topic's limits stale, so that they are read again before they reject an event.
    pub fn expire_limits(&mut self) {
        self.topics.iter_mut().for_each(|topic| topic.limits_read = None);
    }

    /// Counts a sent event, so that events without a key move on to the next partition.
    pub fn handle_routed(&mut self, route: Route, event: &Event) {
        let topic = &mut self.topics[route.topic];
        if event.key.is_none() {
            topic.keyless_bytes = topic.keyless_bytes.wrapping_add(event.size());
        }
    }

    /// When [`Self::poll_refresh`] is due.
    pub fn wake_at(&self) -> Option<Instant> {
        self.refresh_at
    }

    /// Returns the topics to look up again, if that is due.
    pub fn poll_refresh(&mut self, now: Instant) -> Option<Refresh> {
        self.refresh_at.take_if(|at| now >= *at)?;
        let in_use = self.topics.iter().filter(|topic| now < topic.used_at + IN_USE_FOR);
        let topics: Vec<_> = in_use.map(|topic| topic.name.clone()).collect();
        if topics.is_empty() {
            return None;
        }
        self.refresh_at = Some(now + COUNT_EVERY);
        let has_limits = self.limits_due_at.take_if(|at| now >= *at).is_some();
        self.limits_due_at.get_or_insert(now + LIMITS_EVERY);
        Some(Refresh { topics, has_limits })
    }
}

/// The event's partition is this number modulo the partition count. It is `None` if the event has
/// no key, and so can go to any partition.
pub fn partition_hash(event: &Event) -> Option<u32> {
    let key = event.in_record(RecordPart::Key);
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

#[cfg(test)]
mod tests {
    use super::*;

    fn info(partitions: u32, counted_at: Instant) -> TopicInfo {
        TopicInfo { partitions: partitions.try_into().unwrap(), counted_at, largest_batch: None }
    }

    fn event() -> Event {
        let mut event = Event::default();
        (event.topic, event.key) = ("t".into(), Some(event.store(b"a")));
        event
    }

    #[test]
    fn a_partition_count_is_used_for_five_seconds_after_it_was_requested() {
        let (mut router, start) = (Router::default(), Instant::now());
        let at = |millis| start + Duration::from_millis(millis);
        let partition =
            |router: &mut Router, now| router.route(&event(), now).map(|route| route.partition);
        router.learn("t", info(2, at(0)), at(3_000));
        assert_eq!(partition(&mut router, at(5_000)), Some(0));
        assert_eq!(partition(&mut router, at(5_001)), None);
        router.learn_count("t", info(8, at(4_000)));
        router.learn("t", info(2, at(2_000)), at(5_002));
        assert_eq!(partition(&mut router, at(9_000)), Some(4));
    }

    #[test]
    fn a_topic_is_refreshed_for_as_long_as_it_is_in_use() {
        let (mut router, start) = (Router::default(), Instant::now());
        router.learn("t", info(2, start), start);
        router.route(&event(), start);
        let due = || router.poll_refresh(router.wake_at()?);
        let refreshes: Vec<_> = std::iter::from_fn(due).collect();
        assert!(refreshes.iter().all(|refresh| refresh.topics == ["t"]));
        let with_limits = refreshes.iter().filter(|refresh| refresh.has_limits).count();
        assert_eq!((refreshes.len(), with_limits), (149, 4));
    }
}
