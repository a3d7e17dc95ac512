//! Watches over a pipeline's objects in Postgres, and its events' versions.

pub mod backlog;
pub mod checks;
pub mod gap;
pub mod status;
pub mod versions;
pub mod watcher;
