//! A consumer that applies each version of an aggregate once, and in order.
//!
//! ```sh
//! cargo run --example consumer -- --brokers localhost:9092 --topic orders --on-gap alert
//! ```
//!
//! It keeps its state in memory, and so reads from the beginning. Yours stores each key's version in
//! the same transaction as the state that the event changes, and commits its offset after that.

use std::collections::{HashMap, HashSet};
use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::Headers;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

#[derive(Parser)]
struct Flags {
    #[arg(long)]
    brokers: String,
    #[arg(long)]
    topic: String,
    #[arg(long, default_value = "alert")]
    on_gap: OnGap,
    /// Exit at the end of the topic, with code 1 after an alert
    #[arg(long)]
    until_end: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum OnGap {
    /// Each event builds on the last, so nothing past a gap is applied
    Alert,
    /// Each event has the whole state, so the latest will do
    GoOn,
}

/// The version that each key has reached, and whether there has been an alert.
#[derive(Default)]
struct State {
    versions: HashMap<String, i64>,
    has_alerted: bool,
}

impl State {
    fn handle(&mut self, record: &impl Message, on_gap: OnGap) {
        let (Some(key), Some(version)) = (record.key(), version(record)) else { return };
        let key = key.escape_ascii().to_string();
        let reached = self.versions.get(&key).copied().unwrap_or(0);
        if version <= reached {
            println!("drop {key} {version}");
        } else if version == reached + 1 || on_gap == OnGap::GoOn {
            println!("apply {key} {version}");
            self.versions.insert(key, version);
        } else {
            println!("ALERT {key} {version}: version {} is missing", reached + 1);
            self.has_alerted = true;
        }
    }
}

/// Of several headers with one name, the last is walpost's.
fn version(record: &impl Message) -> Option<i64> {
    let named = record.headers()?.iter().filter(|header| header.key == "aggregate-version");
    str::from_utf8(named.last()?.value?).ok()?.parse().ok()
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let flags = Flags::parse();
    let consumer: BaseConsumer = ClientConfig::new()
        .set("bootstrap.servers", &flags.brokers)
        .set("group.id", "walpost-example")
        .set("enable.auto.commit", "false")
        .set("enable.partition.eof", "true")
        .set("isolation.level", "read_committed")
        .create()?;
    let metadata = consumer.fetch_metadata(Some(&flags.topic), Duration::from_secs(10))?;
    let partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
    let mut unread: HashSet<i32> = partitions.map(|partition| partition.id()).collect();
    if unread.is_empty() {
        return Err(format!("topic {} does not exist", flags.topic).into());
    }
    let mut assignment = TopicPartitionList::new();
    for &partition in &unread {
        assignment.add_partition_offset(&flags.topic, partition, Offset::Beginning)?;
    }
    consumer.assign(&assignment)?;

    let mut state = State::default();
    while !(flags.until_end && unread.is_empty()) {
        match consumer.poll(Duration::from_secs(1)) {
            Some(Ok(record)) => state.handle(&record, flags.on_gap),
            Some(Err(KafkaError::PartitionEOF(partition))) => drop(unread.remove(&partition)),
            Some(Err(error)) => eprintln!("{error}"),
            None => {}
        }
    }
    Ok(ExitCode::from(u8::from(state.has_alerted)))
}
