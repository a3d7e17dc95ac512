use proptest::prelude::*;

use super::{assert_refused, body, compile};
use crate::model::property_test::seeded;
use crate::source::encoding::{MessageChoice, Schema, SchemaFormat, SchemaText, Serializer};

const ORDER: &str = r#"{"type": "object", "required": ["id"], "additionalProperties": false, "properties": {
    "id": {"type": "integer", "maximum": 9007199254740992}, "at": {"type": "string", "format": "date-time"},
    "buyer": {"oneOf": [{"type": "null"}, {"type": "object", "properties": {"age": {"type": "integer"}}}]},
    "prices": {"type": "array", "items": {"$ref": "types/money.json"}}}}"#;

fn order() -> Serializer {
    let references = [
        ("cents.json", r#"{"type": "number"}"#),
        ("types/money.json", r#"{"properties": {"cents": {"$ref": "cents.json"}}}"#),
    ];
    let schema = compile(SchemaFormat::JsonSchema, ORDER, &references);
    schema.serializer(MessageChoice::BySubject("")).unwrap()
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn json_that_fits_is_sent_as_it_is(id in any::<i32>(), cents in r"-?[1-9][0-9]{0,30}\.[0-9]{1,30}", space in "[ \n]{0,2}") {
        let json = format!(r#"{{"prices": [{{"cents":{space}{cents}}}],{space}"id": {id}}}"#);
        prop_assert_eq!(body(&order(), &json), Ok(json.clone().into()));
        assert_refused(&order(), &json.replace(&cents, &format!("\"{cents}\"")), "$.prices[0].cents breaks the rule \"type\"");
    }
}

#[test]
fn a_misfit_has_its_path_and_not_its_value() {
    for (json, start) in [
        ("{}", "$.id is missing"),
        (r#"{"id": 9007199254740993}"#, "$.id breaks the rule \"maximum\""),
        (r#"{"id": 1, "pin": "secret"}"#, "$.pin is not in the schema"),
        (r#"{"id": 1, "at": "secret"}"#, "$.at breaks the rule \"format\""),
        (r#"{"id": 1, "buyer": {"age": "secret"}}"#, "$.buyer.age breaks the rule \"type\""),
        (r#"{"id": 1, "buyer": "secret"}"#, "$.buyer breaks the rule \"oneOf\""),
        (
            r#"{"id": 1, "prices": [{"cents": "secret", "cents": 1}]}"#,
            "$.prices[0].cents is given twice",
        ),
        (&format!("[{}0]", "0,".repeat(999_999)), "$ has more than 1000000 values"),
        ("secret", "$ is not JSON"),
    ] {
        assert_refused(&order(), json, start);
        assert!(!body(&order(), json).unwrap_err().contains("secret"));
    }
}

#[test]
fn a_reference_that_is_not_registered_is_not_fetched() {
    let text = r#"{"$ref": "file:///nowhere/money.json"}"#.into();
    let text = SchemaText { id: 1, format: SchemaFormat::JsonSchema, text, references: Vec::new() };
    assert!(Schema::compile(&text).unwrap_err().contains("no reference of that name"));
}
