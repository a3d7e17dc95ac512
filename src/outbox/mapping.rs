//! Fills an event from one row's values, which are in Postgres's text form.

use super::binding::{Binding, Field};
use super::headers;
use super::layout::{Part, is_legal_topic};
use crate::checkpoint::CHECKPOINT_TOPIC;
use crate::event::{Event, Span};
use crate::pgoutput::Malformed;
use crate::poison::Defect;

pub(super) struct Values<'a> {
    pub text: &'a [u8],
    pub spans: &'a [Span],
}

impl Values<'_> {
    pub fn map(&self, binding: &Binding, event: &mut Event) -> Result<(), Malformed> {
        event.id = self.store(binding.id, event)?;
        event.key = self.store(binding.key, event)?;
        event.defect = self.topic(binding, &mut event.topic).err();
        event.payload = self.store(Some(binding.payload), event)?;

        // Consumers take the last header of a name, so walpost's own come last.
        if let Some(json) = binding.headers.and_then(|field| self.get(field))
            && let Err(defect) = headers::append(json, event)
        {
            event.defect.get_or_insert(defect);
            event.clear_headers();
            event.add_header("walpost-unread-headers", json);
        }
        for (name, field) in &binding.header_columns {
            let value = self.store(*field, event)?;
            event.push_header(name, value);
        }
        if event.id.is_some() {
            event.push_header("id", event.id.clone());
        }
        event.version = self.store(binding.version, event)?;
        if event.version.is_some() {
            event.push_header("aggregate-version", event.version.clone());
        }
        Ok(())
    }

    fn get(&self, field: Field) -> Option<&[u8]> {
        self.text.get(self.spans.get(field.index)?.clone()?)
    }

    fn store(&self, field: Option<Field>, event: &mut Event) -> Result<Span, Malformed> {
        let Some((field, text)) = field.and_then(|field| Some((field, self.get(field)?))) else {
            return Ok(None);
        };
        if !field.is_bytea {
            return Ok(Some(event.store(text)));
        }
        let digits = text.strip_prefix(b"\\x").ok_or(Malformed::NotHex)?;
        let start = event.bytes.len();
        event.bytes.resize(start + digits.len() / 2, 0);
        hex::decode_to_slice(digits, &mut event.bytes[start..]).map_err(|_| Malformed::NotHex)?;
        Ok(Some(start..event.bytes.len()))
    }

    fn topic(&self, binding: &Binding, topic: &mut String) -> Result<(), Defect> {
        for part in &binding.topic {
            match part {
                Part::Text(text) => topic.push_str(text),
                Part::Column((field, name)) => {
                    let value = self.get(*field).ok_or_else(|| Defect::NullTopic(name.clone()))?;
                    topic.push_str(&String::from_utf8_lossy(value));
                }
            }
        }
        match topic.as_str() {
            CHECKPOINT_TOPIC => Err(Defect::ReservedTopic),
            name if is_legal_topic(name) => Ok(()),
            _ => Err(Defect::IllegalTopic),
        }
    }
}
