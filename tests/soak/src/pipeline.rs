//! One delivery mode's slot, topics and two walpost processes, and a consumer that notices whether
//! events are arriving.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use harness::*;
use nix::sys::signal::Signal;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{Offset, TopicPartitionList};

use crate::event::ReceivedEvent;
use crate::logins::Logins;
use crate::servers::Servers;
use crate::writers::{LIMIT, TOPICS};

const PARTITIONS: i32 = 3;
const SOURCES: [&str; 6] =
    ["--table", "outbox", "--messages", "soak", "--table", "tenant_*.outbox"];

pub struct Pipeline {
    pub mode: &'static [&'static str],
    pub topics: [String; 2],
    /// The events that the first topic held each time it was deleted.
    pub deleted: Vec<ReceivedEvent>,
    pub dead_letters: String,
    pub proxy: Proxy,
    pub processes: Vec<Running>,
    /// The time from each kill of a leader until a waiting standby held the slot.
    pub takeovers: Vec<Duration>,
    pub slot: String,
    /// What `run` and `recover` both take.
    flags: Vec<String>,
    last_arrival: Arc<Mutex<Option<Instant>>>,
}

impl Pipeline {
    pub fn start(
        mode: &'static [&'static str],
        has_tenants: bool,
        Servers { postgres, kafka, registry }: &Servers,
        logins: &Logins,
    ) -> Self {
        let slot = mode[1].replace('-', "_");
        let sources = if has_tenants { &SOURCES[..] } else { &SOURCES[..4] };
        let url = postgres.url("postgres", "postgres");
        Walpost::new(&["init", "--no-partitions", "--database-url", &url, "--slot", &slot])
            .args(sources)
            .finish()
            .succeeds();
        let topics = TOPICS.map(|topic| format!("{}-{topic}", mode[1]));
        topics.iter().for_each(|topic| create_topic(kafka, topic));
        let proxy = Proxy::to(postgres.port);
        let (url_file, kafka_file) = (logins.write_url(proxy.port), logins.files.path("kafka"));
        let template = format!("{}-{{topic}}", mode[1]);
        let mut flags = vec!["--database-url-file", &url_file, "--kafka-config", &kafka_file];
        flags.extend(["--slot", &slot, "--topic-template", &template]);
        flags.extend([sources, PARK, mode].concat());
        if let Some(registry) = registry {
            for topic in &topics {
                registry.register(&format!("{topic}-value"), "JSON", r#"{"type": "integer"}"#);
            }
            flags.extend(["--payload-format", "json-schema", "--schema-registry", registry.url()]);
        }
        let mut pipeline = Self {
            flags: flags.into_iter().map(String::from).collect(),
            mode,
            last_arrival: watch(kafka, &topics),
            topics,
            deleted: Vec::new(),
            dead_letters: kafka.create_topic(1, &[]),
            proxy,
            processes: Vec::new(),
            takeovers: Vec::new(),
            slot,
        };
        pipeline.start_both();
        pipeline
    }

    pub fn command(&self, name: &str) -> Walpost {
        Walpost::new(&[name]).args(&Vec::from_iter(self.flags.iter().map(String::as_str)))
    }

    pub fn spawn(&self, number: usize) -> Running {
        self.command("run")
            .env("PGAPPNAME", &number.to_string())
            .args(&["--max-buffer", "512kB", "--leader-timeout", "3s"])
            .args(&["-X", "transaction.timeout.ms=10000"])
            .args(&["--dead-letter-topic", &self.dead_letters])
            .spawn()
    }

    pub fn start_both(&mut self) {
        self.processes = vec![self.spawn(0), self.spawn(1)];
    }

    pub fn kill_both(&mut self) {
        self.processes.iter().for_each(|process| process.signal(Signal::SIGKILL));
        self.processes.drain(..).for_each(|process| _ = process.wait());
    }

    /// walpost must survive every fault of the soak without exiting.
    pub fn check_alive(&mut self) {
        for process in &mut self.processes {
            assert!(process.is_running(), "a process has exited");
        }
    }

    /// The ids of the events that the operator has skipped, dead-lettered or replaced.
    pub fn decided(&self, action: &str, db: &Database) -> Vec<String> {
        db.column(&format!(
            "SELECT convert_from(event_id, 'UTF8') FROM walpost.outcomes JOIN walpost.parking USING (pipeline)
             WHERE slot = '{}' AND outcome = '{action}'
               AND (pipeline, position, outcome) IN (SELECT pipeline, position, action FROM walpost.actions)",
            self.slot
        ))
    }

    pub fn slot_holder(&self, db: &Database) -> Option<usize> {
        self.walsender(db, "true")
    }

    /// The leader's index, if it has unconfirmed WAL and Kafka is receiving events now.
    pub fn busy_leader(&self, db: &Database) -> Option<usize> {
        let leader = self.walsender(db, "sent_lsn > confirmed_flush_lsn")?;
        let arrival = (*self.last_arrival.lock().unwrap())?;
        (arrival.elapsed() < Duration::from_millis(50)).then_some(leader)
    }

    fn walsender(&self, db: &Database, condition: &str) -> Option<usize> {
        let sql = format!(
            "SELECT application_name FROM pg_stat_replication JOIN pg_replication_slots ON pid = active_pid
             WHERE slot_name = '{}' AND {condition}",
            self.slot
        );
        db.column(&sql).pop().map(|name| name.parse().unwrap())
    }
}

pub fn create_topic(kafka: &Kafka, name: &str) {
    kafka.create_topic_named(name, PARTITIONS, &[("max.message.bytes", &LIMIT.to_string())]);
}

/// How long a backlog takes depends on the machine, so the deadline applies to each step of the slower slot.
pub fn wait_for_slots(pipelines: &mut [Pipeline; 2], db: &Database) {
    let sql = format!(
        "SELECT ('{}' - min(confirmed_flush_lsn))::bigint FROM pg_replication_slots WHERE plugin = 'pgoutput'",
        db.lsn()
    );
    let mut least_lag = i64::MAX;
    while least_lag > 0 {
        wait_until("the slower slot has advanced", || {
            pipelines.iter_mut().for_each(Pipeline::check_alive);
            // A query every few milliseconds would take the pipelines' processor time.
            std::thread::sleep(Duration::from_millis(100));
            let (before, lag) = (least_lag, db.value(&sql).parse().unwrap());
            least_lag = before.min(lag);
            least_lag < before
        });
    }
}

/// Keeps the time at which a record last arrived, committed or not.
fn watch(kafka: &Kafka, topics: &[String]) -> Arc<Mutex<Option<Instant>>> {
    let mut config = kafka.client_config();
    config.set("group.id", "watch").set("enable.auto.commit", "false");
    let consumer: BaseConsumer =
        config.set("isolation.level", "read_uncommitted").create().unwrap();
    let mut assignment = TopicPartitionList::new();
    topics.iter().for_each(|topic| assignment.add_partition_range(topic, 0, PARTITIONS - 1));
    assignment.set_all_offsets(Offset::Beginning).unwrap();
    consumer.assign(&assignment).unwrap();
    let last_arrival = Arc::new(Mutex::new(None));
    let shared = Arc::downgrade(&last_arrival);
    std::thread::spawn(move || {
        while let Some(last_arrival) = shared.upgrade() {
            if let Some(Ok(_)) = consumer.poll(Duration::from_millis(100)) {
                *last_arrival.lock().unwrap() = Some(Instant::now());
            }
        }
    });
    last_arrival
}
