//! `walpost recover`.

use harness::*;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

fn fields(report: &Value, names: &[&str]) -> Value {
    names.iter().map(|name| report[name].clone()).collect()
}

/// Opens a transaction, which keeps the horizon from advancing until the connection is dropped.
fn hold_horizon(outbox: &Outbox) -> Database {
    let open = outbox.postgres.connect("postgres");
    open.execute("BEGIN; SELECT pg_current_xact_id()");
    open
}

#[test]
fn after_a_lost_slot_every_event_arrives_once_and_in_order_and_writers_never_stop() {
    for mode in MODES {
        let outbox = Outbox::on(Postgres::start("max_slot_wal_keep_size = 16MB"), Kafka::shared());
        let (walpost, load) = (outbox.stream(mode), VersionedWriters::start(&outbox));
        load.wait_for_more(100);
        let xid = outbox.db.value("SELECT pg_current_xact_id()");
        outbox.db.wait_until(&format!("horizon > '{xid}' FROM walpost.progress"));
        outbox.recover(&[]).exits(4, &["has no gap"]);
        assert_eq!(outbox.recover(&["--dry-run"]).succeeds().stdout, "there is no gap\n");
        load.wait_for_more(100);
        assert!(!walpost.log().contains("WARN"), "{}", walpost.log());
        drop(walpost);
        let id = format!("walpost-{}", outbox.pipeline_id());
        let _open =
            (mode == EXACTLY_ONCE).then(|| outbox.kafka.open_transaction(&id, &outbox.topic));
        outbox.invalidate_slot();
        load.wait_for_more(300);
        outbox.catch_up(mode).exits(4, &["has lost its WAL", "walpost recover"]);

        let plan = outbox.recover(&["--dry-run", "--json"]).json();
        assert_eq!(fields(&plan, &["covered", "unsure", "epoch"]), json!([true, 0, null]));
        let all: u64 = outbox.db.value("SELECT count(*) FROM outbox").parse().unwrap();
        assert!(
            plan["sent"].as_u64() >= Some(300) && plan["rows"].as_u64() < Some(all - 90),
            "{plan}"
        );
        assert_eq!(outbox.recover(&["--json"]).json()["epoch"], 2);
        let _walpost = outbox.stream(mode);
        load.wait_for_more(100);
        outbox.verify(&[]).succeeds();
        load.finish(&outbox);
        assert_eq!(outbox.db.slots(), ["walpost"]);
        assert!(outbox.records().last().unwrap().position().starts_with("0002-"));
    }
}

#[test]
fn a_killed_recover_can_be_run_again_and_run_does_not_start_meanwhile() {
    for mode in MODES {
        let outbox = Outbox::limited();
        outbox.insert(1..=10, 5);
        outbox.catch_up(mode).succeeds();
        outbox.insert(11..=30_000, 5);
        outbox.drop_slot();
        let first = outbox.command("recover", &["-X", "linger.ms=300"]).spawn();
        outbox.reader().wait_for(1_000);
        first.signal(Signal::SIGSTOP);
        outbox.recover(&[]).exits(5, &["another walpost recover"]);
        drop(first);
        outbox.catch_up(mode).exits(4, &["is not closed", "walpost recover"]);

        // The second `recover` is stopped at its last step, when the new slot and the checkpoint
        // exist.
        let blocker = outbox.postgres.connect("postgres");
        blocker.execute("BEGIN; LOCK walpost.partitions IN SHARE MODE");
        let second = outbox.command("recover", &[]).spawn();
        let waiting = "FROM pg_stat_activity WHERE wait_event = 'relation'";
        outbox.db.wait_until(&format!("count(*) = 1 {waiting}"));
        second.terminate().exits(5, &["interrupted"]);
        outbox.sql(&format!("SELECT pg_terminate_backend(pid, 10000) {waiting}"));
        drop(blocker);
        outbox.insert(30_001..=30_010, 5);
        outbox.catch_up(mode).exits(4, &["is not closed"]);

        assert_eq!(
            fields(&outbox.recover(&["--json"]).json(), &["in_kafka", "sent"]),
            json!([29_990, 10])
        );
        outbox.insert(30_011..=30_020, 5);
        outbox.catch_up(mode).succeeds();
        outbox.assert_delivered(EXACTLY_ONCE, 30_020);
    }
}

