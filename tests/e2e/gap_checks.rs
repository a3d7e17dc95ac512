//! Slots and publications that would lose events while looking healthy.

use harness::*;
use nix::sys::signal::Signal;

fn unrecorded() -> Outbox<'static> {
    Outbox::unrecorded_on(Postgres::start(""), Kafka::shared())
}

const LOST: &str = "INSERT INTO outbox (topic, key, payload) VALUES ($topic, 'k0', '11')";

/// The SQL to run before and after event 11 is inserted, and the expected error. Each pair keeps
/// the event out of the stream, and leaves a publication that looks correct.
const SILENT_LOSSES: [(&str, &str, &str); 3] = [
    (
        "ALTER PUBLICATION walpost DROP TABLE outbox",
        "ALTER PUBLICATION walpost ADD TABLE outbox",
        "has changed",
    ),
    (
        "ALTER PUBLICATION walpost SET (publish = 'update')",
        "ALTER PUBLICATION walpost SET (publish = 'insert')",
        "has changed",
    ),
    (
        "ALTER TABLE outbox RENAME TO old; CREATE TABLE outbox (LIKE old INCLUDING ALL)",
        "ALTER PUBLICATION walpost ADD TABLE outbox",
        "was made again",
    ),
];

#[test]
fn briefly_unpublishing_the_outbox_stops_the_stream_before_the_gap() {
    for (before, after, says) in SILENT_LOSSES {
        for outbox in [Outbox::plain(), unrecorded()] {
            let walpost = outbox.stream(&[]);
            outbox.insert(1..=10, 1);
            outbox.sql(&format!("{before}; {LOST}; {after}"));
            let gap = outbox.db.lsn();
            walpost.wait().exits(4, &[says, "walpost recover"]);
            assert!(!outbox.db.has_confirmed(&gap));
        }
    }
}

#[test]
fn briefly_unpublishing_the_outbox_while_walpost_is_stopped_is_found_at_the_next_start() {
    for (before, after, says) in SILENT_LOSSES {
        let outbox = Outbox::plain();
        outbox.insert(1..=10, 1);
        outbox.sql(&format!(
            "{before}; {}; {after}",
            LOST.replace("(topic,", "(id, topic,").replace("($topic,", "(11, $topic,")
        ));
        outbox.catch_up(&[]).exits(4, &[says]);
        outbox.init(&[]).exits(4, &[says]);
        outbox.recover(&[]).succeeds();
        outbox.insert(12..=20, 1);
        outbox.catch_up(&[]).succeeds();
        outbox.assert_delivered(EXACTLY_ONCE, 20);
    }
}

#[test]
fn recover_clears_a_reported_gap_that_lost_no_event() {
    let outbox = Outbox::plain();
    outbox.insert(1..=10, 1);
    outbox.sql("CREATE ROLE new_owner; ALTER PUBLICATION walpost OWNER TO new_owner");
    outbox.catch_up(&[]).exits(4, &["has changed"]);
    outbox.recover(&[]).succeeds();
    outbox.catch_up(&[]).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 10);
}

#[test]
fn each_fault_is_named_while_running_and_at_the_start() {
    let mut faults = vec![
        ("DROP PUBLICATION walpost", "publication \"walpost\""),
        ("ALTER PUBLICATION walpost DROP TABLE outbox", "does not include table"),
        ("ALTER PUBLICATION walpost SET (publish = 'delete')", "SET (publish = 'insert, delete')"),
        ("DROP TABLE outbox", "does not exist"),
        (
            "CREATE UNLOGGED TABLE fast PARTITION OF outbox FOR VALUES FROM ('2000-01-01') TO ('2000-01-02')",
            "fast is unlogged",
        ),
        (
            "ALTER TABLE outbox DROP key; ALTER TABLE outbox ADD key text GENERATED ALWAYS AS (topic) STORED",
            "\"key\" of public.outbox is not published",
        ),
    ];
    if Postgres::start("")
        .connect("postgres")
        .value("SELECT current_setting('server_version_num')::int >= 150000")
        == "t"
    {
        faults.push(("ALTER PUBLICATION walpost SET TABLE outbox (topic, payload)", "has changed"));
    }
    for (fault, says) in faults {
        let outbox = Outbox::new();
        let walpost = outbox.stream(&[]);
        outbox.sql(fault);
        let broken = outbox.db.lsn();
        walpost.wait().exits(4, &[says, "Next: "]);
        outbox.catch_up(&[]).exits(4, &[says]);
        assert!(!outbox.db.has_confirmed(&broken), "{fault}");
    }
}

