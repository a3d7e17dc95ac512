//! Reads a topic from its beginning, as a `read_committed` consumer.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::Headers;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use crate::wait::{TIMEOUT, wait_until};

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub partition: i32,
    pub timestamp: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Option<String>)>,
}

impl Record {
    pub fn text(&self) -> String {
        String::from_utf8(self.value.clone().expect("a value")).unwrap()
    }

    /// The number that the value begins with.
    pub fn number(&self) -> u32 {
        self.text().split_whitespace().next().unwrap().parse().unwrap()
    }

    /// The last header of that name, which is the one that consumers use.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().rfind(|(known, _)| known == name)?.1.as_deref()
    }

    pub fn position(&self) -> &str {
        self.header("walpost-position").unwrap()
    }
}

pub struct Reader {
    consumer: BaseConsumer,
    partitions: usize,
    at_end: HashSet<i32>,
    records: Vec<Record>,
}

impl Reader {
    pub fn new(mut config: ClientConfig, topic: &str) -> Self {
        config
            .set("group.id", "tests")
            .set("enable.auto.commit", "false")
            .set("enable.partition.eof", "true");
        config.set("fetch.wait.max.ms", "20").set("fetch.queue.backoff.ms", "10");
        let consumer: BaseConsumer = config.create().unwrap();
        let mut partitions = 0;
        wait_until("the topic is known", || {
            let metadata = consumer.fetch_metadata(Some(topic), Duration::from_secs(1));
            partitions = metadata.map_or(0, |metadata| metadata.topics()[0].partitions().len());
            partitions > 0
        });
        let mut assignment = TopicPartitionList::new();
        for partition in 0..partitions {
            assignment.add_partition_offset(topic, partition as i32, Offset::Beginning).unwrap();
        }
        consumer.assign(&assignment).unwrap();
        Self { consumer, partitions, at_end: HashSet::new(), records: Vec::new() }
    }

    #[track_caller]
    fn read_until(&mut self, done: impl Fn(&Self) -> bool) {
        let mut deadline = Instant::now() + TIMEOUT;
        while !done(self) {
            assert!(Instant::now() < deadline, "no more records came after {}", self.records.len());
            match self.consumer.poll(Duration::from_millis(20)) {
                Some(Ok(message)) => {
                    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
                    let headers = message.headers().into_iter().flat_map(|headers| headers.iter());
                    self.records.push(Record {
                        partition: message.partition(),
                        timestamp: message.timestamp().to_millis().unwrap(),
                        key: message.key().map(Vec::from),
                        value: message.payload().map(Vec::from),
                        headers: headers
                            .map(|header| (header.key.into(), header.value.map(text)))
                            .collect(),
                    });
                    deadline = Instant::now() + TIMEOUT;
                }
                Some(Err(KafkaError::PartitionEOF(partition))) => {
                    self.at_end.insert(partition);
                }
                Some(Err(_)) | None => {}
            }
        }
    }

    /// Waits until at least `count` records have come, and gives all so far.
    #[track_caller]
    pub fn wait_for(&mut self, count: usize) -> &[Record] {
        self.read_until(|reader| reader.records.len() >= count);
        &self.records
    }

    /// Like [`Self::all`], for more than fits in memory.
    pub fn for_each(mut self, mut see: impl FnMut(Record)) {
        while self.at_end.len() < self.partitions {
            self.read_until(|reader| {
                reader.at_end.len() == reader.partitions || !reader.records.is_empty()
            });
            self.records.drain(..).for_each(&mut see);
        }
    }

    /// Reads to the end of each partition.
    #[track_caller]
    pub fn all(mut self) -> Vec<Record> {
        self.read_until(|reader| reader.at_end.len() == reader.partitions);
        self.records
    }
}