#[test]
fn it_leaves_out_skipped_and_dead_lettered_events_and_queues_behind_parked_ones() {
    for mode in MODES {
        let outbox = Outbox::limited();
        let dead_letters = outbox.kafka.create_topic(1, &[]);
        let (flags, open) =
            ([mode, PARK, &["--dead-letter-topic", &dead_letters]].concat(), hold_horizon(&outbox));
        let keys = ["stuck", "skip", "letter", "new"];
        keys.iter().for_each(|key| outbox.insert_versions(key, 1..=3, 2));
        outbox.catch_up(&flags).succeeds();
        let payload = tempfile::NamedTempFile::new().unwrap();
        outbox.parked(&["skip", "--event-id", &event_id("skip", 2)]).succeeds();
        outbox.parked(&["dead-letter", "--event-id", &event_id("letter", 2)]).succeeds();
        outbox
            .parked(&[
                "replace",
                "--event-id",
                &event_id("new", 2),
                "--payload-file",
                payload.path().to_str().unwrap(),
            ])
            .succeeds();
        outbox.catch_up(&flags).succeeds();
        outbox.drop_slot();
        keys.iter().for_each(|key| outbox.insert_versions(key, 4..=5, 0));
        outbox
            .recover(&["--lock-timeout", "1s"])
            .exits(5, &["gave up waiting for the open transaction"]);
        drop(open);

        let names = ["rows", "in_kafka", "given_up", "parked", "sent", "queued"];
        for flags in [&["--json", "--dry-run"][..], &["--json"]] {
            assert_eq!(fields(&outbox.recover(flags).json(), &names), json!([20, 7, 3, 2, 6, 2]));
        }
        keys.iter().for_each(|key| outbox.insert_versions(key, 6..=6, 0));
        let _walpost = outbox.stream(&flags);
        outbox.raise_limit();
        outbox.parked(&["retry", "--all"]).succeeds();
        outbox.wait_for_drain();
        let versions = keys.map(|key| versions_of(key, &outbox.records(), EXACTLY_ONCE));
        assert_eq!(
            versions,
            [
                vec![1, 2, 3, 4, 5, 6],
                vec![1, 3, 4, 5, 6],
                vec![1, 3, 4, 5, 6],
                vec![1, 2, 3, 4, 5, 6]
            ]
        );
        outbox.verify(&[]).succeeds();
    }
}

#[test]
fn an_event_older_than_the_parked_events_of_its_key_is_sent_before_them() {
    let outbox = Outbox::limited();
    let open = hold_horizon(&outbox);
    outbox.insert_versions("k", 2..=3, 2);
    outbox.catch_up(PARK).succeeds();
    drop(open);
    // Version 1 stands for an event that was still in flight when versions 2 and 3 were parked.
    outbox.insert_versions("k", 1..=1, 0);
    outbox.sql("INSERT INTO outbox (topic, key, payload) VALUES ($topic, 'k', '4')");
    outbox.drop_slot();
    assert_eq!(fields(&outbox.recover(&["--json"]).json(), &["sent", "queued"]), json!([1, 1]));
    outbox.raise_limit();
    outbox.parked(&["retry", "--all"]).succeeds();
    outbox.catch_up(&[]).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 4);
}

