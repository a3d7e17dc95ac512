//! Watermill's forwarder: the same records, and a cut-over there and back.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::process::Command;

use harness::*;

const CAPTURED: u32 = 12;
const TABLE: &str = "watermill_forwarder_topic";

fn program() -> String {
    installed("WALPOST_TEST_WATERMILL").display().to_string()
}

fn write(outbox: &Outbox, payload_type: &str, topic: &str, numbers: RangeInclusive<u32>) {
    let mut command = Command::new(program());
    command
        .args(["write", &outbox.db.url, payload_type, topic])
        .args([numbers.start(), numbers.end()].map(u32::to_string));
    succeeds(&mut command);
}

fn forward(outbox: &Outbox, key_entry: &str) -> BackgroundProcess {
    let arguments = [&program(), "forward", &outbox.db.url, &outbox.kafka.brokers(), key_entry];
    BackgroundProcess::spawn(
        &outbox.postgres.server.dir.join("forwarder.log"),
        &arguments.map(String::from),
    )
}

/// SQL that makes the table again, and its rows.
fn dump(outbox: &Outbox) -> [String; 2] {
    let table = format!(
        "SELECT format('CREATE TABLE {TABLE} (%s);', string_agg(format('%I %s', attname, format_type(atttypid, atttypmod)), ', ' ORDER BY attnum))
         FROM pg_attribute WHERE attrelid = '{TABLE}'::regclass AND attnum > 0"
    );
    let rows = format!(
        r#"SELECT 'INSERT INTO {TABLE} VALUES ' || string_agg(
               format('(%s, %L, now(), %L, %L, %L)', "offset", uuid, payload, metadata, transaction_id), ', ' ORDER BY "offset")
           FROM {TABLE}"#
    );
    [table, rows].map(|sql| outbox.db.value(&sql))
}

#[test]
fn records_are_those_of_watermills_publisher_byte_for_byte() {
    for (name, payload_type, key_entry) in
        [("keyless", "JSON", ""), ("keyed", "BYTEA", "aggregate")]
    {
        let outbox = Outbox::bare();
        let key_flag = ["--key-header", key_entry].into_iter().filter(|_| !key_entry.is_empty());
        let flags = ["--layout", "watermill", "--table", TABLE]
            .into_iter()
            .chain(key_flag)
            .map(Into::into)
            .collect();
        write(&outbox, payload_type, name, 1..=CAPTURED);
        let [table, rows] = dump(&outbox);
        let mut capture =
            Capture { table, rows, flags, topics: vec![name.into()], records: Vec::new() };
        ["", "shadow."].iter().for_each(|prefix| capture.create_topics(outbox.kafka, prefix));
        let _forwarder = forward(&outbox, key_entry);
        let wait_for = |capture: &Capture, count| {
            outbox.kafka.reader(name).wait_for(count as usize);
            capture.read(outbox.kafka, "")
        };
        capture.records = wait_for(&capture, CAPTURED);
        capture.assert_is_stored_as(&format!("watermill-{name}"));

        let flags = [&capture.flags()[..], &["--topic-prefix", "shadow."]].concat();
        outbox.command("init", &flags).args(&["--backfill"]).finish().succeeds();
        write(&outbox, payload_type, name, CAPTURED + 1..=3_000);
        outbox.catch_up(&flags).succeeds();
        assert_same(&capture.read(outbox.kafka, "shadow."), &wait_for(&capture, 3_000));
    }
}

#[test]
fn the_forwarder_is_cut_over_and_back() {
    let outbox = Outbox::bare();
    let flags = ["--layout", "watermill", "--table", TABLE, "--key-header", "aggregate"];
    let write = |numbers| write(&outbox, "JSON", &outbox.topic, numbers);
    write(1..=100);
    let forwarder = forward(&outbox, "aggregate");
    outbox.reader().wait_for(100);
    outbox.db.wait_until("offset_acked = 100 FROM watermill_offsets_forwarder_topic");
    drop(forwarder);

    write(101..=200);
    outbox
        .command("init", &flags)
        .args(&["--backfill", &from_migration_guide("NOT EXISTS")])
        .finish()
        .succeeds();
    write(201..=300);
    outbox.catch_up(&flags).succeeds();
    assert_eq!(
        outbox.verify(&[&flags[..], &["--json"]].concat()).json()["counts"]["delivered"],
        300
    );

    write(301..=400);
    outbox.sql(&from_migration_guide("UPDATE watermill_offsets"));
    let _forwarder = forward(&outbox, "aggregate");
    outbox.db.wait_until("offset_acked = 400 FROM watermill_offsets_forwarder_topic");
    let records = outbox.records();
    let ids: HashSet<_> =
        records.iter().map(|record| record.header("_watermill_message_uuid").unwrap()).collect();
    assert_eq!((ids.len(), records.len()), (400, 400));
}
