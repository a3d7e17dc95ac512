//! The properties of the outbox router.

use super::connector::{Connector, shown_name};
use super::transforms::Transforms;
use crate::model::header;
use crate::source::{TopicRewrite, quoted_in_template};

const ANY_VALUE: &str = "(?<routedByValue>.*)";
/// Each is a property, and the flag that takes the same column.
const COLUMNS: [(&str, &str); 4] = [
    ("table.field.event.id", "event-id-column"),
    ("table.field.event.key", "key-column"),
    ("table.field.event.payload", "payload-column"),
    ("table.field.event.timestamp", "timestamp-column"),
];
const NOT_NEEDED: [(&str, &str); 5] = [
    (
        "table.field.event.type",
        "not needed; the router sends the type only if a placement names its column",
    ),
    (
        "table.field.event.schema.version",
        "not needed; it only numbers the schemas that Debezium derives",
    ),
    ("table.op.invalid.behavior", "not needed; walpost passes over updates and deletes"),
    (
        "table.field.additional.",
        "not carried over; if a placed column does not exist, walpost says so and does not start, so take that column out of the variables",
    ),
    ("tracing.", "not needed; walpost passes a trace context on, and makes no span of its own"),
];

/// What the router hands to the value's converter.
#[derive(Default)]
pub(super) struct RoutedValue {
    /// The property that has the payload's JSON expanded, if one does.
    pub expanded_by: Option<String>,
    /// Whether a message's payload may be an object, which Debezium has parsed already.
    pub may_be_parsed: bool,
    /// The values of `--omit-members`.
    pub omitted: Vec<&'static str>,
    /// The values of `--value-member`.
    pub members: Vec<String>,
    pub placement_property: String,
}

pub(super) fn translate(
    connector: &mut Connector,
    prefix: &str,
    transforms: &Transforms,
) -> RoutedValue {
    let full = |name: &str| format!("{prefix}{name}");
    for (property, flag) in COLUMNS.map(|(name, flag)| (full(name), flag)) {
        if let Some(column) = connector.take(&property) {
            connector.outcome.set(flag, column_name(&column), &[shown_name(&property)]);
        }
    }
    topic(connector, prefix, transforms.regex_router.as_deref());
    let tombstones = full("route.tombstone.on.empty.payload");
    if take_switch(connector, &tombstones) {
        connector.outcome.set("tombstone-if-empty", "true", &[shown_name(&tombstones)]);
    }
    let mut value = expansion(connector, prefix, transforms.message_decoder.as_deref());
    value.placement_property = shown_name(&full("table.fields.additional.placement")).into();
    for placement in connector.take_list(&full("table.fields.additional.placement")) {
        place(connector, &placement, &mut value);
    }
    let trace = full("tracing.span.context.field");
    if let Some(column) = connector.take(&trace) {
        connector.outcome.set(
            "header",
            format!("traceparent={}", column_name(&column)),
            &[shown_name(&trace)],
        );
    }
    NOT_NEEDED.iter().for_each(|(name, note)| connector.note_prefixed(&full(name), note));
    connector
        .note_prefixed(prefix, "ignored, as Debezium ignores it: the router has no such property");
    value
}

/// Takes a property that is off by default. If it is given and off, it gets its note here.
fn take_switch(connector: &mut Connector, property: &str) -> bool {
    let word = connector.take_word(property);
    if word.as_ref().is_some_and(|word| word != "true") {
        connector.outcome.note(shown_name(property), "not needed, since it is off");
    }
    word.as_deref() == Some("true")
}

/// Debezium takes a column's name as it is written.
fn column_name(name: &str) -> String {
    if name.starts_with('"') { format!("\"{}\"", name.replace('"', "\"\"")) } else { name.into() }
}

