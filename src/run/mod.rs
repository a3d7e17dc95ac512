//! `walpost run`: one attempt after another, each from the slot, until told or forced to stop.

mod advice;
mod attempt;
mod depot;
mod feed;
mod guard;
mod health;
mod lookups;
mod memory;
mod outlet;
mod partition_counts;
mod shutdown;
mod start;
mod takeover;
mod tally;
mod throughput;
mod upkeep;

use std::mem::{replace, take};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::{debug, info, warn};

use self::attempt::Attempt;
use self::health::ThrottledWarning;
use self::memory::Memory;
pub use self::shutdown::Shutdown;
use crate::kafka::KafkaConfig;
use crate::kafka::checkpoint::CheckpointError;
use crate::model::error::{Class, Error, Result};
use crate::model::event::{Delivery, Lsn, Poison};
use crate::model::name::Pipeline;
use crate::model::poison::{Defect, PoisonRules};
use crate::observe::meters::{Meters, State};
use crate::pipeline::{gap, state};
use crate::postgres::{ConnInfo, connect};
use crate::relay::Outcome;
use crate::source::Layout;

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(5);

pub struct Config {
    pub database: ConnInfo,
    pub pipeline: Pipeline,
    pub layout: Layout,
    pub kafka: KafkaConfig,
    pub delivery: Delivery,
    pub max_buffer: usize,
    pub leader_timeout: Duration,
    pub maintain_every: Option<Duration>,
    pub until_caught_up: bool,
    pub rules: PoisonRules,
    pub meters: Arc<Meters>,
    /// Commits that are sent as they are stored, if Postgres cannot convert them.
    pub unconverted: Vec<Lsn>,
}

impl Config {
    /// How long a leader goes on without hearing from Postgres. It stops before its slot is free.
    fn lease(&self) -> Duration {
        self.leader_timeout * 2 / 3
    }

    /// What knows how far events are delivered, for messages.
    fn witness(&self) -> &'static str {
        match self.delivery {
            Delivery::AtLeastOnce => "what this process has delivered",
            Delivery::ExactlyOnce => "the checkpoint in Kafka",
        }
    }
}

pub async fn run(config: &Config, shutdown: &Shutdown) -> Result<()> {
    let mut memory = Memory::new(config);
    let ended = keep_trying(config, &mut memory, shutdown).await;
    match &ended {
        Ok(()) => tokio::select! {
            () = memory.upkeep.finished() => {}
            () = shutdown.requested() => {}
        },
        Err(error) if error.class == Class::Gap => note_gap(config, &error.cause).await,
        Err(_) => {}
    }
    memory.tally.log_totals();
    ended
}

/// Without the note the next process would start past the gap, and `recover` would see none.
async fn note_gap(config: &Config, cause: &str) {
    let note = async {
        let mut db = connect(&config.database).await?;
        if state::schema_version(&mut db).await? >= Some(3) {
            state::note_gap(&mut db, &config.pipeline.slot, cause).await?;
        }
        db.close().await;
        Ok::<_, Error>(())
    };
    if let Err(error) = start::in_time(config, note).await {
        warn!("the gap could not be noted in the pipeline record: {}", error.cause);
    }
}

async fn keep_trying(config: &Config, memory: &mut Memory, shutdown: &Shutdown) -> Result<()> {
    let mut backoff = FIRST_BACKOFF;
    let mut trouble = ThrottledWarning::default();
    let mut announce = true;
    while shutdown.deadline().is_none() {
        let opened = tokio::select! {
            opened = start::open(config, memory) => opened,
            () = shutdown.requested() => break,
        };
        let began = Instant::now();
        if take(&mut memory.stood_by) {
            (announce, backoff, trouble) = (true, FIRST_BACKOFF, ThrottledWarning::default());
        }
        let ended = match opened {
            Ok(Some(opened)) => {
                if take(&mut announce) {
                    opened.announce(config);
                }
                Attempt::new(config, opened, memory)?.run(memory, shutdown).await
            }
            Ok(None) => return caught_up(),
            Err(error) => Err(error),
        };
        let error = match ended {
            Ok(Outcome::Finished) if shutdown.deadline().is_some() => break,
            Ok(Outcome::Finished) if memory.unconverted.take().is_some() => continue,
            Ok(Outcome::Finished) => return caught_up(),
            Ok(Outcome::Again) => {
                debug!(batch_bytes = memory.resume.batch_bytes, "going on with a new producer");
                backoff = FIRST_BACKOFF;
                continue;
            }
            Ok(Outcome::Halted(Poison { event, defect: Defect::Unconvertible(_) }))
                if config.unconverted.contains(&event.position.commit)
                    && memory.unconverted.is_none() =>
            {
                warn!(
                    "sending transaction {} as it is stored, as --unconverted asks",
                    event.position.commit
                );
                memory.unconverted = Some(event.position.commit);
                continue;
            }
            Ok(Outcome::Halted(poison)) => return Err(advice::halted(&poison, config)),
            Ok(Outcome::Forked(position)) => {
                return Err(gap::unfit(config.witness(), CheckpointError::Forked(position)));
            }
            Ok(Outcome::Failed(cause)) => {
                config.meters.kafka_reconnects.add(1);
                if !replace(&mut memory.is_stuck, true) {
                    trouble = ThrottledWarning::default();
                }
                cause
            }
            Err(Error { class, cause, .. })
                if class == Class::Transient
                    || (class == Class::Login && memory.postgres_took_login) =>
            {
                config.meters.postgres_reconnects.add(1);
                if !replace(&mut announce, true) {
                    trouble = ThrottledWarning::default();
                }
                cause
            }
            Err(error) => return Err(error),
        };
        memory.horizon = None;
        config.meters.set_state(State::Connecting);
        config.meters.buffer_bytes.set(0);
        config.meters.set_oldest_commit(None);
        trouble.warn(format!("{error}; trying again"));
        if began.elapsed() > LONGEST_BACKOFF {
            backoff = FIRST_BACKOFF;
        }
        tokio::select! {
            () = tokio::time::sleep(backoff.mul_f64(0.5 + fastrand::f64() / 2.0)) => {}
            () = shutdown.requested() => break,
        }
        backoff = LONGEST_BACKOFF.min(backoff * 2);
    }
    if config.until_caught_up {
        return Err(Error::transient("interrupted before it had caught up"));
    }
    info!("stopped");
    Ok(())
}

fn caught_up() -> Result<()> {
    info!("caught up");
    Ok(())
}
