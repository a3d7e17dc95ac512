//! Checks that records are complete and in order.

use std::collections::{HashMap, HashSet};

use crate::flags::EXACTLY_ONCE;
use crate::reader::Record;

/// Checks that each key's events first appear in order, and gives their numbers.
#[track_caller]
pub fn assert_ordered(records: &[Record]) -> HashSet<u32> {
    let mut seen = HashSet::new();
    let mut latest = HashMap::new();
    for record in records {
        let number = record.number();
        if seen.insert(number) {
            let before = latest.insert(&record.key, number);
            assert!(before < Some(number), "event {number} first appears after {before:?}");
        }
    }
    seen
}

/// Checks that events 1 to `count` are all there and that each key's first appear in order.
/// Gives the number of duplicates.
#[track_caller]
pub fn assert_complete_and_ordered(records: &[Record], count: u32) -> usize {
    let seen = assert_ordered(records);
    let missing: Vec<_> = (1..=count).filter(|number| !seen.contains(number)).take(10).collect();
    assert_eq!(
        (missing, seen.len()),
        (vec![], count as usize),
        "missing events, and distinct events"
    );
    records.len() - seen.len()
}

/// A key's versions as they first appear. In exactly-once repeats are kept, so that a comparison
/// with the expected versions fails on them.
#[track_caller]
pub fn versions_of(key: &str, records: &[Record], mode: &[&str]) -> Vec<u32> {
    let own = records.iter().filter(|record| record.key.as_deref() == Some(key.as_bytes()));
    let mut versions: Vec<u32> =
        own.map(|record| record.header("aggregate-version").unwrap().parse().unwrap()).collect();
    let mut seen = HashSet::new();
    versions.retain(|&version| seen.insert(version) || mode == EXACTLY_ONCE);
    versions
}
