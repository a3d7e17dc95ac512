//! Copies, upgrades and wraparound, which change what a stored transaction id refers to.

use harness::*;
use serde_json::json;

/// Simulates a copy that, by chance, wrote the horizon's row under the same transaction id as the
/// original did.
const SAME_ID_BY_CHANCE: &str = "UPDATE walpost.progress SET noted_by = pg_current_xact_id()";

/// Events 1 to 10 are delivered, and 11 to 20 are in the slot.
fn leave_a_backlog(outbox: &Outbox, mode: &[&str]) {
    outbox.insert(1..=10, 1);
    outbox.catch_up(mode).succeeds();
    outbox.insert(11..=20, 1);
}

/// Writes on the new server, runs `recover`, and returns how many rows it compared with Kafka.
fn recover_on(mut outbox: Outbox, next: Postgres, says: &str) -> serde_json::Value {
    (outbox.db, outbox.postgres) = (next.connect("postgres"), next);
    outbox.insert(21..=30, 1);
    outbox.db.use_transaction_ids(1_000);
    outbox.catch_up(AT_LEAST_ONCE).exits(4, &[says, "walpost recover"]);
    let report = outbox.recover(&["--json"]).json();
    outbox.insert(31..=40, 1);
    outbox.catch_up(EXACTLY_ONCE).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 40);
    report["rows"].clone()
}

#[test]
fn the_horizon_is_still_valid_after_pg_upgrade() {
    let old = Postgres::create(installed("WALPOST_TEST_PG_UPGRADE_BIN"), "").started();
    let outbox = Outbox::plain_on(old, Kafka::shared());
    leave_a_backlog(&outbox, EXACTLY_ONCE);
    // From Postgres 17 on, pg_upgrade refuses a slot that has a backlog.
    outbox.drop_slot();
    outbox.postgres.stop("fast");
    let next = Postgres::create(installed("WALPOST_TEST_PG18_BIN"), "");
    next.upgrade_from(&outbox.postgres);
    assert_eq!(recover_on(outbox, next, "the system id has changed"), 20);
}

#[test]
fn after_a_dump_and_restore_every_row_is_compared() {
    let outbox = Outbox::plain();
    outbox.db.use_transaction_ids(500);
    leave_a_backlog(&outbox, AT_LEAST_ONCE);
    let next = Postgres::start("");
    next.restore_dump(&outbox.db, "postgres");
    next.connect("postgres").execute(SAME_ID_BY_CHANCE);
    assert_eq!(recover_on(outbox, next, "the system id has changed"), 30);
}

#[test]
fn on_a_clone_that_logical_replication_has_kept_up_every_row_is_compared() {
    let as_in_version_3 = "CREATE OR REPLACE FUNCTION walpost.forget_horizon() RETURNS trigger
                           LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'";
    for (before, after) in [(as_in_version_3, ""), ("", SAME_ID_BY_CHANCE)] {
        let outbox = Outbox::plain();
        outbox.sql(&format!("{before}; CREATE PUBLICATION clone FOR ALL TABLES"));
        outbox.sql("SELECT pg_create_logical_replication_slot('clone', 'pgoutput')");
        let clone = outbox.postgres.backup("", &[]).started();
        let db = clone.connect("postgres");
        db.execute(&format!(
            "CREATE SUBSCRIPTION clone CONNECTION '{}' PUBLICATION clone WITH (create_slot = false, copy_data = false)",
            outbox.db.url
        ));
        outbox.db.use_transaction_ids(500);
        leave_a_backlog(&outbox, AT_LEAST_ONCE);
        db.wait_until("count(*) = 20 FROM outbox");
        db.execute("DROP SUBSCRIPTION clone");
        db.execute(&format!("{after}; SELECT setval(pg_get_serial_sequence('outbox', 'id'), 100)"));
        assert_eq!(recover_on(outbox, clone, "is gone"), 30);
    }
}

#[test]
fn the_horizon_that_init_stores_is_valid_before_any_leader_has_run() {
    let outbox = Outbox::bare();
    outbox.sql("CREATE TABLE outbox (id serial, event_id uuid DEFAULT gen_random_uuid(), topic text, key text, payload json)");
    outbox.insert(0..=0, 1);
    outbox.init(&[]).succeeds();
    outbox.insert(1..=5, 1);
    outbox.drop_slot();
    outbox.recover(&[]).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 5);
}

fn without_a_pipeline(flags: &[&str], before: &str) -> Outbox<'static> {
    let outbox = Outbox::bare_on(Postgres::start("autovacuum = off"), Kafka::shared());
    outbox.sql(before);
    outbox.init(flags).succeeds();
    outbox.sql("DELETE FROM walpost.pipelines; SELECT pg_drop_replication_slot('walpost')");
    outbox
}

