//! The pause between failed attempts, and the warning that goes with it.

use std::time::Duration;

use super::warning::ThrottledWarning;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Backoff {
    /// `None` until an attempt has failed.
    pause: Option<Duration>,
    warning: ThrottledWarning,
}

impl Backoff {
    /// Logs the failure of an attempt that ran for `lasted`, and gives the pause before the next.
    pub fn handle_failure(&mut self, cause: &str, lasted: Duration) -> Duration {
        self.warning.warn(format!("{cause}; trying again"));
        let last = self.pause.filter(|_| lasted <= LONGEST_PAUSE);
        let pause = self.pause.insert(last.map_or(FIRST_PAUSE, |last| LONGEST_PAUSE.min(last * 2)));
        pause.mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    pub fn reset_pause(&mut self) {
        self.pause = None;
    }

    /// The next failure begins a new outage, so it is logged even if its cause is the same as the last.
    pub fn reset_warning(&mut self) {
        self.warning.clear();
    }
}
