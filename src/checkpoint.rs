//! How far a pipeline has delivered, and whether a server's history still leads there.
//!
//! After a failover or a restore the same LSNs can name other commits. To pass over "delivered"
//! events by their positions would then lose new ones, so a position is never kept without the
//! cluster and timeline that it came from.

use std::str::FromStr;

use serde_json::{Value, json};

use crate::event::{Lsn, Position};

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
    pub delivered: Position,
    /// The pipeline record's ceiling at the time; 0 with no record. It only grows, so it gives away
    /// a restored copy that has the same timeline and has since written as much WAL.
    pub ceiling: Lsn,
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
    pub fn new(history: &History, delivered: Position, ceiling: Lsn) -> Self {
        Self { system: history.system, timeline: history.timeline, delivered, ceiling }
    }

    /// `epoch` and `ceiling` are those that the server's pipeline record has now.
    pub fn check(&self, history: &History, epoch: u16, ceiling: Lsn) -> Result<(), Unfit> {
        if self.system != history.system {
            return Err(Unfit::OtherCluster { was: self.system, is: history.system });
        }
        let shared_until = match history.ancestors.iter().find(|(id, _)| *id == self.timeline) {
            Some(&(_, left_at)) => Some(left_at),
            None if self.timeline == history.timeline && self.ceiling <= ceiling => {
                Some(history.flushed)
            }
            None => None,
        };
        match shared_until > Some(self.delivered.commit) && self.delivered.epoch <= epoch {
            true => Ok(()),
            false => Err(Unfit::Forked(self.delivered)),
        }
    }

    pub fn to_json(self) -> String {
        let json = json!({
            "version": VERSION,
            "system_id": self.system.to_string(),
            "timeline": self.timeline.to_string(),
            "position": self.delivered.to_string(),
            "ceiling": self.ceiling.to_string(),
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
                delivered: field(&json, "position")?,
                ceiling: field(&json, "ceiling")?,
            }),
            Some(version) if version > VERSION => Err(Unfit::Newer(version)),
            _ => Err(Unfit::Unreadable),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &str = r#"{"ceiling":"0/50","position":"0001-0000000000000064-00000002","system_id":"7","timeline":"2","version":1}"#;

    fn stored() -> Checkpoint {
        Checkpoint::from_json(STORED.as_bytes()).unwrap()
    }

    #[test]
    fn version_1_reads_and_writes_as_it_was_stored() {
        let delivered = Position { epoch: 1, commit: Lsn(100), ordinal: 2 };
        assert_eq!(stored(), Checkpoint { system: 7, timeline: 2, delivered, ceiling: Lsn(80) });
        assert_eq!(stored().to_json(), STORED);
        assert_eq!(Checkpoint::from_json(br#"{"version":2}"#), Err(Unfit::Newer(2)));
        for damaged in ["", "[]", r#"{"version":1}"#, &STORED.replace("0001-", "")] {
            assert_eq!(Checkpoint::from_json(damaged.as_bytes()), Err(Unfit::Unreadable));
        }
    }

    #[test]
    fn a_history_fits_only_if_it_has_the_last_delivered_commit() {
        let fits = |timeline, flushed, ancestors: &[(u32, u64)], ceiling| {
            let ancestors = ancestors.iter().map(|&(id, lsn)| (id, Lsn(lsn))).collect();
            let history = History { system: 7, timeline, flushed: Lsn(flushed), ancestors };
            stored().check(&history, 1, Lsn(ceiling)).is_ok()
        };
        assert!(fits(2, 101, &[(1, 10)], 80));
        assert!(!fits(2, 100, &[(1, 10)], 80), "the WAL ends before it");
        assert!(!fits(2, 500, &[(1, 10)], 79), "a restored copy that has written more since");
        assert!(fits(3, 500, &[(1, 10), (2, 101)], 0));
        assert!(!fits(3, 500, &[(1, 10), (2, 100)], 80), "promoted just before it");
        assert!(!fits(3, 500, &[(1, 200)], 80), "a sibling timeline");
        assert!(!fits(1, 500, &[], 80), "the former primary");

        let history = History { system: 7, timeline: 2, flushed: Lsn(500), ancestors: vec![] };
        assert!(stored().check(&history, 0, Lsn(80)).is_err(), "an earlier epoch");
        let other = History { system: 8, ..history };
        assert_eq!(stored().check(&other, 1, Lsn(80)), Err(Unfit::OtherCluster { was: 7, is: 8 }));
    }
}
