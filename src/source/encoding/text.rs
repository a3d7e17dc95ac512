//! Reads the values that JSON holds as strings: text, bytes, uuids, dates and times.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, Timelike};

use super::misfit::{Fit, Misfit, expect_type};
use crate::source::json::{Json, JsonType};

pub(super) const NANOS_PER_SECOND: i128 = 1_000_000_000;

pub(super) fn string(json: Json<'_>) -> Fit<Cow<'_, str>> {
    expect_type(json, JsonType::String)?;
    Ok(json.unquoted()?)
}

pub(super) fn boolean(json: Json<'_>) -> Fit<bool> {
    expect_type(json, JsonType::Boolean).map(|()| json.text() == "true")
}

/// Takes base64 in either alphabet, with the line breaks of Postgres's `encode`, or the hex of a `bytea`.
pub(super) fn bytes(json: Json<'_>) -> Fit<Vec<u8>> {
    let text = string(json)?;
    let decoded = match text.strip_prefix("\\x") {
        Some(digits) => hex::decode(digits).ok(),
        None => {
            let digits = text.trim_end_matches('=').replace('\n', "");
            STANDARD_NO_PAD.decode(&digits).or_else(|_| URL_SAFE_NO_PAD.decode(&digits)).ok()
        }
    };
    decoded.ok_or_else(|| Misfit::new("is not in base64"))
}

pub(super) fn uuid(json: Json<'_>) -> Fit<[u8; 16]> {
    let (text, mut bytes) = (string(json)?, [0; 16]);
    let has_groups = text.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
    match has_groups && hex::decode_to_slice(text.replace('-', ""), &mut bytes).is_ok() {
        true => Ok(bytes),
        false => Err(Misfit::new("is not a uuid")),
    }
}

/// Gives the days since 1970.
pub(super) fn date(json: Json<'_>) -> Fit<i32> {
    let text = string(json)?;
    let date = NaiveDate::parse_from_str(&text, "%Y-%m-%d").ok().filter(|_| has_full_year(&text));
    date.map(|date| date.to_epoch_days()).ok_or_else(|| unlike("a date", "2026-12-24"))
}

/// Gives the nanoseconds since midnight.
pub(super) fn time_of_day(json: Json<'_>) -> Fit<i128> {
    let text = string(json)?;
    let time = NaiveTime::parse_from_str(&with_seconds(&text), "%H:%M:%S%.f")
        .map_err(|_| unlike("a time of day", "09:30:00"))?;
    nanoseconds(time.num_seconds_from_midnight().into(), time.nanosecond(), &text)
}

/// Gives the nanoseconds since 1970. The text must have an offset from UTC.
pub(super) fn instant(json: Json<'_>) -> Fit<i128> {
    let text = string(json)?;
    let text = with_seconds(&text);
    let as_postgres =
        |_| DateTime::parse_from_str(&text.replace(' ', "T"), "%Y-%m-%dT%H:%M:%S%.f%#z");
    let time = DateTime::parse_from_rfc3339(&text).or_else(as_postgres).ok();
    let time = time
        .filter(|_| has_full_year(&text))
        .ok_or_else(|| unlike("a time with an offset from UTC", "2026-12-24T09:30:00Z"))?;
    nanoseconds(time.timestamp(), time.nanosecond(), &text)
}

/// Gives the nanoseconds since 1970 on the same clock. The text must have no offset, which would be lost.
pub(super) fn local_time(json: Json<'_>) -> Fit<i128> {
    let text = string(json)?;
    let time = NaiveDateTime::parse_from_str(
        &with_seconds(&text).replace(' ', "T"),
        "%Y-%m-%dT%H:%M:%S%.f",
    )
    .ok();
    let time = time
        .filter(|_| has_full_year(&text))
        .ok_or_else(|| unlike("a time with no offset from UTC", "2026-12-24T09:30:00"))?;
    nanoseconds(time.and_utc().timestamp(), time.nanosecond(), &text)
}

/// Java's `toString` leaves the seconds out of a whole minute.
fn with_seconds(text: &str) -> Cow<'_, str> {
    match text.find(':').and_then(|colon| text.split_at_checked(colon + 3)) {
        Some((start, rest)) if rest.is_empty() || rest.starts_with(['Z', '+', '-']) => {
            format!("{start}:00{rest}").into()
        }
        _ => text.into(),
    }
}

/// chrono would read 12-11-26 as a day of the year 12.
fn has_full_year(text: &str) -> bool {
    text.find('-') == Some(4)
}

/// chrono drops the digits of `text` after the ninth, and gives a leap second as a fraction of more than a second.
fn nanoseconds(seconds: i64, fraction: u32, text: &str) -> Fit<i128> {
    let digits = text.split_once('.').map_or("", |(_, digits)| digits).bytes();
    if digits.take_while(u8::is_ascii_digit).skip(9).any(|digit| digit != b'0') {
        return Err(Misfit::new("has a finer time than nanoseconds"));
    } else if i128::from(fraction) >= NANOS_PER_SECOND {
        return Err(Misfit::new("is in a leap second, which the type cannot hold"));
    }
    Ok(i128::from(seconds) * NANOS_PER_SECOND + i128::from(fraction))
}

fn unlike(what: &str, example: &str) -> Misfit {
    Misfit::new(format!("is not {what}, such as {example}"))
}
