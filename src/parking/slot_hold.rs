//! Holds the slot back until the writes that stored its events can no longer be lost in a failover.
//!
//! The commit that parks an event lies far ahead of that event in the WAL. A failover could keep a
//! confirmation past the event, and yet lose that commit. So the slot stays before the event until the
//! stream has passed the commit. Each write stores the holds, for the next leader.

use std::collections::VecDeque;

use super::job::{ConfirmLimit, StoredParking};
use crate::model::event::Lsn;

/// The slot stays at `limit` until the stream has reached `until`.
#[derive(Clone, Copy, Debug)]
struct Hold {
    limit: Lsn,
    until: Lsn,
}

#[derive(Debug)]
pub(super) struct SlotHold {
    /// At most two. Later ones merge into the second, so that the first always comes to an end.
    holds: VecDeque<Hold>,
    reached: Lsn,
}

impl SlotHold {
    pub fn new(stored: &StoredParking, confirmed: Lsn) -> Self {
        let mut hold = Self { holds: VecDeque::new(), reached: confirmed };
        // A new leader takes over the former leader's holds. If it simply waited for the end of the
        // WAL, the slot would never move under a backlog that outlasts a leader.
        if stored.newest.is_some_and(|newest| newest.commit >= confirmed) {
            let ConfirmLimit { now, next, until } = stored.confirm_limit;
            hold.add(now.max(confirmed), until);
            hold.add(next.max(confirmed), stored.flushed);
        }
        hold
    }

    /// Keeps the slot at `limit` until the stream has reached `until`.
    pub fn add(&mut self, limit: Lsn, until: Lsn) {
        match self.holds.get_mut(1) {
            _ if until <= self.reached => {}
            Some(second) => {
                *second = Hold { limit: second.limit.min(limit), until: second.until.max(until) };
            }
            None => self.holds.push_back(Hold { limit, until }),
        }
    }

    /// The stream has shown every commit before `lsn`.
    pub fn handle_reached(&mut self, lsn: Lsn) {
        self.reached = self.reached.max(lsn);
        while self.holds.front().is_some_and(|hold| hold.until <= self.reached) {
            self.holds.pop_front();
        }
    }

    /// The furthest that the slot may go, if it is held.
    pub fn limit(&self) -> Option<Lsn> {
        self.holds.iter().map(|hold| hold.limit).min()
    }

    /// The holds as a write stores them. Every event before `delivered_before` is delivered or stored,
    /// and the holds cover those writes. No hold covers an unwritten event yet.
    pub fn to_stored(&self, delivered_before: Lsn, has_unwritten_events: bool) -> ConfirmLimit {
        let now = self.limit().unwrap_or(delivered_before);
        let next = self.holds.get(1).map_or(delivered_before.max(now), |second| second.limit);
        let until = self.holds.front().map_or(Lsn::default(), |first| first.until);
        let most = if has_unwritten_events { delivered_before } else { next };
        ConfirmLimit { now: now.min(most), next: next.min(most), until }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::event::Position;

    #[test]
    fn the_slot_advances_though_no_leader_lives_to_see_the_end_of_the_wal() {
        let (mut confirm_limit, mut confirmed) = (ConfirmLimit::default(), Lsn(1));
        for turn in 1..=20 {
            let (reached, flushed) = (Lsn(turn * 100), Lsn(turn * 100 + 250));
            let newest = Some(Position { epoch: 0, commit: reached, ordinal: 0 });
            let stored =
                StoredParking { newest, flushed, confirm_limit, ..StoredParking::default() };
            let mut hold = SlotHold::new(&stored, confirmed);
            hold.handle_reached(reached);
            hold.add(reached, flushed);
            (confirm_limit, confirmed) = (hold.to_stored(reached, false), hold.limit().unwrap());
        }
        assert!((Lsn(1_000)..=Lsn(1_750)).contains(&confirmed), "{confirmed:?}");
    }
}
