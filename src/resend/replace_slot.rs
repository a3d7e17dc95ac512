//! Gives a pipeline a new slot, and first sends rows that were committed before it. `recover` and a
//! backfill differ only in which rows those are.
//!
//! Why it is safe:
//! - The new slot's snapshot meets its stream with no gap or overlap.
//! - The record has a gap from before the start until the end, so no `run` starts in between. Kafka is
//!   read only when the old slot is free and its producers are fenced.
//! - What chooses the rows stays as it is until the end. So an attempt that dies is simply repeated, and
//!   the next finds in Kafka, or parked, what this one has sent.
//! - The new slot is a temporary one until all is sent. An attempt that is refused leaves the old one.

use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::compare::{BACKFILLED, ComparisonInput, DeliveryStatus, RECOVERED, TopicScan, classify};
use super::send::{ResendMarks, send_rows};
use super::send_queue::{SendQueue, SendQueueBuilder};
use super::sink::ResendSink;
use super::table::{Selection, SnapshotScope, TableSnapshot};
use super::{checkpoint, lost_rows, recovery_writes};
use crate::kafka::checkpoint::History;
use crate::model::error::{Error, Result};
use crate::model::event::Delivery;
use crate::model::poison::PoisonRules;
use crate::pipeline::context::{CommandContext, Outbox};
use crate::pipeline::state::PipelineState;
use crate::pipeline::{catalog, checks, gap};
use crate::postgres::{Walsender, naming_blockers};

/// How long the slot's holder gets to notice the gap and leave.
const RELEASE_WAIT: Duration = Duration::from_secs(30);

/// What becomes of events of which Kafka cannot tell whether it has had them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfUnsure {
    Stop,
    Send,
    LeaveOut,
}

pub struct RecoveryOptions {
    pub dry_run: bool,
    pub unsure: IfUnsure,
    /// The record flags differ from the leader's on purpose.
    pub other_layout: bool,
    pub force: bool,
    /// The recorded mode, unless this names exactly-once.
    pub delivery: Option<Delivery>,
    pub lock_timeout: Duration,
    pub rules: PoisonRules,
}

pub(super) enum Purpose {
    /// The rows past the horizon, for a gap of this cause.
    Recover(String),
    /// Kafka is read only when an earlier attempt may have sent some of the rows.
    Backfill { selection: Selection, has_begun: bool },
}

#[derive(Debug, Default)]
pub struct RecoveryReport {
    pub gap: Option<String>,
    pub horizon: Option<u64>,
    /// How many rows are past it.
    pub rows: u64,
    pub in_kafka: u64,
    pub given_up: u64,
    pub parked: u64,
    pub sent: u64,
    /// Behind a parked event, or poison themselves.
    pub queued: u64,
    /// Those that Kafka may have had. They are among the last two, unless they are left out.
    pub unsure: u64,
    /// Of those, the ones that may be from long before the gap.
    pub wrapped: u64,
    /// Of those that are sent or queued, the ones whose key has later events in Kafka.
    pub late: u64,
    /// Each is a sign that rows of the gap are gone.
    pub losses: Vec<String>,
    pub epoch: Option<u16>,
}

impl RecoveryReport {
    pub fn wraparound_note(&self) -> Option<String> {
        (self.wrapped > 0).then(|| {
            format!(
                "Rows dated long before the gap: {}. Transaction ids have wrapped around, so they may really be \
                 that old. Unless your application backdates events, leave them out with --assume-delivered, \
                 which also leaves out any other event that Kafka may have had.",
                self.wrapped
            )
        })
    }
}

impl RecoveryOptions {
    pub(super) fn delivery_of(&self, state: &PipelineState) -> Delivery {
        self.delivery.filter(|&given| given == Delivery::ExactlyOnce).unwrap_or(state.delivery)
    }
}

impl Purpose {
    fn command(&self) -> &'static str {
        if matches!(self, Self::Recover(_)) { "recover" } else { "init --backfill" }
    }

    fn mark(&self) -> &'static str {
        if matches!(self, Self::Recover(_)) { RECOVERED } else { BACKFILLED }
    }
}

