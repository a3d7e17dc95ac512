//! Queries on a connection that has logged in.

use std::io;
use std::str::FromStr;

use postgres_protocol::IsNull;
use postgres_protocol::escape::escape_literal;
use postgres_protocol::message::frontend;
use tracing::debug;

use super::conninfo::Host;
use super::error::{PgError, ServerError};
use super::wire::Wire;
use crate::model::event::Span;

/// The largest event that can be parked, in hex, with room for the other columns.
pub const LONGEST_ROW: usize = 5 * (128 << 20);

/// For a command that keeps its session, or a snapshot, while it works elsewhere.
pub const NO_TIME_LIMITS: &str = "
    SELECT pg_catalog.set_config(name, '0', false) FROM pg_catalog.pg_settings
    WHERE name IN ('idle_in_transaction_session_timeout', 'idle_session_timeout', 'transaction_timeout')";

pub struct Connection {
    pub(super) wire: Wire,
    /// The host that answered, with the address at which it did.
    pub(super) host: Host,
    pub backend_pid: i32,
    /// The latest notice or warning from the latest query.
    pub notice: Option<ServerError>,
}

/// One row of a result, in text.
#[derive(Debug)]
pub struct Row(Vec<Option<String>>);

impl Connection {
    pub fn allow_long_rows(&mut self) {
        self.wire.limit = LONGEST_ROW;
    }

    pub fn server(&self) -> String {
        self.host.to_string()
    }

    /// Runs statements, in which `$1` to `$9` stand for the escaped `params`.
    pub async fn query(&mut self, sql: &str, params: &[&str]) -> Result<Vec<Row>, PgError> {
        let sql = bind(sql, params);
        self.wire.send(|bytes| frontend::query(&sql, bytes)).await?;
        self.notice = None;
        let (mut rows, mut failure) = (Vec::new(), None);
        loop {
            let message = match self.wire.receive().await {
                Ok(message) => message,
                Err(lost) => return Err(failure.unwrap_or(lost)),
            };
            match message.tag {
                b'D' => rows.push(Row::parse(message.body).ok_or(PgError::unexpected(b'D'))?),
                b'E' => failure = Some(PgError::Server(ServerError::parse(message.body))),
                b'N' => {
                    let notice = ServerError::parse(message.body);
                    debug!("Postgres notes: {}", notice.message);
                    self.notice = Some(notice);
                }
                b'Z' => return failure.map_or(Ok(rows), Err),
                _ => {}
            }
        }
    }

    /// Hands over each row as it comes: its bytes, and where each value is in them. Postgres refuses
    /// more than one statement here. After an error of `see` the connection is of no more use.
    pub async fn for_each<E>(
        &mut self,
        sql: &str,
        mut see: impl FnMut(&[u8], &[Span]) -> Result<(), E>,
    ) -> Result<Result<(), E>, PgError> {
        self.wire.limit = LONGEST_ROW;
        let sent = self.wire.send(|bytes| {
            frontend::parse("", sql, [], bytes)?;
            frontend::bind("", "", [], [(); 0], |(), _| Ok(IsNull::Yes), [], bytes)
                .map_err(|_| io::Error::other("a statement cannot be bound"))?;
            frontend::execute("", 0, bytes)?;
            frontend::sync(bytes);
            Ok(())
        });
        sent.await?;
        let (mut spans, mut failure) = (Vec::new(), None);
        loop {
            let message = match self.wire.receive().await {
                Ok(message) => message,
                Err(lost) => return Err(failure.unwrap_or(lost)),
            };
            match message.tag {
                b'D' => {
                    locate(message.body, &mut spans).ok_or(PgError::unexpected(b'D'))?;
                    if let Err(error) = see(message.body, &spans) {
                        return Ok(Err(error));
                    }
                }
                b'E' => failure = Some(PgError::Server(ServerError::parse(message.body))),
                b'Z' => return failure.map_or(Ok(Ok(())), Err),
                _ => {}
            }
        }
    }

    pub async fn query_opt(&mut self, sql: &str, params: &[&str]) -> Result<Option<Row>, PgError> {
        Ok(self.query(sql, params).await?.pop())
    }

    pub async fn query_one(&mut self, sql: &str, params: &[&str]) -> Result<Row, PgError> {
        self.query_opt(sql, params).await?.ok_or_else(|| PgError::protocol("no row"))
    }

    /// Says goodbye, which keeps a complaint out of the server's log.
    pub async fn close(mut self) {
        let goodbye = self.wire.send(|bytes| {
            frontend::terminate(bytes);
            Ok(())
        });
        if let Err(error) = goodbye.await {
            debug!("the connection to Postgres was already gone: {error}");
        }
    }
}

/// Substitutes in one pass, so that a `$1` inside a parameter stays text.
fn bind(sql: &str, params: &[&str]) -> String {
    let mut pieces = sql.split('$');
    let mut bound = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let number = piece.get(..1).and_then(|digit| digit.parse::<usize>().ok());
        match number.and_then(|number| params.get(number.checked_sub(1)?)) {
            Some(param) => bound.extend([&escape_literal(param), &piece[1..]]),
            None => bound.extend(["$", piece]),
        }
    }
    bound
}

/// Takes a value that follows its length in four bytes. A negative length is a null.
pub fn take_counted<'a>(bytes: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    let length;
    (length, *bytes) = bytes.split_first_chunk()?;
    match usize::try_from(i32::from_be_bytes(*length)) {
        Ok(length) => bytes.split_off(..length).map(Some),
        Err(_) => Some(None),
    }
}

/// Finds the values of a DataRow.
fn locate(body: &[u8], spans: &mut Vec<Span>) -> Option<()> {
    let (count, mut rest) = body.split_first_chunk()?;
    spans.clear();
    for _ in 0..u16::from_be_bytes(*count) {
        let value = take_counted(&mut rest)?;
        let end = body.len() - rest.len();
        spans.push(value.map(|value| end - value.len()..end));
    }
    Some(())
}

impl Row {
    fn parse(body: &[u8]) -> Option<Self> {
        let mut spans = Vec::new();
        locate(body, &mut spans)?;
        let text = |span: Span| span.map(|range| String::from_utf8_lossy(&body[range]).into());
        Some(Self(spans.into_iter().map(text).collect()))
    }

    pub fn text(&self, column: usize) -> Option<&str> {
        self.0.get(column)?.as_deref()
    }

    /// NULL counts as false.
    pub fn is_true(&self, column: usize) -> bool {
        self.text(column) == Some("t")
    }

    pub fn get<T: FromStr>(&self, column: usize) -> Result<T, PgError> {
        let value = self.text(column);
        (value.and_then(|text| text.parse().ok()))
            .ok_or_else(|| PgError::protocol(format_args!("the unexpected value {value:?}")))
    }

    pub fn hex(&self, column: usize) -> Result<Option<Vec<u8>>, PgError> {
        self.text(column).map(hex::decode).transpose().map_err(PgError::protocol)
    }

    pub fn get_opt<T: FromStr>(&self, column: usize) -> Result<Option<T>, PgError> {
        self.text(column).map(|_| self.get(column)).transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_stay_text() {
        let bound = bind("SELECT $1, $2, $3, $$é$$", &["'; --$2", "a\\"]);
        assert_eq!(bound, "SELECT '''; --$2',  E'a\\\\', $3, $$é$$");
    }
}
