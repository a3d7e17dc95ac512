//! What becomes of a streamed event: it is sent, parked, dead-lettered or skipped, or it halts.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::Relay;
use super::letter::Letter;
use super::sending::{Accused, Role, Verdict, cost};
use super::shelf::Item;
use super::transaction::{Phase, Transaction};
use crate::model::event::{Event, Label, Poison, Position};
use crate::model::parking::{self, Action, Dropped, ParkedEvent, ParkedQueueId, UnsendablePart};
use crate::model::poison::{Defect, Policy};

/// What failed attempts have found out about single events.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Lessons {
    /// They were refused among many. Each is sent with only a few others in flight.
    pub crowd: BTreeSet<Position>,
    /// Each is sent alone.
    pub suspects: BTreeSet<Position>,
    pub sentences: BTreeMap<Position, Sentence>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Sentence {
    Poison(Defect),
    /// Its dead letter, for this cause, is too large with the payload.
    Pointer(String),
}

enum Fate {
    Send,
    Letter(Letter),
    Skip(String),
    Park(ParkedQueueId, Option<Defect>),
    Halt(Defect),
}

impl Relay {
    /// Takes the event that is next in the stream.
    pub fn offer<'a>(&mut self, event: &'a Event, now: Instant) -> Verdict<'a> {
        let was_skipped = matches!(self.dropped.get(&event.position), Some((Action::Skip, _)));
        if was_skipped || self.is_settled(event.position) {
            self.pass();
            return Verdict::Taken;
        }
        if self.is_paused() {
            return Verdict::Wait;
        }
        let has_room = self.ledger.is_empty() || self.has_room_for(event);
        let item = match self.judge(event) {
            Fate::Send => return self.dispatch(Cow::Borrowed(event), Role::default(), now),
            Fate::Letter(letter) => {
                let (record, role) = self.write_letter(event, letter);
                return self.dispatch(Cow::Owned(record), role, now);
            }
            Fate::Halt(defect) => {
                self.halt(event.label(), defect);
                return Verdict::Wait;
            }
            _ if !has_room => return Verdict::Wait,
            Fate::Skip(cause) => {
                Item::Dropped(Dropped { event: event.stub(), action: Action::Skip, cause })
            }
            Fate::Park(unit, defect) => self.park(event, unit, defect),
        };
        let mark = self.mark(event.position);
        self.transaction.iter_mut().for_each(|open| open.push(mark, event.size()));
        let ticket = self.ledger.push(mark, None, cost(event));
        self.shelf.push(ticket, item);
        self.pass();
        Verdict::Taken
    }

    fn is_paused(&self) -> bool {
        let open = self.transaction.as_ref();
        let is_closed = |open: &Transaction| open.phase != Phase::Filling || self.is_full(open);
        let yields = self.release.wants_the_stream_to_wait()
            && open.is_none_or(|open| !open.would_split(self.next));
        !self.wants_events() || yields || open.is_some_and(is_closed)
    }

    pub(super) fn is_unwanted(&self, event: &Event) -> bool {
        self.rules.skip_events.iter().any(|name| event.is_named(name))
    }

    fn judge(&self, event: &Event) -> Fate {
        if self.is_unwanted(event) {
            return Fate::Skip("--skip-event names it".into());
        }
        let letter = |cause: String| {
            let is_pointer =
                event.defect.as_ref().and_then(UnsendablePart::of) == Some(UnsendablePart::Size);
            Fate::Letter(Letter { cause, is_pointer })
        };
        let sentence = self.lessons.sentences.get(&event.position);
        // Another leader may have parked it since this process judged it.
        let is_blocked = self.blocks.holds(event);
        let defect = match (sentence, self.dropped.get(&event.position)) {
            (Some(Sentence::Pointer(cause)), noted) if noted.is_some() || !is_blocked => {
                return Fate::Letter(Letter { cause: cause.clone(), is_pointer: true });
            }
            (_, Some((_, cause))) => return letter(cause.clone()),
            (Some(Sentence::Poison(defect)), None) => Some(defect),
            (_, None) => event.defect.as_ref(),
        };
        match (defect, self.rules.policy) {
            _ if is_blocked => self.place(event, defect),
            (None, _) => match self.obstacles.given_up(&event.topic) {
                None => Fate::Send,
                defect => self.place(event, defect),
            },
            (Some(_), Policy::Park) => self.place(event, defect),
            (Some(defect), Policy::Halt) => Fate::Halt(defect.clone()),
            (Some(defect), Policy::Skip) => Fate::Skip(defect.to_string()),
            (Some(defect), Policy::DeadLetter) => letter(defect.to_string()),
        }
    }

    fn place(&self, event: &Event, defect: Option<&Defect>) -> Fate {
        let unit = self.blocks.unit_for(event, defect.is_some_and(|found| !found.is_the_topics()));
        let is_full = self.blocks.len() >= self.rules.most_parked_keys && !self.blocks.has(unit);
        match defect.cloned() {
            Some(defect @ Defect::RowUnreadable(_)) => Fate::Halt(defect),
            Some(defect) if is_full => Fate::Halt(Defect::NoRoom(defect.into())),
            _ if event.size() > parking::LARGEST => {
                Fate::Halt(Defect::TooLargeToPark(event.size()))
            }
            defect => Fate::Park(unit, defect),
        }
    }

    fn park(&mut self, event: &Event, unit: ParkedQueueId, defect: Option<Defect>) -> Item {
        if defect.as_ref().is_some_and(Defect::is_the_topics) {
            self.obstacles.remove(&event.topic);
        }
        let (cause, flaw) =
            (defect.as_ref().map(Defect::to_string), defect.as_ref().and_then(UnsendablePart::of));
        let parked = ParkedEvent { event: event.clone(), unit, cause, flaw, action: Action::Send };
        Item::Parked { parked, splits: self.blocks.add(unit, event) }
    }

    pub(super) fn write_letter(&self, event: &Event, letter: Letter) -> (Event, Role) {
        let record = letter.record(event, &self.rules.dead_letter_topic, &self.options.table);
        (record, Role { released: None, letter: Some(Box::new((event.stub(), letter))) })
    }

    /// Kafka will not take a record. The next offer of its event acts on that.
    pub(super) fn condemn(&mut self, Accused { event, role, .. }: Accused, defect: Defect) {
        let is_too_large =
            matches!(defect, Defect::TooLargeForTopic(_) | Defect::TooLargeForProducer(_));
        let is_streamed = role.released.is_none();
        let sentence = match role.letter.map(|letter| letter.1) {
            Some(letter) if is_too_large && !letter.is_pointer => Sentence::Pointer(letter.cause),
            Some(_) if is_streamed => return self.halt(event, Defect::Letter(defect.into())),
            Some(_) => Sentence::Poison(Defect::Letter(defect.into())),
            None if is_streamed && self.rules.policy == Policy::Halt => {
                return self.halt(event, defect);
            }
            None => Sentence::Poison(defect),
        };
        self.lessons_mut().sentences.insert(event.position, sentence);
    }

    /// The next event cannot be sent. It halts the stream once all before it are delivered.
    pub fn halt(&mut self, event: Label, defect: Defect) {
        if self.ending.poison.as_ref().is_none_or(|later| event.position < later.event.position) {
            self.ending.poison = Some(Poison { event, defect });
        }
    }

    /// Those of the events that are being sent: streamed ones, or released ones.
    pub(super) fn lessons(&self) -> &Lessons {
        if self.release.is_sending() { &self.release.lessons } else { &self.lessons }
    }

    pub(super) fn lessons_mut(&mut self) -> &mut Lessons {
        if self.release.is_sending() { &mut self.release.lessons } else { &mut self.lessons }
    }
}
