//! Writes a layout as the flags that select it. The pipeline record keeps that text, so that commands can tell
//! whether they would make other records than the last leader did.

use clap::ValueEnum;

use super::cloud_events::CloudEvents;
use super::layout::{Layout, Style};
use super::layout_column::{LayoutColumn, NamedColumn};
use super::template::{HeaderTemplate, Template};
use super::value::Spelling;
use crate::model::encoding::RecordPart;

/// The text is in ASCII. Settings that equal those of the nearest preset are left out.
pub fn layout_text(layout: &Layout) -> String {
    let (name, preset) = match layout.style {
        Style { has_envelope: true, .. } => ("watermill", Layout::watermill()),
        Style { spelling: Spelling::Debezium, .. } => ("debezium", Layout::debezium()),
        _ => ("native", Layout::native()),
    };
    let preset = settings(&preset);
    let own = settings(layout).into_iter().filter(|setting| !preset.contains(setting));
    let mut flags: Vec<_> =
        own.map(|(flag, value)| format!("{flag} '{}'", value.escape_default())).collect();
    flags.extend(layout.style.tombstones_if_empty.then(|| "--tombstone-if-empty".into()));
    flags.extend(layout.style.keeps_bytea.then(|| "--raw-bytea".into()));
    if flags.is_empty() || name != "native" {
        flags.insert(0, format!("--layout {name}"));
    }
    flags.join(" ")
}

fn settings(layout: &Layout) -> Vec<(&'static str, String)> {
    let style = layout.style.clone();
    let mut settings = vec![
        ("--topic-template", layout.topic.to_string()),
        ("--topic-prefix", style.topic_prefix),
        ("--payload-column", layout.payload.name.text.clone()),
        ("--event-id-column", name_of(&layout.id)),
        match &layout.key_template {
            Some(template) => ("--key-template", template.to_string()),
            None => ("--key-column", name_of(&layout.key)),
        },
        ("--headers-column", name_of(&layout.headers)),
        ("--version-column", name_of(&layout.version)),
        ("--partition-column", name_of(&layout.partition)),
        ("--timestamp-column", name_of(&layout.timestamp)),
        ("--id-header", style.id_header),
        ("--key-header", style.key_header.unwrap_or_default()),
        ("--key-format", choice(style.key_format)),
        ("--payload-format", choice(style.payload_format)),
        ("--spelling", choice(style.spelling)),
        ("--partitioner", choice(style.partitioner)),
    ];
    // These two shape the record only through its times.
    if layout.timestamp.is_some() || layout.cloud_events.is_some() {
        settings.extend(style.time.unit.map(|unit| ("--time-unit", choice(unit))));
        settings.extend(style.time.zone.map(|zone| ("--time-zone", zone.name().into())));
    }
    let named =
        |NamedColumn { name, column }: &_| (column.flag, format!("{name}={}", column.name.text));
    settings.extend(layout.header_columns.iter().chain(&layout.value_members).map(named));
    for HeaderTemplate { name, value } in &layout.header_templates {
        settings.push(("--header-template", format!("{name}={value}")));
    }
    settings.extend(style.omitted_members.into_iter().map(|it| ("--omit-members", choice(it))));
    if let Some(rewrite) = style.topic_rewrite {
        settings.push(("--topic-regex", rewrite.pattern().into()));
        settings.push(("--topic-replacement", rewrite.replacement().into()));
    }
    if let Some(CloudEvents { source, event_type, .. }) = &layout.cloud_events {
        settings.push(("--cloudevents-source", source.0.clone()));
        settings.push(("--type-column", name_of(event_type)));
        settings.extend(layout.time.as_ref().map(|name| ("--time-column", name.text.clone())));
    }
    // A version is left out, because `verify` compares each record under the schema that it has.
    for (part, _, schema) in layout.encoded_parts() {
        let flags = match part {
            RecordPart::Key => ["--key-subject-template", "--key-protobuf-message"],
            RecordPart::Value => ["--subject-template", "--protobuf-message"],
        };
        settings.extend(flags.into_iter().zip(schema.templates().map(Template::to_string)));
    }
    settings
}

fn choice(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

fn name_of(column: &Option<LayoutColumn>) -> String {
    column.as_ref().map(|column| column.name.text.clone()).unwrap_or_default()
}
