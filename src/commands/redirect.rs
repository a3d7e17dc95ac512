//! `walpost redirect`.

use std::time::{Duration, Instant};

use clap::{ArgGroup, Args};
use serde_json::{Value, json};

use super::flags::{PipelineFlags, Resolved, topic};
use super::output::print;
use super::signals::exit_on_signal;
use super::text::table;
use crate::kafka::{KafkaConfig, Scanner, absent_topic, blocking};
use crate::model::advice::Step;
use crate::model::error::{Error, Result};
use crate::pipeline::checks;
use crate::pipeline::context::CommandContext;
use crate::pipeline::redirects::{self, Redirects};
use crate::pipeline::schema::Schema;
use crate::postgres::SqlState;

/// The leader reads them all every second.
const MOST_REDIRECTS: usize = 1_000;
/// How long the leader gets to apply a redirect.
const APPLY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
#[command(group = ArgGroup::new("change").args(["to_topic", "remove"]).requires("topic"))]
pub struct Flags {
    /// Redirect the events that name this topic, which must not exist.
    #[arg(long, value_parser = topic, requires = "change")]
    topic: Option<String>,
    /// Send them to this topic, which must exist.
    #[arg(long, value_name = "TOPIC", value_parser = topic)]
    to_topic: Option<String>,
    /// Remove the redirect of --topic.
    ///
    /// Keep a redirect for as long as the outbox has rows that name the topic, because `verify`,
    /// `replay` and `recover` follow it too.
    #[arg(long)]
    remove: bool,
    /// Print the result as JSON.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pipeline: PipelineFlags,
}

pub async fn execute(flags: Flags) -> Result<()> {
    exit_on_signal()?;
    let kafka = flags.to_topic.is_some().then(|| flags.pipeline.kafka.config()).transpose()?;
    let Resolved { database, pipeline, mut redirects, .. } = flags.pipeline.resolve().await?;
    if let Some(topic) = &flags.topic {
        let mut context = CommandContext::open(&database, &pipeline).await?;
        if let Err(lack) = checks::is_upgraded(&context.catalog, &pipeline, "a redirect") {
            return Err(lack.next(Schema::init_as_owner(&mut context.db).await?));
        }
        match flags.to_topic.as_ref().zip(kafka) {
            Some((to, kafka)) => {
                check_against_others(&redirects, topic, to)?;
                let (topic, to) = (topic.clone(), to.clone());
                blocking(move || check_topics(&kafka, &topic, &to)).await?;
            }
            None if redirects.0.contains_key(topic) => {}
            None => {
                return Err(Error::usage(format!("topic {topic:?} has no redirect")).next(list()));
            }
        }
        redirects = change(&mut context, topic, flags.to_topic.as_deref()).await?;
        context.db.close().await;
    }
    let applied = redirects.applied().into_iter();
    print(&match flags.json {
        true => applied
            .map(|(topic, to)| json!({ "topic": topic, "to_topic": to }))
            .collect::<Value>()
            .to_string(),
        false if applied.len() == 0 => "no topic is redirected".into(),
        false => table(
            [["TOPIC", "GOES TO"].map(String::from)].into_iter().chain(applied.map(Into::into)),
        ),
    })
}

fn list() -> Step {
    Step::walpost("redirect").lead_in("to list the redirects")
}

fn check_against_others(Redirects(known): &Redirects, topic: &str, to: &str) -> Result<()> {
    let conflict = known.iter().find(|(other, redirect)| match *other == topic {
        true => redirect.to != to,
        false => *other == to || redirect.to == topic,
    });
    match conflict {
        Some((other, redirect)) => {
            let remove = Step::walpost("redirect --remove").with("--topic", other);
            Err(Error::fatal(format!("topic {other:?} is already redirected to {:?}", redirect.to))
                .next(remove.lead_in("if that was a mistake"))
                .then(Step::again()))
        }
        None if known.len() >= MOST_REDIRECTS && !known.contains_key(topic) => {
            Err(Error::fatal(format!("a pipeline can have at most {MOST_REDIRECTS} redirects"))
                .next(list()))
        }
        None => Ok(()),
    }
}

fn check_topics(kafka: &KafkaConfig, topic: &str, to: &str) -> Result<()> {
    let scanner = Scanner::new(kafka)?;
    if let Err(why) = scanner.describe(to)? {
        return Err(
            absent_topic(kafka, to, &why, &scanner.topic_names()?, false).then(Step::again())
        );
    }
    match scanner.describe(topic)? {
        Err(_) => Ok(()),
        Ok(_) => Err(Error::fatal(format!("topic {topic:?} exists, so its events do not wait"))
            .note("A redirect would split each key's events between two topics.")
            .next("if nothing reads that topic, delete it, and then redirect it")),
    }
}

/// Gives the redirects as they are once the change counts.
async fn change(
    context: &mut CommandContext<'_>,
    topic: &str,
    to: Option<&str>,
) -> Result<Redirects> {
    let CommandContext { db, pipeline, .. } = context;
    let deadline = Instant::now() + APPLY_TIMEOUT;
    loop {
        // Writing it again applies it if the leader has gone meanwhile.
        redirects::write(db, &pipeline.slot, topic, to).await.map_err(|error| {
            match error.sql_state() {
                SqlState::INSUFFICIENT_PRIVILEGE => Error::from(error)
                    .next("use the role of walpost run, or the owner of the walpost schema"),
                _ => error.into(),
            }
        })?;
        for _ in 0..30 {
            let redirects = Redirects::read(db, &pipeline.slot).await?;
            match (redirects.0.get(topic), to) {
                (Some(redirect), Some(_)) if !redirect.is_applied => {}
                (None, Some(to)) => return Err(both_are_parked(topic, to)),
                _ => return Ok(redirects),
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        if Instant::now() > deadline {
            return Err(Error::transient(
                "the redirect is stored, but the leader has not applied it yet",
            )
            .next("read the log of walpost run"));
        }
    }
}

fn both_are_parked(topic: &str, to: &str) -> Error {
    Error::fatal(format!(
        "topics {topic:?} and {to:?} both have parked events, whose queues cannot be merged"
    ))
    .next(Step::walpost("parked list"))
    .then(format!("release the parked events of {to:?}"))
    .then(Step::again())
}
