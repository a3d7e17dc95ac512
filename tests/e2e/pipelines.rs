//! Several pipelines on one database and one Kafka cluster.

use harness::*;

#[test]
fn pipelines_with_their_own_tables_and_slots_run_and_fail_independently() {
    let outbox = Outbox::bare();
    let flags = |name| ["--table", name, "--publication", name, "--slot", name];
    let start = |(name, mode): (&'static str, &'static [&'static str])| {
        let topic = outbox.kafka.create_topic(3, &[]);
        outbox.init(&[&flags(name)[..], &["--no-partitions"]].concat()).succeeds();
        let flags = [&flags(name)[..], mode].concat();
        let insert =
            format!("INSERT INTO {name} (topic, key, payload) VALUES ('{topic}', $key, '$n')");
        (outbox.stream(&flags), Writers::start(&outbox.postgres, &insert), flags, topic)
    };
    let [orders, payments, (mut halting, writers, ..)] =
        [("orders", EXACTLY_ONCE), ("payments", EXACTLY_ONCE), ("mails", AT_LEAST_ONCE)].map(start);
    writers.wait_for_more(100);
    outbox.sql("INSERT INTO mails (topic) VALUES ('not a topic')");
    halting.wait_for_log("halted");
    writers.finish();

    for (walpost, writers, flags, topic) in [orders, payments] {
        writers.wait_for_more(100);
        let count = writers.finish();
        outbox.kafka.reader(&topic).wait_for(count as usize);
        let log = walpost.terminate().succeeds().stderr.clone();
        assert!(!log.contains("fenced"), "{log}");
        outbox.catch_up(&flags).succeeds();
        assert_eq!(assert_complete_and_ordered(&outbox.kafka.reader(&topic).all(), count), 0);
    }
}

#[test]
fn a_command_in_the_wrong_database_is_sent_to_the_slots_own() {
    let mut outbox = Outbox::plain();
    outbox.sql("CREATE DATABASE other");
    outbox.insert(1..=2, 1);
    let right = std::mem::replace(&mut outbox.db, outbox.postgres.connect("other"));
    let says = ["has no table", "belongs to database \"postgres\""];
    outbox.command("status", &[]).finish().exits(1, &says);
    let refused = outbox.catch_up(&[]);
    refused.exits(4, &says).advice().env("DATABASE_URL", &right.url).follow(&right).succeeds();
    outbox.assert_delivered(AT_LEAST_ONCE, 2);
    refused.advice().choosing("here").env("NEW_SLOT", "other").follow(&outbox.db).succeeds();
    super::init::assert_flows(&outbox, "outbox", &["--slot", "other"]);
}
