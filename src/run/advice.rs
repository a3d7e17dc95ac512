//! Tells the operator why the stream has halted or waits at an event, and the way on.

use super::config::Config;
use crate::kafka::{redirect, tools};
use crate::model::advice::{Advice, Step};
use crate::model::error::{Class, Error};
use crate::model::event::{Delivery, Label, Poison, Position};
use crate::model::health::{Awaited, Trouble};
use crate::model::poison::{Defect, MOST_PARKED_KEYS, Policy, RefusedPart};
use crate::relay::sender::LoneRecord;

/// librdkafka accepts no higher `message.max.bytes`.
const MOST_MESSAGE_BYTES: usize = 1_000_000_000;
const RAISE_REQUEST_LIMIT: &str =
    "raise socket.request.max.bytes on every broker, and restart the brokers";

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
    // The advice keeps any earlier --skip-event and --unconverted, since their events stream again
    // until their whole transaction is delivered.
    if let Defect::Unconvertible(reason) = defect {
        return Error::fatal(format!("Postgres cannot convert a published row to UTF-8: {reason}"))
            .note(format!("Its transaction committed at {}. {delivered}", position.commit))
            .note("Unconverted, a key that is not ASCII is another key, and loses its order.")
            .next(
                Step::again()
                    .with("--unconverted", position.commit)
                    .lead_in("to send that transaction's text as it is stored"),
            );
    }
    Error::new(Class::Poison, format!("halted: {event} cannot be sent: {defect}"))
        .note(format!("Its position is {position}. {delivered}"))
        .note("It and all that follow stay in the slot, which retains WAL meanwhile.")
        .note("docs/poison-events.md lists the other options.")
        .next(remedy(defect, event, config))
        .or(skip(position))
}

/// The wait at a record for which a broker closes the connection.
pub(super) fn dropped(record: &LoneRecord) -> Trouble {
    let position = record.event.position;
    let error = Error::transient(format!("{}; all events wait for it", record.why_dropped()))
        .note("A closed connection names no cause, so --on-poison does not apply.")
        .next(RAISE_REQUEST_LIMIT)
        .or(skip(position));
    Trouble::waiting(Awaited::Kafka, error).at(Some(position))
}

fn skip(position: Position) -> Step {
    Step::again().with("--skip-event", position).lead_in("to go on without it")
}

/// The ways to get the event into Kafka. There are none for some defects.
fn remedy(defect: &Defect, event: &Label, config: &Config) -> Advice {
    const MIB: usize = 1 << 20;
    let first = |step: Step| Advice::from(step).then(Step::again());
    // A batch's own header counts towards these limits.
    let room_for = |size: usize| (size + 1_024).next_multiple_of(MIB);
    match defect {
        Defect::RowTooLarge(size) | Defect::RowUnreadable(size) => {
            Step::again().with("--max-buffer", format!("{}MiB", room_for(*size) / MIB)).into()
        }
        Defect::TooLargeForProducer(size) if room_for(*size) <= MOST_MESSAGE_BYTES => {
            Step::again().with("-X", format!("message.max.bytes={}", room_for(*size))).into()
        }
        Defect::TooLargeForTopic(size) => {
            let setting = format!("max.message.bytes={}", room_for(*size));
            first(tools::set_topic(&config.kafka, &event.topic, &setting))
        }
        Defect::TooLargeForBroker(_) => first(RAISE_REQUEST_LIMIT.into()),
        Defect::RefusedTopic => first(redirect(&event.topic, None)),
        Defect::Misfit(..) => first("if the event is right, register a schema that it fits".into()),
        Defect::Topic(_) | Defect::Key(_) | Defect::Header(_) | Defect::Subject(_) => {
            "if such rows are right, change the flag; {name?} makes a value of a key or a header optional".into()
        }
        Defect::NoSuchPartition(_) => first("give the topic more partitions".into()),
        Defect::Invalid(refusal) if refusal.part == RefusedPart::Timestamp => first(
            "raise the topic's message.timestamp.before.max.ms or message.timestamp.after.max.ms"
                .into(),
        ),
        Defect::Invalid(refusal) if refusal.part == RefusedPart::Other && event.key.is_none() => {
            first("if the topic is compacted, and so needs keys, change its cleanup.policy".into())
        }
        Defect::DeadLetter(defect) if **defect == Defect::OwnTopic => {
            "name another --dead-letter-topic".into()
        }
        Defect::DeadLetter(_) => first("let the --dead-letter-topic take it".into())
            .or(Step::again().with("--on-poison", "park").lead_in("to park it")),
        Defect::TooManyParkedKeys(_) if config.rules.max_parked_keys < MOST_PARKED_KEYS => {
            let more = MOST_PARKED_KEYS.min(config.rules.max_parked_keys * 2);
            Step::again().with("--max-parked-keys", more).into()
        }
        Defect::TooManyParkedKeys(_) => first("release keys with walpost parked".into()),
        Defect::TooLargeToPark(_) => {
            first("drain its key with walpost parked, and let its topic take it".into())
        }
        _ => Advice::default(),
    }
}
