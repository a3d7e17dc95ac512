//! Sends the events of a handover, and queues those that must wait among the parked events, for the leader.

use std::collections::{HashSet, VecDeque};

use tracing::warn;

use super::archive::TableSnapshot;
use super::courier::Courier;
use super::progress;
use super::queue::{MOST_EVENTS, Queue};
use super::replay::refused;
use crate::model::error::{Error, Result};
use crate::model::event::{Event, Lsn, Position};
use crate::model::header;
use crate::model::parking::{Action, LARGEST, ParkedEvent, ParkedQueueId, UnsendablePart};
use crate::model::poison::{Defect, PoisonRules, Policy};
use crate::parking::store::{operator, recovery};
use crate::pipeline::context::CommandContext;

pub(super) struct Resend<'a> {
    rules: &'a PoisonRules,
    /// The value of [`header::REPLAY`].
    mark: &'static str,
    /// Before every position of the epoch's stream, and after all of earlier epochs.
    next: Position,
    blocked: HashSet<ParkedQueueId>,
    /// Blocked by an event of the gap, so that nothing of them precedes what is parked.
    newly_blocked: HashSet<ParkedQueueId>,
    waiting: Vec<ParkedEvent>,
    pub queued: u64,
}

impl<'a> Resend<'a> {
    pub async fn new(
        context: &mut CommandContext<'_>,
        rules: &'a PoisonRules,
        epoch: u16,
        mark: &'static str,
    ) -> Result<Self> {
        Ok(Self {
            rules,
            mark,
            next: Position { epoch, commit: Lsn(0), ordinal: 0 },
            blocked: operator::queue_ids(&mut context.db, &context.pipeline.slot).await?,
            newly_blocked: HashSet::new(),
            waiting: Vec::new(),
            queued: 0,
        })
    }

    /// With no courier it only counts.
    pub async fn run(
        &mut self,
        context: &mut CommandContext<'_>,
        archive: &mut TableSnapshot,
        mut queue: Queue,
        mut courier: Option<&mut Courier<'_>>,
    ) -> Result<()> {
        let bar = progress::bar("sending", queue.count);
        loop {
            let (mut events, mut precede) = (VecDeque::new(), HashSet::new());
            for (mut event, precedes_parked) in queue.take(archive, MOST_EVENTS).await? {
                let too_many = || Error::fatal("there are more than four billion events to send");
                self.next.ordinal = self.next.ordinal.checked_add(1).ok_or_else(too_many)?;
                event.position = self.next;
                event.add_header(header::REPLAY, self.mark.as_bytes());
                precede.extend(precedes_parked.then_some(self.next.ordinal));
                events.push_back(event);
            }
            if events.is_empty() {
                return Ok(());
            }
            bar.inc(events.len() as u64);
            events = self.sift(events, &precede)?;
            let Some(courier) = &mut courier else {
                self.waiting.clear();
                continue;
            };
            while let Some((event, defect)) = courier.deliver(&mut events).await? {
                self.condemn(event, &defect)?;
                events = self.sift(events, &precede)?;
            }
            recovery::park(&mut context.db, &context.pipeline.slot, &self.waiting).await?;
            self.waiting.clear();
        }
    }

    fn unit_of(&self, event: &Event) -> Option<ParkedQueueId> {
        let units = (!self.blocked.is_empty())
            .then(|| [ParkedQueueId::of_key(event), ParkedQueueId::of_topic(&event.topic)]);
        units?.into_iter().find(|unit| self.blocked.contains(unit))
    }

    /// Gives those that can be sent now. `precede` has the ordinals of events before their key's parked ones.
    fn sift(&mut self, events: VecDeque<Event>, precede: &HashSet<u32>) -> Result<VecDeque<Event>> {
        let mut free = VecDeque::new();
        for event in events {
            let may_pass = |unit: &ParkedQueueId| {
                precede.contains(&event.position.ordinal) && !self.newly_blocked.contains(unit)
            };
            match self.unit_of(&event).filter(|unit| !may_pass(unit)) {
                _ if self.rules.skip_events.iter().any(|name| event.is_named(name)) => {
                    self.park(event, Some("--skip-event names it".into()), Action::Skip, false)?;
                }
                Some(_) => {
                    let cause = event.defect.as_ref().map(Defect::to_string);
                    self.park(event, cause, Action::Send, false)?;
                }
                None => free.push_back(event),
            }
        }
        Ok(free)
    }

    /// What is to be given up is parked with that decision, which the leader carries out and records.
    fn condemn(&mut self, event: Event, defect: &Defect) -> Result<()> {
        let action = match self.rules.policy {
            Policy::Park => Action::Send,
            Policy::Skip if !defect.is_the_topics() => Action::Skip,
            Policy::DeadLetter if !defect.is_the_topics() => Action::DeadLetter,
            _ => {
                return Err(refused(&event, defect)
                    .note("With --on-poison park it is parked, and the rest is sent."));
            }
        };
        warn!("{} is left to walpost run, among the parked events: {defect}", event.label());
        self.park(event, Some(defect.to_string()), action, defect.is_the_topics())
    }

    fn park(
        &mut self,
        mut event: Event,
        cause: Option<String>,
        action: Action,
        is_the_topics: bool,
    ) -> Result<()> {
        let fresh = || {
            if is_the_topics {
                ParkedQueueId::of_topic(&event.topic)
            } else {
                ParkedQueueId::of_key(&event)
            }
        };
        let unit = self.unit_of(&event).unwrap_or_else(fresh);
        if self.blocked.insert(unit) && self.blocked.len() > self.rules.most_parked_keys {
            return Err(Error::fatal(format!(
                "{} would be parked, and no more keys may be",
                event.label()
            ))
            .next("remove the cause, or raise --max-parked-keys"));
        }
        if cause.is_some() {
            self.newly_blocked.insert(unit);
        }
        let (mut flaw, mut cause) = (event.defect.as_ref().and_then(UnsendablePart::of), cause);
        if event.size() > LARGEST {
            cause = Some(Defect::RowTooLarge(event.size()).to_string());
            (flaw, event.payload) = (flaw.or(Some(UnsendablePart::Size)), None);
        }
        self.queued += 1;
        self.waiting.push(ParkedEvent { event, unit, cause, flaw, action });
        Ok(())
    }
}
