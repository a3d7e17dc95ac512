//! The programs that the benchmark compares, each in one configuration.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Contender {
    AtLeastOnce,
    ExactlyOnce,
    /// The build that [`baseline`] names, in each mode.
    BaselineAtLeastOnce,
    BaselineExactlyOnce,
    Tuned,
    Defaults,
    Poller,
    Recvlogical,
    Limit,
}

/// The path of an earlier build of walpost, to be measured beside this one.
pub fn baseline() -> Option<String> {
    std::env::var("WALPOST_BENCH_BASELINE").ok()
}

impl Contender {
    pub const ALL: [Self; 9] = [
        Self::AtLeastOnce,
        Self::ExactlyOnce,
        Self::BaselineAtLeastOnce,
        Self::BaselineExactlyOnce,
        Self::Tuned,
        Self::Defaults,
        Self::Poller,
        Self::Recvlogical,
        Self::Limit,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::AtLeastOnce => "walpost, at-least-once",
            Self::ExactlyOnce => "walpost, exactly-once",
            Self::BaselineAtLeastOnce => "earlier walpost, at-least-once",
            Self::BaselineExactlyOnce => "earlier walpost, exactly-once",
            Self::Tuned => "Debezium, tuned",
            Self::Defaults => "Debezium, defaults",
            Self::Poller => "poller",
            Self::Recvlogical => "pg_recvlogical",
            Self::Limit => "decoding alone",
        }
    }

    pub fn is_walpost(self) -> bool {
        matches!(self, Self::AtLeastOnce | Self::ExactlyOnce) || self.is_baseline()
    }

    pub fn is_baseline(self) -> bool {
        matches!(self, Self::BaselineAtLeastOnce | Self::BaselineExactlyOnce)
    }

    pub fn is_debezium(self) -> bool {
        matches!(self, Self::Tuned | Self::Defaults)
    }

    pub fn reaches_kafka(self) -> bool {
        !matches!(self, Self::Recvlogical | Self::Limit)
    }
}
