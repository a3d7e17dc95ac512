//! The Python consumer, against each way in which walpost sends an event, or sends it again.

use std::fs;
use std::path::PathBuf;

use harness::*;
use nix::sys::signal::{Signal, kill};

/// The example, running with a database of its own.
struct Consumer {
    process: BackgroundProcess,
    log: PathBuf,
    /// How many records of the topic the test has accounted for.
    seen: usize,
}

impl Consumer {
    fn start(outbox: &Outbox, state: &Postgres, group: &str) -> Self {
        let log = state.server.dir.join(unique("consumer"));
        let python = installed("WALPOST_TEST_PYTHON").join("bin/python");
        let script = in_repository("examples/python-consumer/consumer.py");
        let url = format!("DATABASE_URL={}", state.url("postgres", "postgres"));
        let arguments = [
            &["env", "-i", &url, python.to_str().unwrap(), script.to_str().unwrap()][..],
            &["--brokers", &outbox.kafka.brokers(), "--topic", &outbox.topic, "--group", group],
        ]
        .concat()
        .into_iter()
        .map(String::from)
        .collect::<Vec<_>>();
        fs::write(&log, "").unwrap();
        Self { process: BackgroundProcess::spawn(&log, &arguments), log, seen: 0 }
    }

    /// The decisions that it has printed, such as "applied a".
    fn decisions(&self) -> Vec<String> {
        let log = fs::read_to_string(&self.log).unwrap();
        assert!(!log.contains("Traceback"), "{log}");
        let lines = log.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
        let decisions =
            lines.filter(|line| line.starts_with("applied ") || line.starts_with("dropped "));
        decisions.map(String::from).collect()
    }

    /// Checks the `walpost-replay` header of the topic's new records, and what became of each.
    #[track_caller]
    fn expect(&mut self, outbox: &Outbox, header: Option<&str>, decisions: &[&str]) {
        let records = outbox.records();
        let headers: Vec<_> =
            records[self.seen..].iter().map(|record| record.header("walpost-replay")).collect();
        assert_eq!(headers, vec![header; decisions.len()]);
        wait_until("the consumer has read the topic", || self.decisions().len() >= records.len());
        assert_eq!(self.decisions()[self.seen..], *decisions);
        self.seen = records.len();
    }

    /// Stops it as a service manager would, and waits until it has left its group.
    fn stop(self, outbox: &Outbox, group: &str) -> String {
        kill(self.process.pid, Signal::SIGTERM).unwrap();
        let tool = "consumer.group.ConsumerGroupCommand";
        let mut description = String::new();
        wait_until("the group is empty", || {
            description = outbox.kafka.tool(tool, &["--describe", "--group", group], "");
            !description.contains("rdkafka")
        });
        description
    }
}

