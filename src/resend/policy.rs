//! The poison policy of `recover` and the backfill. They send no dead letters and note no outcomes
//! themselves. An event that cannot be sent now is parked, together with what is to be done about it,
//! and `run` carries that out later. This does no I/O, and the simulation runs it.

use std::collections::{HashSet, VecDeque};

use crate::model::advice::Step;
use crate::model::error::{Class, Error, Result};
use crate::model::event::{Event, Position};
use crate::model::poison::{Defect, NAMED_BY_SKIP_EVENT, PoisonRules, Policy, UnsendablePart};
use crate::parking::Blocks;
use crate::parking::event::{Action, MAX_PARKED_BYTES, ParkedEvent, ParkedQueueId};

pub struct ResendPolicy<'a> {
    rules: &'a PoisonRules,
    blocks: Blocks,
    /// The queues that have an event of this command which is at fault. Nothing may pass those.
    newly_blocked: HashSet<ParkedQueueId>,
    /// Parked, and yet to be written.
    parked: Vec<ParkedEvent>,
}

impl<'a> ResendPolicy<'a> {
    /// `queues` are those that have parked events already.
    pub fn new(rules: &'a PoisonRules, queues: HashSet<ParkedQueueId>) -> Self {
        let blocks = Blocks::from_start(queues);
        Self { rules, blocks, newly_blocked: HashSet::new(), parked: Vec::new() }
    }

    /// Parks the events that must not be sent now, and leaves the others in the list. The events in `older`
    /// were committed before the parked events of their keys, so they need not wait for those.
    pub fn park_blocked(
        &mut self,
        events: &mut VecDeque<Event>,
        older: &HashSet<Position>,
    ) -> Result<()> {
        for event in std::mem::take(events) {
            let must_wait = self.blocks.blocking(&event).is_some_and(|queue| {
                !older.contains(&event.position) || self.newly_blocked.contains(&queue)
            });
            if event.is_named_in(&self.rules.skip_events) {
                self.park(event, Some(NAMED_BY_SKIP_EVENT.into()), Action::Skip, true)?;
            } else if must_wait {
                let cause = event.defect.as_ref().map(Defect::to_string);
                self.park(event, cause, Action::Send, true)?;
            } else {
                events.push_back(event);
            }
        }
        Ok(())
    }

    /// Kafka will not take the event. It is parked, unless the policy says to stop.
    pub fn handle_rejection(&mut self, event: Event, defect: &Defect) -> Result<()> {
        let is_at_fault = !defect.is_about_topic();
        let action = match self.rules.policy {
            // Without its key, nobody knows which later events must wait behind it.
            Policy::Park if matches!(defect, Defect::RowUnreadable(_)) => {
                return Err(cannot_send(&event, defect));
            }
            Policy::Park => Action::Send,
            Policy::Skip if is_at_fault => Action::Skip,
            Policy::DeadLetter if is_at_fault => Action::DeadLetter,
            _ => {
                return Err(cannot_send(&event, defect).or(Step::again()
                    .with("--on-poison", "park")
                    .lead_in("to park it, and send the rest")));
            }
        };
        self.park(event, Some(defect.to_string()), action, is_at_fault)
    }

    /// The events that have been parked since the last call, for the caller to write.
    pub fn take_parked(&mut self) -> Vec<ParkedEvent> {
        std::mem::take(&mut self.parked)
    }

    fn park(
        &mut self,
        mut event: Event,
        mut cause: Option<String>,
        action: Action,
        is_at_fault: bool,
    ) -> Result<()> {
        let blocking = self.blocks.blocking(&event);
        let queue = blocking.unwrap_or_else(|| self.blocks.queue_for(&event, is_at_fault));
        if blocking.is_none() && self.blocks.count() >= self.rules.max_parked_keys {
            let cause = format!("{} would be parked, and no more keys may be", event.label());
            return Err(Error::fatal(cause).next("remove the cause, or raise --max-parked-keys"));
        }
        self.blocks.add_from_start(queue);
        if cause.is_some() {
            self.newly_blocked.insert(queue);
        }
        let mut unsendable = event.defect.as_ref().and_then(UnsendablePart::of);
        event.encoding.forget();
        if event.size() > MAX_PARKED_BYTES {
            cause = Some(Defect::RowTooLarge(event.size()).to_string());
            (unsendable, event.payload) = (unsendable.or(Some(UnsendablePart::Size)), None);
        }
        self.parked.push(ParkedEvent { event, queue, cause, unsendable, action });
        Ok(())
    }
}

/// The error for an event from the table that Kafka will not take. If its topic is the cause,
/// `ResendSink::with_topic_fix` adds the advice, because that needs the Kafka settings.
pub(super) fn cannot_send(event: &Event, defect: &Defect) -> Error {
    let label = event.label();
    let cause = format!("{label} cannot be sent: {defect}");
    let cause = match UnsendablePart::of(defect) {
        Some(UnsendablePart::Size) => format!("{cause}; it is over -X message.max.bytes"),
        _ => cause,
    };
    match (defect.is_about_topic(), &label.id) {
        (true, _) => Error::fatal(cause),
        (false, Some(id)) => Error::new(Class::Poison, cause)
            .next("remove the cause, and try again")
            .or(Step::again().with("--skip-event", id).lead_in("to go on without it")),
        (false, None) => Error::new(Class::Poison, cause).next("remove the cause"),
    }
}
