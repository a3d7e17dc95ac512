//! `walpost run`: makes one attempt after another, until it is told to stop or cannot go on.
//!
//! `start` takes the slot, and `attempt` streams from it. Starting again from the slot is the only way
//! to recover from a failure. `retry_state` holds what one attempt leaves for the next, `health`
//! says whether events flow, and `rotation` ends an attempt whose login has been replaced.

mod advice;
mod attempt;
mod backoff;
mod config;
mod connection;
mod guards;
mod health;
mod last_seen;
mod maintenance;
mod parking;
mod retry_state;
mod rotation;
mod schemas;
mod shutdown;
mod sink;
mod source;
mod start;
mod stream_errors;
mod version_check;
mod warning;
mod worker;

use std::mem::take;
use std::time::{Duration, Instant};

use tracing::{debug, info, warn};

use self::attempt::Attempt;
use self::backoff::Backoff;
pub use self::config::Config;
use self::health::{HealthTracker, record_alone};
use self::maintenance::MaintenanceTimer;
use self::retry_state::RetryState;
use self::rotation::replaced_login;
use self::schemas::StreamEncoder;
pub use self::shutdown::Shutdown;
use self::sink::KafkaState;
use self::start::{Started, Starter};
use crate::kafka::checkpoint::CheckpointError;
use crate::model::error::{Class, Error, Result};
use crate::model::event::{Lsn, Poison};
use crate::model::health::{Awaited, Trouble, TroubleKind};
use crate::model::poison::Defect;
use crate::observe::meters::{Count, Meters, Role};
use crate::pipeline::gap;
use crate::pipeline::state::{self, PipelineState};
use crate::postgres::connect;
use crate::registry::Encoder;
use crate::relay::AttemptEnd;

/// How often a process whose attempts keep failing records that.
const RECORD_EVERY: Duration = Duration::from_secs(60);

/// `encoder` is present if the layout needs registered schemas.
pub async fn run(config: &Config, encoder: Option<Encoder>, shutdown: &Shutdown) -> Result<()> {
    let mut process = Process::new(config, encoder, shutdown);
    let ended = process.keep_trying().await;
    match &ended {
        Ok(()) => tokio::select! {
            () = process.maintenance.finished() => {}
            () = shutdown.requested() => {}
        },
        Err(error) if error.class == Class::Gap => note_gap(config, &error.cause).await,
        Err(_) => process.record_stop().await,
    }
    log_totals(&config.meters, process.state.parking_log().parked_events());
    ended
}

/// What follows an attempt that has not ended in a fatal error.
enum Next {
    CaughtUp,
    /// Start the next attempt at once, unless a shutdown has been requested.
    Attempt,
    /// Log this trouble, and pause first.
    Retry(Box<Trouble>),
}

struct Process<'a> {
    config: &'a Config,
    shutdown: &'a Shutdown,
    starter: Starter<'a>,
    state: RetryState,
    kafka: KafkaState,
    encoder: Option<StreamEncoder>,
    maintenance: MaintenanceTimer,
    backoff: Backoff,
    /// Whether the next attempt logs what it streams. It does unless only the producer is new.
    should_announce: bool,
    /// The commit that the next attempt reads without conversion to UTF-8, and then stops after.
    unconverted: Option<Lsn>,
    health: HealthTracker,
    /// The walsender of the last attempt, if this process is the last to have led and can record its trouble.
    walsender: Option<i32>,
    /// When the trouble was last recorded between two attempts.
    recorded_at: Option<Instant>,
    /// Kafka's settings have worked, so a client that cannot be made now lacks a file, such as a certificate.
    has_made_producer: bool,
}

impl<'a> Process<'a> {
    fn new(config: &'a Config, encoder: Option<Encoder>, shutdown: &'a Shutdown) -> Self {
        Self {
            config,
            shutdown,
            starter: Starter::new(config),
            state: RetryState::new(config),
            kafka: KafkaState::new(config),
            encoder: encoder.map(|encoder| StreamEncoder::new(encoder, &config.rules)),
            maintenance: MaintenanceTimer::default(),
            backoff: Backoff::default(),
            should_announce: true,
            unconverted: None,
            health: HealthTracker::new(&config.meters),
            walsender: None,
            recorded_at: None,
            has_made_producer: false,
        }
    }

