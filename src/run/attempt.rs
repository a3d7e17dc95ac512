//! The one loop: one stream and one producer, from the slot's position until something ends it.

use std::time::{Duration, Instant};

use tokio::time::{sleep_until, timeout_at};
use tracing::{info, warn};

use super::depot::Depot;
use super::feed::Feed;
use super::guard::Guard;
use super::health::ThrottledWarning;
use super::memory::Memory;
use super::outlet::Outlet;
use super::start::Opened;
use super::{Config, Shutdown};
use crate::kafka::checkpoint::{Checkpoint, History};
use crate::model::error::{Class, Error, Result};
use crate::model::event::{Delivery, Lsn};
use crate::observe::meters::State;
use crate::relay::{Outcome, Relay};
use crate::source::Capture;

/// How long reports are waited for after a failure. Each that comes in spares a duplicate.
const SETTLE: Duration = Duration::from_secs(2);
/// How long Postgres gets for the last check and confirmation, and Kafka for an abort.
const GOODBYE: Duration = Duration::from_secs(2);

pub(super) struct Attempt<'a> {
    config: &'a Config,
    history: History,
    feed: Feed<'a>,
    guard: Guard<'a>,
    relay: Relay,
    outlet: Outlet,
    depot: Depot<'a>,
    /// The feed's event has yet to be sent. Nothing more is read meanwhile.
    holding: bool,
    /// The last status: what it confirmed, and when.
    status: (Lsn, Instant),
    /// Since when it has been waiting for the stream in vain.
    silent_since: Option<Instant>,
    silence: ThrottledWarning,
}

impl<'a> Attempt<'a> {
    pub fn new(config: &'a Config, opened: Opened<'a>, memory: &mut Memory) -> Result<Self> {
        let now = Instant::now();
        let outlet = Outlet::new(config, &opened, memory)?;
        let Opened { stream, inspector, table, lineage, history, options, store, stored, .. } =
            opened;
        let confirmed = options.confirmed;
        let relay = Relay::new(options, config.rules.clone(), memory.resume.clone(), stored);
        memory.versions.handle_start(relay.start());
        let capture = Capture::new(config.layout.clone(), table, lineage);
        Ok(Self {
            config,
            history,
            feed: Feed::new(stream, &config.pipeline, capture),
            guard: Guard::new(inspector, relay.confirmable(), now),
            relay,
            outlet,
            depot: Depot::new(config, store),
            holding: false,
            status: (confirmed, now),
            silent_since: None,
            silence: ThrottledWarning::default(),
        })
    }

    pub async fn run(mut self, memory: &mut Memory, shutdown: &Shutdown) -> Result<Outcome> {
        let streamed = self.stream(memory, shutdown).await;
        let deadline = |wait| {
            (Instant::now() + wait).min(shutdown.deadline().unwrap_or(Instant::now() + wait))
        };
        if !matches!(streamed, Ok(Some(_))) {
            self.outlet.settle(&mut self.relay, deadline(SETTLE)).await;
        }
        if streamed == Ok(None) {
            self.depot.settle(&mut self.relay, &mut memory.tally, deadline(SETTLE)).await;
        }
        let ended = match (streamed, self.relay.poll_outcome()) {
            (Err(error), Some(halted @ Outcome::Halted(_))) if error.class == Class::Transient => {
                Ok(halted)
            }
            (Err(error), _) => Err(error),
            (Ok(Some(outcome)), _) | (_, Some(outcome)) => Ok(outcome),
            (Ok(None), None) => {
                Ok(Outcome::Failed(self.relay.failure().unwrap_or_default().into()))
            }
        };
        let is_last = ended == Ok(Outcome::Finished);
        match (self.leave(memory, is_last, deadline(GOODBYE)).await, ended) {
            (Err(error), _) if matches!(error.class, Class::Fatal | Class::Gap) => Err(error),
            (Err(Error { cause, .. }), Ok(Outcome::Finished)) => Err(Error::transient(format!(
                "Postgres may not have taken the last confirmation: {cause}"
            ))),
            (_, ended) => ended,
        }
    }

    /// Confirms what a last check clears, lets go of both sides, and leaves the rest in `memory`.
    async fn leave(self, memory: &mut Memory, is_last: bool, deadline: Instant) -> Result<()> {
        let delivery = self.delivery();
        let Self { config, history, feed, mut guard, relay, outlet, depot, .. } = self;
        let (wanted, in_transaction) = (relay.confirmable(), relay.is_in_transaction());
        let doubted = outlet.doubted.clone();
        (memory.kafka_took_login, memory.kafka_health) = (outlet.took_login, outlet.health.clone());
        memory.furthest_sent = outlet.throughput.furthest;
        memory.versions.handle_end(relay.reached());
        memory.resume = relay.into_resume();

        let postgres = async {
            depot.close().await;
            let checked = guard.finish(wanted, delivery, is_last).await;
            let confirmed = feed.stream.finish(guard.cleared.lsn()).await;
            checked.and(confirmed.map_err(Error::from))
        };
        let (left, ()) = tokio::join!(
            timeout_at(deadline.into(), postgres),
            outlet.close(in_transaction, deadline)
        );

        if let Some(known) = &mut memory.known {
            known.confirmed = known.confirmed.max(Some(guard.cleared.lsn()));
            // In exactly-once the checkpoint in Kafka says what is delivered.
            let delivered =
                memory.resume.delivered().filter(|_| config.delivery == Delivery::AtLeastOnce);
            let own = delivered.map(|delivered| Checkpoint::new(&history, delivered));
            if let Some(checkpoint) = doubted.or(own) {
                known.checkpoint = checkpoint;
            }
        }
        left.map_err(|_| Error::transient("it did not answer in time"))??;
        match guard.cleared == wanted {
            true => Ok(()),
            false => Err(Error::transient("no check has cleared it")),
        }
    }

