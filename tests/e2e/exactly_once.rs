//! `--delivery exactly-once`.

use harness::*;
use nix::sys::signal::Signal;

fn with(flags: &[&'static str]) -> Vec<&'static str> {
    [EXACTLY_ONCE, flags].concat()
}

fn stored_checkpoint(outbox: &Outbox) -> serde_json::Value {
    let key = Some(outbox.pipeline_id().into_bytes());
    let records = outbox.kafka.reader(CHECKPOINT_TOPIC).all();
    serde_json::from_str(&records.iter().rfind(|record| record.key == key).unwrap().text()).unwrap()
}

#[test]
fn kills_inside_a_large_transaction_repeat_nothing() {
    let outbox = Outbox::new();
    outbox.insert(1..=60_000, 10);
    let (committed, mut reader, mut seen) = (outbox.db.lsn(), outbox.reader(), 0);
    for _ in 0..3 {
        let _killed = outbox.stream(&with(&["--max-buffer", "16kB"]));
        seen = reader.wait_for(seen + 1_000).len();
    }
    assert!(!outbox.db.has_confirmed(&committed));
    outbox.catch_up(EXACTLY_ONCE).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 60_000);
    assert!(stored_checkpoint(&outbox)["position"].as_str().unwrap().ends_with("-0000EA5F"));
    assert_eq!(outbox.kafka.topic_setting(CHECKPOINT_TOPIC, "cleanup.policy"), "compact");
}

#[test]
fn a_rewound_slot_repeats_nothing_when_many_other_checkpoints_follow_its_own() {
    let mut outbox = Outbox::new();
    outbox.insert(1..=100, 5);
    let committed = outbox.db.lsn();
    outbox.catch_up(EXACTLY_ONCE).succeeds();
    outbox.restart_postgres("immediate");
    assert!(!outbox.db.has_confirmed(&committed));
    outbox.kafka.produce(CHECKPOINT_TOPIC, &[("another pipeline", "{}"); 10_000]);
    outbox.insert(101..=200, 5);
    outbox.catch_up(EXACTLY_ONCE).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 200);
}

#[test]
fn a_transaction_that_waits_for_a_topic_stays_atomic_and_delays_no_earlier_event() {
    let (outbox, later) = (Outbox::new(), unique("later"));
    outbox.insert(1..=10, 5);
    outbox.sql("BEGIN");
    outbox.insert(11..=20, 5);
    outbox.sql(&format!("INSERT INTO outbox (topic) VALUES ('{later}'); COMMIT"));
    let mut walpost = outbox.stream(EXACTLY_ONCE);
    walpost.wait_for_log("does not exist");
    // If walpost had left a Kafka transaction open, consumers could not see this record.
    outbox.kafka.produce(&outbox.topic, &[("other", "21")]);
    let mut numbers: Vec<_> = outbox.reader().wait_for(11).iter().map(Record::number).collect();
    numbers.sort();
    assert_eq!(numbers, [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 21]);

    outbox.kafka.create_topic_named(&later, 1, &[]);
    outbox.db.wait_for_slot();
    outbox.assert_delivered(EXACTLY_ONCE, 21);
    assert_eq!(outbox.kafka.reader(&later).all().len(), 1);
}

#[test]
fn poison_halts_with_all_before_its_transaction_committed_and_nothing_of_it() {
    for (bad, cause) in [
        ("$topic, NULL", "the broker refuses it"),
        ("'a b', 'k0'", "not a legal name"),
        ("'walpost.checkpoints', 'k0'", "holds walpost's checkpoints"),
    ] {
        let mut outbox = Outbox::new();
        outbox.topic = outbox.kafka.create_topic(1, &[("cleanup.policy", "compact")]);
        outbox.insert(1..=100, 1);
        outbox.sql("BEGIN");
        outbox.insert(101..=200, 1);
        outbox.sql(&format!("INSERT INTO outbox (topic, key) VALUES ({bad})"));
        outbox.insert(201..=300, 1);
        outbox.sql("COMMIT");
        outbox.insert(301..=400, 1);
        let halted = outbox.catch_up(EXACTLY_ONCE);
        halted.exits(3, &[cause, "Every event before its transaction is in Kafka"]);
        outbox.assert_delivered(EXACTLY_ONCE, 100);

        halted.advice().choosing("to go on without it").follow(&outbox.db).succeeds();
        outbox.assert_delivered(EXACTLY_ONCE, 400);
    }
}

