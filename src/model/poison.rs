//! Why an event cannot be sent, and what the operator wants done about it.

use std::fmt;
use std::time::Duration;

use super::encoding::RecordPart;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Policy {
    /// Stop at the event, and exit with code 3. Nothing is lost, and all later events wait
    #[default]
    Halt,
    /// Store the event and its key's later events in Postgres, until you decide with `walpost parked`.
    /// Other keys go on
    Park,
    /// Send the event to --dead-letter-topic instead. Its key's later events go on without it
    DeadLetter,
    /// Log the event, and do not send it. Its key's later events go on without it
    Skip,
}

#[derive(Clone, Debug)]
pub struct PoisonRules {
    pub policy: Policy,
    /// Ids or positions of events to pass over.
    pub skip_events: Vec<String>,
    pub dead_letter_topic: String,
    pub topic_wait: Duration,
    pub max_parked_keys: usize,
}

/// The highest value of [`PoisonRules::max_parked_keys`].
pub const MOST_PARKED_KEYS: usize = 100_000;

/// The cause that is noted for an event in [`PoisonRules::skip_events`].
pub const NAMED_BY_SKIP_EVENT: &str = "--skip-event names it";

impl Default for PoisonRules {
    fn default() -> Self {
        Self {
            policy: Policy::default(),
            skip_events: Vec::new(),
            dead_letter_topic: "walpost.dead-letter".into(),
            topic_wait: Duration::from_secs(60),
            max_parked_keys: 10_000,
        }
    }
}

/// A broker's refusal of a batch for what is in it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Refusal {
    pub part: RefusedPart,
    /// The broker's error, for messages.
    pub reason: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RefusedPart {
    Topic,
    Timestamp,
    #[default]
    Other,
}

/// Why an event cannot be sent as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Defect {
    /// The topic is taken from this column, which is NULL.
    NullTopic(String),
    /// The template of its topic, of its key or of its subject cannot be filled in, for this reason.
    Topic(String),
    Key(String),
    Subject(String),
    /// This says which header cannot be made, and why.
    Header(String),
    /// This part does not fit its schema. The text names the schema and the member at fault.
    Misfit(RecordPart, String),
    /// This says why the registry has no usable schema for it. As with a missing topic, that makes no event poison.
    NoSchema(String),
    IllegalTopic,
    /// The topic's name is legal, but the broker refuses it.
    RefusedTopic,
    /// Its topic is the one that holds walpost's checkpoints.
    ReservedTopic,
    /// A missing or forbidden topic does not make an event poison. Only `park` ever stops waiting for it.
    MissingTopic,
    ForbiddenTopic,
    /// Postgres cannot convert the row to UTF-8, and has ended the stream with this message.
    Unconvertible(String),
    /// The headers column cannot be read as headers, for this reason.
    Headers(String),
    /// The payload column holds no envelope of Watermill's, for this reason.
    Envelope(&'static str),
    /// The message in the WAL cannot be read, for this reason.
    Message(&'static str),
    /// The payload inside a Watermill envelope is not in base64.
    NotBase64,
    IllegalPartition,
    /// It names this partition, which its topic does not have.
    NoSuchPartition(u32),
    IllegalTimestamp,
    /// The row has this size on the replication connection, which is over the limit for a row.
    RowTooLarge(usize),
    /// The row is too large, and the part that was kept does not give its topic and key.
    RowUnreadable(usize),
    /// The record has this size, which is over the producer's limit.
    TooLargeForProducer(usize),
    /// The record has this size, which is over its topic's limit.
    TooLargeForTopic(usize),
    /// The record has this size, which is over every broker's limit for a request.
    TooLargeForBroker(usize),
    /// The broker refused it as invalid, or its topic's settings show that the broker would.
    Invalid(Refusal),
    /// A dead letter would go to its own event's topic.
    OwnTopic,
    /// A parked event was released, but `--skip-event` names it.
    NamedBySkipEvent,
    /// Its dead letter has this defect.
    DeadLetter(Box<Defect>),
    /// It has this defect, and the limit on parked keys is reached.
    TooManyParkedKeys(Box<Defect>),
    /// It has this size, which is over the limit for a parked event.
    TooLargeToPark(usize),
}

impl Defect {
    /// The defect of a row or message of this size, whose middle was not read. `found` is what the rest of it showed.
    pub fn of_cut_row(size: usize, found: Option<&Self>, has_key: bool) -> Self {
        let has_topic = found.and_then(UnsendablePart::of) != Some(UnsendablePart::Topic);
        if has_topic && has_key { Self::RowTooLarge(size) } else { Self::RowUnreadable(size) }
    }

    /// Whether the defect is in the topic, so that every other event for that topic has it too.
    pub fn is_about_topic(&self) -> bool {
        match self {
            Self::DeadLetter(defect) => defect.is_about_topic(),
            _ => matches!(self, Self::MissingTopic | Self::ForbiddenTopic | Self::NoSchema(_)),
        }
    }
}

/// What keeps a parked event from ever being sent as it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum UnsendablePart {
    /// Its topic, or the key that a template was to give. Without them it has no place in any order.
    Topic,
    /// Its headers could not be read or made, or the payload in its envelope.
    Headers,
    /// Its payload was not kept.
    Size,
}

