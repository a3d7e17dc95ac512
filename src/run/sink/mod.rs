//! The Kafka side of an attempt. It does what the relay decides, and tells the relay what came of that.

mod checkpoint_watcher;
mod diagnosis;
mod health;
mod idle_probe;
mod lookups;
mod partition_counts;
mod takeover;
mod throughput;
mod topic_list;
mod topic_wait;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio::time::timeout_at;
use tracing::debug;

use self::checkpoint_watcher::CheckpointWatcher;
use self::diagnosis::{Diagnosis, Finding};
use self::health::KafkaHealth;
use self::idle_probe::IdleProbe;
use self::lookups::{Absences, AbsentTopic, Lookups};
use self::partition_counts::PartitionCounts;
use self::takeover::{FoundCheckpoint, take_over};
use self::throughput::Throughput;
use self::topic_list::TopicList;
use super::advice;
use super::config::Config;
use crate::kafka::batcher::Inflow;
use crate::kafka::checkpoint::{Checkpoint, Claim, History};
use crate::kafka::{Heartbeats, NoTopic, Notice, Producer, TopicAnswer, Unsent, login_refused};
use crate::model::error::{Class, Error, Result};
use crate::model::event::{Delivery, DeliveryReport, Event};
use crate::model::health::Trouble;
use crate::model::poison::Defect;
use crate::pipeline::state::PipelineState;
use crate::relay::sender::{Outgoing, Produce, RecordNumber, Wait};
use crate::relay::{Relay, TransactionStep};

/// One refresh may wait for a silent broker, while a second asks another.
const MOST_REFRESHES: usize = 2;
/// How old the list of topics may be from which the hint for a misspelt one is taken.
const HINT_AGE: Duration = Duration::from_secs(10);
/// How often Kafka is asked for its topics while some are parked.
const LIST_EVERY: Duration = Duration::from_secs(5);

/// What this process knows about Kafka. It lasts from one attempt to the next.
pub(super) struct KafkaState {
    health: KafkaHealth,
    throughput: Throughput,
    partition_counts: PartitionCounts,
    absences: Absences,
    has_logged_in: bool,
    has_stood_by: bool,
}

impl KafkaState {
    pub fn new(config: &Config) -> Self {
        Self {
            health: KafkaHealth::new(Instant::now()),
            throughput: Throughput::new(&config.meters, config.delivery),
            partition_counts: PartitionCounts::new(&config.meters),
            absences: Absences::default(),
            has_logged_in: false,
            has_stood_by: false,
        }
    }

    pub fn handle_stood_by(&mut self) {
        self.has_stood_by = true;
    }

    pub fn handle_failed_producer(&mut self) {
        self.health.handle_failed_producer();
    }

    /// A login is refused, and none has worked yet. That stops a process at its start. A former standby may only be
    /// the last to get a rotated secret, so it lets the slot go, and tries again.
    fn handle_first_refusal(&self, refusal: Error, relay: &mut Relay) -> Result<()> {
        if !self.has_stood_by {
            return Err(Error { class: Class::Fatal, ..refusal });
        }
        relay.sender_mut().handle_producer_failure(&refusal.cause);
        Ok(())
    }

    fn handle_answer(&mut self) {
        self.has_logged_in = true;
        self.health.handle_answer(Instant::now());
    }
}

pub(super) enum KafkaAnswer {
    /// [`Sink::take_reports`] has something to take.
    Reports,
    LookedUp(TopicAnswer),
    /// A request that was not about any event has ended.
    Asked {
        has_answered: bool,
    },
    Refreshed {
        answers: Vec<TopicAnswer>,
        has_limits: bool,
    },
    TookOver(Result<FoundCheckpoint>),
    Committed(Result<()>),
    RestoredCheckpoint(Result<()>),
    Diagnosed(Finding),
}

pub(super) struct Sink<'a> {
    config: &'a Config,
    state: &'a mut KafkaState,
    producer: Producer,
    /// Present only in exactly-once mode.
    heartbeats: Option<Heartbeats>,
    /// Present once the takeover has ended.
    checkpoint_watcher: Option<CheckpointWatcher>,
    /// A lost checkpoint is being written again, in a transaction that no event may join.
    is_restoring: bool,
    claim: Claim,
    history: History,
    /// `history` was read before this.
    started_at: Instant,
    diagnosis: Diagnosis,
    lookups: Lookups,
    topic_list: TopicList,
    idle_probe: IdleProbe,
    /// The topic that the stream waits for, and how that is shown.
    topic_wait: Option<(AbsentTopic, Trouble)>,
    refreshes: JoinSet<KafkaAnswer>,
    /// The takeover, a commit, or the writing of a lost checkpoint.
    transaction_job: JoinSet<KafkaAnswer>,
    doubted_checkpoint: Option<Checkpoint>,
}

