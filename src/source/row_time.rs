//! Builds the SQL for when a row was written, whatever the type of its time column.
//!
//! A row's time is not always one moment. A date stands for a whole day. A value with no zone is in
//! UTC if Rails or Prisma wrote it, and in the server's zone if `DEFAULT now()` did, and unless
//! `--time-zone` says which, walpost allows for both. So there is an earliest and a latest time, and
//! each caller takes the one that is safe for its purpose.

use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::time_reading::{END_OF_TIME, RECOGNISED, TimeReading, TimeUnit};
use crate::model::column_type::Kind;
use crate::model::table::TableColumn;

const HOUR: i64 = 3_600_000;

/// Each expression is a `timestamptz`. It is NULL if the value is NULL or is no time, and no value
/// makes it fail.
#[derive(Clone)]
pub struct RowTime {
    /// The column's name, quoted.
    column: String,
    kind: Kind,
    reading: TimeReading,
    /// The zones that a value with no zone may be in.
    zones: Vec<String>,
}

impl RowTime {
    /// `session_zone` is the `TimeZone` of a new session, before walpost changes it.
    pub fn new(column: &TableColumn, reading: TimeReading, session_zone: &str) -> Self {
        let zones = match reading.zone {
            Some(zone) => vec![zone.name().into()],
            None if ["UTC", "Etc/UTC", "GMT"].contains(&session_zone) => vec!["UTC".into()],
            None => vec!["UTC".into(), session_zone.into()],
        };
        Self { column: escape_identifier(&column.name), kind: column.kind, reading, zones }
    }

    /// The row was not written before this time.
    pub fn earliest(&self) -> String {
        self.bound("least", "")
    }

    /// The row was not written after this time.
    pub fn latest(&self) -> String {
        self.bound("greatest", " + time '23:59:59.999999'")
    }

    /// The same time as it is in each of two zones, if it is unknown which of them is meant.
    pub fn alternatives(&self) -> Option<[Self; 2]> {
        let zones = <&[String; 2]>::try_from(&self.zones[..]).ok()?;
        let in_zone = |zone: &String| Self { zones: vec![zone.clone()], ..self.clone() };
        self.kind.lacks_zone().then(|| zones.each_ref().map(in_zone))
    }

    /// The column's name in SQL, if it holds numbers whose unit has to be recognised.
    pub fn column_without_unit(&self) -> Option<&str> {
        let is_number = matches!(self.kind, Kind::Integer | Kind::Decimal);
        (is_number && self.reading.unit.is_none()).then_some(&self.column)
    }

    /// How many milliseconds before [`Self::earliest`] a search for the row's record should begin.
    /// The application may keep time in a zone of its own, which is at most 14 hours ahead of UTC.
    /// Even in a known zone, the clocks show one hour of the year twice.
    pub fn search_margin(&self) -> i64 {
        match self.reading.zone {
            _ if !self.kind.lacks_zone() => 0,
            Some(_) => HOUR,
            None => 14 * HOUR,
        }
    }

    /// `choose` is the SQL function that picks among the zones. `time_of_day` is added to a date.
    fn bound(&self, choose: &str, time_of_day: &str) -> String {
        let column = &self.column;
        let local = match self.kind {
            Kind::Integer | Kind::Decimal => return self.number_as_time(),
            Kind::Timestamp => column.clone(),
            Kind::Date => format!("({column}{time_of_day})::timestamp"),
            _ => return column.clone(),
        };
        let in_zone = |zone: &String| format!("{local} AT TIME ZONE {}", escape_literal(zone));
        let times = self.zones.iter().map(in_zone).collect::<Vec<_>>().join(", ");
        format!(
            "(CASE WHEN {column} BETWEEN '0001-01-01' AND '9999-12-31' THEN {choose}({times})
                   WHEN {column} < '0001-01-01' THEN '-infinity' WHEN {column} IS NOT NULL THEN 'infinity' END)"
        )
    }

    fn number_as_time(&self) -> String {
        let column = &self.column;
        let case = |unit: TimeUnit, start: u128, end: u128| {
            let per_second = unit.per_second();
            format!(
                "WHEN {column} >= {start} AND {column} < {end} THEN to_timestamp({column}::float8 / {per_second})"
            )
        };
        let cases = match self.reading.unit {
            Some(unit) => case(unit, 1, u128::from(END_OF_TIME) * u128::from(unit.per_second())),
            None => RECOGNISED
                .map(|(unit, sizes)| case(unit, sizes.start.into(), sizes.end.into()))
                .join(" "),
        };
        format!("(CASE {cases} END)")
    }
}
