//! What `walpost parked` prints, as text and as JSON.

use serde_json::{Value, json};

use crate::commands::text::{contents, counted, headers_as_json, table};
use crate::model::parking::{Action, ParkedEvent};
use crate::observe::status::age;
use crate::parking::store::operator::{Block, Decision};

fn state(block: &Block) -> &'static str {
    if block.is_stuck { "blocked" } else { "draining" }
}

fn block_as_json(block: &Block) -> Value {
    json!({
        "topic": block.event.topic,
        "key": block.event.key.as_ref().filter(|_| !block.is_whole_topic),
        "whole_topic": block.is_whole_topic,
        "state": state(block),
        "event_id": block.event.id,
        "position": block.event.position.to_string(),
        "cause": block.cause,
        "events": block.events,
        "age_seconds": block.age_seconds,
    })
}

fn name(block: &Block) -> String {
    block.event.id.clone().unwrap_or_else(|| block.event.position.to_string())
}

pub(super) fn list(blocks: &[Block], json: bool) -> String {
    if json {
        return blocks.iter().map(block_as_json).collect::<Value>().to_string();
    }
    if blocks.is_empty() {
        return "nothing is parked".into();
    }
    let header = ["TOPIC", "KEY", "STATE", "EVENTS", "AGE", "EVENT ID", "CAUSE"].map(String::from);
    let row = |block: &Block| {
        let key = match &block.event.key {
            _ if block.is_whole_topic => "(whole topic)",
            Some(key) => key,
            None => "(none)",
        };
        let (events, cause) = (block.events.to_string(), block.cause.clone().unwrap_or_default());
        [
            block.event.topic.clone(),
            key.into(),
            state(block).into(),
            events,
            age(block.age_seconds),
            name(block),
            cause,
        ]
    };
    table([header].into_iter().chain(blocks.iter().map(row)))
}

pub(super) fn event(
    ParkedEvent { event, cause, action, .. }: &ParkedEvent,
    block: &Block,
    json: bool,
) -> String {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let payload = event.get(&event.payload);
    let standing = match action {
        _ if block.is_stuck && block.event.position == event.position => "blocking",
        Action::Send => "waiting",
        Action::Skip => "to be skipped",
        Action::DeadLetter => "to be dead-lettered",
    };
    if json {
        let json = json!({
            "event_id": event.get(&event.id).map(text),
            "position": event.position.to_string(),
            "topic": event.topic,
            "key": event.get(&event.key).map(text),
            "state": standing,
            "cause": cause,
            "headers": headers_as_json(event),
            "payload": payload.and_then(|payload| str::from_utf8(payload).ok()),
            "payload_bytes": payload.map(<[u8]>::len),
            "blocked": block_as_json(block),
        });
        return json.to_string();
    }
    let label = event.label();
    let mut lines = vec![
        ("event id", label.id),
        ("position", Some(event.position.to_string())),
        ("topic", Some(label.topic)),
        ("key", label.key),
        ("state", Some(standing.into())),
        ("cause", cause.clone()),
        ("behind", (block.is_stuck && block.event.position < event.position).then(|| name(block))),
        (
            "parked",
            Some(format!(
                "{}, the first for {}",
                counted(block.events, "event"),
                age(block.age_seconds)
            )),
        ),
    ];
    lines.extend(contents(event).map(|(name, value)| (name, Some(value))));
    table(lines.into_iter().filter_map(|(name, value)| Some([name.into(), value?])))
}

pub(super) fn decision(decision: &Decision, events: u64, blocked: usize, json: bool) -> String {
    let action = decision.name();
    match json {
        true => json!({ "action": action, "events": events, "blocked_keys": blocked }).to_string(),
        false => format!(
            "recorded {action} for {}; {} still blocked",
            counted(events, "event"),
            counted(blocked as u64, "key")
        ),
    }
}
