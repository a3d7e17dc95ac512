//! Gives batches to librdkafka in such a way that each reaches its broker as one record batch.
//!
//! librdkafka accepts one record at a time, and its threads send whatever a partition's queue holds
//! when they look at it. Left alone, it could send the first records of a batch, and then send the
//! rest without waiting for the answer. The ordering argument in `batcher.rs` would then not hold.
//!
//! # Why it is safe
//!
//! - A partition is paused while its batch is queued, and its queue holds no other records. When
//!   the partition is resumed, librdkafka takes the whole queue under one lock. `client.rs` sets
//!   librdkafka's own batch limits so high that they never split the queue.
//! - A retry sends the same records as the first attempt.
//! - While librdkafka has no metadata for a topic, it sets the topic's records aside, and later
//!   queues them one at a time. So a partition is resumed only when it is certain that no record
//!   was set aside, and that no record has failed.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use rdkafka::TopicPartitionList;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use super::batcher::Batch;
use super::callbacks::{Callbacks, HAS_TIMESTAMP, UNTRACKED_RECORD};
use super::errors::{FENCED, Notice};
use super::ffi::{MainQueue, TopicHandle, pause, resume};
use super::owned_record::OwnedRecord;
use crate::model::event::DeliveryReport;

/// Every record gets a delivery report, even if this fails. After an error the producer cannot be
/// used again, and must be purged.
pub(super) fn enqueue_batches(
    client: &BaseProducer<Callbacks>,
    main_queue: &MainQueue,
    batches: Vec<Batch<OwnedRecord>>,
) -> Result<(), String> {
    // A batch of one record cannot be split, so its partition is not paused.
    let needs_pause = |batch: &Batch<OwnedRecord>| batch.records.len() > 1;
    let mut paused = TopicPartitionList::new();
    for Batch { route, records } in batches.iter().filter(|batch| needs_pause(batch)) {
        paused.add_partition(&records[0].1.topic, route.partition as i32);
    }
    let mut outcome = match paused.count() == 0 || pause(client.client(), &paused) {
        true => Ok(()),
        false => Err("it could not pause a partition".to_owned()),
    };
    for batch in batches {
        let (is_paused, Batch { route, records }) = (needs_pause(&batch), batch);
        let name = Rc::clone(&records[0].1.topic);
        let topic = TopicHandle::new(client.client(), &name);
        if is_paused && let Ok(topic) = &topic {
            topic.discard_pause_entries(route.partition);
        }
        for (number, record) in records {
            let opaque = if record.timestamp.is_some() { number | HAS_TIMESTAMP } else { number };
            outcome = outcome.and_then(|()| {
                (topic.as_ref().map_err(Clone::clone))
                    .and_then(|topic| topic.produce(&record, route.partition, opaque))
                    .map_err(|error| describe_send_error(&error, &name, client))
            });
            if outcome.is_err() {
                client.context().notices().push(Notice::Report(number, DeliveryReport::Withdrawn));
            }
        }
    }
    if outcome.is_err() || paused.count() == 0 {
        return outcome;
    }
    let partitions = paused.elements();
    let topics: BTreeSet<_> = partitions.iter().map(|partition| partition.topic()).collect();
    topics.into_iter().try_for_each(|topic| check_metadata(client, topic))?;
    run_callbacks(client, main_queue);
    if client.context().has_failed_record() {
        return Err("it withdrew an event".into());
    }
    resume(client.client(), &paused);
    Ok(())
}

/// Fails unless librdkafka has the topic's metadata. No call reports that, so this sends a record
/// to a partition that cannot exist. librdkafka refuses the record at once only if it has the
/// metadata, and by then it has queued every record that it had set aside.
fn check_metadata(client: &BaseProducer<Callbacks>, topic: &str) -> Result<(), String> {
    let probe =
        BaseRecord::<(), (), _>::with_opaque_to(topic, UNTRACKED_RECORD).partition(i32::MAX);
    match client.send(probe) {
        Err((error, _)) if error.rdkafka_error_code() == Some(Code::UnknownPartition) => Ok(()),
        Err((error, _)) => Err(describe_send_error(&error, topic, client)),
        Ok(()) => Err(format!("it has lost the metadata of topic {topic:?}")),
    }
}

/// Runs the pending callbacks, which leave their notices in [`Callbacks`].
pub(super) fn run_callbacks(client: &BaseProducer<Callbacks>, main_queue: &MainQueue) {
    for _ in 0..main_queue.pending() {
        client.poll(Duration::ZERO);
    }
}

/// Explains why librdkafka did not take a record.
pub(super) fn describe_send_error(
    error: &KafkaError,
    topic: &str,
    client: &BaseProducer<Callbacks>,
) -> String {
    format!("topic {topic:?}: {}", fatal_error(client).unwrap_or_else(|| error.to_string()))
}

/// Explains the error that has made the producer unusable, if there is one.
pub(super) fn fatal_error(client: &BaseProducer<Callbacks>) -> Option<String> {
    Some(match client.client().fatal_error()? {
        // A broker assigns a producer id only to a client that may write to at least one topic.
        (Code::ClusterAuthorizationFailed, _) => {
            "every topic is forbidden to it; waiting for an ACL that allows Write".into()
        }
        (Code::Fenced, _) => FENCED.into(),
        (_, reason) => reason,
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rdkafka::mocking::MockCluster;

    use super::*;
    use crate::kafka::router::Route;
    use crate::kafka::{KafkaConfig, client};
    use crate::model::event::Event;

    #[test]
    fn pausing_a_partition_for_each_batch_leaves_nothing_that_grows() {
        let cluster = MockCluster::new(1).unwrap();
        cluster.create_topic("t", 1, 1).unwrap();
        let config = KafkaConfig::new(Some(&cluster.bootstrap_servers()), None, &[]).unwrap();
        let client = client::producer(&config.login(), None).unwrap();
        let topic = TopicHandle::new(client.client(), "t").unwrap();
        client.client().fetch_metadata(Some("t"), Duration::from_secs(30)).unwrap();
        let main_queue = MainQueue::new(Arc::clone(&client));
        for _ in 0..100 {
            let record = |number| (number, OwnedRecord::new(&Event::default(), "t".into()));
            let batch =
                Batch { route: Route::of_first_topic(0), records: vec![record(0), record(1)] };
            enqueue_batches(&client, &main_queue, vec![batch]).unwrap();
        }
        // The last resume has left one entry.
        assert_eq!(topic.discard_pause_entries(0), 1);
    }
}
