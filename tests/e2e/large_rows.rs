//! Events of many megabytes: parking them, and reading them back from the table.

use std::fs;

use harness::*;
use serde_json::json;

use crate::schema::at_version;

/// SQL for a JSON string of this many million letters.
fn payload(letter: char, megabytes: usize) -> String {
    format!("to_json(repeat('{letter}', {megabytes}000000))")
}

fn insert(outbox: &Outbox, key: &str, payload: &str) {
    let id = event_id(key, 1);
    outbox.sql(&format!(
        "INSERT INTO outbox (event_id, topic, key, payload) VALUES ('{id}', $topic, '{key}', {payload})"
    ));
}

#[test]
fn large_empty_and_null_values_are_parked_and_released_unchanged_on_either_schema() {
    for outbox in [Outbox::new(), at_version(3)] {
        let header = "h".repeat(2_000_000);
        insert(&outbox, "k", &payload('x', 5));
        outbox.sql(&format!(
            "INSERT INTO outbox (topic, key, payload, headers) VALUES
             ($topic, 'k', NULL, NULL), ($topic, '', NULL, json_build_object('h', repeat('h', {}))), ($topic, NULL, {}, NULL)",
            header.len(),
            payload('y', 2)
        ));
        outbox.catch_up(PARK).succeeds();
        assert_eq!(outbox.blocked(&["key", "events"]), json!([["k", 2], ["", 1], [null, 1]]));
        let shown = outbox.parked(&["show", "--json", "--event-id", &event_id("k", 1)]).json();
        assert_eq!(shown["payload"].as_str().map(str::len), Some(5_000_002));

        let file = outbox.postgres.server.dir.join("replacement");
        fs::write(&file, vec![0xff; 6_000_000]).unwrap();
        let replace = ["replace", "--event-id", &event_id("k", 1), "--payload-file"];
        outbox.parked(&[&replace[..], &[file.to_str().unwrap()]].concat()).succeeds();
        outbox.kafka.set_topic(&outbox.topic, "max.message.bytes", "10000000");
        outbox.parked(&["retry", "--all"]).succeeds();
        outbox.catch_up(PARK).succeeds();

        let mut records = outbox.records();
        records.sort_by_key(|record| record.key.clone());
        let sizes = |record: &Record| {
            (record.key.as_ref().map(Vec::len), record.value.as_ref().map(Vec::len))
        };
        assert_eq!(
            Vec::from_iter(records.iter().map(sizes)),
            [(None, Some(2_000_002)), (Some(0), None), (Some(1), Some(6_000_000)), (Some(1), None)]
        );
        assert!(records[1].header("h") == Some(&header));
        assert!(records[2].value == Some(fs::read(&file).unwrap()));
    }
}

#[test]
fn a_large_row_is_compared_and_sent_whole_and_one_that_run_skipped_is_reported() {
    for column_type in ["json", "bytea"] {
        let outbox = Outbox::plain();
        let typed = |json: String| match column_type {
            "json" => json,
            _ => format!("convert_to({json}::text, 'UTF8')"),
        };
        outbox.sql(&format!(
            "ALTER TABLE outbox ALTER payload DROP DEFAULT, ALTER payload TYPE {column_type} USING NULL"
        ));
        outbox.kafka.set_topic(&outbox.topic, "max.message.bytes", "10000000");
        insert(&outbox, "same", &typed(payload('x', 5)));
        insert(&outbox, "edited", &typed(payload('x', 5)));
        insert(&outbox, "grown", "NULL");
        insert(&outbox, "huge", &typed(payload('x', 17)));
        outbox.catch_up(SKIP).exits(0, &["too large to read"]);

        let sample = outbox.command("doctor", &["--sample", "1", "--json"]).finish().report();
        assert_eq!(sample[0]["event_id"], event_id("huge", 1));
        assert!(sample[0]["poison"].as_str().is_some_and(|why| why.contains("too large to read")));

        outbox.drop_slot();
        insert(&outbox, "lost", &typed(payload('z', 5)));
        assert_eq!(outbox.recover(&["--json"]).json()["sent"], 1);
        let replayed = outbox.replay(&["--key", "same", "--key", "huge", "--json"]).json();
        assert_eq!(json!([replayed["sent"], replayed["given_up"]]), json!([1, 1]));
        outbox.replay(&["--event-id", &event_id("huge", 1)]).exits(3, &["too large"]);

        // One row now differs from its record only in its letters, and another is no tombstone any more.
        for (key, megabytes) in [("edited", 5), ("grown", 17)] {
            let payload = typed(payload('y', megabytes));
            outbox.sql(&format!("UPDATE outbox SET payload = {payload} WHERE key = '{key}'"));
        }
        let keys = ["same", "edited", "grown", "huge", "lost"];
        let ids = keys.map(|key| format!("--event-id={}", event_id(key, 1)));
        let report =
            outbox.verify(&[&["--json"], &ids.each_ref().map(String::as_str)[..]].concat());
        let events = report.report()["events"].as_array().unwrap().clone();
        assert_eq!(
            json!(Vec::from_iter(events.iter().map(|it| [
                &it["key"],
                &it["state"],
                &it["copies"]
            ]))),
            json!([
                ["same", "delivered", 2],
                ["edited", "changed", 1],
                ["grown", "changed", 1],
                ["huge", "skipped", 0],
                ["lost", "delivered", 1]
            ])
        );
    }
}
