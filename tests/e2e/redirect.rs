//! `walpost redirect`, and parked topics that are retried by themselves.

use harness::*;
use serde_json::json;

const PARK_SOON: &[&str] = &["--on-poison", "park", "--topic-wait", "1s"];

/// Like [`Outbox::insert`] with two keys, but for another topic.
fn insert_for(outbox: &Outbox, topic: &str, first: u32, last: u32) {
    outbox.sql(&format!(
        "INSERT INTO outbox (topic, key, payload) SELECT '{topic}', 'k' || n % 2, to_json(n) FROM generate_series({first}, {last}) n"
    ));
}

fn redirect(outbox: &Outbox, topic: &str, to: &str) -> Exit {
    outbox.command("redirect", &["--topic", topic, "--to-topic", to]).finish()
}

#[test]
fn parked_events_of_a_misspelt_topic_go_first_while_the_application_keeps_writing() {
    for (mode, has_leader) in [(AT_LEAST_ONCE, true), (EXACTLY_ONCE, true), (EXACTLY_ONCE, false)] {
        let (outbox, misspelt) = (Outbox::limited(), unique("misspelt"));
        let flags = [mode, PARK_SOON].concat();
        insert_for(&outbox, &misspelt, 1, 100);
        // This key has a queue of its own, which must still block it under the new name.
        outbox.sql(&format!(
            "INSERT INTO outbox (topic, key, headers) VALUES ('{misspelt}', 'stuck', '1')"
        ));
        outbox.catch_up(&flags).succeeds();
        let leader = has_leader.then(|| outbox.stream(&flags));
        let mut command = outbox
            .command("redirect", &["--topic", &misspelt, "--to-topic", &outbox.topic])
            .spawn();
        let mut last = 100;
        while command.is_running() {
            insert_for(&outbox, &misspelt, last + 1, last + 2);
            last += 2;
        }
        command.wait().succeeds();
        outbox.insert(last + 1..=last + 50, 2);
        outbox.sql("INSERT INTO outbox (topic, key) VALUES ($topic, 'stuck')");
        let _leader = leader.unwrap_or_else(|| outbox.stream(&flags));
        outbox.db.wait_for_slot();
        outbox.db.wait_until("count(*) = 2 FROM walpost.parked");
        outbox.assert_delivered(mode, last + 50);
        assert_eq!(
            outbox.blocked(&["topic", "key", "events"]),
            json!([[outbox.topic, "stuck", 2]])
        );
        assert_eq!(outbox.verify(&["--json"]).json()["counts"]["delivered"], last + 50);
    }
}

#[test]
fn a_name_that_collides_gets_no_advice_to_create_it_and_a_whole_transaction_follows_the_redirect() {
    let mut outbox = Outbox::plain();
    outbox.topic = unique("a.b");
    outbox.kafka.create_topic_named(&outbox.topic, 1, &[]);
    let mut leader = outbox.stream(EXACTLY_ONCE);
    outbox.sql("BEGIN");
    outbox.insert(1..=2, 2);
    insert_for(&outbox, &outbox.topic.replace('.', "_"), 3, 4);
    outbox.sql("COMMIT");
    leader.wait_for_log("Kafka will not create it beside");
    let doctor = outbox.command("doctor", &[]).finish();
    assert!(
        !doctor.exits(1, &[]).stdout.contains("--create") && !leader.log().contains("--create")
    );
    doctor.advice_about("problem  topics").follow(&outbox.db).succeeds();
    outbox.db.wait_for_slot();
    outbox.assert_delivered(EXACTLY_ONCE, 4);
}

#[test]
fn recover_follows_a_redirect_that_it_has_advised() {
    let outbox = Outbox::plain();
    outbox.drop_slot();
    insert_for(&outbox, &unique("misspelt"), 1, 3);
    let advice = outbox.recover(&[]).exits(4, &["does not exist"]).advice().choosing("is misspelt");
    advice.env("TOPIC", &outbox.topic).follow(&outbox.db).succeeds();
    outbox.assert_delivered(AT_LEAST_ONCE, 3);
}

#[test]
fn a_redirect_that_could_do_harm_is_refused_and_the_advice_works() {
    let (outbox, misspelt, new) = (Outbox::limited(), unique("misspelt"), unique("new"));
    let other = outbox.kafka.create_topic(1, &[]);
    redirect(&outbox, &other, &outbox.topic).exits(4, &["exists, so its events do not wait"]);
    outbox.command("redirect", &["--topic", &misspelt]).finish().exits(2, &["--to-topic"]);
    let none = outbox.command("redirect", &["--topic", &misspelt, "--remove"]).finish();
    assert_eq!(
        none.exits(2, &["has no redirect"]).advice().follow(&outbox.db).stdout,
        "no topic is redirected\n"
    );
    redirect(&outbox, &misspelt, &new)
        .exits(4, &["does not exist"])
        .advice()
        .follow(&outbox.db)
        .succeeds();
    redirect(&outbox, &misspelt, &new).succeeds();
    let listed = redirect(&outbox, &misspelt, &other)
        .exits(4, &["already redirected"])
        .advice()
        .follow(&outbox.db);
    assert!(
        listed.succeeds().stdout.contains(&other) && !listed.stdout.contains(&new),
        "{listed:?}"
    );
    assert_eq!(
        outbox.command("redirect", &["--topic", &misspelt, "--remove", "--json"]).finish().json(),
        json!([])
    );

    outbox.insert_versions("big", 1..=1, 1);
    insert_for(&outbox, &misspelt, 1, 4);
    outbox.catch_up(PARK_SOON).succeeds();
    let refused = redirect(&outbox, &misspelt, &outbox.topic);
    refused.exits(4, &["both have parked events"]);
    outbox.parked(&["skip", "--event-id", &event_id("big", 1)]).succeeds();
    outbox.catch_up(PARK_SOON).succeeds();
    refused.advice().follow(&outbox.db).succeeds();
    outbox.catch_up(&[]).succeeds();
    outbox.assert_delivered(AT_LEAST_ONCE, 4);
}

#[test]
fn a_parked_topic_is_retried_once_it_exists() {
    for (mode, restarts) in [(AT_LEAST_ONCE, false), (EXACTLY_ONCE, true)] {
        let mut outbox = Outbox::plain();
        outbox.topic = unique("late");
        let flags = [mode, PARK_SOON].concat();
        outbox.insert(1..=10, 2);
        if restarts {
            outbox.catch_up(&flags).succeeds();
        }
        let _leader = outbox.stream(&flags);
        outbox.insert(11..=20, 2);
        outbox.db.wait_until("count(*) = 20 FROM walpost.parked");
        outbox.kafka.create_topic_named(&outbox.topic, 2, &[]);
        outbox.insert(21..=30, 2);
        outbox.db.wait_for_slot();
        outbox.wait_for_drain();
        outbox.assert_delivered(mode, 30);
        outbox.parked(&["retry", "--topic", &outbox.topic]).succeeds();
        outbox.parked(&["retry", "--topic", "never-parked"]).exits(2, &["no parked event"]);
    }
}

#[test]
fn recover_follows_a_redirect_also_with_other_record_flags() {
    let (outbox, misspelt) = (Outbox::plain(), unique("misspelt"));
    insert_for(&outbox, &misspelt, 1, 5);
    redirect(&outbox, &misspelt, &outbox.topic).succeeds();
    outbox.catch_up(&[]).succeeds();
    outbox.sql("SELECT pg_drop_replication_slot('walpost')");
    insert_for(&outbox, &misspelt, 6, 10);
    outbox.recover(&["--other-layout", "--header-template", "a=b"]).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 10);
}
