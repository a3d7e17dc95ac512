//! A parked event, and the queue that it waits in.

use std::fmt;
use std::str::FromStr;

use openssl::sha::Sha256;

use crate::model::event::Event;
use crate::model::poison::{Defect, UnsendablePart};

/// The largest event that can be parked. In hex it must fit one statement.
pub const MAX_PARKED_BYTES: usize = 128 << 20;

/// What is blocked and released as one: a key of a topic, an event with no key, or a whole topic.
/// It is a hash, since a key can be of any size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ParkedQueueId(pub [u8; 32]);

impl ParkedQueueId {
    pub fn of_key(event: &Event) -> Self {
        let topic = event.topic.as_bytes();
        match event.get(&event.key) {
            Some(key) => Self::hash(&[b"k", &(topic.len() as u64).to_be_bytes(), topic, key]),
            None => Self::hash(&[b"e", &event.position.to_text()]),
        }
    }

    pub fn of_topic(topic: &str) -> Self {
        Self::hash(&[b"t", topic.as_bytes()])
    }

    fn hash(parts: &[&[u8]]) -> Self {
        let mut hash = Sha256::new();
        parts.iter().for_each(|part| hash.update(part));
        Self(hash.finish())
    }
}

impl fmt::Display for ParkedQueueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for ParkedQueueId {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

/// What is done with a parked event when it is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Action {
    Send,
    Skip,
    DeadLetter,
}

#[derive(Clone, Debug)]
pub struct ParkedEvent {
    pub event: Event,
    pub queue: ParkedQueueId,
    /// `None` for one that only waits behind another.
    pub cause: Option<String>,
    pub unsendable: Option<UnsendablePart>,
    pub action: Action,
}

impl ParkedEvent {
    /// `defect` is `None` for an event that only waits behind another.
    pub fn new(mut event: Event, queue: ParkedQueueId, defect: Option<&Defect>) -> Self {
        event.encoding.forget();
        let (cause, unsendable) =
            (defect.map(Defect::to_string), defect.and_then(UnsendablePart::of));
        Self { event, queue, cause, unsendable, action: Action::Send }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queues_keep_the_hashes_that_they_are_stored_under() {
        let mut event = Event::default();
        event.topic.push_str("orders");
        let start = |queue: ParkedQueueId| hex::encode(&queue.0[..6]);
        assert_eq!(start(ParkedQueueId::of_topic("orders")), "c4c0ff6dc897");
        assert_eq!(start(ParkedQueueId::of_key(&event)), "b10acbc15d38");
        event.key = Some(event.store(b"7"));
        assert_eq!(start(ParkedQueueId::of_key(&event)), "dc2236f1c484");
    }
}
