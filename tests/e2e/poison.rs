//! Events that cannot be sent.

use harness::*;
use serde_json::json;

const BAD_ID: &str = "00000000-0000-4000-8000-000000000bad";

/// Inserts events 1 to 200, the row `bad`, and events 201 to 400, all with key k0. `bad` is the SQL
/// for a topic, key, payload and headers.
fn insert_events_around(outbox: &Outbox, bad: &str) {
    outbox.insert(1..=100, 1);
    outbox.sql("BEGIN");
    outbox.insert(101..=200, 1);
    outbox.sql(&format!(
        "INSERT INTO outbox (event_id, topic, key, payload, headers) VALUES ('{BAD_ID}', {bad})"
    ));
    outbox.insert(201..=300, 1);
    outbox.sql("COMMIT");
    outbox.insert(301..=400, 1);
}

/// Runs walpost twice. The second halt shows that the first run did not confirm the poison event.
fn halts_after_200(outbox: &Outbox, flags: &[&str], says: &[&str]) -> Exit {
    let halt = || {
        let halted = outbox.run(flags).finish();
        halted.exits(3, &[&[BAD_ID], says].concat());
        assert_complete_and_ordered(&outbox.records(), 200);
        halted
    };
    halt();
    halt()
}

#[test]
fn only_the_oversized_event_among_small_ones_is_poison() {
    let mut outbox = Outbox::new();
    outbox.topic = outbox.kafka.create_topic(1, &[("max.message.bytes", "5000")]);
    insert_events_around(&outbox, "$topic, 'k0', rpad('0', 6000)::json, NULL");
    let halted = halts_after_200(
        &outbox,
        &[],
        &["key \"k0\"", &outbox.topic, "too large for its topic", "max.message.bytes"],
    );

    halted.advice().follow(&outbox.db).succeeds();
    let numbers: Vec<_> =
        outbox.records().iter().map(Record::number).skip_while(|&number| number != 0).collect();
    assert_eq!(numbers, [0].into_iter().chain(201..=400).collect::<Vec<_>>());
}

#[test]
fn an_event_that_the_broker_refuses_is_found_in_its_batch() {
    let mut outbox = Outbox::new();
    outbox.topic = outbox.kafka.create_topic(1, &[("cleanup.policy", "compact")]);
    insert_events_around(&outbox, "$topic, NULL, '0', NULL");
    let halted = halts_after_200(&outbox, &[], &["no key", "the broker refuses it"]);

    halted
        .advice()
        .choosing("to go on without it")
        .follow(&outbox.db)
        .exits(0, &["skipping", BAD_ID]);
    assert_complete_and_ordered(&outbox.records(), 400);
}

#[test]
fn a_row_that_cannot_become_a_record_halts_with_its_cause() {
    for (bad, flags, cause) in [
        (
            "E'a b\\n\\x1b', 'k0', '0', NULL",
            &[][..],
            "topic \"a b\\n\\u{1b}\") cannot be sent: its topic is not a legal name",
        ),
        ("NULL, 'k0', '0', NULL", &[], "\"topic\", which is NULL"),
        ("$topic, 'k0', '0', '[1]'", &[], "its headers cannot be read"),
        ("$topic, 'k0', rpad('0', 17000000)::json, NULL", &[], "its row is too large"),
        (
            "$topic, 'k0', rpad('0', 3000)::json, NULL",
            &["-X", "message.max.bytes=2000"],
            "too large for the producer",
        ),
    ] {
        let outbox = Outbox::new();
        outbox.sql("ALTER TABLE outbox ALTER topic DROP NOT NULL");
        insert_events_around(&outbox, bad);
        halts_after_200(&outbox, flags, &["key \"k0\"", cause]);
        outbox.catch_up(&["--skip-event", BAD_ID]).succeeds();
        assert_complete_and_ordered(&outbox.records(), 400);
    }
}

#[test]
fn lowering_the_size_limit_while_streaming_makes_no_smaller_event_poison() {
    let outbox = Outbox::new();
    let mut walpost = outbox.stream(&["-X", "linger.ms=50"]);
    outbox.insert(1..=10, 1);
    outbox.db.wait_for_slot();
    outbox.kafka.set_topic(&outbox.topic, "max.message.bytes", "2000");
    outbox.insert(11..=500, 1);
    walpost.wait_for_log("a batch is too large");
    outbox.db.wait_for_slot();
    assert_complete_and_ordered(&outbox.records(), 500);
}

