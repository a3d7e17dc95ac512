//! Watches over a pipeline's objects in Postgres.

pub mod checks;
pub mod gap;
