//! Tells the operator why the stream stopped, and the way on.

use super::Config;
use crate::error::{Class, Error};
use crate::event::{Defect, Delivery, Poison};
use crate::monitor::checks;
use crate::name::Pipeline;
use crate::postgres::{PgError, ServerError};

pub(super) fn halted(Poison { event, defect }: &Poison, config: &Config) -> Error {
    let position = event.position;
    let delivered = match config.delivery {
        Delivery::AtLeastOnce => "Every event before it is in Kafka.",
        Delivery::ExactlyOnce => "Every event before its transaction is in Kafka.",
    };
    // The slot stays before their transaction until all of it is through.
    let skipped = config.skip_events.iter().map(|name| format!(" --skip-event {name}"));
    let unconverted = config.unconverted.iter().map(|commit| format!(" --unconverted {commit}"));
    let again = format!(
        "with your other flags, walpost run{}",
        skipped.chain(unconverted).collect::<String>()
    );
    let (cause, remedy) = match defect {
        Defect::Unconvertible(reason) => {
            return Error::fatal(format!("Postgres cannot convert a published row to UTF-8: {reason}"))
                .note(format!("Its transaction committed at {}. {delivered}", position.commit))
                .note("Unconverted, a key that is not ASCII is another key, and loses its order.")
                .next(format!("to send that transaction's text as it is stored: {again} --unconverted {}", position.commit));
        }
        Defect::ReservedTopic => ("its topic holds walpost's checkpoints".into(), ""),
        Defect::NullTopic(column) => {
            (format!("its topic comes from column {column:?}, which is NULL"), "")
        }
        Defect::IllegalTopic => ("its topic is not a legal name for Kafka".into(), ""),
        Defect::RefusedTopic => (
            "the broker refuses its topic, as it does one that differs from another only in . and _".into(),
            "",
        ),
        Defect::Headers(why) => (format!("its headers cannot be read: {why}"), ""),
        Defect::RowTooLarge(size) => (
            format!("its row is too large to read ({size} bytes)"),
            "raise --max-buffer above that; or, ",
        ),
        Defect::TooLargeForProducer(size) => (
            format!("it is too large for the producer (about {size} bytes)"),
            "raise -X message.max.bytes or queue.buffering.max.kbytes; or, ",
        ),
        Defect::TooLargeForTopic(size) => (
            format!("it is too large for its topic (about {size} bytes)"),
            "raise the topic's max.message.bytes; or, ",
        ),
        Defect::Invalid(reason) if event.key.is_none() && !reason.contains("InvalidTopic") => (
            format!("the broker refuses it, as a compacted topic does without a key: {reason}"),
            "change the topic's cleanup.policy; or, ",
        ),
        Defect::Invalid(reason) => (format!("the broker refuses it: {reason}"), ""),
    };
    Error::new(Class::Poison, format!("halted: {event} cannot be sent: {cause}"))
        .note(format!("Its position is {position}. {delivered}"))
        .note("It and all that follow stay in the slot, which retains WAL meanwhile.")
        .next(format!("{remedy}to go on without it: {again} --skip-event {position}"))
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
