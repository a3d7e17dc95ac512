//! The settings that every property test uses.

use proptest::test_runner::{Config, RngSeed};

/// The same cases in every run, with no file of failures left behind.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
