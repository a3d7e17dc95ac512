//! Parses the JSON envelope in which Watermill's forwarder stores a message.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::model::poison::Defect;

#[derive(Deserialize)]
struct RawEnvelope<'a> {
    #[serde(borrow)]
    destination_topic: Cow<'a, str>,
    #[serde(borrow, default)]
    uuid: Cow<'a, str>,
    payload: Option<&'a RawValue>,
    metadata: Option<&'a RawValue>,
}

pub(super) struct Envelope<'a> {
    pub topic: Cow<'a, str>,
    pub id: Cow<'a, str>,
    /// The decoded payload. If the payload is not base64, the error holds it as it is written.
    pub payload: Result<Option<Vec<u8>>, &'a [u8]>,
    /// A JSON object.
    pub metadata: Option<&'a [u8]>,
}

impl<'a> Envelope<'a> {
    /// The parser's own error message may quote the payload, so the defect does not include that
    /// message.
    pub fn parse(json: Option<&'a [u8]>) -> Result<Self, Defect> {
        let raw: RawEnvelope<'a> = serde_json::from_slice(
            json.ok_or(Defect::Envelope("it is NULL"))?,
        )
        .map_err(|error| match error.is_data() {
            true => {
                Defect::Envelope("it lacks destination_topic, or has a member of the wrong type")
            }
            false => Defect::Envelope("it is not JSON"),
        })?;
        let decode = |json: &'a RawValue| {
            let text = String::deserialize(json).ok();
            text.and_then(|text| BASE64_STANDARD.decode(text).ok()).ok_or(json.get().as_bytes())
        };
        Ok(Self {
            topic: raw.destination_topic,
            id: raw.uuid,
            payload: raw.payload.map(decode).transpose(),
            metadata: raw.metadata.map(|json| json.get().as_bytes()),
        })
    }
}
