//! When an attempt ends, how, and what it hands to the next.

use std::collections::BTreeSet;

use super::Relay;
use super::anchor::Anchor;
use super::transaction::{Barrier, Phase};
use crate::event::{Delivery, Mark, Poison, Position};

/// The reasons to send nothing more. None is ever taken back.
#[derive(Debug, Default)]
pub(super) struct Ending {
    pub caught_up: bool,
    asked_to: bool,
    pub again: bool,
    pub refusal: Option<String>,
    pub producer_failure: Option<String>,
    pub poison: Option<Poison>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// All that was sent is delivered, after [`Relay::finish`] or at [`super::Options::until`].
    Finished,
    /// The next attempt sends smaller batches, or commits at another place. It need not wait.
    Again,
    Failed(String),
    Halted(Poison),
    /// The stream lacks the commit of this event, which was delivered.
    Forked(Position),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resume {
    /// Every event up to this one is delivered.
    pub(super) delivered: Option<Mark>,
    pub(super) suspects: BTreeSet<Position>,
    pub(super) barrier: Option<Barrier>,
    /// The producer's `batch.size`. It must fit the smallest topic, whose limit is for a batch.
    pub batch_bytes: usize,
}

impl Resume {
    pub fn new(batch_bytes: usize) -> Self {
        Self { delivered: None, suspects: BTreeSet::new(), barrier: None, batch_bytes }
    }

    pub fn delivered(&self) -> Option<Mark> {
        self.delivered
    }
}

impl Relay {
    /// Asks to stop where the next start repeats nothing.
    pub fn finish(&mut self) {
        self.ending.asked_to = true;
    }

    pub fn wants_events(&self) -> bool {
        !self.awaits_fence && !self.is_ending()
    }

    /// Once this is true, it stays true.
    fn is_ending(&self) -> bool {
        let Ending { caught_up, asked_to, again, poison, .. } = &self.ending;
        let may_stop = match (self.options.delivery, &self.transaction) {
            (Delivery::AtLeastOnce, _) => self.next.is_none_or(|next| next.ordinal == 0),
            (Delivery::ExactlyOnce, None) => true,
            (_, Some(open)) => open.phase != Phase::Filling || !open.would_split(self.next),
        };
        let finishing = *asked_to || (*caught_up && !self.awaits_fence);
        (finishing && may_stop)
            || matches!(self.anchor, Anchor::Missed(_))
            || *again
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
        let is_refused = self.ending.poison.as_ref().is_some_and(|p| p.event.position <= open.last);
        let is_cut_short =
            open.phase == Phase::Filling && self.is_ending() && open.would_split(self.next);
        self.failure().is_some() || is_refused || is_cut_short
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
        if !self.is_ending() || self.in_flight > 0 || (open.is_some() && !self.is_spoiled()) {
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
            (_, Some(failure)) => Outcome::Failed(failure.into()),
            (_, None) if self.ending.again => Outcome::Again,
            (_, None) => Outcome::Finished,
        })
    }

    pub fn into_resume(mut self) -> Resume {
        let prefix = self.prefix();
        self.suspects.retain(|&suspect| !prefix.covers(suspect));
        let poison = self.first_poison().map(|poison| poison.event.position);
        let obstacle = poison.or(self.ledger.oldest().map(|entry| entry.position));
        let barrier = match obstacle.filter(|_| self.transaction.is_some()) {
            Some(Position { commit, .. })
                if self.barrier.as_ref().is_none_or(|b| b.commit != commit) =>
            {
                Some(Barrier { commit, topic: None })
            }
            _ => self.barrier,
        };
        Resume {
            delivered: prefix.delivered,
            suspects: self.suspects,
            barrier,
            batch_bytes: self.batch_bytes,
        }
    }
}
