//! An operator's way to the parked events of a slot.

use std::collections::HashSet;

use postgres_protocol::escape::escape_literal;

use super::row::{self, COLUMNS, ascii};
use crate::model::event::{Event, Label, Position, is_hex_name};
use crate::model::name::SlotName;
use crate::model::parking::{ParkedEvent, ParkedQueueId};
use crate::postgres::Connection;
use crate::postgres::PgError;

type Result<T> = std::result::Result<T, PgError>;

/// A key, an event with no key, or a whole topic, that has parked events.
#[derive(Debug)]
pub struct Block {
    /// The event that blocks it, or else its first.
    pub event: Label,
    pub is_whole_topic: bool,
    /// If not, it is being drained.
    pub is_stuck: bool,
    pub cause: Option<String>,
    pub events: u64,
    pub age_seconds: u64,
}

pub enum Target<'a> {
    Event(Position),
    Topic(&'a str),
    All,
}

pub enum Decision {
    Retry,
    Skip,
    DeadLetter,
    Replace(Vec<u8>),
}

impl Decision {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Retry => "retry",
            Self::Skip => "skip",
            Self::DeadLetter => "dead-letter",
            Self::Replace(_) => "replace",
        }
    }
}

const OF_SLOT: &str = "pipeline = (SELECT pipeline FROM walpost.parking WHERE slot = $1)";

/// The oldest first: all, or just one.
pub async fn blocks(
    db: &mut Connection,
    slot: &SlotName,
    only: Option<ParkedQueueId>,
) -> Result<Vec<Block>> {
    let sql = format!(
        "SELECT position, encode(substr(topic, 1, 257), 'hex'), encode(substr(key, 1, 257), 'hex'),
                encode(substr(event_id, 1, 257), 'hex'), unit = sha256('t' || topic), is_stuck, cause,
                events, greatest(extract(epoch FROM now() - since), 0)::bigint
         FROM (SELECT pipeline, coalesce(min(position) FILTER (WHERE is_stuck), min(position)), count(*), min(parked_at)
               FROM walpost.parked WHERE {OF_SLOT} AND ($2 = '' OR unit = decode($2, 'hex'))
               GROUP BY pipeline, unit) units(pipeline, position, events, since)
         JOIN walpost.parked USING (pipeline, position) ORDER BY since, position"
    );
    let only = only.map(|unit| unit.to_string()).unwrap_or_default();
    let mut blocks = Vec::new();
    for row in db.query(&sql, &[slot.as_str(), &only]).await? {
        let mut event = Event::default();
        event.reset(row.get(0)?);
        event.topic = String::from_utf8_lossy(&row.hex(1)?.unwrap_or_default()).into();
        event.key = row.hex(2)?.map(|key| event.store(&key));
        event.id = row.hex(3)?.map(|id| event.store(&id));
        blocks.push(Block {
            event: event.label(),
            is_whole_topic: row.is_true(4),
            is_stuck: row.is_true(5),
            cause: row.get_opt(6)?,
            events: row.get(7)?,
            age_seconds: row.get(8)?,
        });
    }
    Ok(blocks)
}

/// Every key and topic that is blocked, at one probe of the index each.
pub async fn units(db: &mut Connection, slot: &SlotName) -> Result<HashSet<ParkedQueueId>> {
    let sql = format!(
        "WITH RECURSIVE found(last) AS (
             SELECT ''::bytea UNION ALL
             SELECT (SELECT unit FROM walpost.parked WHERE {OF_SLOT} AND unit > last ORDER BY unit LIMIT 1)
             FROM found WHERE last IS NOT NULL)
         SELECT encode(last, 'hex') FROM found WHERE last > ''"
    );
    db.query(&sql, &[slot.as_str()]).await?.iter().map(|row| row.get(0)).collect()
}

/// An event with an id that is parked, or has an outcome.
pub struct Fate<'a> {
    pub topic: Vec<u8>,
    pub event_id: Vec<u8>,
    /// `None` while it is parked.
    pub outcome: Option<&'a [u8]>,
    /// Among the parked events of its key.
    pub is_first: bool,
}

