//! `walpost recover`.

use std::time::Duration;

use clap::Args;
use serde_json::json;

use super::advice::forget_recorded_layout;
use super::flags::{PipelineFlags, PolicyFlags, duration};
use super::output::print;
use super::signals::exit_on_signal;
use super::text::table;
use crate::model::advice::{Advice, Step};
use crate::model::error::{Printable, Result};
use crate::model::event::Delivery;
use crate::resend::recover;
use crate::resend::recovery_plan::{
    IfUnsure, LostMessages, RecoveryOptions, RecoveryReport, next_commands,
};

#[derive(Args)]
pub struct Flags {
    /// Show the gap and whether the outbox still holds its rows, and change nothing.
    #[arg(long)]
    dry_run: bool,
    /// If walpost cannot tell whether Kafka has had an event, send it.
    ///
    /// This loses none of those events. Consumers may get one twice, and after later events with
    /// its key. On a compacted topic that can bring back an old state.
    #[arg(long)]
    allow_duplicates: bool,
    /// If walpost cannot tell whether Kafka has had an event, do not send it.
    ///
    /// This causes no duplicates, but an event that Kafka never had is lost.
    #[arg(long, conflicts_with = "allow_duplicates")]
    assume_delivered: bool,
    /// Continue even if the record flags differ from those of the last `walpost run`.
    ///
    /// Events are then looked for in Kafka, and sent, as the given flags say. No record flag is taken
    /// from the last run.
    #[arg(long)]
    other_layout: bool,
    /// Continue even if some rows of the gap may have been deleted from the outbox.
    ///
    /// The events of those rows are lost. A pipeline that reads messages always needs this flag,
    /// because the messages of the gap cannot be sent again.
    #[arg(long)]
    force: bool,
    /// Recover for this delivery mode, if `walpost run` is about to switch to it [default: the mode
    /// of the last run]
    #[arg(long, env = "WALPOST_DELIVERY", value_name = "MODE")]
    delivery: Option<Delivery>,
    /// Wait at most this long for open transactions to end, as creating the new slot requires.
    #[arg(long, env = "WALPOST_LOCK_TIMEOUT", value_name = "TIME", default_value = "10s")]
    #[arg(value_parser = duration::<1>)]
    lock_timeout: Duration,
    /// Print the result as JSON.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    policy: PolicyFlags,
    #[command(flatten)]
    pipeline: PipelineFlags,
}

pub async fn execute(flags: Flags) -> Result<()> {
    exit_on_signal()?;
    let options = RecoveryOptions {
        dry_run: flags.dry_run,
        unsure: match (flags.allow_duplicates, flags.assume_delivered) {
            (true, _) => IfUnsure::Send,
            (_, true) => IfUnsure::LeaveOut,
            _ => IfUnsure::Stop,
        },
        other_layout: flags.other_layout,
        force: flags.force,
        delivery: flags.delivery,
        lock_timeout: flags.lock_timeout,
        rules: flags.policy.rules(),
    };
    let (mut resolved, kafka) = flags.pipeline.resolve_with_kafka().await?;
    resolved.pipeline.tables.check_whole("recover")?;
    if flags.other_layout {
        forget_recorded_layout();
        resolved.record_flags = flags.pipeline.record.alone();
    }
    let outbox = resolved.with_kafka(kafka)?;
    let report = recover::recover(&outbox, &options).await?;
    print(&if flags.json {
        as_json(&report, &options)
    } else {
        as_text(&report, &options, !outbox.pipeline.tables.is_none())
    })
}

fn as_json(report: &RecoveryReport, options: &RecoveryOptions) -> String {
    let json = json!({
        "dry_run": options.dry_run,
        "gap": report.gap,
        "horizon": report.horizon,
        "rows": report.rows,
        "in_kafka": report.in_kafka,
        "given_up": report.given_up,
        "parked": report.parked,
        "sent": report.sent,
        "queued": report.queued,
        "unsure": report.unsure,
        "wrapped": report.wrapped,
        "late": report.late,
        "covered": report.is_covered(),
        "losses": report.losses,
        "lost_messages": report.lost_messages.map(LostMessages::bounds).map(|(since, until)| json!({ "since": since, "until": until })),
        "epoch": report.epoch,
    });
    json.to_string()
}

fn as_text(report: &RecoveryReport, options: &RecoveryOptions, has_table: bool) -> String {
    let Some(gap) = &report.gap else { return "there is no gap".into() };
    let (sent, queued) = if options.dry_run { ("to send", "to queue") } else { ("sent", "queued") };
    let rows = match report.horizon {
        Some(xid) => format!("rows from transaction {xid} on"),
        None => "rows, as no horizon is known".into(),
    };
    let if_any = |count: u64| (count > 0).then_some(count);
    let counts = [
        (rows, Some(report.rows)),
        ("  in Kafka".into(), Some(report.in_kafka)),
        ("  skipped, replaced or dead-lettered".into(), if_any(report.given_up)),
        ("  parked".into(), if_any(report.parked)),
        (format!("  {sent}"), Some(report.sent)),
        (format!("  {queued} among the parked events"), if_any(report.queued)),
        ("that Kafka may have had".into(), if_any(report.unsure)),
        ("that follow later events of their key".into(), if_any(report.late)),
    ];
    let counts =
        table(counts.into_iter().filter_map(|(name, count)| Some([name, count?.to_string()])));
    let coverage = match report.losses.is_empty() {
        true => "the retained rows cover the gap\n".into(),
        false => report
            .losses
            .iter()
            .map(|loss| format!("rows may be gone: {}\n", Printable(loss)))
            .collect::<String>(),
    };
    let next = match report.epoch {
        Some(epoch) => {
            let run = Advice::from(Step::walpost("run"));
            format!("the gap is closed, and epoch {epoch} begins\n{}", run.paragraph())
        }
        None => next_commands(report, options).paragraph(),
    };
    let doubt = report.wraparound_note().filter(|_| options.unsure == IfUnsure::Stop);
    let doubt = doubt.map(|doubt| doubt + "\n").unwrap_or_default();
    let rows = if has_table { format!("{counts}\n{coverage}{doubt}") } else { String::new() };
    let messages = report.lost_messages.map(|window| format!("{window}\n")).unwrap_or_default();
    format!("gap: {}\n{rows}{messages}{next}", Printable(gap))
}
