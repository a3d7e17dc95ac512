//! Gives each row its standing. Rows are walked key by key, from the last to the first, since what
//! follows an event decides what its absence means.

use super::evidence::{ComparedTopic, Evidence};
use super::facts::{RecordDigest, RowDigest};
use super::matching::{KeyEntry, MatchedRow, match_by_id, rank_unversioned};
use super::progress;
use super::status::DeliveryStatus;
use super::survey::MAX_CLOCK_SKEW;
use crate::model::error::Result;

pub(super) struct ClassifiedRow<'a> {
    pub row: RowDigest,
    pub topic: &'a ComparedTopic,
    pub standing: DeliveryStatus,
    /// Its first record, or one that differs from it.
    pub first: Option<RecordDigest>,
    pub copies: u32,
    /// A later event of its key is in Kafka, or on its way there.
    pub is_overtaken: bool,
    /// Kafka has a selected event of its key with a higher version.
    pub is_superseded: bool,
    /// Its key has parked events, and all of them are later.
    pub precedes_parked: bool,
    /// Orders it among other keys' rows: by `id`, as far as its key's versions allow.
    pub send_order: i64,
}

/// What is known of the events that follow, in one key.
#[derive(Default)]
struct LaterEvents {
    is_in_kafka: bool,
    is_on_its_way: bool,
    has_first_parked: bool,
    highest_version: Option<i64>,
    lowest_sequence: Option<i64>,
    unselected: RecordSummary,
    records: RecordSummary,
}

/// Sums up records of one key, whose order among its rows is known only by version and time.
#[derive(Default)]
struct RecordSummary {
    highest_version: Option<i64>,
    latest: Option<i64>,
    latest_unversioned: Option<i64>,
}

impl RecordSummary {
    fn add(&mut self, version: Option<i64>, time: i64) {
        self.highest_version = self.highest_version.max(version);
        self.latest = self.latest.max(Some(time));
        self.latest_unversioned = self.latest_unversioned.max(version.is_none().then_some(time));
    }

    /// `skew` is how far a record's clock may be behind the row's.
    fn may_follow(&self, row: &RowDigest, skew: i64) -> bool {
        let is_later =
            |latest: Option<i64>| latest.is_some() && latest >= row.time.map(|time| time - skew);
        match row.order.version() {
            None => is_later(self.latest),
            version => self.highest_version > version || is_later(self.latest_unversioned),
        }
    }
}

/// `counts_unselected` says that an event that was not selected may have overtaken one that was.
pub(super) fn judge(
    evidence: Evidence,
    counts_unselected: bool,
    mut visit: impl FnMut(ClassifiedRow<'_>) -> Result<()>,
) -> Result<()> {
    let Evidence { rows, traces, topics, count, versioned, is_streaming, now, .. } = evidence;
    let mut entries = match_by_id(rows.sorted()?, traces.sorted()?, count, &topics)?.sorted()?;
    if (1..count).contains(&versioned) {
        entries = rank_unversioned(entries)?.sorted()?;
    }
    let bar = progress::bar("judging", count);
    let (mut key, mut later) = (None, LaterEvents::default());
    while let Some((next_key, entry)) = entries.next()? {
        if next_key.is_none() || next_key != key {
            (key, later) = (next_key, LaterEvents::default());
        }
        let MatchedRow { row, standing, first, copies, is_first_parked } = match entry {
            KeyEntry::Row(matched) => matched,
            KeyEntry::Record { version, time, is_unselected } => {
                later.records.add(version, time);
                if is_unselected && counts_unselected {
                    later.unselected.add(version, time);
                }
                continue;
            }
        };
        let topic = &topics[row.topic as usize];
        let is_overtaken = later.is_in_kafka || later.unselected.may_follow(&row, 0);
        let standing = standing.unwrap_or_else(|| match is_streaming && row.is_past_horizon {
            true => DeliveryStatus::OnItsWay,
            false => topic.survey.explain_absence(
                &row,
                later.records.may_follow(&row, MAX_CLOCK_SKEW),
                now,
            ),
        });
        let send_order = later
            .lowest_sequence
            .map_or(row.order.sequence, |lowest| lowest.min(row.order.sequence));
        visit(ClassifiedRow {
            row,
            topic,
            standing,
            first,
            copies,
            is_overtaken: is_overtaken || later.is_on_its_way,
            is_superseded: row.order.version().is_some()
                && later.highest_version > row.order.version(),
            precedes_parked: later.has_first_parked,
            send_order,
        })?;
        later.is_in_kafka |= first.is_some();
        later.is_on_its_way |= standing == DeliveryStatus::OnItsWay;
        later.has_first_parked |= is_first_parked;
        later.highest_version = later.highest_version.max(first.and(row.order.version()));
        later.lowest_sequence = Some(send_order);
        bar.inc(1);
    }
    Ok(())
}
