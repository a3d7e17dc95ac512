//! The Kafka side of an attempt: does what the relay decides, and tells it what came of that.

use std::time::Instant;

use tokio::task::JoinSet;
use tokio::time::timeout_at;
use tracing::debug;

use super::Config;
use super::health::KafkaHealth;
use super::lookups::Lookups;
use super::memory::Memory;
use super::partition_counts::PartitionCounts;
use super::start::Opened;
use super::takeover::{Found, Takeover};
use super::throughput::Throughput;
use crate::kafka::checkpoint::{Checkpoint, History};
use crate::kafka::{NoTopic, Notice, Producer, TopicAnswer, Unsent, login_refused};
use crate::model::error::{Class, Error, Result};
use crate::model::event::{Delivery, DeliveryReport, Event, TopicInfo};
use crate::model::poison::{Defect, Policy};
use crate::relay::{Relay, Step, Ticket, Verdict};

/// One that waits for a silent broker, and one that asks another.
const MOST_REFRESHES: usize = 2;

pub(super) enum News {
    Notices,
    Topic(TopicAnswer),
    Refreshed { answers: Vec<TopicAnswer>, has_limits: bool },
    TookOver(Result<Found>),
    Committed(Result<()>),
}

impl News {
    fn topics(&self) -> &[TopicAnswer] {
        match self {
            Self::Topic(answer) => std::slice::from_ref(answer),
            Self::Refreshed { answers, .. } => answers,
            _ => &[],
        }
    }
}

pub(super) struct Outlet {
    producer: Producer,
    history: History,
    lookups: Lookups,
    refreshes: JoinSet<News>,
    /// The takeover, or a commit.
    job: JoinSet<News>,
    pub health: KafkaHealth,
    pub throughput: Throughput,
    pub took_login: bool,
    /// The stored checkpoint, if it seems not to fit `history`.
    pub doubted: Option<Checkpoint>,
}

impl Outlet {
    pub fn new(config: &Config, opened: &Opened, memory: &Memory) -> Result<Self> {
        let record = opened.record.as_ref().filter(|_| config.delivery == Delivery::ExactlyOnce);
        let producer = Producer::new(
            &config.kafka,
            memory.resume.batch_bytes,
            record.map(|record| &*record.id),
        )?;
        let mut job = JoinSet::new();
        if let (Some(record), Some(transactions)) = (record.cloned(), producer.transactions.clone())
        {
            let takeover = Takeover { transactions, record, history: opened.history.clone() };
            job.spawn(async move { News::TookOver(takeover.run().await) });
        }
        Ok(Self {
            producer,
            history: opened.history.clone(),
            lookups: Lookups::new(match config.rules.policy {
                Policy::Park => "all events wait until then, or for --topic-wait",
                _ => "all events wait until then",
            }),
            refreshes: JoinSet::new(),
            job,
            health: memory.kafka_health.restarted(Instant::now()),
            throughput: Throughput::new(&config.meters, config.delivery, memory.furthest_sent),
            took_login: memory.kafka_took_login,
            doubted: None,
        })
    }