/// One statement reads both tables, so an event that moves from one to the other is in either.
pub async fn for_each_fate<E>(
    db: &mut Connection,
    slot: &SlotName,
    mut see: impl FnMut(Fate<'_>) -> std::result::Result<(), E>,
) -> Result<std::result::Result<(), E>> {
    let of_slot = OF_SLOT.replace("$1", &escape_literal(slot.as_str()));
    let sql = format!(
        "SELECT encode(topic, 'hex'), encode(event_id, 'hex'), outcome, is_first FROM (
             SELECT topic, event_id, NULL AS outcome, row_number() OVER (PARTITION BY topic, key ORDER BY position) = 1 AS is_first
             FROM walpost.parked WHERE {of_slot}
             UNION ALL
             SELECT topic, event_id, outcome, false FROM walpost.outcomes WHERE {of_slot}
         ) fates WHERE event_id IS NOT NULL"
    );
    let read = db.for_each(&sql, |text, spans| {
        let value = |column: usize| text.get(spans.get(column)?.clone()?);
        let bytes =
            |column| value(column).and_then(|digits| hex::decode(digits).ok()).unwrap_or_default();
        see(Fate {
            topic: bytes(0),
            event_id: bytes(1),
            outcome: value(2),
            is_first: value(3) == Some(b"t"),
        })
    });
    read.await
}

/// The first few events that have this id or position.
pub async fn positions_of(
    db: &mut Connection,
    slot: &SlotName,
    name: &str,
) -> Result<Vec<Position>> {
    let name = name.trim();
    let spellings = match is_hex_name(name) {
        true => [name.to_owned(), name.to_lowercase(), name.to_uppercase()],
        false => [name; 3].map(str::to_owned),
    };
    let [typed, lower, upper] = spellings.map(hex::encode);
    let position =
        name.parse::<Position>().map(|position| position.to_string()).unwrap_or_default();
    let sql = format!(
        "SELECT position FROM walpost.parked WHERE {OF_SLOT}
         AND (position = $2 OR event_id IN (decode($3, 'hex'), decode($4, 'hex'), decode($5, 'hex')))
         ORDER BY 1 LIMIT 5"
    );
    let rows = db.query(&sql, &[slot.as_str(), &position, &typed, &lower, &upper]).await?;
    rows.iter().map(|row| row.get(0)).collect()
}

pub async fn event(
    db: &mut Connection,
    slot: &SlotName,
    position: Position,
) -> Result<Option<ParkedEvent>> {
    db.allow_long_rows();
    let sql = format!("SELECT {COLUMNS} FROM walpost.parked WHERE {OF_SLOT} AND position = $2");
    let row = db.query_opt(&sql, &[slot.as_str(), &position.to_string()]).await?;
    row.as_ref().map(row::read).transpose()
}

/// Gives the number of events that it applies to.
pub async fn decide(
    db: &mut Connection,
    slot: &SlotName,
    decision: &Decision,
    target: &Target<'_>,
    operator: &str,
) -> Result<u64> {
    let (position, topic) = match target {
        Target::Event(position) => (position.to_string(), String::new()),
        Target::Topic(topic) => (String::new(), format!("\\x{}", hex::encode(topic))),
        Target::All => Default::default(),
    };
    let payload = match decision {
        Decision::Replace(payload) => format!("\\x{}", hex::encode(payload)),
        _ => String::new(),
    };
    let sql = "
        BEGIN READ WRITE; SET LOCAL synchronous_commit = on;
        SELECT walpost.decide($1, $2, nullif($3, ''), nullif($4, '')::bytea, nullif($5, '')::bytea, nullif($6, ''));
        COMMIT";
    let params = [slot.as_str(), decision.name(), &position, &topic, &payload, &ascii(operator)];
    db.query_one(sql, &params).await?.get(0)
}
