//! Brings each row together with its traces, by id, and sorts the result by key.

use borsh::{BorshDeserialize, BorshSerialize};

use super::evidence::Topic;
use super::facts::{DeliveryStatus, Id, Origin, RecordDigest, Row, Trace};
use super::progress;
use super::sorter::{Sorted, Sorter};
use crate::model::error::{Error, Result};

/// Of rows, or of different records, that share an id.
const MOST_NAMESAKES: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub(super) struct Matched {
    pub row: Row,
    /// `None` for a row with no trace.
    pub standing: Option<DeliveryStatus>,
    pub first: Option<RecordDigest>,
    pub copies: u32,
    pub is_first_parked: bool,
}

/// In descending order a key's records come before its rows.
#[derive(PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub(super) enum Entry {
    Row(Matched),
    /// Any record of a compacted topic, or a stranger: one of an event that was not selected.
    Record {
        version: Option<i64>,
        time: i64,
        is_stranger: bool,
    },
}

type ByKey = Sorter<(Option<u64>, Entry)>;

pub(super) fn match_by_id(
    mut rows: Sorted<(Option<Id>, Row)>,
    mut traces: Sorted<(Id, Trace)>,
    count: u64,
    topics: &[Topic],
) -> Result<ByKey> {
    let (mut by_key, bar) = (ByKey::descending(), progress::bar("matching", count));
    let (mut namesakes, mut found) = (Vec::new(), Found::default());
    loop {
        let of_trace = traces.peek().map(|(id, _)| Some(*id));
        let Some(id) = rows.peek().map(|(id, _)| *id).into_iter().chain(of_trace).min() else {
            return Ok(by_key);
        };
        while (id.is_some() || namesakes.is_empty())
            && let Some((_, row)) = rows.next_if(|(other, _)| *other == id)?
        {
            namesakes.push(row);
            within_bounds(namesakes.len())?;
        }
        while let Some((_, trace)) = traces.next_if(|(other, _)| Some(*other) == id)? {
            let is_stranger = namesakes.is_empty();
            if let Trace::Record(RecordDigest { key: key @ Some(_), version, time, .. }) = trace
                && (is_stranger || topics[namesakes[0].topic as usize].survey.may_be_compacted())
            {
                by_key.push((key, Entry::Record { version, time, is_stranger }))?;
            }
            if !is_stranger {
                found.add(trace)?;
            }
        }
        found.set_apart(&namesakes);
        for (index, &row) in namesakes.iter().enumerate() {
            let has_twin = namesakes[index + 1..].iter().any(|later| later.digest == row.digest);
            by_key.push((row.key, Entry::Row(found.of(row, id.is_some(), has_twin))))?;
            bar.inc(1);
        }
        namesakes.clear();
        found.clear();
    }
}

fn within_bounds(count: usize) -> Result<()> {
    match count > MOST_NAMESAKES {
        true => Err(Error::fatal(format!(
            "more than {MOST_NAMESAKES} events of a topic have the same id"
        ))
        .next("name a column that tells them apart with --event-id-column")),
        false => Ok(()),
    }
}

/// The traces of one id. Nothing makes ids unique, so each trace serves one row where it can.
#[derive(Default)]
struct Found {
    /// The first record of each content, and how many there are.
    records: Vec<(RecordDigest, u32)>,
    /// Those that no row has the content of.
    unlike: Vec<(RecordDigest, u32)>,
    stored: Vec<(DeliveryStatus, bool)>,
}

impl Found {
    fn add(&mut self, trace: Trace) -> Result<()> {
        match trace {
            Trace::Stored { standing, is_first } => self.stored.push((standing, is_first)),
            Trace::Record(seen) => {
                match self.records.iter_mut().find(|(first, _)| first.digest == seen.digest) {
                    Some((first, copies)) => {
                        *copies = copies.saturating_add(1);
                        // A replay that came ahead of the stream has repaired nothing.
                        if first.origin == Origin::Replayed && seen.origin != Origin::Replayed {
                            *first = seen;
                        }
                    }
                    None => self.records.push((seen, 1)),
                }
            }
        }
        within_bounds(self.records.len().max(self.stored.len()))
    }

    fn set_apart(&mut self, rows: &[Row]) {
        let is_unlike =
            |(seen, _): &mut (RecordDigest, u32)| rows.iter().all(|row| row.digest != seen.digest);
        self.unlike.extend(self.records.extract_if(.., is_unlike));
    }

    /// A row takes every copy of its record, or only one if it `has_twin`: a later row just like it.
    fn of(&mut self, row: Row, has_id: bool, has_twin: bool) -> Matched {
        let absent =
            Matched { row, standing: None, first: None, copies: 0, is_first_parked: false };
        let seen = |standing, (first, copies)| Matched {
            standing: Some(standing),
            first: Some(first),
            copies,
            ..absent
        };
        let same =
            self.records.iter_mut().find(|(seen, left)| seen.digest == row.digest && *left > 0);
        let same = same.map(|(seen, left)| {
            let taken = if has_twin { 1 } else { *left };
            *left -= taken;
            (*seen, taken)
        });
        match (same, self.unlike.pop()) {
            _ if !has_id => Matched { standing: Some(DeliveryStatus::NoId), ..absent },
            (_, Some(other)) if other.0.is_replaced => seen(DeliveryStatus::Replaced, other),
            (_, Some(other)) => seen(DeliveryStatus::Changed, other),
            (Some(same), None) => seen(DeliveryStatus::Delivered, same),
            (None, None) => match self.stored.pop() {
                Some((standing, is_first_parked)) => {
                    Matched { standing: Some(standing), is_first_parked, ..absent }
                }
                None => absent,
            },
        }
    }

    fn clear(&mut self) {
        self.records.clear();
        self.unlike.clear();
        self.stored.clear();
    }
}

/// Gives each row with no version the rank of the highest version before it, by `id`. It then keeps
/// its place among its key's rows, while those with a version are ordered among themselves.
pub(super) fn rank_unversioned(mut entries: Sorted<(Option<u64>, Entry)>) -> Result<ByKey> {
    let (mut by_id, mut by_key) = (Sorter::ascending(), ByKey::descending());
    while let Some(entry) = entries.next()? {
        match entry {
            (Some(key), Entry::Row(matched)) => {
                by_id.push((key, matched.row.place.sequence, matched))?
            }
            other => by_key.push(other)?,
        }
    }
    drop(entries);
    let (mut by_id, mut highest) = (by_id.sorted()?, (0, None));
    while let Some((key, _, mut matched)) = by_id.next()? {
        let place = &mut matched.row.place;
        highest = (key, highest.1.filter(|_| highest.0 == key).max(place.rank));
        place.rank = place.rank.or(highest.1);
        by_key.push((Some(key), Entry::Row(matched)))?;
    }
    Ok(by_key)
}
