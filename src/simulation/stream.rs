//! Simulates two `walpost run` processes that compete for the slot. Between any two steps one may crash, or
//! pause and wake after the other has taken over. At last the faults end, and everything must drain.

use std::time::Duration;

use super::faults::PlantedBug;
use super::process::{Flags, Process};
use super::seeds::{assert_all_pass, assert_one_fails};
use super::world::World;
use crate::model::event::Delivery::{self, AtLeastOnce, ExactlyOnce};
use crate::model::poison::Policy;

fn simulate(seed: u64, delivery: Delivery, bug: Option<PlantedBug>) {
    let world = &mut World::new(seed, delivery, &[3, 10, 40], bug);
    let all = &[Policy::Halt, Policy::Skip, Policy::DeadLetter, Policy::Park];
    let (halt, skip, dead_letter, park) = (&all[..1], &all[1..2], &all[2..3], &all[3..]);
    let choices = [halt, skip, dead_letter, park, park, park, all, all];
    let choices = if world.has_store { &choices[..] } else { &choices[..3] };
    let flags =
        &mut Flags { policies: world.rng.choice(choices).unwrap(), skip_events: Vec::new() };
    let processes = &mut [Process::new(0), Process::new(1)];
    for _ in 0..4_000 {
        step(processes, flags, world);
    }

    world.faults.end();
    world.kafka.topic_missing_for = 0;
    processes.iter_mut().for_each(|process| process.is_paused = false);
    for _ in 0..1_000_000 {
        if world.postgres.is_drained() && world.store.parked.is_empty() {
            return world.consumer.check_nothing_is_lost(&world.store);
        }
        step(processes, flags, world);
    }
    panic!("it does not drain");
}

fn step(processes: &mut [Process], flags: &mut Flags, world: &mut World) {
    let process = &mut processes[world.rng.usize(..2)];
    match world.rng.u32(..16) {
        0 => world.postgres.write(&mut world.rng),
        1 => world.now += Duration::from_millis(world.rng.u64(..30)),
        2..=4 => world.serve_kafka(),
        5 if world.faults.strikes() => break_something(process, world),
        6 if world.rng.u32(..8) == 0 => world.let_operator_decide(),
        7 if world.faults.strikes() => world.kafka.forget_producers(),
        _ => process.step(flags, world),
    }
    world.consumer.check_slot(&world.postgres, &world.store);
}

fn break_something(process: &mut Process, world: &mut World) {
    match world.rng.u32(..11) {
        0 => process.crash(world),
        1 => process.is_paused = !process.is_paused,
        2 => process.terminate(),
        3 => world.postgres.holder = None,
        4 => world.postgres.crash(),
        5 => world.postgres.checkpoint(),
        6 => world.kafka.abort_and_fence(),
        7 => process.break_producer(),
        8 if world.has_store => {
            world.kafka.largest_batch = world.rng.choice([1_000, 2_500]).unwrap()
        }
        // In exactly-once a checkpoint would tell of the lost rows, and stop the stream.
        9 if world.delivery == AtLeastOnce => world.fail_over(),
        _ => world.now += Duration::from_secs(100),
    }
}

#[test]
fn at_least_once_keeps_its_promises_and_drains() {
    assert_all_pass(|seed| simulate(seed, AtLeastOnce, None));
}

#[test]
fn exactly_once_keeps_its_promises_and_drains() {
    assert_all_pass(|seed| simulate(seed, ExactlyOnce, None));
}

#[test]
fn each_planted_bug_is_caught() {
    for (delivery, bug, symptoms) in [
        (AtLeastOnce, PlantedBug::EarlyConfirmation, &["confirmed past"][..]),
        (ExactlyOnce, PlantedBug::EarlyConfirmation, &["confirmed past"]),
        (AtLeastOnce, PlantedBug::IgnoredFailure, &["confirmed past", "overtook"]),
        (AtLeastOnce, PlantedBug::PipelinedBatches, &["overtook"]),
        (AtLeastOnce, PlantedBug::SplitBatch, &["overtook"]),
        (ExactlyOnce, PlantedBug::IgnoredCheckpoint, &["twice"]),
        (AtLeastOnce, PlantedBug::UnheldSlot, &["confirmed past"]),
        (AtLeastOnce, PlantedBug::ForgottenBlocks, &["overtook"]),
        (AtLeastOnce, PlantedBug::ForgottenOutcomes, &["overtook"]),
        (ExactlyOnce, PlantedBug::IgnoredRelease, &["twice"]),
    ] {
        assert_one_fails(symptoms, |seed| simulate(seed, delivery, Some(bug)));
    }
}