#[test]
fn routine_schema_changes_are_not_reported_as_a_gap() {
    let outbox = Outbox::new();
    let walpost = outbox.stream(EXACTLY_ONCE);
    let changes = [
        "ALTER TABLE outbox ADD note text; CREATE INDEX ON outbox (topic); GRANT INSERT ON outbox TO PUBLIC",
        "CREATE TABLE other (); ALTER PUBLICATION walpost ADD TABLE other",
        "ALTER PUBLICATION walpost SET TABLE outbox",
        "BEGIN; ALTER PUBLICATION walpost DROP TABLE outbox; ROLLBACK",
        "SELECT partman.run_maintenance()",
        "VACUUM (FULL, FREEZE, ANALYZE)",
    ];
    for (number, change) in (1..).zip(changes) {
        outbox.sql(change);
        outbox.insert(number..=number, 1);
        outbox.db.wait_for_slot();
    }
    walpost.terminate().succeeds();
    outbox.catch_up(EXACTLY_ONCE).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 6);
}

#[test]
fn the_slot_waits_for_a_change_of_the_publication_that_is_not_visible_yet() {
    let outbox = Outbox::plain();
    let mut walpost = outbox.stream(&[]);
    // While the synchronous standby is missing, a commit is in the WAL and affects decoding, but
    // other sessions cannot see it yet.
    outbox.sql("ALTER SYSTEM SET synchronous_standby_names = 'away'");
    outbox.sql("SELECT pg_reload_conf(); SET synchronous_commit = local");
    let changer = outbox.postgres.connect("postgres");

    outbox.db.wait_for_status_updates();
    std::thread::spawn(move || {
        changer.execute("ALTER PUBLICATION walpost SET (publish = 'update')")
    });
    outbox.db.wait_until("bool_or(wait_event = 'SyncRep') FROM pg_stat_activity");
    outbox.sql(LOST);
    let gap = outbox.db.lsn();
    walpost.wait_for_log("is changing the publication");
    outbox.db.wait_for_status_updates();
    assert!(!outbox.db.has_confirmed(&gap));
    outbox.sql("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'");

    walpost.wait().exits(4, &["does not publish inserts"]);
}

#[test]
fn a_publication_made_after_its_slot_confirms_nothing() {
    for postgres in [Postgres::start(""), Postgres::start_18("")] {
        let outbox = Outbox::bare_on(postgres, Kafka::shared());
        outbox.sql("CREATE TABLE outbox (topic text, key text, payload json)");
        outbox.sql("SELECT pg_create_logical_replication_slot('walpost', 'pgoutput')");
        outbox.insert(1..=1, 1);
        let early = outbox.db.lsn();
        outbox.sql("CREATE PUBLICATION walpost FOR TABLE outbox");
        outbox.insert(2..=2, 1);
        outbox.catch_up(&[]).exits(4, &["must be made before its slot"]);
        assert!(!outbox.db.has_confirmed(&early) && outbox.records().is_empty());
    }
}

#[test]
fn a_slot_that_has_lost_its_wal_stops_it_and_recover_closes_the_gap() {
    for mode in MODES {
        let mut outbox =
            Outbox::plain_on(Postgres::start("max_slot_wal_keep_size = 1MB"), Kafka::shared());
        outbox.insert(1..=10, 1);
        outbox.catch_up(mode).succeeds();
        let (first, later) = (outbox.topic.clone(), unique("later"));
        outbox.topic = later.clone();
        outbox.insert(11..=20, 1);
        let mut walpost = outbox.stream(mode);
        walpost.wait_for_log("does not exist");
        for _ in 0..4 {
            outbox.sql(
                "SELECT pg_logical_emit_message(false, 'p', 'm'), pg_switch_wal(); CHECKPOINT",
            );
        }
        walpost.wait().exits(4, &["has lost its WAL", "walpost recover"]);
        outbox.catch_up(mode).exits(4, &["has lost its WAL"]);

        outbox.recover(&[]).exits(4, &["its topic does not exist"]);
        outbox.kafka.create_topic_named(&later, 1, &[]);
        outbox.recover(&[]).succeeds();
        outbox.catch_up(mode).succeeds();
        let records = [first, later].map(|topic| outbox.kafka.reader(&topic).all()).concat();
        assert_eq!(assert_complete_and_ordered(&records, 20), 0);
        assert_eq!(records[19].header("walpost-replay"), Some("recover"));
    }
}

