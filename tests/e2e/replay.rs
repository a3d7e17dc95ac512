//! `walpost replay`.

use std::time::{Duration, Instant};

use harness::*;

fn replayed(outbox: &Outbox) -> Vec<Record> {
    outbox
        .records()
        .into_iter()
        .filter(|record| record.header("walpost-replay").is_some())
        .collect()
}

/// Commits events that the stream never has, as if Kafka had lost them.
fn insert_without_streaming(outbox: &Outbox, insert: impl FnOnce()) {
    outbox.catch_up(&[]).succeeds();
    insert();
    outbox.drop_slot();
    outbox.sql("DELETE FROM walpost.pipelines");
    outbox.init(&[]).succeeds();
}

#[test]
fn a_replayed_record_equals_the_streamed_one_except_for_the_replay_header() {
    for (payload_type, payload) in [("json", r#"'{"b":  1, "a": "é"}'"#), ("bytea", r"'\x00ff'")] {
        let outbox = Outbox::bare();
        outbox.init(&["--payload-type", payload_type]).succeeds();
        outbox.sql("ALTER DATABASE postgres SET TimeZone = 'Asia/Tokyo'; ALTER DATABASE postgres SET bytea_output = escape");
        let old = outbox.old_partition(9);
        outbox.sql(&format!(
            r#"INSERT INTO outbox (topic, key, payload, headers, aggregate_version, created_at)
               SELECT $topic, 'k' || n % 4, CASE WHEN n > 1 THEN {payload}::{payload_type} END, '{{"a": null, "id": [1]}}', n,
                      now() - n % 2 * interval '9 days' FROM generate_series(1, 12) n"#
        ));
        let header = ["--header", "at=created_at"];
        outbox.catch_up(&[EXACTLY_ONCE, &header].concat()).succeeds();
        assert!(!outbox.attached().contains(&old));
        outbox.sql("ALTER TABLE outbox ADD note text");
        let state = "SELECT format('%s %s', confirmed_flush_lsn, p) FROM pg_replication_slots, walpost.progress p";
        let checkpoints = || {
            let all = outbox.kafka.reader(CHECKPOINT_TOPIC).all().into_iter();
            all.filter(|record| {
                record
                    .key
                    .as_ref()
                    .is_some_and(|key| key.starts_with(outbox.pipeline_id().as_bytes()))
            })
            .count()
        };
        let (streamed, before) = (outbox.records(), (outbox.db.value(state), checkpoints()));

        outbox.replay(&[&["--all", "--where", "true"][..], &header].concat()).exits(2, &["--all"]);
        outbox.replay(&[&["--where", "note IS NULL -- all;"][..], &header].concat()).succeeds();
        let bare = |mut records: Vec<Record>| {
            records.iter_mut().for_each(|record| (_, record.timestamp) = (record.headers.pop(), 0));
            records.sort_by_key(|record| record.partition);
            records
        };
        assert_eq!(bare(replayed(&outbox)), bare(streamed));
        assert_eq!((outbox.db.value(state), checkpoints()), before);
        assert_eq!(outbox.verify(&[&["--json"][..], &header].concat()).json()["duplicates"], 12);
    }
}

#[test]
fn each_key_is_ordered_by_version_if_it_has_one_and_otherwise_by_id() {
    let outbox = Outbox::limited();
    outbox.sql(
        "INSERT INTO outbox (id, topic, key, payload, aggregate_version) VALUES
         (1, $topic, 'v', '3', 10), (2, $topic, 'v', '1', 8), (3, $topic, 'v', '2', 9),
         (6, $topic, 'n', '6', NULL), (4, $topic, 'n', '4', NULL), (5, $topic, 'n', '5', NULL),
         (7, $topic, 'm', '7', NULL), (9, $topic, 'm', '8', 1), (8, $topic, 'm', '9', 2), (10, $topic, 'm', '10', NULL),
         (11, $topic, 'm', '11', 3)",
    );
    let elsewhere = outbox.kafka.create_topic(1, &[]);
    outbox.replay(&["--all", "--to-topic", &elsewhere]).succeeds();
    let numbers: Vec<_> =
        outbox.kafka.reader(&elsewhere).all().iter().map(Record::number).collect();
    assert_eq!((numbers, outbox.records()), ((1..=11).collect(), vec![]));

    let began = Instant::now();
    outbox.replay(&["--all", "--rate", "10"]).succeeds();
    assert!(began.elapsed() >= Duration::from_secs(1));
    outbox.assert_delivered(EXACTLY_ONCE, 11);
    outbox.catch_up(&[]).succeeds();
    assert_eq!(
        outbox.verify(&["--json", "--key", "m", "--until", "1ms"]).report()["counts"]["repaired"],
        0
    );
}

#[test]
fn filters_take_times_as_people_type_them() {
    let outbox = Outbox::plain_on(Postgres::start("timezone = 'Europe/Berlin'"), Kafka::shared());
    outbox.sql(
        "INSERT INTO outbox (topic, key, created_at) VALUES
         ($topic, 'a', '2020-12-23 22:30Z'), ($topic, 'it''s', '2020-12-23 23:30Z'), ('other', '-1', '2020-12-24 12:00Z'),
         ($topic, 'a', now() - interval '7 hours'), ($topic, 'a', now())",
    );
    let id = outbox.db.value("SELECT event_id FROM outbox LIMIT 1");
    for (flags, rows) in [
        (&["--since", "6h"][..], 1),
        (&["--since", "8 hours ago", "--until", "1h 30m"], 1),
        (&["--since", "2020-12-24"], 4),
        (&["--until", "2020-12-24T00:00:00Z"], 2),
        (&["--until", "2020-12-24t01:00:00.5+01:00"], 2),
        (&["--since", " 2020-12-24 13:00:00.000001+01 "], 2),
        (&["--since", "'2020-12-24 12:00:00 UTC'"], 3),
        (&["--key", "it's", "--key", "-1"], 2),
        (&["--topic", "other"], 1),
        (&["--event-id", &id], 1),
        (&["--where", "outbox.key = 'a' OR key = '$1'", "--until", "1d"], 1),
    ] {
        assert_eq!(
            outbox.replay(&[&["--dry-run", "--json"], flags].concat()).json()["sent"],
            rows,
            "{flags:?}"
        );
    }
    for (flags, says) in [
        (&[][..], "--all"),
        (&["--since", "lately"], "such as 6h"),
        (&["--since", "1h", "--until", "2h"], "is not before"),
        (&["--where", "kye = 'a'"], "kye"),
        (&["--where", "true); COMMIT; DELETE FROM outbox WHERE (true"], "cannot be chosen"),
        (&["--where", "nextval('outbox_id_seq') > 0"], "read-only"),
        (&["--since", "1h", "--time-column", "key"], "no timestamp column"),
        (&["--all", "--rate", "0"], "from 1"),
        (&["--all", "--out-of-order"], "--missing"),
    ] {
        outbox.replay(flags).exits(2, &[says]);
    }
    outbox.replay(&["--key", "nobody"]).exits(5, &["no retained row"]);
    assert_eq!(
        (outbox.records(), outbox.db.value("SELECT count(*) FROM outbox")),
        (vec![], "5".into())
    );
}

#[test]
fn a_missing_event_follows_later_ones_only_when_asked_and_then_counts_as_repaired() {
    let outbox = Outbox::limited();
    ["tail", "middle"].iter().for_each(|key| outbox.insert_versions(key, 1..=1, 0));
    insert_without_streaming(&outbox, || {
        ["tail", "middle"].iter().for_each(|key| outbox.insert_versions(key, 2..=3, 0))
    });
    outbox.insert_versions("middle", 4..=4, 0);
    outbox.catch_up(&[]).succeeds();
    outbox.insert_versions("later", 1..=1, 0);
    assert_eq!(outbox.verify(&["--json"]).exits(1, &[]).report()["counts"]["missing"], 4);

    outbox
        .replay(&["--missing", "--event-id", &event_id("middle", 3)])
        .exits(4, &["--out-of-order"]);
    let plan = outbox.verify(&[]).exits(1, &[]).advice().follow(&outbox.db);
    let held_back = plan.succeeds().advice().follow(&outbox.db);
    held_back.exits(4, &["2 missing events held back", "--out-of-order"]);
    assert_eq!(replayed(&outbox).len(), 2);
    held_back.advice().follow(&outbox.db).succeeds();
    let versions =
        ["tail", "middle", "later"].map(|key| versions_of(key, &outbox.records(), EXACTLY_ONCE));
    assert_eq!(versions, [vec![1, 2, 3], vec![1, 4, 2, 3], vec![]]);
    assert_eq!(outbox.verify(&["--json"]).json()["counts"]["repaired"], 4);
}

#[test]
fn it_overtakes_no_parked_event_and_sends_no_skipped_one() {
    let outbox = Outbox::limited();
    outbox.insert_versions("stuck", 1..=2, 1);
    outbox.insert_versions("free", 1..=2, 1);
    outbox.catch_up(PARK).succeeds();
    outbox.parked(&["skip", "--event-id", &event_id("free", 1)]).succeeds();
    outbox.catch_up(PARK).succeeds();
    outbox.insert_versions("stuck", 3..=3, 0);
    let held_back = outbox.replay(&["--all", "--json"]);
    assert!(held_back.advice().follow(&outbox.db).succeeds().stdout.contains("stuck"));
    let report = held_back.exits(4, &["parked"]).report();
    assert_eq!([&report["sent"], &report["behind_parked"], &report["given_up"]], [1, 3, 1]);
    assert_eq!(
        replayed(&outbox).iter().map(|record| record.header("id").unwrap()).collect::<Vec<_>>(),
        [event_id("free", 2)]
    );
}

#[test]
fn it_stops_at_an_event_that_the_broker_refuses_with_all_before_it_sent_once() {
    let mut outbox = Outbox::limited();
    outbox.topic = outbox.kafka.create_topic(1, &[("cleanup.policy", "compact")]);
    outbox.insert(1..=150, 5);
    outbox.sql(&format!(
        "INSERT INTO outbox (event_id, topic) VALUES ('{}', $topic)",
        event_id("nokey", 1)
    ));
    outbox.insert(151..=300, 5);
    outbox
        .replay(&["--all"])
        .exits(3, &[&event_id("nokey", 1), "150 events were sent", "--skip-event"]);
    outbox.assert_delivered(EXACTLY_ONCE, 150);
    let advice = outbox.replay(&["--where", "id > 150"]).exits(3, &[]).advice();
    advice.choosing("to go on without it").follow(&outbox.db).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 300);
    outbox.replay(&["--all", "--to-topic", "absent"]).exits(4, &["does not exist"]);
}
