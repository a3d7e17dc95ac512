//! Reads the replication stream up to its next event, and tells the relay of all that lies between.

use tracing::warn;

use super::advice;
use crate::model::error::{Error, Result};
use crate::model::event::Event;
use crate::model::name::Pipeline;
use crate::model::poison::Defect;
use crate::postgres::{Pace, Received, Stream};
use crate::relay::Relay;
use crate::source::pgoutput::{self, Frame, Message, Timestamp};
use crate::source::{Capture, Row, Transaction};

/// While the stream is this far behind, it is read at its [`Pace`].
const BEHIND: Timestamp = 20_000;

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
                    (self.is_behind, self.pause_due) = (false, false);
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
                Message::Begin { commit, committed_at, xid } => {
                    relay.handle_begin(commit, committed_at);
                    self.capture.handle_begin(Transaction { xid, commit, committed_at });
                }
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
                        Row::OfAnAncestor => {
                            return Err(advice::published_as_another(position, self.pipeline));
                        }
                        Row::Counted => relay.pass(),
                        Row::Undescribed if !relay.stream_again_from_here() => {
                            return Err(advice::undescribed(position));
                        }
                        Row::Undescribed | Row::OfAnotherTable => {}
                    }
                }
                Message::PassedOver => self.capture.handle_other_change(),
            }
        }
        Ok(false)
    }

    /// Waits for more of the stream. Cancelling it loses nothing.
    pub async fn read(&mut self) -> Result<()> {
        if std::mem::take(&mut self.pause_due) && self.last_read < Pace::SMALL_READ {
            // The runtime's timers are too coarse for it, and each report would end it early.
            std::thread::sleep(self.stream.pace.pause());
        }
        self.last_read = self.stream.read().await?;
        Ok(())
    }
}
