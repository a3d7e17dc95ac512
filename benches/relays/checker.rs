//! Checks, as a `read_committed` consumer, that a run delivered every event and each key in order.
//! It stops at the last event, so it sees only the duplicates that come before that event.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use harness::Kafka;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::{Message, Offset, TopicPartitionList};

use crate::topics::Topics;

const TIMEOUT: Duration = Duration::from_secs(300);
const MARKER: &[u8] = b"number ";

fn partitions(topics: &Topics, offset: Offset) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    for name in &topics.names {
        (0..topics.partitions)
            .for_each(|partition| list.add_partition_offset(name, partition, offset).unwrap());
    }
    list
}

fn consumer(kafka: &Kafka) -> BaseConsumer {
    let mut config = kafka.client_config();
    config
        .set("group.id", "bench")
        .set("enable.auto.commit", "false")
        .set("enable.partition.eof", "true");
    config
        .set("fetch.queue.backoff.ms", "10")
        .set("fetch.wait.max.ms", "100")
        .set("socket.nagle.disable", "true");
    config.create().unwrap()
}

/// Waits until each partition has a leader and together they hold this many records. It compares
/// offsets, and reads no records.
pub fn wait_for_records(kafka: &Kafka, topics: &Topics, count: u32) -> Instant {
    let (consumer, began) = (consumer(kafka), Instant::now());
    loop {
        let ends =
            consumer.offsets_for_times(partitions(topics, Offset::End), Duration::from_secs(1));
        let end = |found: &rdkafka::topic_partition_list::TopicPartitionListElem| {
            found.offset().to_raw().filter(|&end| end >= 0)
        };
        if ends.ok().and_then(|ends| ends.elements().iter().map(end).sum())
            >= Some(i64::from(count))
        {
            return Instant::now();
        }
        assert!(began.elapsed() < TIMEOUT, "the topics never had {count} records");
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Each payload has its event's number, from 1 to `count`, at its start or after the word "number". `see` is called
/// with the text from there on as it arrives.
pub fn check(kafka: &Kafka, topics: &Topics, count: u32, mut see: impl FnMut(&str)) {
    let consumer = consumer(kafka);
    let assignment = partitions(topics, Offset::Beginning);
    consumer.assign(&assignment).unwrap();
    let (mut seen, mut latest) = (vec![false; count as usize + 1], HashMap::<Vec<u8>, u32>::new());
    let (mut left, began) = (count, Instant::now());
    while left > 0 {
        assert!(began.elapsed() < TIMEOUT, "{left} events never came");
        let record = match consumer.poll(Duration::from_millis(100)) {
            None | Some(Err(KafkaError::PartitionEOF(_))) => continue,
            Some(record) => record.unwrap(),
        };
        let payload = record.payload().unwrap();
        let marker = payload[..40].windows(MARKER.len()).position(|text| text == MARKER);
        let words =
            str::from_utf8(&payload[marker.map_or(0, |at| at + MARKER.len())..][..40]).unwrap();
        see(words);
        let number: u32 = words.split(' ').next().unwrap().parse().unwrap();
        assert!(!std::mem::replace(&mut seen[number as usize], true), "event {number} came twice");
        let before = latest.insert(record.key().unwrap().into(), number);
        assert!(before < Some(number), "event {number} came after {before:?}");
        left -= 1;
    }
}
