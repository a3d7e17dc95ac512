//! Tries one seed after another.

use std::panic::{AssertUnwindSafe, catch_unwind};

const SEEDS: u64 = 10_000;

pub fn assert_all_pass(simulate: impl Fn(u64)) {
    let chosen = std::env::var("WALPOST_TEST_SEED").ok().map(|seed| seed.parse().unwrap());
    let seeds = chosen.map_or(0..SEEDS, |seed| seed..seed + 1);
    assert_eq!(first_failure(seeds, simulate), None, "the seed, and what broke");
}

/// Some seed must fail, with a message that has one of the `symptoms` in it.
pub fn assert_one_fails(symptoms: &[&str], simulate: impl Fn(u64)) {
    let (seed, message) = first_failure(0..SEEDS, simulate).expect("the bug goes unnoticed");
    assert!(symptoms.iter().any(|symptom| message.contains(symptom)), "seed {seed}: {message}");
}

fn first_failure(mut seeds: std::ops::Range<u64>, simulate: impl Fn(u64)) -> Option<(u64, String)> {
    seeds.find_map(|seed| {
        let panic = catch_unwind(AssertUnwindSafe(|| simulate(seed))).err()?;
        let text = panic.downcast_ref::<&str>().map(|text| text.to_string());
        Some((seed, text.or(panic.downcast_ref::<String>().cloned()).unwrap()))
    })
}