/// Counts what would be done.
pub(super) async fn dry_run(
    context: &mut CommandContext<'_>,
    outbox: &Outbox,
    state: &PipelineState,
    purpose: &Purpose,
    options: &RecoveryOptions,
) -> Result<RecoveryReport> {
    let (mut snapshot, queue, report) = plan(context, outbox, purpose, options, None).await?;
    let marks = ResendMarks { epoch: state.epoch, command: purpose.mark() };
    let queued = send_rows(context, &mut snapshot, queue, marks, &options.rules, None).await?;
    snapshot.close().await;
    Ok(RecoveryReport { sent: report.sent - queued, queued, ..report })
}

/// The record must have its gap noted, and `context` its turn.
pub(super) async fn run(
    mut context: CommandContext<'_>,
    outbox: &Outbox,
    state: &PipelineState,
    (mut walsender, history): (Walsender, History),
    purpose: &Purpose,
    options: &RecoveryOptions,
) -> Result<RecoveryReport> {
    let slot = &outbox.pipeline.slot;
    let delivery = options.delivery_of(state);
    wait_for_release(&mut context).await?;
    let mut sink =
        ResendSink::new(&outbox.kafka, (delivery == Delivery::ExactlyOnce).then_some(&*state.id));
    let last = match sink.transactions().await? {
        Some(transactions) => checkpoint::read_after_fencing(&transactions, &outbox.kafka).await?,
        None => None,
    };
    let temporary = format!("walpost_recover_{}", walsender.pid());
    let (pid, made) =
        (walsender.pid(), walsender.make_temporary_slot(&temporary, options.lock_timeout));
    let exported_snapshot = naming_blockers(&outbox.database, pid, purpose.command(), made).await?;
    let (mut snapshot, queue, mut report) =
        plan(&mut context, outbox, purpose, options, Some(&exported_snapshot)).await?;
    require_consent(&report, options)?;

    let epoch = checkpoint::next_epoch(state, last.as_ref())?;
    let has_failover = context.catalog.slot.as_ref().is_some_and(|slot| slot.failover);
    let failover = has_failover || recovery_writes::wants_failover(&mut context.db, slot).await?;
    let failover = Some(failover).filter(|_| context.catalog.server.version >= 170_000);
    recovery_writes::begin_epoch(&mut context.db, slot, epoch, failover).await?;
    info!("sending {} events from the table", queue.count);
    let (marks, rules) = (ResendMarks { epoch, command: purpose.mark() }, &options.rules);
    let queued =
        send_rows(&mut context, &mut snapshot, queue, marks, rules, Some(&mut sink)).await?;
    (report.sent, report.queued, report.epoch) = (sink.delivered(), queued, Some(epoch));

    recovery_writes::copy_temporary_slot(&mut context.db, slot, &temporary).await?;
    if failover == Some(true) {
        walsender.make_failover_slot(slot).await?;
    }
    walsender.close().await;
    if let Some(transactions) = sink.transactions().await? {
        transactions.store(checkpoint::first_of_epoch(&history, epoch, last).to_json()).await?;
    }
    recovery_writes::close_gap(
        &mut context.db,
        &outbox.pipeline,
        context.catalog.fingerprint(),
        delivery,
        snapshot.xmin,
    )
    .await?;
    snapshot.close().await;
    context.db.close().await;
    Ok(report)
}

/// What made the gap is mended, and this role can do the rest.
pub(super) async fn check(
    context: &mut CommandContext<'_>,
    options: &RecoveryOptions,
) -> Result<()> {
    let CommandContext { catalog, pipeline, db, .. } = context;
    checks::server(&catalog.server)?;
    checks::table(catalog, pipeline)
        .map_err(|error| gap::then_recover(error, catalog, pipeline))?;
    catalog.slot.iter().try_for_each(|slot| checks::is_usable(slot, pipeline))?;
    if options.dry_run {
        return Ok(());
    }
    if let Some(owner) = recovery_writes::missing_owner(db).await? {
        return Err(Error::fatal(
            "only the owner of the walpost schema can give a pipeline a new slot",
        )
        .next(format!("the same command, as role {owner}")));
    }
    checks::free_slots(catalog::slots_in_use(db).await?, if catalog.slot.is_some() { 1 } else { 2 })
}

