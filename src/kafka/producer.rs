//! Sends events in the order in which they come, and collects their reports, with no future for each record.
//! The stream, `replay`, `recover` and the backfill all send through it.

use std::sync::Arc;
use std::time::Instant;

use rdkafka::producer::{BaseProducer, Producer as _, PurgeConfig};

use super::batcher::Batcher;
use super::callbacks::{Callbacks, Notice};
use super::client;
use super::config::KafkaConfig;
use super::enqueue::{OwnedRecord, enqueue_batches, fatal_error, run_callbacks};
use super::ffi::MainQueue;
use super::router::Route;
use super::topics::Topics;
use super::transactions::{Transactions, transactional_id};
use crate::model::error::Result;
use crate::model::event::{DeliveryReport, Event};

#[derive(Debug)]
pub enum Unsent {
    /// There is room again after a report.
    QueueFull,
    /// It is larger than `message.max.bytes`.
    TooLarge,
}

pub struct Producer {
    client: Arc<BaseProducer<Callbacks>>,
    main_queue: MainQueue<Callbacks>,
    batcher: Batcher<OwnedRecord>,
    max_record_bytes: usize,
    /// False when the user has chosen a `linger.ms`.
    may_flush_early: bool,
    pub topics: Topics,
    pub transactions: Option<Transactions>,
}

impl Producer {
    /// With a pipeline's uuid it is transactional.
    pub fn new(config: &KafkaConfig, batch_bytes: usize, pipeline: Option<&str>) -> Result<Self> {
        let id = pipeline.map(transactional_id);
        let client = Arc::new(client::producer(config.properties(), id.as_deref())?);
        let transactions =
            pipeline.map(|pipeline| Transactions::new(Arc::clone(&client), pipeline, config));
        Ok(Self {
            main_queue: MainQueue::new(Arc::clone(&client)),
            batcher: Batcher::new(config.batch_limits(batch_bytes)),
            max_record_bytes: config.max_record_bytes(),
            may_flush_early: config.user_linger().is_none(),
            topics: Topics::new(Arc::clone(&client)),
            client,
            transactions,
        })
    }

    /// The record waits for a [`Self::flush`]. If it is taken, it gets one report with its number.
    pub fn send(
        &mut self,
        event: &Event,
        route: Route,
        number: usize,
        now: Instant,
    ) -> Result<(), Unsent> {
        if event.size() > self.max_record_bytes && event.bare_size() > self.max_record_bytes {
            return Err(Unsent::TooLarge);
        }
        if !self.batcher.has_room(event.size()) {
            return Err(Unsent::QueueFull);
        }
        self.batcher.push(route, number, event.size(), OwnedRecord::new(event), now);
        Ok(())
    }

    /// Sends the batches that are due. `flush_now` says that no more records are about to come, so
    /// that those which have come should not wait for any.
    pub fn flush(&mut self, flush_now: bool, now: Instant) {
        let batches = self.batcher.poll_batches(flush_now && self.may_flush_early, now);
        if !batches.is_empty()
            && let Err(reason) = enqueue_batches(&self.client, &self.main_queue, batches)
        {
            self.client.context().notices().push(Notice::Failed(reason));
            self.withdraw();
        }
    }

    /// When a [`Self::flush`] is due.
    pub fn wake_at(&self) -> Option<Instant> {
        self.batcher.wake_at()
    }

    /// Waits until [`Self::poll`] may have something.
    pub async fn ready(&self) {
        if self.client.context().notices().is_empty() {
            self.main_queue.wait().await;
        }
    }

    pub fn poll(&mut self, now: Instant, mut handle: impl FnMut(Notice)) {
        run_callbacks(&self.client, &self.main_queue);
        // A commit polls too, on another thread.
        for notice in self.client.context().notices().drain(..) {
            if let Notice::Report(number, report) = &notice {
                self.batcher.handle_report(*number, *report == DeliveryReport::Acknowledged, now);
            }
            handle(notice);
        }
        if let Some(reason) = fatal_error(&self.client) {
            handle(Notice::Failed(reason));
        }
        self.withdrawn().for_each(handle);
    }

    fn withdrawn(&mut self) -> impl Iterator<Item = Notice> + use<> {
        let numbers = self.batcher.poll_withdrawn().into_iter();
        numbers.map(|number| Notice::Report(number, DeliveryReport::Withdrawn))
    }

    /// Withdraws the records that have not left yet, and sends nothing more. One that comes back
    /// for a retry is reported only after another call.
    pub fn withdraw(&mut self) {
        self.batcher.stop();
        let withdrawn = self.withdrawn();
        self.client.context().notices().extend(withdrawn);
        self.client.purge(PurgeConfig::default().queue().non_blocking());
    }

    /// librdkafka's threads end in the background, as that can take a while.
    pub fn close(self) {
        self.client.purge(PurgeConfig::default().queue().inflight().non_blocking());
        let Self { client, main_queue, topics, transactions, .. } = self;
        drop((main_queue, topics, transactions));
        tokio::task::spawn_blocking(move || drop(client));
    }
}
