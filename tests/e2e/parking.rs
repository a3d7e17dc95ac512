//! `--on-poison park`: what is parked, what flows meanwhile, and how it is released.

use harness::*;
use serde_json::json;

#[test]
fn an_oversized_version_blocks_its_key_alone_until_an_operator_decides() {
    for mode in MODES {
        let outbox = Outbox::limited();
        let dead_letters = outbox.kafka.create_topic(1, &[]);
        let flags = [mode, &["--dead-letter-topic", &dead_letters]].concat();
        let keys = ["skip", "letter", "swap", "retry"];
        let mut walpost = outbox.stream(&[&flags, PARK].concat());
        outbox.insert(1..=50_000, 100);
        keys.iter().for_each(|key| outbox.insert_versions(key, 1..=4, 3));
        outbox.insert(50_001..=100_000, 100);
        keys.iter().for_each(|key| outbox.insert_versions(key, 5..=5, 0));
        outbox.db.wait_for_slot();

        let (others, own): (Vec<_>, Vec<_>) = outbox
            .records()
            .into_iter()
            .partition(|record| record.header("aggregate-version").is_none());
        assert_eq!(assert_complete_and_ordered(&others, 100_000), 0);
        assert_eq!(keys.map(|key| versions_of(key, &own, mode)), [[1, 2]; 4]);
        let expected = keys.map(|key| json!([key, event_id(key, 3), 3, "blocked"]));
        assert_eq!(outbox.blocked(&["key", "event_id", "events", "state"]), json!(expected));
        walpost.wait_for_log(&format!("parked event {}", event_id("retry", 3)));

        // The following processes run without `--on-poison park`, and the keys still stay parked.
        let replacement = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&replacement, "3 rebuilt\r\n").unwrap();
        let replace = ["replace", "--payload-file", replacement.path().to_str().unwrap()];
        for (key, command) in
            keys.into_iter().zip([&["skip"][..], &["dead-letter"], &replace, &["retry"]])
        {
            drop(walpost);
            outbox.insert_versions(key, 6..=6, 0);
            walpost = outbox.stream(&flags);
            outbox.db.wait_until(&format!("count(*) = 4 FROM walpost.parked WHERE key = '{key}'"));
            if key == "retry" {
                outbox.raise_limit();
            }
            outbox.parked(&[command, &["--event-id", &event_id(key, 3)]].concat()).succeeds();
            outbox.db.wait_until(&format!("count(*) = 0 FROM walpost.parked WHERE key = '{key}'"));
        }
        keys.iter().for_each(|key| outbox.insert_versions(key, 7..=7, 0));
        outbox.wait_for_drain();

        let records = outbox.records();
        let (without, with) = (vec![1, 2, 4, 5, 6, 7], Vec::from_iter(1..=7));
        let found = keys.map(|key| versions_of(key, &records, mode));
        assert_eq!(found, [&without, &without, &with, &with].map(Vec::clone));
        let third = |key| {
            records.iter().find(|record| record.header("id") == Some(&event_id(key, 3))).unwrap()
        };
        assert_eq!(
            (&*third("swap").text(), third("swap").header("walpost-replaced")),
            ("3 rebuilt\r\n", Some("true"))
        );
        assert_eq!(third("retry").text().len(), OVERSIZED as usize);
        let [dead_letter] = &outbox.kafka.reader(&dead_letters).all()[..] else {
            panic!("not one dead letter")
        };
        assert_eq!(
            (dead_letter.header("id"), dead_letter.text().len()),
            (Some(&*event_id("letter", 3)), OVERSIZED as usize)
        );

        let actions = "SELECT action FROM walpost.actions WHERE role = 'postgres' AND operator <> '' AND at < now() ORDER BY id";
        assert_eq!(outbox.db.column(actions), ["skip", "dead-letter", "replace", "retry"]);
        let outcomes = outbox.db.column("SELECT outcome FROM walpost.outcomes ORDER BY position");
        assert_eq!(outcomes, ["skip", "dead-letter", "replace"]);
    }
}