impl<'a> Sink<'a> {
    /// Starts a producer. In exactly-once it also begins to fence the former leader's.
    pub fn new(
        config: &'a Config,
        state: &'a mut KafkaState,
        batch_bytes: usize,
        pipeline: Option<PipelineState>,
        history: &History,
    ) -> Result<Self> {
        let pipeline = pipeline.filter(|_| config.delivery == Delivery::ExactlyOnce);
        let id = pipeline.as_ref().map(|pipeline| &*pipeline.id);
        let producer = Producer::new(&config.kafka, batch_bytes, id)?;
        let heartbeats = id.map(|id| Heartbeats::new(&config.kafka, id)).transpose()?;
        let claim = Claim { servers: pipeline.as_ref().map_or(0, |it| it.provenance.claims) };
        let mut transaction_job = JoinSet::new();
        if let Some((pipeline, transactions)) = pipeline.zip(producer.transactions.clone()) {
            let takeover = take_over(transactions, pipeline, history.clone());
            transaction_job.spawn(async { KafkaAnswer::TookOver(takeover.await) });
        }
        state.health.handle_new_producer(Instant::now());
        state.throughput.handle_new_producer();
        Ok(Self {
            state,
            producer,
            heartbeats,
            checkpoint_watcher: None,
            is_restoring: false,
            claim,
            started_at: Instant::now(),
            diagnosis: Diagnosis::default(),
            history: history.clone(),
            config,
            lookups: Lookups::default(),
            topic_list: TopicList::default(),
            idle_probe: IdleProbe::new(Instant::now()),
            topic_wait: None,
            refreshes: JoinSet::new(),
            transaction_job,
            doubted_checkpoint: None,
        })
    }

    /// Lets `offer` put records into the producer's queue. If it has to wait for a topic, that topic is looked
    /// up, and what is left for the caller is to wait for its turn.
    pub fn send(
        &mut self,
        relay: &mut Relay,
        now: Instant,
        offer: impl FnOnce(&mut Relay, &mut Produce<'_>) -> Result<(), Wait>,
    ) -> Result<(), Wait> {
        let committed_at = relay.cursor().committed_at();
        relay.handle_wal_end(self.history.flushed, self.started_at);
        let mut produce = |outgoing: Outgoing<'_>| {
            if self.is_restoring {
                return Err(Unsent::QueueFull);
            }
            self.producer.send(outgoing.record, outgoing.route, outgoing.number.0, now)?;
            self.state.throughput.handle_sent(outgoing, committed_at);
            Ok(())
        };
        match offer(relay, &mut produce) {
            Err(Wait::ForTopic { topic, event }) => {
                let absence = self.state.absences.recent(now);
                self.lookups.wait_for(&self.producer.topics, topic, event.as_deref(), absence);
                Err(Wait::ForTurn)
            }
            other => other,
        }
    }

    /// Sends the batches that are due.
    pub fn flush(&mut self, relay: &Relay, inflow: Inflow, now: Instant) {
        if relay.sender().stop().failure().is_none() {
            self.producer.flush(inflow, now);
        }
    }

