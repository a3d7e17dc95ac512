//! Clusters that are set up in ways that keep events from flowing, or that endanger the checkpoint.

use std::net::TcpListener;

use harness::*;

fn wait_for_checkpoint(outbox: &Outbox) {
    let key = Some(outbox.pipeline_id().into_bytes());
    wait_until("the checkpoint is in Kafka", || {
        outbox.kafka.reader(CHECKPOINT_TOPIC).all().iter().any(|record| record.key == key)
    });
}

#[test]
fn the_checkpoint_topic_suits_hosted_kafka_and_is_mended_by_a_running_leader() {
    let kafka = Kafka::start(1, "create.topic.policy.class.name=SegmentPolicy");
    let outbox = Outbox::plain_on(Postgres::start(""), &kafka);
    kafka.set_least_segment_bytes(52_428_800);
    outbox.insert(1..=10, 1);
    let mut leader = outbox.stream(EXACTLY_ONCE);
    leader.wait_for_log("the pipeline is now");
    outbox.db.wait_for_slot();
    assert_eq!(kafka.topic_setting(CHECKPOINT_TOPIC, "segment.bytes"), "52428800");

    // Some clusters let nobody choose the size of a segment.
    kafka.set_least_segment_bytes(1 << 40);
    kafka.delete_topic(CHECKPOINT_TOPIC);
    leader.wait_for_log("writing the checkpoint again");
    wait_for_checkpoint(&outbox);
    assert_eq!(kafka.topic_setting(CHECKPOINT_TOPIC, "cleanup.policy"), "compact");
    outbox.insert(11..=20, 1);
    outbox.db.wait_for_slot();
    kafka.set_topic(CHECKPOINT_TOPIC, "cleanup.policy", "compact,delete");
    leader.wait_for_log("cleanup.policy=compact,delete");
    kafka.set_topic(CHECKPOINT_TOPIC, "cleanup.policy", "compact");
    leader.terminate().succeeds();

    // These ACLs neither show the topic's settings nor let walpost create it.
    let acls = format!(
        "--add --allow-principal User:relay --operation Write --resource-pattern-type prefixed \
         --transactional-id walpost- --topic {CHECKPOINT_TOPIC} --topic {}",
        outbox.topic
    );
    kafka.tool("AclCommand", &acls.split(' ').collect::<Vec<_>>(), "");
    kafka.allow("relay", "Read", CHECKPOINT_TOPIC);
    let as_relay =
        |command| outbox.command_over_sasl(&[command], "PLAIN", PASSWORD).args(EXACTLY_ONCE);
    let mut leader = as_relay("run").spawn();
    outbox.insert(21..=30, 1);
    outbox.db.wait_for_slot();
    kafka.delete_topic(CHECKPOINT_TOPIC);
    leader.wait_for_log("the checkpoint topic has been deleted");
    assert!(!leader.log().contains("seems not to have"));
    let doctor = as_relay("doctor").finish();
    let advice =
        doctor.advice_about("cannot create topic \"walpost.checkpoints\": Authorization failed");
    let admin = kafka.admin_properties();
    advice.env("ADMIN_CONFIG", &admin).follow(&outbox.db).succeeds();
    leader.wait_for_log("writing the checkpoint again");
    wait_for_checkpoint(&outbox);

    kafka.recreate_topic(CHECKPOINT_TOPIC, 1, &[]);
    leader.wait_for_log("seems not to have cleanup.policy=compact");
    wait_for_checkpoint(&outbox);
    let before = kafka.end_offset(CHECKPOINT_TOPIC);
    wait_until("five heartbeats have passed", || kafka.end_offset(CHECKPOINT_TOPIC) >= before + 5);
    let mut keyless = 0;
    kafka.reader(CHECKPOINT_TOPIC).for_each(|record| keyless += u32::from(record.key.is_none()));
    assert_eq!(keyless, 1);
    leader
        .terminate()
        .advice_about("seems not to have")
        .env("ADMIN_CONFIG", &admin)
        .follow(&outbox.db)
        .succeeds();
    outbox.insert(31..=40, 1);
    outbox.catch_up(EXACTLY_ONCE).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 40);

    let too_long =
        outbox.catch_up(&[EXACTLY_ONCE, &["-X", "transaction.timeout.ms=1000000"]].concat());
    too_long.exits(4, &["transaction.max.timeout.ms"]);
}

#[test]
fn a_broker_that_is_down_costs_the_checkpoint_topic_no_replica_and_is_named_as_a_cause() {
    let kafka = Kafka::start(3, "");
    let mut outbox = Outbox::plain_on(Postgres::start(""), &kafka);
    let needs_all = kafka.create_topic(1, &[("min.insync.replicas", "3")]);
    let has_two = kafka.create_topic_with_replicas(2, &[]);
    let doctor = outbox.command("doctor", &["--topic", &has_two]).finish();
    assert!(doctor.stdout.contains("has only 2 replicas with min.insync.replicas=2"), "{doctor:?}");

    kafka.stop(2);
    outbox.insert(1..=10, 1);
    outbox.catch_up(EXACTLY_ONCE).succeeds();
    assert_eq!(kafka.replicas(CHECKPOINT_TOPIC), 3);

    outbox.topic = needs_all;
    outbox.insert(1..=1, 1);
    outbox.stream(&[]).wait_for_log("2 replicas in sync, and takes no writes with fewer than 3");
}

