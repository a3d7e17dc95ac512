//! All that is outside walpost. It shows the consumer each thing that happens in the servers.

use std::time::Instant;

use fastrand::Rng;

use super::consumer::Consumer;
use super::faults::{Faults, PlantedBug};
use super::kafka::{Kafka, LATE_TOPIC, Visible};
use super::postgres::{Postgres, Row};
use super::store::Store;
use crate::model::event::{Delivery, Lsn};
use crate::parking::event::ParkedEvent;
use crate::parking::job::{ParkingWrite, WriteResult};

pub struct World {
    pub rng: Rng,
    pub now: Instant,
    pub delivery: Delivery,
    pub max_buffer: usize,
    pub faults: Faults,
    bug: Option<PlantedBug>,
    pub postgres: Postgres,
    pub kafka: Kafka,
    pub consumer: Consumer,
    /// Without a pipeline record there is no store, and only the flags tell what was skipped.
    pub has_store: bool,
    pub store: Store,
    /// The store as it was before each of its latest writes, for as long as those have only parked events.
    losable_writes: Vec<(Lsn, Store)>,
}

impl World {
    /// One step in about one of `fault_odds` goes wrong.
    pub fn new(seed: u64, delivery: Delivery, fault_odds: &[u32], bug: Option<PlantedBug>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (postgres, fault_odds) = (Postgres::new(&mut rng), *rng.choice(fault_odds).unwrap());
        Self {
            now: Instant::now(),
            delivery,
            max_buffer: rng.choice([500, 2_000, 20_000]).unwrap(),
            faults: Faults::new(&mut rng, fault_odds),
            bug,
            consumer: Consumer::new(&postgres),
            postgres,
            kafka: Kafka::new(&mut rng, delivery),
            has_store: delivery == Delivery::ExactlyOnce || rng.u32(..5) > 0,
            store: Store::default(),
            losable_writes: Vec::new(),
            rng,
        }
    }

    pub fn has(&self, bug: PlantedBug) -> bool {
        self.bug == Some(bug)
    }

    pub fn serve_kafka(&mut self) {
        match self.kafka.serve(&mut self.rng, &mut self.faults) {
            Some(Visible::Appended { records, is_late }) => {
                for record in &records {
                    self.consumer.handle_visible(record, is_late, &self.store);
                }
            }
            Some(Visible::Committed(records)) => {
                self.consumer.handle_committed(&records, self.max_buffer, &self.store);
            }
            None => {}
        }
    }

    /// The row of an event that walpost parks. It must not blame an event that Kafka would take.
    pub fn parked_row(&self, parked: &ParkedEvent) -> Row {
        let row = self.consumer.row(parked.event.position);
        let may_be_blamed = row.poison.is_some() || row.topic == LATE_TOPIC;
        assert!(parked.cause.is_none() || may_be_blamed, "it blames the innocent {row:?}");
        row
    }

    pub fn write_to_store(&mut self, write: &ParkingWrite) -> WriteResult {
        let mut written = WriteResult::default();
        for note in write
            .outcomes
            .iter()
            .filter(|note| !self.store.parked.contains_key(&note.event.position))
        {
            self.consumer.handle_noted(note.event.position, note.action);
        }
        if self.has_store {
            let flushed = self.postgres.log_commit();
            match write.outcomes.is_empty() && write.released.is_empty() && write.stuck.is_empty() {
                true => self.losable_writes.push((flushed, self.store.clone())),
                false => self.losable_writes.clear(),
            }
            let rows = write.parked.iter().map(|parked| self.parked_row(parked)).collect();
            let skipped;
            (written, skipped) = self.store.write(write, rows, flushed);
            skipped.into_iter().for_each(|position| self.consumer.handle_skipped(position));
        }
        written
    }

    pub fn let_operator_decide(&mut self) {
        if self.store.decide(&mut self.rng) {
            self.losable_writes.clear();
        }
    }

    /// The standby has all that was streamed, and the slot's position, but not the latest parked rows.
    pub fn fail_over(&mut self) {
        let lost = self.losable_writes.drain(..).find(|(lsn, _)| *lsn > self.postgres.streamed);
        if let Some((_, before)) = lost {
            self.store = before;
        }
        (self.postgres.holder, self.postgres.timeline) = (None, self.postgres.timeline + 1);
    }
}
