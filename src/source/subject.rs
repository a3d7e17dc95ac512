//! Says which registered schema an event's key or value is encoded against.

use super::encoding::MessageChoice;
use super::filling::{BoundTemplate, Wording};
use super::pgoutput::Malformed;
use super::row::Row;
use super::template::{Part, TOPIC_PLACEHOLDER, Template, is_legal_subject};
use crate::model::encoding::RecordPart;
use crate::model::event::Event;
use crate::model::poison::Defect;

/// The flags that choose the schema of one part of the record.
#[derive(Clone, Debug)]
pub struct SchemaChoice {
    pub subject: Template,
    /// `None` means the latest version.
    pub version: Option<u32>,
    pub message: Option<Template>,
}

/// A subject, and after a line feed the name of a Protobuf message, if one is chosen. As a pattern it may still have
/// `{@topic}` in it, so that it follows a parked event whose topic is redirected.
pub struct SchemaName<'a>(pub &'a str);

impl SchemaChoice {
    /// The subject that Confluent's serializers use by default.
    pub fn by_topic(part: RecordPart) -> Self {
        let subject = Template(vec![Part::Topic, Part::Text(format!("-{part}"))]);
        Self { subject, version: None, message: None }
    }

    pub(super) fn templates(&self) -> impl Iterator<Item = &Template> {
        [&self.subject].into_iter().chain(&self.message)
    }

    /// The pattern of every event's [`SchemaName`], unless it depends on the event's row.
    pub fn fixed_pattern(&self) -> Option<String> {
        let texts = self.templates().map(|it| (!it.needs_row()).then(|| it.to_string()));
        Some(texts.collect::<Option<Vec<_>>>()?.join("\n"))
    }
}

impl<'a> SchemaName<'a> {
    /// Writes the name that a pattern gives for this topic into `buffer`.
    pub fn fill(pattern: &str, topic: &str, buffer: &'a mut String) -> Self {
        buffer.clear();
        // A pattern has no other brace.
        let mut pieces = pattern.split('{');
        buffer.push_str(pieces.next().unwrap_or_default());
        for piece in pieces {
            buffer.extend([topic, piece.get(TOPIC_PLACEHOLDER.len() - 1..).unwrap_or_default()]);
        }
        Self(buffer)
    }

    pub fn subject(&self) -> &'a str {
        self.0.split_once('\n').map_or(self.0, |(subject, _)| subject)
    }

    pub fn message(&self) -> MessageChoice<'a> {
        match self.0.split_once('\n') {
            Some((_, message)) => MessageChoice::Named(message),
            None => MessageChoice::BySubject(self.0),
        }
    }
}

/// Stores the pattern that this row gives in the event.
pub(super) fn store_pattern(
    templates: &[BoundTemplate],
    row: Row<'_>,
    part: RecordPart,
    event: &mut Event,
) -> Result<(), Malformed> {
    let (mut names, mut reason) = (Vec::new(), None);
    for template in templates {
        let fill = |topic| {
            let mut name = Vec::new();
            let filled = template.fill(row, topic, Wording::Plain, |it| name.extend_from_slice(it));
            filled.map(|()| name)
        };
        // The check is made without the placeholder, so that no value can spell it.
        match fill("x").and_then(|example| Ok((example, fill(TOPIC_PLACEHOLDER)?))) {
            Ok((example, name)) if str::from_utf8(&example).is_ok_and(is_legal_subject) => {
                names.push(name)
            }
            Ok(_) => reason = Some("it is not a legal name".into()),
            Err(unfilled) => reason = unfilled.into_reason()?,
        }
    }
    match reason {
        Some(reason) => _ = event.defect.get_or_insert(Defect::Subject(reason)),
        None => event.encoding.subjects[part] = Some(event.store(&names.join(&b'\n'))),
    }
    Ok(())
}
