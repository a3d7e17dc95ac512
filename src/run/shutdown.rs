//! The request to stop, and the time by which that must be done.

use std::time::{Duration, Instant};

use tokio::sync::watch;

#[derive(Clone)]
pub struct Shutdown {
    deadline: watch::Sender<Option<Instant>>,
    timeout: Duration,
}

impl Shutdown {
    pub fn new(timeout: Duration) -> Self {
        Self { deadline: watch::Sender::new(None), timeout }
    }

    pub fn request(&self) {
        self.deadline.send_modify(|deadline| {
            deadline.get_or_insert_with(|| Instant::now() + self.timeout);
        });
    }

    pub fn deadline(&self) -> Option<Instant> {
        *self.deadline.borrow()
    }

    /// The end of a wait that begins now, cut short if the process must have stopped before then.
    pub(super) fn deadline_within(&self, wait: Duration) -> Instant {
        let end = Instant::now() + wait;
        self.deadline().map_or(end, |deadline| deadline.min(end))
    }

    /// The deadline, less a `reserve` for closing. The reserve is at most a quarter of the timeout.
    pub(super) fn deadline_less(&self, reserve: Duration) -> Option<Instant> {
        Some(self.deadline()? - reserve.min(self.timeout / 4))
    }

    pub async fn requested(&self) {
        // It cannot fail: `self` holds the sender.
        let _ = self.deadline.subscribe().wait_for(Option::is_some).await;
    }
}
