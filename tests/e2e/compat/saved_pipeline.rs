//! Saves what the release stored for a pipeline, and loads it into new servers.
//!
//! `NAME.sql` has the rows of the outbox and of the `walpost` schema, one statement on each line.
//! `NAME.jsonl` has the topic's records and the checkpoint.
//!
//! A slot cannot be saved, and neither can the numbers that tie a pipeline to its cluster: the
//! system id, the oids, the horizon and the ceiling. Loading gets new ones by running the SQL of the
//! release's `init`. Everything else is loaded as the release wrote it.

use harness::*;
use serde_json::{Value, json};

use super::pipeline::{ADD_TIMESTAMP_COLUMN, Pipeline};
use super::release::{read_fixture, write_fixture};

/// The lines above this one run before the slot is made, so that the slot does not stream them.
const SLOT_IS_MADE: &str = "-- The slot is made here.";

pub fn save(pipeline: &Pipeline, name: &str) {
    write_fixture(&format!("{name}.sql"), &(statements(&pipeline.outbox.db).join("\n") + "\n"));
    let lines: Vec<_> = records(&pipeline.outbox).iter().map(Value::to_string).collect();
    write_fixture(&format!("{name}.jsonl"), &(lines.join("\n") + "\n"));
}

fn statements(db: &Database) -> Vec<String> {
    let (lsn, xid) = (db.lsn(), db.value("SELECT pg_current_xact_id()"));
    let mut sql = vec![
        "-- Written by `WALPOST_TEST_BLESS=1 ./dev compat`, from a database that the release had run on.".into(),
        "-- The new cluster must first pass the saved positions and transaction ids.".into(),
        format!("DO $$ BEGIN WHILE pg_current_wal_lsn() <= '{lsn}' LOOP PERFORM pg_logical_emit_message(false, '', ''), pg_switch_wal(); END LOOP; END $$;"),
        format!("DO $$ BEGIN WHILE pg_current_xact_id() <= '{xid}' LOOP COMMIT; END LOOP; END $$;"),
    ];
    // Without `created_at`, the rows go to the partition of the day on which they are loaded.
    sql.extend(inserts(db, "outbox", "true", &["created_at"]));
    for table in db.column("SELECT name FROM walpost.partitions WHERE state = 'detached'") {
        sql.push(format!("CREATE TABLE {table} (LIKE outbox);"));
        sql.extend(inserts(db, &table, "true", &[]));
    }
    sql.extend(inserts(db, "walpost.partitions", "state = 'detached'", &[]));
    for table in ["aggregate_versions", "parking", "parked", "outcomes", "actions"] {
        // `operator` is the name of the system user who saved the fixture.
        sql.extend(inserts(db, &format!("walpost.{table}"), "true", &["operator"]));
    }
    for table in ["outbox", "walpost.actions"] {
        let last = db.value(&format!("SELECT max(id) FROM {table}"));
        sql.push(format!("SELECT setval(pg_get_serial_sequence('{table}', 'id'), {last});"));
    }
    sql.push(SLOT_IS_MADE.into());
    sql.push(db.value(
        "SELECT format('WITH progress AS (UPDATE walpost.progress SET pipeline = %1$L) '
                       'UPDATE walpost.pipelines SET id = %1$L, delivery = %2$L, epoch = %3$s, layout = %4$L;',
                       id, delivery, epoch, layout) FROM walpost.pipelines",
    ));
    sql
}

/// An `INSERT` for each of the table's rows that meets the condition.
fn inserts(db: &Database, table: &str, condition: &str, left_out: &[&str]) -> Vec<String> {
    let mut columns = db.column(&format!(
        "SELECT attname FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum"
    ));
    columns.retain(|column| !left_out.contains(&column.as_str()));
    let literals: Vec<_> =
        columns.iter().map(|column| format!("quote_nullable({column})")).collect();
    let (columns, literals) = (columns.join(", "), literals.join(", "));
    let rows =
        db.column(&format!("SELECT concat_ws(', ', {literals}) FROM {table} WHERE {condition}"));
    let insert =
        |row| format!("INSERT INTO {table} ({columns}) OVERRIDING SYSTEM VALUE VALUES ({row});");
    rows.iter().map(insert).collect()
}

fn records(outbox: &Outbox) -> Vec<Value> {
    let text = |bytes: &Option<Vec<u8>>| String::from_utf8(bytes.clone().unwrap()).unwrap();
    let as_json = |record: &Record| {
        let Record { partition, timestamp, key, value, headers } = record;
        json!({ "partition": partition, "timestamp": timestamp, "key": text(key), "value": text(value), "headers": headers })
    };
    let mut lines: Vec<_> = outbox.records().iter().map(as_json).collect();
    if outbox.db.value("SELECT delivery FROM walpost.pipelines") == "exactly-once" {
        let (id, checkpoints) = (outbox.pipeline_id(), outbox.kafka.reader(CHECKPOINT_TOPIC).all());
        let last = checkpoints.iter().rfind(|record| text(&record.key) == id).unwrap();
        lines.push(json!({ "key": id, "checkpoint": last.text().replace(&system_id(outbox), "$system_id") }));
    }
    lines
}

fn system_id(outbox: &Outbox) -> String {
    outbox.db.value("SELECT system_identifier FROM pg_control_system()")
}

/// Fills an empty pipeline. `init_fixture` names the SQL that the release's `init` ran for it.
pub fn load(pipeline: &Pipeline, name: &str, init_fixture: &str) {
    let db = &pipeline.outbox.db;
    let (init, saved) = (read_fixture(init_fixture), read_fixture(&format!("{name}.sql")));
    let (make_tables, make_slot) = init.split_once("COMMIT;").unwrap();
    let (before_slot, after_slot) = saved.split_once(SLOT_IS_MADE).unwrap();
    db.execute(&format!("{make_tables} COMMIT"));
    db.execute(ADD_TIMESTAMP_COLUMN);
    before_slot.lines().for_each(|statement| db.execute(statement));
    db.execute(make_slot);
    db.execute(after_slot);
    // The records are written in batches, which the limit would refuse.
    pipeline.raise_size_limit();
    load_records(&pipeline.outbox, &read_fixture(&format!("{name}.jsonl")));
}

fn load_records(outbox: &Outbox, lines: &str) {
    let mut records = Vec::new();
    for line in lines.lines() {
        let line: Value = serde_json::from_str(line).unwrap();
        let key = line["key"].as_str().unwrap();
        if let Some(checkpoint) = line["checkpoint"].as_str() {
            create_checkpoint_topic(outbox.kafka);
            let checkpoint = checkpoint.replace("$system_id", &system_id(outbox));
            outbox.kafka.produce(CHECKPOINT_TOPIC, &[(key, &checkpoint)]);
        } else {
            records.push(Record {
                partition: line["partition"].as_i64().unwrap() as i32,
                timestamp: line["timestamp"].as_i64().unwrap(),
                key: Some(key.into()),
                value: line["value"].as_str().map(Vec::from),
                headers: serde_json::from_value(line["headers"].clone()).unwrap(),
            });
        }
    }
    outbox.kafka.produce_records(&outbox.topic, &records);
}

/// walpost must be the one to make the topic, because other tests on this broker check its settings.
fn create_checkpoint_topic(kafka: &Kafka) {
    if !kafka.topics().iter().any(|topic| topic == CHECKPOINT_TOPIC) {
        Outbox::plain_on(Postgres::start(""), kafka).catch_up(EXACTLY_ONCE).succeeds();
    }
}