#[test]
fn a_broker_that_is_out_of_reach_or_drops_a_large_request_is_named() {
    // Nothing ever answers on this port.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, advertised) = (free_port(), silent.local_addr().unwrap());
    let settings = format!(
        "socket.request.max.bytes=200000
         listeners=$listeners,DOCKER://127.0.0.1:{port}
         advertised.listeners=$listeners,DOCKER://{advertised}
         listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT,DOCKER:PLAINTEXT"
    );
    let kafka = Kafka::start(1, &settings);
    let mut outbox = Outbox::plain_on(Postgres::start(""), &kafka);
    let doctor =
        ["doctor", "--database-url", &outbox.db.url, "--brokers", &format!("127.0.0.1:{port}")];
    let doctor = Walpost::new(&doctor).spawn();

    // Each of these batches is too large for a request, and so is event 2001 by itself.
    let insert = |outbox: &Outbox| {
        outbox.sql(
            "INSERT INTO outbox (topic, key, payload)
             SELECT $topic, 'k', rpad(n::text, CASE n WHEN 2001 THEN 300000 ELSE 200 END)::json
             FROM generate_series(1, 2002) n",
        );
    };
    let assert_all_but_one = |outbox: &Outbox| {
        let mut numbers: Vec<_> = outbox.records().iter().map(Record::number).collect();
        assert_eq!(numbers.pop(), Some(2_002));
        numbers.sort();
        numbers.dedup();
        assert!(numbers.into_iter().eq(1..=2_000));
    };
    insert(&outbox);
    let halted = outbox.catch_up(&[]);
    halted.exits(3, &["key \"k\"", "too large for the brokers' socket.request.max.bytes"]);
    assert_complete_and_ordered(&outbox.records(), 2_000);
    outbox.replay(&["--all"]).exits(3, &["socket.request.max.bytes"]);
    outbox.catch_up(SKIP).exits(0, &["skipped=1 "]);
    assert_all_but_one(&outbox);

    // This login may not read the brokers' settings, so the cause is only likely.
    outbox.topic = kafka.create_topic(1, &[]);
    kafka.allow("relay", "Write", &outbox.topic);
    insert(&outbox);
    let flags = ["--on-poison", "skip", "-X", "batch.size=150000"];
    let mut leader = outbox.command_over_sasl(&["run"], "PLAIN", PASSWORD).args(&flags).spawn();
    leader.wait_for_log("the broker closes the connection at event");
    wait_until("status names the event", || {
        let status = outbox.status(&[]).finish();
        status.code == Some(1) && format!("{status:?}").contains("socket.request.max.bytes")
    });
    let advice = leader.terminate().advice_about("closes the connection at event");
    let skipped = advice.choosing("to go on without it").env("KAFKA_SASL_PASSWORD", PASSWORD);
    skipped.follow(&outbox.db).exits(0, &["--skip-event names it"]);
    assert_all_but_one(&outbox);

    let doctor = doctor.wait();
    let finding = format!("broker 0 advertises {advertised}, and does not answer there");
    assert!(doctor.exits(1, &[]).stdout.contains(&finding), "{doctor:?}");
}

#[test]
fn an_address_can_name_the_protocol_and_a_login_with_no_token_is_refused_at_once() {
    let outbox = Outbox::plain();
    let brokers = format!("SASL_SSL://{}", outbox.kafka.secure_broker());
    let root = format!("ssl.ca.location={}", outbox.kafka.root_certificate());
    let command = |words: &[&str], mechanism: &str, password: &str| {
        Walpost::new(words)
            .args(&["--database-url", &outbox.db.url, "--brokers", &brokers, "-X", &root])
            .args(&["-X", &format!("sasl.mechanism={mechanism}"), "-X", "sasl.username=admin"])
            .args(&["-X", &format!("sasl.password={password}")])
            .spawn()
    };
    let refused = command(&["doctor"], "PLAIN", "wrong");
    outbox.insert(1..=3, 1);
    command(&["run", "--until-caught-up"], "PLAIN", PASSWORD).wait().succeeds();
    outbox.assert_delivered(AT_LEAST_ONCE, 3);
    for name in ["run", "doctor"] {
        command(&[name], "OAUTHBEARER", PASSWORD).wait().exits(2, &["needs a token"]);
    }
    let refused = refused.wait();
    assert!(refused.exits(1, &[]).stdout.contains("Invalid username or password"), "{refused:?}");
}
