//! Sends the parked events that an operator has released, a page at a time and in turns with the stream.
//!
//! Why it is safe:
//! - A page is read only when all that was streamed is delivered or stored, and the stream then waits
//!   until the page's rows are deleted. A unit that is empty by then has nothing on its way, and opens.
//! - A row goes only if the stream has settled every event before it.
//! - Nothing follows a skipped or dead-lettered row until that row is deleted. Before that an operator
//!   could still change their mind.
//! - Rows are deleted after they are delivered, by a write that also marks them as not to be streamed
//!   again. In exactly-once a page is one Kafka transaction, whose checkpoint names the rows, and the
//!   next leader deletes those before it does anything else.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::take;
use std::time::{Duration, Instant};

use super::Relay;
use super::letter::Letter;
use super::policy::{Lessons, Sentence};
use super::sending::{Role, Verdict};
use super::shelf::Job;
use crate::model::event::{Event, Position};
use crate::model::parking::{Action, ParkedEvent, ParkedQueueId, UnsendablePart, Write, Written};
use crate::model::poison::Defect;

const PAGE_BYTES: usize = 2 << 20;
/// A release gets more time than the stream, so that it gains on a key that is still written to.
const TURN: Duration = Duration::from_millis(200);
const REST: Duration = Duration::from_millis(100);
/// The rest when the stream has yet to reach the rows.
const LONG_REST: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
enum Turn {
    #[default]
    Stream,
    /// The stream stops at the next place where it can.
    Due,
    Reading,
    Sending(Box<Page>),
    Forgetting,
}

#[derive(Debug, Default)]
struct Page {
    rows: VecDeque<ParkedEvent>,
    /// The units that are stuck again, and what says so.
    closed: BTreeSet<ParkedQueueId>,
    write: Write,
    absent_topics: BTreeMap<String, Defect>,
}

#[derive(Debug, Default)]
pub(super) struct Release {
    turn: Turn,
    has_work: bool,
    rest_until: Option<Instant>,
    began: Option<Instant>,
    /// What an earlier attempt delivered, and may not have deleted.
    carried: Vec<Position>,
    pub lessons: Lessons,
}

impl Release {
    pub fn new(has_work: bool, lessons: Lessons) -> Self {
        let turn = if has_work { Turn::Due } else { Turn::Stream };
        Self { turn, has_work, lessons, ..Self::default() }
    }

    pub fn carry(&mut self, released: Vec<Position>) {
        if !released.is_empty() {
            (self.turn, self.carried) = (Turn::Sending(Box::default()), released);
        }
    }

    pub fn is_idle(&self) -> bool {
        !self.has_work && matches!(self.turn, Turn::Stream)
    }

    pub fn wants_the_stream_to_wait(&self) -> bool {
        !matches!(self.turn, Turn::Stream)
    }

    pub fn is_reading(&self) -> bool {
        matches!(self.turn, Turn::Reading)
    }

    pub fn is_sending(&self) -> bool {
        matches!(self.turn, Turn::Sending(_))
    }

    pub fn handle_time(&mut self, now: Instant) {
        let has_rested = self.rest_until.is_none_or(|at| now >= at);
        if self.has_work && has_rested && matches!(self.turn, Turn::Stream) {
            self.turn = Turn::Due;
        }
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.rest_until.filter(|_| self.has_work && matches!(self.turn, Turn::Stream))
    }

    fn rest(&mut self, until: Instant) {
        (self.turn, self.rest_until, self.began) = (Turn::Stream, Some(until), None);
    }

    pub fn handle_absent_topic(&mut self, name: &str, defect: Defect) {
        if let Turn::Sending(page) = &mut self.turn {
            page.absent_topics.insert(name.into(), defect);
        }
    }

    /// Moves past the next row.
    pub fn pass(&mut self) {
        if let Turn::Sending(page) = &mut self.turn {
            page.rows.pop_front();
        }
    }
}

impl Relay {
    /// An operator has decided something.
    pub fn handle_decision(&mut self) {
        self.release.has_work = !self.blocks.is_empty();
    }

    pub(super) fn poll_read(&mut self, now: Instant) -> Option<Job> {
        let is_quiet = self.ledger.is_empty() && self.transaction.is_none();
        if !matches!(self.release.turn, Turn::Due) || !is_quiet || self.is_ending() {
            return None;
        }
        (self.release.turn, self.release.has_work) = (Turn::Reading, false);
        self.release.began.get_or_insert(now);
        Some(Job::Read(PAGE_BYTES.min(self.options.max_buffer)))
    }

