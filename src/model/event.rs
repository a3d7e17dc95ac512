//! Places in the WAL, the event that an outbox row becomes, and what can become of that event.

use std::fmt;
use std::num::NonZeroU32;
use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Instant;

use super::encoding::{Encoding, PerPart, RecordPart};
use super::poison::{Defect, Refusal};

/// A byte position in the WAL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lsn(pub u64);

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl FromStr for Lsn {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let half = |digits| u32::from_str_radix(digits, 16).map(u64::from).ok();
        (text.trim().split_once('/'))
            .and_then(|(high, low)| Some(Self(half(high)? << 32 | half(low)?)))
            .ok_or("an LSN is written like 16/B374D848")
    }
}

/// An event's place in commit order. A row's own LSN would not do: rows loaded by COPY share one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position {
    pub epoch: u16,
    pub commit: Lsn,
    /// Counts the transaction's outbox inserts from 0.
    pub ordinal: u32,
}

impl Position {
    /// The `walpost-position` header. It sorts as text the way positions sort.
    pub fn to_text(self) -> [u8; 30] {
        fn fill(digits: &mut [u8], mut value: u64) {
            for digit in digits.iter_mut().rev() {
                *digit = b"0123456789ABCDEF"[(value & 15) as usize];
                value >>= 4;
            }
        }
        let mut text = [b'-'; 30];
        fill(&mut text[..4], self.epoch.into());
        fill(&mut text[5..21], self.commit.0);
        fill(&mut text[22..], self.ordinal.into());
        text
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(&self.to_text()))
    }
}

impl FromStr for Position {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut parts = text.splitn(3, '-');
        let mut part = || parts.next().unwrap_or_default();
        Ok(Self {
            epoch: u16::from_str_radix(part(), 16)?,
            commit: Lsn(u64::from_str_radix(part(), 16)?),
            ordinal: u32::from_str_radix(part(), 16)?,
        })
    }
}

/// An event's position and its commit time. The time tells the commit apart from one that a restored
/// database has written at the same LSN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TimedPosition {
    pub position: Position,
    /// In microseconds since 2000.
    pub committed_at: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Delivery {
    AtLeastOnce,
    ExactlyOnce,
}

impl Delivery {
    pub fn name(self) -> &'static str {
        match self {
            Self::AtLeastOnce => "at-least-once",
            Self::ExactlyOnce => "exactly-once",
        }
    }
}

/// How a key picks its partition. Each client library has its own way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Partitioner {
    /// Hash keys as the Java client, Kafka Connect, franz-go and KafkaJS do
    #[default]
    Murmur2,
    /// Hash keys as Sarama and Watermill do
    Fnv1a,
    /// Hash keys as librdkafka and the clients that are built on it do
    Crc32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    ByKey(Partitioner),
    Partition(u32),
}

impl Default for Placement {
    fn default() -> Self {
        Self::ByKey(Partitioner::default())
    }
}

/// A range in [`Event::bytes`]. `None` is SQL's NULL and Kafka's null.
pub type Span = Option<Range<usize>>;

/// An event, as the Kafka record that it becomes. All its values share one buffer, and the stream refills a single `Event`, so
/// mapping a row of text allocates nothing.
#[derive(Clone, Debug, Default)]
pub struct Event {
    pub position: Position,
    pub topic: String,
    pub bytes: Vec<u8>,
    pub id: Span,
    pub key: Span,
    pub payload: Span,
    pub version: Span,
    pub placement: Placement,
    /// In milliseconds since 1970. Without one, a record has the time of its sending.
    pub timestamp: Option<i64>,
    /// What is wrong with the row. The rest is filled in as far as it could be.
    pub defect: Option<Defect>,
    /// The SQL name of the row's table, if the row is from the stream of a set of tables.
    pub table: Option<Arc<str>>,
    pub encoding: Encoding,
    header_names: String,
    headers: Vec<(Range<usize>, Span)>,
}

