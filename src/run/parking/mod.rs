//! Connects [`Parking`] to Postgres: runs its reads and writes one at a time, on a connection that the
//! first of them opens.

mod log;
mod topic_retries;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use tokio::time::{timeout, timeout_at};
use tracing::info;

pub use self::log::ParkingLog;
pub use self::topic_retries::TopicRetries;
use super::config::Config;
use super::connection::ProbedConnection;
use super::worker::Worker;
use crate::model::error::{Error, Result};
use crate::model::event::{Event, Position};
use crate::model::health::{Awaited, Trouble};
use crate::parking::event::ParkedEvent;
use crate::parking::job::{Job, ParkingWrite, StoredParking, WriteResult};
use crate::parking::store::leader::Store;
use crate::parking::store::released_queues::ReleasedQueues;
use crate::parking::{Parking, ParkingOptions, ParkingResume};
use crate::pipeline::state::PipelineState;
use crate::postgres::{Connection, SqlState};
use crate::relay::Relay;

/// A job counts as a wait after the first of these times, and fails after the second.
const SLOW_JOB: Duration = Duration::from_secs(5);
const JOB_TIMEOUT: Duration = Duration::from_secs(60);
/// A connection's buffers never shrink, so it is closed after it has carried an event larger than this.
const LARGE_EVENT: usize = 4 << 20;

/// The pipeline's parked events and outcomes in Postgres, as a new leader finds them.
#[derive(Default)]
pub(super) struct ParkingStore {
    /// `None` with no pipeline record. Nothing is parked then, and no outcome is remembered.
    store: Option<Store>,
    stored: StoredParking,
    /// The topics that are parked as a whole. It is `None` if the schema is too old for retrying them.
    topics: Option<Vec<String>>,
    /// `None` if the schema is too old for reading chosen queues.
    released: Option<ReleasedQueues>,
}

impl ParkingStore {
    /// Shuts the former leader out of the store, and reads it. `pipeline` was read before the slot was
    /// taken, and `first` is the first position that the stream can have.
    pub async fn take_over(
        config: &Config,
        db: &mut Connection,
        pipeline: Option<PipelineState>,
        walsender: i32,
        first: Position,
    ) -> Result<Self> {
        let Some(pipeline) = pipeline else { return Ok(Self::default()) };
        let is_current = pipeline.can_note_leader();
        let store = Store { pipeline: pipeline.id, walsender, last_leader: pipeline.last_leader };
        let stored = store.take(db, first).await.map_err(|error| match error.sql_state() {
            SqlState::LOCK_NOT_AVAILABLE => Error::transient(
                "another session is still changing the parked events: is a synchronous standby away?",
            ),
            _ => error.into(),
        })?;
        if stored.revision > 0 {
            let behind = |_| Error::transient("a standby in synchronized_standby_slots is behind");
            let wait = store.wait_for_standbys(db, stored.flushed);
            timeout(config.lease() / 2, wait).await.map_err(behind)??;
        }
        let topics = match is_current {
            true if !stored.queues.is_empty() => Some(store.parked_topics(db).await?),
            _ => is_current.then(Vec::new),
        };
        let released = is_current.then(ReleasedQueues::default);
        Ok(Self { store: Some(store), stored, topics, released })
    }

    pub fn parked_queues(&self) -> usize {
        self.stored.queues.len()
    }
}

pub(super) enum FinishedJob {
    Written(Box<ParkingWrite>, WriteResult),
    Read(Vec<ParkedEvent>),
    Retried,
}

impl FinishedJob {
    fn has_large_event(&self) -> bool {
        let rows = match self {
            Self::Written(write, _) => &write.parked[..],
            Self::Read(rows) => rows,
            Self::Retried => &[],
        };
        rows.iter().any(|row| row.event.size() > LARGE_EVENT)
    }
}

struct StoreConnection<'a> {
    config: &'a Config,
    store: Option<Store>,
    db: Option<ProbedConnection<'a>>,
    released: Option<ReleasedQueues>,
}

impl StoreConnection<'_> {
    async fn retry(&mut self, topics: Vec<String>) -> Result<FinishedJob> {
        if let Some(store) = &self.store {
            store.retry_topics(open(self.config, &mut self.db).await?, &topics).await?;
        }
        Ok(FinishedJob::Retried)
    }

    async fn run(&mut self, job: Job) -> Result<FinishedJob> {
        let Some(store) = &self.store else {
            return Ok(match job {
                Job::Write(write) => FinishedJob::Written(write.into(), WriteResult::default()),
                Job::Read(_) => FinishedJob::Read(Vec::new()),
            });
        };
        let db = open(self.config, &mut self.db).await?;
        let finished = match (job, &mut self.released) {
            (Job::Write(write), released) => {
                let written = store.write(db, &write).await?;
                released.iter_mut().for_each(|queues| queues.handle_emptied(&written.emptied));
                FinishedJob::Written(write.into(), written)
            }
            (Job::Read(bytes), Some(queues)) => {
                FinishedJob::Read(queues.read_page(store, db, bytes).await?)
            }
            (Job::Read(bytes), None) => FinishedJob::Read(store.read(db, bytes).await?),
        };
        if let Some(db) = self.db.take_if(|_| finished.has_large_event()) {
            db.close().await;
        }
        Ok(finished)
    }
}

async fn open<'a, 'c>(
    config: &'a Config,
    db: &'c mut Option<ProbedConnection<'a>>,
) -> Result<&'c mut Connection> {
    let db = match db {
        Some(db) => db,
        none => none.insert(ProbedConnection::open(&config.database).await?),
    };
    db.probed().await
}

