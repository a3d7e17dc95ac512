//! The request to stop, and the time by which that must be done.

use std::time::{Duration, Instant};

use tokio::sync::watch;

#[derive(Clone)]
pub struct Shutdown {
    deadline: watch::Sender<Option<Instant>>,
    pub(super) timeout: Duration,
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

    pub async fn requested(&self) {
        // It cannot fail: `self` holds the sender.
        let _ = self.deadline.subscribe().wait_for(Option::is_some).await;
    }
}
