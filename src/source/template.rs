//! A template for a topic's name, made of text and columns, such as `orders.{event_type}`.

use std::fmt;
use std::str::FromStr;

use super::layout_column::LayoutColumn;
use crate::model::name::Name;

/// An empty template means that the topic comes from Watermill's envelope.
#[derive(Clone, Debug, Default)]
pub struct Template(pub(super) Vec<Part<LayoutColumn>>);

#[derive(Clone, Debug)]
pub(super) enum Part<C> {
    Text(String),
    Column(C),
}

impl Template {
    pub fn column(name: Name) -> Self {
        Self(vec![Part::Column(LayoutColumn::required(name, "--topic-column or --topic-template"))])
    }

    /// The topic, if no column is part of it.
    pub fn fixed(&self) -> Option<String> {
        match &self.0[..] {
            [Part::Text(name)] => Some(name.clone()),
            _ => None,
        }
    }

    pub(super) fn columns(&self) -> impl Iterator<Item = &LayoutColumn> {
        self.0.iter().filter_map(|part| match part {
            Part::Column(column) => Some(column),
            Part::Text(_) => None,
        })
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|part| match part {
            Part::Text(text) => f.write_str(text),
            Part::Column(column) => write!(f, "{{{}}}", column.name.text),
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
            parts.push(Part::Column(LayoutColumn::required(column.parse()?, "--topic-template")));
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
