//! The record that goes to the dead-letter topic in an event's place.

use serde_json::json;

use crate::model::event::{Event, Placement};
use crate::model::header;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Letter {
    pub cause: String,
    /// It names the row, and carries neither its payload nor its own headers.
    pub is_pointer: bool,
}

impl Letter {
    pub fn record(&self, event: &Event, topic: &str, table: &str) -> Event {
        let mut record = if self.is_pointer { pointer(event, table) } else { event.clone() };
        record.add_header(header::ORIGINAL_TOPIC, event.label().topic.as_bytes());
        record.add_header(header::CAUSE, self.cause.as_bytes());
        topic.clone_into(&mut record.topic);
        // Either may be what is wrong with the event.
        (record.placement, record.timestamp) = (Placement::default(), None);
        record
    }
}

fn pointer(event: &Event, table: &str) -> Event {
    let mut record = event.stub();
    let id = event.get(&event.id).map(String::from_utf8_lossy);
    let value = json!({ "table": table, "event_id": id, "position": event.position.to_string() });
    record.payload = Some(record.store(value.to_string().as_bytes()));
    if record.id.is_some() {
        record.push_header(header::ID, record.id.clone());
    }
    for name in [header::AGGREGATE_VERSION, header::POSITION] {
        if let Some((_, Some(value))) = event.headers().filter(|(known, _)| *known == name).last() {
            record.add_header(name, value);
        }
    }
    record.add_header(header::POINTER, b"true");
    record
}
