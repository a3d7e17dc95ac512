//! The small summaries of rows and records that a comparison works with. Payloads, keys and ids are
//! reduced to hashes, so that a summary has a fixed size however large the event is.

use borsh::{BorshDeserialize, BorshSerialize};
use openssl::sha::Sha256;

use super::status::DeliveryStatus;
use crate::kafka::Record;
use crate::kafka::router::partition_hash;
use crate::model::encoding::RecordPart;
use crate::model::event::{Event, Position};
use crate::model::header;
use crate::model::poison::UnsendablePart;
use crate::resend::table::{RowLocator, RowMetadata};

/// The values that `recover` and a backfill give the header [`header::REPLAY`].
pub const RECOVERED: &str = "recover";
pub const BACKFILLED: &str = "backfill";

/// The hash of a topic and an event id. With 128 bits, no two events share one.
pub(super) type IdHash = [u64; 2];

/// Sorts the rows of one key into the order of their events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub struct OrderInKey {
    /// The row's version. A row without a version is given the highest version before it.
    pub rank: Option<i64>,
    is_unversioned: bool,
    pub sequence: i64,
    pub locator: RowLocator,
}

impl OrderInKey {
    pub fn version(self) -> Option<i64> {
        self.rank.filter(|_| !self.is_unversioned)
    }
}

/// A summary of a row. See [`RowMetadata`] for the fields that come from there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub struct RowDigest {
    pub order: OrderInKey,
    /// The hash of the topic and the key.
    pub key: Option<u64>,
    pub content_hash: u64,
    pub time: Option<i64>,
    pub size: u32,
    /// An index into the comparison's topics.
    pub topic: u32,
    /// The partitioner's hash, which gives the row's Kafka partition.
    pub partition_hash: Option<u32>,
    pub is_past_horizon: bool,
    pub may_have_wrapped: bool,
}

impl RowDigest {
    pub fn of(event: &Event, metadata: RowMetadata, topic_index: u32) -> Self {
        let RowMetadata { locator, sequence, time, is_past_horizon, may_have_wrapped, unread } =
            metadata;
        let (topic, key) = (event.topic.as_bytes(), event.in_record(RecordPart::Key));
        let rank = event.get(&event.version).and_then(parse);
        let size = unread.map_or(event.size(), |unread| unread.row_bytes);
        Self {
            key: key.map(|key| hash_name(topic, key)[0]),
            order: OrderInKey { rank, is_unversioned: rank.is_none(), sequence, locator },
            content_hash: content_hash_of(event),
            size: size.try_into().unwrap_or(u32::MAX),
            partition_hash: partition_hash(event),
            topic: topic_index,
            time,
            is_past_horizon,
            may_have_wrapped,
        }
    }
}

/// How a record got into Kafka.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub enum RecordOrigin {
    /// It was streamed. These are its position's epoch, commit LSN and ordinal.
    Stream(u16, u64, u32),
    /// `recover` or a backfill sent it.
    Recovered,
    /// `replay` sent it.
    Replayed,
    /// Another producer sent it.
    Unknown,
}

/// A summary of a record. Its hashes can be compared with those of a [`RowDigest`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub struct RecordDigest {
    pub partition: u32,
    pub offset: i64,
    pub content_hash: u64,
    pub key: Option<u64>,
    pub version: Option<i64>,
    pub time: i64,
    pub origin: RecordOrigin,
    pub is_replaced: bool,
}

