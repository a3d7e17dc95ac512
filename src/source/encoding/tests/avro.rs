use apache_avro::types::Value as Avro;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use chrono::{DateTime, SecondsFormat};
use num_bigint::BigInt;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{assert_refused, body, compile, serializer};
use crate::model::property_test::seeded;
use crate::source::encoding::{MessageChoice, Schema, SchemaFormat, SchemaText};

const ORDER: &str = r#"{"type": "record", "name": "Order", "namespace": "shop", "fields": [
    {"name": "id", "type": "long"}, {"name": "count", "type": "int"}, {"name": "is_paid", "type": "boolean"},
    {"name": "weight", "type": "double"}, {"name": "note", "type": ["null", "string"]},
    {"name": "status", "type": {"type": "enum", "name": "Status", "symbols": ["NEW", "PAID"], "default": "NEW"}},
    {"name": "total", "type": {"type": "bytes", "logicalType": "decimal", "precision": 30, "scale": 2}},
    {"name": "at", "type": {"type": "long", "logicalType": "timestamp-micros"}},
    {"name": "raw", "type": "bytes"}, {"name": "labels", "type": {"type": "map", "values": "long"}},
    {"name": "payments", "type": {"type": "array", "items": [
        {"type": "record", "name": "Card", "fields": [{"name": "number", "type": "string"}]},
        {"type": "record", "name": "Voucher", "fields": [{"name": "number", "type": "string"}, {"name": "left", "type": "int"}]}
    ]}}
]}"#;

fn decode(schema: &str, mut bytes: &[u8]) -> Avro {
    let schema = apache_avro::Schema::parse_str(schema).unwrap();
    let reader = apache_avro::reader::datum::GenericDatumReader::builder(&schema).build().unwrap();
    let value = reader.read_value(&mut bytes).unwrap();
    assert!(bytes.is_empty());
    value
}

fn cents(count: impl Into<BigInt>) -> String {
    let count = count.into();
    let digits = format!("{:03}", count.magnitude());
    let (whole, fraction) = digits.split_at(digits.len() - 2);
    format!("{}{whole}.{fraction}", if count < BigInt::ZERO { "-" } else { "" })
}

fn micros(count: i64) -> String {
    DateTime::from_timestamp_micros(count).unwrap().to_rfc3339_opts(SecondsFormat::Micros, true)
}

fn to_json(value: Avro) -> Value {
    match value {
        Avro::Decimal(decimal) => cents(decimal).into(),
        Avro::TimestampMicros(count) => micros(count).into(),
        Avro::Bytes(bytes) => BASE64_STANDARD.encode(bytes).into(),
        Avro::Union(_, value) => to_json(*value),
        Avro::Array(items) => items.into_iter().map(to_json).collect(),
        Avro::Record(fields) => fields.into_iter().map(|(name, it)| (name, to_json(it))).collect(),
        other => other.try_into().unwrap(),
    }
}

