//! What `walpost parked` prints and refuses.

use harness::*;
use serde_json::json;

#[test]
fn list_and_show_print_users_text_as_text() {
    let outbox = Outbox::limited();
    assert_eq!(outbox.parked(&["list"]).succeeds().stdout, "nothing is parked\n");
    outbox.insert_versions("k", 1..=3, 2);
    outbox.sql(r"INSERT INTO outbox (topic, key) VALUES (E'a\n\x1b[2J', E'\x1b')");
    outbox.catch_up(PARK).succeeds();
    outbox.sql("UPDATE walpost.parked SET parked_at = parked_at - interval '2 hours'");

    let list = outbox.parked(&["list"]).stdout;
    let lines: Vec<Vec<_>> =
        list.lines().map(|line| line.split_whitespace().take(6).collect()).collect();
    assert_eq!(lines[1], [&outbox.topic, "k", "blocked", "2", "2h", &event_id("k", 2)]);
    assert_eq!((lines.len(), &lines[2][..2]), (3, &[r"a\n\u{1b}[2J", r"\u{1b}"][..]));

    let show = |version, flags: &[&str]| {
        outbox.parked(
            &[&["show", "--event-id", &event_id("k", version).to_uppercase()], flags].concat(),
        )
    };
    let text = show(2, &[]).stdout;
    assert!(text.contains("too large for its topic") && text.contains("(30000 bytes)"), "{text}");
    assert_eq!(show(2, &["--payload"]).stdout, format!("{:30000}", "2"));
    let waiting = show(3, &["--json"]).json();
    let fields = [&waiting["state"], &waiting["payload"], &waiting["blocked"]["event_id"]];
    assert_eq!(json!(fields), json!(["waiting", "3", event_id("k", 2)]));
    let advice = show(1, &[]).exits(2, &["no parked event"]).advice();
    assert_eq!(advice.follow(&outbox.db).succeeds().stdout.lines().count(), 3);
}

#[test]
fn no_command_lets_an_event_pass_the_one_before_it() {
    let outbox = Outbox::limited();
    outbox.insert_versions("k", 1..=5, 2);
    let mut walpost = outbox.stream(PARK);
    outbox.db.wait_for_slot();
    let decide =
        |command, version| outbox.parked(&[command, "--event-id", &event_id("k", version)]);
    let advice = decide("retry", 3).exits(4, &["it waits behind", &event_id("k", 2)]).advice();
    assert!(advice.follow(&outbox.db).succeeds().stdout.contains(&event_id("k", 2)));
    decide("skip", 3).succeeds();
    decide("skip", 4).succeeds();
    decide("retry", 4).succeeds();
    decide("retry", 2).succeeds();
    walpost.wait_for_log("stays parked: it is too large");
    decide("dead-letter", 2).succeeds();
    walpost.wait_for_log("stays parked: its dead letter cannot be sent to --dead-letter-topic: its topic does not exist");
    assert_eq!(versions_of("k", &outbox.records(), EXACTLY_ONCE), [1]);

    walpost.terminate().succeeds();
    outbox.raise_limit();
    decide("retry", 2).succeeds();
    decide("skip", 2).exits(4, &["released already"]);
    outbox.catch_up(&[]).succeeds();
    assert_eq!(versions_of("k", &outbox.records(), EXACTLY_ONCE), [1, 2, 4, 5]);
}

#[test]
fn an_event_that_can_never_be_sent_can_be_replaced_or_dead_lettered() {
    let outbox = Outbox::limited();
    let dead_letters = outbox.kafka.create_topic(1, &[]);
    let id = event_id("k", 1);
    outbox.sql(&format!(
        "INSERT INTO outbox (event_id, topic, key, payload, headers)
         VALUES ('{id}', 'a b', 'k', '1', NULL), ('{id}', $topic, 'k', '2', '[1]'), (DEFAULT, 'a b', 'j', '3', NULL)"
    ));
    outbox.catch_up(PARK).succeeds();
    outbox.parked(&["skip", "--event-id", &id]).exits(2, &["several parked events"]);
    let positions = outbox.db.column("SELECT position FROM walpost.parked ORDER BY 1");
    let replace = |position, file| {
        outbox.parked(&["replace", "--event-id", position, "--payload-file", file])
    };
    let no_topic = replace(&positions[0], "/dev/null");
    no_topic.exits(4, &["it lacks a usable topic or key"]);
    replace(&positions[1], "/nonexistent").exits(2, &["cannot read /nonexistent"]);
    replace(&positions[1], "/dev/zero").exits(2, &["larger than 128 MiB"]);
    let unsendable = outbox.parked(&["retry", "--event-id", &positions[1]]);
    unsendable.exits(4, &["its headers cannot be read", "replace"]);
    assert_eq!(
        outbox.parked(&["retry", "--all", "--json"]).json(),
        json!({"action": "retry", "events": 0, "blocked_keys": 3})
    );
    outbox.parked(&["skip"]).exits(2, &["--event-id"]);
    outbox.parked(&["skip", "--topic", "other"]).exits(2, &["has no parked event"]);
    outbox.parked(&["list", "--slot", "other"]).exits(4, &["--slot"]);

    let advice = unsendable.advice().choosing("another payload").env("PAYLOAD", "/dev/null");
    advice.follow(&outbox.db).succeeds();
    no_topic.advice().choosing("dead-letter topic").follow(&outbox.db).succeeds();
    outbox.parked(&["dead-letter", "--topic", "a b"]).succeeds();
    outbox.catch_up(&["--dead-letter-topic", &dead_letters]).succeeds();
    let [replaced] = &outbox.records()[..] else { panic!("not one record") };
    assert_eq!((&*replaced.text(), replaced.header("walpost-unread-headers")), ("", Some("[1]")));
    assert_eq!(
        outbox.kafka.reader(&dead_letters).all().iter().map(Record::number).collect::<Vec<_>>(),
        [1, 3]
    );
}

