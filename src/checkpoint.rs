//! How far a pipeline has delivered, and whether a server's history still leads there.
//!
//! After a failover or a restore the same LSNs can name other commits. To pass over "delivered"
//! events by their positions would then lose new ones, so a position is never kept without the
//! cluster and timeline that it came from.

use std::str::FromStr;

use serde_json::{Value, json};

use crate::event::{Lsn, Mark, Position};

/// The newest format of a stored checkpoint that this release reads.
const VERSION: u64 = 1;

/// The WAL that a server has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct History {
    pub system: u64,
    pub timeline: u32,
    pub flushed: Lsn,
    /// Each earlier timeline, and where this history left it.
    pub ancestors: Vec<(u32, Lsn)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    pub system: u64,
    pub timeline: u32,
    /// Every event up to this one is in Kafka.
    pub delivered: Mark,
}

/// Why a checkpoint cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unfit {
    Newer(u64),
    Unreadable,
    OtherCluster {
        was: u64,
        is: u64,
    },
    /// Kafka has events up to this position, and the server does not have them all.
    Forked(Position),
}

impl Checkpoint {
    pub fn new(history: &History, delivered: Mark) -> Self {
        Self { system: history.system, timeline: history.timeline, delivered }
    }

    /// `epoch` is the one that the server's pipeline record has now. A copy that was restored on the
    /// same timeline can pass this; the relay's anchor gives it away.
    pub fn check(&self, history: &History, epoch: u16) -> Result<(), Unfit> {
        if self.system != history.system {
            return Err(Unfit::OtherCluster { was: self.system, is: history.system });
        }
        let shared_until = match history.ancestors.iter().find(|(id, _)| *id == self.timeline) {
            Some(&(_, left_at)) => Some(left_at),
            None => (self.timeline == history.timeline).then_some(history.flushed),
        };
        let position = self.delivered.position;
        match shared_until > Some(position.commit) && position.epoch <= epoch {
            true => Ok(()),
            false => Err(Unfit::Forked(position)),
        }
    }

    pub fn to_json(self) -> String {
        let json = json!({
            "version": VERSION,
            "system_id": self.system.to_string(),
            "timeline": self.timeline.to_string(),
            "position": self.delivered.position.to_string(),
            "committed_at": self.delivered.committed_at.to_string(),
        });
        json.to_string()
    }

    pub fn from_json(bytes: &[u8]) -> Result<Self, Unfit> {
        fn field<T: FromStr>(json: &Value, name: &str) -> Result<T, Unfit> {
            json[name].as_str().and_then(|text| text.parse().ok()).ok_or(Unfit::Unreadable)
        }
        let json: Value = serde_json::from_slice(bytes).map_err(|_| Unfit::Unreadable)?;
        match json["version"].as_u64() {
            Some(VERSION) => Ok(Self {
                system: field(&json, "system_id")?,
                timeline: field(&json, "timeline")?,
                delivered: Mark {
                    position: field(&json, "position")?,
                    committed_at: field(&json, "committed_at")?,
                },
            }),
            Some(version) if version > VERSION => Err(Unfit::Newer(version)),
            _ => Err(Unfit::Unreadable),
        }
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
    fn version_1_reads_and_writes_as_it_was_stored() {
        let delivered = Mark {
            position: Position { epoch: 1, commit: Lsn(100), ordinal: 2 },
            committed_at: 80,
        };
        assert_eq!(stored(), Checkpoint { system: 7, timeline: 2, delivered });
        assert_eq!(stored().to_json(), STORED);
        assert_eq!(Checkpoint::from_json(br#"{"version":2}"#), Err(Unfit::Newer(2)));
        for damaged in ["", "[]", r#"{"version":1}"#, &STORED.replace("0001-", "")] {
            assert_eq!(Checkpoint::from_json(damaged.as_bytes()), Err(Unfit::Unreadable));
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
        assert_eq!(stored().check(&other, 1), Err(Unfit::OtherCluster { was: 7, is: 8 }));
    }
}
