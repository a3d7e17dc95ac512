//! `walpost init --backfill`: sends the rows that the table already has, and only then gives the
//! pipeline its slot. Most of the work is shared with `recover`.

use tracing::warn;

use super::recovery_plan::{Purpose, RecoveryOptions, RecoveryReport};
use super::recovery_writes;
use super::replace_slot;
use super::table::{Selection, SnapshotScope, TableSnapshot, ValueLimits};
use crate::kafka::{Scanner, blocking};
use crate::model::advice::Step;
use crate::model::error::{Error, Result};
use crate::pipeline::context::{CommandContext, Outbox};
use crate::postgres::connect_walsender;
use crate::source::layout_text;

fn selection(condition: &str) -> Selection {
    Selection {
        condition: Some(condition.into()),
        condition_flag: Some("--backfill"),
        ..Selection::default()
    }
}

/// Finds a wrong flag before `init` has changed anything.
pub async fn check(outbox: &Outbox, condition: &str) -> Result<()> {
    let context = CommandContext::open(&outbox.database, &outbox.pipeline).await?;
    context
        .tables()
        .map_err(|error| error.next("name the table that has the rows with --table"))?;
    let state = context.catalog.state.as_ref();
    if state.is_none_or(|state| !state.awaits_backfill()) && context.catalog.slot.is_some() {
        let is_done = state.is_some_and(|state| state.backfill.as_deref() == Some(condition));
        context.db.close().await;
        let slot = &outbox.pipeline.slot;
        return is_done.then_some(()).ok_or_else(|| {
            Error::fatal(format!(
                "slot \"{slot}\" exists, and a backfill must come before its slot"
            ))
            .next(
                Step::walpost("replay --dry-run")
                    .with("--where", condition)
                    .lead_in("to send the rows after the events that Kafka has by now"),
            )
            .or(Step::walpost("teardown").lead_in("to begin again"))
            .then(Step::again())
        });
    }
    let mut snapshot = TableSnapshot::open(
        &context,
        &outbox.layout,
        &selection(condition),
        SnapshotScope::default(),
        ValueLimits::for_sending(&outbox.kafka),
    )
    .await?;
    snapshot.estimate().await?;
    snapshot.close().await;
    // Elsewhere a missing key is only a warning. Here it is an error, because what a backfill has
    // sent cannot be taken back.
    if let Some(lack) =
        context.catalog.tables.iter().find_map(|table| outbox.layout.no_key_warning(table))
    {
        return Err(Error::usage(lack)
            .next("name the key's column with --key-column")
            .or(Step::again().with("--key-column", "").lead_in("if there is none")));
    }
    context.db.close().await;
    let kafka = outbox.kafka.clone();
    blocking(move || Scanner::new(&kafka)?.brokers().map(drop)).await
}

/// Returns `None` if an earlier backfill has already finished.
pub async fn backfill(
    outbox: &Outbox,
    condition: &str,
    options: &RecoveryOptions,
) -> Result<Option<RecoveryReport>> {
    let mut context = CommandContext::open(&outbox.database, &outbox.pipeline).await?;
    context.lock_slot().await?;
    let Some(state) = context.catalog.state.clone().filter(|state| state.awaits_backfill()) else {
        context.db.close().await;
        return Ok(None);
    };
    replace_slot::check(&mut context, options).await?;
    let delivery = options.delivery_of(&state);
    recovery_writes::save_backfill_settings(
        &mut context.db,
        &outbox.pipeline.slot,
        delivery,
        &layout_text(&outbox.layout),
    )
    .await?;
    context.refresh().await?;
    // Each attempt begins a new epoch just before it sends, so a later epoch than the first means
    // that events may have been sent.
    let purpose = Purpose::Backfill { selection: selection(condition), has_begun: state.epoch > 1 };
    let mut walsender = connect_walsender(&outbox.database, &context.db).await?;
    let history = walsender.history().await?;
    let report =
        replace_slot::run(context, outbox, &state, (walsender, history), &purpose, options).await?;
    if report.unsure > 0 && state.epoch > 1 {
        warn!("the attempt before may have sent up to {} of these events", report.unsure);
    }
    Ok(Some(report))
}
