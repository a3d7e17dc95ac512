//! Finds the layout's columns whose type rules out their part in the record, so that they are
//! refused before any event is sent.

use postgres_protocol::escape::escape_identifier;

use super::layout_column::LayoutColumn;
use crate::model::advice::Step;
use crate::model::column_type::Kind;
use crate::model::error::Error;
use crate::model::table::{Table, TableColumn};

/// What a column gives to the record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Topic,
    Payload,
    Envelope,
    /// A template takes something from inside it.
    Json,
    Headers,
    Partition,
    Timestamp,
    /// A key, an id, a version or one header. Any text will do for these.
    Other,
}

impl Role {
    /// If no value of the column can serve, says what the column would have to be.
    fn unmet_need(self, TableColumn { kind, category, .. }: &TableColumn) -> Option<&'static str> {
        let holds_text = *category == STRING || *kind == Kind::Json;
        let (fits, need) = match self {
            Self::Topic => (
                !matches!(kind, Kind::Bytes | Kind::Timestamp | Kind::Instant)
                    && ![ARRAY, COMPOSITE].contains(category),
                "a type that can name a topic",
            ),
            Self::Envelope | Self::Json => {
                (holds_text || *kind == Kind::Bytes, "JSON, text or bytea")
            }
            Self::Headers => (
                holds_text || matches!(kind, Kind::Bytes | Kind::Hstore),
                "JSON, text, bytea or hstore",
            ),
            Self::Partition => (
                holds_text || [NUMBER, ENUM].contains(category),
                "a number, or text that holds one",
            ),
            Self::Timestamp => (kind.can_be_time(), "a timestamp, a date or a number"),
            Self::Payload | Self::Other => return None,
        };
        (!fits).then_some(need)
    }
}

// These are values of `pg_type.typcategory`.
const ARRAY: char = 'A';
const COMPOSITE: char = 'C';
const ENUM: char = 'E';
const NUMBER: char = 'N';
const STRING: char = 'S';

pub(super) fn wrong_type(table: &Table, wanted: &LayoutColumn, role: Role) -> Option<Error> {
    let LayoutColumn { name, flag, .. } = wanted;
    let (_, column) = table.column(name)?;
    let has_type = format!("column {name} of {table} is of type {}", column.type_name);
    let another = format!("name another column with {flag}");
    if column.kind == Kind::Reference {
        let error = Error::fatal(format!("{has_type}, whose values mean nothing outside Postgres"));
        return Some(match column.category {
            NUMBER => large_objects(error, table, column, role).or(another),
            _ => error.next(another),
        });
    }
    let error = Error::fatal(format!("{has_type}, which is not {}", role.unmet_need(column)?));
    Some(match role {
        Role::Headers | Role::Partition | Role::Timestamp => {
            error.next(Step::again().with(flag, "").lead_in("to do without it")).or(another)
        }
        _ => error.next(another),
    })
}

/// Adds the advice for a column of type `oid`.
fn large_objects(error: Error, table: &Table, column: &TableColumn, role: Role) -> Error {
    let name = escape_identifier(&column.name);
    let change_to = |sql_type: &str| {
        Step::sql(format!("ALTER TABLE {table} ALTER COLUMN {name} TYPE {sql_type}"))
    };
    let contents = match role {
        Role::Payload | Role::Envelope => format!("bytea USING lo_get({name})"),
        _ => format!("text USING convert_from(lo_get({name}), 'UTF8')"),
    };
    error
        .note("Hibernate's @Lob makes such a column. The row holds only the number of a large object, and Postgres does not stream the object itself.")
        .note("Change the application to keep the value in the row, by removing @Lob. The statement below locks the table while it rewrites it.")
        .next(change_to(&contents).lead_in("as the table's owner"))
        .then(Step::again())
        .or(change_to("bigint").lead_in("if consumers need the numbers themselves"))
        .then(Step::again())
}

/// The error for rows in the stream that were written before the column's type was corrected.
pub(super) fn references_in_stream(
    table: &Table,
    LayoutColumn { name, .. }: &LayoutColumn,
) -> Error {
    Error::fatal(format!(
        "rows were written to {table} while column {name} held references, such as the numbers of large objects"
    ))
    .note("The stream has only those references, so the rows must be sent from the table.")
    .note("recover needs --force, because a change of type looks like a TRUNCATE. The event of any row that was really deleted is lost.")
    .next(Step::walpost("recover --force"))
    .then(Step::again())
    .into_gap()
}

/// The error for a table that has lost its key column.
pub fn dropped_key(table: &Table, LayoutColumn { name, flag, .. }: &LayoutColumn) -> Error {
    // `recover` would otherwise refuse the new flag, as one that the last leader did not have.
    let again = || Step::again().flag("--other-layout");
    Error::fatal(format!("column {name} of {table} has been dropped"))
        .note("It held the key. Without a key, events have no order in Kafka.")
        .next(again().with_variable(flag, "KEY_COLUMN", "the column that holds the key now"))
        .or(again().with(flag, "").lead_in("to go on without keys"))
}
