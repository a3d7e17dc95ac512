//! What is kept of each row and record while they are compared: hashes, and where to find them again.

use borsh::{BorshDeserialize, BorshSerialize};
use openssl::sha::Sha256;

use super::archive::{RowLocator, RowMetadata};
pub use super::status::DeliveryStatus;
use crate::kafka::Record;
use crate::kafka::router::partition_hash;
use crate::model::event::{Event, Position};
use crate::model::header;

/// The values of [`header::REPLAY`] from `recover` and from a backfill.
pub(super) const RECOVERED: &str = "recover";
pub(super) const BACKFILLED: &str = "backfill";

/// Of a topic and an event id. It is wide enough that no two events share one.
pub(super) type IdHash = [u64; 2];

/// A row's place among those of its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub(super) struct OrderInKey {
    /// Its version, or the version that it follows.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub(super) struct RowDigest {
    pub order: OrderInKey,
    pub key: Option<u64>,
    pub content_hash: u64,
    /// No later than it was sent, in milliseconds since 1970. `None` when nothing says so.
    pub time: Option<i64>,
    pub size: u32,
    /// An index into the topics of the comparison.
    pub topic: u32,
    /// What picks its partition.
    pub partition_hash: Option<u32>,
    pub is_past_horizon: bool,
    /// Its `xmin` is past the horizon, and its date says that it is 2^32 transactions older.
    pub may_have_wrapped: bool,
}

impl RowDigest {
    pub fn of(event: &Event, metadata: RowMetadata, topic_index: u32) -> Self {
        let RowMetadata { locator, sequence, time, is_past_horizon, may_have_wrapped } = metadata;
        let (topic, key) = (event.topic.as_bytes(), event.get(&event.key));
        let rank = event.get(&event.version).and_then(parse);
        let headers = event.headers().map(|(name, value)| (name.as_bytes(), value));
        Self {
            key: key.map(|key| hash_name(topic, key)[0]),
            order: OrderInKey { rank, is_unversioned: rank.is_none(), sequence, locator },
            content_hash: content_hash(key, event.get(&event.payload), headers),
            size: event.size().try_into().unwrap_or(u32::MAX),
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
pub(super) enum RecordOrigin {
    /// With the parts of its position.
    Stream(u16, u64, u32),
    Recovered,
    Replayed,
    /// From another producer.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub(super) struct RecordDigest {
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
    /// `None` for a record with no id.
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

/// Something that Kafka or the `walpost` schema has of an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub(super) enum Trace {
    Record(RecordDigest),
    /// `is_first` among the parked events of its key.
    Stored {
        standing: DeliveryStatus,
        is_first: bool,
    },
}

fn parse<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

pub(super) fn hash_name(topic: &[u8], name: &[u8]) -> IdHash {
    hash([Some(topic), Some(name)])
}

/// Of all that a record must share with its row. The relay that walpost took over from may have put
/// the headers in another order, and Debezium adds its own.
fn content_hash<'a>(
    key: Option<&'a [u8]>,
    value: Option<&'a [u8]>,
    headers: impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)>,
) -> u64 {
    let own = [header::POSITION, header::REPLAY, header::REPLACED].map(str::as_bytes);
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
