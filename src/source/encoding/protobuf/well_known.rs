//! The messages of `google/protobuf` whose JSON is not an object of their fields.

use prost_reflect::MessageDescriptor;

use super::scalar::{WireType, put_counted, put_tag};
use crate::source::encoding::misfit::{Fit, Misfit};
use crate::source::encoding::number::Decimal;
use crate::source::encoding::text::{self, NANOS_PER_SECOND};
use crate::source::encoding::varint::put_varint;
use crate::source::json::Json;

/// In seconds: the years 1 to 9999, and ten thousand years either way.
const TIMESTAMPS: std::ops::RangeInclusive<i128> = -62_135_596_800..=253_402_300_799;
const LONGEST_DURATION: i128 = 315_576_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WellKnown {
    Timestamp,
    Duration,
    FieldMask,
    Any,
    /// It holds any JSON value.
    Value,
    /// Its JSON is that of its only field.
    OneField,
}

impl WellKnown {
    pub fn of(message: &MessageDescriptor) -> Option<Self> {
        Some(match message.full_name().strip_prefix("google.protobuf.")? {
            "Timestamp" => Self::Timestamp,
            "Duration" => Self::Duration,
            "FieldMask" => Self::FieldMask,
            "Any" => Self::Any,
            "Value" => Self::Value,
            "Struct" | "ListValue" | "DoubleValue" | "FloatValue" | "Int64Value"
            | "UInt64Value" | "Int32Value" | "UInt32Value" | "BoolValue" | "StringValue"
            | "BytesValue" => Self::OneField,
            _ => return None,
        })
    }
}

pub(super) fn put_timestamp(out: &mut Vec<u8>, json: Json<'_>) -> Fit {
    let nanos = text::instant(json)?;
    let seconds = nanos.div_euclid(NANOS_PER_SECOND);
    if !TIMESTAMPS.contains(&seconds) {
        return Err(Misfit::new("is not in the years 1 to 9999"));
    }
    put_seconds(out, seconds, nanos.rem_euclid(NANOS_PER_SECOND));
    Ok(())
}

pub(super) fn put_duration(out: &mut Vec<u8>, json: Json<'_>) -> Fit {
    let seconds = text::string(json)?.strip_suffix('s').and_then(Decimal::parse);
    let seconds = seconds.ok_or_else(|| Misfit::new("is not a duration, such as 1.5s"))?;
    let nanos = i128::try_from(seconds.unscaled(9, 30)?).ok();
    let nanos = nanos.filter(|nanos| nanos.abs() / NANOS_PER_SECOND <= LONGEST_DURATION);
    let nanos = nanos.ok_or_else(|| Misfit::new("is longer than ten thousand years"))?;
    put_seconds(out, nanos / NANOS_PER_SECOND, nanos % NANOS_PER_SECOND);
    Ok(())
}

fn put_seconds(out: &mut Vec<u8>, seconds: i128, nanos: i128) {
    for (number, value) in [(1, seconds), (2, nanos)].into_iter().filter(|(_, value)| *value != 0) {
        put_tag(out, number, WireType::Varint);
        put_varint(out, value as u64);
    }
}

/// JSON has the paths in camel case, and the message has them in snake case.
pub(super) fn put_field_mask(out: &mut Vec<u8>, json: Json<'_>) -> Fit {
    for path in text::string(json)?.split_terminator(',') {
        if path.is_empty() || path.contains('_') {
            return Err(Misfit::new("is not a list of paths in camel case"));
        }
        let letters = |c: char| c.is_ascii_uppercase().then_some('_').into_iter().chain([c]);
        let snake_case: String = path.chars().flat_map(letters).collect();
        put_tag(out, 1, WireType::Counted);
        put_counted(out, snake_case.to_ascii_lowercase().as_bytes());
    }
    Ok(())
}
