//! Reads the headers column. It usually holds a JSON object, in which each member is a header.
//!
//! Applications also write no headers as `[]`, `null` or the empty string, write a list of pairs or
//! of objects with a key and a value, encode their JSON twice, or use an `hstore`.

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::hstore;
use crate::model::event::Event;
use crate::model::poison::Defect;

/// Each header costs the producer far more memory than its text, so their number needs a bound.
const MAX_HEADERS: usize = 10_000;

pub(super) fn append(json: &[u8], event: &mut Event) -> Result<(), Defect> {
    let unreadable = |error: serde_json::Error| Defect::Headers(error.to_string());
    match json.trim_ascii() {
        [b'{' | b'[', ..] => {
            let mut parser = serde_json::Deserializer::from_slice(json);
            parser.deserialize_any(Headers(event)).and_then(|()| parser.end()).map_err(unreadable)
        }
        b"" | b"null" => Ok(()),
        // Each level of encoding doubles the backslashes, so this recursion stays shallow.
        [b'"', ..] => {
            append(serde_json::from_slice::<String>(json).map_err(unreadable)?.as_bytes(), event)
        }
        _ => Err(Defect::Headers("they are not a JSON object or list".into())),
    }
}

pub(super) fn append_hstore(text: &[u8], event: &mut Event) -> Result<(), Defect> {
    let unreadable = || Defect::Headers("they are not an hstore in UTF-8".into());
    let mut text = str::from_utf8(text).map_err(|_| unreadable())?;
    while !text.is_empty() {
        let (name, value) = hstore::next_pair(&mut text).ok_or_else(unreadable)?;
        push(event, &name, value.as_deref()).map_err(Defect::Headers)?;
    }
    Ok(())
}

fn push(event: &mut Event, name: &str, value: Option<&str>) -> Result<(), String> {
    if event.headers().len() == MAX_HEADERS {
        return Err(format!("there are more than {MAX_HEADERS}"));
    }
    let value = value.map(|value| event.store(value.as_bytes()));
    event.push_header(name, value);
    Ok(())
}

/// Adds the headers in the order in which they are written, including repeated names. A value keeps
/// its exact text.
struct Headers<'a>(&'a mut Event);

impl Headers<'_> {
    fn add<E: de::Error>(&mut self, name: &RawValue, value: &RawValue) -> Result<(), E> {
        let value = match value.get() {
            "null" => None,
            _ => Some(unquoted(value).map_err(E::custom)?),
        };
        push(self.0, &unquoted(name).map_err(E::custom)?, value.as_deref()).map_err(E::custom)
    }
}

impl<'de> Visitor<'de> for Headers<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object or list")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<(), A::Error> {
        while let Some((name, value)) = members.next_entry()? {
            self.add(name, value)?;
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(ListItem { name, value }) = items.next_element()? {
            if !name.get().starts_with('"') {
                return Err(de::Error::custom("a header's name is not a string"));
            }
            self.add(name, value)?;
        }
        Ok(())
    }
}

/// One header in a list: `["a", "b"]`, `{"key": "a", "value": "b"}`, the same with `name` for `key`,
/// or `{"a": "b"}`.
struct ListItem<'a> {
    name: &'a RawValue,
    value: &'a RawValue,
}

impl<'de> Deserialize<'de> for ListItem<'de> {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        parser.deserialize_any(ListItemVisitor)
    }
}

struct ListItemVisitor;

impl<'de> Visitor<'de> for ListItemVisitor {
    type Value = ListItem<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a pair, or an object with a key and a value")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut pair: A) -> Result<Self::Value, A::Error> {
        match (pair.next_element()?, pair.next_element()?, pair.next_element::<&RawValue>()?) {
            (Some(name), Some(value), None) => Ok(ListItem { name, value }),
            _ => Err(de::Error::invalid_value(de::Unexpected::Seq, &self)),
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        // Go and .NET capitalise these words.
        let is = |member: &RawValue, word: &str| member.get().eq_ignore_ascii_case(word);
        let is_name = |member| is(member, r#""key""#) || is(member, r#""name""#);
        let is_value = |member| is(member, r#""value""#);
        let mut next = || object.next_entry::<&RawValue, &RawValue>();
        let (name, value) = match (next()?, next()?, next()?) {
            (Some((a, name)), Some((b, value)), None) if is_name(a) && is_value(b) => (name, value),
            (Some((b, value)), Some((a, name)), None) if is_name(a) && is_value(b) => (name, value),
            // Many JSON libraries leave a null out.
            (Some((a, name)), None, None) if is_name(a) => (name, RawValue::NULL),
            (Some((name, value)), None, None) if !is_value(name) => (name, value),
            _ => return Err(de::Error::invalid_value(de::Unexpected::Map, &self)),
        };
        Ok(ListItem { name, value })
    }
}

/// Returns a string without its quotes and escapes, and any other value as it is written.
fn unquoted(value: &RawValue) -> serde_json::Result<Cow<'_, str>> {
    let text = value.get();
    match text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(inner) if inner.contains('\\') => String::deserialize(value).map(Cow::Owned),
        Some(inner) => Ok(inner.into()),
        None => Ok(text.into()),
    }
}