prop_compose! {
    fn orders()(
        (id, count, is_paid) in any::<(i64, i32, bool)>(),
        weight in prop::num::f64::NORMAL | prop::num::f64::SUBNORMAL | prop::num::f64::ZERO,
        note in prop::option::of("(?s).{0,200}"),
        status in "NEW|PAID",
        total in -(10i128.pow(30) - 1)..10i128.pow(30),
        at in -62_135_596_800_000_000i64..253_402_300_799_999_999,
        raw in vec(any::<u8>(), 0..5),
        labels in btree_map(".{0,3}", any::<i64>(), 0..4),
        payments in vec((".{0,3}", any::<Option<i32>>()), 0..70),
    ) -> Value {
        let payment = |(number, left)| match left {
            Some(left) => json!({"number": number, "left": left}),
            None => json!({"number": number}),
        };
        json!({
            "id": id, "count": count, "is_paid": is_paid, "weight": weight, "note": note, "status": status,
            "total": cents(total), "at": micros(at), "raw": BASE64_STANDARD.encode(raw), "labels": labels,
            "payments": payments.into_iter().map(payment).collect::<Value>(),
        })
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn json_comes_back_equal(order in orders()) {
        let bytes = body(&serializer(SchemaFormat::Avro, ORDER), &format!("{order:#}")).unwrap();
        prop_assert_eq!(to_json(decode(ORDER, &bytes)), order);
    }

    #[test]
    fn one_fault_is_refused_with_its_path(mut order in orders(), fault in 0..10usize) {
        let (member, value, path) = [
            ("id", json!(9_223_372_036_854_775_808u64), "$.id is out of the range"),
            ("count", json!(1.5), "$.count is not a whole number"),
            ("is_paid", json!("true"), "$.is_paid is a string"),
            ("weight", json!(9_007_199_254_740_993u64), "$.weight would be rounded"),
            ("status", json!("LOST"), "$.status is not a symbol"),
            ("total", json!("0.001"), "$.total has more than 2 decimal places"),
            ("at", json!("2026-12-24T09:30:00.0000001Z"), "$.at has a finer time than microseconds"),
            ("labels", json!({"a b": null}), r#"$.labels["a b"] is null"#),
            ("payments", json!([{"number": "1"}, {"number": "2", "pin": 3}]), "$.payments[1].pin is not in the schema"),
            ("extra", json!(null), "$.extra is not in the schema"),
        ][fault].clone();
        order[member] = value;
        assert_refused(&serializer(SchemaFormat::Avro, ORDER), &order.to_string(), path);
    }

    #[test]
    fn every_float_is_taken_as_any_program_prints_it(single in prop::num::f32::NORMAL | prop::num::f32::SUBNORMAL) {
        let float = serializer(SchemaFormat::Avro, r#""float""#);
        for text in [format!("{single}"), format!("{single:.8e}"), format!("{:.16e}", f64::from(single))] {
            prop_assert_eq!(body(&float, &text), Ok(single.to_le_bytes().into()));
        }
    }

    #[test]
    fn no_text_makes_a_type_panic(text in r#""?-?[0-9]{0,22}(\.[0-9]{0,3})?([eE]-?[0-9]{1,11})?"?|"[-0-9T:.Z+ é]{0,30}"|[\[\]{}":,a1]{0,9}"#) {
        for (schema, ..) in TAKEN {
            let _ = body(&serializer(SchemaFormat::Avro, schema), &text);
        }
    }
}

const DECIMAL: &str = r#"{"type": "bytes", "logicalType": "decimal", "precision": 4, "scale": 2}"#;
const FIXED_DECIMAL: &str = r#"{"type": "fixed", "name": "D", "size": 3, "logicalType": "decimal", "precision": 4, "scale": 2}"#;
const MILLIS: &str = r#"{"type": "long", "logicalType": "timestamp-millis"}"#;
const NANOS: &str = r#"{"type": "long", "logicalType": "timestamp-nanos"}"#;
const LOCAL: &str = r#"{"type": "long", "logicalType": "local-timestamp-millis"}"#;
const DATE: &str = r#"{"type": "int", "logicalType": "date"}"#;
const TIME: &str = r#"{"type": "int", "logicalType": "time-millis"}"#;
const UUID: &str = r#"{"type": "fixed", "name": "U", "size": 16, "logicalType": "uuid"}"#;
const DURATION: &str = r#"{"type": "fixed", "name": "D", "size": 12, "logicalType": "duration"}"#;
const TWINS: &str = r#"["null", {"type": "record", "name": "a.A", "fields": [{"name": "n", "type": "int"}]},
                               {"type": "record", "name": "a.B", "fields": [{"name": "n", "type": "int"}]}]"#;
const DEFAULTS: &str = r#"{"type": "record", "name": "R", "fields": [
    {"name": "a", "type": ["null", "int"], "default": null}, {"name": "b", "type": "bytes", "default": "\u00ff"},
    {"name": "c", "type": {"type": "array", "items": "string"}, "default": ["x"]},
    {"name": "d", "type": {"type": "bytes", "logicalType": "decimal", "precision": 4, "scale": 2}, "default": "\u0000"},
    {"name": "e", "type": ["null", "int"]}]}"#;

/// Java and the registries accept all of this.
const LENIENT: &str = r#"{"type": "error", "name": "a.Größe", "fields": [
    {"name": "id", "type": {"type": "string", "logicalType": "uuid"}, "default": ""},
    {"name": "größe", "type": {"type": "record", "name": "N", "namespace": "", "fields": [{"name": "n", "type": "int"}]}},
    {"name": "again", "type": {"type": "N"}}, {"name": "odd", "type": {"type": "string", "logicalType": "date"}}]}"#;

