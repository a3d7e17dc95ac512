//! Reads a JSON value a level at a time, and quotes strings. Numbers keep their digits, members keep their order, and
//! no tree is built.

use std::borrow::Cow;
use std::fmt;

use serde_json::value::RawValue;

/// The text of one valid JSON value.
#[derive(Clone, Copy)]
pub(super) struct Json<'a>(&'a str);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum JsonType {
    Null,
    Boolean,
    Number,
    String,
    Array,
    Object,
}

/// An escape in a string gives half of a UTF-16 surrogate pair. JSON allows that, but it is no text.
#[derive(Debug)]
pub(super) struct LoneSurrogate;

impl<'a> Json<'a> {
    pub const NULL: Self = Self("null");

    /// The error says where the syntax is wrong, and quotes nothing.
    pub fn parse(bytes: &'a [u8]) -> serde_json::Result<Self> {
        serde_json::from_slice::<&RawValue>(bytes).map(|value| Self(value.get()))
    }

    /// The value as it is written.
    pub fn text(self) -> &'a str {
        self.0
    }

    pub fn json_type(self) -> JsonType {
        match self.0.as_bytes().first() {
            Some(b'n') => JsonType::Null,
            Some(b't' | b'f') => JsonType::Boolean,
            Some(b'"') => JsonType::String,
            Some(b'[') => JsonType::Array,
            Some(b'{') => JsonType::Object,
            _ => JsonType::Number,
        }
    }

    pub fn is_null(self) -> bool {
        self.json_type() == JsonType::Null
    }

    pub fn is_empty_array(self) -> bool {
        self.0.strip_prefix('[').is_some_and(|rest| rest.trim_start() == "]")
    }

    /// A string without its quotes and escapes, and any other value as it is written.
    pub fn unquoted(self) -> Result<Cow<'a, str>, LoneSurrogate> {
        match self.0.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            Some(inner) if inner.contains('\\') => {
                serde_json::from_str::<String>(self.0).map(Cow::Owned).map_err(|_| LoneSurrogate)
            }
            Some(inner) => Ok(inner.into()),
            None => Ok(self.0.into()),
        }
    }

    /// Visits an object's members, including repeated ones. Any other value has none.
    pub fn for_each_member<E: From<LoneSurrogate>>(
        self,
        mut visit: impl FnMut(Cow<'a, str>, Self) -> Result<(), E>,
    ) -> Result<(), E> {
        self.for_each_child(|name, value| match name {
            Some(name) => visit(name.unquoted()?, value),
            None => Ok(()),
        })
    }

    /// Visits an array's items with their indexes, or an object's values.
    pub fn for_each_item<E>(
        self,
        mut visit: impl FnMut(usize, Self) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut count = 0;
        self.for_each_child(|_, value| {
            count += 1;
            visit(count - 1, value)
        })
    }

    /// An object's member or an array's item, as Postgres's `->` finds it. Of repeated members it takes the last.
    pub fn child(self, name: &str) -> Option<Self> {
        let (wanted_index, mut index, mut found) = (name.parse().ok(), 0usize, None);
        let Ok(()) = self.for_each_child(|own_name, value| {
            let is_wanted = match own_name {
                Some(own_name) => own_name.unquoted().is_ok_and(|own_name| own_name == name),
                None => wanted_index == Some(index),
            };
            (index, found) = (index + 1, if is_wanted { Some(value) } else { found });
            Ok::<_, std::convert::Infallible>(())
        });
        found
    }

    fn for_each_child<E>(
        self,
        mut visit: impl FnMut(Option<Self>, Self) -> Result<(), E>,
    ) -> Result<(), E> {
        let is_object = match self.json_type() {
            JsonType::Object => true,
            JsonType::Array => false,
            _ => return Ok(()),
        };
        let mut rest = &self.0[1..];
        while let Some(first) = take_value(&mut rest) {
            match is_object.then(|| take_value(&mut rest)).flatten() {
                Some(value) => visit(Some(first), value)?,
                None => visit(None, first)?,
            }
        }
        Ok(())
    }
}

