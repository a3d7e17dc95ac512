//! Tables as ORMs make them: their times, their headers and their large objects.

use harness::*;

/// Ways to store the `timestamptz` that is called `at`, as a column's name, type and value.
const TIME_COLUMNS: [(&str, &str, &str); 8] = [
    ("utc", "timestamp", "at AT TIME ZONE 'UTC'"),
    ("local", "timestamp", "at"),
    ("seconds", "int", "extract(epoch FROM at)"),
    ("millis", "bigint", "extract(epoch FROM at) * 1e3"),
    ("micros", "epoch_micros", "extract(epoch FROM at) * 1e6"),
    ("nanos", "bigint", "extract(epoch FROM at) * 1e9"),
    ("exact", "numeric(20, 6)", "extract(epoch FROM at)"),
    ("floating", "float8", "extract(epoch FROM at)"),
];

/// An outbox on a server in Los Angeles, with all of [`TIME_COLUMNS`] and a date.
fn outbox_with_every_time_column() -> Outbox<'static> {
    let postgres = Postgres::start("timezone = 'America/Los_Angeles'");
    let mut outbox = Outbox::bare_on(postgres, Kafka::shared());
    outbox.topic = outbox.kafka.create_topic(1, KEEP_FOREVER);
    let columns = TIME_COLUMNS.map(|(name, sql_type, _)| format!("{name} {sql_type}")).join(", ");
    outbox.sql(&format!(
        "CREATE DOMAIN epoch_micros AS bigint;
         CREATE TABLE outbox (event_id serial, topic text, key text, payload json, day date, {columns})"
    ));
    outbox.init(&[]).succeeds();
    outbox
}

fn insert_at(outbox: &Outbox, number: u32, time: &str) {
    let values = TIME_COLUMNS.map(|(_, _, value)| value).join(", ");
    outbox.sql(&format!(
        "INSERT INTO outbox SELECT {number}, $topic, 'k', '{number}', at, {values} FROM (SELECT {time}) times(at)"
    ));
}

#[test]
fn a_records_timestamp_comes_from_a_time_of_any_type_unit_or_zone() {
    let outbox = outbox_with_every_time_column();
    let midnight_in_los_angeles = 1_751_353_200_000;
    let in_los_angeles = ["--time-zone", "America/Los_Angeles"];
    let columns = TIME_COLUMNS.iter().map(|&(name, ..)| name).chain(["day"]);
    for (number, column) in (1..).zip(columns) {
        insert_at(&outbox, number, "timestamptz '2025-07-01 07:00Z'");
        let zone = if ["local", "day"].contains(&column) { &in_los_angeles[..] } else { &[] };
        outbox.catch_up(&[&["--timestamp-column", column], zone].concat()).succeeds();
    }
    let warned = outbox.catch_up(&["--timestamp-column", "local"]);
    warned.exits(0, &["is read as UTC", "--time-zone America/Los_Angeles"]);
    insert_at(&outbox, 10, "timestamptz '1970-01-02 00:00Z'");
    outbox.catch_up(&["--timestamp-column", "seconds", "--time-unit", "seconds"]).succeeds();
    let timestamps: Vec<_> = outbox.records().iter().map(|record| record.timestamp).collect();
    assert_eq!(timestamps, [&[midnight_in_los_angeles; 9][..], &[86_400_000]].concat());
}

#[test]
fn rows_are_chosen_ordered_and_found_in_kafka_by_a_time_of_any_type_unit_or_zone() {
    let outbox = outbox_with_every_time_column();
    insert_at(&outbox, 3, "now() - interval '5 seconds'");
    insert_at(&outbox, 1, "now() - interval '3 days'");
    insert_at(&outbox, 2, "now() - interval '2 days'");
    outbox.catch_up(&[]).succeeds();
    for column in TIME_COLUMNS.iter().map(|&(name, ..)| name).chain(["day"]) {
        let report = outbox.verify(&["--time-column", column, "--since", "1h", "--json"]).json();
        assert_eq!(
            (&report["rows"], &report["counts"]["delivered"]),
            (&1.into(), &1.into()),
            "{column}: {report}"
        );
    }
    for column in ["day", "floating", "exact"] {
        outbox.replay(&["--all", "--order-column", column]).succeeds();
    }
    assert_eq!(outbox.values().concat(), "312123123123");
}

#[test]
fn utc_in_a_column_with_no_zone_is_delivered_on_a_server_in_another_zone() {
    let outbox = outbox_with_every_time_column();
    // The events were written and delivered ten hours ago.
    insert_at(&outbox, 1, "now() - interval '10 hours'");
    let timestamp = outbox.db.value("SELECT millis FROM outbox").parse().unwrap();
    let headers = vec![("id".into(), Some("1".into()))];
    let (key, value) = (Some("k".into()), Some("1".into()));
    let record = Record { key, value, headers, timestamp, partition: 0 };
    outbox.kafka.produce_records(&outbox.topic, &[record]);
    outbox.sql("SELECT pg_replication_slot_advance('walpost', pg_current_wal_lsn())");

    let in_utc = ["--time-column", "utc"];
    assert_eq!(
        outbox.verify(&[&in_utc[..], &["--json"]].concat()).json()["counts"]["delivered"],
        1
    );
    outbox.replay(&[&in_utc[..], &["--missing"]].concat()).succeeds();
    assert_eq!(outbox.values(), ["1"]);

    // In the server's zone, the row would be at most three hours old.
    let replay = |flags: &[&str]| outbox.replay(&[&in_utc, flags].concat());
    let asked = replay(&["--since", "5h"]);
    asked
        .exits(2, &["has no time zone"])
        .advice()
        .follow(&outbox.db)
        .exits(5, &["no retained row"]);
    asked.advice().choosing("the server's time").follow(&outbox.db).succeeds();
    replay(&["--since", "11h"]).succeeds();
    assert_eq!(outbox.values(), ["1", "1", "1"]);

    let asked = outbox.replay(&["--time-column", "event_id", "--until", "1971-01-01"]);
    asked.exits(2, &["in any unit"]).advice().follow(&outbox.db).succeeds();
    assert_eq!(outbox.values().len(), 4);
}

