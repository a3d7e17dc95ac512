//! Events from `walpost.emit` and `pg_logical_emit_message`, with no table and beside one.

use std::ops::RangeInclusive;

use harness::*;
use serde_json::json;

const MESSAGES: [&str; 2] = ["--messages", "shop"];
const BOTH: [&str; 4] = ["--messages", "shop", "--table", "outbox"];

fn without_table() -> Outbox<'static> {
    let outbox = Outbox::bare();
    outbox.init(&MESSAGES).exits(0, &["messages have no history"]);
    outbox
}

/// Like [`Outbox::insert`] with five keys, but emits messages.
fn emit(outbox: &Outbox, numbers: RangeInclusive<u32>) {
    let (first, last) = numbers.into_inner();
    outbox.sql(&format!(
        "SELECT walpost.emit($topic, 'k' || n % 5, to_json(n)) FROM generate_series({first}, {last}) n"
    ));
}

/// The statement with which docs/messages.md shows the format.
fn documented_message() -> &'static str {
    include_str!("../../docs/messages.md")
        .rsplit_once("```sql\n")
        .unwrap()
        .1
        .trim_end_matches(['`', '\n'])
}

fn refusal(db: &Database, sql: &str) -> String {
    let error = db.client.borrow_mut().simple_query(sql).expect_err(sql);
    error.as_db_error().unwrap().message().into()
}

