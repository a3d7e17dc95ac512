//! Writes the Protobuf types that hold no other values, and the tags of fields.

use prost_reflect::{EnumDescriptor, Kind};

use crate::source::encoding::misfit::{Fit, Misfit};
use crate::source::encoding::number::{float, integer};
use crate::source::encoding::text;
use crate::source::encoding::varint::{put_varint, put_zigzag};
use crate::source::json::{Json, JsonType};

#[derive(Clone, Copy)]
pub(super) enum WireType {
    Varint = 0,
    EightBytes = 1,
    Counted = 2,
    GroupStart = 3,
    GroupEnd = 4,
    FourBytes = 5,
}

impl WireType {
    pub fn of(kind: &Kind) -> Self {
        match kind {
            Kind::Double | Kind::Fixed64 | Kind::Sfixed64 => Self::EightBytes,
            Kind::Float | Kind::Fixed32 | Kind::Sfixed32 => Self::FourBytes,
            Kind::String | Kind::Bytes | Kind::Message(_) => Self::Counted,
            _ => Self::Varint,
        }
    }
}

pub(super) fn put_tag(out: &mut Vec<u8>, number: u32, wire_type: WireType) {
    put_varint(out, u64::from(number) << 3 | wire_type as u64);
}

pub(super) fn put_counted(out: &mut Vec<u8>, bytes: &[u8]) {
    put_varint(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}

pub(super) fn put_scalar(out: &mut Vec<u8>, kind: &Kind, json: Json<'_>) -> Fit {
    let int32 = || integer::<i32>(json, "a 32-bit integer");
    let int64 = || integer::<i64>(json, "a 64-bit integer");
    let uint32 = || integer::<u32>(json, "an unsigned 32-bit integer");
    let uint64 = || integer::<u64>(json, "an unsigned 64-bit integer");
    match kind {
        Kind::Double => out.extend(float::<f64>(json)?.to_le_bytes()),
        Kind::Float => out.extend(float::<f32>(json)?.to_le_bytes()),
        Kind::Int32 => put_varint(out, i64::from(int32()?).cast_unsigned()),
        Kind::Int64 => put_varint(out, int64()?.cast_unsigned()),
        Kind::Uint32 => put_varint(out, uint32()?.into()),
        Kind::Uint64 => put_varint(out, uint64()?),
        Kind::Sint32 => put_zigzag(out, int32()?.into()),
        Kind::Sint64 => put_zigzag(out, int64()?),
        Kind::Fixed32 => out.extend(uint32()?.to_le_bytes()),
        Kind::Fixed64 => out.extend(uint64()?.to_le_bytes()),
        Kind::Sfixed32 => out.extend(int32()?.to_le_bytes()),
        Kind::Sfixed64 => out.extend(int64()?.to_le_bytes()),
        Kind::Bool => out.push(text::boolean(json)?.into()),
        Kind::String => put_counted(out, text::string(json)?.as_bytes()),
        Kind::Bytes => put_counted(out, &text::bytes(json)?),
        Kind::Enum(values) => {
            put_varint(out, i64::from(enum_number(values, json)?).cast_unsigned())
        }
        Kind::Message(_) => return Err(Misfit::wrong_type(json, "an object")),
    }
    Ok(())
}

/// Writes the key of a map's entry, which JSON always has as a string.
pub(super) fn put_key(out: &mut Vec<u8>, kind: &Kind, key: &str) -> Fit {
    put_tag(out, 1, WireType::of(kind));
    if *kind == Kind::String {
        put_counted(out, key.as_bytes());
        return Ok(());
    }
    let json = Json::parse(key.as_bytes()).ok();
    json.and_then(|json| put_scalar(out, kind, json).ok())
        .ok_or_else(|| Misfit::new("has a name that is not of the type of the map's keys"))
}

fn enum_number(values: &EnumDescriptor, json: Json<'_>) -> Fit<i32> {
    let value = match json.json_type() {
        JsonType::Null if values.full_name() == "google.protobuf.NullValue" => return Ok(0),
        JsonType::Number => values.get_value(integer(json, "an enum")?),
        _ => values.get_value_by_name(&text::string(json)?),
    };
    value.map(|value| value.number()).ok_or_else(|| Misfit::new("is not a value of its enum"))
}
