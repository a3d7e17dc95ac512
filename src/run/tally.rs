//! Logs and counts what this process has found wrong with events, and what it did about them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::{info, warn};

use crate::model::event::{Event, Position};
use crate::model::parking::{Action, Dropped, Write, Written};
use crate::observe::meters::{Count, Meters};
use crate::observe::versions::Violation;

/// Of the violations in each period, this many get a line.
const LINES: u32 = 10;
const PERIOD: Duration = Duration::from_secs(60);

pub(super) struct Tally {
    meters: Arc<Meters>,
    /// With those that only wait behind a poison event.
    parked: u64,
    /// An aborted Kafka transaction parks its events again.
    last_parked: Option<Position>,
    period: Option<(Instant, u32)>,
}

impl Tally {
    pub fn new(meters: &Arc<Meters>) -> Self {
        Self { meters: Arc::clone(meters), parked: 0, last_parked: None, period: None }
    }

    pub fn handle_written(&mut self, write: &Write, written: &Written, parked_keys: usize) {
        self.parked += written.new_rows;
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
        for Dropped { event, action, cause } in &write.dropped {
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

    pub fn handle_violation(&mut self, event: &Event, violation: &Violation, now: Instant) {
        let (kind, count) = match violation.is_gap() {
            true => ("gap", &self.meters.version_gaps),
            false => ("regression", &self.meters.version_regressions),
        };
        count.add(1);
        self.period.take_if(|(began, _)| now >= *began + PERIOD);
        let (_, lines) = self.period.get_or_insert((now, 0));
        *lines = lines.saturating_add(1);
        if *lines <= LINES {
            let Violation { version, after } = violation;
            warn!(
                version_gaps = self.meters.version_gaps.get(),
                version_regressions = self.meters.version_regressions.get(),
                "version {kind}: {} has version {version}, after {after}",
                event.label()
            );
        }
    }

    pub fn log_totals(&self) {
        let Meters { skipped, dead_lettered, version_gaps, version_regressions, .. } =
            &*self.meters;
        let [skipped, dead_lettered, version_gaps, version_regressions] =
            [skipped, dead_lettered, version_gaps, version_regressions].map(Count::get);
        let parked = self.parked;
        if parked + skipped + dead_lettered + version_gaps + version_regressions > 0 {
            info!(
                parked,
                skipped, dead_lettered, version_gaps, version_regressions, "totals of this process"
            );
        }
    }
}
