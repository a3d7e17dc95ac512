//! Runs one job at a time beside the stream's loop, without a task of its own.

use std::mem::replace;
use std::pin::Pin;

use crate::model::error::Result;

/// Lends `S`, which is usually a connection, to a job that gives a `T`. The job makes progress only while
/// [`Self::finished`] is awaited, and ends when the worker is dropped.
pub(super) enum Worker<'a, S, T> {
    Idle(S),
    Busy(Pin<Box<dyn Future<Output = (S, Result<T>)> + 'a>>),
    /// After an error it takes no more jobs.
    Failed,
}

impl<'a, S: 'a, T> Worker<'a, S, T> {
    pub fn is_idle(&self) -> bool {
        matches!(self, Self::Idle(_))
    }

    pub fn is_busy(&self) -> bool {
        matches!(self, Self::Busy(_))
    }

    /// Does nothing unless the worker is idle.
    pub fn start(&mut self, job: impl AsyncFnOnce(&mut S) -> Result<T> + 'a) {
        *self = match replace(self, Self::Failed) {
            Self::Idle(mut state) => Self::Busy(Box::pin(async move {
                let result = job(&mut state).await;
                (state, result)
            })),
            other => other,
        };
    }

    /// Waits for the job, or for ever if there is none. Cancelling it loses nothing.
    pub async fn finished(&mut self) -> Result<T> {
        let Self::Busy(job) = self else { return std::future::pending().await };
        let (state, result) = job.await;
        *self = if result.is_ok() { Self::Idle(state) } else { Self::Failed };
        result
    }

    /// Gives `S` back if no job has it. The worker takes no more jobs.
    pub fn stop(&mut self) -> Option<S> {
        match replace(self, Self::Failed) {
            Self::Idle(state) => Some(state),
            _ => None,
        }
    }
}
