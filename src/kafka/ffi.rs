//! Safe wrappers for the librdkafka functions that the rdkafka crate does not wrap.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;

use rdkafka::client::Client;
use rdkafka::error::IsError;
use rdkafka::message::BorrowedMessage;
use rdkafka::producer::{BaseProducer, Producer, ProducerContext};
use rdkafka::{ClientContext, TopicPartitionList, bindings as rd};
use tokio::sync::Notify;

/// The producer's queue of pending callbacks. It wakes a task when there is something to poll, so
/// delivery reports are handled on the thread that sent the records, with no polling thread and no
/// timer.
pub(super) struct MainQueue<C: ProducerContext> {
    queue: *mut rd::rd_kafka_queue_t,
    notify: Arc<Notify>,
    /// Keeps the client alive for as long as `queue`.
    _producer: Arc<BaseProducer<C>>,
}

impl<C: ProducerContext> MainQueue<C> {
    pub fn new(producer: Arc<BaseProducer<C>>) -> Self {
        unsafe extern "C" fn on_non_empty(_: *mut rd::rd_kafka_t, notify: *mut c_void) {
            // SAFETY: `notify` is the Notify below, which lives until the callback is removed.
            unsafe { &*notify.cast::<Notify>() }.notify_one();
        }
        let notify = Arc::new(Notify::new());
        // SAFETY: the client is alive, and the queue's handle is released in `drop`.
        let queue = unsafe {
            let queue = rd::rd_kafka_queue_get_main(producer.client().native_ptr());
            rd::rd_kafka_queue_cb_event_enable(
                queue,
                Some(on_non_empty),
                Arc::as_ptr(&notify).cast_mut().cast(),
            );
            queue
        };
        Self { queue, notify, _producer: producer }
    }

    pub fn pending(&self) -> usize {
        // SAFETY: the handle is valid until `drop`.
        unsafe { rd::rd_kafka_queue_length(self.queue) }
    }

    /// Waits until the queue is not empty. librdkafka notifies only when an empty queue gets an
    /// entry, so the length is checked first.
    pub async fn wait(&self) {
        if self.pending() == 0 {
            self.notify.notified().await;
        }
    }
}

impl<C: ProducerContext> Drop for MainQueue<C> {
    fn drop(&mut self) {
        // SAFETY: the callback runs under the queue's lock, so none is running once it is removed.
        unsafe {
            rd::rd_kafka_queue_cb_event_enable(self.queue, None, ptr::null_mut());
            rd::rd_kafka_queue_destroy(self.queue);
        }
    }
}

/// Stops librdkafka from sending these partitions' records. Returns false if it does not know one
/// of the partitions. The call waits for librdkafka's main thread, but never for a broker.
pub(super) fn pause<C: ClientContext>(client: &Client<C>, partitions: &TopicPartitionList) -> bool {
    // SAFETY: the client and the list are alive. The call writes each partition's error into the
    // list.
    let error = unsafe { rd::rd_kafka_pause_partitions(client.native_ptr(), partitions.ptr()) };
    !error.is_error() && partitions.elements().iter().all(|partition| partition.error().is_ok())
}

/// Undoes [`pause`].
pub(super) fn resume<C: ClientContext>(client: &Client<C>, partitions: &TopicPartitionList) {
    // SAFETY: the client and the list are alive.
    unsafe {
        rd::rd_kafka_resume_partitions(client.native_ptr(), partitions.ptr());
        // Resuming does not wake the brokers' threads, but a flush does. This flush does nothing
        // else, because the crate has librdkafka deliver its reports as events.
        rd::rd_kafka_flush(client.native_ptr(), 0);
    }
}

/// A record's headers. The crate's own accessors panic on a name that is not UTF-8.
pub(super) fn headers<'a>(
    record: &'a BorrowedMessage<'_>,
) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> {
    let mut all = ptr::null_mut();
    // SAFETY: the record is alive, and owns its headers.
    let has_any = !unsafe { rd::rd_kafka_message_headers(record.ptr(), &mut all) }.is_error();
    (0..).take_while(move |_| has_any).map_while(move |index| {
        let (mut name, mut value, mut size) = (ptr::null(), ptr::null(), 0);
        // SAFETY: librdkafka checks the index, and what it points to lives as long as the record.
        unsafe {
            let error = rd::rd_kafka_header_get_all(all, index, &mut name, &mut value, &mut size);
            let value = (!value.is_null()).then(|| std::slice::from_raw_parts(value.cast(), size));
            (!error.is_error()).then(|| (CStr::from_ptr(name).to_bytes(), value))
        }
    })
}
