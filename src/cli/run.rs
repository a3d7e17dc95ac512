//! `walpost run`.

use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use clap::builder::BoolishValueParser;

use super::flags::{KafkaFlags, LayoutFlags, PostgresFlags, duration};
use super::on_signal;
use crate::error::Result;
use crate::event::{Delivery, Lsn};
use crate::service::{self, Config, Shutdown};

#[derive(Args)]
pub struct Flags {
    /// What consumers are promised; exactly-once uses Kafka transactions
    #[arg(long, env = "WALPOST_DELIVERY", value_name = "MODE", default_value = "at-least-once")]
    delivery: Delivery,
    /// Exit once all that was committed before the start is confirmed
    #[arg(long, env = "WALPOST_UNTIL_CAUGHT_UP", value_parser = BoolishValueParser::new())]
    until_caught_up: bool,
    /// The most memory for events that Kafka has yet to acknowledge
    #[arg(long, env = "WALPOST_MAX_BUFFER", value_name = "SIZE", default_value = "16MiB")]
    #[arg(value_parser = buffer_size)]
    max_buffer: usize,
    /// How long a stop may take after SIGTERM or SIGINT
    #[arg(long, env = "WALPOST_SHUTDOWN_TIMEOUT", value_name = "TIME", default_value = "10s")]
    #[arg(value_parser = duration::<1>)]
    shutdown_timeout: Duration,
    /// How long Postgres keeps the slot for a leader that has gone silent
    #[arg(long, env = "WALPOST_LEADER_TIMEOUT", value_name = "TIME", default_value = "15s")]
    #[arg(value_parser = leader_timeout)]
    leader_timeout: Duration,
    /// Pass over the event with this id or position, which is then never sent; repeatable
    #[arg(long, value_name = "ID")]
    skip_event: Vec<String>,
    /// Send the transaction with this commit LSN as it is stored, if it cannot be converted to UTF-8
    #[arg(long, value_name = "LSN")]
    unconverted: Vec<Lsn>,
    #[command(flatten)]
    postgres: PostgresFlags,
    #[command(flatten)]
    kafka: KafkaFlags,
    #[command(flatten)]
    layout: LayoutFlags,
}

fn buffer_size(text: &str) -> Result<usize, String> {
    let size =
        text.trim().parse::<ByteSize>().ok().filter(|size| (1_000..=1 << 36).contains(&size.0));
    (size.and_then(|size| size.0.try_into().ok()))
        .ok_or_else(|| "write a size from 1kB to 64GiB, such as 16MiB".into())
}

fn leader_timeout(text: &str) -> Result<Duration, String> {
    let timeout = duration::<1>(text).ok().filter(|timeout| timeout.as_secs() >= 3);
    timeout.ok_or_else(|| "write a time from 3s to 1d".into())
}

pub async fn execute(flags: Flags) -> Result<()> {
    let shutdown = Shutdown::new(flags.shutdown_timeout);
    let requester = shutdown.clone();
    on_signal(move || requester.request())?;
    let config = Config {
        database: flags.postgres.database()?,
        pipeline: flags.postgres.pipeline(),
        layout: flags.layout.layout(),
        kafka: flags.kafka.config()?,
        max_buffer: flags.max_buffer,
        until_caught_up: flags.until_caught_up,
        skip_events: flags.skip_event,
        unconverted: flags.unconverted,
        delivery: flags.delivery,
        leader_timeout: flags.leader_timeout,
    };
    service::run(&config, &shutdown).await
}