    /// The mode to record. A pipeline is exactly-once only when it has a checkpoint.
    fn delivery(&self) -> Option<Delivery> {
        (!self.relay.awaits_fence()).then_some(self.config.delivery)
    }

    /// Gives `None` when Kafka has failed and reports are still due.
    async fn stream(
        &mut self,
        memory: &mut Memory,
        shutdown: &Shutdown,
    ) -> Result<Option<Outcome>> {
        let mut give_up_at = None;
        loop {
            let now = Instant::now();
            self.guard.handle_time(self.relay.confirmable(), self.delivery(), now)?;
            memory.upkeep.handle_time(self.config, now);
            self.outlet.take_notices(
                &mut self.relay,
                self.holding.then_some(&self.feed.event),
                now,
            )?;
            if self.guard.poll_decision() {
                self.relay.handle_decision();
            }
            self.relay.handle_time(now);
            self.send_events(memory, now)?;
            if !self.holding && self.relay.handle_dry_stream(now) {
                warn!(
                    "Postgres is slow with a transaction, so the events that have come are committed without the rest: see transaction.timeout.ms"
                );
            }
            let lull = !self.holding && !self.feed.is_behind;
            self.outlet.advance(&mut self.relay, lull, now);
            if self.relay.failure().is_none() {
                self.outlet.flush(!(self.feed.is_behind && self.is_reading()), now);
            }
            self.depot.advance(&mut self.relay, now);
            self.show(memory);
            if let Some(outcome) = self.relay.poll_outcome() {
                return Ok(Some(outcome));
            }
            if self.relay.failure().is_some() {
                return Ok(None);
            }
            if give_up_at.is_some_and(|at| now >= at) {
                warn!(
                    unacknowledged = self.relay.in_flight(),
                    "--shutdown-timeout is up; the next start sends the unconfirmed events again"
                );
                return Ok(Some(Outcome::Finished));
            }
            if now >= self.status_due() {
                if self.guard.cleared.lsn() > self.status.0 && std::mem::take(&mut memory.is_stuck)
                {
                    info!("the slot is advancing again");
                }
                self.send_status(now).await?;
            }

            let timers = [
                give_up_at,
                self.relay.wake_at(),
                self.outlet.wake_at(),
                Some(self.guard.wake_at()),
            ];
            let wake_at = timers.into_iter().flatten().fold(self.status_due(), Instant::min);
            let is_reading = self.is_reading();
            tokio::select! {
                biased;
                () = shutdown.requested(), if give_up_at.is_none() => {
                    self.relay.finish();
                    give_up_at = shutdown.deadline().map(|at| at - GOODBYE.min(shutdown.timeout / 4));
                }
                checked = self.guard.checked(), if self.guard.is_checking() => checked?,
                done = self.depot.next() => done?.tell(&mut self.relay, &mut memory.tally),
                news = self.outlet.next() => self.outlet.handle(news, &mut self.relay, &mut memory.partition_counts)?,
                read = self.feed.read(), if is_reading => {
                    read?;
                    self.silent_since = None;
                }
                () = sleep_until(wake_at.into()) => {}
            }
            // A socket that always has data would keep signals, checks and look-ups from running.
            tokio::task::yield_now().await;
        }
    }

    fn is_reading(&self) -> bool {
        !self.holding && self.relay.wants_events()
    }

    fn show(&self, memory: &Memory) {
        let meters = &self.config.meters;
        let is_well =
            self.outlet.health.is_well() && !self.relay.awaits_fence() && !memory.is_stuck;
        meters.set_state(if is_well { State::Streaming } else { State::WaitingForKafka });
        meters.buffer_bytes.set(self.relay.buffer_bytes() as u64);
        meters.set_oldest_commit(self.relay.oldest_commit(self.holding));
    }

    /// Sends what has been released or read, until that runs out or an event has to wait.
    fn send_events(&mut self, memory: &mut Memory, now: Instant) -> Result<()> {
        while self.outlet.send(&mut self.relay, |relay| relay.offer_released(now), now) {}
        while self.holding || self.feed.next(&mut self.relay)? {
            let event = &self.feed.event;
            if !self.holding
                && let Some(violation) = memory.versions.handle_event(event)
            {
                memory.tally.handle_violation(event, &violation, now);
            }
            self.holding = !self.outlet.send(&mut self.relay, |relay| relay.offer(event, now), now);
            if self.holding {
                break;
            }
        }
        Ok(())
    }

    /// A walsender that is busy with a large transaction is as silent as a dead one, and to start
    /// again would only repeat its work. So silence is an error only once Postgres has let it go.
    async fn send_status(&mut self, now: Instant) -> Result<()> {
        let is_reading = self.is_reading();
        self.silent_since = self.silent_since.or(Some(now)).filter(|_| is_reading);
        let silent_for = self.silent_since.map_or(Duration::ZERO, |since| now - since);
        if !silent_for.is_zero() && self.guard.is_released {
            return Err(Error::transient("the replication connection is dead"));
        } else if silent_for >= self.config.lease() {
            self.silence
                .warn("the replication connection does not answer; events wait in the slot".into());
        } else if self.silence.clear() {
            info!("the replication connection answers again");
        }
        (self.status, self.feed.wants_reply) = ((self.guard.cleared.lsn(), now), false);
        Ok(self.feed.stream.send_status(self.status.0, !silent_for.is_zero()).await?)
    }

    fn status_due(&self) -> Instant {
        let (confirmed, at) = self.status;
        match self.feed.wants_reply || self.guard.cleared.lsn() > confirmed {
            true => at,
            false => at + self.feed.stream.status_interval,
        }
    }
}
