//! `walpost replay`.

use std::num::NonZeroU32;

use clap::Args;
use serde_json::json;

use super::exit::{Exit, Failure};
use super::flags::{PipelineFlags, topic};
use super::output::print;
use super::rows::{RowFlags, in_words};
use super::signals::exit_on_signal;
use super::text::counted;
use crate::model::advice::{Advice, Step};
use crate::model::error::{Error, Printable, Result};
use crate::resend::replay::{self, ReplayOptions, ReplayReport};

#[derive(Args)]
pub struct Flags {
    /// Send every row that the outbox and its detached partitions hold.
    #[arg(long, conflicts_with = "RowFlags")]
    all: bool,
    /// Send only the events that `walpost verify` reports as missing.
    ///
    /// An event is held back if Kafka already has a later event with the same key.
    #[arg(long)]
    missing: bool,
    /// With --missing, also send an event whose key already has later events in Kafka.
    ///
    /// Consumers then get that key's events out of order.
    #[arg(long, requires = "missing")]
    out_of_order: bool,
    /// Print what would be sent, and send nothing.
    #[arg(long)]
    dry_run: bool,
    /// Send every record to this topic instead of its own.
    #[arg(long, value_name = "TOPIC", value_parser = topic)]
    to_topic: Option<String>,
    /// Send at most this many events a second.
    #[arg(long, value_name = "COUNT", value_parser = rate)]
    rate: Option<NonZeroU32>,
    /// Leave out the event with this id.
    ///
    /// You can repeat the flag.
    #[arg(long, value_name = "ID")]
    skip_event: Vec<String>,
    /// Print the result as JSON.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    rows: RowFlags,
    #[command(flatten)]
    pipeline: PipelineFlags,
}

fn rate(text: &str) -> Result<NonZeroU32, &'static str> {
    text.trim()
        .trim_end_matches("/s")
        .parse()
        .map_err(|_| "write a whole number from 1, such as 500")
}

pub async fn execute(flags: Flags) -> Result<(), Failure> {
    exit_on_signal()?;
    let selection = flags.rows.selection();
    if selection.is_everything() && !flags.all && !flags.missing {
        return Err(Error::usage("replay has not been told which rows to send")
            .next(
                "add --event-id, --key, --topic, --since, --until, --where or --missing; or --all",
            )
            .into());
    }
    let options = ReplayOptions {
        only_missing: flags.missing,
        out_of_order: flags.out_of_order,
        dry_run: flags.dry_run,
        to_topic: flags.to_topic,
        rate: flags.rate,
        skip_events: flags.skip_event,
    };
    let report = replay::replay(&flags.pipeline.outbox().await?, &selection, &options).await?;
    print(&if flags.json { as_json(&report, &options) } else { as_text(&report, &options) })?;
    if report.selected == 0 {
        return Err(Exit::DidNotFinish.because(Error::fatal("no retained row was selected")));
    }
    if !options.dry_run {
        check_none_held_back(&report)?;
    }
    Ok(())
}

fn check_none_held_back(report: &ReplayReport) -> Result<()> {
    match *report {
        ReplayReport { overtaken: count @ 1.., .. } => Err(Error::fatal(format!(
            "{} held back: Kafka has later events of the same key",
            counted(count, "missing event")
        ))
        .next(out_of_order())),
        ReplayReport { behind_parked: count @ 1.., .. } => Err(Error::fatal(format!(
            "{} held back, so as not to overtake a parked event",
            counted(count, "event")
        ))
        .next(Step::walpost("parked list"))),
        _ => Ok(()),
    }
}

fn out_of_order() -> Step {
    let command = Step::again().without("--dry-run").flag("--out-of-order");
    command.lead_in("if consumers can take them late")
}

fn as_json(report: &ReplayReport, options: &ReplayOptions) -> String {
    let json = json!({
        "dry_run": options.dry_run,
        "since": report.range.since,
        "until": report.range.until,
        "rows": report.selected,
        "sent": report.sent.values().sum::<u64>(),
        "topics": report.sent,
        "behind_parked": report.behind_parked,
        "overtaken": report.overtaken,
        "given_up": report.given_up,
        "unchecked": report.unchecked,
    });
    json.to_string()
}

fn as_text(report: &ReplayReport, options: &ReplayOptions) -> String {
    let (verb, sent) =
        (if options.dry_run { "would send" } else { "sent" }, report.sent.values().sum());
    let mut lines = vec![format!(
        "{verb} {} of {}{}",
        counted(sent, "event"),
        counted(report.selected, "row"),
        in_words(&report.range)
    )];
    lines.extend(report.sent.iter().map(|(topic, count)| format!("  {count} to {topic}")));
    let others = [
        (report.behind_parked, "held back, as their key is parked"),
        (report.overtaken, "held back, as their key has later events: see --out-of-order"),
        (report.given_up, "left out, as they were skipped, replaced or dead-lettered"),
        (report.unchecked, "left out, as they could not be checked: see walpost verify"),
    ];
    lines.extend(
        others
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("{count} {what}")),
    );
    if options.dry_run && sent > 0 {
        lines.push("beginning with".into());
        lines.extend(report.first.iter().map(|event| format!("  {event}")));
    }
    let text: String = lines.iter().map(|line| format!("{}\n", Printable(line))).collect();
    let next = match (options.dry_run, sent, report.overtaken) {
        (true, 1.., _) => Step::again().without("--dry-run"),
        (true, 0, 1..) => out_of_order(),
        _ => return text,
    };
    text + &Advice::from(next).paragraph()
}
