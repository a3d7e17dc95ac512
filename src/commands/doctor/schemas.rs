//! The doctor's checks of the schema registry.

use super::results::{CheckResults, Level};
use crate::model::encoding::RecordPart;
use crate::pipeline::context::Outbox;
use crate::registry::NoSchema;
use crate::source::is_legal_topic;

/// Looks up the subjects of these topics. It blocks.
pub(super) fn check(outbox: &Outbox, topics: &[String], results: &mut CheckResults) {
    let Some(Some(encoder)) = results.require("schemas", outbox.encoder()) else { return };
    if let Some(warning) = outbox.layout.unpinned_key_warning() {
        results.add("schemas", Level::Warning, warning);
    }
    let mut found = Vec::new();
    for topic in topics.iter().filter(|topic| is_legal_topic(topic)) {
        for answer in RecordPart::BOTH.into_iter().filter_map(|part| encoder.look_up(part, topic)) {
            match answer {
                Ok(subject) if found.contains(&subject) => {}
                Ok(subject) => found.push(subject),
                Err(NoSchema::Absent(error)) => results.problem("schemas", error),
                Err(NoSchema::Unavailable(error)) => return results.problem("schemas", error),
            }
        }
    }
    match found.len() {
        0 => results
            .skip("schemas", "no subject is known from a topic alone; use --sample to try rows"),
        count => results.pass(
            "schemas",
            format!("{count} subjects checked; use --sample to try rows against them"),
        ),
    }
}