/// A schema, JSON, and the body in hex.
const TAKEN: [(&str, &str, &str); 30] = [
    (r#""long""#, r#""-9223372036854775808""#, "ffffffffffffffffff01"),
    (r#""int""#, "1.20e2", "f001"),
    (r#""int""#, "-0.0", "00"),
    (r#""double""#, "0.10000000000000001", "9a9999999999b93f"),
    (r#""float""#, r#""-Infinity""#, "000080ff"),
    (r#""bytes""#, r#""\\x00ff""#, "0400ff"),
    (r#""bytes""#, r#""_w""#, "02ff"),
    (DECIMAL, r#""12.34""#, "0404d2"),
    (DECIMAL, "-1.2800", "0280"),
    (FIXED_DECIMAL, "-0.01", "ffffff"),
    (r#"{"type": "bytes", "logicalType": "big-decimal"}"#, "1.50", "0804009604"),
    (MILLIS, r#""1970-01-01T01:00:00.001000+01:00""#, "02"),
    (MILLIS, r#""1969-12-31 23:59:59.999+00""#, "01"),
    (MILLIS, "3", "06"),
    (MILLIS, r#""1970-01-01T01:00+01:00""#, "00"),
    (LOCAL, r#""1970-01-01T00:00""#, "00"),
    (TIME, r#""00:01""#, "c0a907"),
    (LENIENT, r#"{"größe": {"n": 1}, "again": {"n": 2}, "odd": "a"}"#, "0002040261"),
    (NANOS, r#""1970-01-01T00:00:00.0000000010Z""#, "02"),
    (LOCAL, r#""1970-01-01T00:00:00.002""#, "04"),
    (DATE, r#""1970-01-03""#, "04"),
    (TIME, r#""00:00:00.003""#, "06"),
    (UUID, r#""00112233-4455-6677-8899-AABBCCDDEEFF""#, "00112233445566778899aabbccddeeff"),
    (DURATION, r#"{"days": 2, "months": 1, "milliseconds": 3}"#, "010000000200000003000000"),
    (r#"["long", "string"]"#, r#""1""#, "020231"),
    (r#"["int", "long", "double"]"#, "4294967296", "028080808020"),
    (r#"["null", "string"]"#, r#"{"string": "a"}"#, "020261"),
    (TWINS, r#"{"a.B": {"n": 1}}"#, "0402"),
    (TWINS, "null", "00"),
    (DEFAULTS, r#"{"e": 1}"#, "0002ff0202780002000202"),
];

#[test]
fn each_type_takes_the_json_that_the_manual_lists() {
    for (schema, json, expected) in TAKEN {
        let bytes = body(&serializer(SchemaFormat::Avro, schema), json);
        assert_eq!(bytes.map(hex::encode).as_deref(), Ok(expected), "{schema}: {json}");
    }
}

#[test]
fn what_would_be_lost_is_refused() {
    for (schema, json, start) in [
        (r#""int""#, "2147483648", "$ is out of the range of an int"),
        (r#""long""#, "1e999999999", "$ is out of the range"),
        (r#""long""#, r#""042""#, "$ is a string that holds no plain whole number"),
        (r#""long""#, r#""42.0""#, "$ is a string that holds no plain whole number"),
        (r#""float""#, "1e300", "$ would be rounded"),
        (r#""float""#, "16777217", "$ would be rounded"),
        (r#""double""#, "1e-400", "$ would be rounded"),
        (r#""double""#, "0.12345678901234567891", "$ would be rounded"),
        (r#""string""#, "1", "$ is a number, where the schema takes a string"),
        (r#""string""#, r#""\ud800""#, "$ has half of a surrogate pair"),
        (r#""string""#, "a secret", "$ is not JSON: expected value at line 1"),
        (r#""bytes""#, r#""a secret""#, "$ is not in base64"),
        (r#"{"type": "fixed", "name": "F", "size": 2}"#, r#""AA==""#, "$ does not have 2 bytes"),
        (DECIMAL, "100", "$ needs more than 4 digits"),
        (MILLIS, r#""2026-12-24T09:30:00""#, "$ is not a time with an offset"),
        (MILLIS, r#""2026-12-24T09:30:00.0001Z""#, "$ has a finer time than milliseconds"),
        (MILLIS, r#""2016-12-31T23:59:60Z""#, "$ is in a leap second"),
        (NANOS, r#""2026-12-24T09:30:00.0000000001Z""#, "$ has a finer time than nanoseconds"),
        (NANOS, r#""2300-01-01T00:00:00Z""#, "$ is too far from 1970"),
        (LOCAL, r#""2026-12-24T09:30:00Z""#, "$ is not a time with no offset"),
        (DATE, r#""12-11-26""#, "$ is not a date"),
        (DATE, r#""2026-12-24T09:30:00Z""#, "$ is not a date"),
        (TIME, "86400000", "$ is not within a day"),
        (UUID, r#""0011""#, "$ is not a uuid"),
        (DURATION, r#"{"days": 2}"#, "$.months is missing"),
        (TWINS, r#"{"n": 1}"#, "$ fits both a.A and a.B"),
        (TWINS, r#"{"a.B": {"n": ""}}"#, r#"$["a.B"].n is a string that holds no number"#),
        (TWINS, "true", "$ fits no branch"),
        (DEFAULTS, "{}", "$.e is missing, and the schema gives it no default"),
        (DEFAULTS, r#"{"b": null, "e": 1}"#, "$.b is null"),
        (DEFAULTS, r#"{"e": 1, "e": 1}"#, "$.e is given twice"),
        (r#"{"type": "map", "values": "int"}"#, r#"{"a": 1, "\u0061": 2}"#, "$.a is given twice"),
    ] {
        assert_refused(&serializer(SchemaFormat::Avro, schema), json, start);
    }
}

#[test]
fn references_are_resolved_at_any_depth() {
    let money = r#"{"type": "record", "name": "Money", "namespace": "base", "fields": [{"name": "cents", "type": "long"}]}"#;
    let line = r#"{"type": "record", "name": "shop.Line", "fields": [{"name": "price", "type": "base.Money"}]}"#;
    let order = r#"{"type": "record", "name": "Order", "namespace": "shop", "fields": [
        {"name": "line", "type": "Line"}, {"name": "total", "type": "base.Money"}]}"#;
    let references = [("base.Money", money), ("Money", money), ("shop.Line", line)];
    for (root, json, expected) in [
        (order, r#"{"line": {"price": {"cents": 1}}, "total": {"cents": 2}}"#, [2, 4]),
        (r#"["base.Money", "shop.Line"]"#, r#"{"price": {"cents": 3}}"#, [2, 6]),
    ] {
        let schema = compile(SchemaFormat::Avro, root, &references);
        let serializer = schema.serializer(MessageChoice::BySubject("")).unwrap();
        assert_eq!(body(&serializer, json), Ok(expected.into()));
    }
}

#[test]
fn depth_and_the_search_through_unions_are_bounded() {
    let schema = r#"{"type": "record", "name": "A", "fields": [{"name": "x", "type": ["null", "A",
        {"type": "record", "name": "B", "fields": [{"name": "x", "type": ["null", "A", "B"]}]}]}]}"#;
    let nested = |depth| format!("{}1{}", r#"{"x":"#.repeat(depth), "}".repeat(depth));
    let serializer = serializer(SchemaFormat::Avro, schema);
    assert!(body(&serializer, &nested(90)).unwrap_err().contains("too many nested unions"));
    assert!(body(&serializer, &nested(5_000)).unwrap_err().contains("more than 100 levels deep"));
}

#[test]
fn a_schema_that_the_writer_could_not_follow_is_refused() {
    for (text, problem) in [
        (
            r#"{"type": "bytes", "logicalType": "decimal", "scale": 2}"#,
            "a decimal needs a precision",
        ),
        (r#"["null", ["int"]]"#, "a union is a branch of another"),
        (
            r#"{"type": "record", "name": "a.R", "fields": [{"name": "n", "type": "N"}]}"#,
            r#"in a.R: the type "N" is not defined"#,
        ),
        (r#"{"type": "fixed", "name": "F", "size": -1}"#, r#"in F: "size" is not"#),
        ("1", r#""type" is missing"#),
    ] {
        let text = SchemaText {
            id: 1,
            format: SchemaFormat::Avro,
            text: text.into(),
            references: Vec::new(),
        };
        assert!(Schema::compile(&text).unwrap_err().starts_with(problem), "{problem}");
    }
}
