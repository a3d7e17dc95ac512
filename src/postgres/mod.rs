//! Talks to Postgres: connection strings, dialing, queries and the replication stream.
//!
//! One client serves ordinary and replication connections, so both dial, negotiate TLS and log in
//! the same way. Queries go by the simple protocol, which is all a walsender accepts. Only those that
//! may hold a user's SQL go by the extended one, which takes no second statement.

mod auth;
mod blockers;
mod connection;
mod conninfo;
mod dial;
mod error;
mod pace;
mod replication;
mod tls;
mod wire;

pub use blockers::naming_blockers;
pub use connection::{Connection, NO_TIME_LIMITS, Row, take_counted};
pub use conninfo::ConnInfo;
pub use dial::{connect, connect_walsender, renew};
pub use error::{PgError, ServerError};
pub use pace::Pace;
pub use replication::{Received, Stream, StreamOptions, VALUE_SETTINGS, Walsender};
pub use wire::Cut;
