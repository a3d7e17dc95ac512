//! The programs that the benchmark compares, each in one configuration.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tool {
    AtLeastOnce,
    ExactlyOnce,
    /// The build that [`baseline`] names, in each mode.
    BaselineAtLeastOnce,
    BaselineExactlyOnce,
    DebeziumTuned,
    DebeziumDefaults,
    Poller,
    RawReader,
    Recvlogical,
    DecodingOnly,
}

/// The path of an earlier build of walpost, to be measured beside this one.
pub fn baseline() -> Option<String> {
    std::env::var("WALPOST_BENCH_BASELINE").ok()
}

impl Tool {
    pub const ALL: [Self; 10] = [
        Self::AtLeastOnce,
        Self::ExactlyOnce,
        Self::BaselineAtLeastOnce,
        Self::BaselineExactlyOnce,
        Self::DebeziumTuned,
        Self::DebeziumDefaults,
        Self::Poller,
        Self::RawReader,
        Self::Recvlogical,
        Self::DecodingOnly,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::AtLeastOnce => "walpost, at-least-once",
            Self::ExactlyOnce => "walpost, exactly-once",
            Self::BaselineAtLeastOnce => "earlier walpost, at-least-once",
            Self::BaselineExactlyOnce => "earlier walpost, exactly-once",
            Self::DebeziumTuned => "Debezium, tuned",
            Self::DebeziumDefaults => "Debezium, defaults",
            Self::Poller => "poller",
            Self::RawReader => "raw reader",
            Self::Recvlogical => "pg_recvlogical",
            Self::DecodingOnly => "decoding alone",
        }
    }

    pub fn is_walpost(self) -> bool {
        matches!(self, Self::AtLeastOnce | Self::ExactlyOnce) || self.is_baseline()
    }

    pub fn is_baseline(self) -> bool {
        matches!(self, Self::BaselineAtLeastOnce | Self::BaselineExactlyOnce)
    }

    pub fn is_debezium(self) -> bool {
        matches!(self, Self::DebeziumTuned | Self::DebeziumDefaults)
    }

    pub fn reaches_kafka(self) -> bool {
        !matches!(self, Self::RawReader | Self::Recvlogical | Self::DecodingOnly)
    }
}
