//! The one loop: one stream and one producer, from the slot's position until something ends it.

use std::time::{Duration, Instant};

use tokio::time::{sleep_until, timeout_at};
use tracing::{debug, warn};

use super::feed::Feed;
use super::health::KafkaHealth;
use super::lookups::Lookups;
use super::start::Opened;
use super::{Config, Memory, Shutdown};
use crate::error::{Error, Result};
use crate::event::{Defect, Lsn, Report, TopicInfo};
use crate::kafka::{NoTopic, Notice, Producer, Unsent};
use crate::outbox::{Capture, Row};
use crate::relay::{Outcome, Relay, Ticket, Verdict};

/// How often progress is confirmed. A crash repeats what was sent since.
const CONFIRM_EVERY: Duration = Duration::from_millis(100);
/// How long reports are waited for after a failure. Each that comes in spares a duplicate.
const SETTLE: Duration = Duration::from_secs(2);
/// How long Postgres gets to take the last confirmation.
const GOODBYE: Duration = Duration::from_secs(2);

pub(super) struct Attempt<'a> {
    config: &'a Config,
    memory: &'a mut Memory,
    feed: Feed<'a>,
    relay: Relay,
    producer: Producer,
    lookups: Lookups,
    health: KafkaHealth,
    /// The feed's event has yet to be sent. Nothing more is read meanwhile.
    holding: bool,
    /// The last status: what it confirmed, and when.
    status: (Lsn, Instant),
}

impl<'a> Attempt<'a> {
    pub fn new(config: &'a Config, opened: Opened, memory: &'a mut Memory) -> Result<Self> {
        let now = Instant::now();
        let capture = Capture::new(config.layout.clone(), opened.table);
        Ok(Self {
            config,
            feed: Feed::new(opened.stream, &config.pipeline, capture),
            relay: Relay::new(opened.options, memory.resume.clone()),
            producer: Producer::new(&config.kafka, memory.resume.batch_bytes)?,
            memory,
            lookups: Lookups::default(),
            health: KafkaHealth::new(now),
            holding: false,
            status: (opened.options.confirmed, now),
        })
    }

    pub async fn run(mut self, shutdown: &Shutdown) -> Result<Outcome> {
        let streamed = self.stream(shutdown).await;
        let deadline = |wait| {
            (Instant::now() + wait).min(shutdown.deadline().unwrap_or(Instant::now() + wait))
        };
        if !matches!(streamed, Ok(Some(Outcome::Finished))) {
            self.settle(deadline(SETTLE)).await;
        }
        let Self { memory, feed, relay, producer, .. } = self;
        producer.close();
        let ended = streamed.map(|outcome| {
            let failed = || Outcome::Failed(relay.failure().unwrap_or_default().into());
            outcome.or(relay.poll_outcome()).unwrap_or_else(failed)
        });
        let confirmable = relay.confirmable().lsn();
        memory.resume = relay.into_resume();
        if let Some(history) = &mut memory.history {
            history.flushed = history.flushed.max(feed.read_to);
        }

        let goodbye = timeout_at(deadline(GOODBYE).into(), feed.stream.finish(confirmable)).await;
        match (goodbye.unwrap_or_else(|late| Err(std::io::Error::from(late).into())), ended) {
            (Err(error), Ok(Outcome::Finished)) => Err(Error::transient(format!(
                "Postgres may not have taken the last confirmation: {error}"
            ))),
            (_, ended) => ended,
        }
    }

    /// Gives `None` when Kafka has failed and reports are still due.
    async fn stream(&mut self, shutdown: &Shutdown) -> Result<Option<Outcome>> {
        let mut give_up_at = None;
        loop {
            let now = Instant::now();
            self.take_notices(now)?;
            self.send_events(now)?;
            if let Some(outcome) = self.relay.poll_outcome() {
                return Ok(Some(outcome));
            }
            if self.relay.failure().is_some() {
                return Ok(None);
            }
            if give_up_at.is_some_and(|at| now >= at) {
                warn!(
                    unacknowledged = self.relay.undelivered(),
                    "--shutdown-timeout is up; the next start sends the unconfirmed events again"
                );
                return Ok(Some(Outcome::Finished));
            }
            if now >= self.status_due() {
                self.send_status(now).await?;
            }

            let wake_at = self.status_due().min(give_up_at.unwrap_or(self.status_due()));
            tokio::select! {
                biased;
                () = shutdown.requested(), if give_up_at.is_none() => {
                    self.relay.finish();
                    give_up_at = shutdown.deadline().map(|at| at - GOODBYE.min(shutdown.timeout / 4));
                }
                (topic, answer) = self.lookups.next(&self.producer) => self.handle_topic(&topic, answer),
                read = self.feed.read(), if !self.holding && self.relay.wants_events() => {
                    read?;
                    // A socket that always has data would keep signals and look-ups from running.
                    tokio::task::yield_now().await;
                }
                () = self.producer.ready() => {}
                () = sleep_until(wake_at.into()) => {}
            }
        }
    }

