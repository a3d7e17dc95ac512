//! `walpost status`.

use harness::*;
use serde_json::json;

#[test]
fn it_reports_every_field_while_no_relay_is_running() {
    let mut outbox = Outbox::on(Postgres::start("max_slot_wal_keep_size = 64MB"), Kafka::shared());
    outbox.old_partition(9);
    outbox.sql("CREATE ROLE watcher LOGIN; INSERT INTO outbox (topic, key) VALUES ('a b', 'x'), ('a b', 'x'), ('a b', 'y')");
    outbox.catch_up(PARK).succeeds();
    assert_eq!(
        outbox.status(&["--json", "--max-lag", "1 MB"]).finish().json()["oldest_undelivered_seconds"],
        0.0
    );

    // The row is dated a month ahead, and its transaction begins a second before it commits. The
    // reported age must count from the commit.
    outbox.sql("BEGIN; INSERT INTO outbox (topic, created_at) VALUES ($topic, now() + '30 days'); SELECT pg_sleep(1)");
    let clock =
        || outbox.db.value("SELECT extract(epoch FROM clock_timestamp())").parse::<f64>().unwrap();
    let (before, (), after) = (clock(), outbox.sql("COMMIT"), clock());
    outbox.insert(1..=10_000, 5);
    let (asked, report, answered) = (clock(), outbox.status(&["--json"]).finish().json(), clock());
    let age = report["oldest_undelivered_seconds"].as_f64().unwrap();
    assert!((asked - after..=answered - before).contains(&age), "{age}");
    let bytes = |name: &str| report["slot"][name].as_u64().unwrap();
    assert!(
        bytes("lag_bytes") > 1_000_000
            && bytes("retained_bytes") >= bytes("lag_bytes")
            && bytes("headroom_bytes") < 80 << 20
    );
    let (slot, parked, partitions) = (&report["slot"], &report["parked"], &report["partitions"]);
    assert_eq!(json!([slot["active"], slot["pinned_by"]]), json!([false, "the slot's lag"]));
    assert_eq!(
        json!([
            parked["keys"],
            parked["events"],
            parked["longest_queue"],
            parked["queues"][0]["key"]
        ]),
        json!([2, 3, 2, "x"])
    );
    assert_eq!(
        json!([partitions["ahead"], partitions["default_rows"], partitions["detached"]]),
        json!([7, 1, 1])
    );
    assert!(partitions["detached_bytes"].as_u64() > Some(0));
    assert!(
        outbox
            .status(&["--max-lag", "1MB"])
            .finish()
            .exits(1, &["over --max-lag"])
            .stdout
            .contains("held by nobody")
    );
    assert_eq!(outbox.db.slots(), ["walpost"]);
    assert!(
        outbox.status(&["--json", "--no-age"]).finish().json()["oldest_undelivered_seconds"]
            .is_null()
    );

    outbox.db.url = outbox.postgres.url("watcher", "postgres");
    let report = outbox.status(&["--json"]).finish().json();
    assert_eq!(
        json!([
            report["oldest_undelivered_seconds"],
            report["parked"]["keys"],
            report["parked"]["queues"]
        ]),
        json!([null, 2, []])
    );
    outbox.drop_slot();
    assert_eq!(
        outbox.status(&["--json"]).finish().exits(1, &["is gone"]).report()["slot"]["exists"],
        false
    );
    outbox.postgres.stop("fast");
    outbox.status(&[]).finish().exits(5, &["cannot connect"]);
}

#[test]
fn it_names_the_holder_and_the_transaction_that_pins_the_wal() {
    let outbox = Outbox::limited();
    let (_walpost, open) = (outbox.stream(&[]), outbox.postgres.connect("postgres"));
    let pid = open.value("BEGIN; INSERT INTO outbox (topic) VALUES ('t'); SELECT pg_backend_pid()");
    outbox.insert(1..=10_000, 5);
    outbox.db.wait_for_slot();
    outbox.db.wait_until(&format!(
        "xact_start < now() - interval '5 s' FROM pg_stat_activity WHERE pid = {pid}"
    ));
    let slot = &outbox.status(&["--json"]).finish().json()["slot"];
    let expected = json!([
        true,
        "walpost as postgres from 127.0.0.1",
        format!("the open transaction of pid {pid}"),
        null
    ]);
    assert_eq!(
        json!([slot["active"], slot["holder"], slot["pinned_by"], slot["headroom_bytes"]]),
        expected
    );
}

#[test]
fn watch_decodes_a_backlog_once_and_ignores_other_tables() {
    let outbox = Outbox::bare();
    outbox.sql("CREATE TABLE other (n int); CREATE PUBLICATION walpost FOR ALL TABLES");
    outbox.init(&["--no-partitions"]).succeeds();
    outbox.sql("INSERT INTO other SELECT generate_series(1, 2000)");
    assert_eq!(outbox.status(&["--json"]).finish().json()["oldest_undelivered_seconds"], 0.0);
    outbox.insert(1..=1, 1);
    let decodings = || outbox.postgres.log().matches("starting logical decoding").count();
    let watching = outbox.status(&["--json", "--watch"]).spawn();
    let after_lines = |lines| {
        wait_until("it reports", || watching.output().lines().count() >= lines);
        decodings()
    };
    assert_eq!(after_lines(1), after_lines(3));
    let age = |line: &str| {
        serde_json::from_str::<serde_json::Value>(line).unwrap()["oldest_undelivered_seconds"]
            .as_f64()
            .unwrap()
    };
    let ages: Vec<_> = watching.terminate().succeeds().stdout.lines().map(age).collect();
    assert!(ages[0] > 0.0 && ages[2] >= ages[0] + 4.0, "{ages:?}");
}
