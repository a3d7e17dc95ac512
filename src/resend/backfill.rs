//! `walpost init --backfill`: sends the rows that a table has, and only then gives the pipeline its slot.

use tracing::warn;

use super::archive::{Archive, Scope};
use super::handover::{self, Options, Purpose, Report};
use super::recovery_writes;
use super::selection::Selection;
use crate::kafka::Scanner;
use crate::model::error::{Error, Result};
use crate::pipeline::context::{Outbox, Site};
use crate::postgres::connect_walsender;

fn selection(condition: &str) -> Selection {
    Selection {
        condition: Some(condition.into()),
        condition_flag: Some("--backfill"),
        ..Selection::default()
    }
}

/// Finds a wrong flag before `init` has changed anything.
pub async fn check(outbox: &Outbox, condition: &str) -> Result<()> {
    let site = Site::open(&outbox.database, &outbox.pipeline).await?;
    site.table().map_err(|error| error.next("name the table that has the rows with --table"))?;
    let record = site.catalog.record.as_ref();
    if record.is_none_or(|record| !record.awaits_backfill()) && site.catalog.slot.is_some() {
        let is_done = record.is_some_and(|record| record.backfill.as_deref() == Some(condition));
        site.db.close().await;
        let slot = &outbox.pipeline.slot;
        return is_done.then_some(()).ok_or_else(|| {
            Error::fatal(format!("slot \"{slot}\" exists, and a backfill must come before its slot"))
                .next("send the rows with walpost replay --where; or begin again, after walpost teardown or with another --slot")
        });
    }
    let mut archive =
        Archive::open(&site, &outbox.layout, &selection(condition), Scope::default()).await?;
    archive.estimate().await?;
    archive.close().await;
    // What a backfill has sent cannot be taken back, so here this is more than a warning.
    if let Some(lack) = outbox.layout.lack_of_key(site.table()?) {
        return Err(Error::usage(lack)
            .next("name the key's column, or confirm that there is none with --key-column ''"));
    }
    site.db.close().await;
    Scanner::new(&outbox.kafka)?.brokers().map(drop)
}

/// `None` when an earlier one has finished.
pub async fn backfill(
    outbox: &Outbox,
    condition: &str,
    options: &Options,
) -> Result<Option<Report>> {
    let mut site = Site::open(&outbox.database, &outbox.pipeline).await?;
    site.take_turn().await?;
    let Some(record) = site.catalog.record.clone().filter(|record| record.awaits_backfill()) else {
        site.db.close().await;
        return Ok(None);
    };
    handover::check(&mut site, options).await?;
    let delivery = options.delivery_of(&record);
    recovery_writes::note_intent(
        &mut site.db,
        &outbox.pipeline.slot,
        delivery,
        &outbox.layout.flags(),
    )
    .await?;
    site.refresh().await?;
    // Each attempt begins an epoch just before it sends.
    let purpose =
        Purpose::Backfill { selection: selection(condition), has_begun: record.epoch > 1 };
    let mut walsender = connect_walsender(&outbox.database, &site.db).await?;
    let history = walsender.history().await?;
    let report =
        handover::carry_out(site, outbox, &record, (walsender, history), &purpose, options).await?;
    if report.unsure > 0 && record.epoch > 1 {
        warn!("the attempt before may have sent up to {} of these events", report.unsure);
    }
    Ok(Some(report))
}
