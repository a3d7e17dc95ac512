//! The leader's timer for partition maintenance, which runs beside the stream on a connection of its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tracing::{debug, info, warn};

use super::config::Config;
use crate::model::error::Result;
use crate::observe::meters::Meters;
use crate::pipeline::retention::{self, MaintenanceAction, MaintenanceStep};

/// The wait after a round that could not do its work.
const RETRY_AFTER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct MaintenanceTimer {
    due_at: Option<Instant>,
    /// The running round, which says at its end whether it has done its work.
    round: JoinSet<bool>,
}

impl MaintenanceTimer {
    /// `table` is the outbox's oid.
    pub fn handle_time(&mut self, config: &Config, table: u32, now: Instant) {
        let Some(every) = config.maintain_every else { return };
        if let Some(ended) = self.round.try_join_next() {
            let wait = if ended.unwrap_or(false) { every } else { every.min(RETRY_AFTER) };
            self.due_at = Some(now + wait);
        }
        if self.round.is_empty() && self.due_at.is_none_or(|at| now >= at) {
            let (database, meters) = (config.database.clone(), Arc::clone(&config.meters));
            self.round.spawn(async move {
                log_round(retention::maintain_if_primary(&database, table).await, &meters)
            });
        }
    }

    pub async fn finished(&mut self) {
        self.round.join_next().await;
    }
}

/// Says whether the round has done its work.
fn log_round(round: Result<Vec<MaintenanceStep>>, meters: &Meters) -> bool {
    let Ok(steps) =
        round.inspect_err(|error| warn!("partition maintenance has failed: {}", error.cause))
    else {
        meters.maintenance_failed.add(1);
        return false;
    };
    for MaintenanceStep { action, detail } in &steps {
        match action {
            MaintenanceAction::Unmanaged | MaintenanceAction::Kept => debug!("{action}: {detail}"),
            MaintenanceAction::Held => warn!("{detail}"),
            MaintenanceAction::Busy => info!("partition maintenance is put off: {detail}"),
            MaintenanceAction::Changed(_) | MaintenanceAction::More => info!("{action} {detail}"),
        }
    }
    let is_put_off = steps.iter().any(MaintenanceStep::is_put_off);
    let count = if is_put_off { &meters.maintenance_put_off } else { &meters.maintenance_done };
    count.add(1);
    !is_put_off
}
