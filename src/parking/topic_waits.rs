//! For how long the stream has waited for each missing or forbidden topic or subject, under `park`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

#[derive(Clone, Debug, Default)]
pub struct TopicWaits {
    began_at: BTreeMap<String, Instant>,
    /// When the latest wait began, and when Postgres had committed its event.
    latest: Option<(Instant, i64)>,
}

impl TopicWaits {
    /// When the wait for this topic began. A new wait counts from when the stream would have met the
    /// event, had it not waited for the topic before. Otherwise ten typos would stop it ten times as long.
    pub fn begin(&mut self, topic: &str, committed_at: i64, now: Instant) -> Instant {
        *self.began_at.entry(topic.into()).or_insert_with(|| {
            let without_waiting = self.latest.and_then(|(began_at, earlier)| {
                let micros = committed_at.saturating_sub(earlier).max(0).unsigned_abs();
                began_at.checked_add(Duration::from_micros(micros))
            });
            let began_at = without_waiting.map_or(now, |at| at.min(now));
            self.latest = Some((began_at, committed_at));
            began_at
        })
    }

    pub fn end(&mut self, topic: &str) {
        self.began_at.remove(topic);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_counts_from_when_the_stream_would_have_met_the_topic() {
        let (mut waits, start) = (TopicWaits::default(), Instant::now());
        let mut began_at = |topic, committed: i64, met| {
            let now = start + Duration::from_secs(met);
            (waits.begin(topic, committed * 1_000_000, now) - start).as_secs()
        };
        assert_eq!(began_at("first", 1_000, 0), 0);
        assert_eq!(began_at("first", 1_000, 30), 0);
        assert_eq!(began_at("behind it", 1_005, 60), 5);
        assert_eq!(began_at("much later", 2_000, 900), 900);
    }
}
