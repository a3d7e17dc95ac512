//! The format of `walpost.emit`: a byte with the version, and then each field after its length. The length has four
//! bytes, big-endian, and is -1 for a NULL.

use super::fields::{TEXT, bind};
use crate::model::error::{Error, Result};
use crate::model::event::{Event, Span};
use crate::model::poison::Defect;
use crate::postgres::Cut;
use crate::source::binding::Binding;
use crate::source::layout::{Layout, Style};
use crate::source::layout_column::LayoutColumn;
use crate::source::layout_text::layout_text;
use crate::source::mapping::RowValues;
use crate::source::template::Template;

pub(super) const VERSION: u8 = 1;
/// The large fields are last, so that the beginning of an oversized message still says which event it is.
const FIELDS: [&str; 6] = ["event_id", "topic", "key", "aggregate_version", "headers", "payload"];
/// This many fields give an event its id, topic and key.
const NAMING_FIELDS: usize = 3;

pub(super) struct EmittedMessages {
    binding: Binding,
    values: Vec<Span>,
}

impl EmittedMessages {
    pub fn new(layout: &Layout) -> Result<Self> {
        let fields = FIELDS.into_iter().map(|name| (name, TEXT));
        Ok(Self { binding: bind(&layout_of_messages(layout), fields)?, values: Vec::new() })
    }

    /// The inner error says why the message cannot be read. `event` is then left as it was.
    pub fn map(
        &mut self,
        content: &[u8],
        cut: Option<Cut>,
        event: &mut Event,
    ) -> Result<Result<(), Defect>> {
        let kept = content.len().saturating_sub(cut.map_or(0, |cut| cut.tail));
        let located = locate(&content[..kept], &mut self.values);
        let size = cut.map(|cut| content.len() + cut.missing);
        match (size, located) {
            (None, Err(why)) => return Ok(Err(Defect::Message(why))),
            (Some(size), _) if self.values.len() < NAMING_FIELDS => {
                return Ok(Err(Defect::RowUnreadable(size)));
            }
            _ => {}
        }
        RowValues { text: content, spans: &self.values, binding: &self.binding }.map(event)?;
        if let Some(size) = size {
            let has_key = self.binding.key_fields().all(|key| key.index < self.values.len());
            event.defect = Some(Defect::of_cut_row(size, event.defect.as_ref(), has_key));
        }
        Ok(Ok(()))
    }
}

/// Finds where each field is. After an error, `values` holds the fields before the error.
fn locate(content: &[u8], values: &mut Vec<Span>) -> Result<(), &'static str> {
    values.clear();
    let mut at = 1;
    for _ in FIELDS {
        let length = content
            .get(at..)
            .and_then(<[u8]>::first_chunk)
            .ok_or("it ends before its last field")?;
        at += length.len();
        values.push(match i32::from_be_bytes(*length) {
            -1 => None,
            length => {
                let length =
                    usize::try_from(length).ok().filter(|&length| length <= content.len() - at);
                let start = at;
                at += length.ok_or("a field has a length that does not fit it")?;
                Some(start..at)
            }
        });
    }
    if at == content.len() { Ok(()) } else { Err("it goes on after its last field") }
}

fn is_field(column: &LayoutColumn) -> bool {
    column.name.find(FIELDS.into_iter()).is_some()
}

/// Each field is what its name says, whichever columns the flags have chosen for a table. A template or a header
/// applies if it names only fields.
fn layout_of_messages(layout: &Layout) -> Layout {
    let (native, mut own) = (Layout::native(), layout.clone());
    let applies = |template: &Template| {
        !template.names_the_table() && template.values().all(|value| is_field(&value.column))
    };
    let has_topic = !own.topic.0.is_empty() && applies(&own.topic);
    let key_template = own.key_template.filter(applies);
    own.header_templates.retain(|header| applies(&header.value));
    own.header_columns.retain(|header| is_field(&header.column));
    own.value_members.retain(|member| is_field(&member.column));
    Layout {
        topic: if has_topic { own.topic } else { native.topic },
        key: native.key.filter(|_| key_template.is_none()),
        key_template,
        header_columns: own.header_columns,
        header_templates: own.header_templates,
        value_members: own.value_members,
        cloud_events: own.cloud_events,
        schemas: own.schemas,
        style: Style { has_envelope: false, ..own.style },
        ..native
    }
}

/// For a pipeline with no table: refuses a record flag that would have no effect.
pub fn check_flags_apply(layout: &Layout) -> Result<()> {
    let mut applied = layout_of_messages(layout);
    applied.key = applied.key.filter(|_| layout.style.key_header.is_none());
    let has_columns = applied.columns().all(|column| column.is_optional || is_field(column));
    if layout.reads_json_messages || (has_columns && layout_text(&applied) == layout_text(layout)) {
        return Ok(());
    }
    Err(Error::usage(format!("not all of these record flags apply to messages: {}", layout_text(layout)))
        .note(format!("A message has the fields {}, and each is what its name says.", FIELDS.join(", ")))
        .next("remove the flags that choose other columns, or name the table that they are for with --table"))
}
