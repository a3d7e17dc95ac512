//! Which column gives which part of the record.

use std::str::FromStr;

use super::table::Table;
use crate::error::{Error, Result};
use crate::name::Name;

#[derive(Clone, Debug)]
pub struct Layout {
    pub topic: Template,
    pub payload: Source,
    pub id: Option<Source>,
    pub key: Option<Source>,
    pub headers: Option<Source>,
    pub version: Option<Source>,
    pub header_columns: Vec<HeaderColumn>,
}

/// A column that the layout reads.
#[derive(Clone, Debug)]
pub struct Source {
    pub column: Name,
    /// The flag that names it, for advice.
    pub flag: &'static str,
    /// Whether a table may lack it.
    pub optional: bool,
}

impl Source {
    pub fn required(column: Name, flag: &'static str) -> Self {
        Self { column, flag, optional: false }
    }
}

impl Layout {
    pub fn native() -> Self {
        let optional =
            |name, flag| Some(Source { column: Name::exact(name), flag, optional: true });
        Self {
            topic: Template::column(Name::exact("topic")),
            payload: Source::required(Name::exact("payload"), "--payload-column"),
            id: optional("event_id", "--event-id-column"),
            key: optional("key", "--key-column"),
            headers: optional("headers", "--headers-column"),
            version: optional("aggregate_version", "--version-column"),
            header_columns: Vec::new(),
        }
    }

    pub(super) fn sources(&self) -> impl Iterator<Item = &Source> {
        let optional = [&self.id, &self.key, &self.headers, &self.version];
        (self.topic.sources().chain([&self.payload]))
            .chain(optional.into_iter().flatten())
            .chain(self.header_columns.iter().map(|header| &header.source))
    }

    /// Flags that give this layout, in ASCII. It leaves out what is as in the native one.
    pub fn flags(&self) -> String {
        let native = Self::native().settings();
        let own = self.settings().into_iter().filter(|setting| !native.contains(setting));
        let flags: Vec<_> =
            own.map(|(flag, value)| format!("{flag} '{}'", value.escape_default())).collect();
        if flags.is_empty() { "--layout native".into() } else { flags.join(" ") }
    }

    fn settings(&self) -> Vec<(&'static str, String)> {
        let column = |source: Option<&Source>| {
            source.map(|source| source.column.text.clone()).unwrap_or_default()
        };
        let part = |part: &Part<Source>| match part {
            Part::Text(text) => text.clone(),
            Part::Column(source) => format!("{{{}}}", source.column.text),
        };
        let mut settings = vec![
            ("--topic-template", self.topic.0.iter().map(part).collect()),
            ("--payload-column", column(Some(&self.payload))),
            ("--event-id-column", column(self.id.as_ref())),
            ("--key-column", column(self.key.as_ref())),
            ("--headers-column", column(self.headers.as_ref())),
            ("--version-column", column(self.version.as_ref())),
        ];
        let header = |header: &HeaderColumn| {
            ("--header", format!("{}={}", header.name, header.source.column.text))
        };
        settings.extend(self.header_columns.iter().map(header));
        settings
    }

    pub fn absent_columns(&self, table: &Table) -> Vec<&str> {
        let absent = self.sources().filter(|source| table.column(&source.column).is_none());
        absent.map(|source| source.column.text.as_str()).collect()
    }

    /// Checks that the table has, and publishes, the columns that the layout reads.
    pub fn check(&self, table: &Table) -> Result<()> {
        self.faults(table).next().map_or(Ok(()), Err)
    }

    /// The part of [`Self::check`] that holds while streaming, when a column may have been renamed.
    pub fn check_published(&self, table: &Table) -> Result<()> {
        self.unpublished(table).next().map_or(Ok(()), Err)
    }

    pub fn faults(&self, table: &Table) -> impl Iterator<Item = Error> {
        let missing = self
            .sources()
            .filter(|source| !source.optional && table.column(&source.column).is_none());
        let fault = move |Source { column, flag, .. }: &Source| {
            let names: Vec<_> = table.column_names().collect();
            Error::fatal(format!("table {table} has no column {column}"))
                .note(format!("Its columns are: {}.", names.join(", ")))
                .next(format!("name the right one with {flag}"))
        };
        missing.map(fault).chain(self.unpublished(table))
    }

    fn unpublished(&self, table: &Table) -> impl Iterator<Item = Error> {
        let left_out = self.sources().filter(|source| {
            table.column(&source.column).is_some_and(|(_, found)| !found.published)
        });
        left_out.map(move |Source { column, flag, .. }| {
            Error::fatal(format!("column {column} of {table} is not published"))
                .note("It is generated, or left out of the publication's column list.")
                .next(format!("publish it, or name another with {flag}"))
        })
    }
}

/// `--header NAME=COLUMN`.
#[derive(Clone, Debug)]
pub struct HeaderColumn {
    pub name: String,
    pub source: Source,
}

impl FromStr for HeaderColumn {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once('=') {
            Some((name, column)) if !name.trim().is_empty() => Ok(Self {
                name: name.trim().into(),
                source: Source::required(column.parse()?, "--header"),
            }),
            _ => Err("write NAME=COLUMN, such as type=event_type".into()),
        }
    }
}

/// A topic name made of text and columns, such as `orders.{event_type}`.
#[derive(Clone, Debug)]
pub struct Template(pub(super) Vec<Part<Source>>);

#[derive(Clone, Debug)]
pub(super) enum Part<C> {
    Text(String),
    Column(C),
}

impl Template {
    pub fn column(name: Name) -> Self {
        Self(vec![Part::Column(Source::required(name, "--topic-column or --topic-template"))])
    }

    /// The topic, if no column is part of it.
    pub fn fixed(&self) -> Option<String> {
        match &self.0[..] {
            [Part::Text(name)] => Some(name.clone()),
            _ => None,
        }
    }

    fn sources(&self) -> impl Iterator<Item = &Source> {
        self.0.iter().filter_map(|part| match part {
            Part::Column(source) => Some(source),
            Part::Text(_) => None,
        })
    }
}

impl FromStr for Template {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = Vec::new();
        let mut example = String::new();
        let mut rest = text.trim();
        while let Some((before, after)) = rest.split_once('{') {
            let (column, after) = after.split_once('}').ok_or("a { is not closed")?;
            parts.push(Part::Text(before.into()));
            parts.push(Part::Column(Source::required(column.parse()?, "--topic-template")));
            example.extend([before, "x"]);
            rest = after;
        }
        parts.push(Part::Text(rest.into()));
        if !is_legal_topic(&(example + rest)) {
            return Err(
                "a topic name has 1 to 249 letters, digits, dots, dashes and underscores; \
                        a column goes in braces, as in orders.{event_type}"
                    .into(),
            );
        }
        Ok(Self(parts))
    }
}

pub fn is_legal_topic(name: &str) -> bool {
    let legal = |b: u8| b.is_ascii_alphanumeric() || matches!(b, b'.' | b'_' | b'-');
    (1..=249).contains(&name.len()) && name.bytes().all(legal) && name != "." && name != ".."
}
