use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use prost_reflect::prost::Message;
use prost_reflect::{DynamicMessage, SerializeOptions};
use serde_json::{Value, json};

use super::{assert_refused, body, compile, serializer};
use crate::model::property_test::seeded;
use crate::source::encoding::{Compiled, MessageChoice, SchemaFormat, Serializer};

const ORDER: &str = r#"syntax = "proto3"; package shop;
    message Order {
        enum Status { NEW = 0; PAID = 1; LOST = -1; }
        message Line { string sku = 1; sint32 count = 2; }
        int64 id = 1; uint64 serial = 2; int32 count = 3; sfixed64 balance = 4; fixed32 shelf = 5;
        double weight = 6; bool is_paid = 7; optional string note = 8; bytes raw = 9; Status status = 10;
        repeated sint64 codes = 11; repeated Line lines = 12; map<int32, string> labels = 300;
        oneof payment { string card = 13; uint32 voucher = 14; }
    }"#;

const WELL_KNOWN: &str = r#"syntax = "proto3"; package shop;
    import "google/protobuf/timestamp.proto"; import "google/protobuf/duration.proto";
    import "google/protobuf/wrappers.proto"; import "google/protobuf/struct.proto";
    import "google/protobuf/any.proto"; import "google/protobuf/field_mask.proto";
    import "google/type/money.proto"; import "confluent/meta.proto";
    message Event {
        google.protobuf.Timestamp at = 1; google.protobuf.Duration took = 2; google.protobuf.Int64Value count = 3;
        google.protobuf.Struct extra = 4; google.protobuf.Value anything = 5; google.protobuf.Any detail = 6;
        google.protobuf.FieldMask changed = 7; google.type.Money price = 8; Event cause = 9;
        float ratio = 10 [(confluent.field_meta).doc = "a"];
    }"#;

fn decode(serializer: &Serializer, json: &str) -> DynamicMessage {
    let Compiled::Protobuf(message) = &serializer.compiled else { unreachable!() };
    DynamicMessage::decode(message.clone(), &body(serializer, json).unwrap()[..]).unwrap()
}

