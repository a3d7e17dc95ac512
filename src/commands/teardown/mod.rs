//! `walpost teardown`.

mod steps;

use clap::Args;
use serde_json::{Map, Value, json};
use tracing::warn;

use self::steps::{Fate, Options};
use super::flags::PostgresFlags;
use super::output::print;
use super::signals::exit_on_signal;
use crate::model::error::{Printable, Result};

#[derive(Args)]
pub struct Flags {
    /// Go on though events are undelivered or parked
    #[arg(long)]
    force: bool,
    /// Remove only the pipeline record, and leave the slot and the publication to another reader
    #[arg(long)]
    keep_slot: bool,
    /// Report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    postgres: PostgresFlags,
}

pub async fn execute(flags: Flags) -> Result<()> {
    exit_on_signal()?;
    let pipeline = flags.postgres.pipeline();
    let options = Options { force: flags.force, keeps_slot: flags.keep_slot };
    let report = steps::teardown(&flags.postgres.database()?, &pipeline, options).await?;
    report.objections.iter().for_each(|objection| warn!("forced, though {objection}"));
    let objects = [
        ("slot", pipeline.slot.as_str(), report.slot),
        ("publication", &pipeline.publication.text, report.publication),
        ("record", "walpost.pipelines", report.record),
    ];
    let as_json = |(kind, name, fate): &(&str, &str, Fate)| {
        ((*kind).to_owned(), json!({ "name": name, "dropped": matches!(fate, Fate::Dropped) }))
    };
    let as_text = |(kind, name, fate): &(&str, &str, Fate)| match fate {
        Fate::Dropped if *kind == "record" => format!("dropped the record in {name}\n"),
        Fate::Dropped => format!("dropped {kind} {}\n", Printable(name)),
        Fate::Absent => format!("found no {kind}\n"),
        Fate::Kept(why) => format!("kept {kind} {}: {why}\n", Printable(name)),
    };
    print(&match flags.json {
        true => Value::Object(objects.iter().map(as_json).collect::<Map<_, _>>()).to_string(),
        false => objects.iter().map(as_text).collect(),
    })
}
