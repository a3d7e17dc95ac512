//! When a record may go to the producer, and what its report means.

use std::borrow::Cow;
use std::time::Instant;

use super::Relay;
use super::ledger::{self, Ticket};
use super::letter::Letter;
use super::transaction::{Barrier, Transaction};
use crate::kafka::router::Route;
use crate::model::event::{Delivery, DeliveryReport, Event, Label, Position};
use crate::model::parking::{Action, Dropped, ParkedQueueId};
use crate::model::poison::{Defect, Policy};

/// What the producer allocates beside the bytes of a record, and of each of its headers.
const RECORD_OVERHEAD: usize = 300;
const HEADER_OVERHEAD: usize = 50;
/// To send each of a large batch alone would take thousands of round trips. It goes this many at a
/// time first, and only those that are refused again go alone.
const FEW: usize = 64;

/// What to do about the event that was offered.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "a box would cost an allocation for each event")]
pub enum Verdict<'a> {
    /// Give the record to the producer, then call [`Relay::handle_sent`].
    Send(Dispatch<'a>),
    /// The relay has dealt with it.
    Taken,
    /// Offer it again at once.
    Again,
    /// Offer it again after [`Relay::handle_topic`].
    LookUpTopic(String),
    /// Offer it again after a report, a commit or a job.
    Wait,
}

#[derive(Debug)]
pub struct Dispatch<'a> {
    pub ticket: Ticket,
    pub route: Route,
    pub record: Cow<'a, Event>,
    role: Role,
}

/// What a record is, for those who count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nature {
    Streamed { committed_at: i64 },
    Released,
    Letter,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Role {
    /// The unit in which it was parked.
    pub released: Option<ParkedQueueId>,
    /// For a dead letter: the event that it stands for, without payload and headers.
    pub letter: Option<Box<(Event, Letter)>>,
}

/// A record that Kafka is about to judge.
#[derive(Debug)]
pub(super) struct Accused {
    pub event: Label,
    size: usize,
    pub role: Role,
}

impl Accused {
    fn new(record: &Event, role: Role) -> Self {
        let event = role.letter.as_ref().map_or(record, |letter| &letter.0).label();
        Self { event, size: record.size(), role }
    }
}

