//! Logs a lasting problem when it begins, and then only now and then.

use std::time::{Duration, Instant};

use tracing::{debug, warn};

pub(super) const REPEAT_AFTER: Duration = Duration::from_secs(30);

/// Holds the last warning, and when it was logged.
#[derive(Default)]
pub(super) struct ThrottledWarning(Option<(String, Instant)>);

impl ThrottledWarning {
    pub fn warn(&mut self, message: String) {
        match &self.0 {
            Some((last, at)) if *last == message && at.elapsed() < REPEAT_AFTER => {
                debug!("{message}")
            }
            _ => {
                warn!("{message}");
                self.0 = Some((message, Instant::now()));
            }
        }
    }

    /// The problem is over. Says whether there had been one.
    pub fn clear(&mut self) -> bool {
        self.0.take().is_some()
    }
}