    /// Passes the producer's delivery reports and failures on to the relay.
    pub fn take_reports(
        &mut self,
        relay: &mut Relay,
        waiting_event: Option<&Event>,
        now: Instant,
    ) -> Result<()> {
        let KafkaState { health, throughput, has_logged_in, .. } = self.state;
        let mut first_refusal = None;
        self.producer.poll(now, |notice| match notice {
            Notice::Report(number, report) => {
                let is_acknowledged = report == DeliveryReport::Acknowledged;
                if is_acknowledged {
                    health.handle_acknowledged(now);
                }
                throughput.handle_report(RecordNumber(number), is_acknowledged);
                relay.handle_report(RecordNumber(number), report, now);
            }
            Notice::CheckpointReport(report) => {
                relay.sender_mut().handle_checkpoint_report(report, now);
            }
            // The takeover fails too, and with a better message.
            Notice::Failed(_) | Notice::Forbidden if relay.transactions().awaits_fence() => {}
            Notice::Forbidden => {
                let sender = relay.sender_mut();
                sender.handle_forbidden_write(now);
                sender.handle_producer_failure(&format!(
                    "writing to a topic of {:?} is forbidden; waiting for an ACL that allows it",
                    sender.topics_in_flight()
                ));
            }
            Notice::Failed(mut reason) => {
                if let Some(event) = waiting_event.filter(|_| relay.sender().in_flight() == 0) {
                    reason += &format!(" (next is topic {:?})", event.topic);
                }
                relay.sender_mut().handle_producer_failure(&reason);
            }
            Notice::LoginRefused(reason) if !*has_logged_in => {
                first_refusal = Some(login_refused(&reason))
            }
            Notice::HungUp(_) if *has_logged_in => {}
            Notice::LoginRefused(reason) => health.handle_refusal(reason),
            Notice::ConnectionFailed(reason) | Notice::HungUp(reason) => {
                health.handle_connection_failure(reason)
            }
            Notice::DroppedRequest if relay.sender().in_flight() == 0 => {}
            Notice::DroppedRequest => {
                self.diagnosis
                    .handle_dropped_request(&self.config.kafka, relay.sender().next_number());
            }
            Notice::Throttled(pause) => {
                health.handle_throttling(pause, now);
                relay.sender_mut().handle_throttling(pause, now);
            }
            Notice::AllBrokersDown => health.handle_all_brokers_down(),
        });
        throughput.handle_end_of_reports();
        match self.producer.token_failure() {
            Some(refusal) if refusal.class == Class::Login && !*has_logged_in => {
                first_refusal = Some(refusal);
            }
            failure => health.handle_token_failure(failure),
        }
        let is_asking = self.lookups.is_awaiting() || self.idle_probe.is_awaiting();
        health.handle_time(relay.sender().in_flight() > 0 || is_asking, now);
        first_refusal.map_or(Ok(()), |refusal| self.state.handle_first_refusal(refusal, relay))
    }

    /// Starts what the relay asks for besides events: a refresh of its topics, a checkpoint or a commit.
    /// `is_paused` says that no more events are about to come.
    pub fn advance(&mut self, relay: &mut Relay, is_paused: bool, now: Instant) {
        self.watch_waits(relay, now);
        self.watch_checkpoint(relay, now);
        let refresh = relay.sender_mut().poll_refresh(now);
        if let Some(refresh) = refresh.filter(|_| self.refreshes.len() < MOST_REFRESHES) {
            let topics = self.producer.topics.clone();
            self.refreshes.spawn_blocking(move || KafkaAnswer::Refreshed {
                answers: topics.refresh(&refresh),
                has_limits: refresh.has_limits,
            });
        }
        let Some(transactions) = &self.producer.transactions else { return };
        match relay.poll_transaction(is_paused, now) {
            Some(TransactionStep::SendCheckpoint(progress)) => {
                let checkpoint = Checkpoint::new(&self.history, progress).to_json();
                if let Err(reason) = transactions.send_checkpoint(&checkpoint) {
                    relay
                        .sender_mut()
                        .handle_checkpoint_report(DeliveryReport::Failed(reason), now);
                }
                if let Some(watcher) = &mut self.checkpoint_watcher {
                    watcher.handle_sent(checkpoint);
                }
            }
            Some(TransactionStep::Commit) => {
                let transactions = transactions.clone();
                let commit = async move { KafkaAnswer::Committed(transactions.commit().await) };
                self.transaction_job.spawn(commit);
            }
            None => {}
        }
    }

    fn watch_checkpoint(&mut self, relay: &Relay, now: Instant) {
        let Some(watcher) = &mut self.checkpoint_watcher else { return };
        watcher.handle_time(now);
        let is_idle = !relay.transactions().is_open() && self.transaction_job.is_empty();
        if is_idle && let Some(restore) = watcher.poll_restore() {
            self.is_restoring = true;
            self.transaction_job.spawn(async { KafkaAnswer::RestoredCheckpoint(restore.await) });
        }
    }

