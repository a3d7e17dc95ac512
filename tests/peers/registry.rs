//! Real Apicurio has the schemas, and Confluent's deserializers read back what walpost has encoded.

use std::process::Command;
use std::sync::LazyLock;

use harness::*;
use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};

static REGISTRY: LazyLock<Apicurio> = LazyLock::new(Apicurio::start);

const AVRO_MONEY: &str = r#"{"type": "record", "name": "Money", "namespace": "base", "fields": [
    {"name": "amount", "type": {"type": "bytes", "logicalType": "decimal", "precision": 20, "scale": 2}}]}"#;
const AVRO_ORDER: &str = r#"{"type": "record", "name": "Order", "namespace": "shop", "fields": [
    {"name": "id", "type": "long"}, {"name": "total", "type": "base.Money"}, {"name": "note", "type": ["null", "string"]},
    {"name": "status", "type": {"type": "enum", "name": "Status", "symbols": ["NEW", "PAID"]}},
    {"name": "at", "type": {"type": "long", "logicalType": "timestamp-micros"}},
    {"name": "weights", "type": {"type": "array", "items": "double"}}]}"#;
const PROTO_MONEY: &str =
    r#"syntax = "proto3"; package base; message Money { string amount = 1; }"#;
const PROTO_ORDER: &str = r#"syntax = "proto3"; package shop;
    import "money.proto"; import "google/protobuf/timestamp.proto";
    message Key { int64 id = 1; }
    message Events {
        enum Status { NEW = 0; PAID = 1; }
        message Order {
            int64 id = 1; base.Money total = 2; optional string note = 3; Status status = 4;
            google.protobuf.Timestamp at = 5; repeated double weights = 6;
        }
    }"#;
const JSON_MONEY: &str =
    r#"{"type": "object", "required": ["amount"], "properties": {"amount": {"type": "string"}}}"#;
const JSON_ORDER: &str = r#"{"$schema": "http://json-schema.org/draft-07/schema#", "title": "Order", "type": "object",
    "properties": {"id": {"type": "integer"}, "total": {"$ref": "money.json"}}}"#;

fn order() -> Value {
    json!({
        "id": 9_007_199_254_740_993u64, "total": {"amount": "-123456789012345678.90"}, "note": "é \"😀\"", "status": "PAID",
        "at": "2026-12-24T09:30:00.123456Z", "weights": [0.1, 1e300],
    })
}

/// Sends the order, and then the same order with an amount of the wrong type, which must be poison.
fn send(outbox: &Outbox, flags: &[&str]) -> Record {
    let mut misfit = order();
    misfit["total"] = json!({"amount": false});
    outbox.sql(&format!("INSERT INTO outbox (topic, key, payload) VALUES ($topic, '7', '{}'), ($topic, '8', '{misfit}')", order()));
    let url = REGISTRY.url();
    outbox.catch_up(&[&["--schema-registry", &url], flags].concat()).exits(3, &["$.total.amount"]);
    assert_eq!(
        outbox.verify(&["--json", "--where", "key = '7'"]).report()["counts"]["delivered"],
        1
    );
    let [record] = outbox.records().try_into().unwrap();
    record
}

fn deserialize(
    format: &str,
    topic: &str,
    part: &str,
    bytes: Option<Vec<u8>>,
    message: &str,
) -> Value {
    let files = SecretFiles::new();
    files.write("money.proto", PROTO_MONEY);
    files.write("order.proto", PROTO_ORDER);
    let mut python = Command::new(installed("WALPOST_TEST_DESERIALIZERS").join("bin/python"));
    python
        .args(["-B", "-W", "ignore"])
        .arg(in_repository("tests/peers/deserialize.py"))
        .current_dir(files.path(""));
    python
        .args([&REGISTRY.url(), format, topic, part, &hex::encode(bytes.unwrap())])
        .env("MESSAGE", message);
    serde_json::from_str(&succeeds(&mut python)).unwrap()
}

