//! Real servers on loopback, and the real binary, for end-to-end tests and benchmarks.
//!
//! Postgres is reached through the `postgres` crate and Kafka through a plain consumer, so no
//! expectation passes through the product's own code.

#![allow(clippy::new_without_default, reason = "`new` starts a server or runs a program")]

mod certificates;
mod connect;
mod database;
mod fixtures;
mod history;
mod kafka;
mod manual;
mod process;
mod proxy;
mod reader;
mod versions;
mod web;
mod writers;

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

pub use certificates::Authority;
pub use connect::Connect;
pub use database::{Database, Postgres};
pub use fixtures::{Capture, FOR_EVER, assert_same};
pub use history::Load;
pub use kafka::{Kafka, PASSWORD, Tethered, block_on};
pub use manual::from_the_manual;
pub use process::{Exit, Running, Walpost, binary};
pub use proxy::Proxy;
pub use reader::{Reader, Record};
pub use versions::{OVERSIZED, event_id, versions_of};
pub use web::{Listening, http, http_with_json};
pub use writers::Writers;

pub const AT_LEAST_ONCE: &[&str] = &["--delivery", "at-least-once"];
pub const EXACTLY_ONCE: &[&str] = &["--delivery", "exactly-once"];
pub const PARK: &[&str] = &["--on-poison", "park"];
pub const MODES: [&[&str]; 2] = [AT_LEAST_ONCE, EXACTLY_ONCE];

const PATIENCE: Duration = Duration::from_secs(90);

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Runs a tool to its end, and gives all that it has printed. That is also the failure's message.
#[track_caller]
pub fn succeeds(command: &mut std::process::Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?}: {}\n{text}", output.status);
    text
}

/// A path that `./dev` has filled and put in a variable.
pub fn installed(variable: &str) -> PathBuf {
    let path = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.exists());
    path.unwrap_or_else(|| {
        panic!("{variable} names nothing that exists: run the test through ./dev, which sets it")
    })
}

/// A path in the repository.
pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join(path)
}

/// Whether the tests should write their fixtures again before they compare with them.
pub fn is_blessing() -> bool {
    std::env::var_os("WALPOST_TEST_BLESS").is_some()
}

/// Below the kernel's range for outgoing connections, which could take it during a restart.
pub fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let next =
        || 15_000 + (std::process::id() * 997 + NEXT.fetch_add(1, Ordering::Relaxed)) % 15_000;
    std::iter::repeat_with(|| next() as u16)
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}

/// A name that no other test on the shared broker has.
pub fn unique(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}-{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

/// An initialised outbox in a Postgres of its own, and a topic for it.
pub struct Outbox<'k> {
    pub db: Database,
    pub postgres: Postgres,
    pub kafka: &'k Kafka,
    pub topic: String,
}

impl Outbox<'static> {
    pub fn new() -> Self {
        Self::on(Postgres::start(""), Kafka::shared())
    }

    /// With nothing in the database yet.
    pub fn bare() -> Self {
        Self::bare_on(Postgres::start(""), Kafka::shared())
    }
}

impl<'k> Outbox<'k> {
    pub fn on(postgres: Postgres, kafka: &'k Kafka) -> Self {
        let outbox = Self::bare_on(postgres, kafka);
        outbox.init(&[]).succeeds();
        outbox
    }

    pub fn bare_on(postgres: Postgres, kafka: &'k Kafka) -> Self {
        let topic = kafka.create_topic(3, &[]);
        Self { db: postgres.connect("postgres"), postgres, kafka, topic }
    }

    /// With a plain table, which needs no pg_partman.
    pub fn plain_on(postgres: Postgres, kafka: &'k Kafka) -> Self {
        let outbox = Self::bare_on(postgres, kafka);
        outbox.init(&["--no-partitions"]).succeeds();
        outbox
    }

    /// A publication and a slot that the user made, and no pipeline record.
    pub fn unrecorded_on(postgres: Postgres, kafka: &'k Kafka) -> Self {
        let outbox = Self::bare_on(postgres, kafka);
        outbox.sql("CREATE TABLE outbox (topic text, key text, payload json); CREATE PUBLICATION walpost FOR TABLE outbox");
        outbox.sql("SELECT pg_create_logical_replication_slot('walpost', 'pgoutput')");
        outbox
    }

    /// Stops Postgres in one of pg_ctl's modes, and starts it again.
    pub fn restart_postgres(&mut self, mode: &str) {
        self.postgres.stop(mode);
        self.postgres.server.start().unwrap();
        self.db = self.postgres.connect("postgres");
    }

    pub fn pipeline_id(&self) -> String {
        self.db.value("SELECT id FROM walpost.pipelines")
    }

