//! `--on-poison skip` and `dead-letter`.

use harness::*;

fn dead_letters_to(topic: &str) -> [&str; 4] {
    ["--on-poison", "dead-letter", "--dead-letter-topic", topic]
}

/// Its topic refuses [`INSERT_REFUSED`], which is so close to the bound that only the broker can tell.
fn with_bounded_timestamps() -> (Outbox<'static>, [&'static str; 2]) {
    let mut outbox = Outbox::plain();
    outbox.topic = outbox.kafka.create_topic(1, &[("message.timestamp.before.max.ms", "3600000")]);
    (outbox, ["--timestamp-column", "created_at"])
}

const INSERT_REFUSED: &str =
    "INSERT INTO outbox (topic, key, created_at) VALUES ($topic, 'k0', now() - interval '3601 s')";

#[test]
fn skip_logs_and_counts_the_poison_event_and_none_of_its_batch() {
    for mode in MODES {
        let (outbox, timestamps) = with_bounded_timestamps();
        outbox.insert(1..=100, 1);
        outbox.sql(&format!("{INSERT_REFUSED}, ('a b', 'k0', now())"));
        outbox.insert(101..=200, 1);
        let run = outbox.catch_up(&[mode, SKIP, &timestamps].concat());
        run.exits(
            0,
            &[
                "skipping event",
                "the broker refuses it",
                "not a legal name",
                "skipped=2 dead_lettered=0",
            ],
        );
        outbox.assert_delivered(mode, 200);
        assert_eq!(outbox.db.column("SELECT outcome FROM walpost.outcomes"), ["skip", "skip"]);
    }
}

#[test]
fn a_dead_letter_has_the_event_or_else_points_to_its_row() {
    for mode in MODES {
        let outbox = Outbox::limited();
        let dead_letters = outbox.kafka.create_topic(1, &[("max.message.bytes", "100000")]);
        outbox.insert_versions("k", 1..=3, 2);
        outbox.sql("INSERT INTO outbox (topic, key, payload, aggregate_version) VALUES ($topic, 'k', rpad('4', 200000)::json, 4)");
        outbox.insert_versions("k", 5..=5, 0);
        let flags = [mode, &dead_letters_to(&dead_letters)].concat();
        outbox.catch_up(&flags).exits(0, &["dead_lettered=2"]);
        assert_eq!(versions_of("k", &outbox.records(), EXACTLY_ONCE), [1, 3, 5]);

        let [whole, pointer] = &outbox.kafka.reader(&dead_letters).all()[..] else {
            panic!("not two dead letters")
        };
        for dead_letter in [whole, pointer] {
            assert_eq!(
                (dead_letter.key.as_deref(), dead_letter.header("walpost-topic")),
                (Some(&b"k"[..]), Some(&*outbox.topic))
            );
            assert!(
                dead_letter.header("walpost-cause").unwrap().contains("too large for its topic")
            );
        }
        assert_eq!(
            (whole.text().len(), whole.header("walpost-pointer")),
            (OVERSIZED as usize, None)
        );
        let row = serde_json::json!({
            "table": "public.outbox",
            "event_id": outbox.db.value("SELECT event_id FROM outbox WHERE aggregate_version = 4"),
            "position": pointer.position(),
        });
        assert_eq!(
            (pointer.text(), pointer.header("walpost-pointer")),
            (row.to_string(), Some("true"))
        );
    }
}

#[test]
fn with_compression_the_broker_decides_what_is_too_large() {
    for mode in MODES {
        let outbox = Outbox::limited();
        let dead_letters = outbox.kafka.create_topic(1, &[("max.message.bytes", "20000")]);
        outbox.insert_versions("k", 1..=2, 2);
        outbox.sql(
            "INSERT INTO outbox (topic, key, payload, aggregate_version)
             SELECT $topic, 'k', json_agg(md5(n::text)), 3 FROM generate_series(1, 5000) n",
        );
        outbox.insert_versions("k", 4..=4, 0);
        outbox
            .catch_up(
                &[mode, &dead_letters_to(&dead_letters), &["-X", "compression.type=zstd"]].concat(),
            )
            .succeeds();
        assert_eq!(versions_of("k", &outbox.records(), mode), [1, 2, 4]);
        let dead_letters = outbox.kafka.reader(&dead_letters).all();
        assert_eq!(
            dead_letters
                .iter()
                .map(|dead_letter| dead_letter.header("walpost-pointer"))
                .collect::<Vec<_>>(),
            [Some("true")]
        );
    }
}

