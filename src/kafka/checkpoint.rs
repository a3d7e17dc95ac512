//! The checkpoint of an exactly-once pipeline: how far the pipeline has delivered, how that is
//! stored in Kafka, and whether it still applies to the Postgres server.
//!
//! After a failover or a restore, the same LSNs can belong to different commits. Skipping the
//! "delivered" events by their positions would then lose new events. So a position is always stored
//! with the cluster and timeline that it came from, and [`Checkpoint::check`] compares them with
//! the server's history.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::model::event::{Lsn, Position, TimedPosition};

/// The newest format of a stored checkpoint that this release reads.
const VERSION: u64 = 2;

pub const CHECKPOINT_TOPIC: &str = "walpost.checkpoints";

/// Identifies the WAL that a Postgres server has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct History {
    /// The cluster's system identifier.
    pub system: u64,
    pub timeline: u32,
    /// The end of the flushed WAL.
    pub flushed: Lsn,
    /// Each earlier timeline, with the LSN at which this history branched off from it.
    pub ancestors: Vec<(u32, Lsn)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    pub system: u64,
    pub timeline: u32,
    pub progress: Progress,
}

/// What a pipeline has delivered.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// Every event up to this one is in Kafka, or stored in the `walpost` schema.
    pub delivered: TimedPosition,
    /// The number of the last write to the `walpost` schema that this checkpoint relies on.
    pub revision: u64,
    /// For each parked queue, its last event that has reached Kafka. An entry is kept for as long
    /// as the event's row may still be stored, so that the event is not sent twice.
    pub released: Vec<Position>,
}

impl From<TimedPosition> for Progress {
    fn from(delivered: TimedPosition) -> Self {
        Self { delivered, ..Self::default() }
    }
}

/// The record that a new leader commits before it reads the checkpoint.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Claim {
    /// How many servers had taken the pipeline over by then, as `walpost.pipelines.claims` counts them.
    pub servers: u64,
}

impl Claim {
    /// `pipeline` is the pipeline's uuid.
    pub fn key(pipeline: &str) -> String {
        format!("{pipeline}/claim")
    }

    pub fn to_json(self) -> String {
        json!(self).to_string()
    }

    /// An earlier release's claim is an empty object, which counts no server.
    pub fn from_json(bytes: &[u8]) -> Self {
        serde_json::from_slice(bytes).unwrap_or_default()
    }
}

/// Why a checkpoint cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CheckpointError {
    /// A later release wrote it, in this version of the format.
    Newer(u64),
    Unreadable,
    OtherCluster {
        was: u64,
        is: u64,
    },
    /// Kafka has events up to this position, and the server does not have them all.
    Forked(Position),
}

/// A checkpoint as it is stored in Kafka. The fields are written in this order, and every number
/// but the version is written as a string.
#[derive(Serialize, Deserialize)]
struct StoredCheckpoint {
    committed_at: String,
    position: String,
    released: Vec<String>,
    revision: String,
    system_id: String,
    timeline: String,
    version: u64,
}

impl Checkpoint {
    pub fn new(history: &History, progress: impl Into<Progress>) -> Self {
        Self { system: history.system, timeline: history.timeline, progress: progress.into() }
    }

    /// Checks that the server's history contains the last delivered commit. `epoch` is the
    /// pipeline's current epoch on that server.
    ///
    /// A copy that was restored on the same timeline can pass this check. The relay's fork check
    /// finds such a copy, by the commit's time.
    pub fn check(&self, history: &History, epoch: u16) -> Result<(), CheckpointError> {
        if self.system != history.system {
            return Err(CheckpointError::OtherCluster { was: self.system, is: history.system });
        }
        let shared_until = match history.ancestors.iter().find(|(id, _)| *id == self.timeline) {
            Some(&(_, left_at)) => Some(left_at),
            None => (self.timeline == history.timeline).then_some(history.flushed),
        };
        let position = self.progress.delivered.position;
        match shared_until > Some(position.commit) && position.epoch <= epoch {
            true => Ok(()),
            false => Err(CheckpointError::Forked(position)),
        }
    }

    pub fn to_json(&self) -> String {
        let Progress { delivered, revision, released } = &self.progress;
        let stored = StoredCheckpoint {
            committed_at: delivered.committed_at.to_string(),
            position: delivered.position.to_string(),
            released: released.iter().map(Position::to_string).collect(),
            revision: revision.to_string(),
            system_id: self.system.to_string(),
            timeline: self.timeline.to_string(),
            version: VERSION,
        };
        serde_json::to_string(&stored).expect("strings and an integer always serialize")
    }