    /// `held` is the event that waits to be sent.
    pub fn take_notices(
        &mut self,
        relay: &mut Relay,
        held: Option<&Event>,
        now: Instant,
    ) -> Result<()> {
        let mut refusal = None;
        self.producer.poll(now, |notice| match (notice, held) {
            (Notice::Report(ticket, report), _) => {
                if report == DeliveryReport::Acknowledged {
                    self.health.handle_answer(now);
                }
                self.throughput
                    .handle_report(Ticket(ticket), report == DeliveryReport::Acknowledged);
                relay.handle_report(Ticket(ticket), report, now);
            }
            (Notice::CheckpointReport(report), _) => relay.handle_checkpoint_report(report, now),
            // The takeover fails with it, and knows more.
            (Notice::Failed(_) | Notice::Forbidden, _) if relay.awaits_fence() => {}
            (Notice::Forbidden, _) => {
                relay.handle_forbidden_write(now);
                relay.handle_producer_failure(&format!(
                    "writing to a topic of {:?} is forbidden; waiting for an ACL that allows it",
                    relay.topics_in_flight()
                ));
            }
            (Notice::Failed(reason), Some(Event { topic, .. })) if relay.in_flight() == 0 => {
                relay.handle_producer_failure(&format!("{reason} (next is topic {topic:?})"));
            }
            (Notice::Failed(reason), _) => relay.handle_producer_failure(&reason),
            (Notice::LoginRefused(reason), _) if !self.took_login => refusal = Some(reason),
            (Notice::HungUp(_), _) if self.took_login => {}
            (
                Notice::LoginRefused(reason)
                | Notice::ConnectionFailed(reason)
                | Notice::HungUp(reason),
                _,
            ) => {
                self.health.handle_connection_failure(reason);
            }
            (Notice::AllBrokersDown, _) => self.health.handle_all_down(now),
        });
        self.throughput.handle_lull();
        let waits = relay.in_flight() > 0 || self.lookups.is_awaiting();
        self.health.handle_tick(waits, now);
        refusal.map_or(Ok(()), |reason| Err(login_refused(&reason)))
    }

