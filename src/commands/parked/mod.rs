//! `walpost parked`.

mod list;
mod render;

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use nix::unistd::{Uid, User};
use postgres_protocol::escape::escape_identifier;
use tracing::warn;

use self::list::QueueList;
use super::flags::{PipelineFlags, Resolved};
use super::output::{failed, print};
use crate::model::advice::{Advice, Step};
use crate::model::error::{Error, Result};
use crate::model::name::SlotName;
use crate::model::poison::UnsendablePart;
use crate::parking::event::{MAX_PARKED_BYTES, ParkedEvent};
use crate::parking::store::operator::{self, Decision, ParkedQueue, Target};
use crate::pipeline::{checks, state};
use crate::postgres::{Connection, SqlState, catalog, connect};

#[derive(Subcommand)]
pub enum Command {
    /// List each blocked key, with the cause, the age and the number of waiting events.
    #[command(after_help = "Example:\n  walpost parked list")]
    List(CommonFlags),
    /// Print one parked event, with its headers and payload.
    #[command(after_help = "Example:\n  walpost parked show --event-id ID")]
    Show {
        /// Select the event with this id or position.
        #[arg(long, value_name = "ID")]
        event_id: String,
        /// Print only the payload, byte for byte.
        #[arg(long, conflicts_with = "json")]
        payload: bool,
        #[command(flatten)]
        common: CommonFlags,
    },
    /// Send a blocking event again, and then the events behind it.
    ///
    /// Remove the cause first, for example by raising the topic's size limit. If the event fails
    /// again, it blocks its key again.
    #[command(after_help = "Example:\n  walpost parked retry --all")]
    Retry {
        #[command(flatten)]
        target_flags: TargetFlags,
        /// Select every blocked key and topic.
        #[arg(long, group = "TargetFlags")]
        all: bool,
        #[command(flatten)]
        common: CommonFlags,
    },
    /// Discard an event, and send the events behind it.
    ///
    /// Consumers never get the skipped event.
    #[command(after_help = "Example:\n  walpost parked skip --event-id ID")]
    Skip(DecisionFlags),
    /// Send an event to the dead-letter topic, and send the events behind it as usual.
    ///
    /// The topic is the --dead-letter-topic of `walpost run`. Consumers of the event's own topic
    /// never get it.
    #[command(after_help = "Example:\n  walpost parked dead-letter --topic orders")]
    DeadLetter(DecisionFlags),
    /// Send an event with a new payload, and then the events behind it.
    ///
    /// The event keeps its place in its key's order, and gets the header "walpost-replaced".
    #[command(
        after_help = "Example:\n  walpost parked replace --event-id ID --payload-file event.json"
    )]
    Replace {
        /// Select the event with this id or position.
        #[arg(long, value_name = "ID")]
        event_id: String,
        /// Read the new payload from this file, byte for byte.
        #[arg(long, value_name = "FILE")]
        payload_file: PathBuf,
        #[command(flatten)]
        common: CommonFlags,
    },
}

