//! Counts and logs the streamed events whose aggregate version skips or repeats a number.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::warn;

use crate::model::event::{Event, Lsn};
use crate::observe::meters::Meters;
use crate::observe::versions::{Versions, Violation};

/// At most this many violations are logged in each period.
const LINES: u32 = 10;
const PERIOD: Duration = Duration::from_secs(60);

pub(super) struct VersionCheck {
    meters: Arc<Meters>,
    versions: Versions,
    /// When the current period began, and how many violations it has had.
    period: Option<(Instant, u32)>,
}

impl VersionCheck {
    pub fn new(meters: &Arc<Meters>) -> Self {
        Self { meters: Arc::clone(meters), versions: Versions::default(), period: None }
    }

    pub fn reset(&mut self) {
        self.versions = Versions::default();
    }

    pub fn handle_start(&mut self, start: Lsn) {
        self.versions.handle_start(start);
    }

    pub fn handle_end(&mut self, reached: Lsn) {
        self.versions.handle_end(reached);
    }

    pub fn handle_event(&mut self, event: &Event, now: Instant) {
        let Some(violation) = self.versions.handle_event(event) else { return };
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
}