    /// Describes the wait for a topic once the list of topics is there, and probes an idle or silent Kafka.
    fn watch_waits(&mut self, relay: &Relay, now: Instant) {
        let (topics, absent) = (&self.producer.topics, self.lookups.absent());
        self.topic_wait.take_if(|(described, _)| Some(&*described) != absent);
        if let Some(absent) = absent.filter(|_| self.topic_wait.is_none())
            && let Some(existing) = self.topic_list.get(topics, HINT_AGE)
        {
            self.topic_wait =
                Some((absent.clone(), topic_wait::describe(absent, existing, self.config)));
        }
        let is_in_trouble = self.state.health.trouble().is_some();
        if relay.sender().in_flight() == 0 {
            return self.idle_probe.handle_idle(topics, is_in_trouble, now);
        }
        self.idle_probe.handle_busy(now);
        if let Some(topic) = relay.sender().oldest_topic().filter(|_| is_in_trouble) {
            self.diagnosis.handle_silence(&self.config.kafka, topic, now);
        }
    }

    /// Keeps asking for Kafka's topics, and gives each new list once.
    pub fn take_topic_names(&mut self) -> Option<&HashSet<String>> {
        self.topic_list.get(&self.producer.topics, LIST_EVERY);
        self.topic_list.take_new()
    }

    /// Whether this producer may be about to fail as the last one did.
    pub fn is_in_doubt(&self) -> bool {
        self.state.health.is_in_doubt(self.started_at.elapsed())
    }

    /// Why the stream is held up by Kafka or by a topic, if it is.
    pub fn wait(&self) -> Option<&Trouble> {
        let checkpoints = self.checkpoint_watcher.as_ref().and_then(CheckpointWatcher::trouble);
        checkpoints
            .or(self.state.health.trouble())
            .or(self.topic_wait.as_ref().map(|(_, trouble)| trouble))
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.producer.wake_at()
    }

    /// Cancelling it loses nothing.
    pub async fn next_answer(&mut self) -> KafkaAnswer {
        tokio::select! {
            biased;
            Some(Ok(answer)) = self.transaction_job.join_next() => answer,
            answer = self.lookups.next() => KafkaAnswer::LookedUp(answer),
            has_answered = self.topic_list.finished() => KafkaAnswer::Asked { has_answered },
            has_answered = self.idle_probe.finished() => KafkaAnswer::Asked { has_answered },
            Some(Ok(answer)) = self.refreshes.join_next() => answer,
            finding = self.diagnosis.next() => KafkaAnswer::Diagnosed(finding),
            () = self.producer.ready() => KafkaAnswer::Reports,
        }
    }

    pub fn handle_answer(&mut self, answer: KafkaAnswer, relay: &mut Relay) -> Result<()> {
        match answer {
            KafkaAnswer::Reports => {}
            KafkaAnswer::LookedUp(answer) => self.handle_look_up(answer, relay),
            // With records in flight, only their acknowledgement shows that the right brokers are back.
            KafkaAnswer::Asked { has_answered } => {
                if has_answered && relay.sender().in_flight() == 0 {
                    self.state.handle_answer();
                }
            }
            // This says nothing about Kafka's health: one broker may answer while the others are down.
            KafkaAnswer::Refreshed { answers, has_limits } => {
                for (topic, answer) in answers {
                    self.state.partition_counts.handle_answer(&topic, &answer);
                    relay.sender_mut().handle_refresh(&topic, answer, has_limits, Instant::now());
                }
            }
            KafkaAnswer::TookOver(Ok(FoundCheckpoint::Fitting(progress))) => {
                let found = Checkpoint::new(&self.history, progress.clone()).to_json();
                relay.handle_fenced(progress);
                let transactions = self.producer.transactions.clone();
                self.checkpoint_watcher = (transactions
                    .filter(|_| !relay.transactions().awaits_fence()))
                .map(|transactions| CheckpointWatcher::new(transactions, self.claim, found));
                self.state.handle_answer();
            }
            KafkaAnswer::TookOver(Ok(FoundCheckpoint::Doubtful(checkpoint))) => {
                self.doubted_checkpoint = Some(checkpoint);
                let cause = "the checkpoint in Kafka does not fit Postgres's history";
                return Err(Error::transient(cause));
            }
            KafkaAnswer::Committed(Ok(())) => {
                relay.handle_committed(Instant::now());
                self.state.throughput.handle_delivered();
                self.state.handle_answer();
                self.checkpoint_watcher.iter_mut().for_each(CheckpointWatcher::handle_committed);
                self.watch_checkpoint(relay, Instant::now());
            }
            KafkaAnswer::RestoredCheckpoint(Ok(())) => self.is_restoring = false,
            KafkaAnswer::Diagnosed(Finding::Outage(cause)) => {
                self.state.health.handle_cause(&cause)
            }
            KafkaAnswer::Diagnosed(Finding::DroppedRequest { next, limit }) => {
                relay.sender_mut().handle_dropped_request(next, limit);
                if let Some(record) = relay.sender().dropped_record() {
                    self.state.health.handle_trouble(advice::dropped(record));
                }
            }
            KafkaAnswer::TookOver(Err(error))
            | KafkaAnswer::Committed(Err(error))
            | KafkaAnswer::RestoredCheckpoint(Err(error)) => {
                match error.class {
                    Class::Transient => {}
                    Class::Login if self.state.has_logged_in => {}
                    Class::Login => return self.state.handle_first_refusal(error, relay),
                    _ => return Err(error),
                }
                // Without a login, every request fails as if nobody answered.
                let error = self.state.health.login_failure().unwrap_or(error);
                relay.sender_mut().handle_producer_failure(&error.cause);
            }
        }
        Ok(())
    }