impl UnsendablePart {
    pub fn of(defect: &Defect) -> Option<Self> {
        match defect {
            Defect::NullTopic(_)
            | Defect::Topic(_)
            | Defect::Key(_)
            | Defect::IllegalTopic
            | Defect::ReservedTopic
            | Defect::Message(_)
            | Defect::Envelope(_) => Some(Self::Topic),
            Defect::Headers(_) | Defect::Header(_) | Defect::NotBase64 => Some(Self::Headers),
            Defect::RowTooLarge(_) | Defect::RowUnreadable(_) => Some(Self::Size),
            _ => None,
        }
    }
}

impl fmt::Display for Defect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NullTopic(column) => {
                write!(f, "its topic comes from column {column:?}, which is NULL")
            }
            Self::Topic(why) => write!(f, "its topic cannot be made: {why}"),
            Self::Key(why) => write!(f, "its key cannot be made: {why}"),
            Self::Subject(why) => write!(f, "the name of its schema cannot be made: {why}"),
            Self::Header(why) | Self::NoSchema(why) => f.write_str(why),
            Self::Misfit(part, why) => write!(f, "its {part} does not fit {why}"),
            Self::IllegalTopic => f.write_str("its topic is not a legal name for Kafka"),
            Self::RefusedTopic => f.write_str(
                "the broker refuses its topic, as it does one that differs from another only in . and _",
            ),
            Self::ReservedTopic => f.write_str("its topic holds walpost's checkpoints"),
            Self::MissingTopic => f.write_str("its topic does not exist"),
            Self::ForbiddenTopic => f.write_str("its topic is forbidden"),
            Self::Unconvertible(why) => write!(f, "Postgres cannot convert it to UTF-8: {why}"),
            Self::Headers(why) => write!(f, "its headers cannot be read: {why}"),
            Self::Envelope(why) => write!(f, "its envelope cannot be read: {why}"),
            Self::Message(why) => write!(f, "its message cannot be read: {why}"),
            Self::NotBase64 => f.write_str("the payload in its envelope is not in base64"),
            Self::IllegalPartition => f.write_str("its partition is not a whole number from 0"),
            Self::NoSuchPartition(number) => write!(f, "its topic has no partition {number}"),
            Self::IllegalTimestamp => f.write_str("its timestamp is not a time after the start of 1970"),
            Self::RowTooLarge(size) => write!(f, "its row is too large to read ({size} bytes)"),
            Self::RowUnreadable(size) => write!(
                f,
                "its row is too large to read ({size} bytes), and its topic or key is unknown"
            ),
            Self::TooLargeForProducer(size) => {
                write!(f, "it is too large for the producer (about {size} bytes)")
            }
            Self::TooLargeForTopic(size) => {
                write!(f, "it is too large for its topic (about {size} bytes)")
            }
            Self::TooLargeForBroker(size) => {
                write!(f, "it is too large for the brokers' socket.request.max.bytes (about {size} bytes)")
            }
            Self::Invalid(refusal) => write!(f, "the broker refuses it: {}", refusal.reason),
            Self::OwnTopic => f.write_str("it would go to the event's own topic"),
            Self::NamedBySkipEvent => f.write_str("--skip-event names it: use walpost parked skip"),
            Self::DeadLetter(defect) => {
                write!(f, "its dead letter cannot be sent to --dead-letter-topic: {defect}")
            }
            Self::TooManyParkedKeys(defect) => write!(f, "{defect}, and no more keys may be parked"),
            Self::TooLargeToPark(size) => write!(f, "it is too large to park ({size} bytes)"),
        }
    }
}
