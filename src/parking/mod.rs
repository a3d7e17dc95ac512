//! Parked events: the queues that they wait in, their release, and their store in Postgres.

pub mod store;