    async fn keep_trying(&mut self) -> Result<()> {
        let (config, shutdown) = (self.config, self.shutdown);
        while shutdown.deadline().is_none() {
            let started = tokio::select! {
                started = self.starter.start(&mut self.state, self.unconverted) => started,
                () = shutdown.requested() => break,
            };
            let began = Instant::now();
            if self.starter.take_stood_by() {
                (self.should_announce, self.walsender) = (true, None);
                self.backoff.reset();
                self.health.handle_stood_by();
                self.kafka.handle_stood_by();
            }
            let next = match started {
                Ok(Some(started)) => self.lead(started).await?,
                Ok(None) => Next::CaughtUp,
                Err(error) if self.starter.take_waited_for_kafka() => {
                    self.handle_kafka_error(error)?
                }
                Err(error) => self.handle_postgres_error(error).await?,
            };
            match next {
                Next::CaughtUp => {
                    info!("caught up");
                    return Ok(());
                }
                Next::Attempt => {}
                Next::Retry(trouble) => self.pause(*trouble, began).await,
            }
        }
        if config.until_caught_up {
            return Err(Error::transient("interrupted before it had caught up"));
        }
        info!("stopped");
        Ok(())
    }

    async fn lead(&mut self, started: Started<'a>) -> Result<Next> {
        if take(&mut self.should_announce) {
            started.announce(self.config);
        }
        let can_record = started.pipeline.as_ref().is_some_and(PipelineState::can_note_leader);
        self.walsender = can_record.then_some(started.walsender);
        let rotation =
            replaced_login(self.config, self.starter.login().clone(), self.config.kafka.login());
        let Self {
            config,
            shutdown,
            state,
            kafka,
            encoder,
            health,
            maintenance,
            has_made_producer,
            ..
        } = self;
        let ended = async {
            let attempt = Attempt::new(config, started, state, kafka, encoder.as_mut(), health)?;
            *has_made_producer = true;
            Ok(attempt.run(maintenance, shutdown, rotation).await)
        };
        match ended.await {
            Ok(Ok(end)) => self.handle_end(end),
            Ok(Err(error)) => {
                self.handle_postgres_error(error).await.map_err(|error| self.broken(error))
            }
            Err(no_producer) => self.handle_kafka_error(no_producer),
        }
    }

    fn handle_end(&mut self, end: AttemptEnd) -> Result<Next> {
        let config = self.config;
        match end {
            AttemptEnd::Finished => {
                let has_more = self.unconverted.take().is_some();
                let is_stopping = self.shutdown.deadline().is_some();
                Ok(if has_more || is_stopping { Next::Attempt } else { Next::CaughtUp })
            }
            AttemptEnd::Again => {
                debug!(
                    batch_bytes = self.state.relay().batch_bytes(),
                    "going on with a new producer"
                );
                self.backoff.reset();
                Ok(Next::Attempt)
            }
            AttemptEnd::Failed(cause) => {
                config.meters.kafka_reconnects.add(1);
                self.kafka.handle_failed_producer();
                Ok(Next::Retry(Trouble::waiting(Awaited::Kafka, Error::transient(cause)).into()))
            }
            AttemptEnd::Halted(Poison { event, defect: Defect::Unconvertible(_) })
                if config.unconverted.contains(&event.position.commit)
                    && self.unconverted.is_none() =>
            {
                let commit = self.unconverted.insert(event.position.commit);
                warn!("sending transaction {commit} as it is stored, as --unconverted asks");
                Ok(Next::Attempt)
            }
            AttemptEnd::Halted(poison) => {
                let error = advice::halted(&poison, config);
                let halt = Trouble::new(TroubleKind::Halted, error.clone());
                self.health.handle_failure(halt.at(Some(poison.event.position)));
                Err(error)
            }
            AttemptEnd::Forked(position) => Err(self.broken(gap::unusable_checkpoint(
                config.progress_source(),
                CheckpointError::Forked(position),
            ))),
        }
    }

