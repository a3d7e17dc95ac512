//! A broker that has no state for a producer accepts any sequence number from it. These tests check
//! that events stay in order in that case too.

use std::collections::HashSet;
use std::thread::sleep;
use std::time::Duration;

use harness::*;
use nix::sys::signal::Signal;
use serde_json::json;

const WITH_TIMESTAMPS: &[&str] = &["--timestamp-column", "created_at"];

fn numbers(outbox: &Outbox) -> Vec<u32> {
    let mut numbers: Vec<_> = outbox.records().iter().map(Record::number).collect();
    numbers.dedup();
    numbers
}

/// Pauses the broker during the inserts, so that each insert becomes a batch of its own and walpost
/// has read them all before the broker answers.
fn insert_while_frozen(outbox: &Outbox, inserts: &[String]) {
    outbox.kafka.signal(0, Signal::SIGSTOP);
    for insert in inserts {
        outbox.sql(insert);
        sleep(Duration::from_millis(150));
    }
    outbox.kafka.signal(0, Signal::SIGCONT);
}

/// An INSERT of these versions, dated two days ago. Version `ahead` is dated two hours in the
/// future instead, which the broker refuses.
fn insert_with_timestamps(versions: &str, ahead: u32) -> String {
    format!(
        "INSERT INTO outbox (topic, key, payload, created_at)
         SELECT $topic, 'k', to_json(n), now() + CASE n WHEN {ahead} THEN interval '2 h' ELSE '-2 days' END
         FROM generate_series({versions}) n"
    )
}

#[test]
fn nothing_overtakes_a_refused_event_in_a_recreated_topic_or_after_a_broker_restart() {
    let kafka = Kafka::start(1, "");
    for policy in ["halt", "park"] {
        let outbox = Outbox::plain_on(Postgres::start(""), &kafka);
        let walpost = outbox.stream(&["--on-poison", policy]);
        outbox.insert(1..=1, 1);
        outbox.db.wait_for_slot();
        kafka.recreate_topic(&outbox.topic, 3, &[("max.message.bytes", "20000")]);
        let insert = |payload| {
            format!("INSERT INTO outbox (topic, key, payload) VALUES ($topic, 'k0', {payload})")
        };
        insert_while_frozen(&outbox, &[insert("rpad('2', 60000)::json"), insert("'3'")]);
        if policy == "halt" {
            walpost.wait().exits(3, &["too large for its topic"]);
        } else {
            outbox.db.wait_for_slot();
        }
        assert_eq!(numbers(&outbox), [0; 0]);
    }

    // A broker that starts drops each producer whose last record is over a day old.
    let outbox = Outbox::plain_on(Postgres::start(""), &kafka);
    let _walpost =
        outbox.stream(&[WITH_TIMESTAMPS, PARK, &["-X", "batch.num.messages=1"]].concat());
    outbox.sql(&insert_with_timestamps("1, 1", 0));
    outbox.db.wait_for_slot();
    kafka.stop(0);
    kafka.start_broker(0);
    assert_eq!(numbers(&outbox), [1]);
    insert_while_frozen(
        &outbox,
        &["2, 2", "3, 3", "4, 5"].map(|versions| insert_with_timestamps(versions, 2)),
    );
    outbox.db.wait_for_slot();
    assert_eq!((numbers(&outbox), outbox.blocked(&["events"])), (vec![1], json!([[4]])));
}

#[test]
fn no_command_reorders_events_on_a_broker_that_expires_producer_ids_at_once() {
    let kafka = Kafka::start(1, "producer.id.expiration.check.interval.ms=1");
    let flags = [WITH_TIMESTAMPS, &["-X", "batch.num.messages=1", "-X", "linger.ms=20"]].concat();
    for command in [
        &["run", "--until-caught-up"][..],
        &["replay", "--all"],
        &["recover"],
        &["init", "--backfill", "true"],
    ] {
        let outbox = Outbox::plain_on(Postgres::start(""), &kafka);
        outbox.sql(&insert_with_timestamps("1, 9", 2));
        match command[0] {
            "recover" => outbox.drop_slot(),
            "init" => outbox
                .sql("DELETE FROM walpost.pipelines; SELECT pg_drop_replication_slot('walpost')"),
            _ => {}
        }
        let halted = outbox.command(command[0], &command[1..]).args(&flags).finish();
        halted.exits(3, &["InvalidTimestamp"]);
        assert_eq!(numbers(&outbox), [1], "{command:?}");
    }
}