impl Event {
    /// What one unusually large event may leave allocated in each buffer.
    const KEEP_BYTES: usize = 1 << 20;
    /// Kafka's framing of a record alone in its batch, and of a header, at their longest.
    const RECORD_FRAMING: usize = 100;
    const HEADER_FRAMING: usize = 10;

    pub fn reset(&mut self, position: Position) {
        let largest = self.bytes.capacity().max(self.header_names.capacity());
        if largest.max(self.encoding.capacity()) > Self::KEEP_BYTES {
            *self = Self::default();
        }
        self.position = position;
        self.topic.clear();
        self.bytes.clear();
        self.clear_headers();
        (self.id, self.key, self.payload, self.version) = (None, None, None, None);
        (self.placement, self.timestamp, self.defect, self.table) = Default::default();
        self.encoding.forget();
        self.encoding.subjects = PerPart::default();
    }

    /// A copy that has only its position, topic, id and key.
    pub fn name_only(&self) -> Self {
        let mut copy =
            Self { position: self.position, topic: self.topic.clone(), ..Self::default() };
        copy.id = self.get(&self.id).map(|id| copy.store(id));
        copy.key = self.get(&self.key).map(|key| copy.store(key));
        copy
    }

    pub fn store(&mut self, value: &[u8]) -> Range<usize> {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(value);
        start..self.bytes.len()
    }

    pub fn get(&self, span: &Span) -> Option<&[u8]> {
        span.clone().map(|range| &self.bytes[range])
    }

    pub fn span(&self, part: RecordPart) -> &Span {
        match part {
            RecordPart::Key => &self.key,
            RecordPart::Value => &self.payload,
        }
    }

    /// The key or the payload, before any encoding against a schema.
    pub fn unencoded(&self, part: RecordPart) -> Option<&[u8]> {
        self.get(self.span(part))
    }

    /// The key or the value, as Kafka gets it.
    pub fn in_record(&self, part: RecordPart) -> Option<&[u8]> {
        self.encoding.get(part).or_else(|| self.unencoded(part))
    }

    /// The value of the last header of this name, unless it is null.
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        self.headers().filter(|(own, _)| *own == name).last()?.1
    }

    pub fn push_header(&mut self, name: &str, value: Span) {
        let start = self.header_names.len();
        self.header_names.push_str(name);
        self.headers.push((start..self.header_names.len(), value));
    }

    pub fn add_header(&mut self, name: &str, value: &[u8]) {
        let value = self.store(value);
        self.push_header(name, Some(value));
    }

    pub fn remove_header(&mut self, name: &str) {
        self.headers.retain(|(own, _)| self.header_names[own.clone()] != *name);
    }

    pub fn clear_headers(&mut self) {
        self.header_names.clear();
        self.headers.clear();
    }

    pub fn headers(&self) -> impl ExactSizeIterator<Item = (&str, Option<&[u8]>)> {
        self.headers.iter().map(|(name, value)| (&self.header_names[name.clone()], self.get(value)))
    }

    /// An upper bound on the uncompressed batch that holds only this event.
    pub fn size(&self) -> usize {
        RecordPart::BOTH.into_iter().fold(self.unencoded_size(), |size, part| {
            let length = |bytes: Option<&[u8]>| bytes.map_or(0, <[u8]>::len);
            match self.encoding.get(part) {
                Some(encoded) => size - length(self.unencoded(part)) + encoded.len(),
                None => size,
            }
        })
    }

    /// The same for the event as it is parked, which is before any encoding.
    pub fn unencoded_size(&self) -> usize {
        Self::RECORD_FRAMING
            + self.bytes.len()
            + self.header_names.len()
            + self.headers.len() * Self::HEADER_FRAMING
    }

    /// A lower bound on the same batch: the bytes of the key, the payload and the headers.
    pub fn bare_size(&self) -> usize {
        let headers = self.headers.iter().filter_map(|(_, value)| value.as_ref().map(Range::len));
        let parts = RecordPart::BOTH.into_iter().filter_map(|part| self.in_record(part));
        self.header_names.len() + headers.chain(parts.map(<[u8]>::len)).sum::<usize>()
    }

    /// Whether `name` is its id or its position. Hex digits may be in either case.
    fn is_named(&self, name: &str) -> bool {
        let (is_hex, name) = (is_hex_name(name.trim()), name.trim().as_bytes());
        let matches = |text: &[u8]| text == name || (is_hex && text.eq_ignore_ascii_case(name));
        self.get(&self.id).is_some_and(matches) || matches(&self.position.to_text())
    }

    pub fn is_named_in(&self, names: &[String]) -> bool {
        names.iter().any(|name| self.is_named(name))
    }

    pub fn label(&self) -> Label {
        const LONGEST: usize = 256;
        let text = |bytes: &[u8]| {
            let shown = String::from_utf8_lossy(&bytes[..bytes.len().min(LONGEST)]);
            format!("{shown}{}", if bytes.len() > LONGEST { "…" } else { "" })
        };
        Label {
            position: self.position,
            id: self.get(&self.id).map(text),
            key: self.get(&self.key).map(text),
            topic: text(self.topic.as_bytes()),
        }
    }
}