    /// Kafka has failed before the stream began. Its passing failures after that come as an [`AttemptEnd`].
    fn handle_kafka_error(&mut self, error: Error) -> Result<Next> {
        match error.class {
            Class::Transient | Class::Login => {}
            Class::Usage if self.has_made_producer => {}
            _ => return Err(error),
        }
        self.config.meters.kafka_reconnects.add(1);
        self.should_announce = true;
        Ok(Next::Retry(Trouble::waiting(Awaited::Kafka, error).into()))
    }

    async fn handle_postgres_error(&mut self, error: Error) -> Result<Next> {
        let error = self.starter.login().reclassify(self.config, error).await;
        let may_be_rotation = error.class == Class::Login && self.starter.has_logged_in();
        if error.class != Class::Transient && !may_be_rotation {
            return Err(error);
        }
        self.config.meters.postgres_reconnects.add(1);
        self.should_announce = true;
        Ok(Next::Retry(Trouble::waiting(Awaited::Postgres, error).into()))
    }

    /// The leader stops with this error. One that comes before the slot is taken is not recorded, because it
    /// may be a mistake in this process's flags.
    fn broken(&mut self, error: Error) -> Error {
        self.health.handle_failure(Trouble::new(TroubleKind::Broken, error.clone()));
        error
    }

    async fn pause(&mut self, trouble: Trouble, attempt_began: Instant) {
        self.starter.forget_horizon();
        self.health.handle_failure(trouble);
        let (config, meters) = (self.config, &self.config.meters);
        meters.set_role(Role::Connecting);
        meters.buffer_bytes.set(0);
        meters.set_oldest_commit(None);
        let pause = self.backoff.handle_failure(attempt_began.elapsed());
        let record = async {
            let is_due = self.recorded_at.is_none_or(|at| at.elapsed() > RECORD_EVERY);
            if let Some(walsender) = self.walsender.filter(|_| is_due)
                && record_alone(config, walsender).await == Ok(true)
            {
                self.recorded_at = Some(Instant::now());
            }
            std::future::pending().await
        };
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            () = self.shutdown.requested() => {}
            () = record => {}
        }
    }

    /// Records a halt or a break. Any wait has been recorded already.
    async fn record_stop(&self) {
        let has_stopped =
            self.config.meters.trouble().is_some_and(|it| it.kind.awaited().is_none());
        if let Some(walsender) = self.walsender.filter(|_| has_stopped)
            && let Err(error) = self.config.within_login(record_alone(self.config, walsender)).await
        {
            warn!("the cause could not be recorded for walpost status: {}", error.cause);
        }
    }
}

/// Without the note the next process would start past the gap, and `recover` would see none.
async fn note_gap(config: &Config, cause: &str) {
    let note = async {
        let mut db = connect(&config.database).await?;
        if state::schema_version(&mut db).await?.is_some() {
            state::note_gap(&mut db, &config.pipeline.slot, cause).await?;
        }
        db.close().await;
        Ok::<_, Error>(())
    };
    if let Err(error) = config.within_login(note).await {
        warn!("the gap could not be noted in the pipeline record: {}", error.cause);
    }
}

fn log_totals(meters: &Meters, parked: u64) {
    let Meters { skipped, dead_lettered, version_gaps, version_regressions, .. } = meters;
    let [skipped, dead_lettered, version_gaps, version_regressions] =
        [skipped, dead_lettered, version_gaps, version_regressions].map(Count::get);
    if parked + skipped + dead_lettered + version_gaps + version_regressions > 0 {
        info!(
            parked,
            skipped, dead_lettered, version_gaps, version_regressions, "totals of this process"
        );
    }
}
