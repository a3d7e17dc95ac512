//! Runs the relay's jobs in Postgres, one at a time, on a connection that the first one opens.

use std::future::Future;
use std::pin::Pin;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout_at};
use tracing::warn;

use super::Config;
use super::guard::Watch;
use super::tally::Tally;
use crate::model::error::{Error, Result};
use crate::model::parking::{ParkedEvent, Write, Written};
use crate::parking::store::leader::Store;
use crate::postgres::connect;
use crate::relay::{Job, Relay};

const SLOW: Duration = Duration::from_secs(5);
const LONGEST: Duration = Duration::from_secs(60);

pub(super) enum Done {
    Written(Box<Write>, Written),
    Page(Vec<ParkedEvent>),
}

struct Clerk<'a> {
    config: &'a Config,
    /// `None` with no pipeline record. Nothing is parked then, and no outcome is remembered.
    store: Option<Store>,
    watch: Option<Watch<'a>>,
}

impl Clerk<'_> {
    async fn work(&mut self, job: Job) -> Result<Done> {
        let Some(store) = &self.store else {
            return Ok(match job {
                Job::Write(write) => Done::Written(write.into(), Written::default()),
                Job::Read(_) => Done::Page(Vec::new()),
            });
        };
        let watch = match self.watch.take() {
            Some(watch) => watch,
            None => Watch::new(self.config, connect(&self.config.database).await?),
        };
        let db = self.watch.insert(watch).db().await?;
        Ok(match job {
            Job::Write(write) => {
                let written = store.write(db, &write).await?;
                Done::Written(write.into(), written)
            }
            Job::Read(bytes) => Done::Page(store.read(db, bytes).await?),
        })
    }

    async fn work_in_time(&mut self, job: Job) -> Result<Done> {
        let complain = async {
            sleep(SLOW).await;
            warn!(
                "Postgres is slow with parked events, and the stream waits: is a synchronous standby away?"
            );
            sleep(LONGEST - SLOW).await;
        };
        tokio::select! {
            done = self.work(job) => done,
            () = complain => Err(Error::transient("Postgres does not finish with parked events")),
        }
    }
}

type Work<'a> = Pin<Box<dyn Future<Output = (Clerk<'a>, Result<Done>)> + 'a>>;

/// After a failure it has neither a clerk nor work.
pub(super) struct Depot<'a> {
    idle: Option<Clerk<'a>>,
    work: Option<Work<'a>>,
}

impl<'a> Depot<'a> {
    pub fn new(config: &'a Config, store: Option<Store>) -> Self {
        Self { idle: Some(Clerk { config, store, watch: None }), work: None }
    }

    pub fn advance(&mut self, relay: &mut Relay, now: Instant) {
        if self.idle.is_some()
            && let Some(job) = relay.poll_job(now)
            && let Some(mut clerk) = self.idle.take()
        {
            self.work = Some(Box::pin(async move {
                let done = clerk.work_in_time(job).await;
                (clerk, done)
            }));
        }
    }

    /// Cancelling it loses nothing.
    pub async fn next(&mut self) -> Result<Done> {
        let Some(work) = &mut self.work else { return std::future::pending().await };
        let (clerk, done) = work.await;
        (self.work, self.idle) = (None, done.is_ok().then_some(clerk));
        done
    }

    /// Does what is left to do, as far as it can by the deadline.
    pub async fn settle(&mut self, relay: &mut Relay, tally: &mut Tally, deadline: Instant) {
        let finish = async {
            self.advance(relay, Instant::now());
            while self.work.is_some() {
                self.next().await?.tell(relay, tally);
                self.advance(relay, Instant::now());
            }
            Ok::<_, Error>(())
        };
        // The attempt has already ended, for a cause that comes first.
        let _ = timeout_at(deadline.into(), finish).await;
    }

    pub async fn close(self) {
        if let Some(watch) = self.idle.and_then(|clerk| clerk.watch) {
            watch.db.close().await;
        }
    }
}

impl Done {
    pub fn tell(self, relay: &mut Relay, tally: &mut Tally) {
        match self {
            Self::Written(write, written) => {
                relay.handle_written(&written, Instant::now());
                tally.handle_written(&write, &written, relay.parked_keys());
            }
            Self::Page(rows) => relay.handle_page(rows, Instant::now()),
        }
    }
}
