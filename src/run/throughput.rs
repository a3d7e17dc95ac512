//! Counts the events of one attempt on their way to Kafka.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::model::event::{Delivery, Position};
use crate::model::time::{postgres_now, seconds_between};
use crate::observe::meters::Meters;
use crate::relay::{Nature, Ticket};

struct Sent {
    ticket: Ticket,
    bytes: usize,
    nature: Nature,
    is_reported: bool,
}

pub(super) struct Throughput {
    meters: Arc<Meters>,
    delivery: Delivery,
    /// By ticket, from the oldest that has no report.
    sent: VecDeque<Sent>,
    /// Events and bytes that are acknowledged, and not yet counted.
    pending: (u64, u64),
    /// The furthest that this process has sent.
    pub furthest: Option<Position>,
    now: Option<i64>,
}

impl Throughput {
    pub fn new(meters: &Arc<Meters>, delivery: Delivery, furthest: Option<Position>) -> Self {
        Self {
            meters: Arc::clone(meters),
            delivery,
            sent: VecDeque::new(),
            pending: (0, 0),
            furthest,
            now: None,
        }
    }

    pub fn handle_sent(
        &mut self,
        ticket: Ticket,
        position: Position,
        bytes: usize,
        nature: Nature,
    ) {
        if let Nature::Streamed { .. } = nature {
            if Some(position) <= self.furthest {
                self.meters.resent.add(1);
            }
            self.furthest = self.furthest.max(Some(position));
        }
        self.sent.push_back(Sent { ticket, bytes, nature, is_reported: false });
    }

    pub fn handle_report(&mut self, ticket: Ticket, is_acknowledged: bool) {
        // Tickets are consecutive here, unless some events were stored and not sent.
        let guess = self.sent.front().and_then(|first| ticket.0.checked_sub(first.ticket.0));
        let guess =
            guess.filter(|&index| self.sent.get(index).is_some_and(|sent| sent.ticket == ticket));
        let search = || self.sent.binary_search_by_key(&ticket, |sent| sent.ticket).ok();
        let Some(index) = guess.or_else(search) else { return };
        let Sent { bytes, nature, is_reported, .. } = &mut self.sent[index];
        *is_reported = true;
        if is_acknowledged && *nature != Nature::Letter {
            self.pending = (self.pending.0 + 1, self.pending.1 + *bytes as u64);
        }
        if let (true, Nature::Streamed { committed_at }) = (is_acknowledged, *nature) {
            self.meters
                .latency
                .0
                .observe(seconds_between(committed_at, *self.now.get_or_insert_with(postgres_now)));
        }
        while self.sent.front().is_some_and(|sent| sent.is_reported) {
            self.sent.pop_front();
        }
    }

    /// After each run of reports, which share one reading of the clock.
    pub fn handle_lull(&mut self) {
        self.now = None;
        if self.delivery == Delivery::AtLeastOnce {
            self.handle_delivered();
        }
    }

    pub fn handle_delivered(&mut self) {
        let (events, bytes) = std::mem::take(&mut self.pending);
        self.meters.events.add(events);
        self.meters.bytes.add(bytes);
    }

    pub fn handle_partition_change(&self) {
        self.meters.partition_changes.add(1);
    }
}
