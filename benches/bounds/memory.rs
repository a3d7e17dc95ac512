//! Peak memory in MB, which is the unit of the goals. The harness reports MiB.

use std::time::Duration;

use harness::{Exit, Walpost};

pub fn megabytes(mebibytes: u64) -> f64 {
    mebibytes as f64 * 1.048_576
}

/// Runs a command to its end, and gives its peak memory in MB.
pub fn peak_of(command: Walpost) -> (f64, Exit) {
    let (running, mut peak) = (command.spawn(), 0);
    while let Some(so_far) = running.peak_memory_while_running() {
        peak = so_far;
        std::thread::sleep(Duration::from_millis(1));
    }
    (megabytes(peak), running.wait())
}
