//! Converts one column's value for a record. The result is either Postgres's own text, or what
//! Debezium and Kafka Connect would write.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use chrono::{DateTime, NaiveDate, NaiveDateTime, SecondsFormat, TimeDelta, Timelike};

use super::encoding::SchemaFormat;
use super::json::quoted;
use super::pgoutput::Malformed;
use super::time_reading::TimeReading;
use crate::model::column_type::Kind;

/// How a key or a payload is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Send the column's text, or the bytes of a bytea, unchanged
    #[default]
    Text,
    /// Write JSON, as Kafka Connect's JsonConverter does without schemas, so that text is quoted
    Json,
    /// Write a JSON object with no spaces, as that converter does after Debezium's
    /// table.expand.json.payload, and write any other value as `json` does
    ExpandedJson,
    /// Encode JSON against an Avro schema from --schema-registry
    Avro,
    /// Encode JSON against a Protobuf schema from --schema-registry
    Protobuf,
    /// Check JSON against a JSON Schema from --schema-registry, and send it after the schema's id
    JsonSchema,
}

impl Format {
    /// The kind of schema that the format needs, if it needs one.
    pub fn schema_format(self) -> Option<SchemaFormat> {
        match self {
            Self::Text | Self::Json | Self::ExpandedJson => None,
            Self::Avro => Some(SchemaFormat::Avro),
            Self::Protobuf => Some(SchemaFormat::Protobuf),
            Self::JsonSchema => Some(SchemaFormat::JsonSchema),
        }
    }

    /// Whether it is one of the forms that Kafka Connect's JsonConverter writes.
    pub fn is_connect_json(self) -> bool {
        matches!(self, Self::Json | Self::ExpandedJson)
    }
}

/// Whose spelling a boolean, a date or a time has in a key or a header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Spelling {
    /// Write values as Postgres does: t, 2026-12-24, 2026-12-24 09:30:00+00
    #[default]
    Postgres,
    /// Write values as Debezium does: true, a date as days since 1970, 2026-12-24T09:30:00.000000Z, and
    /// a bytea in a header as base64
    Debezium,
}

/// A value that is not NULL, in Postgres's text form.
#[derive(Clone, Copy)]
pub(super) struct Value<'a> {
    pub text: &'a [u8],
    pub kind: Kind,
    /// For a timestamp, the number of fractional digits. It is negative if the column does not
    /// declare one.
    pub modifier: i32,
}

impl<'a> Value<'a> {
    /// The value's text, or the decoded bytes of a bytea.
    pub fn bytes(self) -> Result<Cow<'a, [u8]>, Malformed> {
        if self.kind != Kind::Bytes {
            return Ok(self.text.into());
        }
        let digits = self.text.strip_prefix(b"\\x").ok_or(Malformed::NotHex)?;
        let mut bytes = vec![0; digits.len() / 2];
        hex::decode_to_slice(digits, &mut bytes).map_err(|_| Malformed::NotHex)?;
        Ok(bytes.into())
    }

    pub fn as_key(self, spelling: Spelling) -> Result<Cow<'a, [u8]>, Malformed> {
        let own = (spelling == Spelling::Debezium).then(|| self.debezium_text());
        own.flatten().map_or_else(|| self.bytes(), |text| Ok(text.into_bytes().into()))
    }

    pub fn as_header(self, spelling: Spelling) -> Result<Cow<'a, [u8]>, Malformed> {
        match (spelling, self.kind) {
            (Spelling::Debezium, Kind::Bytes) => {
                Ok(BASE64_STANDARD.encode(self.bytes()?).into_bytes().into())
            }
            _ => self.as_key(spelling),
        }
    }

    /// The value as Kafka Connect's JsonConverter writes it.
    pub fn as_json(self) -> Result<Cow<'a, [u8]>, Malformed> {
        let text = self.as_header(Spelling::Debezium)?;
        let is_unquoted = match self.kind {
            Kind::Boolean | Kind::Integer => true,
            Kind::Date | Kind::Timestamp => self.time().is_some(),
            _ => false,
        };
        Ok(if is_unquoted { text } else { quoted(&text).into_bytes().into() })
    }

    /// The JSON value that the column's type suggests. Unlike [`Self::as_json`], it leaves JSON and numbers unquoted,
    /// and keeps the text of a time.
    pub fn as_json_value(self) -> Result<Cow<'a, [u8]>, Malformed> {
        let is_finite = self.text.last().is_some_and(u8::is_ascii_digit);
        match self.kind {
            Kind::Json => Ok(self.text.into()),
            Kind::Decimal if is_finite => Ok(self.text.into()),
            Kind::Date | Kind::Timestamp => Ok(quoted(self.text).into_bytes().into()),
            _ => self.as_json(),
        }
    }

    /// Debezium's spelling of the value, or `None` if Postgres's text is to be used.
    fn debezium_text(self) -> Option<String> {
        let digits = usize::try_from(self.modifier).unwrap_or(6);
        Some(match self.kind {
            Kind::Boolean => (self.text == b"t").to_string(),
            Kind::Date => (self.time()? - DateTime::UNIX_EPOCH.naive_utc()).num_days().to_string(),
            Kind::Timestamp if digits <= 3 => self.time()?.and_utc().timestamp_millis().to_string(),
            Kind::Timestamp => self.time()?.and_utc().timestamp_micros().to_string(),
            Kind::Instant => {
                let full = self.time()?.format("%Y-%m-%dT%H:%M:%S%.6f").to_string();
                let kept = &full[..full.len() - 6usize.saturating_sub(digits)];
                format!("{}Z", kept.trim_end_matches('.'))
            }
            _ => return None,
        })
    }

    /// The value as a time in UTC. It is `None` for infinity, and for a year before 1 or after
    /// 9999.
    fn time(self) -> Option<NaiveDateTime> {
        let text = str::from_utf8(self.text).ok()?;
        match self.kind {
            Kind::Date => NaiveDate::parse_from_str(text, "%Y-%m-%d").ok().map(Into::into),
            _ => {
                NaiveDateTime::parse_from_str(text.trim_end_matches("+00"), "%Y-%m-%d %H:%M:%S%.f")
                    .ok()
            }
        }
    }

    /// The value in milliseconds since 1970.
    pub fn millis(self, reading: TimeReading) -> Option<i64> {
        match self.kind {
            Kind::Integer | Kind::Decimal => {
                reading.number_to_millis(str::from_utf8(self.text).ok()?)
            }
            Kind::Date | Kind::Timestamp => reading.local_to_millis(self.time()?),
            _ => Some(self.time()?.and_utc().timestamp_millis()),
        }
    }

    /// The value as a time in UTC, with the microseconds of a timestamp. It is `None` if the value is no time.
    pub fn rfc3339(self, reading: TimeReading) -> Option<String> {
        let millis = self.kind.can_be_time().then(|| self.millis(reading))??;
        let rest = self.time().map_or(0, |time| time.nanosecond() % 1_000_000);
        let time = DateTime::from_timestamp_millis(millis)? + TimeDelta::nanoseconds(rest.into());
        Some(time.to_rfc3339_opts(SecondsFormat::AutoSi, true))
    }

    pub fn number<T: std::str::FromStr>(self) -> Option<T> {
        str::from_utf8(self.text).ok()?.parse().ok()
    }

    /// Whether Debezium would call the value empty: it has only spaces and control characters.
    pub fn is_empty(self) -> bool {
        self.text.iter().all(|&byte| byte <= b' ')
    }
}
