//! The command line: flags in, results and exit codes out.

pub mod demo;
mod doctor;
mod exit;
mod flags;
mod init;
mod layout;
mod logging;
mod maintain;
mod output;
mod parked;
mod recover;
#[cfg(test)]
mod reference;
mod replay;
mod rows;
mod run;
mod signals;
mod status;
mod teardown;
mod text;
mod verify;

use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue};
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use self::exit::{Exit, Failure};
use self::logging::LogFlags;
use self::output::{failed, print};

/// Streams a Postgres transactional outbox to Kafka, in commit order.
#[derive(Parser)]
#[command(version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    log: LogFlags,
}

#[derive(Subcommand)]
enum Command {
    /// Create what is missing of the outbox table, its partitions, the publication and the slot
    #[command(
        after_help = "Example:\n  walpost init --database-url postgres://app@localhost/shop\n  walpost init --layout debezium --brokers localhost:9092 --backfill"
    )]
    Init(Box<init::command::Flags>),
    /// Stream the outbox's inserts to Kafka
    #[command(
        after_help = "Example:\n  walpost run --database-url postgres://app@localhost/shop --brokers localhost:9092"
    )]
    Run(Box<run::Flags>),
    /// Show the slot's lag, the retained WAL and what is waiting, from Postgres alone
    #[command(after_help = "Example:\n  walpost status --max-lag 64MB")]
    Status(status::Flags),
    /// Check the whole set-up, with a fix for each finding
    #[command(
        after_help = "Example:\n  walpost doctor --brokers localhost:9092\n  walpost doctor --layout debezium --sample 3"
    )]
    Doctor(Box<doctor::command::Flags>),
    /// List parked events, and decide what becomes of them
    #[command(
        subcommand,
        after_help = "Example:\n  walpost parked list\n  walpost parked retry --event-id ID"
    )]
    Parked(parked::Command),
    /// Compare the outbox's rows with what Kafka has
    #[command(after_help = "Example:\n  walpost verify --brokers localhost:9092 --since 6h")]
    Verify(Box<verify::Flags>),
    /// Send retained rows again
    #[command(
        after_help = "Example:\n  walpost replay --brokers localhost:9092 --key order-7 --dry-run"
    )]
    Replay(Box<replay::Flags>),
    /// Close a gap: a lost slot, a changed publication, a forked history
    #[command(after_help = "Example:\n  walpost recover --brokers localhost:9092 --dry-run")]
    Recover(Box<recover::Flags>),
    /// Make, detach and drop the outbox's partitions, once
    #[command(
        after_help = "Example:\n  walpost maintain --database-url postgres://app@localhost/shop"
    )]
    Maintain(maintain::Flags),
    /// Drop the slot and the publication, once every event is delivered
    #[command(
        after_help = "Example:\n  walpost teardown --database-url postgres://app@localhost/shop"
    )]
    Teardown(teardown::Flags),
    /// Show a pipeline at work, on a throwaway Postgres and a built-in mock broker
    #[command(after_help = "Example:\n  walpost demo --keep")]
    Demo(demo::command::Flags),
    /// Print a shell's completions
    #[command(after_help = "Example:\n  walpost completions bash > /etc/bash_completion.d/walpost")]
    Completions {
        /// The shell
        shell: Shell,
    },
}

pub fn main() -> ExitCode {
    let Cli { command, log } =
        Cli::try_parse().unwrap_or_else(|error| without_secrets(error).exit());
    log.install();
    // Left to librdkafka, OpenSSL would free its state at exit, under threads that still use it.
    openssl::init();
    // A panic has printed its own message; it must still exit with one of the documented codes.
    let result = std::panic::catch_unwind(move || execute(command));
    match result {
        Ok(Ok(())) => ExitCode::SUCCESS,
        Ok(Err(Failure { exit, error })) => {
            log.report(&error);
            ExitCode::from(exit as u8)
        }
        Err(_) => ExitCode::from(Exit::DidNotFinish as u8),
    }
}

fn execute(command: Command) -> Result<(), Failure> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed)?;
    let result = runtime.block_on(async {
        match command {
            Command::Init(flags) => init::command::execute(*flags).await?,
            Command::Run(flags) => run::execute(*flags).await?,
            Command::Parked(command) => parked::execute(command).await?,
            Command::Verify(flags) => verify::execute(*flags).await?,
            Command::Replay(flags) => replay::execute(*flags).await?,
            Command::Recover(flags) => recover::execute(*flags).await?,
            Command::Maintain(flags) => maintain::execute(flags).await?,
            Command::Teardown(flags) => teardown::execute(flags).await?,
            Command::Status(flags) => status::execute(flags).await?,
            Command::Doctor(flags) => doctor::command::execute(*flags).await?,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "walpost", &mut script);
                print(&String::from_utf8_lossy(&script))?
            }
            Command::Demo(flags) => demo::command::execute(flags).await?,
        }
        Ok(())
    });
    // A look-up of a name or a topic may still be blocked, and nobody needs its answer.
    runtime.shutdown_background();
    result
}

/// clap repeats an argument that it does not expect, and that may be a URL with its password.
fn without_secrets(mut error: clap::Error) -> clap::Error {
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidSubcommand, ContextKind::InvalidValue]
    {
        let Some(ContextValue::String(text)) = error.get(kind) else { continue };
        let is_flag = kind == ContextKind::InvalidArg && text.starts_with('-');
        let is_stray = kind == ContextKind::InvalidArg && !is_flag;
        if is_stray || (!is_flag && (text.contains("://") || text.contains("password"))) {
            error.insert(kind, ContextValue::String("…".into()));
            error.remove(ContextKind::Suggested);
        }
    }
    error
}