#[test]
fn a_dead_letter_that_is_refused_too_halts() {
    for mode in MODES {
        let outbox = Outbox::limited();
        let dead_letters = outbox.kafka.create_topic(1, &[("cleanup.policy", "compact")]);
        outbox.insert(1..=10, 1);
        outbox.sql("INSERT INTO outbox (topic) VALUES ('a b')");
        outbox.insert(11..=20, 1);
        let halted = outbox.catch_up(&[mode, &dead_letters_to(&dead_letters)].concat());
        halted
            .exits(3, &["topic \"a b\"", "its dead letter cannot be sent", "--dead-letter-topic"]);
        outbox.assert_delivered(mode, 10);
    }
}

#[test]
fn a_missing_topic_is_waited_for_and_never_skipped_or_dead_lettered() {
    let dead_letters = Kafka::shared().create_topic(1, &[]);
    for policy in [SKIP, &dead_letters_to(&dead_letters)] {
        let mut outbox = Outbox::unrecorded_on(Postgres::start(""), Kafka::shared());
        outbox.topic = unique("late");
        outbox.sql("INSERT INTO outbox (topic) VALUES ('a b')");
        outbox.insert(1..=10, 1);
        let mut walpost = outbox.stream(&[policy, &["--topic-wait", "1s"]].concat());
        walpost.wait_for_log("all events wait for it; the first is the event at");
        outbox.db.wait_for_status_updates();
        outbox.kafka.create_topic_named(&outbox.topic, 1, &[]);
        outbox.db.wait_for_slot();
        outbox.assert_delivered(EXACTLY_ONCE, 10);
    }
    assert_eq!(Kafka::shared().reader(&dead_letters).all().len(), 1);
}

#[test]
fn a_topic_with_a_small_limit_still_gets_batches() {
    let outbox = Outbox::limited();
    outbox.insert_versions("bad", 1..=1, 1);
    outbox.insert(1..=20_000, 10);
    let run = outbox.catch_up(&[SKIP, &["--log-level", "debug", "-X", "debug=protocol"]].concat());
    let requests = run.succeeds().stderr.matches("Sent ProduceRequest").count();
    assert!((100..2_000).contains(&requests), "{requests} requests");
    outbox.assert_delivered(EXACTLY_ONCE, 20_000);
}

#[test]
fn the_rest_of_a_refused_batch_is_still_sent_in_batches() {
    for mode in MODES {
        let (outbox, timestamps) = with_bounded_timestamps();
        for low in [1, 5_001, 10_001] {
            outbox.insert(low..=low + 2_499, 10);
            outbox.sql(INSERT_REFUSED);
            outbox.insert(low + 2_500..=low + 4_999, 10);
        }
        let flags =
            [mode, SKIP, &timestamps, &["--log-level", "debug", "-X", "debug=protocol"]].concat();
        let run = outbox.catch_up(&flags);
        let requests = run.exits(0, &["skipped=3 "]).stderr.matches("Sent ProduceRequest").count();
        assert!(requests < 2_000, "{requests} requests");
        outbox.assert_delivered(mode, 15_000);
    }
}

#[test]
fn a_dead_letter_never_goes_to_its_events_own_topic() {
    let outbox = Outbox::limited();
    outbox.insert_versions("k", 1..=3, 2);
    let halted = outbox.catch_up(&dead_letters_to(&outbox.topic));
    halted.exits(3, &["the event's own topic", "name another --dead-letter-topic"]);
    assert_eq!(versions_of("k", &outbox.records(), AT_LEAST_ONCE), [1]);
}
