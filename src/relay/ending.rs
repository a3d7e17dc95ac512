//! When an attempt ends, how, and what it hands to the next.

use super::Relay;
use super::anchor::Anchor;
use super::policy::Lessons;
use super::topics::Obstacles;
use super::transaction::{Barrier, Phase};
use crate::model::event::{Delivery, Lsn, Poison, Position, TimedPosition};

/// The reasons to send nothing more. None is ever taken back.
#[derive(Debug, Default)]
pub(super) struct Ending {
    caught_up: bool,
    asked_to: bool,
    pub again: bool,
    /// Where the next attempt's stream is to begin.
    next_start: Option<Lsn>,
    /// The broker has refused a record that was sent alone.
    pub has_found_poison: bool,
    pub refusal: Option<String>,
    pub producer_failure: Option<String>,
    pub poison: Option<Poison>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// All that was sent is delivered, after [`Relay::finish`] or at [`super::Options::until`].
    Finished,
    /// The next attempt knows more: a poison event, a batch size, or where to commit. It need not wait.
    Again,
    Failed(String),
    Halted(Poison),
    /// The stream lacks the commit of this event, which was delivered, or Postgres lacks what was
    /// stored before it.
    Forked(Position),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resume {
    /// Every event up to this one is delivered.
    pub(super) delivered: Option<TimedPosition>,
    /// While the slot is held, this spares reading again what is delivered.
    pub(super) start: Lsn,
    /// The last write to Postgres that the two above rely on.
    pub(super) revision: u64,
    pub(super) doubted_revision: Option<u64>,
    pub(super) released: Vec<Position>,
    pub(super) lessons: Lessons,
    pub(super) release_lessons: Lessons,
    pub(super) obstacles: Obstacles,
    pub(super) barrier: Option<Barrier>,
    /// The producer's `batch.size`. It must fit the smallest topic, whose limit is for a batch.
    pub batch_bytes: usize,
}

impl Resume {
    pub fn new(batch_bytes: usize) -> Self {
        Self { batch_bytes, ..Self::default() }
    }

    /// The new primary may lack what was stored. The slot was held before that, so it streams again.
    pub fn handle_failover(&mut self) {
        if self.revision > 0 {
            *self = Self::new(self.batch_bytes);
        }
    }

    pub fn start(&self) -> Lsn {
        self.start
    }

    pub fn delivered(&self) -> Option<TimedPosition> {
        self.delivered
    }
}

impl Relay {
    /// Asks to stop where the next start repeats nothing.
    pub fn finish(&mut self) {
        self.ending.asked_to = true;
    }

    /// Ends the attempt so that the next one's stream begins with the current transaction. Says
    /// whether that is possible, and would be another stream than this.
    pub fn stream_again_from_here(&mut self) -> bool {
        let reached = self.shelf.reached();
        let helps = reached > self.start && self.next.is_some_and(|next| next.ordinal == 0);
        if helps {
            (self.ending.next_start, self.ending.again) = (Some(reached), true);
        }
        helps
    }

    pub fn wants_events(&self) -> bool {
        !self.awaits_fence && !self.is_ending()
    }

    pub(super) fn check_caught_up(&mut self) {
        let is_reached = |lsn: &Lsn| self.shelf.reached() >= *lsn;
        let is_confirmable = |until: Lsn| {
            self.shelf.floor().is_none_or(|floor| floor >= until)
                && (!self.shelf.has_unwritten_events() || self.prefix().confirmable >= until)
        };
        let is_done = |until| !self.awaits_fence && self.release.is_idle() && is_confirmable(until);
        self.ending.caught_up |= self.options.stop_at.filter(is_reached).is_some()
            || self.options.until.filter(is_reached).is_some_and(is_done);
    }

    /// Once this is true, it stays true.
    pub(super) fn is_ending(&self) -> bool {
        let Ending { caught_up, asked_to, again, has_found_poison, poison, .. } = &self.ending;
        let may_stop = match (self.options.delivery, &self.transaction) {
            (Delivery::AtLeastOnce, _) => self.next.is_none_or(|next| next.ordinal == 0),
            (Delivery::ExactlyOnce, None) => true,
            (_, Some(open)) => open.phase != Phase::Filling || !open.would_split(self.next),
        };
        let finishing = *asked_to || (*caught_up && !self.awaits_fence);
        (finishing && may_stop)
            || matches!(self.anchor, Anchor::Missed(_))
            || *again
            || *has_found_poison
            || poison.is_some()
            || self.failure().is_some()
    }

