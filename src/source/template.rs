//! The one small language in which flags describe a topic, a key, a header or a subject, such as
//! `{@schema}.orders.{payload->customer->tier}`. This file parses it, and `filling` fills it in for a row.

use std::fmt;
use std::str::FromStr;

use super::layout_column::LayoutColumn;
use crate::model::header;
use crate::model::name::Name;

/// An empty template for the topic means that the topic comes from Watermill's envelope.
#[derive(Clone, Debug, Default)]
pub struct Template(pub(super) Vec<Part>);

#[derive(Clone, Debug)]
pub(super) enum Part {
    Text(String),
    Value(RowValue),
    Schema,
    Table,
    Topic,
}

/// A column, or something inside a JSON column.
#[derive(Clone, Debug)]
pub(super) struct RowValue {
    pub column: LayoutColumn,
    /// The names of members and the indexes of items, from the outside in.
    pub path: Vec<String>,
    /// If the row lacks the value, the whole key or header is null, and the event is not poison.
    pub is_optional: bool,
}

impl Template {
    pub fn column(name: Name) -> Self {
        let column = LayoutColumn::required(name, "--topic-column or --topic-template");
        Self(vec![Part::Value(RowValue { column, path: Vec::new(), is_optional: false })])
    }

    pub fn for_key(text: &str) -> Result<Self, String> {
        match text.trim() {
            "" => Err("it is empty; to send no key, give --key-column ''".into()),
            text => Self::parse(text, "--key-template"),
        }
    }

    /// Parses a template that gives the name of a subject, or of a Protobuf message.
    pub fn for_schema(text: &str, flag: &'static str) -> Result<Self, String> {
        let template = Self::parse(text.trim(), flag)?;
        match is_legal_subject(&template.example()) && !template.has_optional_value() {
            true => Ok(template),
            false => {
                Err("a name has 1 to 255 bytes, with no braces, and no part is optional".into())
            }
        }
    }

    fn parse(mut rest: &str, flag: &'static str) -> Result<Self, String> {
        let (mut parts, mut text) = (Vec::new(), String::new());
        while let Some(at) = rest.find(['{', '}']) {
            let (before, brace, after) = (&rest[..at], &rest[at..=at], &rest[at + 1..]);
            text.push_str(before);
            if let Some(after) = after.strip_prefix(brace) {
                text.push_str(brace);
                rest = after;
            } else if brace == "}" {
                return Err("a } closes nothing; write }} for the character itself".into());
            } else {
                let end = find_unquoted(after, "}")
                    .ok_or("a { is not closed; write {{ for the character itself")?;
                parts.push(Part::Text(std::mem::take(&mut text)));
                parts.push(Part::placeholder(after[..end].trim(), flag)?);
                rest = &after[end + 1..];
            }
        }
        parts.push(Part::Text(text + rest));
        let template = Self(parts);
        let is_valid = |json: &str| serde_json::from_str::<serde_json::Value>(json).is_ok();
        if template.is_json() && !is_valid(&template.example_with("\"x\"")) {
            return Err("a template that begins with {{ must give a JSON object; put no quotes \
                        around its values, as in {{\"id\": {order_id}}}"
                .into());
        }
        Ok(template)
    }

    /// Whether it gives a JSON object, in which each placeholder stands for a JSON value.
    pub(super) fn is_json(&self) -> bool {
        matches!(self.0.first(), Some(Part::Text(text)) if text.starts_with('{'))
    }

    fn example(&self) -> String {
        self.example_with("x")
    }

    fn example_with(&self, value: &str) -> String {
        self.0.iter().map(|part| if let Part::Text(text) = part { text } else { value }).collect()
    }