    fn take_notices(&mut self, now: Instant) -> Result<()> {
        let mut refusal = None;
        self.producer.poll(|notice| match notice {
            Notice::Report(ticket, report) => {
                if report == Report::Acknowledged {
                    self.health.handle_answer(now);
                }
                self.relay.handle_report(Ticket(ticket), report, now);
            }
            Notice::Failed(reason) if self.holding => {
                let topic = &self.feed.event.topic;
                self.relay.handle_producer_failure(&format!("{reason} (next is topic {topic:?})"));
            }
            Notice::Failed(reason) => self.relay.handle_producer_failure(&reason),
            Notice::LoginRefused(reason) if !self.memory.kafka_took_login => refusal = Some(reason),
            Notice::LoginRefused(reason) | Notice::ConnectionFailed(reason) => {
                self.health.handle_connection_failure(reason);
            }
            Notice::AllBrokersDown => self.health.handle_all_down(now),
        });
        refusal.map_or(Ok(()), |reason| {
            Err(Error::fatal(format!("cannot log in to Kafka: {reason}"))
                .next("correct the sasl.* and ssl.* properties in -X or --kafka-config"))
        })
    }

    /// Sends what has been read, until that runs out or an event has to wait.
    fn send_events(&mut self, now: Instant) -> Result<()> {
        while self.holding || self.take_event()? {
            let event = &self.feed.event;
            self.holding = true;
            let (ticket, route) = match self.relay.offer(event) {
                Verdict::Send(ticket, route) => (ticket, route),
                Verdict::LookUpTopic => {
                    self.lookups.wait_for(&self.producer, &event.topic);
                    break;
                }
                Verdict::Wait => break,
            };
            match self.producer.send(event, route.partition, ticket.0) {
                Ok(()) => {
                    self.relay.handle_sent(event, route, now);
                    self.holding = false;
                }
                Err(Unsent::QueueFull) if self.relay.in_flight() > 0 => break,
                Err(Unsent::QueueFull | Unsent::TooLarge) => {
                    self.relay.handle_defect(event, Defect::TooLargeForProducer(event.size()));
                }
                Err(Unsent::Failed(reason)) => self.relay.handle_producer_failure(&reason),
            }
        }
        while let Some(topic) = self.relay.poll_stale_topic() {
            self.lookups.start(&self.producer, topic, Duration::ZERO);
        }
        Ok(())
    }

    /// Moves the feed to the next event that is to be sent, if one has been read.
    fn take_event(&mut self) -> Result<bool> {
        while let Some(row) = self.feed.next(&mut self.relay)? {
            let event = &self.feed.event;
            let is_named = |name: &String| {
                [Some(&event.position.to_text()[..]), event.get(&event.id)]
                    .contains(&Some(name.as_bytes()))
            };
            if self.relay.is_delivered(event) {
                self.relay.handle_passed();
            } else if self.config.skip_events.iter().any(is_named) {
                warn!("skipping {}, as --skip-event asks", event.label());
                self.relay.handle_passed();
            } else if let Row::Defective(defect) = row {
                self.relay.handle_defect(event, defect);
            } else {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn handle_topic(&mut self, topic: &str, answer: Result<TopicInfo, NoTopic>) {
        let now = Instant::now();
        if let Err(NoTopic::NoAnswer(reason)) = answer {
            return debug!("no answer about topic {topic:?}: {reason}");
        }
        self.memory.kafka_took_login = true;
        self.health.handle_answer(now);
        match answer {
            Ok(info) => {
                let before = self.relay.handle_topic(topic, info, now).unwrap_or(info).partitions;
                if before != info.partitions {
                    warn!(
                        "topic {topic:?} went from {before} to {} partitions; consumers may see a \
                         moved key out of order",
                        info.partitions
                    );
                }
            }
            Err(NoTopic::Illegal) if self.holding && self.feed.event.topic == topic => {
                self.relay.handle_defect(&self.feed.event, Defect::IllegalTopic);
            }
            Err(_) => {}
        }
    }

    fn status_due(&self) -> Instant {
        let (confirmed, at) = self.status;
        let interval = self.feed.stream.status_interval;
        match self.relay.confirmable().lsn() > confirmed {
            _ if self.feed.wants_reply => at,
            true => at + interval.min(CONFIRM_EVERY),
            false => at + interval,
        }
    }

    async fn send_status(&mut self, now: Instant) -> Result<()> {
        self.status = (self.relay.confirmable().lsn(), now);
        self.feed.wants_reply = false;
        self.health.handle_tick(self.relay.in_flight() > 0 || self.lookups.is_awaiting(), now);
        Ok(self.feed.stream.send_status(self.status.0).await?)
    }

    /// Sends nothing more, and takes the reports that come in by the deadline.
    async fn settle(&mut self, deadline: Instant) {
        if self.relay.failure().is_some() {
            self.producer.withdraw();
        }
        while self.relay.in_flight() > 0 && Instant::now() < deadline {
            let _ = timeout_at(deadline.into(), self.producer.ready()).await;
            // The attempt has already ended, for a cause that comes first.
            let _ = self.take_notices(Instant::now());
        }
    }
}
