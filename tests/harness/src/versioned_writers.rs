//! Concurrent writers of events that have aggregate versions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{JoinHandle, sleep, spawn};
use std::time::Duration;

use crate::outbox::Outbox;
use crate::wait::wait_until;

/// A row's `id` is taken before its version, so ids and versions are in different orders.
/// An insert that waits a second for a lock fails the test.
pub struct VersionedWriters {
    commits: Arc<AtomicU64>,
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl VersionedWriters {
    pub fn start(outbox: &Outbox) -> Self {
        let (commits, stop) = (Arc::<AtomicU64>::default(), Arc::<AtomicBool>::default());
        let writer = |seed| {
            let (commits, stop) = (Arc::clone(&commits), Arc::clone(&stop));
            let (db, topic) = (outbox.postgres.connect("postgres"), outbox.topic.clone());
            let mut random = fastrand::Rng::with_seed(seed);
            spawn(move || {
                while !stop.load(Ordering::Relaxed) {
                    let (key, commits_it) = (random.u32(..5), random.u32(..10) > 0);
                    let id = db.value("SELECT nextval(pg_get_serial_sequence('outbox', 'id'))");
                    sleep(Duration::from_millis(random.u64(..8)));
                    let version =
                        db.value(&format!("BEGIN; SELECT walpost.next_version('a{key}')"));
                    db.execute(&format!(
                        "SET LOCAL lock_timeout = '1s';
                         INSERT INTO outbox (id, topic, key, aggregate_version) VALUES ({id}, '{topic}', 'a{key}', {version}); {}",
                        if commits_it { "COMMIT" } else { "ROLLBACK" }
                    ));
                    commits.fetch_add(commits_it.into(), Ordering::Relaxed);
                }
            })
        };
        let threads = (0..3).map(writer).collect();
        Self { commits, stop, threads }
    }

    #[track_caller]
    pub fn wait_for_more(&self, count: u64) {
        let goal = self.commits.load(Ordering::Relaxed) + count;
        wait_until("the writers have committed more", || {
            assert!(!self.threads.iter().any(JoinHandle::is_finished), "an insert has failed");
            self.commits.load(Ordering::Relaxed) >= goal
        });
    }

    /// Stops, and checks once the slot has caught up that Kafka has each version once and in order.
    #[track_caller]
    pub fn finish(mut self, outbox: &Outbox) {
        self.stop.store(true, Ordering::Relaxed);
        self.threads.drain(..).for_each(|thread| thread.join().unwrap());
        outbox.db.wait_for_slot();
        let mut found = BTreeMap::<String, u32>::new();
        for record in outbox.records() {
            let Some(version) = record.header("aggregate-version") else { continue };
            let key = String::from_utf8(record.key.clone().unwrap()).unwrap();
            let count = found.entry(key.clone()).or_default();
            *count += 1;
            assert_eq!(version, count.to_string(), "record {count} of key {key}");
        }
        let found: Vec<_> = found.iter().map(|(key, count)| format!("{key} {count}")).collect();
        assert_eq!(
            found,
            outbox.db.column(
                "SELECT aggregate || ' ' || version FROM walpost.aggregate_versions ORDER BY 1"
            )
        );
    }
}

impl Drop for VersionedWriters {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}
