//! Fills a template in for one row.

use std::borrow::Cow;

use super::json::{Json, quoted};
use super::pgoutput::Malformed;
use super::row::{Field, Row};
use super::template::{Part, RowValue, Template};
use super::value::{Spelling, Value};

/// A template for the rows of one relation.
#[derive(Debug, Default)]
pub(super) struct BoundTemplate {
    parts: Vec<BoundPart>,
    is_json: bool,
}

#[derive(Debug)]
enum BoundPart {
    Text(String),
    Topic,
    /// The field is `None` if the relation's rows were written without the column.
    Value(RowValue, Option<Field>),
}

/// How the values of columns are written.
#[derive(Clone, Copy)]
pub(super) enum Wording {
    /// As Postgres prints them, for a name.
    Plain,
    Spelt(Spelling),
}

/// Why a template could not be filled in.
pub(super) enum Unfilled<'t> {
    Null(&'t RowValue),
    NotJson(&'t RowValue),
    Malformed(Malformed),
}

impl BoundTemplate {
    pub fn new<E>(
        template: &Template,
        (schema, table): (&str, &str),
        find: impl Fn(&RowValue) -> Result<Option<Field>, E>,
    ) -> Result<Self, E> {
        let is_json = template.is_json();
        let name = |name: &str| if is_json { quoted(name.as_bytes()) } else { name.into() };
        let bind = |part: &Part| {
            Ok(match part {
                Part::Text(text) => BoundPart::Text(text.clone()),
                Part::Schema => BoundPart::Text(name(schema)),
                Part::Table => BoundPart::Text(name(table)),
                Part::Topic => BoundPart::Topic,
                Part::Value(value) => BoundPart::Value(value.clone(), find(value)?),
            })
        };
        Ok(Self { parts: template.0.iter().map(bind).collect::<Result<_, E>>()?, is_json })
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn is_json(&self) -> bool {
        self.is_json
    }

    pub fn fields(&self) -> impl Iterator<Item = Field> {
        self.parts.iter().filter_map(|part| match part {
            BoundPart::Value(_, field) => *field,
            _ => None,
        })
    }

    /// Gives the result to `push`, piece by piece. It stops at a value that the row lacks.
    pub fn fill(
        &self,
        row: Row<'_>,
        topic: &str,
        wording: Wording,
        mut push: impl FnMut(&[u8]),
    ) -> Result<(), Unfilled<'_>> {
        for part in &self.parts {
            match part {
                BoundPart::Text(text) => push(text.as_bytes()),
                BoundPart::Topic if self.is_json => push(quoted(topic.as_bytes()).as_bytes()),
                BoundPart::Topic => push(topic.as_bytes()),
                BoundPart::Value(wanted, field) => {
                    match self.text(wanted, row.get(*field), wording)? {
                        Some(text) => push(&text),
                        None if self.is_json && wanted.is_optional => push(b"null"),
                        None => return Err(Unfilled::Null(wanted)),
                    }
                }
            }
        }
        Ok(())
    }

    fn text<'t, 'r>(
        &self,
        wanted: &'t RowValue,
        value: Option<Value<'r>>,
        wording: Wording,
    ) -> Result<Option<Cow<'r, [u8]>>, Unfilled<'t>> {
        let Some(value) = value else { return Ok(None) };
        if wanted.path.is_empty() {
            return Ok(Some(match wording {
                _ if self.is_json => value.as_json_value()?,
                Wording::Plain => value.text.into(),
                Wording::Spelt(spelling) => value.as_header(spelling)?,
            }));
        }
        let bytes = value.bytes()?;
        let json = Json::parse(&bytes).map_err(|_| Unfilled::NotJson(wanted))?;
        let member = wanted.path.iter().try_fold(json, |json, name| json.child(name));
        let Some(member) = member.filter(|member| !member.is_null()) else { return Ok(None) };
        let text = if self.is_json { Ok(member.text().into()) } else { member.unquoted() };
        Ok(Some(text.map_err(|_| Unfilled::NotJson(wanted))?.into_owned().into_bytes().into()))
    }
}

impl Unfilled<'_> {
    /// The reason for an event's defect. It is `None` if the value that the row lacks is optional.
    pub fn into_reason(self) -> Result<Option<String>, Malformed> {
        Ok(Some(match self {
            Self::Malformed(malformed) => return Err(malformed),
            Self::Null(value) if value.is_optional => return Ok(None),
            Self::Null(value) if value.path.is_empty() => format!("{value} is NULL"),
            Self::Null(value) => format!("{value} is missing or null"),
            Self::NotJson(value) => format!("the column of {value} does not hold valid JSON"),
        }))
    }
}

impl From<Malformed> for Unfilled<'_> {
    fn from(malformed: Malformed) -> Self {
        Self::Malformed(malformed)
    }
}