    /// Says whether the relay has moved past the event that `offer` offers.
    pub fn send<'e>(
        &mut self,
        relay: &mut Relay,
        offer: impl Fn(&mut Relay) -> Verdict<'e>,
        now: Instant,
    ) -> bool {
        loop {
            let dispatch = match offer(relay) {
                Verdict::Send(dispatch) => dispatch,
                Verdict::Again => continue,
                Verdict::Taken => return true,
                Verdict::Wait => return false,
                Verdict::LookUpTopic(topic) => {
                    let event = relay.held_for(&topic);
                    self.lookups.wait_for(&self.producer.topics, topic, event);
                    return false;
                }
            };
            match self.producer.send(&dispatch.record, dispatch.route, dispatch.ticket.0, now) {
                Ok(()) => {
                    let (record, nature) = (&dispatch.record, relay.nature(&dispatch));
                    self.throughput.handle_sent(
                        dispatch.ticket,
                        record.position,
                        record.bare_size(),
                        nature,
                    );
                    relay.handle_sent(dispatch, now);
                    return true;
                }
                Err(Unsent::QueueFull) => return false,
                Err(Unsent::TooLarge) => relay.handle_too_large(dispatch),
            }
        }
    }

    /// Does what the relay asks for beside sending events.
    pub fn advance(&mut self, relay: &mut Relay, lull: bool, now: Instant) {
        if let Some(refresh) =
            relay.poll_refresh(now).filter(|_| self.refreshes.len() < MOST_REFRESHES)
        {
            let topics = self.producer.topics.clone();
            self.refreshes.spawn_blocking(move || News::Refreshed {
                answers: topics.refresh(&refresh),
                has_limits: refresh.has_limits,
            });
        }
        let Some(transactions) = &self.producer.transactions else { return };
        match relay.poll_step(lull, now) {
            Some(Step::Checkpoint(progress)) => {
                let checkpoint = Checkpoint::new(&self.history, progress).to_json();
                if let Err(reason) = transactions.send_checkpoint(&checkpoint) {
                    relay.handle_checkpoint_report(DeliveryReport::Failed(reason), now);
                }
            }
            Some(Step::Commit) => {
                let transactions = transactions.clone();
                self.job.spawn(async move { News::Committed(transactions.commit().await) });
            }
            None => {}
        }
    }

    pub fn flush(&mut self, is_hurried: bool, now: Instant) {
        self.producer.flush(is_hurried, now);
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.producer.wake_at()
    }

    /// Cancelling it loses nothing.
    pub async fn next(&mut self) -> News {
        tokio::select! {
            biased;
            Some(Ok(news)) = self.job.join_next() => news,
            answer = self.lookups.next() => News::Topic(answer),
            Some(Ok(news)) = self.refreshes.join_next() => news,
            () = self.producer.ready() => News::Notices,
        }
    }

    pub fn handle(
        &mut self,
        news: News,
        relay: &mut Relay,
        counts: &mut PartitionCounts,
    ) -> Result<()> {
        for (topic, answer) in news.topics() {
            if answer.as_ref().is_ok_and(|&info| counts.handle_answer(topic, info)) {
                self.throughput.handle_partition_change();
            }
        }
        match news {
            News::Notices => return Ok(()),
            // One broker's answer is no sign that the others take events.
            News::Refreshed { answers, has_limits } => {
                answers
                    .into_iter()
                    .for_each(|answer| self.handle_refresh(answer, has_limits, relay));
                return Ok(());
            }
            News::Topic((topic, Err(NoTopic::NoAnswer(reason)))) => {
                debug!("no answer about topic {topic:?}: {reason}");
                return Ok(());
            }
            News::TookOver(Err(error)) | News::Committed(Err(error)) => {
                if error.class != Class::Transient {
                    return Err(error);
                }
                relay.handle_producer_failure(&error.cause);
                return Ok(());
            }
            News::Topic((topic, answer)) => self.handle_topic(&topic, answer, relay),
            News::TookOver(Ok(Found::Fitting(progress))) => relay.handle_fenced(progress),
            News::TookOver(Ok(Found::Doubtful(checkpoint))) => {
                self.doubted = Some(checkpoint);
                return Err(Error::transient(
                    "the checkpoint in Kafka does not fit Postgres's history",
                ));
            }
            News::Committed(Ok(())) => {
                relay.handle_committed();
                self.throughput.handle_delivered();
            }
        }
        self.took_login = true;
        self.health.handle_answer(Instant::now());
        Ok(())
    }

    fn handle_topic(&self, topic: &str, answer: Result<TopicInfo, NoTopic>, relay: &mut Relay) {
        let now = Instant::now();
        match answer {
            Ok(info) => relay.handle_topic(topic, info, now),
            Err(NoTopic::Illegal) => relay.handle_illegal_topic(topic),
            Err(_) if !self.lookups.is_overdue(topic) => {}
            Err(NoTopic::Forbidden) => {
                relay.handle_absent_topic(topic, Defect::ForbiddenTopic, now)
            }
            Err(_) => relay.handle_absent_topic(topic, Defect::MissingTopic, now),
        }
    }

    fn handle_refresh(&self, (topic, answer): TopicAnswer, has_limits: bool, relay: &mut Relay) {
        match answer {
            Ok(_) if has_limits => self.handle_topic(&topic, answer, relay),
            Ok(info) => relay.handle_count(&topic, info),
            Err(NoTopic::Missing) => relay.handle_deleted_topic(&topic),
            // Its count runs out, and then its next event waits for a look-up.
            Err(_) => {}
        }
    }

    /// Sends nothing more, and takes the reports that come in by the deadline.
    pub async fn settle(&mut self, relay: &mut Relay, deadline: Instant) {
        self.producer.withdraw();
        while relay.in_flight() > 0 && Instant::now() < deadline {
            let _ = timeout_at(deadline.into(), self.producer.ready()).await;
            // The attempt has already ended, for a cause that comes first.
            let _ = self.take_notices(relay, None, Instant::now());
            self.producer.withdraw();
        }
    }

    pub async fn close(mut self, in_transaction: bool, deadline: Instant) {
        // A takeover that is cut short may have one open too.
        let may_be_open = in_transaction || !self.job.is_empty();
        self.job.abort_all();
        if let Some(transactions) = self.producer.transactions.clone().filter(|_| may_be_open) {
            self.producer.withdraw();
            let abort = transactions.abort(deadline.saturating_duration_since(Instant::now()));
            let result = timeout_at(deadline.into(), abort).await;
            debug!("aborting the open transaction: {result:?}");
        }
        self.producer.close();
    }
}