    /// The whole text, if there is no placeholder.
    pub fn fixed(&self) -> Option<String> {
        match &self.0[..] {
            [Part::Text(name)] => Some(name.clone()),
            _ => None,
        }
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &RowValue> {
        self.0
            .iter()
            .filter_map(|part| if let Part::Value(value) = part { Some(value) } else { None })
    }

    fn has_optional_value(&self) -> bool {
        self.values().any(|value| value.is_optional)
    }

    pub(super) fn names_the_table(&self) -> bool {
        self.0.iter().any(|part| matches!(part, Part::Schema | Part::Table))
    }

    /// Whether it takes more than the topic to fill it in.
    pub(super) fn needs_row(&self) -> bool {
        self.names_the_table() || self.values().next().is_some()
    }
}

impl Part {
    fn placeholder(inside: &str, flag: &'static str) -> Result<Self, String> {
        match inside.to_ascii_lowercase().as_str() {
            "@schema" => Ok(Self::Schema),
            "@table" => Ok(Self::Table),
            "@topic" => Ok(Self::Topic),
            other if other.starts_with('@') => Err("there are {@schema}, {@table} and {@topic}; \
                 a column whose name begins with @ goes in double quotes"
                .into()),
            _ => RowValue::parse(inside, flag).map(Self::Value),
        }
    }
}

impl RowValue {
    /// As in SQL, a member's name may be in single quotes, and an arrow may be `->>`.
    fn parse(text: &str, flag: &'static str) -> Result<Self, String> {
        let (mut rest, mut steps) = (text.strip_suffix('?').unwrap_or(text), Vec::new());
        while let Some(at) = find_unquoted(rest, "->") {
            steps.push(rest[..at].trim());
            rest = rest[at + 2..].strip_prefix('>').unwrap_or(&rest[at + 2..]);
        }
        steps.push(rest.trim());
        let member = |step: &&str| match step.chars().next() {
            None => Err("a member's name is missing after ->"),
            Some(quote @ ('"' | '\'')) => (step[1..].strip_suffix(quote))
                .map(|name| name.replace(&format!("{quote}{quote}"), &quote.to_string()))
                .ok_or("there is text after a closing quote"),
            Some(_) => Ok(step.to_string()),
        };
        Ok(Self {
            column: LayoutColumn::required(steps[0].parse()?, flag),
            path: steps[1..].iter().map(member).collect::<Result<_, _>>()?,
            is_optional: text.ends_with('?'),
        })
    }
}

/// Finds `pattern` outside the quotes with which a name begins.
fn find_unquoted(text: &str, pattern: &str) -> Option<usize> {
    let (mut quote, mut may_open) = (None, true);
    for (at, c) in text.char_indices() {
        match quote {
            Some(open) => quote = Some(open).filter(|&open| open != c),
            None if text[at..].starts_with(pattern) => return Some(at),
            None if may_open && (c == '"' || c == '\'') => quote = Some(c),
            None => may_open = c == '>' || (may_open && c == ' '),
        }
    }
    None
}

/// Writes a column or a member so that it is read back as the same name.
pub fn quoted_in_template(name: &str) -> String {
    let is_plain = !name.is_empty()
        && name.trim() == name
        && !name.starts_with(['@', '"', '\'', '>'])
        && !name.ends_with('?')
        && !name.contains(['{', '}'])
        && !name.contains("->");
    if is_plain { name.into() } else { format!("\"{}\"", name.replace('"', "\"\"")) }
}

impl fmt::Display for RowValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = [&self.column.name.text].into_iter().chain(&self.path);
        let steps: Vec<_> = steps.map(|name| quoted_in_template(name)).collect();
        write!(f, "{{{}{}}}", steps.join("->"), if self.is_optional { "?" } else { "" })
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|part| match part {
            Part::Text(text) => f.write_str(&text.replace('{', "{{").replace('}', "}}")),
            Part::Value(value) => value.fmt(f),
            Part::Schema => f.write_str("{@schema}"),
            Part::Table => f.write_str("{@table}"),
            Part::Topic => f.write_str(TOPIC_PLACEHOLDER),
        })
    }
}

pub(super) const TOPIC_PLACEHOLDER: &str = "{@topic}";

/// Reads the template of a topic.
impl FromStr for Template {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let template = Self::parse(text.trim(), "--topic-template")?;
        if template.has_optional_value() || template.0.iter().any(|it| matches!(it, Part::Topic)) {
            return Err("a topic has no optional part, and cannot be made from {@topic}".into());
        } else if !is_legal_topic(&template.example()) {
            return Err(
                "a topic name has 1 to 249 letters, digits, dots, dashes and underscores; \
                        a column goes in braces, as in orders.{event_type}"
                    .into(),
            );
        }
        Ok(template)
    }
}

/// The value of `--header-template`.
#[derive(Clone, Debug)]
pub struct HeaderTemplate {
    pub name: String,
    pub value: Template,
}

impl FromStr for HeaderTemplate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once('=').map(|(name, value)| (name.trim(), value.trim())) {
            None | Some(("", _)) => Err("write NAME=TEMPLATE, such as tenant={@schema}".into()),
            Some((name, _)) if header::is_reserved(name) => {
                Err("that is the name of one of walpost's headers".into())
            }
            Some((name, value)) => {
                Ok(Self { name: name.into(), value: Template::parse(value, "--header-template")? })
            }
        }
    }
}

pub fn is_legal_topic(name: &str) -> bool {
    let legal = |b: u8| b.is_ascii_alphanumeric() || matches!(b, b'.' | b'_' | b'-');
    (1..=249).contains(&name.len()) && name.bytes().all(legal) && name != "." && name != ".."
}

/// A name of dots alone would be a step in the path of the registry's URL.
pub(super) fn is_legal_subject(name: &str) -> bool {
    let is_illegal = |c: char| c.is_control() || c == '{' || c == '}';
    name.len() <= 255 && !name.contains(is_illegal) && !name.trim_matches('.').is_empty()
}