    /// A refusal says more than the failure of the producer that follows from it.
    pub fn failure(&self) -> Option<&str> {
        self.ending.refusal.as_deref().or(self.ending.producer_failure.as_deref())
    }

    /// Whether the open Kafka transaction must not be committed: it lacks an event that was sent,
    /// or ends inside a Postgres transaction whose rest will not follow.
    pub(super) fn is_spoiled(&self) -> bool {
        let Some(open) = &self.transaction else { return false };
        let is_cut_short =
            open.phase == Phase::Filling && self.is_ending() && open.would_split(self.next);
        self.failure().is_some() || self.ending.has_found_poison || is_cut_short
    }

    /// The poison event, if all before it are acknowledged.
    fn first_poison(&self) -> Option<&Poison> {
        let oldest = self.ledger.oldest().map(|entry| entry.position);
        self.ending
            .poison
            .as_ref()
            .filter(|poison| oldest.is_none_or(|p| p == poison.event.position))
    }

    /// How the attempt ends, once every report is in and all that can be committed is.
    pub fn poll_outcome(&self) -> Option<Outcome> {
        let open = self.transaction.as_ref();
        let is_busy = self.in_flight > 0 || self.owes_job();
        if !self.is_ending() || is_busy || (open.is_some() && !self.is_spoiled()) {
            return None;
        }
        if let Anchor::Missed(position) = self.anchor {
            return Some(Outcome::Forked(position));
        }
        let poison = self.first_poison();
        let commit = poison.map(|poison| poison.event.position.commit);
        Some(match (poison, self.failure()) {
            (Some(poison), _) if open.is_none_or(|open| Some(open.first) == commit) => {
                Outcome::Halted(poison.clone())
            }
            // Earlier Postgres transactions are aborted with it, and must be committed first.
            (Some(_), _) if open.is_some_and(|open| Some(open.last.commit) == commit) => {
                Outcome::Again
            }
            (None, _) if self.ending.has_found_poison => Outcome::Again,
            (_, Some(failure)) => Outcome::Failed(failure.into()),
            (_, None) if self.ending.again => Outcome::Again,
            (_, None) => Outcome::Finished,
        })
    }

    pub fn into_resume(mut self) -> Resume {
        let prefix = self.prefix();
        self.lessons.crowd.retain(|&position| !prefix.covers(position));
        self.lessons.suspects.retain(|&suspect| !prefix.covers(suspect));
        self.lessons.sentences.retain(|&position, _| !prefix.covers(position));
        let released = if self.transaction.is_none() { self.released() } else { Vec::new() };
        let stopped_at = self
            .ending
            .next_start
            .or(self.options.stop_at)
            .filter(|&lsn| prefix.confirmable >= lsn);
        let start = stopped_at.max(prefix.delivered.map(|mark| mark.position.commit));
        let start = self.shelf.floor().and(start.max(Some(self.start))).unwrap_or_default();
        let poison = self.first_poison().map(|poison| poison.event.position);
        let obstacle = poison.or(self.ledger.oldest().map(|entry| entry.position));
        let barrier = match obstacle
            .filter(|_| self.transaction.as_ref().is_some_and(|open| !open.is_a_page))
        {
            Some(Position { commit, .. })
                if self.barrier.as_ref().is_none_or(|b| b.commit != commit) =>
            {
                Some(Barrier { commit, topic: None })
            }
            _ => self.barrier,
        };
        Resume {
            delivered: prefix.delivered,
            start,
            revision: self.shelf.revision,
            doubted_revision: self.doubted_revision,
            released,
            lessons: self.lessons,
            release_lessons: self.release.lessons,
            obstacles: self.obstacles,
            barrier,
            batch_bytes: self.batch_bytes,
        }
    }
}
