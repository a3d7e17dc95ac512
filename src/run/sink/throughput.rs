//! Feeds the metrics of delivered events: their number, their size and their latency.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::model::event::{Delivery, Position};
use crate::model::time::{postgres_now, seconds_between};
use crate::observe::meters::Meters;
use crate::relay::sender::{Origin, Outgoing, RecordKind, RecordNumber};

struct SentEvent {
    number: RecordNumber,
    bytes: usize,
    /// `None` for a released event, whose latency is an operator's and not walpost's.
    committed_at: Option<i64>,
    is_reported: bool,
}

pub(super) struct Throughput {
    meters: Arc<Meters>,
    delivery: Delivery,
    /// In order, from the oldest that has no report.
    sent: VecDeque<SentEvent>,
    /// These are counted once they are delivered, which in exactly-once is at the commit.
    acknowledged_events: u64,
    acknowledged_bytes: u64,
    /// The furthest event that this process has sent. One that is no further is sent for a second time.
    furthest: Option<Position>,
    /// One reading of the clock serves a whole run of reports.
    now: Option<i64>,
}

impl Throughput {
    pub fn new(meters: &Arc<Meters>, delivery: Delivery) -> Self {
        Self {
            meters: Arc::clone(meters),
            delivery,
            sent: VecDeque::new(),
            acknowledged_events: 0,
            acknowledged_bytes: 0,
            furthest: None,
            now: None,
        }
    }

    pub fn handle_new_producer(&mut self) {
        *self = Self { furthest: self.furthest, ..Self::new(&self.meters, self.delivery) };
    }

    /// `committed_at` is the time of the stream's current transaction. Dead letters are not counted here.
    pub fn handle_sent(
        &mut self,
        Outgoing { record, id, number, .. }: Outgoing<'_>,
        committed_at: i64,
    ) {
        if id.kind != RecordKind::Event {
            return;
        }
        let is_streamed = id.origin == Origin::Slot;
        if is_streamed && Some(id.position) <= self.furthest {
            self.meters.resent.add(1);
        } else if is_streamed {
            self.furthest = Some(id.position);
        }
        let (bytes, committed_at) = (record.bare_size(), is_streamed.then_some(committed_at));
        self.sent.push_back(SentEvent { number, bytes, committed_at, is_reported: false });
    }

    pub fn handle_report(&mut self, number: RecordNumber, is_acknowledged: bool) {
        let Some(index) = self.index_of(number) else { return };
        let event = &mut self.sent[index];
        event.is_reported = true;
        if is_acknowledged {
            self.acknowledged_events += 1;
            self.acknowledged_bytes += event.bytes as u64;
            if let Some(committed_at) = event.committed_at {
                let now = *self.now.get_or_insert_with(postgres_now);
                self.meters.latency.0.observe(seconds_between(committed_at, now));
            }
        }
        while self.sent.front().is_some_and(|event| event.is_reported) {
            self.sent.pop_front();
        }
    }

    /// The numbers are consecutive unless some events were parked, skipped or dead-lettered.
    fn index_of(&self, number: RecordNumber) -> Option<usize> {
        let guess = number.0.checked_sub(self.sent.front()?.number.0)?;
        match self.sent.get(guess) {
            Some(event) if event.number == number => Some(guess),
            _ => self.sent.binary_search_by_key(&number, |event| event.number).ok(),
        }
    }

    pub fn handle_end_of_reports(&mut self) {
        self.now = None;
        if self.delivery == Delivery::AtLeastOnce {
            self.handle_delivered();
        }
    }

    pub fn handle_delivered(&mut self) {
        self.meters.events.add(std::mem::take(&mut self.acknowledged_events));
        self.meters.bytes.add(std::mem::take(&mut self.acknowledged_bytes));
    }
}
