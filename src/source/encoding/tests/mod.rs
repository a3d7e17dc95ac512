//! Each format's tests decode with a library that shares no code with the writers.

mod avro;
mod json_schema;
mod protobuf;

use super::*;

fn compile(format: SchemaFormat, text: &str, references: &[(&str, &str)]) -> Schema {
    let references = references.iter().map(|&(name, text)| (name.into(), text.into())).collect();
    Schema::compile(&SchemaText { id: 258, format, text: text.into(), references }).unwrap()
}

fn serializer(format: SchemaFormat, text: &str) -> Serializer {
    compile(format, text, &[]).serializer(MessageChoice::BySubject("t-value")).unwrap()
}

/// The body, or the description of the misfit.
fn body(serializer: &Serializer, json: &str) -> Result<Vec<u8>, String> {
    let (mut header, mut out) = (Vec::new(), Vec::new());
    serializer.header.write(&mut header);
    serializer.write(json.as_bytes(), &mut out).map_err(|misfit| misfit.to_string())?;
    Ok(out.strip_prefix(&header[..]).unwrap().into())
}

#[track_caller]
fn assert_refused(serializer: &Serializer, json: &str, start: &str) {
    let misfit = body(serializer, json).expect_err(json);
    assert!(misfit.starts_with(start), "{json}: {misfit}");
}

#[test]
fn the_header_has_the_schemas_id_and_a_protobuf_messages_indexes() {
    let text = "syntax = 'proto3'; package shop; message A {} message B { message Inner {} }";
    let schema = compile(SchemaFormat::Protobuf, text, &[]);
    for (choice, indexes) in [
        (MessageChoice::BySubject("orders-value"), &[0][..]),
        (MessageChoice::BySubject("orders-shop.B"), &[2, 2]),
        (MessageChoice::BySubject("shop.B"), &[2, 2]),
        (MessageChoice::BySubject("workshop.B"), &[0]),
        (MessageChoice::Named("B"), &[2, 2]),
        (MessageChoice::Named("shop.B.Inner"), &[4, 2, 0]),
        (MessageChoice::Path(&[1, 0]), &[4, 2, 0]),
    ] {
        let (serializer, mut out) = (schema.serializer(choice).unwrap(), Vec::new());
        serializer.write(b"{}", &mut out).unwrap();
        assert_eq!(out, [&[0, 0, 0, 1, 2], indexes].concat(), "{choice:?}");
        assert_eq!(WireHeader::read(&out, SchemaFormat::Protobuf), Some(serializer.header));
    }
    assert!(schema.serializer(MessageChoice::Named("C")).is_err());
    for bytes in [&b"{}"[..], &[0, 0, 0, 1], &[0, 0, 0, 0, 1, 4, 2], &[0, 0, 0, 0, 1, 0xff]] {
        assert_eq!(WireHeader::read(bytes, SchemaFormat::Protobuf), None);
    }
}
