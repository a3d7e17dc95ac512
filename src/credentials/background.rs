//! The thread on which commands run, and on which issuers and schema registries are asked. It starts when it is first needed.

use std::sync::LazyLock;

use tokio::runtime::{Builder, Handle};
use tokio::task::JoinSet;

use crate::model::error::{Error, Result};

static RUNTIME: LazyLock<std::io::Result<Handle>> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let (handle, thread) = (runtime.handle().clone(), std::thread::Builder::new());
    thread
        .name("credentials".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
});

fn runtime() -> Result<&'static Handle> {
    RUNTIME.as_ref().map_err(|error| Error::transient(format!("cannot start a thread: {error}")))
}

/// The task ends when the set is dropped.
pub(super) fn spawn<T: Send + 'static>(
    task: impl Future<Output = T> + Send + 'static,
) -> Result<JoinSet<T>> {
    let mut set = JoinSet::new();
    set.spawn_on(task, runtime()?);
    Ok(set)
}

/// Dropping the future ends the task.
pub async fn in_background<T: Send + 'static>(
    task: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let ended = spawn(task)?.join_next().await.and_then(Result::ok);
    ended.unwrap_or_else(|| Err(Error::transient("a task in the background has failed")))
}

/// Runs the task to its end. `finish` is called in any case, with an error if the task has panicked or cannot start.
pub fn spawn_detached<T: Send + 'static>(
    task: impl Future<Output = T> + Send + 'static,
    finish: impl FnOnce(Result<T>) + Send + 'static,
) {
    match runtime() {
        Ok(runtime) => {
            drop(runtime.spawn(async { finish(in_background(async { Ok(task.await) }).await) }))
        }
        Err(error) => finish(Err(error)),
    }
}

/// Blocks the calling thread until the task has ended.
pub fn wait_in_background<T: Send + 'static>(
    task: impl Future<Output = T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = std::sync::mpsc::channel();
    spawn_detached(task, move |result| drop(sender.send(result)));
    receiver.recv().map_err(|error| Error::transient(error.to_string()))?
}
