//! Sends events in the order in which they come, and collects their reports, with no future for each record.
//! The stream, `replay`, `recover` and the backfill all send through it.

use std::sync::Arc;
use std::time::Instant;

use rdkafka::producer::{BaseProducer, Producer as _, PurgeConfig};

use super::batcher::Batcher;
use super::config::{KafkaConfig, unusable};
use super::handoff::{OwnedRecord, fatality, hand_off, serve};
use super::inbox::{Inbox, Notice};
use super::native::Doorbell;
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
    client: Arc<BaseProducer<Inbox>>,
    doorbell: Doorbell<Inbox>,
    batcher: Batcher<OwnedRecord>,
    largest_record: usize,
    /// False when the user has chosen a `linger.ms`.
    may_hurry: bool,
    pub topics: Topics,
    pub transactions: Option<Transactions>,
}

impl Producer {
    /// With a pipeline's uuid it is transactional.
    pub fn new(config: &KafkaConfig, batch_bytes: usize, pipeline: Option<&str>) -> Result<Self> {
        let mut settings = config.producer_config();
        if let Some(pipeline) = pipeline {
            settings.set("transactional.id", transactional_id(pipeline));
            settings.remove("enable.gapless.guarantee");
        }
        let client = Arc::new(settings.create_with_context(Inbox::new()).map_err(unusable)?);
        let transactions = pipeline.map(|pipeline| Transactions {
            client: Arc::clone(&client),
            pipeline: pipeline.into(),
            config: config.clone(),
        });
        Ok(Self {
            doorbell: Doorbell::new(Arc::clone(&client)),
            batcher: Batcher::new(config.batch_limits(batch_bytes)),
            largest_record: config.largest_record(),
            may_hurry: config.chosen_linger().is_none(),
            topics: Topics::new(Arc::clone(&client)),
            client,
            transactions,
        })
    }

    /// The record waits for a [`Self::flush`]. If it is taken, it gets one report with its ticket.
    pub fn send(
        &mut self,
        event: &Event,
        route: Route,
        ticket: usize,
        now: Instant,
    ) -> Result<(), Unsent> {
        if event.size() > self.largest_record && event.bare_size() > self.largest_record {
            return Err(Unsent::TooLarge);
        }
        if !self.batcher.has_room(event.size()) {
            return Err(Unsent::QueueFull);
        }
        self.batcher.push(route, ticket, event.size(), OwnedRecord::new(event), now);
        Ok(())
    }

    /// Sends the batches that are due. `is_hurried` says that no more records are about to come, so
    /// that those which have come should not wait for any.
    pub fn flush(&mut self, is_hurried: bool, now: Instant) {
        let batches = self.batcher.poll_batches(is_hurried && self.may_hurry, now);
        if !batches.is_empty()
            && let Err(reason) = hand_off(&self.client, &self.doorbell, batches)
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
            self.doorbell.wait().await;
        }
    }

    pub fn poll(&mut self, now: Instant, mut handle: impl FnMut(Notice)) {
        serve(&self.client, &self.doorbell);
        // A commit polls too, on another thread.
        for notice in self.client.context().notices().drain(..) {
            if let Notice::Report(ticket, report) = &notice {
                self.batcher.handle_report(*ticket, *report == DeliveryReport::Acknowledged, now);
            }
            handle(notice);
        }
        if let Some(reason) = fatality(&self.client) {
            handle(Notice::Failed(reason));
        }
        self.withdrawn().for_each(handle);
    }

    fn withdrawn(&mut self) -> impl Iterator<Item = Notice> + use<> {
        let tickets = self.batcher.poll_withdrawn().into_iter();
        tickets.map(|ticket| Notice::Report(ticket, DeliveryReport::Withdrawn))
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
        let Self { client, doorbell, topics, transactions, .. } = self;
        drop((doorbell, topics, transactions));
        tokio::task::spawn_blocking(move || drop(client));
    }
}