async fn wait_for_release(context: &mut CommandContext<'_>) -> Result<()> {
    let (slot, began) = (&context.pipeline.slot, Instant::now());
    for round in 0u64.. {
        let Some(holder) = catalog::slot(&mut context.db, slot).await?.and_then(|slot| slot.holder)
        else {
            break;
        };
        if began.elapsed() > RELEASE_WAIT {
            return Err(Error::transient(format!(
                "pid {holder} in Postgres still holds slot \"{slot}\""
            ))
            .next("stop whatever reads it, and try again"));
        } else if round == 20 {
            warn!("waiting for pid {holder} in Postgres to let go of slot \"{slot}\"");
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

/// Finds the rows, and those among them that are to be sent.
async fn plan(
    context: &mut CommandContext<'_>,
    outbox: &Outbox,
    purpose: &Purpose,
    options: &RecoveryOptions,
    exported_snapshot: Option<&str>,
) -> Result<(TableSnapshot, SendQueue, RecoveryReport)> {
    let (mut report, mut scope) = (
        RecoveryReport::default(),
        SnapshotScope { exported_snapshot, ..SnapshotScope::default() },
    );
    let (selection, reads_kafka) = match purpose {
        Purpose::Recover(gap) => {
            (report.gap, report.horizon) = (Some(gap.clone()), context.horizon().await?);
            (scope.horizon, scope.is_past_horizon) = (report.horizon, true);
            scope.former_table = lost_rows::former_table(context);
            (&Selection::default(), true)
        }
        Purpose::Backfill { selection, has_begun } => (selection, *has_begun),
    };
    let mut snapshot = TableSnapshot::open(context, &outbox.layout, selection, scope).await?;
    snapshot.warn_if_unordered();
    let mut input = ComparisonInput::read_rows(&mut snapshot).await?;
    report.rows = input.count;
    if report.gap.is_some() {
        report.losses = lost_rows::signs(context, report.horizon).await?;
    }
    input.read_schema(context).await?;
    if reads_kafka {
        snapshot.warn_if_undated();
        input.read_kafka(outbox)?;
    }

    // A dead leader's open transaction hides the topics' ends until the fence, which a dry run leaves out.
    let mode = context.catalog.state.as_ref().map(|state| state.delivery);
    let awaits_fence = options.dry_run && mode == Some(Delivery::ExactlyOnce);
    let mut builder = SendQueueBuilder::new();
    // Records of other rows are from below the horizon, and have overtaken nothing that is missing.
    classify(input, false, |classified| {
        let status = match (classified.status, &classified.topic.scan) {
            (DeliveryStatus::Unreadable, TopicScan::Read(_)) if awaits_fence => {
                classified.topic.scan.explain_once_visible(&classified.row)
            }
            (status, _) => status,
        };
        match status {
            DeliveryStatus::Delivered => report.in_kafka += 1,
            // To send it would bring back a state that its key has left.
            DeliveryStatus::MayBeRemoved
                if classified.is_superseded && classified.topic.scan.is_compacted() =>
            {
                report.in_kafka += 1
            }
            DeliveryStatus::Skipped | DeliveryStatus::Replaced | DeliveryStatus::DeadLettered => {
                report.given_up += 1
            }
            DeliveryStatus::Parked => report.parked += 1,
            status => {
                let is_unsure =
                    status != DeliveryStatus::Missing || classified.row.may_have_wrapped;
                report.unsure += u64::from(is_unsure);
                report.wrapped += u64::from(classified.row.may_have_wrapped);
                if !is_unsure || options.unsure != IfUnsure::LeaveOut {
                    report.sent += 1;
                    report.late += u64::from(classified.is_overtaken);
                    builder.push(&classified)?;
                }
            }
        }
        Ok(())
    })?;
    Ok((snapshot, builder.build()?, report))
}

fn require_consent(report: &RecoveryReport, options: &RecoveryOptions) -> Result<()> {
    let mut refusals = Vec::new();
    if !report.losses.is_empty() && !options.force {
        refusals.push((
            format!("rows of the gap may be gone: {}", report.losses.join("; ")),
            "--force",
        ));
    }
    if report.unsure > 0 && options.unsure == IfUnsure::Stop {
        refusals.push((
            format!(
                "Kafka cannot tell whether it has had {} event{} of the gap",
                report.unsure,
                if report.unsure == 1 { "" } else { "s" }
            ),
            "--allow-duplicates",
        ));
    }
    let (causes, flags): (Vec<_>, Vec<_>) = refusals.into_iter().unzip();
    match flags.is_empty() {
        true => Ok(()),
        false => Err(report.wraparound_note().into_iter().fold(Error::fatal(causes.join("; and ")), Error::note)
            .note("Nothing was sent, and the slot is as it was. docs/runbook.md says what each flag costs, and when to --assume-delivered.")
            .next(format!("with your other flags, walpost recover {}", flags.join(" ")))),
    }
}
