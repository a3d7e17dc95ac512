//! Whether a pipeline's events flow, and if they do not, why. The log, the commands, the probes, the metrics
//! and the page all show this one state.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use super::advice::Advice;
use super::error::Error;
use super::event::Position;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Streaming,
    /// This process waits for the slot, and knows of no trouble that its holder has.
    StandingBy,
    Trouble(Trouble),
}

/// Why events do not flow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trouble {
    pub kind: TroubleKind,
    /// It is unknown for trouble that was found in the catalog.
    pub since: Option<SystemTime>,
    /// The event that holds the stream up, if one does.
    pub position: Option<Position>,
    /// The cause, and the way on.
    pub error: Error,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TroubleKind {
    /// The stream goes on by itself once this is there.
    Waiting(Awaited),
    /// The leader has stopped at an event that it cannot send.
    Halted,
    /// The leader has stopped, or could not start, for another reason that needs an operator.
    Broken,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Awaited {
    Postgres,
    Kafka,
    Topic(String),
    /// The schema registry is unavailable, or lacks a schema.
    Registry,
    /// No process holds the slot.
    Leader,
    /// A table that matches `--table` is not in the stream yet. The events of the other tables flow.
    Publication,
}

impl Awaited {
    pub const NAMES: [&str; 6] =
        ["postgres", "kafka", "topic", "registry", "leader", "publication"];

    pub fn name(&self) -> &'static str {
        match self {
            Self::Postgres => "postgres",
            Self::Kafka => "kafka",
            Self::Topic(_) => "topic",
            Self::Registry => "registry",
            Self::Leader => "leader",
            Self::Publication => "publication",
        }
    }
}

impl TroubleKind {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Waiting(_) => "waiting",
            Self::Halted => "halted",
            Self::Broken => "broken",
        }
    }

    pub fn awaited(&self) -> Option<&Awaited> {
        match self {
            Self::Waiting(awaited) => Some(awaited),
            _ => None,
        }
    }

    pub fn topic(&self) -> Option<&str> {
        match self {
            Self::Waiting(Awaited::Topic(topic)) => Some(topic),
            _ => None,
        }
    }
}

impl fmt::Display for TroubleKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Waiting(Awaited::Postgres) => f.write_str("waiting for Postgres"),
            Self::Waiting(Awaited::Kafka) => f.write_str("waiting for Kafka"),
            Self::Waiting(Awaited::Topic(topic)) => write!(f, "waiting for topic {topic:?}"),
            Self::Waiting(Awaited::Registry) => f.write_str("waiting for the schema registry"),
            Self::Waiting(Awaited::Leader) => f.write_str("waiting for a leader"),
            Self::Waiting(Awaited::Publication) => {
                f.write_str("waiting for a table to be published")
            }
            Self::Halted | Self::Broken => f.write_str(self.name()),
        }
    }
}

impl Trouble {
    /// Trouble that begins now.
    pub fn new(kind: TroubleKind, error: Error) -> Self {
        // Postgres stores no finer time, and a stored trouble must equal the one that was written.
        let micros = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros();
        let since = UNIX_EPOCH + Duration::from_micros(micros as u64);
        Self { kind, since: Some(since), position: None, error }
    }

    pub fn waiting(awaited: Awaited, error: Error) -> Self {
        Self::new(TroubleKind::Waiting(awaited), error)
    }

    /// Trouble whose beginning nobody has seen.
    pub fn found(kind: TroubleKind, error: Error) -> Self {
        Self { kind, since: None, position: None, error }
    }

    #[must_use]
    pub fn at(self, position: Option<Position>) -> Self {
        Self { position, ..self }
    }

    pub fn age(&self) -> Option<Duration> {
        self.since.map(|since| since.elapsed().unwrap_or_default())
    }

    pub fn since_text(&self) -> Option<String> {
        self.since.map(|since| humantime::format_rfc3339_seconds(since).to_string())
    }
}

impl Health {
    pub const NAMES: [&str; 5] = ["streaming", "standing_by", "waiting", "halted", "broken"];

    pub fn name(&self) -> &'static str {
        match self {
            Self::Streaming => "streaming",
            Self::StandingBy => "standing_by",
            Self::Trouble(trouble) => trouble.kind.name(),
        }
    }

    pub fn trouble(&self) -> Option<&Trouble> {
        match self {
            Self::Trouble(trouble) => Some(trouble),
            _ => None,
        }
    }

    /// The trouble that makes a command fail. A pipeline that is merely not running may be meant to rest.
    pub fn problem(&self) -> Option<&Trouble> {
        self.trouble().filter(|trouble| trouble.kind != TroubleKind::Waiting(Awaited::Leader))
    }

    pub fn to_json(&self) -> Value {
        let trouble = self.trouble();
        let detail = trouble.map(|trouble| trouble.error.details().join(" "));
        json!({
            "state": self.name(),
            "waiting_for": trouble.and_then(|trouble| trouble.kind.awaited()).map(Awaited::name),
            "topic": trouble.and_then(|trouble| trouble.kind.topic()),
            "since": trouble.and_then(Trouble::since_text),
            "position": trouble.and_then(|trouble| trouble.position).map(|at| at.to_string()),
            "cause": trouble.map(|trouble| &trouble.error.cause),
            "detail": detail.filter(|detail| !detail.is_empty()),
            "next": trouble.and_then(|trouble| trouble.error.next.as_ref()).map(Advice::text),
        })
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Streaming => f.write_str("streaming"),
            Self::StandingBy => f.write_str("standing by"),
            Self::Trouble(trouble) => {
                trouble.kind.fmt(f)?;
                trouble.since_text().map_or(Ok(()), |since| write!(f, " since {since}"))
            }
        }
    }
}
