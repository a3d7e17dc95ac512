//! Logs and the final error, on stderr.

use std::fmt::Debug;
use std::io::{self, IsTerminal, Write};

use clap::{Args, ValueEnum};
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::format::{Writer, debug_fn};

use crate::model::advice::Advice;
use crate::model::error::{Error, Printable};

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Logs")]
pub struct LogFlags {
    /// Write logs to stderr in this format.
    #[arg(
        long,
        env = "WALPOST_LOG_FORMAT",
        global = true,
        value_name = "FORMAT",
        default_value = "text"
    )]
    log_format: Format,
    /// Log at this level and above: error, warn, info or debug.
    ///
    /// The debug level includes librdkafka's own logs.
    #[arg(
        long,
        env = "WALPOST_LOG_LEVEL",
        global = true,
        value_name = "LEVEL",
        default_value = "info"
    )]
    log_level: LevelFilter,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl LogFlags {
    pub fn install(self) {
        let logs = tracing_subscriber::fmt()
            .with_writer(io::stderr)
            .log_internal_errors(false)
            .with_max_level(self.log_level.max(LevelFilter::ERROR))
            .with_target(false);
        match self.log_format {
            Format::Json => logs.json().flatten_event(true).init(),
            Format::Text => logs
                .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
                .fmt_fields(debug_fn(write_field))
                .init(),
        }
    }

    pub fn report(self, error: &Error) {
        match self.log_format {
            Format::Json => {
                let detail = Some(error.details().join(" ")).filter(|notes| !notes.is_empty());
                let next = error.next.as_ref().map(Advice::text);
                tracing::error!(detail, next, "{}", error.cause);
            }
            // If stderr is closed, the exit code still reports the failure.
            Format::Text => drop(writeln!(io::stderr(), "error: {error}")),
        }
    }
}

/// A warning's advice is laid out as an error's is, so that a command in it can be copied.
fn write_field(writer: &mut Writer<'_>, field: &Field, value: &dyn Debug) -> std::fmt::Result {
    let text = format!("{value:?}");
    match field.name() {
        "message" => write!(writer, "{}", Printable(&text)),
        "detail" => write!(writer, "\n  {}", Printable(&text)),
        "next" => {
            let steps = format!("Next: {text}");
            steps.lines().try_for_each(|step| write!(writer, "\n  {}", Printable(step)))
        }
        name => write!(writer, " {name}={}", Printable(&text)),
    }
}
