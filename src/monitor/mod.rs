//! Watches over a pipeline's objects in Postgres, and its events' versions.

pub mod checks;
pub mod gap;
pub mod versions;
