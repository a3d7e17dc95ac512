//! Decides at random on whatever one pipeline has parked, while the faults go on.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::{JoinHandle, spawn};
use std::time::Duration;

use harness::*;

/// It works until it is stopped or dropped.
pub struct Operator {
    stop: Sender<()>,
    thread: JoinHandle<()>,
}

impl Operator {
    pub fn start(url: String, slot: String, seed: u64) -> Self {
        let (stop, stopped) = channel();
        let thread = spawn(move || {
            let mut random = fastrand::Rng::with_seed(seed);
            // Exit code 5 is Postgres being down.
            let parked = |arguments: &[&str]| {
                let connection = ["--database-url", &url, "--slot", &slot];
                let exit = Walpost::new(&["parked"]).args(arguments).args(&connection).finish();
                (exit.code != Some(5)).then(|| exit.succeeds().stdout.clone())
            };
            while let Err(RecvTimeoutError::Timeout) =
                stopped.recv_timeout(Duration::from_millis(random.u64(..4_000)))
            {
                decide(&parked, &mut random);
            }
        });
        Self { stop, thread }
    }

    pub fn is_running(&self) -> bool {
        !self.thread.is_finished()
    }

    pub fn stop(self) {
        drop(self.stop);
        self.thread.join().unwrap();
    }
}

fn decide(parked: &impl Fn(&[&str]) -> Option<String>, random: &mut fastrand::Rng) -> Option<()> {
    let queues: Vec<serde_json::Value> =
        serde_json::from_str(&parked(&["list", "--json"])?).unwrap();
    for queue in queues.iter().filter(|queue| queue["state"] == "blocked") {
        let id = queue["event_id"].as_str().unwrap();
        match random.choice(["retry", "skip", "dead-letter", "replace", "replace"]).unwrap() {
            "replace" => {
                let file = tempfile::NamedTempFile::new().unwrap();
                std::fs::write(&file, parked(&["show", "--payload", "--event-id", id])?.trim())
                    .unwrap();
                parked(&[
                    "replace",
                    "--event-id",
                    id,
                    "--payload-file",
                    file.path().to_str().unwrap(),
                ])?
            }
            command => parked(&[command, "--event-id", id])?,
        };
    }
    Some(())
}