async fn with_timeout(job: impl Future<Output = Result<FinishedJob>>) -> Result<FinishedJob> {
    let too_slow = |_| Error::transient("Postgres does not finish with parked events");
    timeout(JOB_TIMEOUT, job).await.map_err(too_slow)?
}

pub(super) struct ParkingWorker<'a> {
    parking: Parking,
    /// `None` if the schema is too old for retrying parked topics.
    retries: Option<TopicRetries>,
    worker: Worker<'a, StoreConnection<'a>, FinishedJob>,
    /// When the worker was last seen idle.
    idle_at: Instant,
    /// When the last page of released events came, if the layout has them encoded.
    page_read_at: Option<Instant>,
    wait: Option<Trouble>,
}

impl<'a> ParkingWorker<'a> {
    /// Gives `None` if the pipeline has no use for parking. `table` is the outbox's name.
    pub fn start(
        config: &'a Config,
        table: String,
        ParkingStore { store, stored, topics, released }: ParkingStore,
        (resume, mut retries): (ParkingResume, TopicRetries),
        relay: &mut Relay,
    ) -> Option<Self> {
        let (rules, max_buffer) = (config.rules.clone(), config.max_buffer);
        let options = ParkingOptions { rules, table, max_buffer };
        let parking = Parking::start(options, resume, stored, relay)?;
        let retries = topics.map(|topics| {
            retries.handle_start(topics);
            retries
        });
        Some(Self {
            parking,
            retries,
            idle_at: Instant::now(),
            page_read_at: config.layout.encoded_parts().next().map(|_| Instant::now()),
            wait: None,
            worker: Worker::Idle(StoreConnection { config, store, db: None, released }),
        })
    }

    pub fn parking(&mut self) -> &mut Parking {
        &mut self.parking
    }

    /// The released event that is to be encoded, and when it was read.
    pub fn next_released(&mut self) -> Option<(&mut Event, Instant)> {
        self.parking.next_released().zip(self.page_read_at)
    }

    pub fn wake_at(&self, relay: &Relay) -> Option<Instant> {
        self.parking.wake_at(relay)
    }

    pub fn owes_job(&self, relay: &Relay) -> bool {
        self.parking.owes_job(relay)
    }

    /// Why the stream is held up by a job, if it is.
    pub fn wait(&self) -> Option<&Trouble> {
        self.wait.as_ref()
    }

    pub fn start_next_job(&mut self, relay: &mut Relay, now: Instant) {
        if self.worker.is_idle() {
            (self.idle_at, self.wait) = (now, None);
        } else if now > self.idle_at + SLOW_JOB && self.wait.is_none() {
            let cause = "Postgres is slow with parked events, and the stream waits: is a synchronous standby away?";
            self.wait = Some(Trouble::waiting(Awaited::Postgres, Error::transient(cause)));
        }
        if self.worker.is_idle()
            && let Some(job) = self.parking.poll_job(relay, now)
        {
            self.worker.start(async move |store| with_timeout(store.run(job)).await);
        }
    }

    /// Whether [`Self::retry_topics`] has anything to try, and could try it now.
    pub fn awaits_topics(&self) -> bool {
        self.worker.is_idle() && self.retries.as_ref().is_some_and(|retries| !retries.is_empty())
    }

    /// Frees the events of the parked topics that Kafka now has. The guards then notice a decision.
    pub fn retry_topics(&mut self, existing: &HashSet<String>, now: Instant) {
        let topics = self.retries.as_mut().map(|retries| retries.poll_due(existing, now));
        if let Some(topics) = topics.filter(|topics| !topics.is_empty()) {
            info!(
                topics = topics.len(),
                "trying parked topics again, as Kafka has them, such as {:?}", topics[0]
            );
            self.worker.start(async move |store| with_timeout(store.retry(topics)).await);
        }
    }

    /// Waits for the running job, or for ever if there is none. Cancelling it loses nothing.
    pub async fn finished(&mut self) -> Result<FinishedJob> {
        self.worker.finished().await
    }

    pub fn handle_finished(&mut self, job: FinishedJob, relay: &mut Relay, log: &mut ParkingLog) {
        match job {
            FinishedJob::Written(write, written) => {
                self.parking.handle_written(&written, relay, Instant::now());
                self.retries
                    .iter_mut()
                    .for_each(|retries| retries.handle_written(&write, &written));
                log.handle_written(&write, &written, self.parking.parked_queues());
            }
            FinishedJob::Read(mut rows) => {
                if let Some(read_at) = &mut self.page_read_at {
                    *read_at = Instant::now();
                    rows.iter_mut().for_each(|row| row.event.encoding.set_due());
                }
                self.parking.handle_page(rows, relay, Instant::now())
            }
            FinishedJob::Retried => {}
        }
    }

    /// Does the jobs that are left, until the deadline. The attempt has already failed for another
    /// reason, so a failure here is not reported.
    pub async fn drain(&mut self, relay: &mut Relay, log: &mut ParkingLog, deadline: Instant) {
        self.start_next_job(relay, Instant::now());
        while self.worker.is_busy()
            && let Ok(Ok(job)) = timeout_at(deadline.into(), self.finished()).await
        {
            self.handle_finished(job, relay, log);
            self.start_next_job(relay, Instant::now());
        }
    }

    /// Gives what the next attempt needs, and the connection if one is open and idle.
    pub fn into_parts(
        mut self,
        relay: &mut Relay,
    ) -> ((ParkingResume, TopicRetries), Option<ProbedConnection<'a>>) {
        let resume = (self.parking.into_resume(relay), self.retries.unwrap_or_default());
        (resume, self.worker.stop().and_then(|store| store.db))
    }
}