#[test]
fn a_mismatched_checkpoint_is_refused_until_recover_replaces_it() {
    let outbox = Outbox::new();
    outbox.insert(1..=10, 1);
    outbox.catch_up(EXACTLY_ONCE).succeeds();
    outbox.insert(11..=20, 1);
    let (good, id) = (stored_checkpoint(&outbox), outbox.pipeline_id());
    for (field, value, says) in [
        ("version", 3.into(), "from a newer release"),
        ("system_id", "7".into(), "another Postgres cluster"),
        ("timeline", "2".into(), "has forked"),
        ("position", "0001-0000001000000000-00000000".into(), "has forked"),
        ("position", serde_json::Value::Null, "cannot be read"),
    ] {
        let mut bad = good.clone();
        bad[field] = value;
        outbox.kafka.produce(CHECKPOINT_TOPIC, &[(&id, &bad.to_string())]);
        outbox.catch_up(EXACTLY_ONCE).exits(4, &[says, "Next: "]);
        match field {
            "version" => {
                outbox.assert_delivered(EXACTLY_ONCE, 10);
                outbox.recover(&[]).exits(4, &[says]);
            }
            _ => _ = outbox.recover(&[]).succeeds(),
        }
    }
    outbox.catch_up(EXACTLY_ONCE).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 20);
}

#[test]
fn it_needs_init_and_refuses_to_start_when_its_checkpoint_is_missing() {
    let outbox = Outbox::unrecorded_on(Postgres::start(""), Kafka::shared());
    outbox.insert(1..=10, 1);
    let refused = outbox.catch_up(EXACTLY_ONCE);
    refused.exits(4, &["needs a pipeline record"]).advice().follow(&outbox.db).succeeds();
    outbox.sql("UPDATE walpost.pipelines SET delivery = 'exactly-once'");
    let refused = outbox.catch_up(EXACTLY_ONCE);
    let advice = refused.exits(4, &["has no checkpoint"]).advice().choosing("may be repeated");
    advice.follow(&outbox.db).exits(0, &["the pipeline is now exactly-once"]);
    outbox.assert_delivered(EXACTLY_ONCE, 10);
}

#[test]
fn switching_the_delivery_mode_loses_nothing_and_reports_no_gap() {
    let outbox = Outbox::new();
    let modes = [EXACTLY_ONCE, AT_LEAST_ONCE, EXACTLY_ONCE, AT_LEAST_ONCE];
    for (round, mode) in (0..).zip(modes) {
        outbox.insert(round * 100 + 1..=round * 100 + 100, 5);
        outbox.catch_up(mode).exits(0, &[&format!("the pipeline is now {}", mode[1])]);
        assert_eq!(outbox.db.value("SELECT delivery FROM walpost.pipelines"), mode[1]);
    }
    assert_eq!(assert_complete_and_ordered(&outbox.records(), 400), 0);

    for (round, mode) in (4..).zip(modes) {
        let mut killed = outbox.stream(mode);
        killed.wait_for_log("the pipeline is now");
        outbox.insert(round * 100 + 1..=round * 100 + 100, 5);
    }
    outbox.catch_up(EXACTLY_ONCE).succeeds();
    assert_complete_and_ordered(&outbox.records(), 800);
}

