//! Publications and slots that the user made, and partitions that come and go.

use harness::*;

const PLAIN: &str =
    "CREATE TABLE outbox (id serial PRIMARY KEY, topic text, key text, payload json)";
const PARTITIONED: &str = "
    CREATE TABLE outbox (topic text, key text, payload json, day int DEFAULT 1) PARTITION BY LIST (day);
    CREATE TABLE outbox_p1 PARTITION OF outbox FOR VALUES IN (1);
    CREATE TABLE outbox_p2 PARTITION OF outbox FOR VALUES IN (2);
    CREATE TABLE third PARTITION OF outbox FOR VALUES IN (3)";

fn with_user_made_slot(table: &str, publication: &str) -> Outbox<'static> {
    let outbox = Outbox::bare();
    outbox.sql(&format!("{table}; CREATE PUBLICATION walpost {publication}"));
    outbox.sql("SELECT pg_create_logical_replication_slot('walpost', 'pgoutput')");
    outbox
}

#[test]
fn with_a_publication_for_all_tables_only_inserts_on_the_outbox_are_sent() {
    let outbox = with_user_made_slot(PLAIN, "FOR ALL TABLES");
    outbox.sql(
        "CREATE SCHEMA other; CREATE TABLE other.outbox (LIKE outbox INCLUDING ALL); CREATE TABLE outbox_p1 (LIKE outbox INCLUDING ALL);
         CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE files (mood mood, body text)",
    );
    outbox.sql(
        "INSERT INTO other.outbox (topic, payload) VALUES ($topic, '0'); INSERT INTO outbox_p1 (topic, payload) VALUES ($topic, '0');
         INSERT INTO outbox (topic, key, payload) VALUES ($topic, 'k0', '1'); INSERT INTO files VALUES ('ok', repeat('x', 100000000));
         UPDATE outbox SET payload = '0'; DELETE FROM outbox; TRUNCATE outbox; SELECT pg_logical_emit_message(true, 'p', 'm');
         INSERT INTO outbox (topic, key, payload) VALUES ($topic, 'k0', '2')",
    );
    // On a logical subscriber, real events come with an origin.
    outbox.sql("SELECT pg_replication_origin_create('upstream'); SELECT pg_replication_origin_session_setup('upstream')");
    outbox.insert(3..=3, 1);
    let walpost = outbox.stream(&[]);
    outbox.db.wait_for_slot();
    assert!(walpost.peak_memory() < 50, "another table's row of 100 MB was held in memory");

    assert_eq!(outbox.values(), ["1", "2", "3"]);
    let records = outbox.records();
    let epochs_and_ordinals: Vec<_> =
        records.iter().map(|r| (&r.position()[..4], &r.position()[22..])).collect();
    assert_eq!(
        epochs_and_ordinals,
        [("0000", "00000000"), ("0000", "00000001"), ("0000", "00000000")]
    );
}

fn sends_a_backlog_that_names_partitions(publication: &str) {
    let outbox = with_user_made_slot(PARTITIONED, publication);
    outbox.sql("CREATE TABLE outbox_archive (LIKE outbox); INSERT INTO outbox_archive VALUES ($topic, 'k', '0')");
    outbox.sql("INSERT INTO outbox SELECT $topic, 'k', to_json(n), n FROM generate_series(1, 3) n");
    outbox.sql("DROP TABLE outbox_p1; ALTER TABLE outbox DETACH PARTITION outbox_p2");
    let refused = outbox.catch_up(&[]);
    refused.exits(4, &["via its root"]).advice().follow(&outbox.db);
    outbox.sql("INSERT INTO outbox VALUES ($topic, 'k', '4', 3)");
    outbox.catch_up(&[]).exits(0, &["former partition"]);
    assert_eq!(outbox.values(), ["1", "2", "3", "4"]);
}

#[test]
fn a_backlog_that_names_partitions_is_sent() {
    sends_a_backlog_that_names_partitions("FOR TABLE outbox");
}

#[test]
fn a_backlog_that_names_partitions_is_sent_with_a_publication_for_all_tables() {
    sends_a_backlog_that_names_partitions("FOR ALL TABLES");
}

