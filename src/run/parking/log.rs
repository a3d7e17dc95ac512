//! Logs and counts the events that this process has parked, skipped or dead-lettered.

use std::sync::Arc;

use tracing::{info, warn};

use crate::model::event::Position;
use crate::observe::meters::Meters;
use crate::parking::event::Action;
use crate::parking::job::{Outcome, ParkingWrite, WriteResult};

pub struct ParkingLog {
    meters: Arc<Meters>,
    parked_events: u64,
    /// After an aborted Kafka transaction its events are parked again, and must not count twice.
    last_parked: Option<Position>,
}

impl ParkingLog {
    pub fn new(meters: &Arc<Meters>) -> Self {
        Self { meters: Arc::clone(meters), parked_events: 0, last_parked: None }
    }

    /// This includes the events that only wait behind a poison event.
    pub fn parked_events(&self) -> u64 {
        self.parked_events
    }

    pub(super) fn handle_written(
        &mut self,
        write: &ParkingWrite,
        written: &WriteResult,
        parked_keys: usize,
    ) {
        self.parked_events += written.new_rows;
        let at_fault =
            write.parked.iter().filter_map(|row| Some((&row.event, row.cause.as_ref()?)));
        let are_all_new = written.new_rows == write.parked.len() as u64;
        for (event, cause) in at_fault {
            if are_all_new || Some(event.position) > self.last_parked {
                self.meters.parked.add(1);
                self.last_parked = Some(event.position);
                warn!(parked_keys, "parked {}: {cause}; see walpost parked list", event.label());
            }
        }
        for (event, cause) in &write.stuck {
            warn!(parked_keys, "{} stays parked: {cause}", event.label());
        }
        for Outcome { event, action, cause } in &write.outcomes {
            if *action == Action::Skip {
                let skipped = self.meters.skipped.add(1);
                warn!(skipped, "skipping {}: {cause}", event.label());
            } else {
                let dead_lettered = self.meters.dead_lettered.add(1);
                warn!(dead_lettered, "dead-lettered {}: {cause}", event.label());
            }
        }
        if !write.released.is_empty() && !written.emptied.is_empty() {
            info!(keys = written.emptied.len(), parked_keys, "drained parked keys");
        }
    }
}
