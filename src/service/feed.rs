//! Reads the replication stream up to its next event, and tells the relay of all that lies between.

use std::time::Duration;

use tracing::warn;

use super::advice;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::name::Pipeline;
use crate::outbox::{Capture, Row};
use crate::pgoutput::{self, Frame, Message, Timestamp};
use crate::poison::Defect;
use crate::postgres::{Received, Stream};
use crate::relay::Relay;

/// The walsender sends each row by itself, and a reader that wakes for each one slows it down. So
/// while the stream is this far behind, a small read is followed by a pause that lets rows gather.
const BEHIND: Timestamp = 20_000;
const SMALL_READ: usize = 128 << 10;
const PAUSE: Duration = Duration::from_micros(300);

pub(super) struct Feed<'a> {
    pub stream: Stream,
    pipeline: &'a Pipeline,
    capture: Capture,
    /// The event that [`Self::next`] stopped at.
    pub event: Event,
    pub wants_reply: bool,
    /// More is about to come.
    pub is_behind: bool,
    committed_at: Timestamp,
    pause_due: bool,
    last_read: usize,
}

impl<'a> Feed<'a> {
    pub fn new(stream: Stream, pipeline: &'a Pipeline, capture: Capture) -> Self {
        Self {
            stream,
            pipeline,
            capture,
            event: Event::default(),
            wants_reply: false,
            is_behind: false,
            committed_at: 0,
            pause_due: false,
            last_read: 0,
        }
    }

    /// Moves to the next outbox row among what has been read, while the relay wants any.
    pub fn next(&mut self, relay: &mut Relay) -> Result<bool> {
        while relay.wants_events() {
            let received = match (self.stream.buffered(), relay.position()) {
                (Err(error), Some(position)) if matches!(error.code(), "22P05" | "22021") => {
                    self.event.reset(position);
                    relay.halt(self.event.label(), Defect::Unconvertible(error.to_string()));
                    break;
                }
                (received, _) => received.map_err(|e| advice::stream_error(e, self.pipeline))?,
            };
            let (frame, cut) = match received {
                Some(Received::Data { bytes, cut }) => (pgoutput::decode(bytes)?, cut),
                Some(Received::Notice(notice)) => {
                    advice::stream_notice(&notice, self.pipeline).map_or(Ok(()), Err)?;
                    warn!("Postgres warns: {}", notice.message);
                    continue;
                }
                Some(Received::Other) => continue,
                None => break,
            };
            let message = match frame {
                Frame::Keepalive { wal_end, wants_reply } => {
                    relay.handle_keepalive(wal_end);
                    self.wants_reply |= wants_reply;
                    self.is_behind = false;
                    continue;
                }
                Frame::Data { sent_at, message } => {
                    if let Message::Begin { committed_at, .. } = message {
                        self.committed_at = committed_at;
                    }
                    self.is_behind = sent_at.saturating_sub(self.committed_at) > BEHIND;
                    self.pause_due = self.is_behind;
                    message
                }
            };
            match message {
                Message::Begin { commit, committed_at } => relay.handle_begin(commit, committed_at),
                Message::Commit { end } => relay.handle_commit(end),
                Message::Relation(relation) => self.capture.handle_relation(&relation),
                Message::Type { oid, schema, name } => self.capture.handle_type(oid, schema, name),
                Message::Insert { relation, tuple } => {
                    let position = (relay.position())
                        .ok_or_else(|| Error::fatal("Postgres sent a row outside a transaction"))?;
                    let row = self.capture.handle_insert(
                        relation,
                        tuple,
                        cut,
                        position,
                        &mut self.event,
                    )?;
                    match row {
                        Row::Event => return Ok(true),
                        Row::Undescribed if !relay.stream_again_from_here() => {
                            return Err(advice::undescribed(position));
                        }
                        Row::Undescribed | Row::OfAnotherTable => {}
                    }
                }
                Message::PassedOver => {}
            }
        }
        Ok(false)
    }

    /// Waits for more of the stream. Cancelling it loses nothing.
    pub async fn read(&mut self) -> Result<()> {
        if std::mem::take(&mut self.pause_due) && self.last_read < SMALL_READ {
            // The runtime's timers count in milliseconds, and in one a unix socket fills.
            std::thread::sleep(PAUSE);
        }
        self.last_read = self.stream.read().await?;
        Ok(())
    }
}