#[test]
fn emit_keeps_each_field_and_the_payloads_bytes_and_checks_its_arguments() {
    let mut outbox = Outbox::bare();
    outbox.topic = outbox.kafka.create_topic(1, &[]);
    let made = outbox.init(&[&MESSAGES[..], &["--json"]].concat()).json();
    assert_eq!((&made["table"], &made["function"]["created"]), (&json!(null), &json!(true)));
    assert_eq!(outbox.db.value("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'"), "0");
    let id = outbox.db.value(&outbox.with_topic("SELECT walpost.emit($topic)"));
    outbox.sql(
        r#"SELECT walpost.emit($topic, 'é', '{"b":  1,"a":2}'::json, '{"trace": "t"}', aggregate_version => 7);
           SELECT walpost.emit(payload => '\x00ff01'::bytea, topic => $topic, headers => '[["a", "b"], {"c": "d"}]');
           SELECT walpost.emit($topic, '', NULL); SELECT walpost.emit($topic, NULL, '{"b":  1}'::jsonb)"#,
    );
    outbox.sql("BEGIN; SELECT walpost.emit($topic, 'rolled back'); ROLLBACK");
    outbox.sql(&documented_message().replace("'orders'", "$topic"));
    for (arguments, cause) in [
        ("NULL", "NULL is not the name of a topic"),
        ("'a b'", "is not the name of a topic"),
        ("repeat('a', 250)", "is not the name of a topic"),
        ("'t', headers => '1'", "headers must be"),
        ("'..'", "is not the name of a topic"),
        ("'t', headers => '[1, 2]'", "headers must be"),
        ("'t', event_id => NULL", "cannot be NULL"),
        ("'t', payload => 1", "of type integer"),
    ] {
        let refusal = refusal(&outbox.db, &format!("SELECT walpost.emit({arguments})"));
        assert!(refusal.contains(cause), "{refusal}");
    }
    outbox.catch_up(&MESSAGES).exits(0, &["streaming messages with prefix \"shop\""]);

    let records = outbox.records();
    let parts: Vec<_> = records.iter().map(|it| (it.key.as_deref(), it.value.as_deref())).collect();
    type Bytes<'a> = Option<&'a [u8]>;
    let expected: [(Bytes, Bytes); 6] = [
        (None, Some(b"{}")),
        (Some("é".as_bytes()), Some(br#"{"b":  1,"a":2}"#)),
        (None, Some(b"\x00\xff\x01")),
        (Some(b""), None),
        (None, Some(br#"{"b": 1}"#)),
        (Some(b"42"), Some(b"hi")),
    ];
    assert_eq!(parts, expected);
    assert_eq!(records[0].header("id"), Some(&*id));
    assert_eq!(
        (records[1].header("trace"), records[1].header("aggregate-version")),
        (Some("t"), Some("7"))
    );
    let key_flag = [&MESSAGES[..], &["--key-column", "topic"]].concat();
    outbox.catch_up(&key_flag).exits(2, &["not all of these record flags apply to messages"]);
}

#[test]
fn only_transactional_messages_with_the_prefix_are_sent_and_the_commands_know_the_pipeline() {
    let outbox = without_table();
    outbox.sql("SELECT pg_logical_emit_message(true, 'shop.other', 'x'), pg_logical_emit_message(false, 'shop', 'x')");
    let status = || outbox.command("status", &["--json"]).finish().json();
    assert_eq!(status()["oldest_undelivered_seconds"], 0.0, "{}", status());
    emit(&outbox, 1..=10);
    assert!(status()["oldest_undelivered_seconds"].as_f64().unwrap() > 0.0);
    outbox.command("teardown", &[]).finish().exits(4, &["holds events that are not confirmed"]);
    let forgotten = outbox.catch_up(&[]);
    forgotten
        .exits(4, &["is recorded for messages with prefix \"shop\""])
        .advice()
        .follow(&outbox.db)
        .succeeds();

    let mut leader = outbox.listening(&MESSAGES);
    outbox.sql("SELECT pg_logical_emit_message(false, 'shop', 'x')");
    leader.process.wait_for_log("is part of no transaction, and is not sent");
    leader.wait_for("nontransactional_messages_total", |count| count == 1.0);
    outbox.assert_delivered(EXACTLY_ONCE, 10);
    outbox.verify(&[]).exits(4, &["reads only messages", "emit it again"]);
    outbox.replay(&["--all"]).exits(4, &["reads only messages"]);
    outbox.maintain().succeeds();
    assert!(outbox.init(&[]).succeeds().stdout.starts_with("found   function walpost.emit\n"));
    leader.process.terminate().succeeds();
    outbox.command("teardown", &[]).finish().succeeds();
}

#[test]
fn a_checkpoint_at_a_message_is_found_again_after_postgres_has_restarted() {
    let mut outbox = without_table();
    let flags = [&MESSAGES, EXACTLY_ONCE].concat();
    emit(&outbox, 1..=5);
    outbox.sql("SELECT pg_copy_logical_replication_slot('walpost', 'earlier')");
    outbox.catch_up(&flags).succeeds();
    // A crash usually takes the slot back like this.
    outbox.drop_slot();
    outbox.sql("SELECT pg_copy_logical_replication_slot('earlier', 'walpost')");
    outbox.restart_postgres("fast");
    emit(&outbox, 6..=10);
    outbox.catch_up(&flags).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 10);
}

#[test]
fn an_unreadable_or_oversized_message_is_poison() {
    let outbox = without_table();
    outbox.sql("SELECT pg_logical_emit_message(true, 'other', repeat('x', 20000000))");
    emit(&outbox, 1..=5);
    outbox.sql("SELECT pg_logical_emit_message(true, 'shop', 'no event')");
    outbox.sql("SELECT walpost.emit($topic, 'k1', repeat('x', 20000000))");
    emit(&outbox, 6..=10);
    outbox.catch_up(&MESSAGES).exits(3, &["its message cannot be read"]);
    outbox.assert_delivered(AT_LEAST_ONCE, 5);

    let _leader = outbox.stream(&[&MESSAGES[..], PARK].concat());
    outbox.db.wait_for_slot();
    assert_eq!(outbox.blocked(&["key", "events"]), json!([[null, 1], ["k1", 2]]));
    for position in outbox.db.column("SELECT position FROM walpost.parked WHERE flaw IS NOT NULL") {
        outbox.parked(&["skip", "--event-id", &position]).succeeds();
    }
    outbox.wait_for_drain();
    outbox.assert_delivered(AT_LEAST_ONCE, 10);
}

#[test]
fn a_table_and_messages_share_one_order_whichever_came_first() {
    for (first, mode) in [(&["--no-partitions"][..], EXACTLY_ONCE), (&MESSAGES, AT_LEAST_ONCE)] {
        let outbox = Outbox::bare();
        outbox.init(first).succeeds();
        let has_table = first != MESSAGES;
        let mut leader = outbox.stream(&[if has_table { &[] } else { first }, mode].concat());
        // This is from before the pipeline read such events, and is none of them.
        match has_table {
            true => outbox.sql("SELECT pg_logical_emit_message(true, 'shop', 'earlier')"),
            false => outbox.sql(
                "CREATE TABLE outbox (topic text, key text, payload json); ALTER PUBLICATION walpost ADD TABLE outbox",
            ),
        }
        let refused = outbox.init(&BOTH);
        refused.exits(4, &["is in use", "stop walpost run"]);
        assert!(leader.is_running());
        leader.terminate().succeeds();
        match has_table {
            true => outbox.sql("SELECT pg_logical_emit_message(true, 'shop', 'earlier')"),
            false => outbox.insert(0..=0, 1),
        }
        let not_yet = outbox.catch_up(&[&BOTH, mode].concat());
        not_yet.exits(4, &["to add the other source"]).advice().follow(&outbox.db).succeeds();

        outbox.sql("BEGIN");
        for round in 0..5 {
            outbox.insert(round * 20 + 1..=round * 20 + 10, 5);
            emit(&outbox, round * 20 + 11..=round * 20 + 20);
        }
        outbox.sql("COMMIT");
        let forgotten = outbox.catch_up(&[&MESSAGES, mode].concat());
        forgotten
            .exits(4, &["would pass over their events"])
            .advice()
            .follow(&outbox.db)
            .succeeds();
        outbox.assert_delivered(mode, 100);
    }
}

#[test]
fn a_pipeline_of_messages_takes_on_a_table_that_init_makes() {
    let outbox = without_table();
    emit(&outbox, 1..=5);
    let leader = outbox.stream(&MESSAGES);
    let refused = outbox.command("init", &BOTH).finish();
    leader.terminate().succeeds();
    let leader = refused.exits(4, &["is in use"]).advice().spawn(&outbox.db);
    outbox.insert(6..=10, 5);
    outbox.db.wait_for_slot();
    leader.terminate().succeeds();
    outbox.verify(&[]).exits(0, &["messages have no history"]);

    outbox.drop_slot();
    outbox.insert(11..=15, 5);
    outbox.recover(&[]).exits(4, &["may be lost"]).advice().follow(&outbox.db).succeeds();
    emit(&outbox, 16..=20);
    outbox.catch_up(&BOTH).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 20);
}

#[test]
fn recover_states_the_time_that_was_lost_and_needs_force() {
    let outbox = without_table();
    let now = || {
        outbox
            .db
            .value("SELECT to_char(now() AT TIME ZONE 'UTC', 'YYYY-MM-DD\"T\"HH24:MI:SS\"Z\"')")
    };
    let flags = [&MESSAGES, EXACTLY_ONCE].concat();
    let set_up_at = now();
    wait_until("a second has begun", || now() > set_up_at);
    emit(&outbox, 1..=10);
    outbox.catch_up(&flags).succeeds();
    let lost_at = now();
    outbox.sql("SELECT walpost.emit($topic, 'lost', '0')");
    outbox.drop_slot();
    outbox.catch_up(&flags).exits(4, &["is gone"]);

    let report = outbox.recover(&["--dry-run", "--json"]).json();
    let [since, until] =
        ["since", "until"].map(|end| report["lost_messages"][end].as_str().unwrap());
    assert!(*set_up_at < *since && *since <= *lost_at && *lost_at < *until, "{report}");
    assert_eq!(report["covered"], false);
    let refused = outbox.recover(&[]);
    refused.exits(4, &[&format!("messages that were committed from {since} to"), "--force"]);
    assert!(outbox.db.slots().is_empty());
    refused.advice().follow(&outbox.db).succeeds();
    emit(&outbox, 11..=20);
    outbox.catch_up(&flags).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 20);

    outbox.sql("DROP PUBLICATION walpost");
    let broken = outbox.catch_up(&flags);
    broken.exits(4, &["does not exist"]).advice().follow_to_the_end(&outbox.db);
    emit(&outbox, 21..=30);
    outbox.catch_up(&flags).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 30);
}