#[test]
fn a_poison_event_in_the_gap_gets_the_policy() {
    // With compression, only the broker can tell that this payload is too large.
    let noise = "to_json((SELECT string_agg(md5(n::text), '') FROM generate_series(1, 2000) n))";
    for (mode, policy) in [(AT_LEAST_ONCE, "park"), (EXACTLY_ONCE, "skip")] {
        let outbox = Outbox::limited();
        outbox.catch_up(mode).succeeds();
        outbox.drop_slot();
        outbox.insert_versions("bad", 1..=3, 0);
        outbox.insert_versions("good", 1..=50, 0);
        outbox.sql(&format!("INSERT INTO outbox (topic, key, aggregate_version, payload) VALUES ($topic, 'bad', 4, {noise})"));
        outbox.insert_versions("bad", 5..=6, 0);
        outbox.insert_versions("good", 51..=60, 0);
        let zstd = ["-X", "compression.type=zstd"];
        let halted = outbox.recover(&[&zstd[..], &["--json"]].concat());
        let advice = halted.exits(3, &["too large for its topic"]).advice().choosing("to park it");
        let recovered = match policy {
            "park" => advice.follow(&outbox.db),
            _ => outbox.recover(&[&zstd[..], &["--json", "--on-poison", policy]].concat()),
        };
        assert_eq!(recovered.json()["queued"], 3);
        outbox.insert_versions("bad", 7..=7, 0);
        outbox.raise_limit();
        outbox.parked(&["retry", "--all"]).succeeds();
        outbox.catch_up(mode).succeeds();
        let expected: Vec<_> =
            (1..=7).filter(|&version| version != 4 || policy == "park").collect();
        assert_eq!(versions_of("bad", &outbox.records(), EXACTLY_ONCE), expected);
        assert!(versions_of("good", &outbox.records(), EXACTLY_ONCE).into_iter().eq(1..=60));
        outbox.verify(&[]).succeeds();
    }
}

#[test]
fn old_rows_that_kafka_has_deleted_stay_unsent_and_uncertain_ones_need_allow_duplicates() {
    let mut outbox = Outbox::limited();
    outbox.topic = outbox.kafka.create_topic(1, &[]);
    outbox.insert(1..=10, 1);
    outbox.catch_up(&[]).succeeds();
    let open = hold_horizon(&outbox);
    outbox.insert(11..=20, 1);
    outbox.catch_up(&[]).succeeds();
    drop(open);
    outbox.kafka.delete_records(&outbox.topic, 0, 20);
    outbox.insert(21..=30, 1);
    outbox.sql("ALTER PUBLICATION walpost SET (publish = 'insert')");

    let slot = "SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = 'walpost'";
    let before = outbox.db.value(slot);
    let plan = outbox.recover(&["--dry-run"]);
    outbox.recover(&["--force"]).exits(4, &["20 events", "--allow-duplicates"]);
    assert_eq!((outbox.db.value(slot), outbox.records()), (before, vec![]));
    plan.succeeds().advice().choosing("risk duplicates").follow(&outbox.db).succeeds();
    assert!(outbox.records().iter().map(Record::number).eq(11..=30));
}

#[test]
fn it_reads_detached_partitions_and_needs_force_where_rows_are_gone() {
    let losses = [
        ("DROP TABLE $old", "was dropped"),
        ("TRUNCATE $old", "may have been truncated"),
        ("DELETE FROM $old", "have been deleted"),
        ("ALTER TABLE outbox DETACH PARTITION $old; TRUNCATE $old", "may have been truncated"),
    ];
    for (loss, says) in losses {
        let outbox = Outbox::new();
        let (old, detached) = (outbox.old_partition(2), outbox.old_partition(9));
        outbox.insert_aged(1..=10, 9);
        outbox.insert_aged(11..=20, 0);
        outbox.insert_aged(21..=30, 2);
        outbox.maintain().succeeds();
        assert!(!outbox.attached().contains(&detached));
        outbox.drop_slot();
        outbox.postgres.connect("postgres").execute(&loss.replace("$old", &old));
        wait_until("the loss shows", || {
            outbox.recover(&["--dry-run"]).succeeds().stdout.contains(says)
        });
        let refused = outbox.recover(&["--allow-duplicates"]);
        refused.exits(4, &[says, "--force"]).advice().follow(&outbox.db).succeeds();
        outbox.assert_delivered(EXACTLY_ONCE, 20);
    }
}