#[test]
fn retry_all_sends_a_failed_dead_letter_to_the_dead_letter_topic() {
    let (outbox, dead_letters) = (Outbox::limited(), unique("letters"));
    let flags = [PARK, &["--dead-letter-topic", &dead_letters]].concat();
    outbox.insert_versions("k", 1..=3, 2);
    outbox.catch_up(&flags).succeeds();
    outbox.parked(&["dead-letter", "--event-id", &event_id("k", 2)]).succeeds();
    let failure = "--dead-letter-topic: its topic does not exist";
    outbox.catch_up(&flags).exits(0, &["stays parked", failure]);
    let status = outbox.status(&["--json"]).finish();
    let show = outbox.parked(&["show", "--event-id", &event_id("k", 2)]);
    for shown in [outbox.parked(&["list"]), show, status] {
        assert!(shown.stdout.contains(failure), "{shown:?}");
    }

    outbox.kafka.create_topic_named(&dead_letters, 1, &[]);
    outbox.raise_limit();
    outbox.parked(&["retry", "--all"]).succeeds();
    outbox.catch_up(&flags).succeeds();
    assert_eq!(versions_of("k", &outbox.records(), AT_LEAST_ONCE), [1, 3]);
    let letters = outbox.kafka.reader(&dead_letters).all();
    assert_eq!(versions_of("k", &letters, AT_LEAST_ONCE), [2]);
    let noted = outbox.db.value("SELECT cause FROM walpost.outcomes");
    for cause in [letters[0].header("walpost-cause").unwrap(), &noted] {
        assert!(cause.starts_with("it is too large for its topic"), "{cause}");
    }
}

#[test]
fn a_released_event_that_skip_event_names_is_not_sent() {
    let outbox = Outbox::limited();
    outbox.insert_versions("k", 1..=3, 2);
    outbox.catch_up(PARK).succeeds();
    outbox.raise_limit();
    outbox.parked(&["retry", "--all"]).succeeds();
    outbox.catch_up(&["--skip-event", &event_id("k", 2)]).exits(0, &["walpost parked skip"]);
    assert_eq!(outbox.blocked(&["state", "events"]), json!([["blocked", 2]]));
    assert_eq!(versions_of("k", &outbox.records(), AT_LEAST_ONCE), [1]);
}

#[test]
fn many_keys_are_all_listed_and_released_while_others_stay_parked() {
    const KEYS: usize = 1_200;
    let outbox = Outbox::limited();
    outbox.kafka.set_topic(&outbox.topic, "max.message.bytes", "1000");
    // The 150 oldest keys are too large for the raised limit too, and they fill more than a page.
    outbox.sql(&format!(
        "INSERT INTO outbox (topic, key, payload)
         SELECT $topic, 'k' || n % {KEYS}, rpad(n::text, CASE WHEN n < 150 THEN {OVERSIZED} WHEN n < {KEYS} THEN 2000 ELSE 9 END)::json
         FROM generate_series(0, 2 * {KEYS} - 1) n"
    ));
    outbox.catch_up(PARK).succeeds();
    let keys = Vec::from_iter((0..KEYS).map(|n| format!("k{n}")));
    assert_eq!(outbox.blocked(&["key"]), json!(Vec::from_iter(keys.iter().map(|key| [key]))));
    let list = outbox.parked(&["list"]).stdout;
    let listed = Vec::from_iter(list.lines().map(|line| line.split_whitespace().nth(1).unwrap()));
    assert_eq!((listed[0], json!(listed[1..])), ("KEY", json!(keys)));

    outbox.kafka.set_topic(&outbox.topic, "max.message.bytes", "20000");
    outbox.parked(&["retry", "--all"]).succeeds();
    outbox.catch_up(&[PARK, EXACTLY_ONCE].concat()).succeeds();
    assert_eq!(outbox.blocked(&["state", "events"]), json!(vec![json!(["blocked", 2]); 150]));
    let mut records = outbox.records();
    records.sort_by_key(|record| record.number() as usize % KEYS);
    let numbers = records.iter().map(|record| record.number() as usize);
    assert!(numbers.eq((150..KEYS).flat_map(|n| [n, n + KEYS])));
}
