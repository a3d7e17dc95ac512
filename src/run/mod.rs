//! `walpost run`: makes one attempt after another, until it is told to stop or cannot go on.
//!
//! `start` takes the slot, and `attempt` streams from it. Starting again from the slot is the only way
//! to recover from a failure. `retry_state` holds what one attempt leaves for the next.

mod advice;
mod attempt;
mod backoff;
mod config;
mod connection;
mod guards;
mod last_seen;
mod maintenance;
mod parking;
mod retry_state;
mod shutdown;
mod sink;
mod source;
mod start;
mod version_check;
mod warning;
mod worker;

use std::mem::{replace, take};
use std::time::Instant;

use tracing::{debug, info, warn};

use self::attempt::Attempt;
use self::backoff::Backoff;
pub use self::config::Config;
use self::maintenance::MaintenanceTimer;
use self::retry_state::RetryState;
pub use self::shutdown::Shutdown;
use self::sink::KafkaState;
use self::start::Starter;
use crate::kafka::checkpoint::CheckpointError;
use crate::model::error::{Class, Error, Result};
use crate::model::event::{Lsn, Poison};
use crate::model::poison::Defect;
use crate::observe::meters::{Count, Meters, State};
use crate::pipeline::{gap, state};
use crate::postgres::connect;
use crate::relay::AttemptEnd;

pub async fn run(config: &Config, shutdown: &Shutdown) -> Result<()> {
    let mut process = Process::new(config, shutdown);
    let ended = process.keep_trying().await;
    match &ended {
        Ok(()) => tokio::select! {
            () = process.maintenance.finished() => {}
            () = shutdown.requested() => {}
        },
        Err(error) if error.class == Class::Gap => note_gap(config, &error.cause).await,
        Err(_) => {}
    }
    log_totals(&config.meters, process.state.parking_log().parked_events());
    ended
}

/// What follows an attempt that has not ended in a fatal error.
enum Next {
    CaughtUp,
    /// Start the next attempt at once, unless a shutdown has been requested.
    Attempt,
    /// Log this cause, and pause first.
    Retry(String),
}

struct Process<'a> {
    config: &'a Config,
    shutdown: &'a Shutdown,
    starter: Starter<'a>,
    state: RetryState,
    kafka: KafkaState,
    maintenance: MaintenanceTimer,
    backoff: Backoff,
    /// Whether the next attempt logs what it streams. It does unless only the producer is new.
    should_announce: bool,
    /// The commit that the next attempt reads without conversion to UTF-8, and then stops after.
    unconverted: Option<Lsn>,
    /// The last cause of a retry whose advice was logged.
    advised: Option<String>,
}

impl<'a> Process<'a> {
    fn new(config: &'a Config, shutdown: &'a Shutdown) -> Self {
        Self {
            config,
            shutdown,
            starter: Starter::new(config),
            state: RetryState::new(config),
            kafka: KafkaState::new(config),
            maintenance: MaintenanceTimer::default(),
            backoff: Backoff::default(),
            should_announce: true,
            unconverted: None,
            advised: None,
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
                (self.should_announce, self.backoff) = (true, Backoff::default());
            }
            let next = match started {
                Ok(Some(started)) => {
                    if take(&mut self.should_announce) {
                        started.announce(config);
                    }
                    let attempt = Attempt::new(config, started, &mut self.state, &mut self.kafka)?;
                    match attempt.run(&mut self.maintenance, shutdown).await {
                        Ok(end) => self.handle_end(end)?,
                        Err(error) => self.handle_error(error)?,
                    }
                }
                Ok(None) => Next::CaughtUp,
                Err(error) => self.handle_error(error)?,
            };
            match next {
                Next::CaughtUp => {
                    info!("caught up");
                    return Ok(());
                }
                Next::Attempt => {}
                Next::Retry(cause) => self.pause(&cause, began).await,
            }
        }
        if config.until_caught_up {
            return Err(Error::transient("interrupted before it had caught up"));
        }
        info!("stopped");
        Ok(())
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
                self.backoff.reset_pause();
                Ok(Next::Attempt)
            }
            AttemptEnd::Failed(cause) => {
                config.meters.kafka_reconnects.add(1);
                if self.kafka.handle_failed_attempt() {
                    self.backoff.reset_warning();
                }
                Ok(Next::Retry(cause))
            }
            AttemptEnd::Halted(Poison { event, defect: Defect::Unconvertible(_) })
                if config.unconverted.contains(&event.position.commit)
                    && self.unconverted.is_none() =>
            {
                let commit = self.unconverted.insert(event.position.commit);
                warn!("sending transaction {commit} as it is stored, as --unconverted asks");
                Ok(Next::Attempt)
            }
            AttemptEnd::Halted(poison) => Err(advice::halted(&poison, config)),
            AttemptEnd::Forked(position) => Err(gap::unusable_checkpoint(
                config.progress_source(),
                CheckpointError::Forked(position),
            )),
        }
    }

    /// Kafka's passing failures come as an [`AttemptEnd`], so a passing failure here is Postgres's.
    fn handle_error(&mut self, error: Error) -> Result<Next> {
        let may_be_rotation = error.class == Class::Login && self.starter.has_logged_in();
        if error.class != Class::Transient && !may_be_rotation {
            return Err(error);
        }
        self.config.meters.postgres_reconnects.add(1);
        if !replace(&mut self.should_announce, true) {
            self.backoff.reset_warning();
        }
        // The warning of each retry has only the cause, so a command that removes it is logged once.
        let has_command = error.next.as_ref().is_some_and(|next| !next.is_only_prose());
        if has_command && self.advised.replace(error.cause.clone()).as_ref() != Some(&error.cause) {
            error.warn();
        }
        Ok(Next::Retry(error.cause))
    }

    async fn pause(&mut self, cause: &str, attempt_began: Instant) {
        self.starter.forget_horizon();
        let meters = &self.config.meters;
        meters.set_state(State::Connecting);
        meters.buffer_bytes.set(0);
        meters.set_oldest_commit(None);
        let pause = self.backoff.handle_failure(cause, attempt_began.elapsed());
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            () = self.shutdown.requested() => {}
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
    if let Err(error) = config.within_lease(note).await {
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