#[test]
fn after_the_doctors_advice_only_the_application_can_emit() {
    for postgres in [Postgres::start(""), Postgres::start_18("")] {
        let mut outbox = Outbox::bare_on(postgres, Kafka::shared());
        outbox
            .sql("CREATE ROLE owner LOGIN REPLICATION; GRANT CREATE ON DATABASE postgres TO owner");
        outbox.sql("CREATE ROLE app; CREATE ROLE relay LOGIN REPLICATION; CREATE ROLE stranger");
        outbox.db.url = outbox.postgres.url("owner", "postgres");
        outbox
            .init(&[&MESSAGES[..], &["--app-role", "app", "--role", "relay"]].concat())
            .succeeds();
        outbox.db.url = outbox.postgres.url("relay", "postgres");
        let owner_url = outbox.postgres.url("owner", "postgres");
        let doctor = || outbox.command("doctor", &[]).finish();
        let cause = "every role may call pg_logical_emit_message";
        assert!(doctor().succeeds().stdout.contains("messages have no history"));
        doctor().advice_about(cause).follow(&outbox.db);
        assert!(!doctor().succeeds().stdout.contains(cause));

        outbox.sql("REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA pg_catalog FROM owner");
        doctor().exits(1, &[]).advice_about("walpost.emit fails").follow(&outbox.db);
        outbox.sql("SET ROLE stranger");
        for call in [
            "walpost.emit('t')",
            "pg_logical_emit_message(true, 'shop', 'x'::text)",
            "pg_logical_emit_message(true, 'shop', 'x'::bytea)",
        ] {
            assert!(refusal(&outbox.db, &format!("SELECT {call}")).contains("permission denied"));
        }
        outbox.sql("SET ROLE app");
        emit(&outbox, 1..=10);
        outbox.catch_up(&MESSAGES).succeeds();
        outbox.assert_delivered(AT_LEAST_ONCE, 10);

        outbox.sql("RESET ROLE; GRANT CREATE ON SCHEMA public TO owner");
        let refused = outbox.init(&[&BOTH[..], &["--no-partitions"]].concat());
        refused
            .exits(4, &["only the owner"])
            .advice()
            .env("OWNER_URL", &owner_url)
            .follow(&outbox.db)
            .succeeds();
    }
}