prop_compose! {
    fn orders()(
        (id, serial, count, balance, shelf, is_paid) in any::<(i64, u64, i32, i64, u32, bool)>(),
        weight in prop::num::f64::NORMAL | prop::num::f64::SUBNORMAL,
        note in prop::option::of("(?s).{0,200}"),
        raw in vec(any::<u8>(), 0..3),
        status in "NEW|PAID|LOST",
        codes in vec(any::<i64>(), 0..30),
        lines in vec((".{0,2}", -1..2), 0..4),
        labels in btree_map(-2..2, ".{0,2}", 0..4),
        voucher in prop::option::of(0..2),
    ) -> Value {
        let mut order = json!({
            "id": id, "serial": serial, "count": count, "balance": balance, "shelf": shelf, "weight": weight,
            "is_paid": is_paid, "raw": BASE64_STANDARD.encode(raw), "status": status, "codes": codes, "labels": labels,
            "lines": lines.iter().map(|(sku, count)| json!({"sku": sku, "count": count})).collect::<Value>(),
        });
        note.inspect(|note| order["note"] = json!(note));
        voucher.inspect(|voucher| order["voucher"] = json!(voucher));
        order
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn json_comes_back_equal(order in orders()) {
        let (serializer, json) = (serializer(SchemaFormat::Protobuf, ORDER), format!("{order:#}"));
        let message = decode(&serializer, &json);
        let options = SerializeOptions::new().use_proto_field_name(true).stringify_64_bit_integers(false).skip_default_fields(false);
        prop_assert_eq!(&message.serialize_with_options(serde_json::value::Serializer, &options).unwrap(), &order);
        if order["labels"] == json!({}) {
            prop_assert_eq!(body(&serializer, &json), Ok(message.encode_to_vec()));
        }
    }

    #[test]
    fn one_fault_is_refused_with_its_path(mut order in orders(), fault in 0..10usize) {
        let (member, value, path) = [
            ("id", json!("9223372036854775808"), "$.id is out of the range"),
            ("serial", json!(-1), "$.serial is out of the range"),
            ("count", json!(null), "$.count is null"),
            ("weight", json!(9_007_199_254_740_993u64), "$.weight would be rounded"),
            ("status", json!(7), "$.status is not a value of its enum"),
            ("codes", json!([1, 0.5]), "$.codes[1] is not a whole number"),
            ("lines", json!([{"price": 1}]), "$.lines[0].price is not in the schema"),
            ("labels", json!({"1": "", "1.0": ""}), r#"$.labels["1.0"] is given twice"#),
            ("labels", json!({"a": ""}), "$.labels.a has a name that is not of the type"),
            ("isPaid", json!(true), "$.is_paid is given twice"),
        ][fault].clone();
        order[member] = value;
        assert_refused(&serializer(SchemaFormat::Protobuf, ORDER), &order.to_string(), path);
    }

    #[test]
    fn no_text_makes_a_well_known_type_panic(text in r#""-?[0-9]{0,22}(\.[0-9]{0,12})?(e-?[0-9]{1,11})?s?"|"[-0-9T:.Z+ ,é]{0,30}"|[\[\]{}":,a1]{0,9}"#) {
        let serializer = serializer(SchemaFormat::Protobuf, "syntax = 'proto3'; import 'google/protobuf/duration.proto';
            import 'google/protobuf/timestamp.proto'; message A { google.protobuf.Duration a = 1; google.protobuf.Timestamp b = 2; }");
        for member in ["a", "b"] {
            let _ = body(&serializer, &format!(r#"{{"{member}": {text}}}"#));
        }
    }
}

#[test]
fn well_known_types_come_back_equal() {
    let event = json!({
        "at": "1969-12-31T23:59:59.999999999Z", "took": "-1.500s", "count": "0", "changed": "a.unitPrice,b",
        "extra": {"a": [1.5, null, "", true, {}], "b": {"c": false}}, "anything": null,
        "price": {"currencyCode": "EUR", "units": "12", "nanos": 340000000},
        "detail": {"@type": "type.googleapis.com/shop.Event", "ratio": 0.5},
        "cause": {"detail": {"@type": "type.googleapis.com/google.protobuf.Duration", "value": "2s"}},
    });
    let message = decode(&serializer(SchemaFormat::Protobuf, WELL_KNOWN), &event.to_string());
    assert_eq!(serde_json::to_value(message).unwrap(), event);
}

#[test]
fn what_would_be_lost_is_refused() {
    let event = serializer(SchemaFormat::Protobuf, WELL_KNOWN);
    let deep = format!("{}{{}}{}", r#"{"cause":"#.repeat(200), "}".repeat(200));
    for (json, start) in [
        (r#"{"at": "2026-12-24T09:30:00"}"#, "$.at is not a time with an offset"),
        (r#"{"at": "0000-01-01T00:00:00Z"}"#, "$.at is not in the years"),
        (r#"{"took": "0.0000000001s"}"#, "$.took has more than 9 decimal places"),
        (r#"{"extra": {"id": 9007199254740993}}"#, "$.extra.id would be rounded"),
        (r#"{"ratio": 1e300}"#, "$.ratio would be rounded"),
        (r#"{"detail": {"@type": "x/shop.Other"}}"#, r#"$.detail["@type"] names no message"#),
        ("[]", "$ is an array"),
        (&deep, "$.cause.cause"),
    ] {
        assert_refused(&event, json, start);
    }
    let order = serializer(SchemaFormat::Protobuf, ORDER);
    assert_refused(&order, r#"{"card": "", "voucher": 0}"#, "$.voucher is a second member");
    assert_eq!(body(&order, r#"{"card": null, "voucher": 0, "note": null}"#), Ok(vec![112, 0]));
}

#[test]
fn proto2_has_required_fields_groups_and_unpacked_lists() {
    let text = "syntax = 'proto2'; message A { required int32 a = 1; repeated int32 b = 2; optional group C = 3 { optional bool d = 4; } }";
    let serializer = serializer(SchemaFormat::Protobuf, text);
    let bytes = body(&serializer, r#"{"c": {"d": false}, "b": [1, 2], "a": 0}"#);
    assert_eq!(bytes.map(hex::encode).as_deref(), Ok("0800100110021b20001c"));
    assert_refused(&serializer, r#"{"a": null}"#, "$.a is missing, and is required");
}

#[test]
fn a_schema_and_its_references_may_be_source_or_descriptors() {
    let money = "syntax = 'proto3'; package base; message Money { int64 cents = 1; }";
    let order =
        "syntax = 'proto3'; import 'base/money.proto'; message Order { base.Money total = 1; }";
    let first = |text: &str, money: &str| {
        let schema = compile(SchemaFormat::Protobuf, text, &[("base/money.proto", money)]);
        schema.serializer(MessageChoice::BySubject("")).unwrap()
    };
    let from_source = first(order, money);
    let Compiled::Protobuf(message) = &from_source.compiled else { unreachable!() };
    let files = message.parent_pool().file_descriptor_protos();
    let files: Vec<_> = files.map(|file| BASE64_STANDARD.encode(file.encode_to_vec())).collect();
    for serializer in [&from_source, &first(&files[1], &files[0]), &first(order, &files[0])] {
        assert_eq!(body(serializer, r#"{"total": {"cents": 5}}"#), Ok(vec![10, 2, 8, 5]));
    }
}
