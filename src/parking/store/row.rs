//! An event as a row of `walpost.parked`, on its way there and back. Bytes travel in hex.

use bytes::BufMut;
use serde_json::{Value, json};

use crate::model::event::{Event, Partitioner, Placement, Span};
use crate::model::header;
use crate::model::parking::{Action, ParkedEvent, ParkedQueueId, UnsendablePart};
use crate::postgres::PgError;
use crate::postgres::{Row, take_counted};

/// What [`read`] needs first in a row. A dead letter has the payload that the event came with.
pub const COLUMNS: &str = "
    position, encode(unit, 'hex'), encode(topic, 'hex'), encode(key, 'hex'), encode(event_id, 'hex'),
    encode(headers, 'hex'),
    encode(CASE action WHEN 'send' THEN coalesce(replacement, payload) ELSE payload END, 'hex'),
    action = 'send' AND replacement IS NOT NULL, cause, flaw, action";

pub fn read(row: &Row) -> Result<ParkedEvent, PgError> {
    let damaged = || PgError::protocol("a parked event that is damaged");
    let mut event = Event::default();
    event.reset(row.get(0)?);
    event.topic = String::from_utf8_lossy(&row.hex(2)?.unwrap_or_default()).into();
    event.key = row.hex(3)?.map(|key| event.store(&key));
    event.id = row.hex(4)?.map(|id| event.store(&id));
    event.payload = row.hex(6)?.map(|payload| event.store(&payload));
    unpack_headers(&row.hex(5)?.unwrap_or_default(), &mut event).ok_or_else(damaged)?;
    if row.is_true(7) {
        event.add_header(header::REPLACED, b"true");
    }
    Ok(ParkedEvent {
        event,
        unit: row.get(1)?,
        cause: row.get_opt(8)?,
        flaw: row.text(9).and_then(UnsendablePart::named),
        action: row.text(10).and_then(Action::named).ok_or_else(damaged)?,
    })
}

/// What names an event, with `rest` added.
pub fn name(event: &Event, mut rest: Value) -> Value {
    rest["position"] = event.position.to_string().into();
    rest["topic"] = hex::encode(&event.topic).into();
    rest["key"] = in_hex(event, &event.key);
    rest["id"] = in_hex(event, &event.id);
    rest
}

pub fn whole(ParkedEvent { event, unit, cause, flaw, .. }: &ParkedEvent) -> Value {
    let mut row = json!({
        "unit": unit.to_string(),
        "headers": hex::encode(pack_headers(event)),
        "cause": cause.as_deref().map(ascii),
        "flaw": flaw.map(UnsendablePart::name),
    });
    row["payload"] = in_hex(event, &event.payload);
    name(event, row)
}

pub fn split(event: &Event) -> Value {
    let (old, new) = (ParkedQueueId::of_topic(&event.topic), ParkedQueueId::of_key(event));
    name(event, json!({ "old": old.to_string(), "new": new.to_string() }))
}

/// Text that a database of any encoding can store.
pub fn ascii(text: &str) -> String {
    let escape = |c: char| match c {
        ' '..='~' => c.to_string(),
        _ => c.escape_default().to_string(),
    };
    text.chars().map(escape).collect()
}

fn in_hex(event: &Event, span: &Span) -> Value {
    event.get(span).map(hex::encode).into()
}

fn pack_headers(event: &Event) -> Vec<u8> {
    let placement = match event.placement {
        Placement::ByKey(Partitioner::Murmur2) => None,
        Placement::ByKey(Partitioner::Fnv1a) => Some("partitioner=fnv1a".into()),
        Placement::ByKey(Partitioner::Crc32) => Some("partitioner=crc32".into()),
        Placement::Partition(partition) => Some(format!("partition={partition}")),
    };
    let settings = [placement, event.timestamp.map(|millis| format!("timestamp={millis}"))];
    let settings = settings.iter().flatten().flat_map(|setting| [None, Some(setting.as_bytes())]);
    let mut packed = Vec::new();
    for part in
        event.headers().flat_map(|(name, value)| [Some(name.as_bytes()), value]).chain(settings)
    {
        packed.put_i32(part.map_or(-1, |bytes| bytes.len() as i32));
        packed.put_slice(part.unwrap_or_default());
    }
    packed
}

fn unpack_headers(mut packed: &[u8], event: &mut Event) -> Option<()> {
    while !packed.is_empty() {
        let (name, value) = (take_counted(&mut packed)?, take_counted(&mut packed)?);
        if let Some(name) = name {
            let value = value.map(|value| event.store(value));
            event.push_header(&String::from_utf8_lossy(name), value);
            continue;
        }
        match str::from_utf8(value?).ok()?.split_once('=')? {
            ("partitioner", "fnv1a") => event.placement = Placement::ByKey(Partitioner::Fnv1a),
            ("partitioner", "crc32") => event.placement = Placement::ByKey(Partitioner::Crc32),
            ("partition", number) => event.placement = Placement::Partition(number.parse().ok()?),
            ("timestamp", millis) => event.timestamp = Some(millis.parse().ok()?),
            _ => return None,
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_keep_the_form_that_they_are_stored_in() {
        let stored = b"\0\0\0\x01a\0\0\0\x02\xff\0\0\0\0\0\xff\xff\xff\xff\0\0\0\x01a\0\0\0\0";
        let mut event = Event::default();
        assert_eq!(unpack_headers(stored, &mut event), Some(()));
        let expected = [("a", Some(&b"\xff\0"[..])), ("", None), ("a", Some(b""))];
        assert_eq!(event.headers().collect::<Vec<_>>(), expected);
        assert_eq!(pack_headers(&event), stored);
        assert_eq!(unpack_headers(&stored[..10], &mut event), None);
    }

    #[test]
    fn a_placement_and_a_timestamp_keep_the_form_that_they_are_stored_in() {
        for (setting, placement) in [
            ("partition=7", Placement::Partition(7)),
            ("partitioner=fnv1a", Placement::ByKey(Partitioner::Fnv1a)),
            ("partitioner=crc32", Placement::ByKey(Partitioner::Crc32)),
        ] {
            let nameless = |text: &str| {
                [b"\xff\xff\xff\xff\0\0\0", &[text.len() as u8][..], text.as_bytes()].concat()
            };
            let (stored, mut event) =
                ([nameless(setting), nameless("timestamp=12")].concat(), Event::default());
            assert_eq!(unpack_headers(&stored, &mut event), Some(()));
            assert_eq!(
                (event.placement, event.timestamp, event.headers().len()),
                (placement, Some(12), 0)
            );
            assert_eq!(pack_headers(&event), stored);
        }
    }
}
