//! Tells the operator why the stream stopped, and the way on.

use super::config::Config;
use crate::model::error::{Class, Error};
use crate::model::event::{Delivery, Label, Poison, Position};
use crate::model::name::Pipeline;
use crate::model::poison::{Defect, Policy, RefusedPart};
use crate::pipeline::{checks, gap};
use crate::postgres::{PgError, ServerError};

pub(super) fn halted(Poison { event, defect }: &Poison, config: &Config) -> Error {
    let position = event.position;
    let bound = match config.delivery {
        Delivery::AtLeastOnce => "it",
        Delivery::ExactlyOnce => "its transaction",
    };
    let others = match config.rules.policy {
        Policy::Halt => "",
        _ => ", unless it was parked or given up",
    };
    let delivered = format!("Every event before {bound} is in Kafka{others}.");
    // The earlier flags are repeated, since their events stream again until their whole transaction is
    // delivered.
    let skipped = config.rules.skip_events.iter().map(|name| format!(" --skip-event {name}"));
    let unconverted = config.unconverted.iter().map(|commit| format!(" --unconverted {commit}"));
    let again = format!(
        "with your other flags, walpost run{}",
        skipped.chain(unconverted).collect::<String>()
    );
    if let Defect::Unconvertible(reason) = defect {
        return Error::fatal(format!("Postgres cannot convert a published row to UTF-8: {reason}"))
            .note(format!("Its transaction committed at {}. {delivered}", position.commit))
            .note("Unconverted, a key that is not ASCII is another key, and loses its order.")
            .next(format!(
                "to send that transaction's text as it is stored: {again} --unconverted {}",
                position.commit
            ));
    }
    let remedy = remedy(defect, event).map(|remedy| format!("{remedy}; or, ")).unwrap_or_default();
    Error::new(Class::Poison, format!("halted: {event} cannot be sent: {defect}"))
        .note(format!("Its position is {position}. {delivered}"))
        .note("It and all that follow stay in the slot, which retains WAL meanwhile.")
        .note("docs/poison-events.md lists the other options.")
        .next(format!("{remedy}to go on without it: {again} --skip-event {position}"))
}

fn remedy(defect: &Defect, event: &Label) -> Option<&'static str> {
    Some(match defect {
        Defect::RowTooLarge(_) | Defect::RowUnreadable(_) => "raise --max-buffer above that",
        Defect::TooLargeForProducer(_) => "raise -X message.max.bytes",
        Defect::TooLargeForTopic(_) => "raise the topic's max.message.bytes",
        Defect::NoSuchPartition(_) => "give the topic more partitions",
        Defect::Invalid(refusal) if refusal.part == RefusedPart::Timestamp => {
            "raise the topic's message.timestamp.before.max.ms or message.timestamp.after.max.ms"
        }
        Defect::Invalid(refusal) if refusal.part == RefusedPart::Other && event.key.is_none() => {
            "if the topic is compacted, and so needs keys, change its cleanup.policy"
        }
        Defect::DeadLetter(defect) if **defect == Defect::OwnTopic => {
            "name another --dead-letter-topic"
        }
        Defect::DeadLetter(_) => "let the --dead-letter-topic take it, or use --on-poison park",
        Defect::TooManyParkedKeys(_) => {
            "raise --max-parked-keys, or release keys with walpost parked"
        }
        Defect::TooLargeToPark(_) => "drain its key with walpost parked, and let its topic take it",
        _ => return None,
    })
}

pub(super) fn undescribed(position: Position) -> Error {
    Error::fatal(format!("Postgres sent the outbox's row at {position} without naming its columns"))
        .note(
            "Postgres 14 does so in a transaction that was open while the publication was altered.",
        )
        .next(gap::RECOVER)
        .into_gap()
}

pub(super) fn published_as_another(position: Position, Pipeline { table, .. }: &Pipeline) -> Error {
    gap::suspected(format!(
        "at {}, rows of {table} were published as those of a table that it was a partition of",
        position.commit
    ))
    .into_gap()
}

pub(super) fn stream_error(error: PgError, pipeline: &Pipeline) -> Error {
    match error.code() {
        "42704" if error.to_string().contains(&pipeline.publication.text) => {
            checks::publication_after_slot(pipeline)
        }
        _ => error.into(),
    }
}

/// Postgres 18 skips the rows of a publication that did not exist yet, with only a warning.
pub(super) fn stream_notice(notice: &ServerError, pipeline: &Pipeline) -> Option<Error> {
    (notice.code == "55000" && notice.message.contains(&pipeline.publication.text))
        .then(|| checks::publication_after_slot(pipeline))
}
