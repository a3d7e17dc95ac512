//! Reads the headers column, which holds a JSON object. Each member becomes a header.

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::model::event::Event;
use crate::model::poison::Defect;

/// Each header costs the producer far more memory than its text, so their number needs a bound.
const MAX_HEADERS: usize = 10_000;

pub(super) fn append(json: &[u8], event: &mut Event) -> Result<(), Defect> {
    match json.trim_ascii_start().first() {
        // Many JSON libraries write an unset map as null.
        _ if json.trim_ascii() == b"null" => return Ok(()),
        Some(b'{') => {}
        _ => return Err(Defect::Headers("they are not a JSON object".into())),
    }
    let mut parser = serde_json::Deserializer::from_slice(json);
    (parser.deserialize_map(Members(event)).and_then(|()| parser.end()))
        .map_err(|error| Defect::Headers(error.to_string()))
}

/// Adds the members in the order in which they are written, including repeated names. A value keeps
/// its exact text.
struct Members<'a>(&'a mut Event);

impl<'de> Visitor<'de> for Members<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some((name, value)) = members.next_entry::<&RawValue, &RawValue>()? {
            if self.0.headers().len() == MAX_HEADERS {
                return Err(de::Error::custom(format!("there are more than {MAX_HEADERS}")));
            }
            let value = match value.get() {
                "null" => None,
                _ => Some(self.0.store(unquoted(value).map_err(de::Error::custom)?.as_bytes())),
            };
            self.0.push_header(&unquoted(name).map_err(de::Error::custom)?, value);
        }
        Ok(())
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
