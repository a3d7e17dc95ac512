//! Partitions that are added while walpost runs.

use std::collections::{BTreeMap, BTreeSet};
use std::thread::sleep;
use std::time::Duration;

use harness::*;

/// How long the docs tell an operator to wait after adding partitions.
const MAX_PARTITION_COUNT_AGE: Duration = Duration::from_secs(5);

fn assert_placed_by_the_new_count(records: &[Record]) {
    let mut partitions = BTreeMap::<_, BTreeSet<_>>::new();
    for record in records.iter().filter(|record| record.number() > 20) {
        partitions.entry(&record.key).or_default().insert(record.partition);
    }
    assert_eq!(partitions.len(), 20);
    assert!(partitions.values().all(|found| found.len() == 1), "{partitions:?}");
    assert!(partitions.values().flatten().any(|&partition| partition >= 2), "{partitions:?}");
}

#[test]
fn five_seconds_after_partitions_are_added_the_new_count_places_every_key() {
    let mut pipelines = MODES.map(|mode| {
        let mut outbox = Outbox::plain();
        outbox.topic = outbox.kafka.create_topic(2, &[]);
        let walpost = outbox.stream(mode);
        outbox.insert(1..=20, 20);
        outbox.db.wait_for_slot();
        outbox.kafka.add_partitions_up_to(&outbox.topic, 8);
        (outbox, walpost)
    });
    sleep(MAX_PARTITION_COUNT_AGE);
    for (outbox, walpost) in &mut pipelines {
        for versions in [21..=40, 41..=60] {
            outbox.insert(versions, 20);
            outbox.db.wait_for_slot();
        }
        assert_placed_by_the_new_count(&outbox.records());
        walpost.wait_for_log("went from 2 to 8 partitions");
    }
}

#[test]
fn a_long_replay_uses_partitions_that_are_added_while_it_runs() {
    let mut outbox = Outbox::plain();
    outbox.topic = outbox.kafka.create_topic(2, &[]);
    outbox.insert(1..=60, 20);
    let replay = outbox.command("replay", &["--all", "--rate", "10"]).spawn();
    outbox.reader().wait_for(1);
    replay.signal(nix::sys::signal::Signal::SIGSTOP);
    let sent = outbox.records().len() as u32;
    outbox.kafka.add_partitions_up_to(&outbox.topic, 8);
    sleep(MAX_PARTITION_COUNT_AGE);
    replay.signal(nix::sys::signal::Signal::SIGCONT);
    replay.wait().succeeds();
    assert!(sent < 20, "{sent} were sent before the change");
    assert_placed_by_the_new_count(&outbox.records());
}

#[test]
fn partition_counts_are_refreshed_in_the_background_in_one_request() {
    let outbox = Outbox::plain();
    let topics: Vec<_> = (0..5).map(|_| outbox.kafka.create_topic(1, &[])).collect();
    let insert =
        format!("INSERT INTO outbox (topic) SELECT unnest('{{{}}}'::text[])", topics.join(","));
    let mut walpost = outbox.stream(&["--log-level", "debug", "-X", "debug=metadata"]);
    outbox.sql(&insert);
    walpost.wait_for_log_times("Request metadata for 5 topic(s): describe topics", 3);
    // The very first look-up is made twice if librdkafka leaves the bootstrap connection just then.
    let lookups = || walpost.log().matches("topic(s): application requested").count();
    let for_first_events = lookups();
    assert!(for_first_events >= 5, "{for_first_events}");
    outbox.sql(&insert);
    outbox.db.wait_for_slot();
    assert_eq!(lookups(), for_first_events, "only a topic's first event waits for a look-up");
}