#[test]
fn a_slot_that_someone_else_advanced_or_recreated_is_noticed() {
    let recreate = "SELECT pg_drop_replication_slot('walpost'); SELECT pg_create_logical_replication_slot('walpost', 'pgoutput')";
    for change in ["SELECT pg_replication_slot_advance('walpost', pg_current_wal_lsn())", recreate]
    {
        let outbox = Outbox::plain();
        outbox.insert(1..=10, 1);
        outbox.catch_up(&[]).succeeds();
        outbox.sql(LOST);
        outbox.sql(change);
        outbox.catch_up(&[]).exits(4, &["has moved without walpost"]);
        outbox.init(&[]).exits(4, &["has moved without walpost"]);
        outbox.recover(&[]).succeeds();
        outbox.assert_delivered(EXACTLY_ONCE, 11);

        // If `init` was never run, only a process that saw the slot earlier can notice the change.
        let outbox = unrecorded();
        let walpost = outbox.stream(&[]);
        walpost.signal(Signal::SIGSTOP);
        outbox.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'walpost'");
        outbox.db.wait_for_inactive_slot();
        outbox.sql(LOST);
        outbox.sql(change);
        walpost.signal(Signal::SIGCONT);
        walpost.wait().exits(4, &["has moved without walpost"]);
    }
}

#[test]
fn an_advance_over_a_single_commit_record_is_noticed_after_a_clean_stop() {
    let outbox = Outbox::plain();
    let open = outbox.postgres.connect("postgres");
    open.execute(&outbox.with_topic(&format!("BEGIN; {LOST}")));
    outbox.insert(1..=10, 1);
    outbox.catch_up(&[]).succeeds();
    open.execute("COMMIT; SELECT 1");
    outbox.sql("SELECT pg_replication_slot_advance('walpost', pg_current_wal_lsn())");
    outbox.catch_up(&[]).exits(4, &["has moved without walpost"]);
}

#[test]
fn a_child_table_whose_rows_are_not_streamed_stops_walpost() {
    let foreign = "CREATE FOREIGN DATA WRAPPER w; CREATE SERVER s FOREIGN DATA WRAPPER w;
                   CREATE FOREIGN TABLE child PARTITION OF outbox DEFAULT SERVER s";
    for (kind, child, says) in [
        ("", "CREATE TABLE child () INHERITS (outbox)", "child inherits from"),
        ("PARTITION BY LIST (topic)", foreign, "child is a foreign table"),
    ] {
        let outbox = Outbox::bare();
        outbox.sql(&format!("CREATE TABLE outbox (topic text, payload text) {kind}"));
        outbox.init(&[]).succeeds();
        let walpost = outbox.stream(&[]);
        outbox.sql(child);
        let stopped = walpost.wait();
        let plan = stopped.exits(4, &[says]).advice().follow(&outbox.db);
        outbox.catch_up(&[]).exits(4, &["is not closed", says]);
        plan.succeeds().advice().follow_to_the_end(&outbox.db).exits(0, &["caught up"]);
    }
}

#[test]
fn running_the_sql_of_init_while_walpost_streams_is_not_reported_as_a_gap() {
    let outbox = unrecorded();
    let mut walpost = outbox.stream(&[]);
    let migration = outbox.postgres.connect("postgres");
    migration.execute(
        &outbox
            .init(&["--print-sql", "--no-partitions"])
            .stdout
            .replace("COMMIT;", "COMMIT; BEGIN;"),
    );
    outbox.insert(1..=10, 1);
    outbox.db.wait_for_slot();
    migration.execute("COMMIT");
    walpost.wait_for_log_times(" streaming ", 2);
    outbox.insert(11..=20, 1);
    outbox.db.wait_for_slot();
    outbox.assert_delivered(AT_LEAST_ONCE, 20);
}
