//! Says which moment a column's value stands for, where its type leaves that open: a number has no
//! unit, and a date or a plain timestamp has no time zone.

use std::ops::Range;
use std::str::FromStr;

use chrono::{NaiveDateTime, Offset, TimeDelta, TimeZone as _};
use chrono_tz::{TZ_VARIANTS, Tz};

/// What the user has said about such columns, with `--time-unit` and `--time-zone`.
#[derive(Clone, Copy, Debug, Default)]
pub struct TimeReading {
    pub unit: Option<TimeUnit>,
    pub zone: Option<TimeZone>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum TimeUnit {
    Seconds,
    Milliseconds,
    Microseconds,
    Nanoseconds,
}

/// The numbers that are recognised as times. Each range covers the years from 1973 to 2286, so no
/// number is in two of them. Nanoseconds begin only in 1992, which keeps .NET's ticks out.
pub(super) const RECOGNISED: [(TimeUnit, Range<u64>); 4] = [
    (TimeUnit::Milliseconds, 10u64.pow(11)..10u64.pow(13)),
    (TimeUnit::Seconds, 10u64.pow(8)..10u64.pow(10)),
    (TimeUnit::Microseconds, 10u64.pow(14)..10u64.pow(16)),
    (TimeUnit::Nanoseconds, 7 * 10u64.pow(17)..10u64.pow(19)),
];

/// The start of the year 10000, in seconds since 1970.
pub(super) const END_OF_TIME: u64 = 253_402_300_800;

impl TimeUnit {
    pub(super) fn per_second(self) -> u64 {
        match self {
            Self::Seconds => 1,
            Self::Milliseconds => 1_000,
            Self::Microseconds => 1_000_000,
            Self::Nanoseconds => 1_000_000_000,
        }
    }
}

/// A zone of the IANA database.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeZone(Tz);

impl TimeZone {
    pub fn name(self) -> &'static str {
        self.0.name()
    }
}

impl FromStr for TimeZone {
    type Err = &'static str;

    /// A name such as `CET` is refused, because Postgres would read it as a fixed offset.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let zone = TZ_VARIANTS.iter().find(|zone| zone.name().eq_ignore_ascii_case(text.trim()));
        (zone.filter(|&&zone| zone == Tz::UTC || zone.name().contains('/')).copied().map(Self))
            .ok_or("write UTC, or a zone's full name such as America/Los_Angeles")
    }
}

impl TimeReading {
    /// Converts a number, as Postgres prints it, to milliseconds since 1970. A number whose unit is
    /// neither given nor recognised is taken to be in Kafka's own unit, which is milliseconds.
    pub(super) fn number_to_millis(self, text: &str) -> Option<i64> {
        let (whole, fraction) = match text.parse::<u64>() {
            Ok(whole) => (whole, 0.0),
            Err(_) => {
                let number = text.parse::<f64>().ok().filter(|n| (0.0..1e19).contains(n))?;
                (number as u64, number.fract())
            }
        };
        let recognised = || RECOGNISED.iter().find(|(_, sizes)| sizes.contains(&whole));
        let unit = self.unit.or_else(|| recognised().map(|&(unit, _)| unit));
        let millis = match unit.unwrap_or(TimeUnit::Milliseconds) {
            // A float cannot hold most fractions exactly, so it is first rounded to microseconds.
            TimeUnit::Seconds => {
                whole.saturating_mul(1_000).saturating_add((fraction * 1e6).round() as u64 / 1_000)
            }
            TimeUnit::Milliseconds => whole,
            TimeUnit::Microseconds => whole / 1_000,
            TimeUnit::Nanoseconds => whole / 1_000_000,
        };
        (millis < END_OF_TIME * 1_000).then_some(millis as i64)
    }

    /// Converts a time that has no zone to milliseconds since 1970. It is in UTC unless a zone is
    /// given. As in Postgres, a time that the clocks showed twice is the later one, and a time that
    /// they skipped has the offset from before the change.
    pub(super) fn local_to_millis(self, time: NaiveDateTime) -> Option<i64> {
        let as_utc = time.and_utc().timestamp_millis();
        let Some(TimeZone(zone)) = self.zone else { return Some(as_utc) };
        let offset = match zone.offset_from_local_datetime(&time).latest() {
            Some(offset) => offset,
            None => zone.offset_from_utc_datetime(&time.checked_sub_signed(TimeDelta::days(1))?),
        };
        Some(as_utc - i64::from(offset.fix().local_minus_utc()) * 1_000)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_numbers_unit_is_recognised_from_its_size() {
        let millis = |text| TimeReading::default().number_to_millis(text);
        for text in [
            "1767225600.123",
            "1767225600123",
            "1767225600123.9",
            "1767225600123999",
            "1.767225600123e+15",
            "1767225600123999999",
        ] {
            assert_eq!(millis(text), Some(1_767_225_600_123), "{text}");
        }
        assert_eq!(millis("1767225600"), Some(1_767_225_600_000));
        assert_eq!(millis("86400000"), Some(86_400_000));
        for text in ["-1", "NaN", "Infinity", "1e400", "639028224000000000"] {
            assert_eq!(millis(text), None, "{text}");
        }
        let given = TimeReading { unit: Some(TimeUnit::Milliseconds), zone: None };
        assert_eq!(given.number_to_millis("1767225600"), Some(1_767_225_600));
    }

    #[test]
    fn a_time_at_a_change_of_the_clocks_is_read_as_postgres_reads_it() {
        let reading = TimeReading { unit: None, zone: "america/new_york".parse().ok() };
        let millis =
            |reading: TimeReading, text: &str| reading.local_to_millis(text.parse().unwrap());
        for (local, utc) in [
            ("2018-03-11T02:30:00", "2018-03-11T07:30:00"),
            ("2018-11-04T01:30:00", "2018-11-04T06:30:00"),
        ] {
            assert_eq!(millis(reading, local), millis(TimeReading::default(), utc), "{local}");
        }
    }
}
