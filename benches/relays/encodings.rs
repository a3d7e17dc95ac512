//! What it costs to encode a backlog of JSON against a schema of real Apicurio, or to fill in templates.

use harness::Apicurio;

use crate::backlog::{self, Payload, TEN_ROWS, Workload};
use crate::results::{Figure, Results};
use crate::testbed::Testbed;
use crate::tool::Tool;

pub const PLAIN: &str = "as it is stored";
pub const AVRO: &str = "Avro";
pub const PROTOBUF: &str = "Protobuf";

/// SQL for the payload of event `n`: 15 values in about 300 bytes. The checker finds the number after its marker.
pub const ORDER: &str = r#"format('{"reference":"%s","id":%s,"status":"PAID","total":%s.50,"weight":%s.25,"is_gift":false,"note":null,'
    '"placed_at":"2026-12-24T09:30:00.%sZ","customer":{"id":%s,"tier":"gold"},'
    '"lines":[{"sku":"%s","count":2},{"sku":"%s","count":1}]}',
    rpad('number ' || n, 47), n * 7919::bigint, n % 1000, n % 50, 100000 + n % 900000, n % 5000, left(md5(n::text), 12), right(md5(n::text), 12))"#;

const AVRO_SCHEMA: &str = r#"{"type": "record", "name": "Order", "fields": [
    {"name": "reference", "type": "string"}, {"name": "id", "type": "long"},
    {"name": "status", "type": {"type": "enum", "name": "Status", "symbols": ["NEW", "PAID"]}},
    {"name": "total", "type": {"type": "bytes", "logicalType": "decimal", "precision": 12, "scale": 2}},
    {"name": "weight", "type": "double"}, {"name": "is_gift", "type": "boolean"}, {"name": "note", "type": ["null", "string"]},
    {"name": "placed_at", "type": {"type": "long", "logicalType": "timestamp-micros"}},
    {"name": "customer", "type": {"type": "record", "name": "Customer", "fields": [{"name": "id", "type": "long"}, {"name": "tier", "type": "string"}]}},
    {"name": "lines", "type": {"type": "array", "items":
        {"type": "record", "name": "Line", "fields": [{"name": "sku", "type": "string"}, {"name": "count", "type": "int"}]}}}]}"#;
const PROTOBUF_SCHEMA: &str = r#"syntax = "proto3"; import "google/protobuf/timestamp.proto";
    message Order {
        enum Status { NEW = 0; PAID = 1; }
        message Customer { int64 id = 1; string tier = 2; }
        message Line { string sku = 1; int32 count = 2; }
        string reference = 1; int64 id = 2; Status status = 3; double total = 4; double weight = 5; bool is_gift = 6;
        optional string note = 7; google.protobuf.Timestamp placed_at = 8; Customer customer = 9; repeated Line lines = 10;
    }"#;
const JSON_SCHEMA: &str = r#"{"$schema": "http://json-schema.org/draft-07/schema#", "type": "object", "additionalProperties": false, "properties": {
    "reference": {"type": "string"}, "id": {"type": "integer"}, "status": {"enum": ["NEW", "PAID"]}, "total": {"type": "number"},
    "weight": {"type": "number"}, "is_gift": {"type": "boolean"}, "note": {"type": ["null", "string"]},
    "placed_at": {"type": "string", "format": "date-time"},
    "customer": {"properties": {"id": {"type": "integer"}, "tier": {"type": "string"}}},
    "lines": {"items": {"properties": {"sku": {"type": "string"}, "count": {"type": "integer"}}}}}}"#;
const TEMPLATES: &str = "--key-template {key}/{payload->customer->tier} --topic-regex (t.*) --topic-replacement $1 --cloudevents-source /shop";

pub fn measure(testbed: &Testbed, results: &mut Results) {
    let (workload, registry) = (Workload { payload: Payload::Json, ..TEN_ROWS }, Apicurio::start());
    let encoded = |format: &str, schema_type, schema| {
        registry.register(format, schema_type, schema, &[]);
        format!(
            "--schema-registry {} --payload-format {format} --subject-template {format}",
            registry.url()
        )
    };
    let forms = [
        (PLAIN, String::new()),
        (AVRO, encoded("avro", "AVRO", AVRO_SCHEMA)),
        (PROTOBUF, encoded("protobuf", "PROTOBUF", PROTOBUF_SCHEMA)),
        ("JSON Schema", encoded("json-schema", "JSON", JSON_SCHEMA)),
        ("expanded JSON", "--payload-format expanded-json".into()),
        ("a JSON member in the key, a regex and CloudEvents", TEMPLATES.into()),
    ];
    let end = backlog::fill(testbed, &workload);
    let drain = |tool, flags: &str| {
        backlog::drain(
            testbed,
            tool,
            &workload,
            &end,
            &flags.split_whitespace().collect::<Vec<_>>(),
        )
    };
    if testbed.needs_warm_up(Tool::AtLeastOnce) {
        drain(Tool::AtLeastOnce, "");
    }
    for _ in 0..testbed.runs {
        if testbed.tools.contains(&Tool::BaselineAtLeastOnce) {
            results.add(PLAIN, Tool::BaselineAtLeastOnce, &drain(Tool::BaselineAtLeastOnce, ""));
        }
        for (name, flags) in &forms {
            results.add(name, Tool::AtLeastOnce, &drain(Tool::AtLeastOnce, flags));
        }
    }
    testbed.drop_slot("backlog");
    for (name, _) in forms {
        let columns = [
            ("Thousands a second", Figure::Rate),
            ("CPU, µs", Figure::Cpu),
            ("Peak memory, MB", Figure::Memory),
        ];
        results.print(
            &format!("JSON, {name}"),
            &columns.map(|(heading, figure)| (heading, name, figure)),
        );
    }
}
