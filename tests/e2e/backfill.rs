//! `walpost init --backfill`.

use harness::*;

fn poller_outbox() -> Outbox<'static> {
    let outbox = Outbox::bare();
    outbox.sql(
        "CREATE TABLE outbox (id bigserial, event_id uuid DEFAULT gen_random_uuid(), topic text, key text, payload json,
                              created_at timestamptz DEFAULT now(), status text DEFAULT 'new')",
    );
    outbox
}

#[test]
fn a_killed_backfill_resumes_and_the_stream_follows_it_with_no_gap_or_overlap() {
    for mode in MODES {
        let outbox = poller_outbox();
        outbox.sql(
            "INSERT INTO outbox (topic, key, payload, status) VALUES ($topic, 'a0', '0', 'sent')",
        );
        let late = unique("late");
        let writers = outbox.writers();
        writers.wait_for_more(100);
        // The backfill stops at this row until its topic exists, so it can be killed half way.
        outbox.sql(&format!("INSERT INTO outbox (topic) VALUES ('{late}')"));
        writers.wait_for_more(100);
        let init =
            || outbox.command("init", mode).args(&["--backfill", "status = 'new'", "--json"]);
        let (mut reader, killed) = (outbox.reader(), init().spawn());
        reader.wait_for(50);
        drop(killed);

        let unfinished = ["backfill of slot \"walpost\" has not finished", "status = 'new'"];
        outbox.catch_up(mode).exits(4, &unfinished);
        outbox.init(&[]).exits(4, &unfinished);
        outbox.recover(&[]).exits(4, &unfinished);
        outbox.kafka.create_topic_named(&late, 1, &[]);
        let report = init().finish().json()["backfill"].clone();
        assert!(
            report["in_kafka"].as_u64() >= Some(50) && report["sent"].as_u64() >= Some(90),
            "{report}"
        );
        writers.wait_for_more(100);
        let count = writers.finish();
        outbox.catch_up(mode).succeeds();
        assert_eq!(init().finish().json()["backfill"]["sent"], 0);
        outbox.assert_delivered(EXACTLY_ONCE, count);
        let marks: Vec<_> = outbox
            .records()
            .iter()
            .map(|record| record.header("walpost-replay") == Some("backfill"))
            .collect();
        assert!(marks.contains(&true) && marks.contains(&false));
        assert_eq!(outbox.db.slots(), ["walpost"]);
    }
}

#[test]
fn a_backfill_with_wrong_flags_or_an_existing_slot_changes_nothing() {
    let outbox = poller_outbox();
    outbox.insert(1..=3, 1);
    let init = |flags: &[&str]| outbox.command("init", flags).finish();
    init(&["--backfill", "state = 'new'"])
        .exits(2, &["\"state\" does not exist", "correct --backfill"]);
    init(&["--backfill", ""]).exits(2, &["write a condition"]);
    init(&["--backfill", "--table", "outbux"]).exits(4, &["does not exist", "--table"]);
    init(&["--backfill", "--key-column", "kee"]).exits(4, &["Its columns are"]);
    outbox.init(&["--key-column", "kee"]).exits(4, &["Its columns are"]);
    init(&["--backfill", "--layout", "debezium", "--topic-column", "topic"])
        .exits(2, &["no key column", "--key-column ''"]);
    outbox.init(&["--backfill"]).exits(2, &["--brokers"]);
    assert_eq!(outbox.db.value("SELECT count(*) FROM pg_publication"), "0");

    outbox.init(&[]).succeeds();
    init(&["--backfill"]).exits(4, &["a backfill must come before its slot", "walpost replay"]);
    assert_eq!(outbox.records(), []);
}

#[test]
fn poison_halts_a_backfill_or_is_parked_and_a_forced_teardown_cancels_the_backfill() {
    let outbox = poller_outbox();
    outbox.insert(1..=2, 2);
    outbox.sql("INSERT INTO outbox (topic, key, payload) VALUES ($topic, 'k1', to_json(repeat('x', 2000000)))");
    outbox.insert(3..=4, 2);
    let init = |flags: &[&str]| outbox.command("init", flags).args(&["--backfill"]).finish();
    init(&[]).exits(3, &["too large", "The backfill has not finished"]);
    let refused = outbox.teardown(&[]);
    let advice = refused.exits(4, &["walpost init --backfill"]).advice();
    advice.choosing("to give those events up").follow(&outbox.db).succeeds();
    outbox.sql("DELETE FROM outbox WHERE id < 3");

    assert!(init(PARK).succeeds().stdout.ends_with("sent    1 of 3 rows; 2 parked\n"));
    outbox
        .parked(&[
            "skip",
            "--event-id",
            &outbox.db.value("SELECT event_id FROM outbox WHERE id = 3"),
        ])
        .succeeds();
    outbox.catch_up(PARK).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 4);
}

#[test]
fn a_resumed_backfill_sends_a_row_that_is_identical_to_one_already_in_kafka() {
    let outbox = poller_outbox();
    outbox.sql(
        "INSERT INTO outbox (event_id, topic, key, payload)
         SELECT md5('one')::uuid, topic, 'lamp', to_json(n) FROM (VALUES ($topic, 1), ($topic, 0), ('?', 2), ($topic, 1)) rows(topic, n)",
    );
    let init = |flags: &[&str]| outbox.command("init", flags).args(&["--backfill"]).finish();
    init(EXACTLY_ONCE).exits(3, &["not a legal name"]);
    assert!(
        init(PARK)
            .succeeds()
            .stdout
            .ends_with("sent    1 of 4 rows; 2 already in Kafka; 1 parked\n")
    );
    assert_eq!(outbox.values(), ["1", "0", "1"]);
    assert_eq!(outbox.verify(&["--json"]).json()["duplicates"], 0);
    assert_eq!(outbox.db.value("SELECT delivery FROM walpost.pipelines"), "exactly-once");
}
