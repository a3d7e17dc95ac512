//! `walpost verify`.

use harness::*;
use serde_json::{Value, json};

/// The counts that are not zero.
fn counts(exit: &Exit) -> Value {
    let counts = exit.report()["counts"].as_object().unwrap().clone();
    Value::Object(counts.into_iter().filter(|(_, count)| count != 0).collect())
}

fn listed(exit: &Exit) -> Value {
    let brief = |event: &Value| {
        json!([event["key"], event["version"], event["state"], event["overtaken"]["by"]])
    };
    exit.report()["events"].as_array().unwrap().iter().map(brief).collect()
}

#[test]
fn it_catches_a_missing_a_changed_and_a_reordered_event() {
    let outbox = Outbox::limited();
    for key in ["whole", "gap", "other", "moved", "swap"] {
        outbox.insert_versions(key, 1..=3, 0);
    }
    outbox.catch_up(&[]).succeeds();
    assert_eq!(counts(outbox.verify(&["--json"]).succeeds()), json!({ "delivered": 15 }));

    let mut records = outbox.records();
    let index = |records: &[Record], key, version| {
        records.iter().position(|r| r.header("id") == Some(&event_id(key, version))).unwrap()
    };
    records.push(records[index(&records, "whole", 1)].clone());
    records.remove(index(&records, "gap", 2));
    let [changed, moved, swapped] = ["other", "moved", "swap"].map(|key| index(&records, key, 2));
    records[changed].value = Some(b"22".into());
    records.swap(moved, moved + 1);
    // As if version 3 had been committed first.
    let positions = [swapped, swapped + 1].map(|index| records[index].headers.pop().unwrap());
    records.swap(swapped, swapped + 1);
    (swapped..).zip(positions).for_each(|(index, position)| records[index].headers.push(position));
    let copy = outbox.kafka.create_topic(3, &[]);
    outbox.kafka.produce_records(&copy, &records);

    let exit = outbox.verify(&["--json", "--topic-template", &copy]);
    exit.exits(1, &["4 events missing, changed or out of order", "replay --missing"]);
    let expected = json!([
        ["gap", 2, "missing", null],
        ["other", 2, "changed", null],
        ["moved", 2, "out_of_order", "position"],
        ["swap", 2, "out_of_order", "version"],
    ]);
    assert_eq!((listed(&exit), &exit.report()["duplicates"]), (expected, &json!(1)));
    let text = outbox.verify(&["--topic-template", &copy, "--key", "gap"]).stdout;
    assert!(text.contains(&event_id("gap", 2)) && text.contains("not checked"), "{text}");
    outbox.verify(&["--topic-template", &copy, "--key", "whole"]).succeeds();
}

#[test]
fn a_healthy_pipeline_under_load_passes() {
    for mode in MODES {
        let outbox = Outbox::new();
        let (mut walpost, load) = (outbox.stream(mode), VersionedWriters::start(&outbox));
        for round in 0..4 {
            load.wait_for_more(50);
            if round == 2 {
                drop(walpost);
                walpost = outbox.stream(mode);
            }
            let report = outbox.verify(&["--json", "--since", "1h"]).json();
            assert!(report["counts"]["delivered"].as_u64() >= Some(50), "{report}");
        }
        walpost.terminate().succeeds();
    }
}

#[test]
fn it_tells_apart_pending_parked_skipped_dead_lettered_and_replaced_events() {
    let outbox = Outbox::limited();
    let dead_letters = outbox.kafka.create_topic(1, &[]);
    let flags = [PARK, &["--dead-letter-topic", &dead_letters]].concat();
    ["stays", "skip", "letter", "new"].iter().for_each(|key| outbox.insert_versions(key, 1..=2, 1));
    let exit = outbox.verify(&["--json"]);
    assert_eq!(
        counts(exit.exits(5, &["none of the events could be checked"])),
        json!({ "on_its_way": 8 })
    );

    outbox.catch_up(&flags).succeeds();
    let payload = tempfile::NamedTempFile::new().unwrap();
    outbox.parked(&["skip", "--event-id", &event_id("skip", 1)]).succeeds();
    outbox.parked(&["dead-letter", "--event-id", &event_id("letter", 1)]).succeeds();
    outbox
        .parked(&[
            "replace",
            "--event-id",
            &event_id("new", 1),
            "--payload-file",
            payload.path().to_str().unwrap(),
        ])
        .succeeds();
    outbox.catch_up(&flags).succeeds();
    outbox.insert_versions("late", 1..=1, 0);
    let exit = outbox.verify(&["--json"]);
    let expected = json!({ "delivered": 3, "parked": 2, "skipped": 1, "dead_lettered": 1, "replaced": 1, "on_its_way": 1 });
    assert_eq!((counts(exit.succeeds()), &exit.report()["unchecked"]), (expected, &json!(1)));

    outbox.drop_slot();
    assert_eq!(counts(outbox.verify(&["--json"]).exits(1, &["walpost recover"]))["missing"], 1);
}

