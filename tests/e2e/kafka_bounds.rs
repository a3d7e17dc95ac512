//! Work that must not cost a new producer or a wait for each event: quotas, refusals and missing topics.

use harness::*;

/// The log then shows each request.
const PROTOCOL: &[&str] = &["--log-level", "debug", "-X", "debug=protocol"];

#[test]
fn throttling_for_longer_than_the_timeout_is_not_taken_for_silence() {
    let pipelines = MODES.map(|mode| {
        let (mut outbox, client) = (Outbox::plain(), unique("client"));
        outbox.topic = outbox.kafka.create_topic(4, &[]);
        outbox.kafka.set_quota(&client, 20_000);
        outbox.sql(
            "INSERT INTO outbox (topic, key, payload)
             SELECT $topic, 'k' || n % 100, rpad(n::text, 1000)::json FROM generate_series(1, 330) n",
        );
        let flags = ["--until-caught-up", "-X", &format!("client.id={client}"), "-X", "socket.timeout.ms=2500"];
        (outbox.run(mode).args(&flags).spawn(), outbox)
    });
    for (walpost, outbox) in pipelines {
        let run = walpost.wait();
        assert!(!run.succeeds().stderr.contains("no answer"), "{run:?}");
        run.exits(0, &["a quota in Kafka throttles walpost"]);
        outbox.assert_delivered(EXACTLY_ONCE, 330);
    }
}

#[test]
fn refusals_that_a_topics_settings_foretell_cost_no_producer_and_no_event_is_judged_by_older_settings()
 {
    let mut outbox = Outbox::bare();
    let strict = [
        ("cleanup.policy", "compact"),
        ("max.message.bytes", "2000"),
        ("message.timestamp.before.max.ms", "3600000"),
        ("message.timestamp.after.max.ms", "3600000"),
    ];
    outbox.topic = outbox.kafka.create_topic(1, &strict);
    outbox.sql(
        "CREATE TABLE outbox (event_id serial, topic text, key text, payload json, at timestamptz)",
    );
    outbox.init(&[]).succeeds();
    let insert_bad = "INSERT INTO outbox (topic, key, payload, at) VALUES
        ($topic, NULL, '0', NULL), ($topic, 'k0', rpad('0', 3000)::json, NULL),
        ($topic, 'k0', '0', now() - interval '2 hours'), ($topic, 'k0', '0', now() + interval '2 hours')";
    for round in 0..10 {
        outbox.sql(insert_bad);
        outbox.insert(round * 10 + 1..=round * 10 + 10, 3);
    }
    let walpost = outbox.stream(&[SKIP, &["--timestamp-column", "at"]].concat());
    outbox.db.wait_for_slot();
    outbox.assert_delivered(EXACTLY_ONCE, 100);
    assert!(!walpost.log().contains("trying again"));

    // The settings that have just rejected four events are changed before the next four.
    outbox.sql(insert_bad);
    outbox.db.wait_until("count(*) = 44 FROM walpost.outcomes");
    outbox.kafka.set_topic(&outbox.topic, "message.timestamp.after.max.ms", "86400000");
    outbox.sql(insert_bad);
    outbox.db.wait_for_slot();
    assert_eq!(outbox.records().len(), 104);
}

#[test]
fn only_the_first_of_many_missing_topics_is_asked_for_again_and_again() {
    for mode in MODES {
        let outbox = Outbox::plain();
        let missing = unique("missing");
        outbox.sql(&format!(
            "INSERT INTO outbox (topic) SELECT '{missing}-' || n FROM generate_series(1, 20) n"
        ));
        outbox.insert(1..=1, 1);
        let run = outbox.catch_up(&[mode, PARK, PROTOCOL, &["--topic-wait", "1s"]].concat());
        let requests = run.exits(0, &["parked=20 "]).stderr.matches("Sent MetadataRequest").count();
        assert!((20..100).contains(&requests), "{requests} requests");
        outbox.assert_delivered(mode, 1);
    }
}
