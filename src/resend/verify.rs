//! `walpost verify`: compares rows with what Kafka has of them.

use std::collections::{BTreeMap, BTreeSet};

use borsh::{BorshDeserialize, BorshSerialize};
use tracing::warn;

use super::archive::{Scope, TableSnapshot};
use super::evidence::Evidence;
use super::facts::{DeliveryStatus, OrderInKey, RecordOrigin};
use super::judge::{ClassifiedRow, judge};
use super::selection::{Range, Selection};
use super::sorter::ExternalSort;
use crate::model::error::{Error, Result};
use crate::model::event::Label;
use crate::pipeline::context::{CommandContext, Outbox};

pub const MOST_LISTED: usize = 1_000;

#[derive(Debug, Default)]
pub struct Report {
    pub range: Range,
    pub counts: BTreeMap<DeliveryStatus, u64>,
    pub duplicates: u64,
    /// The first problems, or every event that was asked for by its id.
    pub listed: Vec<Finding>,
    /// Ids that were asked for, and that no selected row has.
    pub unknown: Vec<String>,
    pub gap: Option<String>,
}

#[derive(Debug)]
pub struct Finding {
    pub event: Label,
    pub version: Option<i64>,
    pub standing: DeliveryStatus,
    /// The partition and offset of its first record.
    pub record: Option<(u32, i64)>,
    pub copies: u32,
    /// The offset of a later event that came before it, and what shows that: its position or version.
    pub overtaken: Option<(i64, &'static str)>,
}

impl DeliveryStatus {
    pub fn is_problem(self) -> bool {
        matches!(self, Self::Missing | Self::Changed | Self::OutOfOrder)
    }

