//! Advice about topics and their ACLs, followed as it is printed.

use harness::*;

#[test]
fn status_leads_through_doctor_to_the_topic_that_a_running_leader_waits_for() {
    let mut outbox = Outbox::plain();
    outbox.topic = unique("absent");
    let mut leader = outbox.stream(&[]);
    outbox.insert(1..=3, 1);
    leader.wait_for_log(&outbox.topic);
    let status = ["status", "--max-lag", "1B", "--database-url", &outbox.db.url];
    let advice = Walpost::new(&status).finish().exits(1, &["--max-lag"]).advice();
    let advice = advice.choosing("walpost doctor").env("BROKERS", &outbox.kafka.brokers());
    let doctor = advice.follow(&outbox.db);
    let advice = doctor.exits(1, &[]).advice_about("does not exist").choosing("--create");
    advice.follow(&outbox.db).succeeds();
    outbox.db.wait_for_slot();
    outbox.assert_delivered(AT_LEAST_ONCE, 3);
}

/// The broker is alone, so this cannot take the step in prose, which gives the topic three replicas.
#[test]
fn doctors_commands_raise_and_lower_min_insync_replicas() {
    let outbox = Outbox::plain();
    outbox.insert(1..=3, 1);
    for (finding, way, after) in
        [("min.insync.replicas=1, so", "three replicas", "2"), ("and only 1", "make do", "1")]
    {
        let advice = outbox.command("doctor", &[]).finish().advice_about(finding);
        advice.choosing(way).follow(&outbox.db).succeeds();
        wait_until("the setting applies", || {
            outbox.kafka.topic_setting(&outbox.topic, "min.insync.replicas") == after
        });
    }
    outbox.catch_up(&[]).succeeds();
    outbox.assert_delivered(AT_LEAST_ONCE, 3);
}

#[test]
fn the_acls_that_doctor_and_replay_advise_let_events_through() {
    let mut outbox = Outbox::plain();
    let as_relay = |outbox: &Outbox, words: &[&str]| {
        outbox.command_over_sasl(words, "PLAIN", PASSWORD).finish()
    };
    let mend = |outbox: &Outbox, finding: &str| {
        let before = as_relay(outbox, &["doctor"]).stdout;
        outbox.kafka.follow_acl_advice(before.split_once(finding).expect(&before).1);
        let after = as_relay(outbox, &["doctor"]).succeeds().stdout.clone();
        assert!(!after.contains("kafka-acls.sh"), "{after}");
    };
    outbox.insert(1..=3, 1);
    mend(&outbox, "is forbidden");
    as_relay(&outbox, &["run", "--until-caught-up"]).succeeds();
    outbox.assert_delivered(AT_LEAST_ONCE, 3);

    outbox.topic = outbox.kafka.create_topic(1, &[]);
    outbox.insert(1..=2, 1);
    let refused = as_relay(&outbox, &["replay", "--where", "id > 3"]);
    outbox.kafka.follow_acl_advice(&refused.exits(4, &["cannot be sent"]).stderr);
    refused.advice().env("KAFKA_SASL_PASSWORD", PASSWORD).follow(&outbox.db).succeeds();
    assert_eq!(outbox.values(), ["1", "2"]);
    mend(&outbox, "cannot be read");
}

#[test]
fn recover_gives_the_command_that_creates_a_missing_topic() {
    let mut outbox = Outbox::plain();
    outbox.topic = unique("absent");
    outbox.drop_slot();
    outbox.insert(1..=3, 1);
    let refused = outbox.recover(&[]);
    refused.exits(4, &["does not exist", "to park it"]).advice().follow(&outbox.db).succeeds();
    outbox.insert(4..=4, 1);
    outbox.catch_up(&[]).succeeds();
    outbox.assert_delivered(AT_LEAST_ONCE, 4);
}