#[test]
fn avro_with_a_reference_is_read_back() {
    let outbox = Outbox::new();
    REGISTRY.register("base.Money", "AVRO", AVRO_MONEY, &[]);
    REGISTRY.register(&format!("{}-value", outbox.topic), "AVRO", AVRO_ORDER, &["base.Money"]);
    REGISTRY.register(&format!("{}-key", outbox.topic), "AVRO", r#""string""#, &[]);
    let record = send(&outbox, &["--payload-format", "avro", "--key-format", "avro"]);
    let mut expected = order();
    expected["at"] = "2026-12-24 09:30:00.123456+00:00".into();
    assert_eq!(deserialize("avro", &outbox.topic, "value", record.value, ""), expected);
    assert_eq!(deserialize("avro", &outbox.topic, "key", record.key, ""), "7");
}

#[test]
fn protobuf_with_a_reference_and_a_nested_message_is_read_back() {
    let outbox = Outbox::new();
    REGISTRY.register("money.proto", "PROTOBUF", PROTO_MONEY, &[]);
    for subject in [format!("{}-shop.Events.Order", outbox.topic), format!("{}-key", outbox.topic)]
    {
        REGISTRY.register(&subject, "PROTOBUF", PROTO_ORDER, &["money.proto"]);
    }
    let flags = [
        ["--payload-format", "protobuf"],
        ["--subject-template", "{@topic}-shop.Events.Order"],
        ["--key-format", "protobuf"],
        ["--key-template", r#"{{"id": {key}}}"#],
    ];
    let (record, mut expected) = (send(&outbox, &flags.concat()), order());
    expected["id"] = "9007199254740993".into();
    assert_eq!(record.value.as_ref().unwrap()[5..8], [4, 2, 0]);
    assert_eq!(
        deserialize("protobuf", &outbox.topic, "value", record.value, "shop.Events.Order"),
        expected
    );
    assert_eq!(
        deserialize("protobuf", &outbox.topic, "key", record.key, "shop.Key"),
        json!({"id": "7"})
    );
}

#[test]
fn json_schema_with_a_reference_is_read_back() {
    let outbox = Outbox::new();
    REGISTRY.register("money.json", "JSON", JSON_MONEY, &[]);
    REGISTRY.register(&format!("{}-value", outbox.topic), "JSON", JSON_ORDER, &["money.json"]);
    let record = send(&outbox, &["--payload-format", "json-schema"]);
    assert_eq!(deserialize("json-schema", &outbox.topic, "value", record.value, ""), order());
}

#[test]
fn bytes_that_the_application_has_serialised_pass_through() {
    let outbox = Outbox::bare();
    outbox.init(&["--no-partitions", "--payload-type", "bytea"]).succeeds();
    let id =
        REGISTRY.register(&format!("{}-value", outbox.topic), "AVRO", &avro_record(&["n"]), &[]);
    outbox.sql(&format!(
        r"INSERT INTO outbox (topic, payload) VALUES ($topic, '\x{}')",
        hex::encode(avro_longs(id, &[5]))
    ));
    outbox.catch_up(&[]).succeeds();
    assert_eq!(
        deserialize("avro", &outbox.topic, "value", outbox.records().remove(0).value, ""),
        json!({"n": 5})
    );
}

#[test]
fn a_schema_comes_late_and_changes_and_the_registry_freezes() {
    let (mut outbox, registry) = (Outbox::new(), Apicurio::start());
    outbox.topic = outbox.kafka.create_topic(1, &[]);
    let register = |fields| {
        registry.register(&format!("{}-value", outbox.topic), "AVRO", &avro_record(fields), &[])
    };
    let insert = |payload| {
        outbox.sql(&format!(
            "INSERT INTO outbox (topic, key, payload) VALUES ($topic, 'a', '{payload}')"
        ))
    };
    let mut walpost = outbox.stream(
        &[&["--schema-registry", &registry.url(), "--payload-format", "avro"], PARK, EXACTLY_ONCE]
            .concat(),
    );
    insert(r#"{"n": 1}"#);
    walpost.wait_for_log("does not have subject");
    let first = register(&["n"]);
    outbox.reader().wait_for(1);

    kill(registry.process.pid, Signal::SIGSTOP).unwrap();
    insert(r#"{"n": 2}"#);
    outbox.reader().wait_for(2);
    insert(r#"{"n": 3, "m": 4}"#);
    walpost.wait_for_log("the schema registry does not answer; all events wait");
    kill(registry.process.pid, Signal::SIGCONT).unwrap();
    outbox.db.wait_until("EXISTS (SELECT FROM walpost.parked)");
    let second = register(&["n", "m?"]);
    outbox.parked(&["retry", "--all"]).succeeds();
    outbox.wait_for_drain();
    walpost.terminate().succeeds();

    outbox.drop_slot();
    insert(r#"{"n": 5}"#);
    outbox.recover(&[]).succeeds();
    let values: Vec<_> = outbox.records().into_iter().flat_map(|record| record.value).collect();
    assert_eq!(
        values,
        [
            avro_longs(first, &[1]),
            avro_longs(first, &[2]),
            avro_longs(second, &[3, 4]),
            avro_longs(second, &[5, 0])
        ]
    );
    assert_eq!(outbox.verify(&["--json"]).report()["counts"]["delivered"], 4);
}