#[test]
fn a_released_event_gives_the_same_record_as_a_streamed_one() {
    let mut outbox = Outbox::bare();
    outbox.sql("CREATE DATABASE legacy ENCODING 'LATIN1' TEMPLATE template0");
    outbox.db = outbox.postgres.connect("legacy");
    outbox.sql("CREATE PUBLICATION walpost FOR ALL TABLES");
    outbox.init(&["--no-partitions", "--payload-type", "bytea"]).succeeds();
    outbox.init(&["--slot", "direct"]).succeeds();
    outbox.sql(
        r#"INSERT INTO outbox (topic, key, payload, headers, aggregate_version)
           VALUES ('', 'é''$1\', '\x00ff27', '{"a": null, "": "é", "id": [1]}', 1),
                  ('', 'é''$1\', NULL, NULL, NULL), ('', '', '', '{}', 7), ('', NULL, 'x', NULL, NULL)"#,
    );
    let (direct, late) = (outbox.kafka.create_topic(1, &[]), unique("late"));
    outbox.catch_up(&["--slot", "direct", "--topic-template", &direct]).succeeds();
    outbox
        .catch_up(&[PARK, &["--topic-template", &late, "--topic-wait", "1s"]].concat())
        .succeeds();
    outbox.kafka.create_topic_named(&late, 1, &[]);
    outbox.parked(&["retry", "--all"]).exits(0, &["no walpost run holds"]);
    outbox.catch_up(&[]).succeeds();
    let [direct, late] = [direct, late].map(|topic| {
        let records = outbox.kafka.reader(&topic).all().into_iter();
        records.map(|record| Record { timestamp: 0, ..record }).collect::<Vec<_>>()
    });
    assert_eq!((late.len(), late), (4, direct));
}

#[test]
fn each_kind_of_poison_is_parked_and_one_with_no_key_parks_alone() {
    for mode in MODES {
        let mut outbox = Outbox::plain();
        outbox.topic = outbox.kafka.create_topic(1, &[("cleanup.policy", "compact")]);
        outbox.sql("ALTER TABLE outbox ALTER topic DROP NOT NULL; BEGIN");
        outbox.insert(1..=100, 5);
        outbox.sql(
            "INSERT INTO outbox (topic, key, payload, headers)
             VALUES (NULL, 'k0', '0', NULL), ('a b', 'k0', '0', NULL), ($topic, 'list', '0', '[1]'),
                    ($topic, 'huge', rpad('0', 17000000)::json, NULL), ($topic, NULL, '0', NULL),
                    ($topic, 'large', rpad('0', 2000000)::json, NULL), ($topic, NULL, '0', NULL),
                    ($topic, 'list', '0', NULL), ($topic, 'huge', '0', NULL)",
        );
        outbox.insert(101..=200, 5);
        outbox.sql("COMMIT");
        outbox.catch_up(&[mode, PARK].concat()).exits(0, &["parked=9"]);
        outbox.assert_delivered(mode, 200);
        let mut found =
            outbox.blocked(&["position", "cause", "events"]).as_array().unwrap().clone();
        found.sort_by_key(|block| block[0].to_string());
        let causes = [
            ("NULL", 1),
            ("not a legal", 1),
            ("headers cannot be read", 2),
            ("too large to read", 2),
            ("refuses", 1),
            ("too large for its topic", 1),
            ("refuses", 1),
        ];
        assert_eq!(found.len(), causes.len());
        for (block, (cause, events)) in found.iter().zip(causes) {
            assert!(block[1].as_str().unwrap().contains(cause) && block[2] == events, "{block}");
        }
    }
}

#[test]
fn a_missing_topic_is_parked_as_one_queue_and_stops_no_other_topic() {
    for mode in MODES {
        let mut outbox = Outbox::limited();
        let (present, typo) = (outbox.topic.clone(), unique("typo"));
        let flags = [mode, PARK, &["--topic-wait", "2s", "--max-parked-keys", "2"]].concat();
        let mut walpost = outbox.stream(&flags);
        outbox.sql("BEGIN");
        outbox.insert(1..=100, 5);
        outbox.topic = typo.clone();
        outbox.insert_versions("big", 1..=3, 2);
        outbox.insert(1..=500, 50);
        outbox.topic = present;
        outbox.insert(101..=200, 5);
        outbox.sql("COMMIT");
        outbox.db.wait_for_slot();
        outbox.assert_delivered(mode, 200);
        assert_eq!(outbox.blocked(&["topic", "whole_topic", "events"]), json!([[typo, true, 503]]));

        outbox.parked(&["retry", "--topic", &typo]).succeeds();
        walpost.wait_for_log("stays parked: its topic does not exist");

        // One of the released events is too large, and it blocks only its own key.
        outbox.kafka.create_topic_named(&typo, 3, &[("max.message.bytes", "20000")]);
        outbox.topic = typo;
        outbox.parked(&["retry", "--all"]).succeeds();
        outbox.insert(501..=600, 50);
        outbox.db.wait_for_slot();
        outbox.db.wait_until("count(*) = 2 FROM walpost.parked");
        assert_eq!(outbox.blocked(&["key", "whole_topic"]), json!([["big", false]]));
        let (big, others): (Vec<_>, Vec<_>) = outbox
            .records()
            .into_iter()
            .partition(|record| record.header("aggregate-version").is_some());
        assert_eq!(
            (versions_of("big", &big, mode), assert_complete_and_ordered(&others, 600)),
            (vec![1], 0)
        );
    }
}

#[test]
fn a_forbidden_topic_is_parked_whether_it_is_hidden_or_only_closed_to_writes() {
    let mut outbox = Outbox::plain();
    let prefix = unique("acl");
    let topics = ["hidden", "closed", "open"].map(|name| format!("{prefix}-{name}"));
    for topic in &topics {
        outbox.kafka.create_topic_named(topic, 3, &[]);
        outbox.topic = topic.clone();
        outbox.insert(1..=100, 5);
    }
    outbox.kafka.allow("relay", "Describe", &topics[1]);
    outbox.kafka.allow("relay", "Write", &topics[2]);
    let run = || {
        outbox
            .catch_up_over_sasl("PLAIN", PASSWORD)
            .args(PARK)
            .args(&["--topic-wait", "1s"])
            .finish()
    };
    run().succeeds();
    outbox.assert_delivered(AT_LEAST_ONCE, 100);
    let expected = json!([0, 1].map(|index| json!([topics[index], "its topic is forbidden", 100])));
    assert_eq!(outbox.blocked(&["topic", "cause", "events"]), expected);

    outbox.parked(&["retry", "--all"]).succeeds();
    run().exits(0, &["stays parked"]);
    assert_eq!(outbox.blocked(&["topic", "cause", "events"]), expected);
}

#[test]
fn past_the_limit_on_parked_keys_it_halts() {
    let outbox = Outbox::limited();
    ["a", "b", "c"].iter().for_each(|key| outbox.insert_versions(key, 1..=3, 2));
    let with_room_for = |keys| outbox.catch_up(&[PARK, &["--max-parked-keys", keys]].concat());
    with_room_for("2").exits(3, &[&event_id("c", 2), "--max-parked-keys"]);
    assert_eq!(outbox.blocked(&["key", "events"]), json!([["a", 2], ["b", 2]]));
    with_room_for("3").succeeds();
    assert_eq!(outbox.blocked(&["key", "events"]), json!([["a", 2], ["b", 2], ["c", 2]]));
}