    pub fn from_json(bytes: &[u8]) -> Result<Self, CheckpointError> {
        fn parse<T: FromStr>(text: String) -> Result<T, CheckpointError> {
            text.parse().map_err(|_| CheckpointError::Unreadable)
        }
        let stored = StoredCheckpoint::from_any_version(bytes)?;
        let delivered = TimedPosition {
            position: parse(stored.position)?,
            committed_at: parse(stored.committed_at)?,
        };
        let released = stored.released.into_iter().map(parse).collect::<Result<_, _>>()?;
        Ok(Self {
            system: parse(stored.system_id)?,
            timeline: parse(stored.timeline)?,
            progress: Progress { delivered, revision: parse(stored.revision)?, released },
        })
    }
}

impl StoredCheckpoint {
    /// The version is read first, because a newer version may have other fields.
    fn from_any_version(bytes: &[u8]) -> Result<Self, CheckpointError> {
        let mut json: Value =
            serde_json::from_slice(bytes).map_err(|_| CheckpointError::Unreadable)?;
        match json["version"].as_u64() {
            // Version 1 has no fields for parking.
            Some(1) => (json["revision"], json["released"]) = (json!("0"), json!([])),
            Some(VERSION) => {}
            Some(version) if version > VERSION => return Err(CheckpointError::Newer(version)),
            _ => return Err(CheckpointError::Unreadable),
        }
        serde_json::from_value(json).map_err(|_| CheckpointError::Unreadable)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &str = r#"{"committed_at":"80","position":"0001-0000000000000064-00000002","system_id":"7","timeline":"2","version":1}"#;

    fn stored() -> Checkpoint {
        Checkpoint::from_json(STORED.as_bytes()).unwrap()
    }

    #[test]
    fn each_version_reads_as_it_was_stored() {
        let delivered = TimedPosition {
            position: Position { epoch: 1, commit: Lsn(100), ordinal: 2 },
            committed_at: 80,
        };
        assert_eq!(stored(), Checkpoint { system: 7, timeline: 2, progress: delivered.into() });

        let second = r#"{"committed_at":"80","position":"0001-0000000000000064-00000002","released":["0001-0000000000000009-00000000"],"revision":"5","system_id":"7","timeline":"2","version":2}"#;
        let released = vec![Position { epoch: 1, commit: Lsn(9), ordinal: 0 }];
        let expected =
            Checkpoint { progress: Progress { delivered, revision: 5, released }, ..stored() };
        assert_eq!(expected.to_json(), second);
        assert_eq!(Checkpoint::from_json(second.as_bytes()), Ok(expected));

        assert_eq!(Checkpoint::from_json(br#"{"version":3}"#), Err(CheckpointError::Newer(3)));
        for damaged in ["", "[]", r#"{"version":1}"#, &STORED.replace("0001-", "")] {
            assert_eq!(Checkpoint::from_json(damaged.as_bytes()), Err(CheckpointError::Unreadable));
        }
    }

    #[test]
    fn a_history_fits_only_if_it_has_the_last_delivered_commit() {
        let fits = |timeline, flushed, ancestors: &[(u32, u64)]| {
            let ancestors = ancestors.iter().map(|&(id, lsn)| (id, Lsn(lsn))).collect();
            let history = History { system: 7, timeline, flushed: Lsn(flushed), ancestors };
            stored().check(&history, 1).is_ok()
        };
        assert!(fits(2, 101, &[(1, 10)]));
        assert!(!fits(2, 100, &[(1, 10)]), "the WAL ends before it");

        assert!(fits(3, 500, &[(1, 10), (2, 101)]));
        assert!(!fits(3, 500, &[(1, 10), (2, 100)]), "promoted just before it");
        assert!(!fits(3, 500, &[(1, 200)]), "a sibling timeline");
        assert!(!fits(1, 500, &[]), "the former primary");

        let history = History { system: 7, timeline: 2, flushed: Lsn(500), ancestors: vec![] };
        assert!(stored().check(&history, 0).is_err(), "an earlier epoch");
        let other = History { system: 8, ..history };
        assert_eq!(stored().check(&other, 1), Err(CheckpointError::OtherCluster { was: 7, is: 8 }));
    }
}
