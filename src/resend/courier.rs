//! Sends events that come from the table, in order and each once.
//!
//! Why it is safe: as in the stream, the producer keeps each partition's order, and sends nothing
//! after a failure. What was refused goes again in halves, each time with a new producer, until
//! one event is refused alone. After any other failure nobody knows what Kafka has, so that is an error.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout_at};

use crate::kafka::router::{Route, Router};
use crate::kafka::{KafkaConfig, NoTopic, Notice, Producer, Transactions, Unsent, login_refused};
use crate::model::error::{Error, Result};
use crate::model::event::{DeliveryReport, Event, TopicInfo};
use crate::model::poison::Defect;

/// A topic that the broker makes on demand takes a moment.
const TOPIC_TRIES: u32 = 4;

pub(super) struct Courier<'a> {
    kafka: &'a KafkaConfig,
    /// With a pipeline's uuid, each batch is one of that pipeline's transactions.
    pipeline: Option<&'a str>,
    batch_bytes: usize,
    producer: Option<Producer>,
    router: Router,
    pub delivered: u64,
}

#[derive(Default)]
struct Flight {
    is_acknowledged: Vec<bool>,
    unreported: usize,
    refusal: Option<Defect>,
    failure: Option<Error>,
    /// Why Kafka may be silent.
    trouble: Option<String>,
}

impl<'a> Courier<'a> {
    pub fn new(kafka: &'a KafkaConfig, pipeline: Option<&'a str>) -> Self {
        Self {
            kafka,
            pipeline,
            batch_bytes: kafka.batch_bytes(),
            producer: None,
            router: Router::default(),
            delivered: 0,
        }
    }

    async fn producer(&mut self) -> Result<&mut Producer> {
        let producer = match self.producer.take() {
            Some(producer) => producer,
            None => {
                let producer = Producer::new(self.kafka, self.batch_bytes, self.pipeline)?;
                if let Some(transactions) = &producer.transactions {
                    transactions.begin().await?;
                }
                producer
            }
        };
        Ok(self.producer.insert(producer))
    }

    fn drop_producer(&mut self) {
        if let Some(producer) = self.producer.take() {
            producer.close();
        }
    }

    /// Its first use fences every earlier producer of the pipeline.
    pub async fn transactions(&mut self) -> Result<Option<Transactions>> {
        Ok(self.producer().await?.transactions.clone())
    }

    /// Delivers `events` from the front. At one that Kafka will not take it stops, and gives that one.
    pub async fn deliver(
        &mut self,
        events: &mut VecDeque<Event>,
    ) -> Result<Option<(Event, Defect)>> {
        let mut step = events.len();
        while !events.is_empty() {
            self.refresh().await?;
            let mut routes = Vec::new();
            while let Some(event) = events.get(routes.len()).filter(|_| routes.len() < step) {
                match self.place(event).await? {
                    Err(defect) if routes.is_empty() => {
                        return Ok(events.pop_front().zip(Some(defect)));
                    }
                    Err(_) => break,
                    Ok(route) => routes.push(route),
                }
            }
            let count = routes.len();
            let Flight { is_acknowledged, refusal, .. } =
                self.fly(&events.make_contiguous()[..count], &routes).await?;
            let (before, mut is_acknowledged) = (events.len(), is_acknowledged.into_iter());
            events.retain(|_| is_acknowledged.next() != Some(true));
            self.delivered += (before - events.len()) as u64;
            match refusal {
                Some(defect) if count == 1 => return Ok(events.pop_front().zip(Some(defect))),
                Some(_) => step = count / 2,
                None => {}
            }
        }
        Ok(None)
    }

