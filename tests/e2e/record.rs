//! What a row becomes in Kafka.

use std::collections::HashMap;
use std::time::{SystemTime, UNIX_EPOCH};

use harness::*;

fn headers(record: &Record) -> Vec<(&str, Option<&str>)> {
    let all = record.headers.iter().map(|(name, value)| (name.as_str(), value.as_deref()));
    let (position, others) = (all.clone().next_back().unwrap(), all.take(record.headers.len() - 1));
    assert_eq!(position.0, "walpost-position");
    others.collect()
}

#[test]
fn a_native_row_becomes_the_documented_record() {
    let outbox = Outbox::new();
    let (mut reader, walpost) = (outbox.reader(), outbox.stream(&["--maintain-every", "never"]));
    let id = "0b0e7c1e-5f5a-4c53-9a0e-3f6f4b1d2a10";
    let started = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64;
    outbox.sql(&format!(
        r#"INSERT INTO outbox (event_id, topic, key, payload, headers, aggregate_version, created_at) VALUES
           ('{id}', $topic, 'é', '{{"b":  1.50, "a": "\u00e9"}}', '{{"s": "x\"y", "n": 1.50, "z": null, "o": {{"a":[1]}}, "id": "mine"}}', 7, '2001-01-01'),
           ('{id}', $topic, 'é', NULL, NULL, NULL, now())"#
    ));
    let [full, tombstone] = reader.wait_for(2) else { panic!("two records") };

    assert_eq!(full.key.as_deref(), Some("é".as_bytes()));
    assert_eq!(full.text(), r#"{"b":  1.50, "a": "\u00e9"}"#);
    let own = [
        ("n", Some("1.50")),
        ("o", Some(r#"{"a": [1]}"#)),
        ("s", Some("x\"y")),
        ("z", None),
        ("id", Some("mine")),
    ];
    assert_eq!(
        headers(full),
        [&own[..], &[("id", Some(id)), ("aggregate-version", Some("7"))]].concat()
    );
    assert!(full.timestamp >= started);
    assert_eq!((&tombstone.value, headers(tombstone)), (&None, vec![("id", Some(id))]));
    let (epoch_and_commit, ordinal) = full.position().split_at(22);
    assert!(epoch_and_commit.starts_with("0001-") && ordinal == "00000000", "{}", full.position());
    assert_eq!(tombstone.position(), format!("{epoch_and_commit}00000001"));

    let log = walpost.terminate().succeeds().stderr.clone();
    assert_eq!(
        log.lines().count(),
        3,
        "streaming, stopping and stopped are all there is to say:\n{log}"
    );
}

#[test]
fn each_payload_type_keeps_its_bytes() {
    let outbox = Outbox::bare();
    for (kind, literal, bytes, empty) in [
        ("jsonb", r#"'{"b":1,"a":2}'"#, &br#"{"a": 2, "b": 1}"#[..], "{}"),
        ("text", r"'\x41 é'", r"\x41 é".as_bytes(), ""),
        ("bytea", r"'\x00ff5c0a'", b"\0\xff\\\n", ""),
    ] {
        let table = format!("{kind}_outbox");
        let names = ["--table", &table, "--publication", kind, "--slot", kind];
        outbox.init(&[&names[..], &["--payload-type", kind]].concat()).succeeds();
        let topic = outbox.kafka.create_topic(1, &[]);
        outbox.sql(&format!("INSERT INTO {table} (topic, key, payload) VALUES ('{topic}', '', {literal}), ('{topic}', NULL, DEFAULT)"));
        outbox.catch_up(&names).succeeds();
        let records: Vec<_> =
            outbox.kafka.reader(&topic).all().into_iter().map(|r| (r.key, r.value)).collect();
        assert_eq!(records, [(Some(vec![]), Some(bytes.into())), (None, Some(empty.into()))]);
    }
}

#[test]
fn flags_map_another_table() {
    let outbox = Outbox::bare();
    outbox.sql(
        r#"CREATE SCHEMA "App"; CREATE DOMAIN blob AS bytea;
           CREATE TABLE "App"."Events" (uid int, kind text, "AggregateId" bigint, body blob, meta text, rev int, trace text, key text)"#,
    );
    let table = ["--table", r#""App"."Events""#];
    outbox.init(&table).succeeds();
    outbox.sql(r#"INSERT INTO "App"."Events" VALUES (5, 'paid', 42, 'hi', '{"m": true}', 3, NULL, 'unused')"#);
    outbox
        .catch_up(&table)
        .exits(4, &["no column \"topic\"", "uid, kind, AggregateId", "--topic-template"]);

    let topic = format!("{}.paid", outbox.topic);
    outbox.kafka.create_topic_named(&topic, 1, &[]);
    let flags = format!(
        "--topic-template {}.{{kind}} --key-column AggregateId --payload-column BODY --event-id-column uid \
         --headers-column meta --version-column rev --header type=kind --header traceparent=trace",
        outbox.topic
    );
    let flags = [&table[..], &flags.split(' ').collect::<Vec<_>>()].concat();
    outbox
        .catch_up(&[&flags[..], &["--header", "x=nope"]].concat())
        .exits(4, &["no column \"nope\""]);
    outbox.catch_up(&flags).succeeds();

    let [record] = &outbox.kafka.reader(&topic).all()[..] else { panic!("one record") };
    assert_eq!((record.key.as_deref(), record.text()), (Some(&b"42"[..]), "hi".into()));
    let expected = [
        ("m", Some("true")),
        ("type", Some("paid")),
        ("traceparent", None),
        ("id", Some("5")),
        ("aggregate-version", Some("3")),
    ];
    assert_eq!(headers(record), expected);
}

#[test]
fn settings_and_encoding_do_not_change_the_bytes() {
    let mut outbox = Outbox::bare_on(
        Postgres::start("bytea_output = escape\nDateStyle = 'German'\nextra_float_digits = -3"),
        Kafka::shared(),
    );
    outbox.sql("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0");
    outbox.db = outbox.postgres.connect("latin");
    outbox.sql(
        r#"CREATE TABLE "boîte" (topic text, "clé" text, payload bytea, headers jsonb, at timestamptz, span interval, ratio float8, target regclass);
           ALTER DATABASE latin SET TimeZone = 'Asia/Tokyo'; ALTER DATABASE latin SET client_encoding = 'LATIN1';
           ALTER ROLE postgres SET IntervalStyle = iso_8601; ALTER ROLE postgres SET quote_all_identifiers = on;
           ALTER ROLE postgres SET standard_conforming_strings = off; CREATE TABLE orders ()"#,
    );
    outbox.db.url.push_str("?options=-c%20TimeZone%3DEurope/Oslo&client_encoding=LATIN1");
    outbox.init(&["--table", "boîte"]).succeeds();
    outbox.sql(r#"INSERT INTO "boîte" VALUES ($topic, 'é', '\x00e9', '{"ü": "ß"}', '2026-03-04 05:06:07+00', '26 hours', 0.1::float8 + 0.2, 'orders')"#);
    let flags = "--table boîte --key-column clé --header at=at --header span=span --header ratio=ratio --header target=target";
    outbox.catch_up(&flags.split(' ').collect::<Vec<_>>()).succeeds();

    let record = &outbox.records()[0];
    assert_eq!(
        (record.key.as_deref(), record.value.as_deref()),
        (Some("é".as_bytes()), Some(&b"\0\xe9"[..]))
    );
    let expected = [
        ("ü", "ß"),
        ("at", "2026-03-04 05:06:07+00"),
        ("span", "26:00:00"),
        ("ratio", "0.30000000000000004"),
        ("target", "public.orders"),
    ];
    assert_eq!(headers(record), expected.map(|(name, value)| (name, Some(value))));
}

#[test]
fn altering_the_table_under_a_backlog_does_not_change_the_bytes() {
    let outbox = Outbox::bare();
    outbox.sql(
        "CREATE TABLE box (junk int, topic text, aggregate text, payload text, day int) PARTITION BY LIST (day);
         CREATE TABLE box_1 PARTITION OF box FOR VALUES IN (1)",
    );
    outbox.init(&["--table", "box"]).succeeds();
    for step in [
        "INSERT INTO box VALUES (0, $topic, 'k', '1', 1)",
        "ALTER TABLE box DROP junk; INSERT INTO box VALUES ($topic, 'k', '2', 1)",
        "CREATE TABLE shuffled (day int, gone int, payload text, aggregate text, topic text); ALTER TABLE shuffled DROP gone;
         ALTER TABLE box ATTACH PARTITION shuffled FOR VALUES IN (2);
         INSERT INTO box VALUES ($topic, 'k', '3', 2), ($topic, 'k', '4', 1); INSERT INTO shuffled VALUES (2, '5', 'k', $topic)",
        "ALTER TABLE box RENAME aggregate TO key; ALTER TABLE box ADD aggregate_version int; INSERT INTO box VALUES ($topic, 'k', '6', 2, 9)",
        "ALTER TABLE box ALTER payload TYPE bytea USING payload::bytea; ALTER TABLE box RENAME TO outbox;
         INSERT INTO outbox VALUES ($topic, 'k', '7', 2)",
    ] {
        outbox.sql(step);
    }
    outbox.catch_up(&[]).succeeds();

    let records = outbox.records();
    assert_eq!(outbox.values(), ["1", "2", "3", "4", "5", "6", "7"]);
    assert!(records.iter().all(|record| record.key.as_deref() == Some(b"k")), "{records:?}");
    let versions: Vec<_> =
        records.iter().map(|record| record.header("aggregate-version")).collect();
    assert_eq!(versions, [None, None, None, None, None, Some("9"), None]);
}

#[test]
fn keys_land_on_the_partitions_that_the_java_producer_picks() {
    let outbox = Outbox::new();
    let [ours, javas] = [(); 2].map(|()| outbox.kafka.create_topic(7, &[]));
    let keys: Vec<_> = (0..300)
        .map(|n| {
            format!("{}{}", "ключ€x".chars().take(n % 7).collect::<String>(), "9é".repeat(n / 7))
        })
        .collect();
    let lines: String = keys.iter().map(|key| format!("{key}\t0\n")).collect();
    outbox.kafka.tool(
        "ConsoleProducer",
        &["--topic", &javas, "--reader-property", "parse.key=true"],
        &lines,
    );
    outbox.sql(&format!(
        "INSERT INTO outbox (topic, key) SELECT '{ours}', unnest(ARRAY['{}'])",
        keys.join("','")
    ));
    outbox.catch_up(&[]).succeeds();

    let placement = |topic| {
        outbox
            .kafka
            .reader(topic)
            .all()
            .into_iter()
            .map(|r| (r.key, r.partition))
            .collect::<HashMap<_, _>>()
    };
    assert_eq!(placement(&ours).len(), 300);
    assert_eq!(placement(&ours), placement(&javas));
}

#[test]
fn events_with_no_key_spread_over_the_partitions() {
    let outbox = Outbox::new();
    outbox.sql("INSERT INTO outbox (topic) SELECT $topic FROM generate_series(1, 1000)");
    outbox.catch_up(&[]).succeeds();
    let mut partitions: Vec<_> = outbox.records().iter().map(|record| record.partition).collect();
    partitions.sort();
    partitions.dedup();
    assert_eq!(partitions, [0, 1, 2]);
}
