//! Logs trouble once when it starts, now and then while it lasts, and once when it ends.

use std::time::{Duration, Instant};

use tracing::{debug, info, warn};

const REPEAT_AFTER: Duration = Duration::from_secs(30);
/// How long Kafka may keep an event waiting before that is worth a line.
const SLOW: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct ThrottledWarning(Option<(String, Instant)>);

impl ThrottledWarning {
    pub fn warn(&mut self, message: String) {
        match &self.0 {
            Some((last, at)) if *last == message && at.elapsed() < REPEAT_AFTER => {
                debug!("{message}")
            }
            _ => {
                warn!("{message}");
                self.0 = Some((message, Instant::now()));
            }
        }
    }

    /// Says whether there had been trouble.
    pub fn clear(&mut self) -> bool {
        self.0.take().is_some()
    }
}

#[derive(Clone)]
pub(super) struct KafkaHealth {
    /// When Kafka last answered, or last had nothing to answer.
    well_at: Instant,
    warned_at: Option<Instant>,
    last_failure: Option<String>,
}

impl KafkaHealth {
    pub fn new(now: Instant) -> Self {
        Self { well_at: now, warned_at: None, last_failure: None }
    }

    /// For a new producer. What has been said is not said again.
    pub fn restarted(&self, now: Instant) -> Self {
        Self { well_at: now, ..self.clone() }
    }

    pub fn handle_answer(&mut self, now: Instant) {
        (self.well_at, self.last_failure) = (now, None);
        if self.warned_at.take().is_some() {
            info!("Kafka answers again");
        }
    }

    pub fn is_well(&self) -> bool {
        self.warned_at.is_none()
    }

    pub fn handle_connection_failure(&mut self, reason: String) {
        self.last_failure = Some(reason);
    }

    pub fn handle_all_down(&mut self, now: Instant) {
        // Brokers close idle connections too, and librdkafka gives no reason for those.
        if self.warned_at.is_none() && self.last_failure.is_some() {
            self.warn("cannot reach Kafka", now);
        }
    }

    pub fn handle_tick(&mut self, events_wait: bool, now: Instant) {
        if !events_wait {
            self.well_at = now;
        } else if now > self.well_at + SLOW
            && self.warned_at.is_none_or(|at| now > at + REPEAT_AFTER)
        {
            self.warn(
                &format!("Kafka has not answered for {} s", (now - self.well_at).as_secs()),
                now,
            );
        }
    }

    fn warn(&mut self, what: &str, now: Instant) {
        warn!(cause = self.last_failure, "{what}; events wait in the slot");
        self.warned_at = Some(now);
    }
}
