//! Talks to Postgres: connection strings, dialing, queries and the replication stream.
//!
//! One client serves ordinary and replication connections, so both dial, negotiate TLS and log in
//! the same way. It speaks only the simple query protocol, which is all a walsender accepts.

mod auth;
pub mod catalog;
mod connection;
mod conninfo;
mod dial;
mod error;
pub mod parked;
mod parked_row;
pub mod record;
mod replication;
mod store;
mod tls;
mod wire;

pub use connection::{Connection, Row};
pub use conninfo::ConnInfo;
pub use dial::{connect, connect_walsender, renew};
pub use error::{PgError, ServerError};
pub use replication::{Received, Stream, StreamOptions};
pub use store::Store;
