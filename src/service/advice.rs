//! Tells the operator why the stream stopped, and the way on.

use crate::error::{Class, Error};
use crate::event::{Defect, Poison};
use crate::monitor::checks;
use crate::name::Pipeline;
use crate::postgres::{PgError, ServerError};

pub(super) fn halted(Poison { event, defect }: &Poison) -> Error {
    let (cause, remedy) = match defect {
        Defect::NullTopic(column) => {
            (format!("its topic comes from column {column:?}, which is NULL"), "")
        }
        Defect::IllegalTopic => ("its topic is not a legal name for Kafka".into(), ""),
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
        Defect::Invalid(reason) if event.key.is_none() => (
            format!("the broker refuses it, as a compacted topic does without a key: {reason}"),
            "change the topic's cleanup.policy; or, ",
        ),
        Defect::Invalid(reason) => (format!("the broker refuses it: {reason}"), ""),
    };
    let position = event.position;
    Error::new(Class::Poison, format!("halted: {event} cannot be sent: {cause}"))
        .note(format!("Its position is {position}. Every event before it is in Kafka."))
        .note("It and all that follow stay in the slot, which retains WAL meanwhile.")
        .next(format!("{remedy}to go on without it: walpost run --skip-event {position}"))
}

pub(super) fn stream_error(error: PgError, pipeline: &Pipeline) -> Error {
    match error.code() {
        "42704" if error.to_string().contains(&pipeline.publication.text) => {
            checks::publication_after_slot(pipeline)
        }
        "22P05" | "22021" => Error::from(error)
            .note("A published row holds bytes that Postgres cannot convert to UTF-8.")
            .next("see \"Bytes that cannot be converted\" in docs/operating.md"),
        _ => error.into(),
    }
}

/// Postgres 18 skips the rows of a publication that did not exist yet, with only a warning.
pub(super) fn stream_notice(notice: &ServerError, pipeline: &Pipeline) -> Option<Error> {
    (notice.code == "55000" && notice.message.contains(&pipeline.publication.text))
        .then(|| checks::publication_after_slot(pipeline))
}
