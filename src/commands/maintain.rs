//! `walpost maintain`.

use clap::Args;
use serde_json::{Value, json};

use super::flags::PostgresFlags;
use super::{exit_on_signal, print};
use crate::model::error::{Error, Printable, Result};
use crate::pipeline::context::CommandContext;
use crate::pipeline::gap;
use crate::pipeline::retention::{self, Step};

#[derive(Args)]
pub struct Flags {
    /// Report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    postgres: PostgresFlags,
}

pub async fn execute(flags: Flags) -> Result<()> {
    exit_on_signal()?;
    let (database, pipeline) = (flags.postgres.database()?, flags.postgres.pipeline());
    let mut context = CommandContext::connect(&database, &pipeline).await?;
    let table = context.table()?.sql_name.clone();
    let steps = match context.has_schema(3) {
        true => retention::maintain(&mut context.db, &pipeline.table).await?,
        false => {
            let detail = format!("{table} is left alone, as init did not partition it");
            vec![Step { action: "unmanaged".into(), detail }]
        }
    };
    context.db.close().await;
    let as_json = |Step { action, detail }: &Step| json!({ "action": action, "detail": detail });
    let as_text = |Step { action, detail }: &Step| format!("{action}: {}\n", Printable(detail));
    print(&match flags.json {
        true => steps.iter().map(as_json).collect::<Value>().to_string(),
        false if steps.is_empty() => "nothing to do".into(),
        false => steps.iter().filter(|step| !step.is_put_off()).map(as_text).collect(),
    })?;
    match steps.iter().find(|step| step.is_put_off()) {
        Some(busy) if busy.is_busy() => Err(Error::transient(&busy.detail).next("try again later")),
        Some(held) if held.detail.contains("no slot is recorded") => {
            Err(Error::fatal(&held.detail).next("walpost init"))
        }
        Some(held) => Err(Error::fatal(&held.detail).next(gap::RECOVER)),
        None => Ok(()),
    }
}
