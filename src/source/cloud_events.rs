//! The headers that make a record a CloudEvent, in the binary mode of the Kafka binding.

use std::str::FromStr;

use super::layout_column::LayoutColumn;
use super::time_reading::TimeReading;
use super::value::Value;
use crate::model::event::Event;
use crate::model::poison::Defect;

pub(super) const ID: &str = "ce_id";
const TYPE: &str = "ce_type";

/// The settings, with the columns as a layout names them or as a relation has them.
#[derive(Clone, Debug)]
pub struct CloudEvents<C = Option<LayoutColumn>> {
    pub source: CloudEventsSource,
    /// Without this column, the type is the topic.
    pub event_type: C,
    pub time: C,
}

/// A URI reference, as RFC 3986 defines it.
#[derive(Clone, Debug)]
pub struct CloudEventsSource(pub(super) String);

impl FromStr for CloudEventsSource {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (text, is_reference) =
            (text.trim(), |text| fluent_uri::UriRef::<&str>::parse(text).is_ok());
        match !text.is_empty() && is_reference(text) {
            true => Ok(Self(text.into())),
            false => Err("write a URI or a path, with no spaces or braces, such as /shop/orders"),
        }
    }
}

/// What one row gives for the attributes.
pub(super) struct Attributes<'a> {
    pub source: &'a CloudEventsSource,
    /// The outer `None` means that there is no such column.
    pub event_type: Option<Option<Value<'a>>>,
    pub time: Option<Value<'a>>,
    pub reading: TimeReading,
    pub content_type: Option<&'static str>,
}

impl Attributes<'_> {
    /// An attribute that the record has as a header already is left as it is.
    pub fn add_to(self, event: &mut Event) {
        if event.id.is_some() && event.header(ID).is_none() {
            event.push_header(ID, event.id.clone());
        }
        let topic = std::mem::take(&mut event.topic);
        let event_type = self.event_type.map_or(Some(topic.as_bytes()), |it| Some(it?.text));
        let time = self.time.and_then(|time| time.rfc3339(self.reading));
        let content_type = self.content_type.filter(|_| event.payload.is_some());
        for (name, value) in [
            ("ce_specversion", Some(&b"1.0"[..])),
            ("ce_source", Some(self.source.0.as_bytes())),
            (TYPE, event_type),
            ("ce_time", time.as_deref().map(str::as_bytes)),
            ("content-type", content_type.map(str::as_bytes)),
        ] {
            if let Some(value) = value.filter(|_| event.header(name).is_none()) {
                event.add_header(name, value);
            }
        }
        event.topic = topic;
        if let Some(name) = [ID, TYPE].into_iter().find(|name| !is_attribute(event.header(name))) {
            let reason = format!("its {name} is NULL or empty, or is no printable text");
            event.defect.get_or_insert(Defect::Header(reason));
        }
    }
}

fn is_attribute(value: Option<&[u8]>) -> bool {
    let text = value.and_then(|value| str::from_utf8(value).ok());
    text.is_some_and(|text| !text.is_empty() && !text.contains(char::is_control))
}