#[test]
fn the_consumer_applies_each_event_once_and_once_more_for_each_replay() {
    let mut outbox = Outbox::bare();
    outbox.topic = outbox.kafka.create_topic(1, &[("max.message.bytes", "20000")]);
    let state = Postgres::start("");
    let db = state.connect("postgres");
    db.execute(include_str!("../../../examples/python-consumer/schema.sql"));
    let mut consumer = Consumer::start(&outbox, &state, "billing");
    let brokers = outbox.kafka.brokers();
    let backfill = ["--brokers", &brokers, "--backfill"];

    outbox.sql(super::OUTBOX_SQL);
    outbox.insert_versions("old", 1..=1, 0);
    outbox.init(&backfill).succeeds();
    consumer.expect(&outbox, Some("backfill"), &["applied old"]);

    // The slot is put back, as a crash of Postgres may do, so the next `run` repeats these events.
    outbox.sql("SELECT pg_copy_logical_replication_slot('walpost', 'saved')");
    outbox.insert_versions("a", 1..=2, 0);
    outbox.catch_up(&[]).succeeds();
    consumer.expect(&outbox, None, &["applied a", "applied a"]);
    outbox.drop_slot();
    outbox.sql("SELECT pg_copy_logical_replication_slot('saved', 'walpost')");
    outbox.sql("SELECT pg_drop_replication_slot('saved')");
    outbox.catch_up(&[]).succeeds();
    consumer.expect(&outbox, None, &["dropped a", "dropped a"]);

    for _ in 0..2 {
        outbox.replay(&["--key", "a"]).succeeds();
        consumer.expect(&outbox, Some("replay"), &["applied a", "applied a"]);
    }

    // A replay overtakes the stream, whose own copy is then a duplicate.
    outbox.insert_versions("early", 1..=1, 0);
    outbox.replay(&["--key", "early"]).succeeds();
    consumer.expect(&outbox, Some("replay"), &["applied early"]);
    outbox.catch_up(&[]).succeeds();
    consumer.expect(&outbox, None, &["dropped early"]);

    // Released events arrive after an event that has a higher position.
    let walpost = outbox.stream(PARK);
    outbox.insert_versions("parked", 1..=2, 1);
    outbox.insert_versions("b", 1..=1, 0);
    outbox.db.wait_for_slot();
    consumer.expect(&outbox, None, &["applied b"]);
    outbox.raise_limit();
    outbox.parked(&["retry", "--event-id", &event_id("parked", 1)]).succeeds();
    outbox.wait_for_drain();
    walpost.terminate().succeeds();
    consumer.expect(&outbox, None, &["applied parked", "applied parked"]);

    outbox.drop_slot();
    outbox.insert_versions("lost", 1..=1, 0);
    outbox.replay(&["--missing", "--key", "lost"]).succeeds();
    consumer.expect(&outbox, Some("missing"), &["applied lost"]);
    outbox.insert_versions("gap", 1..=1, 0);
    outbox.recover(&[]).succeeds();
    consumer.expect(&outbox, Some("recover"), &["applied gap"]);

    // A record that walpost did not send has no id.
    outbox.kafka.produce(&outbox.topic, &[("other", "{}")]);
    consumer.expect(&outbox, None, &["applied other"]);

    let applied = consumer.decisions().iter().filter(|line| line.starts_with("applied")).count();
    let (records, description) = (consumer.seen, consumer.stop(&outbox, "billing"));
    let row = description.lines().find(|line| line.starts_with("billing")).expect(&description);
    assert_eq!(row.split_whitespace().nth(3), Some(&*records.to_string()), "{description}");

    // With its offsets lost, it reads everything again, the replays too, and applies nothing.
    let again = Consumer::start(&outbox, &state, "billing-without-offsets");
    wait_until("the consumer has read the topic again", || again.decisions().len() == records);
    assert!(again.decisions().iter().all(|line| line.starts_with("dropped")));

    // Once Kafka has expired an event, a new backfill sends it again, but nobody has asked for it.
    outbox.kafka.delete_records(&outbox.topic, 0, records as i64);
    outbox.teardown(&["--force"]).succeeds();
    outbox.init(&[&backfill[..], &["key = 'old'"]].concat()).succeeds();
    wait_until("the consumer has read the backfill", || again.decisions().len() > records);
    assert_eq!(again.decisions()[records..], ["dropped old"]);
    assert_eq!(db.value("SELECT count(*) FROM order_history"), applied.to_string());
}

#[test]
fn an_event_whose_work_fails_is_applied_by_the_next_consumer() {
    let outbox = Outbox::plain();
    outbox.sql(include_str!("../../../examples/python-consumer/schema.sql"));
    outbox.sql("ALTER TABLE order_history ADD CONSTRAINT broken CHECK (event <> '2')");
    outbox.insert_versions("a", 1..=3, 0);
    outbox.catch_up(&[]).succeeds();

    let failing = Consumer::start(&outbox, &outbox.postgres, "shipping");
    wait_until("it has failed", || {
        fs::read_to_string(&failing.log).unwrap().contains("CheckViolation")
    });
    outbox.sql("ALTER TABLE order_history DROP CONSTRAINT broken");
    let _next = Consumer::start(&outbox, &outbox.postgres, "shipping");
    outbox.db.wait_until("bool_or(event = '3') FROM order_history");
    assert_eq!(outbox.db.column("SELECT event FROM order_history ORDER BY id"), ["1", "2", "3"]);
}
