//! An outbox with its servers, and the steps that tests take on it.

use std::ops::RangeInclusive;

use crate::database::{Database, Postgres};
use crate::environment::{free_port, succeeds};
use crate::flags::AT_LEAST_ONCE;
use crate::kafka::Kafka;
use crate::order::assert_complete_and_ordered;
use crate::process::{Exit, Running, Walpost};
use crate::reader::{Reader, Record};
use crate::wait::wait_until;
use crate::web::Listening;
use crate::writers::Writers;

/// The `max.message.bytes` of the topic of [`Outbox::limited`].
const LIMIT: u32 = 20_000;
/// The size in bytes of a payload that the topic of [`Outbox::limited`] refuses.
pub const OVERSIZED: u32 = 30_000;

/// The event id that [`Outbox::insert_versions`] gives to this version of the key.
pub fn event_id(key: &str, version: u32) -> String {
    let digits = hex::encode(format!("{key:_>6}"));
    format!("{version:08x}-0000-4000-8000-{digits}")
}

/// An initialised outbox in a Postgres of its own, and a topic for it.
pub struct Outbox<'k> {
    pub db: Database,
    pub postgres: Postgres,
    pub kafka: &'k Kafka,
    pub topic: String,
}

impl Outbox<'static> {
    /// Runs `init` with its defaults, which make a partitioned table.
    pub fn new() -> Self {
        Self::on(Postgres::start(""), Kafka::shared())
    }

    /// Starts the servers, but does not run `init`.
    pub fn bare() -> Self {
        Self::bare_on(Postgres::start(""), Kafka::shared())
    }

    /// Runs `init` with a plain table, which needs no pg_partman.
    pub fn plain() -> Self {
        Self::plain_on(Postgres::start(""), Kafka::shared())
    }

    /// Like [`Self::plain`], with a topic that refuses an event of [`OVERSIZED`] bytes.
    pub fn limited() -> Self {
        let mut outbox = Self::plain();
        outbox.topic = outbox.kafka.create_topic(3, &[("max.message.bytes", &LIMIT.to_string())]);
        outbox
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

    /// Like [`Outbox::plain`], on these servers.
    pub fn plain_on(postgres: Postgres, kafka: &'k Kafka) -> Self {
        let outbox = Self::bare_on(postgres, kafka);
        outbox.init(&["--no-partitions"]).succeeds();
        outbox
    }

    /// Creates a table, a publication and a slot as a user might, and does not run `init`.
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

    /// Restores a dump into the new database `staging` on the same server, and goes on with that
    /// copy. Creates the topic that the copy is advised to use, and returns its name.
    pub fn switch_to_staging_copy(&mut self) -> String {
        let dump = succeeds(self.postgres.program("pg_dump").args(["--inserts", &self.db.url]));
        self.sql("CREATE DATABASE staging");
        self.db = self.postgres.connect("staging");
        // Only psql understands the lines that begin with a backslash.
        let sql: Vec<_> = dump.lines().filter(|line| !line.starts_with('\\')).collect();
        self.db.execute(&sql.join("\n"));
        self.db.execute("RESET search_path");
        let topic = format!("staging.{}", self.topic);
        self.kafka.create_topic_named(&topic, 1, &[]);
        topic
    }

    pub fn pipeline_id(&self) -> String {
        self.db.value("SELECT id FROM walpost.pipelines")
    }

    /// Checks that events 1 to `count` are in the topic and in order, and in exactly-once that none
    /// is there twice.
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
    pub fn catch_up_over_sasl(&self, mechanism: &str, password: &str) -> Walpost {
        self.command_over_sasl(&["run", "--until-caught-up"], mechanism, password)
    }

    pub fn command_over_sasl(&self, command: &[&str], mechanism: &str, password: &str) -> Walpost {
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

    /// Inserts events in one transaction. Their payloads are these numbers, spread over `keys`
    /// keys.
    #[track_caller]
    pub fn insert(&self, numbers: RangeInclusive<u32>, keys: u32) {
        self.insert_into("outbox", numbers, keys);
    }

    #[track_caller]
    pub fn insert_into(&self, table: &str, numbers: RangeInclusive<u32>, keys: u32) {
        self.sql(&format!(
            "INSERT INTO {table} (topic, key, payload)
             SELECT $topic, 'k' || n % {keys}, to_json(n) FROM generate_series({}, {}) n",
            numbers.start(),
            numbers.end()
        ));
    }

    /// Starts concurrent writers of numbered events for the topic.
    pub fn writers(&self) -> Writers {
        let insert = "INSERT INTO outbox (topic, key, payload) VALUES ($topic, $key, '$n')";
        Writers::start(&self.postgres, &self.with_topic(insert))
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

    /// Lets the topic of [`Outbox::limited`] take an event of [`OVERSIZED`] bytes.
    pub fn raise_limit(&self) {
        self.kafka.set_topic(&self.topic, "max.message.bytes", "1000000");
    }

    /// Inserts a key's versions in one transaction. Each payload is its version number, and version
    /// `oversized` is padded to [`OVERSIZED`] bytes.
    #[track_caller]
    pub fn insert_versions(&self, key: &str, versions: RangeInclusive<u32>, oversized: u32) {
        self.sql(&format!(
            "INSERT INTO outbox (event_id, topic, key, aggregate_version, payload)
             SELECT (lpad(to_hex(n), 8, '0') || '{}')::uuid, $topic, '{key}', n,
                    CASE n WHEN {oversized} THEN rpad(n::text, {OVERSIZED})::json ELSE to_json(n) END
             FROM generate_series({}, {}) n",
            &event_id(key, 0)[8..],
            versions.start(),
            versions.end()
        ));
    }

    pub fn listening(&self, flags: &[&str]) -> Listening {
        let port = free_port();
        let mut process = self.run(flags).args(&["--listen", &format!("127.0.0.1:{port}")]).spawn();
        process.wait_for_log("listening on");
        Listening { process, port }
    }

    /// Builds a command with this outbox's database URL and brokers.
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

    /// Builds `status`, which is given no brokers.
    pub fn status(&self, flags: &[&str]) -> Walpost {
        Walpost::new(&["status", "--database-url", &self.db.url]).args(flags)
    }

    pub fn teardown(&self, flags: &[&str]) -> Exit {
        Walpost::new(&["teardown", "--database-url", &self.db.url]).args(flags).finish()
    }

    pub fn maintain(&self) -> Exit {
        Walpost::new(&["maintain", "--database-url", &self.db.url]).finish()
    }

    pub fn drop_slot(&self) {
        self.db.wait_for_inactive_slot();
        self.sql("SELECT pg_drop_replication_slot('walpost')");
    }

    /// Writes WAL until the slot is invalidated. The server must have a small
    /// `max_slot_wal_keep_size`.
    pub fn invalidate_slot(&self) {
        wait_until("the slot has lost its WAL", || {
            self.sql(
                "SELECT pg_logical_emit_message(false, 'p', 'm'), pg_switch_wal(); CHECKPOINT",
            );
            self.db.value("SELECT wal_status FROM pg_replication_slots WHERE slot_name = 'walpost'")
                == "lost"
        });
    }

    /// Creates the partition for that many days ago, and returns its name.
    pub fn old_partition(&self, days: u32) -> String {
        let day = format!("date_trunc('day', now() - interval '{days} days')");
        self.sql(&format!("SELECT partman.create_partition_time('public.outbox', ARRAY[{day}])"));
        self.db.value(&format!(
            "SELECT partition_table FROM partman.show_partition_name('public.outbox', {day}::text)"
        ))
    }

    /// Like [`Outbox::insert`] with one key, but the rows are dated that many days ago.
    pub fn insert_aged(&self, numbers: RangeInclusive<u32>, days: i32) {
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

    /// The names of the outbox's partitions.
    pub fn attached(&self) -> Vec<String> {
        self.db.column("SELECT inhrelid::regclass::text FROM pg_inherits WHERE inhparent = 'outbox'::regclass ORDER BY 1")
    }

    pub fn has_table(&self, name: &str) -> bool {
        self.db.value(&format!("SELECT to_regclass('{name}') IS NOT NULL")) == "t"
    }
}
