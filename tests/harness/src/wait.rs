//! Waits for a condition, with a deadline.

use std::time::{Duration, Instant};

pub const TIMEOUT: Duration = Duration::from_secs(90);

#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    wait_at_most(TIMEOUT, what, condition);
}

#[track_caller]
pub fn wait_at_most(timeout: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < timeout, "gave up waiting until {what}");
        // Many conditions are queries, and asking often in a long wait takes the other tests' processor time.
        let pause =
            (began.elapsed() / 20).clamp(Duration::from_millis(10), Duration::from_millis(50));
        std::thread::sleep(pause);
    }
}
