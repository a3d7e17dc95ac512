//! Concurrent writers of numbered events, for a table of any layout.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::thread::{JoinHandle, sleep, spawn};
use std::time::Duration;

use crate::database::Postgres;
use crate::wait::wait_until;

/// Each writer has keys of its own, so a key's numbers rise in commit order.
pub struct Writers {
    last: Arc<AtomicU32>,
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Writers {
    /// In `insert`, `$n` is the event's number, from 1, and `$key` its key.
    pub fn start(postgres: &Postgres, insert: &str) -> Self {
        let (last, stop) = (Arc::<AtomicU32>::default(), Arc::<AtomicBool>::default());
        let writer = |name| {
            let (last, stop, insert) = (Arc::clone(&last), Arc::clone(&stop), insert.to_owned());
            let db = postgres.connect("postgres");
            spawn(move || {
                while !stop.load(SeqCst) {
                    let n = last.fetch_add(1, SeqCst) + 1;
                    let sql = insert
                        .replace("$n", &n.to_string())
                        .replace("$key", &format!("'{name}{}'", n % 3));
                    db.execute(&format!("BEGIN; {sql}"));
                    sleep(Duration::from_millis((n % 7).into()));
                    db.execute("COMMIT");
                }
            })
        };
        let threads = ['a', 'b', 'c'].map(writer).into();
        Self { last, stop, threads }
    }

    #[track_caller]
    pub fn wait_for_more(&self, count: u32) {
        let goal = self.last.load(SeqCst) + count;
        wait_until("the writers have written more", || self.last.load(SeqCst) >= goal);
    }

    /// Stops the writers, and returns how many events they wrote.
    pub fn finish(mut self) -> u32 {
        self.stop.store(true, SeqCst);
        self.threads.drain(..).for_each(|thread| thread.join().unwrap());
        self.last.load(SeqCst)
    }
}

impl Drop for Writers {
    fn drop(&mut self) {
        self.stop.store(true, SeqCst);
    }
}
