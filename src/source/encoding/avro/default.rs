//! Writes the default of a field. Avro's specification says how a schema spells defaults, and it differs from the
//! JSON that events have: bytes are characters, and a logical type has the value of the type that it is stored as.

use serde_json::Value;

use super::scalar::put_bytes;
use super::schema::{AvroSchema, Size, Type};
use crate::source::encoding::varint::put_zigzag;

/// A default may leave out fields whose own defaults lead back to it.
const MAX_DEPTH: usize = 20;

/// Gives `None` if the default is not of its field's type.
pub(super) fn put_default(
    out: &mut Vec<u8>,
    schema: &AvroSchema,
    avro_type: &Type,
    value: &Value,
    depth: usize,
) -> Option<()> {
    let inner = |out: &mut Vec<u8>, avro_type, value| {
        (depth < MAX_DEPTH).then(|| put_default(out, schema, avro_type, value, depth + 1))?
    };
    match avro_type {
        Type::Null => value.as_null()?,
        Type::Boolean => out.push(value.as_bool()?.into()),
        Type::Int | Type::Date => put_zigzag(out, i32::try_from(value.as_i64()?).ok()?.into()),
        Type::Long | Type::Time(..) => put_zigzag(out, value.as_i64()?),
        Type::Float => out.extend((float(value)? as f32).to_le_bytes()),
        Type::Double => out.extend(float(value)?.to_le_bytes()),
        Type::String | Type::UuidText => put_bytes(out, value.as_str()?.as_bytes(), None).ok()?,
        Type::Bytes(size) | Type::Decimal { size, .. } | Type::UuidBytes(size) => {
            put_characters(out, value, *size)?
        }
        Type::BigDecimal => put_characters(out, value, None)?,
        Type::Duration => put_characters(out, value, Some(12))?,
        Type::Enum(symbols) => put_zigzag(out, *symbols.get(value.as_str()?)? as i64),
        Type::Array(item_type) => {
            for item in value.as_array()? {
                put_zigzag(out, 1);
                inner(out, item_type, item)?;
            }
            out.push(0);
        }
        Type::Map(value_type) => {
            for (key, value) in value.as_object()? {
                put_zigzag(out, 1);
                put_bytes(out, key.as_bytes(), None).ok()?;
                inner(out, value_type, value)?;
            }
            out.push(0);
        }
        Type::Union(branches) => {
            let start = out.len();
            (0..).zip(branches.iter()).find_map(|(index, branch)| {
                out.truncate(start);
                put_zigzag(out, index);
                inner(out, &branch.avro_type, value)
            })?;
        }
        Type::Record(index) => {
            for field in &schema.records[*index].fields {
                let value = value.as_object()?.get(&field.name).or(field.default.as_ref());
                inner(out, &field.avro_type, value?)?;
            }
        }
    }
    Some(())
}

fn float(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.parse().ok())
}

fn put_characters(out: &mut Vec<u8>, value: &Value, size: Size) -> Option<()> {
    let bytes: Result<Vec<_>, _> = value.as_str()?.chars().map(u8::try_from).collect();
    put_bytes(out, &bytes.ok()?, size).ok()
}