impl RecordDigest {
    /// Returns `None` for a record that has no event id.
    pub fn of(topic: &str, id_header: &str, record: &Record<'_>) -> Option<(IdHash, Self)> {
        let (mut id, mut version, mut origin, mut is_replaced) =
            (None, None, RecordOrigin::Unknown, false);
        let headers = record.headers().inspect(|&(name, value)| {
            match str::from_utf8(name).unwrap_or_default() {
                name if name == id_header => id = value,
                header::AGGREGATE_VERSION => version = value.and_then(parse),
                header::POSITION => {
                    let stream =
                        |at: Position| RecordOrigin::Stream(at.epoch, at.commit.0, at.ordinal);
                    origin = value.and_then(parse).map_or(RecordOrigin::Unknown, stream);
                }
                header::REPLAY
                    if [RECOVERED, BACKFILLED]
                        .iter()
                        .any(|mark| value == Some(mark.as_bytes())) =>
                {
                    origin = RecordOrigin::Recovered
                }
                header::REPLAY => origin = RecordOrigin::Replayed,
                header::REPLACED => is_replaced = true,
                _ => {}
            }
        });
        let content_hash = content_hash(record.key(), record.value(), headers);
        let digest = Self {
            partition: record.partition(),
            offset: record.offset(),
            content_hash,
            key: record.key().map(|key| hash_name(topic.as_bytes(), key)[0]),
            version,
            time: record.timestamp().unwrap_or(i64::MAX),
            origin,
            is_replaced,
        };
        Some((hash_name(topic.as_bytes(), id?), digest))
    }
}

/// Something that shows what has become of an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub(super) enum Trace {
    /// Against some schema, the row with `row_hash` gives a record with `record_hash`. It sorts before the records.
    Encoding { record_hash: u64, row_hash: u64 },
    /// Kafka has a record with the event's id.
    Record(RecordDigest),
    /// The `walpost` schema has the event or its outcome. `is_first` says that it is the first
    /// parked event of its key.
    Stored { status: DeliveryStatus, is_first: bool },
}

fn parse<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// Hashes an event id or a key, together with its topic.
pub(super) fn hash_name(topic: &[u8], name: &[u8]) -> IdHash {
    hash([Some(topic), Some(name)])
}

/// Hashes the event as its row has it, before any encoding.
pub(super) fn content_hash_of(event: &Event) -> u64 {
    hash_event(event, Event::unencoded)
}

pub(super) fn record_hash_of(event: &Event) -> u64 {
    hash_event(event, Event::in_record)
}

/// An event whose row was not read whole gets a hash that no record has, and above all no tombstone.
fn hash_event(event: &Event, bytes_of: fn(&Event, RecordPart) -> Option<&[u8]>) -> u64 {
    let headers = event.headers().map(|(name, value)| (name.as_bytes(), value));
    let hash =
        content_hash(bytes_of(event, RecordPart::Key), bytes_of(event, RecordPart::Value), headers);
    match event.defect.as_ref().and_then(UnsendablePart::of) {
        Some(UnsendablePart::Size) => !hash,
        _ => hash,
    }
}

/// Hashes everything that a record must share with its row. The order of differently named headers
/// is ignored, because the relay that walpost replaced may have used another order. Headers that
/// walpost or Debezium adds while sending are left out.
fn content_hash<'a>(
    key: Option<&'a [u8]>,
    value: Option<&'a [u8]>,
    headers: impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)>,
) -> u64 {
    let own = header::ADDED_WHILE_SENDING.map(str::as_bytes);
    let is_from_row = |name: &[u8]| !own.contains(&name) && !name.starts_with(b"__debezium.");
    let mut headers: Vec<_> = headers.filter(|(name, _)| is_from_row(name)).collect();
    headers.sort_by_key(|&(name, _)| name);
    hash(
        [key, value]
            .into_iter()
            .chain(headers.into_iter().flat_map(|(name, value)| [Some(name), value])),
    )[0]
}

fn hash<'a>(parts: impl IntoIterator<Item = Option<&'a [u8]>>) -> IdHash {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update(&part.map_or(u32::MAX, |bytes| bytes.len() as u32).to_be_bytes());
        hash.update(part.unwrap_or_default());
    }
    let hash = hash.finish();
    let (words, _) = hash.as_chunks();
    [words[0], words[1]].map(u64::from_be_bytes)
}