#[test]
fn the_printed_sql_a_second_prefix_and_a_restored_copy_each_get_their_own_events() {
    let mut outbox = Outbox::bare();
    let printed =
        |part| Walpost::new(&["init", part]).args(&MESSAGES).finish().succeeds().stdout.clone();
    outbox.sql(&printed("--print-sql=table"));
    emit(&outbox, 0..=0);
    outbox.sql(&printed("--print-sql"));
    let other = ["--messages", "billing", "--slot", "billing"];
    outbox.init(&other).exits(0, &["call it with prefix => 'billing'"]);
    emit(&outbox, 1..=5);
    outbox.sql("SELECT walpost.emit($topic, 'billed', '6', prefix => 'billing')");
    outbox.catch_up(&MESSAGES).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 5);
    outbox.catch_up(&other).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 6);
    outbox.command("teardown", &["--messages", "billing"]).finish().succeeds();
    assert_eq!(outbox.db.slots(), ["walpost"]);

    let staged = outbox.switch_to_staging_copy();
    let mut copy =
        outbox.run(&MESSAGES).finish().exits(4, &["init --fresh"]).advice().spawn(&outbox.db);
    copy.wait_for_log("streaming");
    emit(&outbox, 7..=7);
    assert_eq!(outbox.kafka.reader(&staged).wait_for(1)[0].number(), 7);
    outbox.assert_delivered(EXACTLY_ONCE, 6);
}
