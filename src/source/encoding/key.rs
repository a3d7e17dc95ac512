//! Gives the JSON of an Avro or Protobuf key one spelling.
//!
//! A parked event holds back the events whose key has the same JSON, while consumers go by the encoded bytes. If 42 and
//! "42" stayed apart, an event could overtake a parked one that has the same key in Kafka.

use super::limits::MAX_DEPTH;
use super::number::integer;
use crate::source::json::{Json, JsonType, LoneSurrogate, quoted};

/// Sorts members, drops spaces, and writes whole numbers as strings. It gives `None` for text that no schema can take.
pub fn canonical_key(text: &[u8]) -> Option<String> {
    let mut out = String::with_capacity(text.len());
    write(Json::parse(text).ok()?, 0, &mut out).ok().map(|()| out)
}

fn write(json: Json<'_>, depth: usize, out: &mut String) -> Result<(), LoneSurrogate> {
    let separator = |index| if index == 0 { "" } else { "," };
    match json.json_type() {
        JsonType::Object if depth < MAX_DEPTH => {
            let mut members = Vec::new();
            json.for_each_member(|name, value| {
                members.push((name, value));
                Ok::<_, LoneSurrogate>(())
            })?;
            members.sort_by(|(one, _), (other, _)| one.cmp(other));
            out.push('{');
            for (index, (name, value)) in members.into_iter().enumerate() {
                out.extend([separator(index), &quoted(name.as_bytes()), ":"]);
                write(value, depth + 1, out)?;
            }
            out.push('}');
        }
        JsonType::Array if depth < MAX_DEPTH => {
            out.push('[');
            json.for_each_item(|index, item| {
                out.push_str(separator(index));
                write(item, depth + 1, out)
            })?;
            out.push(']');
        }
        JsonType::String => out.push_str(&quoted(json.unquoted()?.as_bytes())),
        JsonType::Number => match integer::<i128>(json, "") {
            Ok(number) => out.push_str(&format!("\"{number}\"")),
            Err(_) => out.push_str(json.text()),
        },
        _ => out.push_str(json.text()),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spellings_of_one_key_become_one() {
        let expected = r#"{"a":["é",1.5,null],"b":"42"}"#;
        for text in [
            expected,
            r#" { "b": 42, "a": ["\u00e9", 1.5, null] }"#,
            r#"{"\u0062":4.20e1,"a":["é",1.5,null]}"#,
        ] {
            assert_eq!(canonical_key(text.as_bytes()).as_deref(), Some(expected));
        }
        let deep = format!("{}{}", "[".repeat(50_000), "]".repeat(50_000));
        assert_eq!(canonical_key(deep.as_bytes()), Some(deep));
        assert_eq!(canonical_key(b"{"), None);
    }
}