/// Splits the next name or value off the inside of an array or an object. The text is known to be valid, which makes
/// this several times faster than parsing each level again.
fn take_value<'a>(rest: &mut &'a str) -> Option<Json<'a>> {
    let is_separator = |byte: &u8| matches!(byte, b',' | b':' | ..=b' ');
    let bytes = rest.as_bytes();
    let start = bytes.iter().position(|byte| !is_separator(byte))?;
    let end = match bytes[start] {
        b']' | b'}' => return None,
        b'"' => end_of_string(bytes, start)?,
        b'[' | b'{' => end_of_container(bytes, start)?,
        _ => {
            start
                + bytes[start..]
                    .iter()
                    .position(|it| is_separator(it) || matches!(it, b']' | b'}'))?
        }
    };
    let value = Json(rest.get(start..end)?);
    *rest = rest.get(end..)?;
    Some(value)
}

fn end_of_string(bytes: &[u8], start: usize) -> Option<usize> {
    let mut at = start + 1;
    loop {
        at += bytes.get(at..)?.iter().position(|byte| matches!(byte, b'"' | b'\\'))?;
        match bytes[at] {
            b'"' => return Some(at + 1),
            _ => at += 2,
        }
    }
}

fn end_of_container(bytes: &[u8], mut at: usize) -> Option<usize> {
    let mut depth = 0usize;
    loop {
        match bytes.get(at)? {
            b'"' => at = end_of_string(bytes, at)? - 1,
            b'[' | b'{' => depth += 1,
            b']' | b'}' if depth == 1 => return Some(at + 1),
            b']' | b'}' => depth -= 1,
            _ => {}
        }
        at += 1;
    }
}

impl fmt::Display for JsonType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Null => "null",
            Self::Boolean => "a boolean",
            Self::Number => "a number",
            Self::String => "a string",
            Self::Array => "an array",
            Self::Object => "an object",
        })
    }
}

/// Writes a JSON string. Every byte of a key affects its partition, so this escapes exactly as
/// Java's Jackson does: with upper-case hex digits, and with two surrogates for a character outside
/// the Basic Multilingual Plane.
pub(super) fn quoted(text: &[u8]) -> String {
    let mut json = String::from('"');
    for c in String::from_utf8_lossy(text).chars() {
        match c {
            '"' | '\\' => json.extend(['\\', c]),
            '\x08' => json.push_str("\\b"),
            '\t' => json.push_str("\\t"),
            '\n' => json.push_str("\\n"),
            '\x0c' => json.push_str("\\f"),
            '\r' => json.push_str("\\r"),
            ' '..='\u{ffff}' => json.push(c),
            _ => {
                json.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04X}")))
            }
        }
    }
    json.push('"');
    json
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;
    use crate::model::property_test::seeded;

    const TEXT: &str = r#"["\\\[\]{}:, \néa]{0,5}"#;

    fn values() -> impl Strategy<Value = Value> {
        let scalars = prop_oneof![
            any::<Option<bool>>().prop_map(Value::from),
            any::<f64>().prop_map(Value::from),
            TEXT.prop_map(Value::from)
        ];
        scalars.prop_recursive(4, 40, 5, |inner| {
            prop_oneof![
                vec(inner.clone(), 0..5).prop_map(Value::from),
                btree_map(TEXT, inner, 0..5).prop_map(Value::from_iter)
            ]
        })
    }

    fn rebuilt(json: Json<'_>) -> Value {
        let mut children = Vec::new();
        let visited = json.for_each_child(|name, value| {
            children
                .push((name.map(Json::unquoted).transpose()?.unwrap_or_default(), rebuilt(value)));
            Ok::<_, LoneSurrogate>(())
        });
        visited.unwrap();
        match json.json_type() {
            JsonType::Object => children.into_iter().collect(),
            JsonType::Array => children.into_iter().map(|(_, item)| item).collect(),
            _ => serde_json::from_str(json.text()).unwrap(),
        }
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn the_children_are_those_that_a_parser_finds(value in values()) {
            for text in [value.to_string(), format!(" {value:#} ").replace('\n', "\r\n\t")] {
                prop_assert_eq!(&rebuilt(Json::parse(text.as_bytes()).unwrap()), &value);
            }
        }
    }
}