#[test]
fn headers_are_read_in_the_shapes_and_types_that_applications_use() {
    let mut outbox = Outbox::bare();
    outbox.topic = outbox.kafka.create_topic(1, &[]);
    outbox.sql(
        "CREATE SCHEMA extensions; CREATE EXTENSION hstore SCHEMA extensions;
         CREATE DOMAIN tags AS extensions.hstore;
         CREATE TABLE outbox (event_id serial, topic text, payload json, headers text, tags tags, bytes bytea)",
    );
    outbox.init(&[]).succeeds();
    let two = vec![("a".to_owned(), Some(r#"b", \é"#.to_owned())), ("z".to_owned(), None)];
    let list = r#"'[{"key": "a", "value": "b\", \\é"}, {"key": "z", "value": null}]'"#;
    let mut expected = Vec::new();
    for (column, none, some) in [
        ("headers", "'[]'", list.to_owned()),
        ("headers", "''", format!("to_json({list}::text)")),
        ("bytes", "''", format!("convert_to({list}, 'UTF8')")),
        ("tags", "''", r#"'a => "b\", \\é", z => NULL'"#.to_owned()),
    ] {
        outbox.sql(&format!(
            "TRUNCATE outbox; INSERT INTO outbox (topic, {column}) VALUES ($topic, {none});
             INSERT INTO outbox (topic, {column}) VALUES ($topic, {some})"
        ));
        outbox.catch_up(&["--headers-column", column]).succeeds();
        expected.extend([vec![], two.clone()]);
    }
    let mut sent: Vec<_> = outbox.records().into_iter().map(|record| record.headers).collect();
    sent.iter_mut().for_each(|headers| headers.retain(|(name, _)| name.len() == 1));
    assert_eq!(sent, expected);
    assert_eq!(outbox.verify(&["--json"]).json()["counts"]["delivered"], 2);
}

#[test]
fn a_column_that_cannot_serve_is_refused_at_the_start() {
    let outbox = Outbox::bare();
    outbox.sql(
        "CREATE DOMAIN lo AS oid;
         CREATE TABLE outbox (topic text, payload oid, headers text[], body lo, parts lo[], place tid, flag bool, raw bytea);
         INSERT INTO outbox VALUES ($topic, lo_from_bytea(0, 'first'))",
    );
    let refused = outbox.init(&[]);
    refused.exits(4, &["is of type oid", "@Lob"]);
    assert_eq!(outbox.db.slots(), [""; 0]);
    let refused = refused.advice().follow(&outbox.db);
    refused.exits(4, &["is of type text[]"]).advice().follow(&outbox.db).succeeds();
    outbox.replay(&["--all"]).succeeds();
    assert_eq!(outbox.values(), ["first"]);

    for (flag, value, says) in [
        ("--payload-column", "body", "mean nothing outside Postgres"),
        ("--key-column", "body", "mean nothing outside Postgres"),
        ("--header", "a=parts", "mean nothing outside Postgres"),
        ("--event-id-column", "place", "mean nothing outside Postgres"),
        ("--partition-column", "flag", "not a number"),
        ("--topic-column", "raw", "can name a topic"),
    ] {
        outbox.catch_up(&["--headers-column", "", flag, value]).exits(4, &[says]);
    }
    let flags = ["--key-column", "body"];
    outbox.verify(&flags).exits(4, &["is of type lo"]);
    let doctor = outbox.command("doctor", &flags).finish();
    assert!(doctor.exits(1, &[]).stdout.contains("is of type lo"), "{}", doctor.stdout);
}

#[test]
fn large_objects_that_are_already_in_the_slot_are_sent_from_the_table() {
    let outbox = Outbox::bare();
    outbox
        .sql("CREATE TABLE outbox (event_id serial, topic text, key text, payload text, body oid)");
    outbox.init(&[]).succeeds();
    let insert = |column: &str, text: &str| {
        outbox.sql(&format!(
            "INSERT INTO outbox (topic, key, {column}) VALUES ($topic, 'k', lo_from_bytea(0, '{text}'))"
        ))
    };
    insert("body", "in an oid");
    let refused = outbox.catch_up(&["--payload-column", "body"]);
    let stopped = refused.exits(4, &["is of type oid"]).advice().follow(&outbox.db);
    stopped.exits(4, &["held references"]).advice().follow(&outbox.db).succeeds();
    assert_eq!(outbox.values(), ["in an oid"]);

    outbox.catch_up(&[]).succeeds();
    insert("payload", "in text");
    let doctor = outbox.command("doctor", &["--payload-column", "payload"]).finish();
    assert!(doctor.exits(1, &[]).stdout.contains("holds the numbers"), "{}", doctor.stdout);
    let refused = outbox.catch_up(&[]);
    refused.exits(4, &["holds the numbers"]).advice().follow(&outbox.db).succeeds();
    assert_eq!(outbox.values(), ["in an oid", "in text"]);
}
