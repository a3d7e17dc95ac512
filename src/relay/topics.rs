//! What the relay hears about topics, and when it stops waiting for one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::Relay;
use super::policy::Sentence;
use super::transaction::{Barrier, Phase};
use crate::model::event::{Label, Refresh, TopicInfo};
use crate::model::parking::ParkedQueueId;
use crate::model::poison::{Defect, Policy};

/// The topics that are waited for, under `park`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Obstacles {
    by_topic: BTreeMap<String, Obstacle>,
    /// When the last wait began, and when Postgres had committed its event.
    last: Option<(Instant, i64)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Obstacle {
    since: Instant,
    /// A look-up does not show it, and only an acknowledgement ends it.
    refuses_writes: bool,
    given_up: Option<Defect>,
}

impl Obstacles {
    pub fn given_up(&self, topic: &str) -> Option<&Defect> {
        self.by_topic.get(topic)?.given_up.as_ref()
    }

    pub fn remove(&mut self, topic: &str) {
        self.by_topic.remove(topic);
    }

    /// A wait counts from when the stream would have met the event, had it not waited for the last
    /// topic. Otherwise ten typos would stop it ten times as long.
    fn meet(&mut self, topic: &str, committed_at: i64, now: Instant) -> &mut Obstacle {
        self.by_topic.entry(topic.into()).or_insert_with(|| {
            let unhindered = self.last.and_then(|(since, earlier)| {
                let micros = committed_at.saturating_sub(earlier).max(0).unsigned_abs();
                since.checked_add(Duration::from_micros(micros))
            });
            let since = unhindered.map_or(now, |at| at.min(now));
            self.last = Some((since, committed_at));
            Obstacle { since, refuses_writes: false, given_up: None }
        })
    }
}

impl Relay {
    pub fn handle_topic(&mut self, name: &str, info: TopicInfo, now: Instant) {
        if let Some(limit) = info.largest_batch.filter(|&limit| limit.max(1) < self.batch_bytes) {
            self.batch_bytes = limit.max(1);
            self.ending.again = true;
        }
        if self.obstacles.by_topic.get(name).is_some_and(|obstacle| !obstacle.refuses_writes) {
            self.obstacles.remove(name);
        }
        self.router.learn(name, info, now);
    }

    /// The next event's topic is missing or forbidden, which may last. An open transaction would
    /// hold consumers up meanwhile, so one that cannot be committed first is given up.
    pub fn handle_absent_topic(&mut self, name: &str, defect: Defect, now: Instant) {
        if self.release.is_sending() {
            return self.release.handle_absent_topic(name, defect);
        }
        if !self.gives_up_on(name, defect, false, now)
            && let Some(open) = &self.transaction
            && open.phase == Phase::Filling
            && open.would_split(self.next)
        {
            self.barrier = Some(Barrier { commit: open.last.commit, topic: Some(name.into()) });
            self.ending.again = true;
        }
    }

    /// The broker refuses writes to a topic in flight, and does not always say to which. The next
    /// attempt sends the suspects alone, and so finds out.
    pub fn handle_forbidden_write(&mut self, now: Instant) {
        let topics = self.topics_in_flight();
        let Some(name) = topics.first().filter(|_| topics.len() == 1).map(|name| name.to_string())
        else {
            return;
        };
        if !self.release.is_sending() {
            self.gives_up_on(&name, Defect::ForbiddenTopic, true, now);
            return;
        }
        let defect = match name == self.rules.dead_letter_topic {
            true => Defect::Letter(Defect::ForbiddenTopic.into()),
            false => Defect::ForbiddenTopic,
        };
        for entry in self.ledger.in_kafka() {
            self.release.lessons.sentences.insert(entry.position, Sentence::Poison(defect.clone()));
        }
    }

    fn gives_up_on(
        &mut self,
        name: &str,
        defect: Defect,
        refuses_writes: bool,
        now: Instant,
    ) -> bool {
        let is_parked = self.blocks.has(ParkedQueueId::of_topic(name));
        if self.rules.policy != Policy::Park && !is_parked {
            return false;
        }
        let obstacle = self.obstacles.meet(name, self.committed_at, now);
        obstacle.refuses_writes = refuses_writes;
        if !is_parked && now < obstacle.since + self.rules.topic_wait {
            return false;
        }
        obstacle.given_up = Some(defect);
        self.lift_barrier(name);
        true
    }

    /// No topic can have this name.
    pub fn handle_illegal_topic(&mut self, name: &str) {
        let is_sending = self.release.is_sending();
        let awaits = self.awaited.take_if(|(topic, _)| topic == name).map(|(_, accused)| accused);
        if let Some(accused) = awaits.filter(|found| found.role.released.is_some() == is_sending) {
            self.condemn(accused, Defect::RefusedTopic);
        }
        self.lift_barrier(name);
    }

    fn lift_barrier(&mut self, name: &str) {
        if let Some(barrier) = &mut self.barrier {
            barrier.topic.take_if(|topic| topic == name);
        }
    }

    /// The event that waits for a look-up of this topic.
    pub fn held_for(&self, name: &str) -> Option<&Label> {
        self.awaited.as_ref().filter(|(topic, _)| topic == name).map(|(_, accused)| &accused.event)
    }

    pub fn poll_refresh(&mut self, now: Instant) -> Option<Refresh> {
        self.router.poll_refresh(now)
    }

    /// Like [`Self::handle_topic`], for a refresh with no limits.
    pub fn handle_count(&mut self, name: &str, info: TopicInfo) {
        self.router.learn_count(name, info);
    }

    /// A refresh has not found the topic. The producer would hold its records in silence, whereas the
    /// next attempt waits for the topic and says so.
    pub fn handle_deleted_topic(&mut self, name: &str) {
        if self.topics_in_flight().contains(name) {
            self.handle_producer_failure(&format!("topic {name:?} has been deleted"));
        }
    }

    pub fn topics_in_flight(&self) -> BTreeSet<&str> {
        let routes = self.ledger.in_kafka().filter_map(|entry| entry.route);
        routes.map(|route| self.router.topic(route).0).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_counts_from_when_the_stream_would_have_met_the_topic() {
        let (mut obstacles, start) = (Obstacles::default(), Instant::now());
        let mut since = |topic, committed: i64, met| {
            let now = start + Duration::from_secs(met);
            (obstacles.meet(topic, committed * 1_000_000, now).since - start).as_secs()
        };
        assert_eq!(since("first", 1_000, 0), 0);
        assert_eq!(since("first", 1_000, 30), 0);
        assert_eq!(since("behind it", 1_005, 60), 5);
        assert_eq!(since("much later", 2_000, 900), 900);
    }
}