/// Whether it is written like a uuid or a position.
pub fn is_hex_name(name: &str) -> bool {
    name.contains('-') && name.bytes().all(|b| b == b'-' || b.is_ascii_hexdigit())
}

/// Names an event to an operator. It leaves out the payload, which may be private.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    pub position: Position,
    pub id: Option<String>,
    pub key: Option<String>,
    pub topic: String,
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.id {
            Some(id) => write!(f, "event {id} (")?,
            None => write!(f, "the event at {} (", self.position)?,
        }
        match &self.key {
            Some(key) => write!(f, "key {key:?}, topic {:?})", self.topic),
            None => write!(f, "no key, topic {:?})", self.topic),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Poison {
    pub event: Label,
    pub defect: Defect,
}

/// What Kafka said about one record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeliveryReport {
    Acknowledged,
    /// The broker refused the record's batch for its size.
    TooLarge,
    /// The broker refused the record's batch for what is in it.
    Invalid(Refusal),
    /// An ACL does not allow writes to its topic.
    Forbidden,
    /// Not acknowledged, for a reason that is no fault of the record's.
    Failed(String),
    /// Withdrawn because another record failed.
    Withdrawn,
}

/// What must be known of a topic before anything is sent to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TopicInfo {
    pub partitions: NonZeroU32,
    /// When the broker was asked, so the count is no older than this.
    pub counted_at: Instant,
    /// The topic's `max.message.bytes`, when the broker tells.
    pub largest_batch: Option<usize>,
}

/// What a topic's settings demand of a record, apart from its size. By default they demand nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RecordRules {
    /// The topic is compacted.
    pub needs_key: bool,
    /// How many milliseconds a timestamp may be before the broker's time, and how many after it.
    pub most_before: Option<i64>,
    pub most_after: Option<i64>,
    /// When the settings were read, by walpost's clock, in milliseconds since 1970.
    pub read_at: i64,
}

/// All that a look-up finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FoundTopic {
    pub info: TopicInfo,
    pub rules: RecordRules,
}

impl From<TopicInfo> for FoundTopic {
    fn from(info: TopicInfo) -> Self {
        Self { info, rules: RecordRules::default() }
    }
}

/// A look-up of all the topics in use, ahead of their next events.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refresh {
    pub topics: Vec<String>,
    /// Whether their limits on records are read too. Their partitions are always counted.
    pub has_limits: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lsn_reads_and_prints_as_postgres_does() {
        assert_eq!("16/B374D848".parse(), Ok(Lsn(0x16_B374_D848)));
        assert_eq!(Lsn(0x16_0000_0A48).to_string(), "16/A48");
        for bad in ["", "16", "16/", "1/100000000", "x/1"] {
            assert!(bad.parse::<Lsn>().is_err(), "{bad}");
        }
    }

    #[test]
    fn position_has_fixed_widths() {
        let position = Position { epoch: 1, commit: Lsn(0x16_B374_D848), ordinal: 26 };
        assert_eq!(position.to_string(), "0001-00000016B374D848-0000001A");
    }
}
