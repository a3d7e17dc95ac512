//! Finds the columns that say when a row was written and in which order. Rows that are read back
//! from the table need them, because a table does not keep the commit order.

use postgres_protocol::escape::escape_identifier;

use super::layout::Layout;
use super::row_time::RowTime;
use super::time_reading::TimeReading;
use crate::model::column_type::Kind;
use crate::model::error::{Error, Result};
use crate::model::name::Name;
use crate::model::table::{Table, TableColumn};

/// SQL for how many transactions ago a row was written, modulo 2^32. Plain `age` turns negative
/// after 2^31.
pub const XMIN_AGE: &str = "(age(xmin)::bigint & 4294967295)";

pub struct OrderColumns<'a> {
    table: &'a Table,
    has_version: bool,
    reading: TimeReading,
    time: Option<&'a TableColumn>,
    order: Option<&'a TableColumn>,
}

impl<'a> OrderColumns<'a> {
    pub fn find(layout: &Layout, table: &'a Table) -> Result<Self> {
        let fitting = |name: &Name, fits: fn(Kind) -> bool| {
            table.column(name).map(|(_, column)| column).filter(|column| fits(column.kind))
        };
        let named = |name: &Name, fits, what: &str, flag: &str| {
            let why = match table.column(name) {
                Some(_) => {
                    "The column of that name has another type than a timestamp, a date or a number."
                        .into()
                }
                None => table.list_of_columns(),
            };
            fitting(name, fits).ok_or_else(|| {
                Error::usage(format!("table {table} has no {what} column {name}"))
                    .note(why)
                    .next(format!("name the right one with {flag}"))
            })
        };
        let time = match &layout.time {
            Some(name) => Some(named(name, Kind::can_be_time, "timestamp", "--time-column")?),
            None => fitting(&Name::exact("created_at"), Kind::can_be_time),
        };
        let order = match &layout.order {
            Some(name) => {
                Some(named(name, Kind::can_be_time, "number or timestamp", "--order-column")?)
            }
            None => ["id", "offset"]
                .into_iter()
                .find_map(|name| fitting(&Name::exact(name), |kind| kind == Kind::Integer)),
        };
        let has_version = layout.version.iter().any(|column| table.column(&column.name).is_some());
        Ok(Self { table, has_version, reading: layout.style.time, time, order })
    }

    /// When a row was written. `session_zone` is the `TimeZone` of a new session.
    pub fn time(&self, session_zone: &str) -> Option<RowTime> {
        self.time.map(|column| RowTime::new(column, self.reading, session_zone))
    }

    /// SQL for the order column, if it is an integer.
    pub fn number(&self) -> Option<String> {
        self.order
            .filter(|column| column.kind == Kind::Integer)
            .map(|column| escape_identifier(&column.name))
    }

    /// SQL for a number that rises from row to row.
    pub fn sequence(&self) -> String {
        match self.order.or(self.time).map(|column| (escape_identifier(&column.name), column.kind))
        {
            Some((name, Kind::Integer)) => name,
            // A fraction counts, as long as the number is small enough to be scaled within a bigint.
            Some((name, Kind::Decimal)) => format!(
                "CASE WHEN abs({name}) < 4e12 THEN ({name} * 1000000)::bigint
                      WHEN {name} BETWEEN 0 AND 5e18 THEN 4000000000000000000 + {name}::bigint END"
            ),
            Some((name, Kind::Date)) => {
                format!("CASE WHEN isfinite({name}) THEN {name} - date '1970-01-01' END")
            }
            Some((name, _)) => format!(
                "CASE WHEN isfinite({name}) THEN (extract(epoch FROM {name}) * 1000000)::bigint END"
            ),
            None => format!("-{XMIN_AGE}"),
        }
    }

    /// SQL that puts the newest rows first.
    pub fn newest_first(&self) -> String {
        let table = escape_identifier(&self.table.name);
        match self.order.or(self.time).map(|column| escape_identifier(&column.name)) {
            Some(name) => format!("{table}.{name} DESC NULLS LAST, ctid DESC"),
            None => format!("{XMIN_AGE}, ctid DESC"),
        }
    }

    /// Explains the consequences if no column says when a row was written.
    pub fn no_time_warning(&self) -> Option<Error> {
        self.time.is_none().then(|| {
            Error::usage(format!(
                "table {} has no timestamp column \"created_at\", so rows cannot be chosen by time, \
                 and where Kafka has expired any record, no event can be proved missing",
                self.table
            ))
            .next("name the one that says when a row was written with --time-column")
        })
    }

    /// Explains the consequences if no column says which of a key's rows came first.
    pub fn no_order_warning(&self) -> Option<Error> {
        let by = match self.time {
            Some(column) => format!("column {:?}", column.name),
            None => "transaction id, which an update changes".into(),
        };
        (self.order.is_none() && !self.has_version).then(|| {
            Error::usage(format!(
                "table {} has no version and no integer column \"id\" or \"offset\", so rows sent from it \
                 go by {by}, and that can differ from commit order",
                self.table
            ))
            .next("name a column that rises from row to row with --order-column")
        })
    }
}
