//! `walpost init`.

use std::time::Duration;

use clap::Args;
use clap::builder::BoolishValueParser;
use serde_json::{Map, Value, json};

use super::flags::{PostgresFlags, duration, duration_or_never};
use super::{on_signal, print};
use crate::error::{Error, Printable, Result};
use crate::name::Name;
use crate::setup::{self, DropAfter, Object, PayloadType, Plan, Script};

#[derive(Args)]
pub struct Flags {
    /// Print the SQL, for a migration tool, and connect to nothing
    #[arg(long, conflicts_with = "json")]
    print_sql: bool,
    /// Make this role if it is missing, and grant it what run needs
    #[arg(long, value_name = "NAME")]
    role: Option<Name>,
    /// Make a plain table, which needs no pg_partman
    #[arg(long, env = "WALPOST_NO_PARTITIONS", value_parser = BoolishValueParser::new())]
    no_partitions: bool,
    /// How old a partition is when it is detached [default: 3d, or as it was set]
    #[arg(long, env = "WALPOST_DETACH_AFTER", value_name = "AGE")]
    #[arg(value_parser = duration::<36_500>)]
    detach_after: Option<Duration>,
    /// How old it is when it is dropped, once its rows are delivered [default: never, or as it was set]
    #[arg(long, env = "WALPOST_DROP_AFTER", value_name = "AGE", value_parser = drop_after)]
    drop_after: Option<DropAfter>,
    /// The type of the payload column; json keeps the bytes as they were written
    #[arg(long, env = "WALPOST_PAYLOAD_TYPE", value_name = "TYPE", default_value = "json")]
    payload_type: PayloadType,
    /// Do not make the slot a failover slot, which it is by default on Postgres 17 and later
    #[arg(long, env = "WALPOST_NO_FAILOVER", value_parser = BoolishValueParser::new())]
    no_failover: bool,
    /// How long to wait for another transaction
    #[arg(long, env = "WALPOST_LOCK_TIMEOUT", value_name = "TIME", default_value = "10s")]
    #[arg(value_parser = duration::<1>)]
    lock_timeout: Duration,
    /// Report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    postgres: PostgresFlags,
}

fn drop_after(text: &str) -> Result<DropAfter, String> {
    Ok(duration_or_never::<36_500>(text)?.map_or(DropAfter::Never, DropAfter::Age))
}

pub async fn execute(flags: Flags) -> Result<()> {
    let plan = Plan {
        pipeline: flags.postgres.pipeline(),
        payload_type: flags.payload_type,
        is_partitioned: !flags.no_partitions,
        detach_after: flags.detach_after,
        drop_after: flags.drop_after,
        lock_timeout: flags.lock_timeout,
        failover: !flags.no_failover,
        role: flags.role,
    };
    if flags.print_sql {
        return print(&Script::new(&plan)?.text());
    }
    let database = flags.postgres.database()?;
    let (interrupt, interrupted) = tokio::sync::oneshot::channel::<()>();
    on_signal(move || drop(interrupt))?;
    let objects = tokio::select! {
        objects = setup::init(&database, &plan) => objects?,
        _ = interrupted => return Err(Error::transient("interrupted").next("walpost init, to finish")),
    };
    print(&if flags.json { as_json(&objects) } else { as_text(&objects) })
}

fn as_json(objects: &[Object]) -> String {
    let member = |o: &Object| (o.kind.to_owned(), json!({ "name": o.name, "created": o.created }));
    Value::Object(objects.iter().map(member).collect::<Map<_, _>>()).to_string()
}

fn as_text(objects: &[Object]) -> String {
    let line = |Object { kind, name, created }: &Object| {
        format!("{} {kind} {}\n", if *created { "created" } else { "found  " }, Printable(name))
    };
    objects.iter().map(line).collect()
}
