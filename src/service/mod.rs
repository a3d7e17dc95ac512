//! `walpost run`: one attempt after another, each from the slot, until told or forced to stop.

mod advice;
mod attempt;
mod feed;
mod health;
mod lookups;
mod shutdown;
mod start;

use std::time::{Duration, Instant};

use tracing::{debug, info};

use self::attempt::Attempt;
use self::health::Nag;
pub use self::shutdown::Shutdown;
use crate::error::{Class, Error, Result};
use crate::event::Lsn;
use crate::kafka::KafkaConfig;
use crate::name::Pipeline;
use crate::outbox::Layout;
use crate::postgres::{ConnInfo, Identity};
use crate::relay::{Outcome, Resume};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(5);

pub struct Config {
    pub database: ConnInfo,
    pub pipeline: Pipeline,
    pub layout: Layout,
    pub kafka: KafkaConfig,
    pub max_buffer: usize,
    pub until_caught_up: bool,
    /// Ids or positions of events to pass over.
    pub skip_events: Vec<String>,
}

/// What outlives an attempt.
struct Memory {
    resume: Resume,
    /// The history that `resume` belongs to, and how far the stream was read in it.
    history: Option<Identity>,
    until: Option<Lsn>,
    postgres_took_login: bool,
    kafka_took_login: bool,
}

pub async fn run(config: &Config, shutdown: &Shutdown) -> Result<()> {
    let mut memory = Memory {
        resume: Resume::new(config.kafka.batch_bytes()),
        history: None,
        until: None,
        postgres_took_login: false,
        kafka_took_login: false,
    };
    let mut backoff = FIRST_BACKOFF;
    let mut trouble = Nag::default();
    let mut announce = true;
    while shutdown.deadline().is_none() {
        let opened = tokio::select! {
            opened = start::open(config, &mut memory) => opened,
            () = shutdown.requested() => break,
        };
        let began = Instant::now();
        let ended = match opened {
            Ok(opened) => {
                if std::mem::take(&mut announce) {
                    opened.announce(config);
                }
                Attempt::new(config, opened, &mut memory)?.run(shutdown).await
            }
            Err(error) => Err(error),
        };
        let error = match ended {
            Ok(Outcome::Finished) if shutdown.deadline().is_none() => {
                info!("caught up");
                return Ok(());
            }
            Ok(Outcome::Finished) => break,
            Ok(Outcome::Resized) => {
                debug!(bytes = memory.resume.batch_bytes, "making smaller batches, to fit a topic");
                continue;
            }
            Ok(Outcome::Halted(poison)) => return Err(advice::halted(&poison)),
            Ok(Outcome::Failed(cause)) => cause,
            Err(error) if memory.may_pass(&error) => {
                if !std::mem::replace(&mut announce, true) {
                    trouble = Nag::default();
                }
                error.cause
            }
            Err(error) => return Err(error),
        };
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

impl Memory {
    fn may_pass(&self, error: &Error) -> bool {
        error.class == Class::Transient || (error.class == Class::Login && self.postgres_took_login)
    }
}
