//! What the relay keeps in the `walpost` schema, and what it reads back.
//! sql/schema/parking/tables.sql has the tables.

use std::fmt;
use std::str::FromStr;

use openssl::sha::Sha256;

use super::event::{Event, Lsn, Position};
use super::poison::Defect;

/// The largest event that can be parked. In hex it must fit one statement.
pub const LARGEST: usize = 128 << 20;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Send,
    Skip,
    DeadLetter,
}

impl Action {
    pub fn name(self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::Skip => "skip",
            Self::DeadLetter => "dead-letter",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Send, Self::Skip, Self::DeadLetter].into_iter().find(|action| action.name() == name)
    }
}

/// What keeps a parked event from ever being sent as it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnsendablePart {
    Topic,
    /// Its headers could not be read, or the payload in its envelope.
    Headers,
    /// Its payload was not kept.
    Size,
}

impl UnsendablePart {
    pub fn of(defect: &Defect) -> Option<Self> {
        match defect {
            Defect::NullTopic(_)
            | Defect::IllegalTopic
            | Defect::ReservedTopic
            | Defect::Envelope(_) => Some(Self::Topic),
            Defect::Headers(_) | Defect::NotBase64 => Some(Self::Headers),
            Defect::RowTooLarge(_) | Defect::RowUnreadable(_) => Some(Self::Size),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Topic => "topic",
            Self::Headers => "headers",
            Self::Size => "size",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Topic, Self::Headers, Self::Size].into_iter().find(|flaw| flaw.name() == name)
    }
}

#[derive(Clone, Debug)]
pub struct ParkedEvent {
    pub event: Event,
    pub unit: ParkedQueueId,
    /// `None` for one that only waits behind another.
    pub cause: Option<String>,
    pub flaw: Option<UnsendablePart>,
    pub action: Action,
}

impl ParkedEvent {
    /// `defect` is `None` for an event that only waits behind another.
    pub fn new(event: Event, unit: ParkedQueueId, defect: Option<&Defect>) -> Self {
        let (cause, flaw) = (defect.map(Defect::to_string), defect.and_then(UnsendablePart::of));
        Self { event, unit, cause, flaw, action: Action::Send }
    }
}

/// An event that was skipped or dead-lettered.
#[derive(Clone, Debug)]
pub struct Dropped {
    /// Without its payload and headers.
    pub event: Event,
    pub action: Action,
    pub cause: String,
}

/// How far the slot may go with no stored event at risk in a failover: to `now` at once, and to
/// `next` when the stream has reached `until`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ConfirmLimit {
    pub now: Lsn,
    pub next: Lsn,
    pub until: Lsn,
}

/// One atomic change.
#[derive(Clone, Debug, Default)]
pub struct Write {
    /// Every event up to this one is delivered or stored.
    pub settled: Option<Position>,
    pub leeway: ConfirmLimit,
    pub parked: Vec<ParkedEvent>,
    pub dropped: Vec<Dropped>,
    /// The last released event of each unit. It goes, with all of the unit before it.
    pub released: Vec<Position>,
    /// Events whose keys leave their topic's unit, with all their rows.
    pub splits: Vec<Event>,
    /// Released events that could not be sent after all, and why.
    pub stuck: Vec<(Event, String)>,
}

#[derive(Clone, Debug, Default)]
pub struct Written {
    pub revision: u64,
    pub settled: Option<Position>,
    /// The write's commit is in the WAL before this.
    pub flushed: Lsn,
    /// A unit that it touched has rows to release.
    pub has_work: bool,
    pub emptied: Vec<ParkedQueueId>,
    /// How many of its events were not parked yet.
    pub new_rows: u64,
}

/// What a new leader finds.
#[derive(Clone, Debug, Default)]
pub struct Stored {
    pub revision: u64,
    pub settled: Option<Position>,
    /// The last event that is stored.
    pub newest: Option<Position>,
    /// Every write so far is in the WAL before this.
    pub flushed: Lsn,
    pub leeway: ConfirmLimit,
    /// Each with its first event.
    pub units: Vec<(ParkedQueueId, Position)>,
    pub has_work: bool,
    /// Those that can stream again, with their causes.
    pub dropped: Vec<(Position, Action, String)>,
}

impl Stored {
    /// Whether the pipeline has never parked, skipped or dead-lettered an event.
    pub fn is_empty(&self) -> bool {
        let has_events = !self.units.is_empty() || !self.dropped.is_empty();
        self.revision == 0 && self.settled.is_none() && self.newest.is_none() && !has_events
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_keep_the_hashes_that_they_are_stored_under() {
        let mut event = Event::default();
        event.topic.push_str("orders");
        let start = |unit: ParkedQueueId| hex::encode(&unit.0[..6]);
        assert_eq!(start(ParkedQueueId::of_topic("orders")), "c4c0ff6dc897");
        assert_eq!(start(ParkedQueueId::of_key(&event)), "b10acbc15d38");
        event.key = Some(event.store(b"7"));
        assert_eq!(start(ParkedQueueId::of_key(&event)), "dc2236f1c484");
    }
}