fn skip_to_transaction(outbox: &mut Outbox, next: u64) {
    outbox.postgres.skip_to_transaction(next);
    outbox.db = outbox.postgres.connect("postgres");
}

#[test]
fn a_row_that_maintenance_moves_is_not_sent_again_whatever_the_publications_age() {
    let publication = "CREATE PUBLICATION walpost FOR ALL TABLES WITH (publish = 'insert', publish_via_partition_root = true)";
    for is_ancient in [true, false] {
        let mut outbox = without_a_pipeline(&[], publication);
        if is_ancient {
            skip_to_transaction(&mut outbox, 2_200_000_000);
        } else {
            // A new slot inherits the catalog_xmin of an older one, which is then older than the publication.
            outbox.sql("SELECT pg_create_logical_replication_slot('older', 'pgoutput')");
            outbox.sql("ALTER PUBLICATION walpost SET (publish = 'insert')");
        }
        outbox.sql("SELECT pg_create_logical_replication_slot('walpost', 'pgoutput')");
        outbox.init(&[]).succeeds();
        outbox.insert_aged(1..=1, 2);
        assert!(outbox.maintain().succeeds().stdout.contains("1 row to"));
        outbox.insert(2..=2, 1);
        outbox.catch_up(EXACTLY_ONCE).succeeds();
        outbox.assert_delivered(EXACTLY_ONCE, 2);
    }
}

#[test]
fn old_rows_with_wrapped_transaction_ids_are_not_counted_as_part_of_the_gap() {
    for has_later_history in [true, false] {
        let mut outbox = without_a_pipeline(&["--no-partitions"], "");
        outbox.db.use_transaction_ids(200);
        outbox.insert_aged(101..=105, 730);
        let xmin: u64 = outbox.db.value("SELECT xmin FROM outbox").parse().unwrap();
        if has_later_history {
            skip_to_transaction(&mut outbox, 1_500_000_000);
            outbox.insert_aged(106..=106, 400);
            // VACUUM FULL changes the catalog as a truncation does. That change is later more than
            // 2^31 transactions old.
            outbox.sql("VACUUM FULL outbox");
        }
        skip_to_transaction(&mut outbox, (1 << 32) + xmin - 100);
        outbox.init(&[]).succeeds();
        outbox.insert(1..=2, 1);
        outbox.catch_up(&[]).succeeds();
        outbox.drop_slot();
        outbox.db.use_transaction_ids(200);
        outbox.insert(3..=5, 1);

        let plan = outbox.recover(&["--dry-run", "--json"]).json();
        let counts = json!([plan["rows"], plan["wrapped"], plan["covered"]]);
        if has_later_history {
            assert_eq!(counts, json!([3, 0, true]));
            outbox.recover(&[]).succeeds();
        } else {
            assert_eq!(counts, json!([8, 5, true]));
            outbox.recover(&[]).exits(4, &["have wrapped around", "--assume-delivered"]);
            outbox.recover(&["--assume-delivered"]).succeeds();
        }
        outbox.assert_delivered(EXACTLY_ONCE, 5);
    }
}

#[test]
fn rows_with_no_order_column_keep_their_order_past_half_of_all_transaction_ids() {
    let mut outbox = Outbox::bare_on(Postgres::start("autovacuum = off"), Kafka::shared());
    outbox.sql("CREATE TABLE outbox (topic text, key text, payload json)");
    outbox.insert(1..=1, 1);
    skip_to_transaction(&mut outbox, 2_200_000_000);
    outbox.insert(2..=2, 1);
    outbox.replay(&["--all"]).succeeds();
    assert_eq!(outbox.values(), ["1", "2"]);
}

#[test]
fn the_sql_for_returning_to_a_poller_marks_very_old_rows_but_no_newer_ones() {
    let mut outbox = Outbox::bare_on(Postgres::start("autovacuum = off"), Kafka::shared());
    outbox.sql("CREATE TABLE kafka_outbox (topic text, payload text, status text DEFAULT 'new')");
    let insert = "INSERT INTO kafka_outbox VALUES ($topic, '')";
    outbox.sql(insert);
    skip_to_transaction(&mut outbox, 2_200_000_000);
    outbox.init(&["--table", "kafka_outbox"]).succeeds();
    outbox.catch_up(&["--table", "kafka_outbox"]).succeeds();
    outbox.sql("BEGIN; SELECT pg_current_xact_id()");
    outbox.postgres.connect("postgres").execute(&outbox.with_topic(insert));
    outbox.sql(&format!("{} COMMIT", from_migration_guide("UPDATE kafka_outbox")));
    assert_eq!(outbox.db.column("SELECT status FROM kafka_outbox ORDER BY 1"), ["new", "sent"]);
}
