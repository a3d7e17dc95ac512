//! The replication stream: starting it, reading it, reporting to it and leaving it.

use std::io;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::BufMut;
use postgres_protocol::message::frontend;
use tokio::time::{sleep, timeout};
use tracing::debug;

use super::connection::Connection;
use super::error::{PgError, ServerError};
use super::wire::Wire;
use crate::event::Lsn;
use crate::name::Pipeline;

/// pgoutput prints values with the session's settings, so each one that shapes a value is pinned.
const VALUE_SETTINGS: &str = "
    SET TimeZone = 'UTC'; SET IntervalStyle = postgres; SET bytea_output = hex;
    SET extra_float_digits = 1; SET lc_monetary = 'C'; SET search_path = '';";

/// A status message is 39 bytes: a socket that cannot take it for this long is dead.
const WRITE_TIMEOUT: Duration = Duration::from_secs(2);

/// Which history a server's LSNs belong to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub system: u64,
    pub timeline: u32,
    pub flushed: Lsn,
}

/// A replication connection that is not streaming yet.
///
/// It offers no queries, on purpose. Decoding reads the catalog as it was at each change, but
/// through caches that START_REPLICATION does not clear. A query that looks at a table leaves
/// today's definition there, and the backlog is then decoded with it: rows of a partition that has
/// since been detached are dropped without a word.
pub struct Walsender(pub(super) Connection);

pub struct Stream {
    wire: Wire,
    /// Short enough for the server's `wal_sender_timeout`.
    pub status_interval: Duration,
}

pub enum Received<'a> {
    /// `cut_from` is the full size of a message past the row limit, of which `bytes` is the start.
    Data {
        bytes: &'a [u8],
        cut_from: Option<usize>,
    },
    Notice(ServerError),
    Other,
}

impl Walsender {
    pub fn pid(&self) -> i32 {
        self.0.backend_pid
    }

    pub async fn identify(&mut self) -> Result<Identity, PgError> {
        let row = self.0.query_one("IDENTIFY_SYSTEM", &[]).await?;
        Ok(Identity { system: row.get(0)?, timeline: row.get(1)?, flushed: row.get(2)? })
    }

    /// Streams from the slot's own position.
    pub async fn into_stream(
        self,
        pipeline: &Pipeline,
        row_limit: usize,
    ) -> Result<Stream, PgError> {
        let Self(mut connection) = self;
        let sender_timeout = "SELECT setting FROM pg_settings WHERE name = 'wal_sender_timeout'";
        let row = connection.query_one(&format!("{VALUE_SETTINGS} {sender_timeout}"), &[]).await?;
        let status_interval = Duration::from_millis(match row.get::<u64>(0)? {
            0 => 1000,
            millis => (millis / 4).clamp(10, 1000),
        });
        // In a replication command a backslash is an ordinary character, and E'' does not exist.
        let publication = pipeline.publication.to_string().replace('\'', "''");
        let command = format!(
            "START_REPLICATION SLOT \"{}\" LOGICAL 0/0 (proto_version '1', publication_names '{publication}')",
            pipeline.slot
        );
        connection.wire.send(|bytes| frontend::query(&command, bytes)).await?;
        loop {
            let message = connection.wire.receive().await?;
            match message.tag {
                b'W' => break,
                b'E' => {
                    let error = PgError::Server(ServerError::parse(message.body));
                    connection.close().await;
                    return Err(error);
                }
                _ => {}
            }
        }
        connection.wire.limit = row_limit;
        Ok(Stream { wire: connection.wire, status_interval })
    }
}

impl Stream {
    /// The next message that has already been read.
    pub fn buffered(&mut self) -> Result<Option<Received<'_>>, PgError> {
        let Some(message) = self.wire.next()? else { return Ok(None) };
        Ok(Some(match message.tag {
            b'd' => Received::Data { bytes: message.body, cut_from: message.cut_from },
            b'N' => Received::Notice(ServerError::parse(message.body)),
            b'E' => return Err(PgError::Server(ServerError::parse(message.body))),
            b'c' | b'C' => return Err(io::Error::other("the server is shutting down").into()),
            _ => Received::Other,
        }))
    }

    /// Waits for more of the stream, and says how many bytes came. Cancelling it loses nothing.
    pub async fn read(&mut self) -> Result<usize, PgError> {
        self.wire.fill().await
    }

    /// Tells Postgres that it may forget everything before `confirmed`; 0 confirms nothing.
    pub async fn send_status(&mut self, confirmed: Lsn) -> Result<(), PgError> {
        const POSTGRES_EPOCH: Duration = Duration::from_secs(946_684_800);
        let now = SystemTime::now().duration_since(UNIX_EPOCH + POSTGRES_EPOCH).unwrap_or_default();
        let sent = self.wire.send(|bytes| {
            let mut status = vec![b'r'];
            for written_flushed_applied in [confirmed; 3] {
                status.put_u64(written_flushed_applied.0);
            }
            status.put_u64(now.as_micros() as u64);
            status.put_u8(0);
            frontend::CopyData::new(&status[..])?.write(bytes);
            Ok(())
        });
        Ok(timeout(WRITE_TIMEOUT, sent).await.map_err(io::Error::from)??)
    }

    /// Confirms, and waits until the server has hung up: only then has it read the confirmation
    /// and released the slot. To close first would reset the connection under it.
    pub async fn finish(mut self, confirmed: Lsn) -> Result<(), PgError> {
        self.send_status(confirmed).await?;
        let goodbye = self.wire.send(|bytes| {
            frontend::terminate(bytes);
            Ok(())
        });
        goodbye.await?;
        // Within a transaction the walsender reads from us only when its socket is full, so the
        // pauses grow until it is. Its goodbye then waits behind what it had sent.
        let mut pause = Duration::from_millis(1);
        loop {
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(100));
            for _ in 0..8 {
                self.wire.forget_buffered();
                if let Err(end) = self.wire.fill().await {
                    debug!("the replication stream has ended: {end}");
                    return Ok(());
                }
            }
        }
    }
}
