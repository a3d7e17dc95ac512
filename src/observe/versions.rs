//! Checks that each key's `aggregate_version` goes up by one from event to event, in commit order.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::quality::RandomState;

use crate::model::event::{Event, Lsn, Position};

/// At least this many of the latest keys are remembered, and at most twice as many.
const KEYS: usize = 100_000;

#[derive(Debug, PartialEq, Eq)]
pub struct Violation {
    pub version: i64,
    /// The key's highest version before this event.
    pub after: i64,
}

impl Violation {
    pub fn is_gap(&self) -> bool {
        self.version > self.after
    }
}

#[derive(Default)]
pub struct Versions {
    /// The highest version of each key. It is stored under a hash of the topic and key, because a
    /// key can be of any size.
    recent: HashMap<u64, i64>,
    older: HashMap<u64, i64>,
    hasher: RandomState,
    seen: Option<Position>,
    /// Every commit before this has been seen.
    reached: Lsn,
}

impl Versions {
    /// Forgets every version if the stream begins past what this process has seen. Another leader
    /// has sent the events in between, so their versions would look like gaps.
    pub fn handle_start(&mut self, start: Lsn) {
        if start > self.reached {
            *self = Self::default();
        }
    }

    pub fn handle_end(&mut self, reached: Lsn) {
        self.reached = self.reached.max(reached);
    }

    pub fn handle_event(&mut self, event: &Event) -> Option<Violation> {
        let version = str::from_utf8(event.get(&event.version)?).ok()?.parse::<i64>().ok()?;
        let key = self.hasher.hash_one((&event.topic, event.get(&event.key)?));
        if Some(event.position) <= self.seen {
            return None;
        }
        self.seen = Some(event.position);
        if self.recent.len() >= KEYS {
            std::mem::swap(&mut self.recent, &mut self.older);
            self.recent.clear();
        }
        let after = self.recent.get(&key).or_else(|| self.older.get(&key)).copied();
        self.recent.insert(key, after.map_or(version, |after| after.max(version)));
        after
            .filter(|after| after.checked_add(1) != Some(version))
            .map(|after| Violation { version, after })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn see(
        versions: &mut Versions,
        commit: u64,
        key: usize,
        version: impl ToString,
    ) -> Option<(i64, bool)> {
        let mut event = Event::default();
        event.reset(Position { commit: Lsn(commit), ..Position::default() });
        event.key = Some(event.store(&key.to_be_bytes()));
        event.version = Some(event.store(version.to_string().as_bytes()));
        versions.handle_event(&event).map(|found| (found.after, found.is_gap()))
    }

    #[test]
    fn a_swap_is_one_gap_and_one_regression() {
        let mut versions = Versions::default();
        let found: Vec<_> = (1..)
            .zip([5, 6, 8, 7, 9, 9, i64::MAX, i64::MIN])
            .map(|(at, v)| see(&mut versions, at, 0, v))
            .collect();
        let (gap, back) = (|after| Some((after, true)), |after| Some((after, false)));
        assert_eq!(found, [None, None, gap(6), back(8), None, back(9), gap(9), back(i64::MAX)]);
        assert_eq!(see(&mut versions, 20, 0, "v2"), None);
    }

    #[test]
    fn neither_a_resend_nor_another_leaders_turn_is_a_violation() {
        let mut versions = Versions::default();
        for commit in [1, 2, 3, 2, 3, 4] {
            assert_eq!(see(&mut versions, commit, 0, commit), None);
        }
        versions.handle_end(Lsn(5));
        versions.handle_start(Lsn(5));
        assert_eq!(see(&mut versions, 6, 0, 6), Some((4, true)));
        versions.handle_start(Lsn(9));
        assert_eq!(see(&mut versions, 9, 0, 9), None);
    }

    #[test]
    fn only_the_latest_keys_are_remembered() {
        let mut versions = Versions::default();
        (1..=5 * KEYS).for_each(|key| assert_eq!(see(&mut versions, key as u64, key, 1), None));
        assert!(versions.recent.len() + versions.older.len() <= 2 * KEYS);
        assert_eq!(see(&mut versions, 1 << 30, 4 * KEYS + 1, 3), Some((1, true)));
        assert_eq!(see(&mut versions, 1 << 31, 1, 3), None);
    }
}
