//! Reads the partition counts and settings of many topics at once, over an existing client's
//! connections. The rdkafka crate's admin client would open connections of its own. Every call
//! blocks, and none creates a topic.

use std::ffi::{CStr, CString};
use std::ptr;
use std::time::Duration;

use rdkafka::bindings as rd;
use rdkafka::client::Client;
use rdkafka::error::RDKafkaErrorCode as Code;

use super::callbacks::Callbacks;

/// Sends admin requests to one broker.
pub(super) struct Admin<'a> {
    client: &'a Client<Callbacks>,
    broker: i32,
    /// How long the broker has to answer each request.
    timeout: Duration,
}

/// A successful reply. It may still hold an error for a single topic.
struct Reply(*mut rd::rd_kafka_event_t);

impl Drop for Reply {
    fn drop(&mut self) {
        // SAFETY: this is the event's only owner.
        unsafe { rd::rd_kafka_event_destroy(self.0) }
    }
}

impl<'a> Admin<'a> {
    pub fn new(client: &'a Client<Callbacks>, broker: i32, timeout: Duration) -> Self {
        Self { client, broker, timeout }
    }

    /// The number of partitions of each topic, in the order of `topics`, which must all differ.
    pub fn partition_counts(&self, topics: &[String]) -> Result<Vec<Result<usize, Code>>, Code> {
        let names = c_strings(topics)?;
        let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        // SAFETY: the request copies the collection, which copies the names. What is read from the
        // reply is checked for null or against its count.
        unsafe {
            let subjects =
                rd::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
            let reply = self.request(|client, options, queue| {
                rd::rd_kafka_DescribeTopics(client, subjects, options, queue);
            });
            rd::rd_kafka_TopicCollection_destroy(subjects);
            let (reply, mut count) = (reply?, 0);
            let result = rd::rd_kafka_event_DescribeTopics_result(reply.0);
            let found = rd::rd_kafka_DescribeTopics_result_topics(result, &mut count);
            let partitions = |topic: *const rd::rd_kafka_TopicDescription_t| {
                if topic.is_null() {
                    return Err(Code::Partial);
                }
                if let Some(error) = rd::rd_kafka_TopicDescription_error(topic).as_ref() {
                    return Err(rd::rd_kafka_error_code(error).into());
                }
                let mut partitions = 0;
                rd::rd_kafka_TopicDescription_partitions(topic, &mut partitions);
                Ok(partitions)
            };
            Ok((0..count).map(|index| partitions(*found.add(index))).collect())
        }
    }

    /// One setting of one topic, or `None` if the broker does not report it.
    pub fn setting(&self, topic: &str, setting: &CStr) -> Option<String> {
        self.settings(&[topic.into()], setting).ok()?.pop()?
    }

    /// One setting of each topic, in the order of `topics`.
    pub fn settings(&self, topics: &[String], setting: &CStr) -> Result<Vec<Option<String>>, Code> {
        let kind = rd::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC;
        let names = c_strings(topics)?;
        // SAFETY: the request copies the resources, which copy the names. What is read from the
        // reply is checked for null or against its count, and copied.
        unsafe {
            let resource = |name: &CString| rd::rd_kafka_ConfigResource_new(kind, name.as_ptr());
            let mut subjects: Vec<_> = names.iter().map(resource).collect();
            let reply = self.request(|client, options, queue| {
                rd::rd_kafka_DescribeConfigs(
                    client,
                    subjects.as_mut_ptr(),
                    subjects.len(),
                    options,
                    queue,
                );
            });
            rd::rd_kafka_ConfigResource_destroy_array(subjects.as_mut_ptr(), subjects.len());
            let (reply, mut count) = (reply?, 0);
            let result = rd::rd_kafka_event_DescribeConfigs_result(reply.0);
            let found = rd::rd_kafka_DescribeConfigs_result_resources(result, &mut count);
            let value = |resource: *const rd::rd_kafka_ConfigResource_t| {
                let mut count = 0;
                let entries = rd::rd_kafka_ConfigResource_configs(resource.as_ref()?, &mut count);
                let entry = (0..count).map(|index| *entries.add(index)).find(|&entry| {
                    CStr::from_ptr(rd::rd_kafka_ConfigEntry_name(entry)) == setting
                })?;
                let value = rd::rd_kafka_ConfigEntry_value(entry);
                (!value.is_null()).then(|| CStr::from_ptr(value).to_string_lossy().into())
            };
            Ok((0..count).map(|index| value(*found.add(index))).collect())
        }
    }

    fn request(
        &self,
        start: impl FnOnce(
            *mut rd::rd_kafka_t,
            *const rd::rd_kafka_AdminOptions_t,
            *mut rd::rd_kafka_queue_t,
        ),
    ) -> Result<Reply, Code> {
        let (client, millis) = (self.client.native_ptr(), self.timeout.as_millis() as i32);
        // SAFETY: the client outlives this call, and each object made here is destroyed once.
        unsafe {
            let queue = rd::rd_kafka_queue_new(client);
            let options = rd::rd_kafka_AdminOptions_new(
                client,
                rd::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_ANY,
            );
            rd::rd_kafka_AdminOptions_set_broker(options, self.broker, ptr::null_mut(), 0);
            rd::rd_kafka_AdminOptions_set_request_timeout(options, millis, ptr::null_mut(), 0);
            start(client, options, queue);
            let event = rd::rd_kafka_queue_poll(queue, millis);
            rd::rd_kafka_AdminOptions_destroy(options);
            rd::rd_kafka_queue_destroy(queue);
            if event.is_null() {
                return Err(Code::OperationTimedOut);
            }
            let reply = Reply(event);
            match rd::rd_kafka_event_error(event).into() {
                Code::NoError => Ok(reply),
                code => Err(code),
            }
        }
    }
}

fn c_strings(topics: &[String]) -> Result<Vec<CString>, Code> {
    let c_string = |name: &String| CString::new(&**name).ok().filter(|name| !name.is_empty());
    topics.iter().map(|name| c_string(name).ok_or(Code::InvalidTopic)).collect()
}