    /// Events 1 to `count` are there and in order, and in exactly-once none is there twice.
    #[track_caller]
    pub fn assert_delivered(&self, mode: &[&str], count: u32) {
        let duplicates = assert_complete_and_ordered(&self.records(), count);
        assert!(mode == AT_LEAST_ONCE || duplicates == 0, "{duplicates} duplicates");
    }

    pub fn init(&self, flags: &[&str]) -> Exit {
        Walpost::new(&["init", "--database-url", &self.db.url]).args(flags).finish()
    }

    pub fn run(&self, flags: &[&str]) -> Walpost {
        Walpost::new(&["run", "--database-url", &self.db.url, "--brokers", &self.kafka.brokers()])
            .args(flags)
    }

    /// Catches up as the user `relay`, on the listener where ACLs apply.
    pub fn securely(&self, mechanism: &str, password: &str) -> Walpost {
        self.securely_as(&["run", "--until-caught-up"], mechanism, password)
    }

    pub fn securely_as(&self, command: &[&str], mechanism: &str, password: &str) -> Walpost {
        let properties = [
            "security.protocol=SASL_SSL".into(),
            format!("ssl.ca.location={}", self.kafka.root_certificate()),
            format!("sasl.mechanism={mechanism}"),
            "sasl.username=relay".into(),
            format!("sasl.password={password}"),
        ];
        let run = Walpost::new(command).args(&["--database-url", &self.db.url]);
        let run = run.args(&["--brokers", &self.kafka.secure_broker()]);
        properties.iter().fold(run, |run, property| run.args(&["-X", property]))
    }

    pub fn stream(&self, flags: &[&str]) -> Running {
        let mut running = self.run(flags).spawn();
        running.wait_for_log("streaming");
        running
    }

    pub fn catch_up(&self, flags: &[&str]) -> Exit {
        self.run(flags).args(&["--until-caught-up"]).finish()
    }

    pub fn parked(&self, arguments: &[&str]) -> Exit {
        Walpost::new(&["parked"]).args(arguments).args(&["--database-url", &self.db.url]).finish()
    }

    /// What `parked list` shows, as the values of these fields.
    #[track_caller]
    pub fn blocked(&self, fields: &[&str]) -> serde_json::Value {
        let blocks = self.parked(&["list", "--json"]).json();
        let values = |block: &serde_json::Value| {
            fields.iter().map(|field| block[field].clone()).collect::<Vec<_>>()
        };
        blocks.as_array().unwrap().iter().map(values).collect()
    }

    #[track_caller]
    pub fn wait_for_drain(&self) {
        self.db.wait_until("NOT EXISTS (SELECT FROM walpost.parked)");
        self.db.wait_for_slot();
    }

    /// Runs statements in which `$topic` stands for the topic's name, quoted.
    #[track_caller]
    pub fn sql(&self, sql: &str) {
        self.db.execute(&self.with_topic(sql));
    }

    pub fn with_topic(&self, sql: &str) -> String {
        sql.replace("$topic", &format!("'{}'", self.topic))
    }

    /// One transaction of events whose payloads are these numbers, over `keys` keys.
    #[track_caller]
    pub fn insert(&self, numbers: std::ops::RangeInclusive<u32>, keys: u32) {
        self.sql(&format!(
            "INSERT INTO outbox (topic, key, payload)
             SELECT $topic, 'k' || n % {keys}, to_json(n) FROM generate_series({}, {}) n",
            numbers.start(),
            numbers.end()
        ));
    }

    pub fn reader(&self) -> Reader {
        self.kafka.reader(&self.topic)
    }

    /// All that the topic holds now, each partition in its order.
    pub fn records(&self) -> Vec<Record> {
        self.reader().all()
    }

    pub fn values(&self) -> Vec<String> {
        self.records().iter().map(Record::text).collect()
    }
}

/// Checks that each key's events first appear in order, and gives their numbers.
#[track_caller]
pub fn assert_ordered(records: &[Record]) -> std::collections::HashSet<u32> {
    let mut seen = std::collections::HashSet::new();
    let mut latest = std::collections::HashMap::new();
    for record in records {
        let number = record.number();
        if seen.insert(number) {
            let before = latest.insert(&record.key, number);
            assert!(before < Some(number), "event {number} first appears after {before:?}");
        }
    }
    seen
}

/// Checks that events 1 to `count` are all there and that each key's first appear in order.
/// Gives the number of duplicates.
#[track_caller]
pub fn assert_complete_and_ordered(records: &[Record], count: u32) -> usize {
    let seen = assert_ordered(records);
    let missing: Vec<_> = (1..=count).filter(|number| !seen.contains(number)).take(10).collect();
    assert_eq!(
        (missing, seen.len()),
        (vec![], count as usize),
        "missing events, and distinct events"
    );
    records.len() - seen.len()
}
