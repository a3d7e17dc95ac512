//! Concurrent transactions that raise the versions of aggregates, and write an event for each, as a row or as a message.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, RwLock};
use std::thread::{JoinHandle, sleep, spawn};
use std::time::Duration;

use harness::Postgres;
use postgres::{Client, NoTls};

const AGGREGATES: u32 = 200;
pub const TOPICS: [&str; 2] = ["a", "b"];
/// The topics' `max.message.bytes`.
pub const LIMIT: usize = 100_000;

pub struct Writers {
    /// How many events are known to be committed.
    pub events: Arc<AtomicU64>,
    /// While this is set, the writers emit no message and drop no tenant, so that `recover` can find
    /// every event in a table.
    pub keeps_every_row: Arc<AtomicBool>,
    stop: Arc<AtomicBool>,
    /// A writer holds it shared for each transaction.
    pause: Arc<RwLock<()>>,
    threads: Vec<JoinHandle<()>>,
}

impl Writers {
    pub fn start(postgres: &Postgres, seed: u64, has_tenants: bool) -> Self {
        // The writers insert through a view, which follows the table when a fault renames it.
        let create = format!(
            "CREATE TABLE aggregates AS SELECT id, 0 AS version FROM generate_series(1, {AGGREGATES}) id; CREATE INDEX ON aggregates (id);
             CREATE SEQUENCE tenant_drops;
             CREATE VIEW renamed_or_not AS TABLE outbox"
        );
        postgres.connect("postgres").execute(&create);
        let (events, stop) = (Arc::<AtomicU64>::default(), Arc::<AtomicBool>::default());
        let (pause, keeps_every_row) = (Arc::<RwLock<()>>::default(), Arc::<AtomicBool>::default());
        let writer = |number| {
            let (pause, keeps_every_row) = (Arc::clone(&pause), Arc::clone(&keeps_every_row));
            let (events, stop, url) =
                (Arc::clone(&events), Arc::clone(&stop), postgres.url("postgres", "postgres"));
            let mut random = fastrand::Rng::with_seed(seed * 10 + number);
            spawn(move || {
                let mut client = None;
                while !stop.load(Ordering::Relaxed) {
                    let turn = pause.read().unwrap();
                    let (sql, count) = transaction(
                        &mut random,
                        has_tenants.then_some(number),
                        keeps_every_row.load(Ordering::Relaxed),
                    );
                    client = client.or_else(|| Client::connect(&url, NoTls).ok());
                    match client.as_mut().map(|client| client.batch_execute(&sql)) {
                        Some(Ok(())) => drop(events.fetch_add(count, Ordering::Relaxed)),
                        _ => client = None,
                    }
                    drop(turn);
                    sleep(Duration::from_millis(random.u64(..30)));
                }
            })
        };
        let threads = (0..4).map(writer).collect();
        Self { events, keeps_every_row, stop, pause, threads }
    }

    pub fn pause_for(&self, work: impl FnOnce()) {
        let _paused = self.pause.write().unwrap();
        work();
    }

    pub fn stop(mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.threads.drain(..).for_each(|thread| thread.join().unwrap());
    }
}

/// After a failed soak, other tests go on in the same process.
impl Drop for Writers {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}

/// The statements, and how many events they commit. A few are larger than the processes' buffer,
/// and a few begin with an event that is too large for its topic.
///
/// Each writer has one `tenant`. Now and then it drops the tenant's table, even with undelivered rows,
/// and creates the table again.
fn transaction(
    random: &mut fastrand::Rng,
    tenant: Option<u64>,
    keeps_every_row: bool,
) -> (String, u64) {
    let mut aggregates: Vec<_> =
        (0..random.u32(1..4)).map(|_| random.u32(1..=AGGREGATES)).collect();
    aggregates.sort();
    let (mut sql, mut events) = ("BEGIN;".to_owned(), 0);
    if let Some(tenant) = tenant {
        if random.u32(..100) == 0 && !keeps_every_row {
            sql += &format!(
                "DROP TABLE IF EXISTS tenant_{tenant}.outbox; SELECT nextval('tenant_drops');"
            );
        }
        sql += &format!(
            "CREATE SCHEMA IF NOT EXISTS tenant_{tenant};
             CREATE TABLE IF NOT EXISTS tenant_{tenant}.outbox (
                 payload json, aggregate_version bigint, key text, topic text, event_id uuid DEFAULT gen_random_uuid());"
        );
    }
    for id in aggregates {
        let table = tenant
            .filter(|_| random.bool())
            .map_or("renamed_or_not".into(), |tenant| format!("tenant_{tenant}.outbox"));
        let count = if random.u32(..1_000) == 0 { 3_000 } else { random.u64(1..10) };
        let padding = if random.u32(..1_000) == 0 { LIMIT } else { 0 };
        let topic = TOPICS[id as usize % 2];
        let values =
            format!("'{topic}', '{id}', (n || repeat(' ', (n = low)::int * {padding}))::json");
        let write = match random.bool() || keeps_every_row {
            true => format!(
                "INSERT INTO {table} (topic, key, payload, aggregate_version) SELECT {values}, n"
            ),
            false => format!("SELECT walpost.emit({values}, aggregate_version => n)"),
        };
        sql += &format!(
            "WITH raised AS (UPDATE aggregates SET version = version + {count} WHERE id = {id} RETURNING version - {count} + 1 AS low)
             {write} FROM raised, generate_series(low, low + {count} - 1) n;"
        );
        events += count;
    }
    match random.u32(..20) {
        0 => (sql + "ROLLBACK", 0),
        _ => (sql + "COMMIT", events),
    }
}