#[derive(Args)]
pub struct DecisionFlags {
    #[command(flatten)]
    target_flags: TargetFlags,
    #[command(flatten)]
    common: CommonFlags,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct TargetFlags {
    /// Select the event with this id or position.
    #[arg(long, value_name = "ID")]
    event_id: Option<String>,
    /// Select the parked events of this topic.
    #[arg(long)]
    topic: Option<String>,
}

#[derive(Args)]
pub struct CommonFlags {
    /// Print the result as JSON.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pipeline: PipelineFlags,
}

pub async fn execute(command: Command) -> Result<()> {
    let (decision, target_flags, common) = match command {
        Command::List(common) => return OperatorSession::open(&common).await?.list().await,
        Command::Show { event_id, payload, common } => {
            return OperatorSession::open(&common).await?.show(&event_id, payload).await;
        }
        Command::Retry { target_flags, common, .. } => (Decision::Retry, target_flags, common),
        Command::Skip(DecisionFlags { target_flags, common }) => {
            (Decision::Skip, target_flags, common)
        }
        Command::DeadLetter(DecisionFlags { target_flags, common }) => {
            (Decision::DeadLetter, target_flags, common)
        }
        Command::Replace { event_id, payload_file, common } => {
            let target_flags = TargetFlags { event_id: Some(event_id), topic: None };
            (Decision::Replace(read_payload(&payload_file)?), target_flags, common)
        }
    };
    OperatorSession::open(&common).await?.decide(&decision, target_flags).await
}

fn read_payload(path: &Path) -> Result<Vec<u8>> {
    let unreadable = |why: String| Error::usage(format!("cannot read {}: {why}", path.display()));
    let mut payload = Vec::new();
    let read = File::open(path)
        .and_then(|file| file.take(MAX_PARKED_BYTES as u64 + 1).read_to_end(&mut payload));
    match read.map_err(|error| unreadable(error.to_string()))? > MAX_PARKED_BYTES {
        true => Err(unreadable(format!("it is larger than {} MiB", MAX_PARKED_BYTES >> 20))),
        false => Ok(payload),
    }
}

/// A connection whose role may read the parked events of `slot`.
struct OperatorSession {
    db: Connection,
    slot: SlotName,
    schema_version: u32,
    json: bool,
}

impl OperatorSession {
    async fn open(CommonFlags { json, pipeline }: &CommonFlags) -> Result<Self> {
        let Resolved { database, pipeline, .. } = pipeline.resolve().await?;
        let slot = pipeline.slot;
        let mut db = connect(&database).await?;
        let version = state::schema_version(&mut db).await?;
        checks::schema(version)?;
        let known = match version {
            Some(_) => operator::may_read(&mut db, &slot).await?,
            None => None,
        };
        match known {
            None => Err(Error::fatal(format!(
                "slot \"{slot}\" has no place for parked events in this database"
            ))
            .next("check --database-url and --slot")
            .or(Step::walpost("init").lead_in("to make that place"))),
            Some(false) => Err(forbidden(&database.user)),
            Some(true) => {
                Ok(Self { db, slot, schema_version: version.unwrap_or_default(), json: *json })
            }
        }
    }

    async fn list(mut self) -> Result<()> {
        let mut list = QueueList::new(self.json);
        let add = |queue| list.add(&queue);
        operator::for_each_queue(&mut self.db, &self.slot, self.schema_version, None, add).await?;
        self.db.close().await;
        list.print()
    }

    async fn show(mut self, name: &str, only_payload: bool) -> Result<()> {
        let (parked, queue) = self.find(name, true).await?;
        self.db.close().await;
        match parked.event.get(&parked.event.payload) {
            // Escapes can make the JSON six times as long as the payload, so it is never held whole.
            _ if self.json => {
                let mut out = BufWriter::new(io::stdout().lock());
                let written =
                    serde_json::to_writer(&mut out, &render::event_as_json(&parked, &queue));
                written.map_err(io::Error::from).and(writeln!(out)).and(out.flush()).map_err(failed)
            }
            _ if !only_payload => print(&render::event(&parked, &queue)),
            Some(payload) => {
                io::stdout().write_all(payload).and(io::stdout().flush()).map_err(failed)
            }
            None => {
                Err(Error::fatal(format!("{} is parked with no payload", parked.event.label()))
                    .note("It is a tombstone, or its row was too large to read."))
            }
        }
    }

    async fn find(&mut self, name: &str, with_payload: bool) -> Result<(ParkedEvent, ParkedQueue)> {
        let unknown = || {
            Error::usage(format!(
                "no parked event of slot \"{}\" has the id or position {name:?}",
                self.slot
            ))
            .next(list_them())
        };
        let position = match &operator::positions_of(&mut self.db, &self.slot, name).await?[..] {
            [] => return Err(unknown()),
            &[position] => position,
            several => {
                let positions: Vec<_> = several.iter().map(ToString::to_string).collect();
                let meaning = format!("one of their positions: {}", positions.join(", "));
                return Err(Error::usage(format!("several parked events have the id {name:?}"))
                    .next(Step::again().with_variable("--event-id", "POSITION", meaning)));
            }
        };
        let (db, slot, version) = (&mut self.db, &self.slot, self.schema_version);
        let parked = operator::event(db, slot, version, position, with_payload).await?;
        let (parked, mut queue) = (parked.ok_or_else(unknown)?, None);
        let keep = |found| -> Result<()> {
            queue = Some(found);
            Ok(())
        };
        operator::for_each_queue(db, slot, version, Some(parked.queue), keep).await?;
        Ok((parked, queue.ok_or_else(unknown)?))
    }