#[test]
fn deleted_rows_count_as_lost_but_rows_that_maintenance_moved_do_not() {
    let outbox = Outbox::new();
    outbox.insert_aged(1..=5, 2);
    outbox.maintain().succeeds();
    let deleted = |count| {
        outbox.db.wait_until(&format!(
            "pg_stat_get_tuples_deleted('outbox_default'::regclass) = {count}"
        ))
    };
    deleted(5);
    outbox.drop_slot();
    outbox.insert_aged(6..=6, -30);
    assert_eq!(
        fields(&outbox.recover(&["--dry-run", "--json"]).json(), &["covered", "sent"]),
        json!([true, 6])
    );
    outbox.postgres.connect("postgres").execute("DELETE FROM outbox_default");
    deleted(6);
    outbox.recover(&[]).exits(4, &["deleted from outbox_default (1 since"]);
}

#[test]
fn it_does_not_resend_records_that_compaction_has_removed() {
    let mut outbox = Outbox::limited();
    outbox.use_compacted_topic();
    let open = hold_horizon(&outbox);
    outbox.insert_versions("k", 1..=2, 0);
    outbox.sql("INSERT INTO outbox (id, topic, key) VALUES (101, $topic, 'n'), (100, $topic, 'n')");
    outbox.catch_up(&[]).succeeds();
    drop(open);
    outbox.compact_until(2);
    outbox.insert_versions("k", 3..=3, 0);
    outbox.drop_slot();
    let advice = outbox.recover(&["--json"]).exits(4, &["had 1 event of the gap"]).advice();
    let report = advice.choosing("risk a loss").follow(&outbox.db).json();
    assert_eq!(fields(&report, &["rows", "in_kafka", "unsure", "sent"]), json!([5, 3, 1, 1]));
}

#[test]
fn it_refuses_other_record_flags_than_the_leader_had() {
    let outbox = Outbox::limited();
    let flags = ["--topic-template", &outbox.topic, "--header", "é=key"];
    outbox.catch_up(&flags).succeeds();
    outbox.drop_slot();
    outbox
        .recover(&["--header", "other=key"])
        .exits(4, &[&format!("--topic-template '{}'", outbox.topic), "--other-layout"]);
    outbox.recover(&[&flags[..], &["--dry-run"]].concat()).succeeds();
    outbox.recover(&["--other-layout"]).succeeds();
}

#[test]
fn the_new_slot_keeps_the_failover_flag() {
    for (flags, failover) in [(&[][..], "t"), (&["--no-failover"], "f")] {
        let outbox = Outbox::bare_on(Postgres::start_18(""), Kafka::shared());
        outbox.init(&[flags, &["--no-partitions"]].concat()).succeeds();
        outbox.insert(1..=10, 2);
        outbox.drop_slot();
        outbox.recover(&[]).succeeds();
        assert_eq!(
            outbox.db.value("SELECT failover FROM pg_replication_slots WHERE NOT temporary"),
            failover
        );
        outbox.insert(11..=20, 2);
        outbox.catch_up(&[]).succeeds();
        outbox.assert_delivered(EXACTLY_ONCE, 20);
    }
}

#[test]
fn a_partition_that_was_made_and_detached_within_the_gap_is_not_overlooked() {
    let outbox = Outbox::new();
    outbox.catch_up(&[]).succeeds();
    outbox.drop_slot();
    let bounds = "FOR VALUES FROM (MINVALUE) TO (now() - interval '100 days')";
    outbox.sql(&format!("CREATE TABLE imported PARTITION OF outbox {bounds}"));
    outbox.insert_aged(1..=5, 200);
    outbox.sql("ALTER TABLE outbox DETACH PARTITION imported");
    for change in [
        "",
        "CREATE TABLE archive (LIKE outbox) PARTITION BY RANGE (created_at); ALTER TABLE archive ATTACH PARTITION imported DEFAULT",
        "UPDATE walpost.progress SET noted_by = NULL; ALTER TABLE archive DETACH PARTITION imported",
    ] {
        outbox.sql(change);
        outbox.recover(&[]).exits(4, &["imported may be a partition", "attached again"]);
    }
    outbox.sql(&format!("ALTER TABLE outbox ATTACH PARTITION imported {bounds}"));
    outbox.recover(&[]).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 5);
}

