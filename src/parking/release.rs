//! Takes turns between the stream and the parked events that an operator has released, a page at a time.
//!
//! Why it is safe:
//! - A page is read only when all that was streamed is delivered or stored, and the stream then waits
//!   until the page's rows are deleted. A queue that is empty by then has no event on its way, so its key
//!   can be unblocked.
//! - A row is sent only if the stream has settled every event before it.
//! - Rows are deleted after they are delivered, by a write that also marks them as not to be streamed
//!   again. In exactly-once a page is one Kafka transaction, whose checkpoint names the rows. The next
//!   leader deletes those rows before it does anything else.

use std::time::{Duration, Instant};

use super::event::ParkedEvent;
use super::job::ParkingWrite;
use super::page::Page;
use crate::model::event::Position;
use crate::relay::Relay;
use crate::relay::sender::{Origin, Sender};

/// A release gets more time than the stream, so that it gains on a key that is still written to.
const RELEASE_TURN: Duration = Duration::from_millis(200);
const STREAM_TURN: Duration = Duration::from_millis(100);
/// The stream's turn when it has yet to reach the released rows.
const LONG_STREAM_TURN: Duration = Duration::from_millis(500);

#[derive(Debug)]
enum Turn {
    /// A release may take over from this time on.
    Stream {
        until: Option<Instant>,
    },
    /// The stream stops at the next place where it can, and then a page is read.
    Due,
    Reading,
    Sending(Box<Page>),
    /// The rows of a page are being deleted. These are the last delivered ones of each queue.
    Deleting(Vec<Position>),
}

#[derive(Debug)]
pub(super) struct Release {
    turn: Turn,
    /// Postgres may have released rows that no page has had yet.
    has_work: bool,
    turn_began_at: Option<Instant>,
}

impl Release {
    pub fn new(has_work: bool) -> Self {
        let turn = if has_work { Turn::Due } else { Turn::Stream { until: None } };
        Self { turn, has_work, turn_began_at: None }
    }

    /// An earlier attempt has delivered these rows, and may not have deleted them.
    pub fn handle_delivered_earlier(&mut self, rows: Vec<Position>) {
        self.turn = Turn::Sending(Page::delivered_earlier(rows).into());
    }

    pub fn set_has_work(&mut self, has_work: bool) {
        self.has_work = has_work;
    }

    pub fn is_idle(&self) -> bool {
        !self.has_work && !self.pauses_stream()
    }

    pub fn pauses_stream(&self) -> bool {
        !matches!(self.turn, Turn::Stream { .. })
    }

    pub fn is_reading(&self) -> bool {
        matches!(self.turn, Turn::Reading)
    }

    pub fn handle_time(&mut self, now: Instant) {
        if let Turn::Stream { until } = self.turn
            && self.has_work
            && until.is_none_or(|until| now >= until)
        {
            self.turn = Turn::Due;
        }
    }

    pub fn wake_at(&self) -> Option<Instant> {
        match self.turn {
            Turn::Stream { until } if self.has_work => until,
            _ => None,
        }
    }

    /// Exactly-once: has the stream's transaction committed before a page, and a page's when it is done.
    pub fn ask_for_commit(&self, relay: &mut Relay) {
        match &self.turn {
            Turn::Due => relay.transactions_mut().commit_soon(),
            Turn::Sending(page) if relay.transactions().is_open() && page.is_done(relay) => {
                let delivered = page.delivered(relay.sender());
                relay.transactions_mut().commit_released(delivered);
            }
            _ => {}
        }
    }

    /// Says whether a page is to be read now.
    pub fn poll_read(&mut self, relay: &Relay, now: Instant) -> bool {
        let is_quiet = relay.sender().is_idle() && !relay.transactions().is_open();
        let may_read = matches!(self.turn, Turn::Due) && is_quiet && !relay.is_ending();
        if may_read {
            (self.turn, self.has_work) = (Turn::Reading, false);
            self.turn_began_at.get_or_insert(now);
        }
        may_read
    }

    /// The stream has dealt with all that comes before the first `reached` of the rows.
    pub fn handle_page(
        &mut self,
        mut rows: Vec<ParkedEvent>,
        reached: usize,
        sender: &mut Sender,
        now: Instant,
    ) {
        if rows.is_empty() {
            sender.forget(|origin, _| origin == Origin::Table);
            return self.yield_to_stream(now + STREAM_TURN);
        }
        self.has_work = true;
        rows.truncate(reached);
        if rows.is_empty() {
            return self.yield_to_stream(now + LONG_STREAM_TURN);
        }
        // The operator may just have raised a topic's limit.
        sender.expire_limits();
        self.turn = Turn::Sending(Page::new(rows).into());
    }

    pub fn page_mut(&mut self) -> Option<&mut Page> {
        match &mut self.turn {
            Turn::Sending(page) => Some(page),
            _ => None,
        }
    }

    /// Whether the page is delivered, so that its rows can be deleted.
    pub fn can_delete(&self, relay: &Relay) -> bool {
        let is_done = matches!(&self.turn, Turn::Sending(page) if page.is_done(relay));
        is_done && !relay.transactions().is_open()
    }

    pub fn poll_deletion(&mut self, relay: &mut Relay) -> Option<ParkingWrite> {
        if !self.can_delete(relay) {
            return None;
        }
        let write = std::mem::take(self.page_mut()?).into_write(relay.sender_mut());
        self.turn = Turn::Deleting(write.released.clone());
        Some(write)
    }

    /// `has_work` says that the write has found released rows. Says whether it has deleted a page.
    pub fn handle_written(&mut self, has_work: bool, now: Instant) -> bool {
        self.has_work |= has_work;
        let was_deleting = matches!(self.turn, Turn::Deleting(_));
        match self.turn_began_at {
            _ if !was_deleting => {}
            Some(began_at) if now >= began_at + RELEASE_TURN => {
                self.yield_to_stream(now + STREAM_TURN);
            }
            _ => self.turn = Turn::Due,
        }
        was_deleting
    }

    /// The last acknowledged row of each queue, for as long as that row may still be in Postgres.
    pub fn undeleted(&self, sender: &Sender) -> Vec<Position> {
        match &self.turn {
            Turn::Sending(page) => page.delivered(sender),
            Turn::Deleting(rows) => rows.clone(),
            _ => Vec::new(),
        }
    }

    fn yield_to_stream(&mut self, until: Instant) {
        (self.turn, self.turn_began_at) = (Turn::Stream { until: Some(until) }, None);
    }
}
