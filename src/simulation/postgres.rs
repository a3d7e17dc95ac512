//! The model of Postgres: a WAL of outbox transactions, and a slot that falls back to its last checkpoint in a crash.

use fastrand::Rng;

use crate::model::event::{Event, Lsn, Position};
use crate::model::poison::Defect;

/// Why a row cannot be sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Poison {
    /// walpost itself sees what is wrong.
    Unreadable,
    /// The broker refuses every batch that has it.
    Invalid,
    /// It is too large for its topic, until the limit is raised.
    Oversized,
}

#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub position: Position,
    pub topic: usize,
    pub key: u8,
    pub payload: usize,
    pub poison: Option<Poison>,
}

impl Row {
    pub fn event(&self) -> Event {
        let mut event = Event::default();
        event.reset(self.position);
        event.topic = self.topic.to_string();
        event.key = Some(event.store(&[self.key]));
        event.payload = Some(event.store(&vec![0; self.payload]));
        event.defect =
            (self.poison == Some(Poison::Unreadable)).then(|| Defect::Headers(String::new()));
        event
    }
}

#[derive(Clone, Copy)]
pub enum Message {
    Begin(Lsn),
    Insert(Row),
    Commit(Lsn),
    Keepalive(Lsn),
}

pub struct Postgres {
    /// The transactions that will be streamed, with the position that each belongs to.
    pub wal: Vec<(Lsn, Message)>,
    pub written: usize,
    pub confirmed: Lsn,
    durable: Lsn,
    /// The furthest that any stream has come.
    pub streamed: Lsn,
    pub timeline: u32,
    pub holder: Option<usize>,
}

impl Postgres {
    pub fn new(rng: &mut Rng) -> Self {
        let (mut wal, poison_odds) = (Vec::new(), rng.choice([8, 30, 30, 10_000]).unwrap());
        for commit in (1..=25).map(|n| Lsn(n * 100)) {
            wal.push((commit, Message::Begin(commit)));
            for ordinal in 0..rng.choice([0, 1, 1, 2, 5, 12]).unwrap() {
                let poison = rng.choice([Poison::Unreadable, Poison::Invalid, Poison::Oversized]);
                let poison = poison.filter(|_| rng.u32(..poison_odds) == 0);
                let row = Row {
                    position: Position { epoch: 1, commit, ordinal },
                    topic: rng.choice([0, 0, 0, 1]).unwrap(),
                    key: rng.u8(..4),
                    payload: if poison == Some(Poison::Oversized) {
                        1_500
                    } else {
                        rng.usize(..200)
                    },
                    poison,
                };
                wal.push((commit, Message::Insert(row)));
                // A keepalive inside a transaction says nothing about what has been sent.
                if rng.u32(..8) == 0 {
                    wal.push((commit, Message::Keepalive(Lsn(commit.0 + 20))));
                }
            }
            wal.push((commit, Message::Commit(Lsn(commit.0 + 10))));
            wal.push((Lsn(commit.0 + 49), Message::Keepalive(Lsn(commit.0 + 50))));
        }
        Self {
            wal,
            written: 0,
            confirmed: Lsn(1),
            durable: Lsn(1),
            streamed: Lsn(1),
            timeline: 1,
            holder: None,
        }
    }

    pub fn rows(&self) -> Vec<Row> {
        let row = |(_, message): &(Lsn, Message)| match message {
            Message::Insert(row) => Some(*row),
            _ => None,
        };
        self.wal.iter().filter_map(row).collect()
    }

    pub fn write(&mut self, rng: &mut Rng) {
        self.written = self.wal.len().min(self.written + rng.usize(..4));
    }

    /// Commits something that is no event, and gives the flushed end of the WAL.
    pub fn log_commit(&mut self) -> Lsn {
        let is_boundary = |(lsn, message): &(Lsn, Message)| matches!(message, Message::Keepalive(end) if end.0 == lsn.0 + 1);
        match self.wal[self.written..].iter().position(is_boundary) {
            Some(distance) => self.written += distance + 1,
            None => {
                let lsn = Lsn(self.wal[self.written - 1].0.0 + 1);
                self.wal.push((lsn, Message::Keepalive(Lsn(lsn.0 + 1))));
                self.written += 1;
            }
        }
        Lsn(self.wal[self.written - 1].0.0 + 1)
    }

    /// Where in [`Self::wal`] a new stream begins.
    pub fn start(&self, wanted: Lsn) -> usize {
        self.wal.partition_point(|(lsn, _)| *lsn < self.confirmed.max(wanted))
    }

    pub fn confirm(&mut self, process: usize, lsn: Lsn) {
        if self.holder == Some(process) {
            self.confirmed = lsn;
        }
    }

    pub fn checkpoint(&mut self) {
        self.durable = self.confirmed;
    }

    pub fn crash(&mut self) {
        (self.confirmed, self.holder) = (self.durable, None);
    }

    pub fn is_drained(&self) -> bool {
        self.start(Lsn(0)) == self.wal.len()
    }
}
