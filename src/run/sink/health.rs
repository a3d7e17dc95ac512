//! Judges whether Kafka takes events, and logs when that changes.

use std::time::{Duration, Instant};

use tracing::{info, warn};

use crate::run::warning::REPEAT_AFTER;

/// How long Kafka may keep an event waiting before that is logged.
const SLOW: Duration = Duration::from_secs(5);

pub(super) struct KafkaHealth {
    /// When Kafka last answered, or last had nothing to answer.
    answered_at: Instant,
    warned_at: Option<Instant>,
    last_connection_failure: Option<String>,
    /// Kafka has ended an attempt, and the slot has not advanced since.
    has_failed: bool,
}

impl KafkaHealth {
    pub fn new(now: Instant) -> Self {
        Self { answered_at: now, warned_at: None, last_connection_failure: None, has_failed: false }
    }

    pub fn is_healthy(&self) -> bool {
        self.warned_at.is_none() && !self.has_failed
    }

    pub fn handle_new_producer(&mut self, now: Instant) {
        self.answered_at = now;
    }

    pub fn handle_answer(&mut self, now: Instant) {
        (self.answered_at, self.last_connection_failure) = (now, None);
        if self.warned_at.take().is_some() {
            info!("Kafka answers again");
        }
    }

    /// Says whether this is the first failure since the slot last advanced.
    pub fn handle_failed_attempt(&mut self) -> bool {
        !std::mem::replace(&mut self.has_failed, true)
    }

    pub fn handle_slot_advanced(&mut self) {
        if std::mem::take(&mut self.has_failed) {
            info!("the slot is advancing again");
        }
    }

    pub fn handle_connection_failure(&mut self, reason: String) {
        self.last_connection_failure = Some(reason);
    }

    pub fn handle_all_brokers_down(&mut self, now: Instant) {
        // Brokers close idle connections too, and librdkafka gives no reason for those.
        if self.warned_at.is_none() && self.last_connection_failure.is_some() {
            self.warn("cannot reach Kafka", now);
        }
    }

    pub fn handle_time(&mut self, is_waiting_for_kafka: bool, now: Instant) {
        let may_warn = self.warned_at.is_none_or(|at| now > at + REPEAT_AFTER);
        if !is_waiting_for_kafka {
            self.answered_at = now;
        } else if now > self.answered_at + SLOW && may_warn {
            let seconds = (now - self.answered_at).as_secs();
            self.warn(&format!("Kafka has not answered for {seconds} s"), now);
        }
    }

    fn warn(&mut self, problem: &str, now: Instant) {
        warn!(cause = self.last_connection_failure, "{problem}; events wait in the slot");
        self.warned_at = Some(now);
    }
}
