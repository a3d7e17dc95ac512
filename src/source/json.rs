//! Reads a JSON value a level at a time, and quotes strings. Numbers keep their digits, members keep their order, and
//! no tree is built.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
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
        let mut result = Ok(());
        if matches!(self.json_type(), JsonType::Array | JsonType::Object) {
            let children = Children(|name, value| {
                result = visit(name, value);
                result.is_ok()
            });
            // The text is valid, so the parser fails only if `visit` has stopped it.
            let _ = serde_json::Deserializer::from_str(self.0).deserialize_any(children);
        }
        result
    }
}

impl<'de> Deserialize<'de> for Json<'de> {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        <&RawValue>::deserialize(parser).map(|value| Self(value.get()))
    }
}

/// Passes each child to a function, with its name if it has one, until the function returns false.
struct Children<F>(F);

impl<'de, F: FnMut(Option<Json<'de>>, Json<'de>) -> bool> Visitor<'de> for Children<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<(), A::Error> {
        while let Some((name, value)) = members.next_entry()? {
            if !self.0(Some(name), value) {
                return Err(de::Error::custom("stopped"));
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(value) = items.next_element()? {
            if !self.0(None, value) {
                return Err(de::Error::custom("stopped"));
            }
        }
        Ok(())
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
