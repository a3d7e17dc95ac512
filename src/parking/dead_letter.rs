//! Sends the record that goes to the dead-letter topic in an event's place.

use serde_json::json;

use crate::model::event::{Event, Placement};
use crate::model::header;
use crate::model::poison::Defect;
use crate::relay::sender::{NotSent, RecordKind, RecordNumber, Wait};

#[derive(Debug)]
pub(super) struct DeadLetters {
    topic: String,
    /// The outbox or the set of them, for a dead letter that points to a row whose table is not known.
    table: String,
}

impl DeadLetters {
    pub fn new(topic: String, table: String) -> Self {
        Self { topic, table }
    }

    pub fn topic(&self) -> &str {
        &self.topic
    }

    /// Sends the whole event if it `has_payload` and fits, and otherwise a pointer to its row.
    pub fn send(
        &self,
        event: &Event,
        cause: &str,
        has_payload: bool,
        mut send: impl FnMut(&Event, RecordKind) -> Result<RecordNumber, NotSent>,
    ) -> Result<RecordNumber, NotSent> {
        let rejected = |defect: Defect| NotSent::Rejected(Defect::DeadLetter(defect.into()));
        // In the event's own topic, consumers would take the dead letter for the event.
        if event.topic == self.topic {
            return Err(rejected(Defect::OwnTopic));
        }
        let mut send = |record, kind| send(&self.address(record, event, cause), kind);
        let sent = match has_payload.then(|| send(event.clone(), RecordKind::DeadLetter)) {
            None
            | Some(Err(NotSent::Rejected(
                Defect::TooLargeForTopic(_)
                | Defect::TooLargeForProducer(_)
                | Defect::TooLargeForBroker(_),
            ))) => send(self.pointer(event), RecordKind::Pointer),
            Some(sent) => sent,
        };
        sent.map_err(|why| match why {
            NotSent::Rejected(defect) => rejected(defect),
            NotSent::Wait(Wait::ForTopic { topic, event: Some(_) }) => {
                Wait::ForTopic { topic, event: Some(event.label().into()) }.into()
            }
            wait => wait,
        })
    }

    fn address(&self, mut record: Event, event: &Event, cause: &str) -> Event {
        record.add_header(header::ORIGINAL_TOPIC, event.label().topic.as_bytes());
        record.add_header(header::CAUSE, cause.as_bytes());
        record.topic.clone_from(&self.topic);
        record.encoding.forget();
        // The partition or the timestamp may be what is wrong with the event.
        (record.placement, record.timestamp, record.defect) = (Placement::default(), None, None);
        record
    }

    /// It carries neither the event's payload nor the event's own headers.
    fn pointer(&self, event: &Event) -> Event {
        let mut record = event.name_only();
        let id = event.get(&event.id).map(String::from_utf8_lossy);
        let position = event.position.to_string();
        let table = event.table.as_deref().unwrap_or(&self.table);
        let value = json!({ "table": table, "event_id": id, "position": position });
        record.payload = Some(record.store(value.to_string().as_bytes()));
        if record.id.is_some() {
            record.push_header(header::ID, record.id.clone());
        }
        for name in [header::AGGREGATE_VERSION, header::POSITION] {
            if let Some(value) = event.header(name) {
                record.add_header(name, value);
            }
        }
        record.add_header(header::POINTER, b"true");
        record
    }
}
