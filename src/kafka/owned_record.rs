//! A copy of an event that waits for its batch to be sent.
//!
//! Records of many partitions arrive mixed, and leave partition by partition, by which time they have
//! left the processor's cache. A record is therefore one allocation, which is read from start to end.

use std::iter::from_fn;
use std::rc::Rc;

use crate::model::encoding::RecordPart;
use crate::model::event::Event;

/// In place of a length.
const NULL: usize = usize::MAX;

pub(super) struct OwnedRecord {
    pub topic: Rc<str>,
    pub timestamp: Option<i64>,
    /// The key, the payload, and then each header's name and value. Each comes after its length.
    fields: Vec<u8>,
}

impl OwnedRecord {
    pub fn new(event: &Event, topic: Rc<str>) -> Self {
        let count = 2 + 2 * event.headers().len();
        let mut fields = Vec::with_capacity(event.bare_size() + count * size_of::<usize>());
        let headers = event.headers().flat_map(|(name, value)| [Some(name.as_bytes()), value]);
        for field in RecordPart::BOTH.map(|part| event.in_record(part)).into_iter().chain(headers) {
            fields.extend_from_slice(&field.map_or(NULL, <[u8]>::len).to_ne_bytes());
            fields.extend_from_slice(field.unwrap_or_default());
        }
        Self { topic, timestamp: event.timestamp, fields }
    }

    pub fn key(&self) -> Option<&[u8]> {
        self.fields().next().flatten()
    }

    pub fn payload(&self) -> Option<&[u8]> {
        self.fields().nth(1).flatten()
    }

    pub fn headers(&self) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        let mut fields = self.fields().skip(2);
        from_fn(move || Some((fields.next()??, fields.next()?)))
    }

    fn fields(&self) -> impl Iterator<Item = Option<&[u8]>> {
        let mut rest = &self.fields[..];
        from_fn(move || {
            let (length, after) = rest.split_first_chunk()?;
            rest = after;
            let length = Some(usize::from_ne_bytes(*length)).filter(|&length| length != NULL);
            Some(length.and_then(|length| rest.split_off(..length)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_tells_null_from_empty() {
        let mut event = Event::default();
        event.payload = Some(event.store(b""));
        event.push_header("null", None);
        event.add_header("", b"");
        event.add_header("last", b"value");
        let record = OwnedRecord::new(&event, "t".into());
        assert_eq!((record.key(), record.payload()), (None, Some(&b""[..])));
        let expected = event.headers().map(|(name, value)| (name.as_bytes(), value));
        assert_eq!(Vec::from_iter(record.headers()), Vec::from_iter(expected));
    }
}