fn topic(connector: &mut Connector, prefix: &str, regex_router: Option<&str>) {
    let mut given = Vec::new();
    let mut take = |property: String, default: &str| {
        let value = connector.take(&property);
        given.extend(value.as_ref().map(|_| shown_name(&property).to_owned()));
        value.unwrap_or(default.into())
    };
    let column = take(format!("{prefix}route.by.field"), "aggregatetype");
    let pattern = take(format!("{prefix}route.topic.regex"), ANY_VALUE);
    let replacement =
        take(format!("{prefix}route.topic.replacement"), "outbox.event.${routedByValue}");
    let second = regex_router
        .map(|it| [take(format!("{it}regex"), ""), take(format!("{it}replacement"), "")]);
    // In Java a backslash makes the next character an ordinary one.
    let rewrites = [[pattern, replacement]].into_iter().chain(second);
    let rewrites = rewrites
        .map(|[pattern, replacement]| TopicRewrite::new(&pattern, &replacement.replace('\\', "")));
    let outcome = &mut connector.outcome;
    let mut rewrites = match rewrites.collect::<Result<Vec<_>, _>>() {
        Ok(rewrites) => rewrites,
        Err(why) => return outcome.refuse(&given.join(", "), &why),
    };
    // A replacement of the whole value is simpler as a template.
    let mut template = format!("{{{}}}", quoted_in_template(&column));
    if [ANY_VALUE, "(.*)", ".*"]
        .contains(&rewrites[0].pattern().trim_start_matches('^').trim_end_matches('$'))
    {
        template = rewrites.remove(0).apply(&template).unwrap_or(template);
    }
    outcome.set("topic-template", template, &given);
    match &rewrites[..] {
        [] => {}
        [rewrite] => {
            outcome.set("topic-regex", rewrite.pattern(), &given);
            outcome.set("topic-replacement", rewrite.replacement(), &given[..0]);
        }
        _ => outcome
            .refuse(&given.join(", "), "walpost applies only one regular expression to a topic"),
    }
}

fn expansion(
    connector: &mut Connector,
    prefix: &str,
    message_decoder: Option<&str>,
) -> RoutedValue {
    let property = format!("{prefix}table.expand.json.payload");
    let expanded_by = take_switch(connector, &property).then(|| shown_name(&property).to_owned());
    let mut omitted = Vec::new();
    for (name, kind) in [("null", "null"), ("empty.array", "empty-array")] {
        let property = format!("{prefix}table.json.payload.{name}.behavior");
        let behavior = connector.take_word(&property);
        if behavior.is_some() {
            connector
                .outcome
                .note(shown_name(&property), "taken into account for WALPOST_OMIT_MEMBERS");
        }
        omitted.extend(behavior.is_none_or(|it| it == "ignore").then_some(kind));
    }
    if let Some(property) = message_decoder.map(|decoder| format!("{decoder}fields.null.include")) {
        let keeps_nulls = take_switch(connector, &property);
        if keeps_nulls {
            connector
                .outcome
                .note(shown_name(&property), "taken into account for WALPOST_OMIT_MEMBERS");
        }
        if expanded_by.is_none() {
            omitted = ["null", "empty-array"][keeps_nulls.into()..].into();
        }
    }
    let property = format!("{prefix}field.name.adjustment.mode");
    match connector.take_word(&property) {
        Some(mode) if mode != "none" && expanded_by.is_some() => connector
            .outcome
            .refuse(shown_name(&property), "walpost does not rename the members of a payload"),
        Some(_) => {
            connector.outcome.note(shown_name(&property), "not needed, since it renames nothing")
        }
        None => {}
    }
    RoutedValue {
        expanded_by,
        may_be_parsed: message_decoder.is_some(),
        omitted,
        ..RoutedValue::default()
    }
}

/// `placement` is `COLUMN:PLACE`, or `COLUMN:PLACE:NAME`.
fn place(Connector { outcome, .. }: &mut Connector, placement: &str, value: &mut RoutedValue) {
    let property = &value.placement_property;
    let parts: Vec<_> = placement.split(':').collect();
    let (column, place, name) = match parts[..] {
        [column, place] => (column, place, column),
        [column, place, name] => (column, place, name),
        _ => ("", "", ""),
    };
    let named = format!("{name}={}", column_name(column));
    let id_column = outcome.flags().get("event-id-column").map_or("id", |it| &it[0]);
    match place.trim().to_ascii_lowercase().as_str() {
        "partition" => outcome.set("partition-column", column_name(column), &[property]),
        _ if name.contains('=') || name.trim() != name => {
            outcome.refuse(property, &format!("walpost cannot give a header or a member the name {name:?}"))
        }
        "header" if name == header::ID && column != id_column => {
            outcome.refuse(property, "walpost sends the event's own id after a header named id, where Debezium sends it before")
        }
        "header" => outcome.set("header", named, &[property]),
        "envelope" => value.members.push(named),
        _ => outcome.refuse(property, &format!("{placement:?} is not a placement")),
    }
}