#[test]
fn a_leader_paused_past_its_transaction_timeout_commits_nothing_stale() {
    let kafka = Kafka::start(1, "transaction.abort.timed.out.transaction.cleanup.interval.ms=200");
    for has_standby in [false, true] {
        let mut outbox = Outbox::on(Postgres::start("wal_sender_timeout = 5s"), &kafka);
        // An open transaction holds up only the partitions that it has written to.
        outbox.topic = kafka.create_topic(1, &[]);
        // The leader's timeout is longer than the pause, so only Kafka can stop it. The small
        // producer queue keeps one Kafka transaction open for a long time.
        let flags = with(&[
            "--leader-timeout",
            "1h",
            "-X",
            "transaction.timeout.ms=4000",
            "-X",
            "queue.buffering.max.messages=20",
        ]);
        let mut stale = outbox.stream(&flags);
        stale.wait_for_log("the pipeline is now");
        let _standby = has_standby.then(|| outbox.run(EXACTLY_ONCE).spawn());
        let mut config = kafka.client_config();
        config.set("isolation.level", "read_uncommitted");
        let mut uncommitted = Reader::new(config, &outbox.topic);
        outbox.insert(1..=10_000, 5);
        uncommitted.wait_for(1);
        stale.signal(Signal::SIGSTOP);

        // Consumers see this record only after the paused transaction has been aborted.
        kafka.produce(&outbox.topic, &[("other", "10001")]);
        let first = outbox.reader().wait_for(1).len();
        match has_standby {
            true => outbox.db.wait_for_slot(),
            false => assert_eq!((first, outbox.values()), (1, vec!["10001".into()])),
        }
        stale.signal(Signal::SIGCONT);
        stale.wait_for_log("trying again");
        if has_standby {
            stale.wait_for_log("standing by");
        }
        outbox.db.wait_for_slot();
        outbox.assert_delivered(EXACTLY_ONCE, 10_001);
    }
}

#[test]
fn each_missing_acl_is_named_and_waited_for() {
    let kafka = Kafka::start(1, "auto.create.topics.enable=true");
    let outbox = Outbox::on(Postgres::start(""), &kafka);
    outbox.insert(1..=100, 5);
    let run = || outbox.catch_up_over_sasl("PLAIN", PASSWORD).args(EXACTLY_ONCE).spawn();
    let mut walpost = run();
    walpost.wait_for_log(&format!(
        "transactional id \"walpost-{}\" is forbidden",
        outbox.pipeline_id()
    ));
    let ids = "--add --allow-principal User:relay --operation Write --transactional-id walpost- --resource-pattern-type prefixed";
    kafka.tool("AclCommand", &ids.split(' ').collect::<Vec<_>>(), "");
    walpost.wait_for_log("topic \"walpost.checkpoints\" is forbidden");
    kafka.allow("relay", "Write", CHECKPOINT_TOPIC);
    let advice = walpost.wait().exits(4, &["cannot create topic", "ADMIN_CONFIG"]).advice();
    kafka.allow("relay", "Create", CHECKPOINT_TOPIC);
    advice.env("ADMIN_CONFIG", &kafka.java_client_properties()).follow(&outbox.db).succeeds();
    assert_eq!(kafka.topic_setting(CHECKPOINT_TOPIC, "cleanup.policy"), "compact");

    kafka.set_topic(CHECKPOINT_TOPIC, "cleanup.policy", "delete");
    let refused = outbox.catch_up(EXACTLY_ONCE);
    refused.exits(4, &["cleanup.policy=delete"]).advice().follow(&outbox.db).succeeds();
    let mut walpost = run();
    walpost.wait_for_log("allows Read");
    kafka.allow("relay", "Read", CHECKPOINT_TOPIC);
    kafka.allow("relay", "Describe", &outbox.topic);
    walpost.wait_for_log(&outbox.topic);
    kafka.allow("relay", "Write", &outbox.topic);
    walpost.wait().succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 100);
}
