//! Gaps, old partitions and concurrent writers, for the commands that work with retained rows.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{JoinHandle, sleep, spawn};
use std::time::Duration;

use crate::{Exit, Outbox, Walpost, wait_until};

impl Outbox<'_> {
    /// A command that takes brokers.
    pub fn command(&self, name: &str, flags: &[&str]) -> Walpost {
        Walpost::new(&[name, "--database-url", &self.db.url, "--brokers", &self.kafka.brokers()])
            .args(flags)
    }

    pub fn verify(&self, flags: &[&str]) -> Exit {
        self.command("verify", flags).finish()
    }

    pub fn replay(&self, flags: &[&str]) -> Exit {
        self.command("replay", flags).finish()
    }

    pub fn recover(&self, flags: &[&str]) -> Exit {
        self.command("recover", flags).finish()
    }

    pub fn maintain(&self) -> Exit {
        Walpost::new(&["maintain", "--database-url", &self.db.url]).finish()
    }

    pub fn drop_slot(&self) {
        self.db.wait_for_release();
        self.sql("SELECT pg_drop_replication_slot('walpost')");
    }

    /// The server must have a small `max_slot_wal_keep_size`.
    pub fn outrun_slot(&self) {
        wait_until("the slot has lost its WAL", || {
            self.sql(
                "SELECT pg_logical_emit_message(false, 'p', 'm'), pg_switch_wal(); CHECKPOINT",
            );
            self.db.value("SELECT wal_status FROM pg_replication_slots WHERE slot_name = 'walpost'")
                == "lost"
        });
    }

    /// Makes the partition of that many days ago, and gives its name.
    pub fn old_partition(&self, days: u32) -> String {
        let day = format!("date_trunc('day', now() - interval '{days} days')");
        self.sql(&format!("SELECT partman.create_partition_time('public.outbox', ARRAY[{day}])"));
        self.db.value(&format!(
            "SELECT partition_table FROM partman.show_partition_name('public.outbox', {day}::text)"
        ))
    }

    /// As [`Outbox::insert`] on one key, dated that many days ago.
    pub fn insert_aged(&self, numbers: std::ops::RangeInclusive<u32>, days: i32) {
        self.sql(&format!(
            "INSERT INTO outbox (topic, key, payload, created_at)
             SELECT $topic, 'k0', to_json(n), now() - interval '{days} days' FROM generate_series({}, {}) n",
            numbers.start(),
            numbers.end()
        ));
    }

    /// Moves to a topic of one partition that is compacted as soon as [`Self::compact_until`] asks.
    pub fn use_compacted_topic(&mut self) {
        let settings = [
            ("cleanup.policy", "compact"),
            ("segment.ms", "100"),
            ("min.cleanable.dirty.ratio", "0"),
        ];
        self.topic = self.kafka.create_topic(1, &settings);
    }

    /// Waits until this many events are left. Only a segment that a later record has closed is compacted.
    pub fn compact_until(&self, events: usize) {
        wait_until("the topic is compacted", || {
            self.kafka.produce(&self.topic, &[("filler", "")]);
            self.records().iter().filter(|record| record.header("id").is_some()).count() == events
        });
    }

    pub fn attached(&self) -> Vec<String> {
        self.db.column("SELECT inhrelid::regclass::text FROM pg_inherits WHERE inhparent = 'outbox'::regclass ORDER BY 1")
    }

    pub fn has_table(&self, name: &str) -> bool {
        self.db.value(&format!("SELECT to_regclass('{name}') IS NOT NULL")) == "t"
    }
}

/// Writers of versioned aggregates. A row's `id` is drawn before its version, so the two disagree.
/// An insert that waits a second for a lock is an error.
pub struct Load {
    commits: Arc<AtomicU64>,
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Load {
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

impl Drop for Load {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}
