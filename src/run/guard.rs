//! Checks the pipeline every second, on a connection of its own, and clears positions to confirm.
//!
//! Why it is safe: a change that loses rows is in the WAL before those rows are. A position was
//! streamed before the round that clears it began, so that round sees every change below it, or sees
//! that one is still being committed. The slot therefore never moves past a suspected gap.

use std::future::Future;
use std::pin::Pin;
use std::time::{Duration, Instant};

use tracing::info;

use super::Config;
use super::health::ThrottledWarning;
use crate::model::error::{Error, Result};
use crate::model::event::{Delivery, Lsn};
use crate::pipeline::catalog::Catalog;
use crate::pipeline::horizon::Horizon;
use crate::pipeline::state::{PipelineState, Progress};
use crate::pipeline::{checks, gap};
use crate::postgres::{Connection, renew};
use crate::relay::Confirmable;

const CHECK_EVERY: Duration = Duration::from_secs(1);
const RENEW_EVERY: Duration = Duration::from_secs(5);

/// An ordinary connection that is kept for long, and yet holds up no shutdown.
pub(super) struct Watch<'a> {
    pub db: Connection,
    config: &'a Config,
    renewed_at: Instant,
}

impl<'a> Watch<'a> {
    pub fn new(config: &'a Config, db: Connection) -> Self {
        Self { db, config, renewed_at: Instant::now() }
    }

    pub async fn db(&mut self) -> Result<&mut Connection> {
        if self.renewed_at.elapsed() > RENEW_EVERY {
            renew(&self.config.database, &mut self.db).await?;
            self.renewed_at = Instant::now();
        }
        Ok(&mut self.db)
    }
}

/// Knows what the pipeline looked like when its stream began.
pub(super) struct Inspector<'a> {
    pub watch: Watch<'a>,
    pub walsender: i32,
    /// As at the last check.
    pub record: Option<PipelineState>,
    pub fingerprint: String,
    /// The next to be noted, once its position is cleared.
    pub horizon: Option<Horizon>,
}

impl Inspector<'_> {
    pub async fn check(&mut self) -> Result<Catalog> {
        let Config { pipeline, layout, .. } = self.watch.config;
        let catalog = Catalog::read(self.watch.db().await?, pipeline).await?;
        checks::not_synchronous(&catalog.server)?;
        let (table, slot) = checks::pipeline(&catalog, pipeline)?;
        layout.check_published(table)?;
        let identity = |record: &PipelineState| (record.id.clone(), record.epoch, record.version);
        if catalog.record.as_ref().map(identity) != self.record.as_ref().map(identity) {
            return Err(Error::transient("the pipeline record has changed"));
        }
        self.record.clone_from(&catalog.record);
        gap::same_entry(&self.fingerprint, &catalog, pipeline)?;
        if slot.holder.is_some_and(|holder| holder != self.walsender) {
            return Err(Error::transient("another process has taken the slot"));
        }
        Ok(catalog)
    }

    fn decisions(&self) -> Option<u64> {
        self.record.as_ref()?.decisions
    }

    /// The latest horizon that `cleared` has passed. One that it has not is kept until it has.
    async fn passed_horizon(&mut self, cleared: Lsn) -> Result<Option<u64>> {
        let fresh = Horizon::now(&mut self.watch.db).await?;
        let passed = self.horizon.take_if(|pending| pending.lsn <= cleared);
        self.horizon.get_or_insert(fresh);
        Ok(Some(fresh).filter(|fresh| fresh.lsn <= cleared).or(passed).map(|horizon| horizon.xid))
    }

    async fn round(
        &mut self,
        wanted: Lsn,
        delivery: Option<Delivery>,
        is_last: bool,
    ) -> Result<Finding> {
        let Catalog { publication, slot, record, .. } = self.check().await?;
        if slot.is_none_or(|slot| slot.holder.is_none()) {
            return Ok(Finding::Released);
        }
        if publication.is_some_and(|publication| publication.is_changing) {
            return Ok(Finding::Changing);
        }
        let Some(record) = record else { return Ok(Finding::Clear) };
        let recorded = record.delivery;
        let delivery = delivery.unwrap_or(recorded);
        if Some(wanted) <= record.ceiling && delivery == recorded && !is_last {
            return Ok(Finding::Clear);
        }
        let horizon = self.passed_horizon(wanted).await?;
        let progress = Progress {
            walsender: self.walsender,
            delivery,
            reached: wanted,
            is_last,
            horizon,
            layout: self.watch.config.layout.flags(),
        };
        if !record.note(&mut self.watch.db, progress).await? {
            return Ok(Finding::Released);
        }
        if delivery != recorded {
            info!("the pipeline is now {}", delivery.name());
        }
        Ok(Finding::Clear)
    }
}

