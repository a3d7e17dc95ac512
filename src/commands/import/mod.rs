//! `walpost import`: turns another relay's configuration into walpost's variables. It connects to nothing.
//!
//! `file` reads the files, and `debezium` translates their properties into an `outcome`, which is then printed.

mod debezium;
mod file;
mod outcome;

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::exit::{Exit, Failure};
use super::output::print;
use super::text::counted;
use crate::model::error::Error;

#[derive(Subcommand)]
pub enum Command {
    /// Print the variables with which walpost sends the same records as a Debezium outbox connector.
    ///
    /// It connects to nothing, and prints no secret. The output is a file of variables, for a shell or
    /// for systemd. Its comments say what has become of each property, and how to cut over. It exits
    /// with code 1 if the records would differ in more ways than docs/migrating.md lists.
    #[command(
        after_help = "Example:\n  walpost import debezium connector.json --worker-config connect.properties > walpost.env"
    )]
    Debezium(Flags),
}

#[derive(Args)]
pub struct Flags {
    /// Read the connector's configuration from this file: JSON, properties, or Strimzi's YAML.
    file: PathBuf,
    /// Read the Connect worker's configuration from this file: properties, or Strimzi's YAML.
    ///
    /// It is needed unless the connector names both of its converters itself.
    #[arg(long, value_name = "FILE")]
    worker_config: Option<PathBuf>,
    /// Print the result as JSON.
    #[arg(long)]
    json: bool,
}

pub fn execute(Command::Debezium(flags): Command) -> Result<(), Failure> {
    let (connector, worker) = file::read_connector(&flags.file)?;
    let worker = flags.worker_config.as_deref().map(file::read_worker).transpose()?.or(worker);
    let outcome = debezium::translate(connector, worker)?;
    print(&if flags.json { outcome.to_json().to_string() } else { outcome.to_text() })?;
    match outcome.unsupported() {
        [] => Ok(()),
        all => {
            let cause = format!(
                "the import is not complete: it has {}",
                counted(all.len() as u64, "unsupported part")
            );
            let error = all.iter().fold(Error::fatal(cause), Error::note);
            Err(Exit::FoundProblems.because(
                error.next("settle each of them before you cut over; see docs/migrating.md"),
            ))
        }
    }
}