#[test]
fn a_table_that_is_only_named_like_a_partition_is_not_sent_and_moves_no_position() {
    let tables = format!("{PARTITIONED}; CREATE TABLE outbox_2 (LIKE outbox)");
    let outbox = with_user_made_slot(&tables, "FOR ALL TABLES");
    let insert = |number| {
        outbox.sql(&format!("INSERT INTO outbox_2 VALUES ($topic, 'k', '0', 1); INSERT INTO outbox VALUES ($topic, 'k', '{number}', 1)"))
    };
    insert(1);
    outbox.sql("ALTER PUBLICATION walpost SET (publish_via_partition_root = true)");
    outbox.sql("SELECT pg_copy_logical_replication_slot('walpost', 'again')");
    // walpost makes this slot after the switch, and so has nothing to guess.
    outbox.init(&["--slot", "later"]).succeeds();
    insert(2);
    let (run, first) = (outbox.catch_up(&[]), outbox.records());
    assert_eq!(outbox.values(), ["1", "2"]);
    run.exits(0, &["passes over their rows: public.outbox_2"]);

    outbox.catch_up(&["--slot", "later"]).succeeds();
    // Once the table is dropped, walpost cannot tell that it was not a partition.
    outbox.sql("DROP TABLE outbox_2");
    outbox.catch_up(&["--slot", "again"]).succeeds();
    let events = outbox.records().into_iter().filter(|record| record.number() > 0);
    let events: Vec<_> =
        events.map(|event| (event.number(), event.position()[4..].to_owned())).collect();
    assert_eq!(
        events,
        [0, 1, 1, 0, 1]
            .map(|index| (first[index].number(), first[index].position()[4..].to_owned()))
    );
}

#[test]
fn a_row_written_while_the_switch_to_the_root_was_uncommitted_is_sent() {
    let outbox = with_user_made_slot(PARTITIONED, "FOR ALL TABLES");
    let migration = outbox.postgres.connect("postgres");
    migration.execute("BEGIN; ALTER PUBLICATION walpost SET (publish_via_partition_root = true)");
    outbox.sql("INSERT INTO outbox VALUES ($topic, 'k', '1', 3)");
    migration.execute("COMMIT");
    outbox.sql("INSERT INTO outbox VALUES ($topic, 'k', '2', 3)");
    outbox.init(&[]).succeeds();
    outbox.catch_up(&[]).succeeds();
    assert_eq!(outbox.values(), ["1", "2"]);
}

#[test]
fn run_and_doctor_warn_of_other_outboxes_whose_rows_are_ignored() {
    let tenant = |n| {
        format!(
            "CREATE SCHEMA t{n}; CREATE TABLE t{n}.outbox (topic text, key text, payload json);"
        )
    };
    let tables: String = (1..=30).map(tenant).collect();
    let outbox = with_user_made_slot(
        &format!("{tables} CREATE TABLE jobs (key text, payload json, queue text)"),
        "FOR ALL TABLES",
    );
    outbox.init(&["--table", "t10.outbox", "--slot", "served"]).succeeds();
    let named = "passes over their rows: t11.outbox, t12.outbox, t13.outbox, t14.outbox, t15.outbox and 23 more";
    let flags = ["--table", "t1.outbox"];
    let doctor = outbox.command("doctor", &flags).finish().stdout;
    assert!(doctor.contains(named), "{doctor}");
    let mut walpost = outbox.stream(&flags);
    walpost.wait_for_log(named);
    outbox.sql(&format!(
        "{} INSERT INTO jobs DEFAULT VALUES; INSERT INTO t31.outbox DEFAULT VALUES",
        tenant(31)
    ));
    walpost.wait_for_log("passing over rows of t31.outbox");
    assert!(!walpost.log().contains("jobs"), "{}", walpost.log());
}