    fn handle_look_up(&mut self, answer: TopicAnswer, relay: &mut Relay) {
        let (now, is_overdue) = (Instant::now(), self.lookups.is_overdue(&answer.0));
        let is_absent = self.state.absences.handle_answer(&answer, is_overdue, now);
        let (topic, answer) = answer;
        self.state.partition_counts.handle_answer(&topic, &answer);
        match answer {
            Err(NoTopic::NoAnswer(reason)) => {
                debug!("no answer about topic {topic:?}: {reason}");
                return self.state.health.handle_unanswered_look_up(&topic, &reason);
            }
            Ok(found) => relay.sender_mut().handle_topic(&topic, found, now),
            Err(NoTopic::Illegal) => relay.handle_absent_topic(&topic, Defect::RefusedTopic, now),
            // The broker may be creating the topic on demand.
            Err(_) if !is_absent => {}
            Err(NoTopic::Forbidden) => {
                relay.handle_absent_topic(&topic, Defect::ForbiddenTopic, now)
            }
            Err(NoTopic::Missing) => relay.handle_absent_topic(&topic, Defect::MissingTopic, now),
        }
        self.state.handle_answer();
    }

    /// A check has just found that this process holds the slot.
    pub fn handle_still_leading(&self, relay: &Relay) {
        // Until the takeover has ended, the checkpoint topic may not exist, or may be another server's.
        if !relay.transactions().awaits_fence() {
            self.heartbeats.iter().for_each(Heartbeats::send);
        }
    }

    /// The checkpoint in Kafka, if it seemed not to fit the history that this attempt read from Postgres.
    pub fn doubted_checkpoint(&self) -> Option<Checkpoint> {
        self.doubted_checkpoint.clone()
    }

    /// Sends nothing more, and takes the reports that come in by the deadline. The attempt has already
    /// failed for another reason, so a failure here is not reported.
    pub async fn drain(&mut self, relay: &mut Relay, deadline: Instant) {
        self.producer.withdraw();
        while relay.sender().in_flight() > 0 && Instant::now() < deadline {
            let _ = timeout_at(deadline.into(), self.producer.ready()).await;
            let _ = self.take_reports(relay, None, Instant::now());
            self.producer.withdraw();
        }
    }

    /// Aborts the open transaction, so that consumers need not wait for it to time out.
    pub async fn close(mut self, in_transaction: bool, deadline: Instant) {
        if let Some(heartbeats) = self.heartbeats.take() {
            heartbeats.close();
        }
        // A takeover that is cut short may have a transaction open too.
        let may_be_open = in_transaction || !self.transaction_job.is_empty();
        self.transaction_job.abort_all();
        if let Some(transactions) = self.producer.transactions.clone().filter(|_| may_be_open) {
            self.producer.withdraw();
            let abort = transactions.abort(deadline.saturating_duration_since(Instant::now()));
            let result = timeout_at(deadline.into(), abort).await;
            debug!("aborting the open transaction: {result:?}");
        }
        self.producer.close();
    }
}
