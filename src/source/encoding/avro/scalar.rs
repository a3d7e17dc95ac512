//! Writes the Avro types that hold no other values.

use num_bigint::Sign;

use super::schema::{Clock, Size, TimeUnit};
use crate::source::encoding::misfit::{Fit, Misfit, expect_type};
use crate::source::encoding::number::{Decimal, integer};
use crate::source::encoding::text::{self, NANOS_PER_SECOND};
use crate::source::encoding::varint::put_zigzag;
use crate::source::json::{Json, JsonType};

const DURATION_PARTS: [&str; 3] = ["months", "days", "milliseconds"];

pub(super) fn put_bytes(out: &mut Vec<u8>, bytes: &[u8], size: Size) -> Fit {
    match size {
        None => put_zigzag(out, bytes.len() as i64),
        Some(size) if size == bytes.len() => {}
        Some(size) => return Err(Misfit::new(format!("does not have {size} bytes"))),
    }
    out.extend_from_slice(bytes);
    Ok(())
}

pub(super) fn put_decimal(
    out: &mut Vec<u8>,
    json: Json<'_>,
    (precision, scale): (usize, usize),
    size: Size,
) -> Fit {
    let unscaled = Decimal::read(json)?.unscaled(scale.min(u32::MAX as usize) as i64, precision)?;
    let mut bytes = unscaled.to_signed_bytes_be();
    // No real schema has a longer one, and `put_bytes` refuses what is left too short.
    let missing = size.unwrap_or(0).min(1 << 16).saturating_sub(bytes.len());
    let sign = if unscaled.sign() == Sign::Minus { 0xff } else { 0 };
    bytes.splice(..0, std::iter::repeat_n(sign, missing));
    put_bytes(out, &bytes, size)
}

/// It carries its own scale, which is the one that the number is written with.
pub(super) fn put_big_decimal(out: &mut Vec<u8>, json: Json<'_>) -> Fit {
    let (number, mut inner) = (Decimal::read(json)?, Vec::new());
    let scale = i32::try_from(number.written_scale)
        .map_err(|_| Misfit::new("has too many decimal places"))?;
    put_bytes(&mut inner, &number.unscaled(scale.into(), usize::MAX)?.to_signed_bytes_be(), None)?;
    put_zigzag(&mut inner, scale.into());
    put_bytes(out, &inner, None)
}

pub(super) fn days(json: Json<'_>) -> Fit<i32> {
    match json.json_type() {
        JsonType::Number => integer(json, "a date"),
        _ => text::date(json),
    }
}

/// A number is in the type's own unit already.
pub(super) fn time(json: Json<'_>, clock: Clock, unit: TimeUnit) -> Fit<i64> {
    let nanos = match (json.json_type(), clock) {
        (JsonType::Number, _) => i128::from(integer::<i64>(json, "a long")?) * unit as i128,
        (_, Clock::TimeOfDay) => text::time_of_day(json)?,
        (_, Clock::Utc) => text::instant(json)?,
        (_, Clock::Local) => text::local_time(json)?,
    };
    if matches!(clock, Clock::TimeOfDay) && !(0..86_400 * NANOS_PER_SECOND).contains(&nanos) {
        return Err(Misfit::new("is not within a day"));
    } else if nanos % unit as i128 != 0 {
        return Err(Misfit::new(format!("has a finer time than {unit}")));
    }
    let too_far = |_| Misfit::new(format!("is too far from 1970 to be counted in {unit}"));
    (nanos / unit as i128).try_into().map_err(too_far)
}

pub(super) fn put_duration(out: &mut Vec<u8>, json: Json<'_>) -> Fit {
    expect_type(json, JsonType::Object)?;
    let mut parts = [None; 3];
    json.for_each_member(|name, value| {
        let index = DURATION_PARTS.iter().position(|part| *part == name);
        let part = &mut parts[index.ok_or_else(|| Misfit::unknown_member(&name))?];
        let count = integer::<u32>(value, "a duration").map_err(|it| it.in_member(&name))?;
        part.replace(count).map_or(Ok(()), |_| Err(Misfit::repeated_member(&name)))
    })?;
    for (part, name) in parts.into_iter().zip(DURATION_PARTS) {
        out.extend(part.ok_or_else(|| Misfit::new("is missing").in_member(name))?.to_le_bytes());
    }
    Ok(())
}