#[test]
fn an_outbox_that_was_another_tables_partition_for_a_time_has_a_gap() {
    for flags in [&["--no-partitions"][..], &[]] {
        let outbox = Outbox::bare();
        outbox.sql("CREATE PUBLICATION walpost FOR ALL TABLES WITH (publish = 'insert', publish_via_partition_root = true)");
        outbox.init(flags).succeeds();
        outbox.insert(1..=1, 1);
        // From 17 on a table with an identity column cannot be attached.
        outbox.sql("CREATE SEQUENCE ids START 100; ALTER TABLE outbox ALTER id DROP IDENTITY; ALTER TABLE outbox ALTER id SET DEFAULT nextval('ids')");
        outbox.sql("CREATE TABLE parent (LIKE outbox) PARTITION BY RANGE (created_at); ALTER TABLE parent ATTACH PARTITION outbox DEFAULT");
        refresh_on_14(&outbox);
        outbox.insert(2..=3, 1);
        outbox.sql("ALTER TABLE parent DETACH PARTITION outbox");
        outbox.catch_up(&[]).exits(4, &["a table that it was a partition of", "walpost recover"]);
        outbox.recover(&[]).succeeds();
        outbox.assert_delivered(EXACTLY_ONCE, 3);
    }
}

#[test]
fn a_partition_that_moves_to_another_table_is_no_gap_and_walposts_tables_get_no_warning() {
    let outbox = Outbox::bare();
    outbox.sql("CREATE PUBLICATION walpost FOR ALL TABLES WITH (publish = 'insert', publish_via_partition_root = true)");
    outbox.init(&[]).succeeds();
    let old = outbox.old_partition(1);
    let walpost = outbox.stream(&[]);
    assert!(!outbox.command("doctor", &[]).finish().stdout.contains("passes over"));
    outbox.sql(&format!("ALTER TABLE outbox DETACH PARTITION {old}; CREATE TABLE archive (LIKE outbox) PARTITION BY RANGE (created_at)"));
    outbox.sql(&format!("ALTER TABLE archive ATTACH PARTITION {old} DEFAULT"));
    refresh_on_14(&outbox);
    outbox.insert(1..=1, 1);
    outbox.sql("INSERT INTO archive TABLE outbox");
    outbox.insert(2..=2, 1);
    outbox.db.wait_for_slot();
    walpost.terminate().succeeds();
    outbox.assert_delivered(AT_LEAST_ONCE, 2);
}

#[test]
fn rows_inserted_into_a_detached_partition_are_not_sent() {
    let outbox =
        with_user_made_slot(PARTITIONED, "FOR ALL TABLES WITH (publish_via_partition_root = true)");
    outbox.sql("INSERT INTO outbox_p1 VALUES ($topic, 'k', '1')");
    outbox.sql("ALTER TABLE outbox DETACH PARTITION outbox_p1");
    refresh_on_14(&outbox);
    outbox.sql("INSERT INTO outbox_p1 VALUES ($topic, 'k', '0')");
    assert!(!outbox.catch_up(&[]).succeeds().stderr.contains("WARN"));
    assert_eq!(outbox.values(), ["1"]);
}

#[test]
fn a_table_that_was_filled_and_then_attached_streams_from_then_on() {
    let outbox = with_user_made_slot(
        PARTITIONED,
        "FOR TABLE outbox WITH (publish_via_partition_root = true)",
    );
    outbox.sql(
        "BEGIN; CREATE TABLE filled (LIKE outbox); INSERT INTO filled VALUES ($topic, 'k', '0', 4)",
    );
    outbox.sql("ALTER TABLE outbox ATTACH PARTITION filled FOR VALUES IN (4)");
    refresh_on_14(&outbox);
    outbox.sql("COMMIT");
    outbox.sql("INSERT INTO outbox VALUES ($topic, 'k', '1', 4)");
    outbox.catch_up(&[]).succeeds();
    assert_eq!(outbox.values(), ["1"]);
}

/// Makes the walsender of Postgres 14 read the publication again, as the docs advise.
fn refresh_on_14(outbox: &Outbox) {
    if outbox.db.value("SHOW server_version_num").starts_with("14") {
        outbox.sql("CREATE PUBLICATION refresh; DROP PUBLICATION refresh");
    }
}