impl Relay {
    pub(super) fn dispatch<'a>(
        &mut self,
        record: Cow<'a, Event>,
        role: Role,
        now: Instant,
    ) -> Verdict<'a> {
        if let Some(Barrier { commit, topic: Some(topic) }) = &self.barrier
            && *commit == record.position.commit
            && role.released.is_none()
            && !self.router.knows(topic)
        {
            return Verdict::LookUpTopic(topic.clone());
        }
        // There it would pass for the event.
        if role.letter.as_ref().is_some_and(|letter| letter.0.topic == record.topic) {
            self.condemn(Accused::new(&record, role), Defect::OwnTopic);
            return Verdict::Again;
        }
        let route = self.router.route(&record, now);
        let misfit = route.and_then(|route| self.misfit(&record, &role, route));
        let Some(route) =
            route.filter(|&route| misfit.is_none() || self.router.is_recent(route, now))
        else {
            self.awaited = Some((record.topic.clone(), Accused::new(&record, role)));
            return Verdict::LookUpTopic(record.topic.clone());
        };
        if let Some(defect) = misfit {
            self.condemn(Accused::new(&record, role), defect);
            return Verdict::Again;
        }
        let may_join_others = self.has_room_for(&record)
            && !self.goes_alone(&record, route)
            && (self.in_flight < FEW || !self.lessons().crowd.contains(&record.position))
            && (role.letter.is_some() || !self.shelf.has_unwritten_notes());
        match self.ledger.is_empty() || may_join_others {
            true => {
                Verdict::Send(Dispatch { ticket: self.ledger.next_ticket(), route, record, role })
            }
            false => Verdict::Wait,
        }
    }

    /// A broker's refusal ends the attempt. Where the stream is to go on, a certain one is spared.
    fn misfit(&self, record: &Event, role: &Role, route: Route) -> Option<Defect> {
        let trusts_size = !self.options.compresses
            && (self.rules.policy != Policy::Halt || role.released.is_some());
        self.router.misfit(record, route, trusts_size)
    }

    pub(super) fn has_room_for(&self, event: &Event) -> bool {
        self.alone.is_none() && self.ledger.bytes() + cost(event) <= self.options.max_buffer
    }

    /// The broker judges an event that looks too large, since compression may yet make it fit.
    fn goes_alone(&self, event: &Event, route: Route) -> bool {
        let limit = self.router.topic(route).1.largest_batch.unwrap_or(self.batch_bytes);
        event.size() > limit || self.lessons().suspects.contains(&event.position)
    }

    pub fn nature(&self, Dispatch { role, .. }: &Dispatch<'_>) -> Nature {
        match role {
            Role { letter: Some(_), .. } => Nature::Letter,
            Role { released: Some(_), .. } => Nature::Released,
            _ => Nature::Streamed { committed_at: self.committed_at },
        }
    }

    pub fn handle_sent(&mut self, dispatch: Dispatch<'_>, now: Instant) {
        let Dispatch { ticket, route, record, role } = dispatch;
        if self.goes_alone(&record, route) {
            self.alone = Some(Accused::new(&record, role.clone()));
        }
        let mark = self.mark(record.position);
        if self.options.delivery == Delivery::ExactlyOnce {
            let open = self.transaction.get_or_insert_with(|| match role.released {
                Some(_) => Transaction::for_a_page(self.ledger.prefix, now),
                None => Transaction::open(self.ledger.prefix, record.position, now),
            });
            if !open.is_a_page {
                open.push(mark, record.size());
            }
        }
        self.router.handle_routed(route, &record);
        self.first_tickets.entry(route).or_insert(ticket);
        self.in_flight += 1;
        self.waiting_since.get_or_insert(now);
        if let Some(unit) = role.released {
            self.ledger.push_released(record.position, unit, Some(route), cost(&record));
            return self.release.pass();
        }
        self.ledger.push(mark, Some(route), cost(&record));
        if let Some((event, Letter { cause, .. })) = role.letter.map(|letter| *letter) {
            self.shelf.push_letter(ticket, Dropped { event, action: Action::DeadLetter, cause });
        }
        self.pass();
    }

    /// The producer will not take the record. Offer its event again.
    pub fn handle_too_large(&mut self, Dispatch { record, role, .. }: Dispatch<'_>) {
        self.condemn(Accused::new(&record, role), Defect::TooLargeForProducer(record.size()));
    }

    pub fn handle_report(&mut self, ticket: Ticket, report: DeliveryReport, now: Instant) {
        let &ledger::Entry { position, route, .. } = self.ledger.entry(ticket);
        let route = route.expect("only what was sent gets a report");
        self.count_report(self.ledger.oldest().is_some_and(|old| old.position == position), now);
        if report == DeliveryReport::Forbidden {
            self.handle_forbidden_write(now);
        }
        match (report, self.alone.take()) {
            (DeliveryReport::Acknowledged, alone) => {
                if alone.is_some() {
                    self.lessons_mut().suspects.remove(&position);
                }
                self.lessons_mut().crowd.remove(&position);
                self.obstacles.remove(self.router.topic(route).0);
                match self.shelf.handle_acknowledged(ticket) {
                    true => self.ledger.leave_to_postgres(ticket),
                    false => self.ledger.acknowledge(ticket),
                }
            }
            (DeliveryReport::TooLarge, Some(accused)) => {
                let defect = Defect::TooLargeForTopic(accused.size);
                self.handle_refusal(accused, defect);
            }
            (DeliveryReport::Invalid(reason), Some(accused)) => {
                self.handle_refusal(accused, Defect::Invalid(reason));
            }
            (DeliveryReport::TooLarge, None) => {
                // The limit is unknown or has been lowered, and no single event need be at fault.
                if !std::mem::replace(&mut self.ending.again, true) {
                    self.batch_bytes = self.batch_bytes.div_ceil(2);
                }
                self.narrow_down(position, route, "a batch is too large");
            }
            (DeliveryReport::Invalid(reason), None) => self.narrow_down(position, route, &reason),
            // Should it fail again, nothing behind it is sent, and so nothing is repeated.
            (DeliveryReport::Failed(reason), _) if self.ending.refusal.is_none() => {
                self.suspect(position, route, &reason);
            }
            (DeliveryReport::Forbidden, _) if self.ending.refusal.is_none() => {
                let reason = "writing to it is forbidden; waiting for an ACL that allows it";
                self.suspect(position, route, reason);
            }
            (
                DeliveryReport::Failed(_) | DeliveryReport::Forbidden | DeliveryReport::Withdrawn,
                _,
            ) => {
                // A partition that a transaction may not write to fails it with no report of that.
                if self.first_tickets.get(&route) == Some(&ticket) {
                    self.lessons_mut().suspects.insert(position);
                }
                self.handle_producer_failure("it withdrew an event");
            }
        }
    }

    fn handle_refusal(&mut self, accused: Accused, defect: Defect) {
        self.ending.has_found_poison = true;
        self.condemn(accused, defect);
    }

    pub(super) fn count_report(&mut self, is_of_the_oldest: bool, now: Instant) {
        self.in_flight -= 1;
        if is_of_the_oldest || self.in_flight == 0 {
            self.waiting_since = (self.in_flight > 0).then_some(now);
        }
    }

    /// The record's batch was refused, and any of its records may be at fault.
    fn narrow_down(&mut self, position: Position, route: Route, reason: &str) {
        match self.in_flight >= FEW && self.lessons_mut().crowd.insert(position) {
            true => self.note_refusal(route, reason),
            false => self.suspect(position, route, reason),
        }
    }

    pub(super) fn suspect(&mut self, position: Position, route: Route, reason: &str) {
        self.lessons_mut().suspects.insert(position);
        self.note_refusal(route, reason);
    }

    fn note_refusal(&mut self, route: Route, reason: &str) {
        let topic = self.router.topic(route).0;
        self.ending.refusal.get_or_insert_with(|| {
            format!("Kafka did not take an event for topic {topic:?}: {reason}")
        });
    }
}

/// The producer holds a record's bytes twice: in its queue, and in the request that awaits an answer.
pub(super) fn cost(event: &Event) -> usize {
    2 * event.size() + RECORD_OVERHEAD + event.headers().len() * HEADER_OVERHEAD
}