enum Finding {
    Clear,
    /// A transaction is changing the publication.
    Changing,
    /// The walsender has stopped. Its reason is at the end of the stream, which is still to be read.
    Released,
}

type Round<'a> = Pin<Box<dyn Future<Output = (Inspector<'a>, Result<Finding>)> + 'a>>;

enum State<'a> {
    Resting(Box<Inspector<'a>>),
    Checking(Round<'a>, Confirmable),
    Failed,
}

pub(super) struct Guard<'a> {
    state: State<'a>,
    /// What may be confirmed.
    pub cleared: Confirmable,
    /// The last round found the slot free.
    pub is_released: bool,
    decisions: Option<u64>,
    has_decision: bool,
    began_at: Instant,
    /// When the last round began that found the slot ours.
    passed_at: Instant,
    lease: Duration,
    waiting: ThrottledWarning,
}

impl<'a> Guard<'a> {
    pub fn new(inspector: Inspector<'a>, cleared: Confirmable, now: Instant) -> Self {
        Self {
            lease: inspector.watch.config.lease(),
            decisions: inspector.decisions(),
            has_decision: false,
            state: State::Resting(Box::new(inspector)),
            cleared,
            is_released: false,
            began_at: now,
            passed_at: now,
            waiting: ThrottledWarning::default(),
        }
    }

    /// `delivery` is the mode to record, if any.
    pub fn handle_time(
        &mut self,
        wanted: Confirmable,
        delivery: Option<Delivery>,
        now: Instant,
    ) -> Result<()> {
        if now >= self.passed_at + self.lease {
            self.state = State::Failed;
            return Err(Error::transient(format!(
                "for {} s Postgres has not shown that the slot is still ours",
                self.lease.as_secs()
            )));
        }
        if now >= self.began_at + CHECK_EVERY {
            self.begin(wanted, delivery, false, now);
        }
        Ok(())
    }

    pub fn wake_at(&self) -> Instant {
        match self.state {
            State::Resting(_) => (self.began_at + CHECK_EVERY).min(self.passed_at + self.lease),
            _ => self.passed_at + self.lease,
        }
    }

    fn begin(
        &mut self,
        wanted: Confirmable,
        delivery: Option<Delivery>,
        is_last: bool,
        now: Instant,
    ) {
        self.state = match std::mem::replace(&mut self.state, State::Failed) {
            State::Resting(mut inspector) => {
                self.began_at = now;
                let round = async move {
                    let result = inspector.round(wanted.lsn(), delivery, is_last).await;
                    (*inspector, result)
                };
                State::Checking(Box::pin(round), wanted)
            }
            busy => busy,
        };
    }

    /// Whether an operator has decided on parked events since the last call.
    pub fn poll_decision(&mut self) -> bool {
        std::mem::take(&mut self.has_decision)
    }

    pub fn is_checking(&self) -> bool {
        matches!(self.state, State::Checking(..))
    }

    /// Waits for the round that is running, if one is. Cancelling it loses nothing.
    pub async fn checked(&mut self) -> Result<()> {
        let State::Checking(round, wanted) = &mut self.state else { return Ok(()) };
        let ((inspector, result), wanted) = (round.await, *wanted);
        self.state = State::Failed;
        let finding = result?;
        self.has_decision |= self.decisions != inspector.decisions();
        self.decisions = inspector.decisions();
        self.state = State::Resting(Box::new(inspector));
        self.is_released = matches!(finding, Finding::Released);
        match finding {
            Finding::Clear => {
                self.cleared = wanted;
                self.waiting.clear();
            }
            Finding::Changing => self.waiting.warn(
                "an open transaction is changing the publication; the slot waits until it ends"
                    .into(),
            ),
            Finding::Released => return Ok(()),
        }
        self.passed_at = self.began_at;
        Ok(())
    }

    /// One more round, unless the guard has failed. `is_last` says that no attempt follows.
    pub async fn finish(
        &mut self,
        wanted: Confirmable,
        delivery: Option<Delivery>,
        is_last: bool,
    ) -> Result<()> {
        self.checked().await?;
        self.begin(wanted, delivery, is_last, Instant::now());
        self.checked().await?;
        if let State::Resting(inspector) = std::mem::replace(&mut self.state, State::Failed) {
            inspector.watch.db.close().await;
        }
        Ok(())
    }
}
