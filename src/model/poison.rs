//! Why an event cannot be sent, and what the operator wants done about it.

use std::fmt;
use std::time::Duration;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Policy {
    /// Exit with code 3
    #[default]
    Halt,
    /// Store it and its key's later events in Postgres, for `walpost parked`
    Park,
    /// Send it to --dead-letter-topic instead
    DeadLetter,
    /// Log it, and go on without it
    Skip,
}

#[derive(Clone, Debug)]
pub struct PoisonRules {
    pub policy: Policy,
    /// Ids or positions of events to pass over.
    pub skip_events: Vec<String>,
    pub dead_letter_topic: String,
    pub topic_wait: Duration,
    pub most_parked_keys: usize,
}

/// The cause that is noted for an event in [`PoisonRules::skip_events`].
pub const NAMED_BY_SKIP_EVENT: &str = "--skip-event names it";

impl Default for PoisonRules {
    fn default() -> Self {
        Self {
            policy: Policy::default(),
            skip_events: Vec::new(),
            dead_letter_topic: "walpost.dead-letter".into(),
            topic_wait: Duration::from_secs(60),
            most_parked_keys: 10_000,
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
    IllegalTopic,
    /// The name is legal, and yet the broker will not have a topic of it.
    RefusedTopic,
    /// Its topic is the one that holds walpost's checkpoints.
    ReservedTopic,
    /// This and the next are no poison: only `park` ever stops waiting for them.
    MissingTopic,
    ForbiddenTopic,
    /// Postgres ended the stream at this row, in these words: it cannot convert it to UTF-8.
    Unconvertible(String),
    /// The headers column cannot be read as headers, for this reason.
    Headers(String),
    /// The payload column holds no envelope of Watermill's, for this reason.
    Envelope(&'static str),
    /// The payload inside such an envelope.
    NotBase64,
    IllegalPartition,
    /// Its topic has too few partitions to have this one.
    NoSuchPartition(u32),
    IllegalTimestamp,
    /// The row's size on the replication connection, which is past the limit for a row.
    RowTooLarge(usize),
    /// The same, and what was kept of the row does not give its topic and key.
    RowUnreadable(usize),
    /// The record's size, which is past a limit set on the producer.
    TooLargeForProducer(usize),
    /// The record's size, which is past its topic's limit.
    TooLargeForTopic(usize),
    /// The broker refused it as invalid.
    Invalid(Refusal),
    /// Of a dead letter: it would go to its event's topic.
    OwnTopic,
    /// It is parked and released, and yet is not to be sent.
    Unwanted,
    /// Its dead letter has this defect.
    Letter(Box<Defect>),
    /// It has this defect, and the limit on parked keys is reached.
    NoRoom(Box<Defect>),
    /// It would be parked, and is of this size, which is past the limit for that.
    TooLargeToPark(usize),
}

impl Defect {
    /// Whether any other event for that topic would fare the same.
    pub fn is_the_topics(&self) -> bool {
        match self {
            Self::Letter(defect) => defect.is_the_topics(),
            _ => matches!(self, Self::MissingTopic | Self::ForbiddenTopic),
        }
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

impl fmt::Display for Defect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NullTopic(column) => {
                write!(f, "its topic comes from column {column:?}, which is NULL")
            }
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
            Self::Invalid(refusal) => write!(f, "the broker refuses it: {}", refusal.reason),
            Self::OwnTopic => f.write_str("it would go to the event's own topic"),
            Self::Unwanted => f.write_str("--skip-event names it: use walpost parked skip"),
            Self::Letter(defect) => {
                write!(f, "its dead letter cannot be sent to --dead-letter-topic: {defect}")
            }
            Self::NoRoom(defect) => write!(f, "{defect}, and no more keys may be parked"),
            Self::TooLargeToPark(size) => write!(f, "it is too large to park ({size} bytes)"),
        }
    }
}