    async fn refresh(&mut self) -> Result<()> {
        let Some(refresh) = self.router.poll_refresh(Instant::now()) else { return Ok(()) };
        for (topic, answer) in self.producer().await?.topics.refresh(&refresh) {
            match answer {
                Ok(info) if refresh.has_limits => self.learn(&topic, info),
                Ok(info) => self.router.learn_count(&topic, info),
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn learn(&mut self, topic: &str, info: TopicInfo) {
        self.router.learn(topic, info, Instant::now());
        // A topic's limit is for a batch.
        if let Some(limit) = info.largest_batch.filter(|&limit| limit.max(1) < self.batch_bytes) {
            self.batch_bytes = limit.max(1);
            self.drop_producer();
        }
    }

    /// The event's partition, or what can be known against it without sending it.
    async fn place(&mut self, event: &Event) -> Result<Result<Route, Defect>> {
        if let Some(defect) = &event.defect {
            return Ok(Err(defect.clone()));
        }
        let mut tries = 0;
        loop {
            if let Some(route) = self.router.route(event, Instant::now()) {
                let misfit = self.router.misfit(event, route, !self.kafka.compresses());
                self.router.handle_routed(route, event);
                return Ok(misfit.map_or(Ok(route), Err));
            }
            tries += 1;
            match self.producer().await?.topics.look_up(&event.topic) {
                // Each answer was too old by the time that it came.
                Ok(_) if tries > TOPIC_TRIES => return Err(silence(None)),
                Ok(info) => self.learn(&event.topic, info),
                Err(NoTopic::Illegal) => return Ok(Err(Defect::RefusedTopic)),
                Err(NoTopic::Forbidden) => return Ok(Err(Defect::ForbiddenTopic)),
                Err(_) if tries < TOPIC_TRIES => sleep(Duration::from_millis(300)).await,
                Err(NoTopic::Missing) => return Ok(Err(Defect::MissingTopic)),
                Err(NoTopic::NoAnswer(_)) => {
                    let mut flight = Flight::default();
                    self.take_notices(&[], &mut flight);
                    return Err(flight.failure.unwrap_or_else(|| silence(flight.trouble)));
                }
            }
        }
    }

    async fn fly(&mut self, events: &[Event], routes: &[Route]) -> Result<Flight> {
        let transactions = self.transactions().await?;
        let mut flight = Flight { is_acknowledged: vec![false; events.len()], ..Flight::default() };
        let mut ticket = 0;
        while let Some(event) = events.get(ticket).filter(|_| flight.is_well()) {
            match self.producer().await?.send(event, routes[ticket], ticket, Instant::now()) {
                Ok(()) => {
                    flight.unreported += 1;
                    ticket += 1;
                }
                Err(Unsent::QueueFull) => self.wait(events, &mut flight).await?,
                Err(Unsent::TooLarge) => {
                    flight.refusal = Some(Defect::TooLargeForProducer(event.size()))
                }
            }
        }
        while flight.unreported > 0 {
            self.wait(events, &mut flight).await?;
        }
        match (flight.refusal.is_some(), flight.failure.take(), transactions) {
            (true, _, transactions) => {
                self.drop_producer();
                if transactions.is_some() {
                    flight.is_acknowledged.clear();
                    // The next producer aborts the transaction, which would hold up consumers.
                    self.producer().await?;
                }
            }
            (false, Some(failure), _) => return Err(failure),
            (false, None, _) if flight.is_acknowledged.contains(&false) => {
                return Err(failed("records were withdrawn"));
            }
            (false, None, Some(transactions)) => transactions.commit().await?,
            (false, None, None) => {}
        }
        Ok(flight)
    }

    /// Waits for the next report.
    async fn wait(&mut self, events: &[Event], flight: &mut Flight) -> Result<()> {
        let (unreported, deadline) = (flight.unreported, Instant::now() + self.kafka.patience());
        while flight.unreported == unreported {
            let producer = self.producer().await?;
            match flight.is_well() {
                true => producer.flush(true, Instant::now()),
                false => producer.withdraw(),
            }
            if Instant::now() > deadline {
                return Err(flight
                    .failure
                    .take()
                    .unwrap_or_else(|| silence(flight.trouble.take())));
            }
            let wake_at = producer.wake_at().unwrap_or(Instant::now() + Duration::from_millis(100));
            let _ = timeout_at(wake_at.into(), producer.ready()).await;
            self.take_notices(events, flight);
        }
        Ok(())
    }

    fn take_notices(&mut self, events: &[Event], flight: &mut Flight) {
        let Some(producer) = &mut self.producer else { return };
        producer.poll(Instant::now(), |notice| {
            flight.unreported -= usize::from(matches!(notice, Notice::Report(..)));
            let refusal = match notice {
                Notice::Report(ticket, DeliveryReport::Acknowledged) => {
                    flight.is_acknowledged[ticket] = true;
                    return;
                }
                Notice::Report(ticket, DeliveryReport::TooLarge) => {
                    Defect::TooLargeForTopic(events[ticket].size())
                }
                Notice::Report(_, DeliveryReport::Invalid(reason)) => Defect::Invalid(reason),
                Notice::Report(_, DeliveryReport::Forbidden) | Notice::Forbidden => {
                    Defect::ForbiddenTopic
                }
                Notice::Report(_, DeliveryReport::Failed(reason)) | Notice::Failed(reason) => {
                    flight.failure.get_or_insert_with(|| failed(&reason));
                    return;
                }
                Notice::LoginRefused(reason) => {
                    return flight.failure = Some(login_refused(&reason));
                }
                Notice::ConnectionFailed(reason) | Notice::HungUp(reason) => {
                    return flight.trouble = Some(reason);
                }
                Notice::Report(_, DeliveryReport::Withdrawn)
                | Notice::CheckpointReport(_)
                | Notice::AllBrokersDown => return,
            };
            flight.refusal.get_or_insert(refusal);
        });
    }
}

impl Drop for Courier<'_> {
    fn drop(&mut self) {
        self.drop_producer();
    }
}

impl Flight {
    fn is_well(&self) -> bool {
        self.refusal.is_none() && self.failure.is_none()
    }
}

fn failed(reason: &str) -> Error {
    Error::transient(format!("the Kafka producer failed: {reason}")).next("try again")
}

fn silence(trouble: Option<String>) -> Error {
    trouble
        .into_iter()
        .fold(Error::transient("Kafka does not answer"), Error::note)
        .next("check --brokers, and try again")
}