#[test]
fn a_row_filter_leaves_out_only_what_it_leaves_out_of_the_stream() {
    let filter = "TABLE outbox WHERE (key <> 'k0')";
    // When the publication also has the table's schema, Postgres ignores the row filter.
    for (entries, expected) in
        [(format!("{filter}, TABLES IN SCHEMA public"), 10), (filter.to_owned(), 5)]
    {
        let outbox = Outbox::plain_on(Postgres::start_18(""), Kafka::shared());
        outbox.sql(&format!("ALTER PUBLICATION walpost SET {entries}"));
        let is_filtered = expected == 5;
        assert_eq!(outbox.recover(&["--dry-run", "--json"]).json()["covered"], !is_filtered);
        outbox.recover(&["--force"]).succeeds();
        outbox.insert(1..=10, 2);
        let log = outbox.catch_up(&[]).succeeds().stderr.clone();
        assert_eq!(outbox.records().len(), expected);
        outbox.drop_slot();
        outbox.insert(11..=20, 2);
        outbox.recover(&[]).succeeds();
        assert_eq!(outbox.records().len(), 2 * expected);
        assert_eq!(outbox.verify(&["--json"]).json()["rows"], 2 * expected);
        assert_eq!(log.contains("has a row filter"), is_filtered);
    }
}

#[test]
fn a_row_is_sent_once_however_many_tables_lead_to_it() {
    let recreate =
        "ALTER TABLE outbox RENAME TO former; CREATE TABLE outbox (LIKE former INCLUDING DEFAULTS)";
    for change in [
        "PARTITION BY RANGE (created_at); ALTER TABLE outbox ATTACH PARTITION former DEFAULT",
        "INHERITS (former)",
    ] {
        let outbox = Outbox::limited();
        outbox.insert(1..=2, 1);
        outbox.catch_up(EXACTLY_ONCE).succeeds();
        outbox.insert(3..=5, 1);
        outbox.sql("ALTER TABLE outbox ALTER id DROP IDENTITY; CREATE SEQUENCE ids START 100; ALTER TABLE outbox ALTER id SET DEFAULT nextval('ids')");
        outbox.sql(&format!("{recreate} {change}; ALTER PUBLICATION walpost ADD TABLE outbox"));
        outbox.insert(6..=6, 1);
        assert_eq!(outbox.recover(&["--json"]).json()["rows"], 4, "{change}");
        outbox.insert(7..=7, 1);
        outbox.catch_up(EXACTLY_ONCE).succeeds();
        outbox.assert_delivered(EXACTLY_ONCE, 7);
    }
}

#[test]
fn it_names_each_missing_prerequisite() {
    let unrecorded = Outbox::unrecorded_on(Postgres::start(""), Kafka::shared());
    unrecorded.recover(&[]).exits(4, &["no pipeline record", "walpost init"]);

    let mut outbox =
        Outbox::plain_on(Postgres::start("max_replication_slots = 2"), Kafka::shared());
    outbox.sql("DROP PUBLICATION walpost; CREATE ROLE relay LOGIN REPLICATION; SELECT pg_create_physical_replication_slot('other')");
    outbox.insert(1..=10, 1);
    let plan = outbox.recover(&[]).exits(4, &["does not exist"]).advice().follow(&outbox.db);
    let refused = plan.succeeds().advice().follow(&outbox.db);
    refused.exits(4, &["max_replication_slots"]).advice().follow(&outbox.db);
    outbox.restart_postgres("fast");
    let owner = std::mem::replace(&mut outbox.db.url, outbox.postgres.url("relay", "postgres"));
    let advice = outbox.recover(&[]).exits(4, &["as role postgres"]).advice();
    advice.env("OWNER_URL", &owner).follow(&outbox.db).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 10);
}
