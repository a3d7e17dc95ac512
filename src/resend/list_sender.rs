//! Drives the relay's ordered sender over a list of events that were read from the outbox, for `replay`,
//! `recover` and the backfill. Like the relay it does no I/O, and the simulation runs it.
//!
//! Why the order holds: after a refusal, which says that the broker wrote nothing of a batch, the events
//! that are not acknowledged go again with a new producer. After a failure with no refusal nobody knows what
//! Kafka has, so that is an error for the operator.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::model::event::Event;
use crate::model::poison::Defect;
use crate::relay::sender::{
    NotSent, Origin, Produce, RecordId, RecordKind, RecordNumber, Sender, SenderOptions,
    SenderResume, Wait,
};

/// What the caller does next.
#[derive(Debug)]
pub enum ListStep {
    /// Let the producer work, or look the topic up. Tell the sender what came of that, and poll again.
    Wait(Wait),
    /// Commit the Kafka transaction, and call [`ListSender::handle_committed`].
    Commit,
    /// Replace the producer, with [`ListSender::batch_bytes`], and poll again.
    NewProducer,
    /// Kafka will not take this event, and all before it are delivered. It has left the list.
    Rejected(Box<Event>, Defect),
    /// The list is empty.
    Done,
    Failed(String),
    TimedOut,
}

pub struct ListSender {
    options: SenderOptions,
    is_transactional: bool,
    sender: Sender,
    /// The numbers of the events at the front of the list that this producer has been given.
    sent: Vec<RecordNumber>,
    delivered: u64,
}

impl ListSender {
    pub fn new(
        batch_bytes: usize,
        report_timeout: Duration,
        compresses: bool,
        is_transactional: bool,
    ) -> Self {
        // The caller bounds the list, and so the buffer.
        let options = SenderOptions {
            max_buffer: usize::MAX,
            report_timeout,
            compresses,
            halts_on_poison: false,
        };
        let sender = Sender::new(options, SenderResume::new(batch_bytes));
        Self { options, is_transactional, sender, sent: Vec::new(), delivered: 0 }
    }

    pub fn sender_mut(&mut self) -> &mut Sender {
        &mut self.sender
    }

    pub fn batch_bytes(&self) -> usize {
        self.sender.to_resume().batch_bytes()
    }

    /// How many events Kafka is known to have.
    pub fn delivered(&self) -> u64 {
        self.delivered
    }

    /// Sends from the front of `events`, and removes those that are delivered. No two may have the same
    /// position. The caller may change the list only after [`ListStep::Rejected`] or [`ListStep::Done`].
    pub fn poll(
        &mut self,
        events: &mut VecDeque<Event>,
        produce: &mut Produce<'_>,
        now: Instant,
    ) -> ListStep {
        self.sender.handle_time(now);
        let stopped_by = self.send(events, produce, now).err();
        let stop = self.sender.stop();
        match &stopped_by {
            _ if stop.has_timed_out() => return ListStep::TimedOut,
            Some(NotSent::Wait(wait)) if !stop.has_stopped() => {
                return ListStep::Wait(wait.clone());
            }
            _ if self.sender.in_flight() > 0 => return ListStep::Wait(Wait::ForTurn),
            _ => {}
        }

        let is_whole = stop.failure().is_none() && !stop.has_rejected();
        match self.is_transactional {
            true if is_whole && !self.sent.is_empty() => return ListStep::Commit,
            // The next producer aborts the transaction, so its acknowledgements count for nothing.
            true => self.sent.clear(),
            false => self.remove_acknowledged(events),
        }

        let stop = self.sender.stop();
        if let Some(failure) = stop.failure().filter(|_| !stop.was_refused()) {
            return ListStep::Failed(failure.into());
        }
        if stop.has_stopped() {
            self.sender = Sender::new(self.options, self.sender.to_resume());
            return ListStep::NewProducer;
        }
        match (stopped_by, events.pop_front()) {
            (Some(NotSent::Rejected(defect)), Some(event)) => {
                ListStep::Rejected(event.into(), defect)
            }
            (_, left) => {
                assert!(left.is_none(), "an event was neither sent nor rejected");
                self.sender.forget(|_, _| true);
                ListStep::Done
            }
        }
    }

    pub fn handle_committed(&mut self, events: &mut VecDeque<Event>) {
        self.remove_acknowledged(events);
    }

    fn send(
        &mut self,
        events: &VecDeque<Event>,
        produce: &mut Produce<'_>,
        now: Instant,
    ) -> Result<(), NotSent> {
        for event in events.range(self.sent.len()..) {
            let id = RecordId {
                origin: Origin::Table,
                position: event.position,
                kind: RecordKind::Event,
            };
            self.sent.push(self.sender.send(event, id, produce, now)?);
        }
        Ok(())
    }

    fn remove_acknowledged(&mut self, events: &mut VecDeque<Event>) {
        let (before, mut sent) = (events.len(), self.sent.drain(..));
        events.retain(|_| !sent.next().is_some_and(|number| self.sender.is_acknowledged(number)));
        self.delivered += (before - events.len()) as u64;
    }
}