    pub fn is_unchecked(self) -> bool {
        matches!(self, Self::OnItsWay | Self::MayBeRemoved | Self::Unreadable | Self::NoId)
    }
}

impl Report {
    pub fn count(&self, of: impl Fn(DeliveryStatus) -> bool) -> u64 {
        self.counts.iter().filter(|(standing, _)| of(**standing)).map(|(_, count)| count).sum()
    }
}

/// An event's first record, in the order in which a consumer of its key gets them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
struct FirstRecord {
    lane: (u64, u32),
    offset: i64,
    origin: RecordOrigin,
    order: OrderInKey,
    copies: u32,
    /// Retention may have removed an earlier copy.
    may_be_a_repeat: bool,
    is_compacted: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct CheckedRow {
    /// Its `id` first, so that the oldest are listed.
    sequence: i64,
    order: OrderInKey,
    standing: DeliveryStatus,
    record: Option<(u32, i64)>,
    copies: u32,
    overtaken: Option<(i64, &'static str)>,
}

#[derive(Default)]
struct Totals {
    counts: BTreeMap<DeliveryStatus, u64>,
    duplicates: u64,
    lists_all: bool,
    listed: BTreeSet<CheckedRow>,
}

impl Totals {
    fn add(&mut self, checked: CheckedRow) {
        *self.counts.entry(checked.standing).or_default() += 1;
        self.duplicates += u64::from(checked.copies.saturating_sub(1));
        if (self.lists_all || checked.standing.is_problem())
            && self.listed.insert(checked)
            && self.listed.len() > MOST_LISTED
        {
            self.listed.pop_last();
        }
    }
}

/// Reads the rows, and all that tells what has become of them.
pub(super) async fn gather(
    context: &mut CommandContext<'_>,
    outbox: &Outbox,
    selection: &Selection,
) -> Result<(TableSnapshot, Evidence)> {
    let scope = Scope { horizon: context.horizon().await?, ..Scope::default() };
    let mut archive = TableSnapshot::open(context, &outbox.layout, selection, scope).await?;
    if !archive.has_ids() {
        return Err(Error::usage(format!(
            "table {} has no column of event ids, by which rows are found in Kafka",
            context.table()?
        ))
        .next("name one that is unique with --event-id-column, for run too"));
    }
    archive.warn_if_undated();
    let mut evidence = Evidence::of_rows(&mut archive).await?;
    if evidence.count > 0 {
        evidence.wait_for_delivery(context).await?;
        evidence.read_schema(context).await?;
        evidence.read_kafka(outbox)?;
    }
    Ok((archive, evidence))
}

pub async fn verify(outbox: &Outbox, selection: &Selection) -> Result<Report> {
    let mut context = CommandContext::open(&outbox.database, &outbox.pipeline).await?;
    let (mut archive, evidence) = gather(&mut context, outbox, selection).await?;
    if context.catalog.record.is_none() {
        warn!(
            "slot \"{}\" has no pipeline record, so an event that was given up shows as missing",
            outbox.pipeline.slot
        );
    }
    let mut totals = Totals { lists_all: !selection.event_ids.is_empty(), ..Totals::default() };
    let mut first_records = ExternalSort::ascending();
    judge(evidence, true, |ClassifiedRow { row, topic, standing, first, copies, .. }| {
        let order = row.order;
        let record = first.map(|first| (first.partition, first.offset));
        let checked = CheckedRow {
            sequence: order.sequence,
            order,
            standing,
            record,
            copies,
            overtaken: None,
        };
        match (first.filter(|_| standing == DeliveryStatus::Delivered), row.key) {
            (Some(first), _) if first.origin == RecordOrigin::Replayed => {
                totals.add(CheckedRow { standing: DeliveryStatus::Repaired, ..checked })
            }
            (Some(first), Some(key)) => first_records.push(FirstRecord {
                lane: (key, first.partition),
                offset: first.offset,
                origin: first.origin,
                order,
                copies,
                may_be_a_repeat: topic.survey.may_have_expired(&row),
                is_compacted: topic.survey.may_be_compacted(),
            })?,
            _ => totals.add(checked),
        }
        Ok(())
    })?;
    let (mut first_records, mut lane) = (first_records.sorted()?, OrderCheck::default());
    while let Some(record) = first_records.next()? {
        totals.add(lane.admit(record));
    }

    let mut listed = Vec::new();
    for CheckedRow { order, standing, record, copies, overtaken, .. } in totals.listed {
        for event in archive.fetch(&[order.locator]).await? {
            listed.push(Finding {
                event: event.label(),
                version: order.version(),
                standing,
                record,
                copies,
                overtaken,
            });
        }
    }
    let bare = |id: &str| id.replace(['-', '{', '}'], "").to_lowercase();
    let known: BTreeSet<_> =
        listed.iter().filter_map(|found| found.event.id.as_deref().map(bare)).collect();
    let is_unknown = |id: &&String| listed.len() < MOST_LISTED && !known.contains(&bare(id));
    let unknown = selection.event_ids.iter().filter(is_unknown).cloned().collect();
    let (range, gap) = (archive.range.clone(), context.gap());
    archive.close().await;
    context.db.close().await;
    Ok(Report { range, counts: totals.counts, duplicates: totals.duplicates, listed, unknown, gap })
}

/// The arrivals so far of one key in one partition: the highest by position, and by version.
#[derive(Default)]
struct OrderCheck {
    name: (u64, u32),
    by_position: Option<FirstRecord>,
    by_version: Option<FirstRecord>,
}

impl OrderCheck {
    fn admit(&mut self, record: FirstRecord) -> CheckedRow {
        if self.name != record.lane {
            *self = Self { name: record.lane, ..Self::default() };
        }
        let FirstRecord { origin, order, offset, copies, .. } = record;
        let is_streamed = matches!(origin, RecordOrigin::Stream(..));
        let by_position = self.by_position.filter(|highest| is_streamed && highest.origin > origin);
        let by_version = self.by_version.filter(|highest| {
            order.version().is_some() && highest.order.version() > order.version()
        });
        if is_streamed && by_position.is_none() {
            self.by_position = Some(record);
        }
        if order.version().is_some() && by_version.is_none() {
            self.by_version = Some(record);
        }
        // Of 6, 7, 6, 7, Kafka may have removed the first 6. The second 7 is then the sign.
        let is_proof = |(earlier, _): &(FirstRecord, _)| {
            earlier.copies == 1 || !(record.may_be_a_repeat || record.is_compacted)
        };
        let overtakers = [by_position.zip(Some("position")), by_version.zip(Some("version"))];
        let overtaken = overtakers
            .into_iter()
            .flatten()
            .find(is_proof)
            .map(|(earlier, by)| (earlier.offset, by));
        let standing = match overtaken {
            None => DeliveryStatus::Delivered,
            Some(_) if origin == RecordOrigin::Recovered => DeliveryStatus::Repaired,
            Some(_) => DeliveryStatus::OutOfOrder,
        };
        CheckedRow {
            sequence: order.sequence,
            order,
            standing,
            record: Some((record.lane.1, offset)),
            copies,
            overtaken,
        }
    }
}
