//! Simulates a command that sends rows from the table: `replay`, `recover` or the backfill. The list sender
//! and the poison policy are the real ones. The loop around them is a model of `resend/send.rs` and
//! `resend/sink.rs`.
//!
//! A command may stop with an error, but only for a fault or under `halt`. What it has sent by then must be
//! in order. If it does not stop, every row must be in Kafka or parked.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use super::faults::PlantedBug;
use super::kafka::{LATE_TOPIC, Reply, Request};
use super::postgres::Row;
use super::producer::{BATCH_BYTES, Producer};
use super::seeds::{assert_all_pass, assert_one_fails};
use super::world::World;
use crate::model::event::Delivery::{self, AtLeastOnce, ExactlyOnce};
use crate::model::event::{Event, Lsn};
use crate::model::poison::{Defect, PoisonRules, Policy};
use crate::relay::sender::{Outgoing, Wait};
use crate::resend::list_sender::{ListSender, ListStep};
use crate::resend::policy::ResendPolicy;

enum Stopped {
    ByKafka,
    ByPolicy,
}

struct Command {
    list: ListSender,
    producer: Producer,
}

impl Command {
    fn start(world: &mut World) -> Result<Self, Stopped> {
        let (compresses, is_transactional) = (world.rng.bool(), world.delivery == ExactlyOnce);
        let list =
            ListSender::new(BATCH_BYTES, Duration::from_secs(5), compresses, is_transactional);
        Ok(Self { list, producer: start_producer(BATCH_BYTES, world)? })
    }

    fn deliver(
        &mut self,
        events: &mut VecDeque<Event>,
        world: &mut World,
    ) -> Result<Option<(Event, Defect)>, Stopped> {
        for _ in 0..100_000 {
            let mut produce = |outgoing: Outgoing<'_>| self.producer.send(outgoing, world);
            match self.list.poll(events, &mut produce, world.now) {
                ListStep::Wait(Wait::ForTurn) => self.let_kafka_work(world),
                ListStep::Wait(Wait::ForEncoding) => unreachable!("the simulation has no schemas"),
                ListStep::Wait(Wait::ForTopic { topic, .. }) => {
                    let (sender, now) = (self.list.sender_mut(), world.now);
                    match world.kafka.look_up(&topic, now) {
                        Some(info) => sender.handle_topic(&topic, info, now),
                        None => sender.handle_absent_topic(&topic, Defect::MissingTopic, now),
                    }
                }
                ListStep::Commit => {
                    self.producer.request(Request::Commit, world);
                    await_reply(&mut self.producer, world)?;
                    self.list.handle_committed(events);
                }
                ListStep::NewProducer => {
                    self.producer = start_producer(self.list.batch_bytes(), world)?
                }
                ListStep::Rejected(event, defect) => return Ok(Some((*event, defect))),
                ListStep::Done => return Ok(None),
                ListStep::Failed(_) | ListStep::TimedOut => return Err(Stopped::ByKafka),
            }
        }
        panic!("it does not finish");
    }

    fn let_kafka_work(&mut self, world: &mut World) {
        let (sender, now) = (self.list.sender_mut(), world.now);
        let has_failed = sender.stop().failure().is_some();
        match world.rng.u32(..8) {
            0 => world.now += Duration::from_millis(world.rng.u64(..30)),
            1 if world.faults.strikes() => world.kafka.forget_producers(),
            2 | 3 if !has_failed => self.producer.flush(world),
            4 | 5 => world.serve_kafka(),
            _ => {
                if let Some(Reply::Reports(numbers, report)) = self.producer.poll(has_failed, world)
                {
                    numbers
                        .into_iter()
                        .for_each(|number| sender.handle_report(number, report.clone(), now));
                }
            }
        }
    }
}

fn start_producer(batch_bytes: usize, world: &mut World) -> Result<Producer, Stopped> {
    let mut producer = Producer::new(batch_bytes, world);
    if world.delivery == ExactlyOnce {
        await_reply(&mut producer, world)?;
    }
    Ok(producer)
}

/// Waits for the answer to a fence or a commit.
fn await_reply(producer: &mut Producer, world: &mut World) -> Result<(), Stopped> {
    loop {
        match producer.poll(false, world) {
            Some(Reply::Failed) => return Err(Stopped::ByKafka),
            Some(_) => return Ok(()),
            None => world.serve_kafka(),
        }
    }
}

/// Gives how many events the command counts as delivered.
fn send_all(rules: &PoisonRules, world: &mut World) -> Result<u64, Stopped> {
    let (mut command, mut policy) =
        (Command::start(world)?, ResendPolicy::new(rules, HashSet::new()));
    let park_blocked = |policy: &mut ResendPolicy<'_>, events: &mut _, world: &mut World| {
        if !world.has(PlantedBug::UnblockedKey) {
            policy.park_blocked(events, &HashSet::new()).unwrap();
        }
        for parked in policy.take_parked() {
            world.store.park(world.parked_row(&parked), &parked, Lsn(0));
        }
    };
    for rows in world.postgres.rows().chunks(world.rng.choice([1, 10, 200]).unwrap()) {
        let mut events = rows.iter().map(Row::event).collect();
        park_blocked(&mut policy, &mut events, world);
        while let Some((event, defect)) = command.deliver(&mut events, world)? {
            let row = world.consumer.row(event.position);
            assert!(
                row.poison.is_some() || row.topic == LATE_TOPIC,
                "it rejects the innocent {row:?}"
            );
            policy.handle_rejection(event, &defect).map_err(|_| Stopped::ByPolicy)?;
            park_blocked(&mut policy, &mut events, world);
        }
    }
    Ok(command.list.delivered())
}

fn simulate(seed: u64, delivery: Delivery, bug: Option<PlantedBug>) {
    let world = &mut World::new(seed, delivery, &[0, 100, 1_000], bug);
    // A Kafka transaction holds a list, and need not hold a whole Postgres transaction.
    world.max_buffer = 0;
    let policy =
        world.rng.choice([Policy::Halt, Policy::Skip, Policy::DeadLetter, Policy::Park]).unwrap();
    match send_all(&PoisonRules { policy, ..PoisonRules::default() }, world) {
        Ok(delivered) => {
            world.consumer.check_nothing_is_lost(&world.store);
            assert_eq!(delivered as usize + world.store.parked.len(), world.postgres.rows().len());
            let may_repeat = world.faults.can_strike();
            assert!(may_repeat || world.consumer.duplicates() == 0, "it has sent an event twice");
        }
        Err(Stopped::ByKafka) => assert!(world.faults.can_strike(), "it fails for no reason"),
        Err(Stopped::ByPolicy) => {
            assert!(policy != Policy::Park, "it stops, and should have parked")
        }
    }
}

#[test]
fn a_resend_keeps_the_order_and_loses_nothing() {
    assert_all_pass(|seed| simulate(seed, AtLeastOnce, None));
}

#[test]
fn a_resend_in_transactions_shows_each_event_once() {
    assert_all_pass(|seed| simulate(seed, ExactlyOnce, None));
}

#[test]
fn each_planted_bug_is_caught() {
    for (delivery, bug, symptoms) in [
        (AtLeastOnce, PlantedBug::IgnoredFailure, &["lost", "overtook"][..]),
        (AtLeastOnce, PlantedBug::PipelinedBatches, &["overtook"]),
        (AtLeastOnce, PlantedBug::SplitBatch, &["overtook"]),
        (ExactlyOnce, PlantedBug::UnblockedKey, &["overtook"]),
    ] {
        assert_one_fails(symptoms, |seed| simulate(seed, delivery, Some(bug)));
    }
}