    /// `rows` are in the order of their positions.
    pub fn handle_page(&mut self, mut rows: Vec<ParkedEvent>, now: Instant) {
        if rows.is_empty() {
            self.release.lessons = Lessons::default();
            return self.release.rest(now + REST);
        }
        self.release.has_work = true;
        let (epoch, commit) = (self.options.epoch, self.prefix().confirmable);
        let is_passed = |position| position < Position { epoch, commit, ordinal: 0 };
        rows.retain(|row| self.is_settled(row.event.position) || is_passed(row.event.position));
        end_units_at_given_up_rows(&mut rows);
        if rows.is_empty() {
            return self.release.rest(now + LONG_REST);
        }
        // The operator may just have raised a limit.
        self.router.distrust_limits();
        self.release.turn = Turn::Sending(Box::new(Page { rows: rows.into(), ..Page::default() }));
    }

    /// Like [`Self::offer`], for the next released event. It waits when there is none.
    pub fn offer_released(&mut self, now: Instant) -> Verdict<'static> {
        let Turn::Sending(page) = &self.release.turn else { return Verdict::Wait };
        let Some(row) = page.rows.front().filter(|_| self.wants_events()) else {
            return Verdict::Wait;
        };
        let is_letter = row.action == Action::DeadLetter;
        let topic = if is_letter { &self.rules.dead_letter_topic } else { &row.event.topic };
        let sentence = self.release.lessons.sentences.get(&row.event.position);
        match (sentence, page.absent_topics.get(topic)) {
            _ if page.closed.contains(&row.unit) => {}
            _ if row.action == Action::Skip => {
                let ticket = self.ledger.push_released(row.event.position, row.unit, None, 0);
                self.ledger.acknowledge(ticket);
            }
            _ if self.is_unwanted(&row.event) => self.stick(Defect::Unwanted),
            (Some(Sentence::Poison(defect)), _) => self.stick(defect.clone()),
            (_, Some(defect)) if is_letter => self.stick(Defect::Letter(defect.clone().into())),
            (_, Some(defect)) => self.stick(defect.clone()),
            (sentence, None) => {
                let letter = is_letter.then(|| Letter {
                    cause: row.cause.clone().unwrap_or_else(|| "an operator chose to".into()),
                    is_pointer: sentence.is_some() || row.flaw == Some(UnsendablePart::Size),
                });
                let (record, role) = match letter {
                    Some(letter) => self.write_letter(&row.event, letter),
                    None => (row.event.clone(), Role::default()),
                };
                let role = Role { released: Some(row.unit), ..role };
                return self.dispatch(Cow::Owned(record), role, now);
            }
        }
        self.release.pass();
        Verdict::Taken
    }

    /// The next row stays parked. If it is at fault itself, the rest of its topic goes on without it.
    fn stick(&mut self, defect: Defect) {
        let Turn::Sending(page) = &mut self.release.turn else { return };
        let Some(row) = page.rows.front() else { return };
        let event: Event = row.event.stub();
        let has_room = self.blocks.len() < self.rules.most_parked_keys;
        if !defect.is_the_topics()
            && has_room
            && self.blocks.add(ParkedQueueId::of_key(&event), &event)
        {
            page.write.splits.push(event.clone());
        }
        page.closed.insert(row.unit);
        page.write.stuck.push((event, defect.to_string()));
    }

    /// Whether nothing more of the page will be sent, and all that was is acknowledged.
    pub(super) fn is_page_through(&self) -> bool {
        let Turn::Sending(page) = &self.release.turn else { return false };
        (page.rows.is_empty() || self.is_ending()) && self.ledger.is_empty()
    }

    pub(super) fn can_forget(&self) -> bool {
        self.is_page_through() && self.transaction.is_none()
    }

    /// The last delivered event of each unit, while its rows may still be there.
    pub(super) fn released(&self) -> Vec<Position> {
        self.release.carried.iter().chain(self.ledger.released.values()).copied().collect()
    }

    pub(super) fn poll_forgetting(&mut self) -> Option<Write> {
        if !self.can_forget() {
            return None;
        }
        let Turn::Sending(page) = std::mem::replace(&mut self.release.turn, Turn::Forgetting)
        else {
            return None;
        };
        for (event, _) in &page.write.stuck {
            self.release.lessons.sentences.remove(&event.position);
        }
        Some(Write { released: self.released(), ..page.write })
    }

    pub(super) fn handle_release_news(&mut self, written: &Written, now: Instant) {
        self.release.has_work |= written.has_work;
        if !matches!(self.release.turn, Turn::Forgetting) {
            return;
        }
        drop((take(&mut self.release.carried), take(&mut self.ledger.released)));
        written.emptied.iter().for_each(|&unit| self.blocks.remove(unit));
        match self.release.began.is_none_or(|began| now < began + TURN) {
            true => self.release.turn = Turn::Due,
            false => self.release.rest(now + REST),
        }
    }
}

fn end_units_at_given_up_rows(rows: &mut Vec<ParkedEvent>) {
    let (mut given_up, mut ended) = (BTreeSet::new(), BTreeSet::new());
    rows.retain(|row| {
        if row.action != Action::Send {
            given_up.insert(row.unit);
        } else if given_up.contains(&row.unit) {
            ended.insert(row.unit);
        }
        !ended.contains(&row.unit)
    });
}