#[test]
fn partitions_added_detached_and_dropped_under_a_backlog_lose_nothing() {
    let outbox = Outbox::new();
    for year in 0..6 {
        outbox.sql(&format!("CREATE TABLE y{year} PARTITION OF outbox FOR VALUES FROM ('200{year}-01-01') TO ('200{year}-02-01')"));
        outbox.sql(&format!(
            "INSERT INTO outbox (topic, key, payload, created_at)
             SELECT $topic, 'k' || n % 5, to_json({year} * 100 + n), '200{year}-01-15' FROM generate_series(1, 100) n"
        ));
        match year % 3 {
            0 => outbox.sql(&format!("ALTER TABLE outbox DETACH PARTITION y{year}")),
            1 => outbox.sql(&format!("DROP TABLE y{year}")),
            _ => outbox
                .sql(&format!("ALTER TABLE outbox DETACH PARTITION y{year}; DROP TABLE y{year}")),
        }
    }
    outbox.catch_up(&[]).succeeds();
    assert_eq!(assert_complete_and_ordered(&outbox.records(), 600), 0);
}

#[test]
fn run_never_creates_a_slot_and_refuses_an_unsuitable_one() {
    let outbox = with_user_made_slot(PLAIN, "FOR TABLE outbox");
    outbox.catch_up(&["--slot", "absent"]).exits(4, &["\"absent\" does not exist", "walpost init"]);
    assert_eq!(outbox.db.slots(), ["walpost"]);

    outbox.sql("CREATE DATABASE other");
    outbox
        .postgres
        .connect("other")
        .execute("SELECT pg_create_logical_replication_slot('elsewhere', 'pgoutput')");
    outbox.sql(
        "SELECT pg_create_physical_replication_slot('physical'), pg_create_logical_replication_slot('text', 'test_decoding'),
                pg_create_logical_replication_slot('prepared', 'pgoutput', false, true)",
    );
    for (slot, cause) in [
        ("elsewhere", "database \"other\""),
        ("physical", "physical slot"),
        ("text", "not pgoutput"),
        ("prepared", "two-phase"),
    ] {
        outbox.catch_up(&["--slot", slot]).exits(4, &[cause]);
        outbox.init(&["--slot", slot]).exits(4, &[cause]);
    }
}

#[test]
fn a_publication_that_would_lose_events_is_refused_and_the_advice_works() {
    let outbox = with_user_made_slot(PLAIN, "WITH (publish = 'update')");
    outbox.catch_up(&["--publication", "absent"]).exits(4, &["\"absent\" does not exist"]);
    for cause in ["does not include table", "does not publish inserts"] {
        outbox.catch_up(&[]).exits(4, &[cause]).advice().follow(&outbox.db);
    }
    outbox.catch_up(&[]).succeeds();
    outbox.sql("ALTER TABLE outbox ADD tenant text GENERATED ALWAYS AS (left(key, 2)) STORED");
    outbox
        .catch_up(&["--header", "tenant=tenant"])
        .exits(4, &["\"tenant\" of public.outbox is not published"]);
}

#[test]
fn run_refuses_a_pipeline_of_another_table_or_of_a_newer_schema() {
    let outbox = Outbox::new();
    outbox.sql("CREATE TABLE second (LIKE outbox); ALTER PUBLICATION walpost ADD TABLE second");
    outbox.catch_up(&["--table", "second"]).exits(4, &["recorded for table public.outbox"]);
    outbox.sql("UPDATE walpost.schema_version SET version = 999");
    outbox.catch_up(&[]).exits(4, &["version 999", "upgrade walpost"]);
}

#[test]
fn run_warns_when_rows_may_be_left_out() {
    let outbox = with_user_made_slot(PARTITIONED, "FOR ALL TABLES");
    outbox.sql("INSERT INTO outbox VALUES ($topic, 'k', '1', 3); ALTER TABLE outbox DETACH PARTITION third");
    outbox.sql("ALTER PUBLICATION walpost SET (publish_via_partition_root = true)");
    outbox.catch_up(&[]).exits(0, &["passing over rows of public.third"]);

    let outbox = Outbox::unrecorded_on(Postgres::start_18(""), Kafka::shared());
    outbox.sql("ALTER PUBLICATION walpost SET TABLE outbox WHERE (key <> 'k0')");
    outbox.catch_up(&[]).exits(0, &["has a row filter"]);
}
