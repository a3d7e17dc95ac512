//! Gives each row its standing. Rows meet their traces by id, and are then walked key by key, from
//! the last row to the first, since what follows an event decides what its absence means.

use borsh::{BorshDeserialize, BorshSerialize};

use super::evidence::{Evidence, Topic};
use super::facts::{Id, Row, Sighting, Standing, Trace};
use super::progress;
use super::sorter::{Sorted, Sorter};
use crate::error::{Error, Result};

/// Of rows, or of different records, that share an id.
const MOST_NAMESAKES: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
struct Matched {
    row: Row,
    /// `None` for a row with no trace.
    standing: Option<Standing>,
    first: Option<Sighting>,
    copies: u32,
    is_first_parked: bool,
}

/// In descending order a key's strangers come before its rows.
#[derive(PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
enum Entry {
    Row(Matched),
    /// A record of an event that was not selected: its version and time.
    Stranger(Option<i64>, i64),
}

pub(super) struct Verdict<'a> {
    pub row: Row,
    pub topic: &'a Topic,
    pub standing: Standing,
    /// Its first record, or one that differs from it.
    pub first: Option<Sighting>,
    pub copies: u32,
    /// A later event of its key is in Kafka, or on its way there.
    pub is_overtaken: bool,
    /// Kafka has a selected event of its key with a higher version.
    pub is_superseded: bool,
    /// Its key has parked events, and all of them are later.
    pub precedes_parked: bool,
    /// Orders it among other keys' rows: by `id`, as far as its key's versions allow.
    pub turn: i64,
}

/// What is known of the events that follow, in one key.
#[derive(Default)]
struct Later {
    is_in_kafka: bool,
    is_on_its_way: bool,
    has_first_parked: bool,
    highest_version: Option<i64>,
    lowest_sequence: Option<i64>,
    /// The highest version and the latest time.
    strangers: Option<(Option<i64>, i64)>,
}

impl Later {
    fn has_stranger_after(&self, row: &Row) -> bool {
        self.strangers.is_some_and(|(version, time)| match (version, row.place.version) {
            (Some(theirs), Some(own)) => theirs > own,
            _ => Some(time) >= row.time,
        })
    }
}

/// `heeds_strangers` says that records of other events than the selected may be later ones.
pub(super) fn judge(
    evidence: Evidence,
    heeds_strangers: bool,
    mut see: impl FnMut(Verdict<'_>) -> Result<()>,
) -> Result<()> {
    let Evidence { rows, traces, topics, count, is_streaming, now, .. } = evidence;
    let mut entries =
        match_by_id(rows.sorted()?, traces.sorted()?, count, heeds_strangers)?.sorted()?;
    let bar = progress::bar("judging", count);
    let (mut key, mut later) = (None, Later::default());
    while let Some((next_key, entry)) = entries.next()? {
        if next_key.is_none() || next_key != key {
            (key, later) = (next_key, Later::default());
        }
        let Matched { row, standing, first, copies, is_first_parked } = match entry {
            Entry::Row(matched) => matched,
            Entry::Stranger(version, time) => {
                let (highest, latest) = later.strangers.unwrap_or((version, time));
                later.strangers = Some((highest.max(version), latest.max(time)));
                continue;
            }
        };
        let topic = &topics[row.topic as usize];
        let is_overtaken = later.is_in_kafka || later.has_stranger_after(&row);
        let standing = standing.unwrap_or_else(|| match is_streaming && row.is_past_horizon {
            true => Standing::OnItsWay,
            false => topic.survey.explain_absence(&row, is_overtaken, now),
        });
        let turn = later
            .lowest_sequence
            .map_or(row.place.sequence, |lowest| lowest.min(row.place.sequence));
        see(Verdict {
            row,
            topic,
            standing,
            first,
            copies,
            is_overtaken: is_overtaken || later.is_on_its_way,
            is_superseded: row.place.version.is_some() && later.highest_version > row.place.version,
            precedes_parked: later.has_first_parked,
            turn,
        })?;
        later.is_in_kafka |= first.is_some();
        later.is_on_its_way |= standing == Standing::OnItsWay;
        later.has_first_parked |= is_first_parked;
        later.highest_version = later.highest_version.max(first.and(row.place.version));
        later.lowest_sequence = Some(turn);
        bar.inc(1);
    }
    Ok(())
}

type ByKey = Sorter<(Option<u64>, Entry)>;

fn match_by_id(
    mut rows: Sorted<(Option<Id>, Row)>,
    mut traces: Sorted<(Id, Trace)>,
    count: u64,
    heeds_strangers: bool,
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
            match trace {
                Trace::Record(Sighting { key: key @ Some(_), version, time, .. })
                    if namesakes.is_empty() && heeds_strangers =>
                {
                    by_key.push((key, Entry::Stranger(version, time)))?;
                }
                _ if namesakes.is_empty() => {}
                trace => found.add(trace)?,
            }
        }
        found.set_apart(&namesakes);
        for row in namesakes.drain(..) {
            by_key.push((row.key, Entry::Row(found.of(row, id.is_some()))))?;
            bar.inc(1);
        }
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
    records: Vec<(Sighting, u32)>,
    /// Those that no row has the content of.
    unlike: Vec<(Sighting, u32)>,
    stored: Vec<(Standing, bool)>,
}

impl Found {
    fn add(&mut self, trace: Trace) -> Result<()> {
        match trace {
            Trace::Stored { standing, is_first } => self.stored.push((standing, is_first)),
            Trace::Record(seen) => {
                match self.records.iter_mut().find(|(first, _)| first.digest == seen.digest) {
                    Some((_, copies)) => *copies = copies.saturating_add(1),
                    None => self.records.push((seen, 1)),
                }
            }
        }
        within_bounds(self.records.len().max(self.stored.len()))
    }

    fn set_apart(&mut self, rows: &[Row]) {
        let is_unlike =
            |(seen, _): &mut (Sighting, u32)| rows.iter().all(|row| row.digest != seen.digest);
        self.unlike.extend(self.records.extract_if(.., is_unlike));
    }

    fn of(&mut self, row: Row, has_id: bool) -> Matched {
        let absent =
            Matched { row, standing: None, first: None, copies: 0, is_first_parked: false };
        let seen = |standing, (first, copies)| Matched {
            standing: Some(standing),
            first: Some(first),
            copies,
            ..absent
        };
        let same = self.records.iter().find(|(seen, _)| seen.digest == row.digest).copied();
        match (same, self.unlike.pop()) {
            _ if !has_id => Matched { standing: Some(Standing::NoId), ..absent },
            (_, Some(other)) if other.0.is_replaced => seen(Standing::Replaced, other),
            (_, Some(other)) => seen(Standing::Changed, other),
            (Some(same), None) => seen(Standing::Delivered, same),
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
