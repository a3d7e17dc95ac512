//! Keeps the librdkafka calls that wait for a broker off the runtime's thread.

use crate::model::error::{Error, Result};

/// Runs `job` on a thread of its own. If the future is dropped, the job still runs to its end.
pub async fn blocking<T: Send + 'static>(
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(job).await.map_err(|error| Error::transient(error.to_string()))?
}