#[test]
fn the_topic_decides_what_is_too_large() {
    let outbox = Outbox::new();
    let large_topic = outbox.kafka.create_topic(1, &[("max.message.bytes", "5000000")]);
    outbox.sql(&format!(
        "INSERT INTO outbox (topic, payload) VALUES ('{large_topic}', rpad('1', 3000000)::json)"
    ));
    outbox.catch_up(&["--max-buffer", "64kB"]).succeeds();
    assert_eq!(outbox.kafka.reader(&large_topic).all()[0].text().len(), 3_000_000);

    // Compressed, the same event fits under the default limit of 1 MB.
    outbox.sql("INSERT INTO outbox (topic, payload) VALUES ($topic, rpad('1', 3000000)::json)");
    outbox.catch_up(&["-X", "compression.type=zstd"]).succeeds();
    assert_eq!(outbox.values()[0].len(), 3_000_000);
}

#[test]
fn an_event_that_compression_makes_fit_is_not_skipped_however_the_property_is_spelt() {
    let outbox = Outbox::plain();
    let names = ["compression.codec", "topic.compression.type", "topic.compression.codec"];
    for (count, name) in (1..).zip(names) {
        outbox.sql("INSERT INTO outbox (topic, payload) VALUES ($topic, rpad('1', 2000000)::json)");
        outbox.catch_up(&["--on-poison", "skip", "-X", &format!("{name}=zstd")]).succeeds();
        assert_eq!(outbox.records().len(), count, "{name}");
    }
}

#[test]
fn the_advice_gets_past_two_poison_events_in_one_transaction() {
    let outbox = Outbox::new();
    outbox.sql(&format!(
        "INSERT INTO outbox (event_id, topic, payload)
         VALUES ('{BAD_ID}', 'a b', '0'), (DEFAULT, 'c d', '0'), (DEFAULT, $topic, '1')"
    ));
    let halted = outbox.catch_up(&["--skip-event", &BAD_ID.to_uppercase()]);
    halted.exits(3, &["c d"]).advice().follow(&outbox.db).succeeds();
    assert_eq!(outbox.values(), ["1"]);
}

/// In this encoding, byte 0x98 stands for no character.
fn in_win1251() -> Outbox<'static> {
    let mut outbox = Outbox::bare();
    outbox.sql("CREATE DATABASE legacy ENCODING 'WIN1251' TEMPLATE template0");
    outbox.db = outbox.postgres.connect("legacy");
    outbox.init(&["--no-partitions", "--payload-type", "text"]).succeeds();
    outbox
}

#[test]
fn bytes_that_cannot_be_converted_stop_it_and_can_be_sent_as_they_are() {
    for mode in MODES {
        let outbox = in_win1251();
        for byte in ["df", "98", "df"] {
            outbox.sql(&format!(
                "INSERT INTO outbox (topic, key, payload) VALUES ($topic, 'k', E'\\x{byte}')"
            ));
        }
        let stopped = outbox.catch_up(mode);
        stopped.exits(4, &["cannot convert", "0x98"]);
        stopped.advice().follow(&outbox.db).succeeds();
        let values: Vec<_> =
            outbox.records().into_iter().map(|record| record.value.unwrap()).collect();
        let repeated = usize::from(mode == AT_LEAST_ONCE && values.len() == 4);
        assert_eq!(values[repeated..], ["Я".as_bytes(), b"\x98", "Я".as_bytes()]);
    }
}

/// The walsender decodes ahead of walpost. It has already failed and released the slot when walpost
/// parks the earlier event.
#[test]
fn what_comes_before_a_walsenders_error_is_parked_and_the_error_is_reported() {
    for mode in MODES {
        let (outbox, flags) = (in_win1251(), [mode, PARK].concat());
        outbox.sql("INSERT INTO outbox (topic, key, payload) VALUES ('no topic', 'bad', '')");
        outbox.sql("INSERT INTO outbox (topic, key, payload) VALUES ($topic, 'k', E'\\x98')");

        let locker = outbox.postgres.connect("legacy");
        locker.execute("BEGIN; LOCK walpost.parking IN EXCLUSIVE MODE");
        let walpost = outbox.run(&flags).spawn();
        outbox.db.wait_until(
            "EXISTS (SELECT FROM pg_locks WHERE NOT granted)
             AND NOT (SELECT active FROM pg_replication_slots)",
        );
        locker.execute("COMMIT");
        let stopped = walpost.wait();
        stopped.exits(4, &["cannot convert", "0x98"]);
        assert!(!stopped.stderr.contains("does not hold the slot"), "{stopped:?}");
        assert_eq!(outbox.blocked(&["key", "events"]), json!([["bad", 1]]));

        stopped.advice().follow(&outbox.db).succeeds();
        assert_eq!(outbox.blocked(&["key", "events"]), json!([["bad", 1]]));
        let values: Vec<_> = outbox.records().into_iter().map(|record| record.value).collect();
        assert_eq!(values, [Some(vec![0x98])]);
    }
}