#[test]
fn events_that_retention_may_have_removed_are_not_reported_missing() {
    let outbox = Outbox::limited();
    outbox.insert_versions("k", 1..=6, 0);
    outbox.catch_up(&[]).succeeds();
    let records = outbox.records();
    let pick = |versions: &[usize]| {
        versions.iter().map(|version| records[version - 1].clone()).collect::<Vec<_>>()
    };
    let verify = |topic: &str| outbox.verify(&["--json", "--topic-template", topic]);

    // Retention removes the first three records, including the first copy of version 3.
    let cut = outbox.kafka.create_topic(3, &[]);
    outbox.kafka.produce_records(&cut, &pick(&[1, 2, 3, 4, 3, 4, 5, 6]));
    outbox.kafka.delete_records(&cut, records[0].partition, 3);
    assert_eq!(counts(verify(&cut).succeeds()), json!({ "delivered": 4, "may_be_removed": 2 }));

    // The record that retention removes here is older than every row, so version 1 is missing.
    let old = Record {
        timestamp: records[0].timestamp - 600_000,
        headers: Vec::new(),
        ..records[0].clone()
    };
    let deep = outbox.kafka.create_topic(3, &[]);
    outbox.kafka.produce_records(&deep, &[vec![old; 2], pick(&[2, 3, 4, 5, 6])].concat());
    outbox.kafka.delete_records(&deep, records[0].partition, 1);
    assert_eq!(counts(verify(&deep).exits(1, &[])), json!({ "delivered": 5, "missing": 1 }));

    // The offsets have no holes, so compaction has removed nothing.
    let compacted = outbox.kafka.create_topic(3, &[("cleanup.policy", "compact")]);
    outbox.kafka.produce_records(&compacted, &pick(&[2, 5]));
    assert_eq!(counts(verify(&compacted).exits(1, &[])), json!({ "delivered": 2, "missing": 4 }));
}

#[test]
fn events_that_compaction_may_have_removed_are_not_reported_missing() {
    let mut outbox = Outbox::limited();
    outbox.use_compacted_topic();
    outbox.insert_versions("k", 1..=3, 0);
    outbox.insert_versions("gone", 1..=1, 0);
    outbox.sql("INSERT INTO outbox (topic, key, payload) VALUES ($topic, 'gone', NULL)");
    outbox.sql("INSERT INTO outbox (id, topic, key) VALUES (101, $topic, 'n'), (100, $topic, 'n')");
    outbox.catch_up(&[]).succeeds();
    outbox.compact_until(3);
    assert_eq!(
        counts(outbox.verify(&["--json"]).succeeds()),
        json!({ "delivered": 3, "may_be_removed": 4 })
    );
    outbox.verify(&["--event-id", &event_id("k", 1)]).exits(5, &["could be checked"]);
    outbox.insert_versions("k", 4..=4, 0);
    outbox.drop_slot();
    assert_eq!(
        listed(outbox.verify(&["--json"]).exits(1, &[])),
        json!([["k", 4, "missing", null]])
    );
}

#[test]
fn an_event_id_gets_its_topic_partition_and_offset() {
    let outbox = Outbox::limited();
    outbox.insert_versions("k", 1..=3, 0);
    outbox.catch_up(&[]).succeeds();
    let event = &outbox.verify(&["--json", "--event-id", &event_id("k", 3).to_uppercase()]).json()
        ["events"][0];
    let answer = json!([event["state"], event["topic"], event["partition"], event["offset"]]);
    assert_eq!(answer, json!(["delivered", outbox.topic, outbox.records()[2].partition, 2]));
    outbox
        .verify(&["--event-id", &event_id("k", 1), "--event-id", &event_id("k", 4)])
        .exits(5, &[&event_id("k", 4)]);
    outbox.verify(&["--event-id", "'; --"]).exits(2, &["--event-id"]);
    outbox.verify(&["--topic", "another"]).exits(5, &["nothing could be checked"]);
    outbox.verify(&["--event-id-column", ""]).exits(2, &["--event-id-column"]);
}

#[test]
fn a_topic_that_it_may_not_read_is_not_checked() {
    let outbox = Outbox::limited();
    outbox.insert(1..=3, 1);
    outbox.catch_up(&[]).succeeds();
    let verify =
        |password| outbox.command_over_sasl(&["verify", "--json"], "PLAIN", password).finish();
    assert_eq!(counts(verify(PASSWORD).exits(5, &["is forbidden"])), json!({ "unreadable": 3 }));
    outbox.kafka.allow("relay", "Read", &outbox.topic);
    wait_until("the ACL applies", || verify(PASSWORD).code == Some(0));
}