#[test]
fn keys_keep_their_order_while_their_topic_is_repeatedly_recreated() {
    let outbox = Outbox::plain();
    // Small batches and quick retries give one batch the most chances to pass another.
    let properties = ["batch.num.messages=1", "retry.backoff.ms=1", "retry.backoff.max.ms=1"];
    let _walpost = outbox.stream(&properties.map(|property| ["-X", property]).concat());
    let insert = "INSERT INTO outbox (topic, key, payload) VALUES ($topic, left($key, 1), '$n')";
    let writers = Writers::start(&outbox.postgres, &outbox.with_topic(insert));
    outbox.reader().wait_for(10);
    for _ in 0..20 {
        outbox.kafka.recreate_topic(&outbox.topic, 1, &[]);
        assert_ordered(outbox.reader().wait_for(100));
    }
    writers.wait_for_more(10);
    let count = writers.finish();
    outbox.db.wait_for_slot();
    assert!(assert_ordered(&outbox.records()).contains(&count));
}

#[test]
fn a_topic_that_is_deleted_under_load_is_waited_for_and_its_waiting_events_all_arrive() {
    for mode in MODES {
        let outbox = Outbox::plain();
        let mut walpost = outbox.stream(mode);
        outbox.insert(1..=100, 5);
        outbox.db.wait_for_slot();
        outbox.kafka.delete_topic(&outbox.topic);
        wait_until("the topic is gone", || !outbox.kafka.topics().contains(&outbox.topic));
        outbox.insert(1..=200, 5);
        walpost.wait_for_log("does not exist");
        outbox.kafka.create_topic_named(&outbox.topic, 2, &[]);
        outbox.db.wait_for_slot();
        outbox.assert_delivered(mode, 200);
        walpost.wait_for_log("went from 3 to 2 partitions");
    }
}

/// Order rests on how librdkafka treats a paused partition, so this watches what it really sends.
#[test]
fn librdkafka_never_has_two_batches_of_a_partition_in_flight() {
    let outbox = Outbox::plain();
    // With this setting librdkafka loses the topic's metadata once a second, and then holds records
    // back until it has the metadata again.
    let walpost =
        outbox.stream(&["--log-level", "debug", "-X", "debug=msg", "-X", "metadata.max.age.ms=1"]);
    let mut count = 0;
    wait_until("a batch has met missing metadata", || {
        outbox.sql(&format!(
            "DO $$ BEGIN FOR low IN {count} + 1..{count} + 20000 BY 20 LOOP
                 INSERT INTO outbox (topic, key, payload)
                 SELECT $topic, 'k' || n % 7, to_json(n) FROM generate_series(low, low + 19) n;
                 COMMIT;
                 PERFORM pg_sleep(0.001);
             END LOOP; END $$"
        ));
        count += 20_000;
        walpost.log().contains("has lost the metadata")
    });
    outbox.db.wait_for_slot();
    let (log, mut batches) = (walpost.terminate().stderr, 0);
    for producer in log.split("librdkafka INIT") {
        let mut in_flight = HashSet::new();
        for line in producer.lines().filter(|line| line.contains("MessageSet with")) {
            let partition = line.split_once(&outbox.topic).unwrap().1.split_once(':').unwrap().0;
            if line.contains("Produce MessageSet with") {
                assert!(in_flight.insert(partition), "{line}");
                batches += 1;
            } else {
                in_flight.remove(partition);
            }
        }
    }
    assert!((3..count / 2).contains(&batches), "{batches} batches");
    outbox.assert_delivered(AT_LEAST_ONCE, count);
}