    async fn decide(mut self, decision: &Decision, target_flags: TargetFlags) -> Result<()> {
        let found = match &target_flags.event_id {
            Some(name) => Some(self.find(name, false).await?),
            None => None,
        };
        let target = match (&found, &target_flags.topic) {
            (Some((parked, _)), _) => Target::Event(parked.event.position),
            (None, Some(topic)) => Target::Topic(topic),
            (None, None) => Target::All,
        };
        let operator = User::from_uid(Uid::current()).ok().flatten().map(|user| user.name);
        let decided =
            operator::decide(&mut self.db, &self.slot, decision, &target, operator.as_deref())
                .await;
        let events = match decided {
            Err(error) if error.sql_state() == SqlState::INSUFFICIENT_PRIVILEGE => {
                return Err(forbidden(&catalog::current_role(&mut self.db).await?));
            }
            decided => decided?,
        };
        match (events, &found, &target_flags.topic) {
            (0, Some((parked, queue)), _) => return Err(refusal(decision, parked, queue)),
            // Whoever creates a topic and then retries it may find that the leader was quicker.
            (0, _, Some(topic))
                if matches!(decision, Decision::Retry)
                    && operator::was_retried(&mut self.db, &self.slot, topic).await? => {}
            (0, _, Some(topic)) => {
                return Err(Error::usage(format!(
                    "topic {topic:?} has no parked event to {decision}"
                ))
                .note("That leaves out what is released already, and for retry what can never be sent.")
                .next(list_them()));
            }
            _ => {}
        }
        let blocked = operator::count_stuck_queues(&mut self.db, &self.slot).await?;
        if catalog::slot(&mut self.db, &self.slot).await?.is_none_or(|slot| slot.holder.is_none()) {
            warn!("no walpost run holds slot \"{}\"; the next one acts on this", self.slot);
        }
        self.db.close().await;
        print(&render::decision(decision, events, blocked, self.json))
    }
}

fn list_them() -> Step {
    Step::walpost("parked list")
}

fn forbidden(role: &str) -> Error {
    let quoted = escape_identifier(role);
    let grants = format!(
        "GRANT SELECT ON walpost.parked, walpost.actions, walpost.outcomes TO {quoted}; \
         GRANT EXECUTE ON FUNCTION walpost.decide TO {quoted}"
    );
    Error::fatal(format!("role {role:?} may not work with parked events"))
        .next(Step::sql(grants).lead_in("as the owner of the walpost schema"))
}

/// Explains why a decision did not apply to an event.
fn refusal(decision: &Decision, parked: &ParkedEvent, queue: &ParkedQueue) -> Error {
    let (event, position) = (parked.event.label(), parked.event.position);
    let dead_letter = Step::walpost("parked dead-letter").with("--event-id", position);
    let others = Advice::from(dead_letter.lead_in("to send it to the dead-letter topic"))
        .or(Step::walpost("parked skip").with("--event-id", position).lead_in("to discard it"));
    let (why, next) = match (parked.unsendable, decision) {
        _ if !queue.is_stuck || position < queue.event.position => {
            ("it is released already".into(), list_them().into())
        }
        (Some(UnsendablePart::Topic), _) => (
            format!(
                "it lacks a usable topic or key: {}",
                parked.cause.as_deref().unwrap_or_default()
            ),
            others,
        ),
        (Some(_), Decision::Retry) => (
            format!(
                "as it is stored it can never be sent: {}",
                parked.cause.as_deref().unwrap_or_default()
            ),
            others.or(Step::walpost("parked replace")
                .with("--event-id", position)
                .with_variable("--payload-file", "PAYLOAD", "a file with the new payload")
                .lead_in("to send it with another payload")),
        ),
        _ if position > queue.event.position => (
            format!("it waits behind {}", queue.event),
            Step::walpost("parked show").with("--event-id", queue.event.position).into(),
        ),
        _ => ("it has just been released".into(), list_them().into()),
    };
    Error::fatal(format!("cannot {decision} {event}: {why}")).next(next)
}
