//! Runs the real relay between models of Postgres and Kafka, in an order that a seed decides.
//!
//! Two processes compete for the slot. Between any two steps one may crash, or pause and wake after
//! the other has taken over. The promises are checked at every step; then the faults end, and all
//! must drain. `WALPOST_TEST_SEED=N` runs one seed.

mod kafka;
mod postgres;
mod process;
mod promises;
mod store;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use fastrand::Rng;

use self::kafka::Kafka;
use self::postgres::Postgres;
use self::process::Process;
use self::promises::Promises;
use self::store::Store;
use crate::model::event::{Delivery, Lsn};
use crate::model::poison::Policy;

/// A bug that a test puts into the relay, to show that the simulation finds it.
#[derive(Clone, Copy, PartialEq)]
enum Planted {
    EarlyConfirmation,
    SkippedResend,
    PipelinedBatches,
    SplitBatch,
    IgnoredCheckpoint,
    UnheldSlot,
    ForgottenBlocks,
    IgnoredRelease,
    ForgottenOutcomes,
}

struct World {
    rng: Rng,
    now: Instant,
    delivery: Delivery,
    max_buffer: usize,
    planted: Option<Planted>,
    /// One step in this many goes wrong; none when it is 0.
    fault_odds: u32,
    postgres: Postgres,
    kafka: Kafka,
    promises: Promises,
    /// Without a pipeline record there is none, and nothing but the flags tells what was skipped.
    has_store: bool,
    store: Store,
    /// The store before each of its latest writes, while those have only parked.
    losable: Vec<(Lsn, Store)>,
    /// Each process is given one of them.
    policies: &'static [Policy],
    /// What the operator has named with `--skip-event`.
    skip_events: Vec<String>,
}

impl World {
    fn fault(&mut self) -> bool {
        self.fault_odds > 0 && self.rng.u32(..self.fault_odds) == 0
    }

    fn step(&mut self, processes: &mut [Process]) {
        let process = &mut processes[self.rng.usize(..2)];
        match self.rng.u32(..16) {
            0 => self.postgres.write(&mut self.rng),
            1 => self.now += Duration::from_millis(self.rng.u64(..30)),
            2..=4 => self.serve_kafka(),
            5 if self.fault() => self.break_something(process),
            7 if self.fault() => self.kafka.forget_producers(),
            6 if self.rng.u32(..8) == 0 => self.decide(),
            _ => process.step(self),
        }
        self.promises.check_slot(&self.postgres, &self.store);
    }

    fn break_something(&mut self, process: &mut Process) {
        match self.rng.u32(..11) {
            0 => process.crash(self),
            1 => process.is_paused = !process.is_paused,
            2 => process.terminate(),
            3 => self.postgres.holder = None,
            4 => self.postgres.crash(),
            5 => self.postgres.checkpoint(),
            6 => self.kafka.abort_and_fence(),
            7 => process.break_producer(),
            8 if self.has_store => {
                self.kafka.largest_batch = self.rng.choice([1_000, 2_500]).unwrap()
            }
            // In exactly-once a checkpoint would tell of the lost rows, and stop the stream.
            9 if self.delivery == Delivery::AtLeastOnce => self.fail_over(),
            _ => self.now += Duration::from_secs(100),
        }
    }
}

fn simulate(seed: u64, delivery: Delivery, planted: Option<Planted>) {
    let mut rng = Rng::with_seed(seed);
    let postgres = Postgres::new(&mut rng);
    let has_store = delivery == Delivery::ExactlyOnce || rng.u32(..5) > 0;
    let all = &[Policy::Halt, Policy::Skip, Policy::DeadLetter, Policy::Park];
    let policies = match has_store {
        true => rng.choice([
            &all[..1],
            &all[1..2],
            &all[2..3],
            &all[3..],
            &all[3..],
            &all[3..],
            all,
            all,
        ]),
        false => rng.choice(all[..3].chunks(1)),
    };
    let mut world = World {
        now: Instant::now(),
        delivery,
        max_buffer: rng.choice([500, 2_000, 20_000]).unwrap(),
        planted,
        fault_odds: rng.choice([3, 10, 40]).unwrap(),
        promises: Promises::new(&postgres),
        postgres,
        kafka: Kafka::new(&mut rng),
        has_store,
        store: Store::default(),
        losable: Vec::new(),
        policies: policies.unwrap(),
        skip_events: Vec::new(),
        rng,
    };
    let mut processes = [Process::new(0), Process::new(1)];
    for _ in 0..4_000 {
        world.step(&mut processes);
    }

    world.fault_odds = 0;
    world.kafka.topics_missing_for = 0;
    processes.iter_mut().for_each(|process| process.is_paused = false);
    for step in 0.. {
        if world.postgres.is_drained() && world.store.parked.is_empty() {
            return world.promises.check_drained();
        }
        assert!(step < 1_000_000, "it does not drain");
        world.step(&mut processes);
    }
}

/// The first seed that fails, and how.
fn search(delivery: Delivery, planted: Option<Planted>) -> Option<(u64, String)> {
    let chosen = std::env::var("WALPOST_TEST_SEED").ok().filter(|_| planted.is_none());
    let seeds = chosen.map(|seed| seed.parse().unwrap()).map_or(0..=9_999, |seed| seed..=seed);
    seeds.into_iter().find_map(|seed| {
        let panic = catch_unwind(AssertUnwindSafe(|| simulate(seed, delivery, planted))).err()?;
        let text = panic.downcast_ref::<&str>().map(|text| text.to_string());
        Some((seed, text.or(panic.downcast_ref::<String>().cloned()).unwrap()))
    })
}

#[test]
fn at_least_once_keeps_its_promises_and_drains() {
    assert_eq!(search(Delivery::AtLeastOnce, None), None, "the seed, and what broke");
}

#[test]
fn exactly_once_keeps_its_promises_and_drains() {
    assert_eq!(search(Delivery::ExactlyOnce, None), None, "the seed, and what broke");
}

#[test]
fn each_planted_bug_is_caught() {
    for (delivery, planted, symptoms) in [
        (Delivery::AtLeastOnce, Planted::EarlyConfirmation, &["confirmed past"][..]),
        (Delivery::ExactlyOnce, Planted::EarlyConfirmation, &["confirmed past"]),
        (Delivery::AtLeastOnce, Planted::SkippedResend, &["confirmed past", "overtook"]),
        (Delivery::AtLeastOnce, Planted::PipelinedBatches, &["overtook"]),
        (Delivery::AtLeastOnce, Planted::SplitBatch, &["overtook"]),
        (Delivery::ExactlyOnce, Planted::IgnoredCheckpoint, &["twice"]),
        (Delivery::AtLeastOnce, Planted::UnheldSlot, &["confirmed past"]),
        (Delivery::AtLeastOnce, Planted::ForgottenBlocks, &["overtook"]),
        (Delivery::AtLeastOnce, Planted::ForgottenOutcomes, &["overtook"]),
        (Delivery::ExactlyOnce, Planted::IgnoredRelease, &["twice"]),
    ] {
        let (seed, what) = search(delivery, Some(planted)).expect("the bug goes unnoticed");
        assert!(symptoms.iter().any(|symptom| what.contains(symptom)), "seed {seed}: {what}");
    }
}
