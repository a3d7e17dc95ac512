//! What `walpost parked` prints, as text and as JSON.

use serde_json::{Value, json};

use crate::commands::text::{contents, counted, headers_as_json, table};
use crate::observe::status::age;
use crate::parking::event::{Action, ParkedEvent};
use crate::parking::store::operator::{Decision, ParkedQueue};

fn state(queue: &ParkedQueue) -> &'static str {
    if queue.is_stuck { "blocked" } else { "draining" }
}

fn queue_as_json(queue: &ParkedQueue) -> Value {
    json!({
        "topic": queue.event.topic,
        "key": queue.event.key.as_ref().filter(|_| !queue.is_whole_topic),
        "whole_topic": queue.is_whole_topic,
        "state": state(queue),
        "event_id": queue.event.id,
        "position": queue.event.position.to_string(),
        "cause": queue.cause,
        "events": queue.events,
        "age_seconds": queue.age_seconds,
    })
}

fn name(queue: &ParkedQueue) -> String {
    queue.event.id.clone().unwrap_or_else(|| queue.event.position.to_string())
}

pub(super) fn list(queues: &[ParkedQueue], json: bool) -> String {
    if json {
        return queues.iter().map(queue_as_json).collect::<Value>().to_string();
    }
    if queues.is_empty() {
        return "nothing is parked".into();
    }
    let header = ["TOPIC", "KEY", "STATE", "EVENTS", "AGE", "EVENT ID", "CAUSE"].map(String::from);
    let row = |queue: &ParkedQueue| {
        let key = match &queue.event.key {
            _ if queue.is_whole_topic => "(whole topic)",
            Some(key) => key,
            None => "(none)",
        };
        let (events, cause) = (queue.events.to_string(), queue.cause.clone().unwrap_or_default());
        [
            queue.event.topic.clone(),
            key.into(),
            state(queue).into(),
            events,
            age(queue.age_seconds),
            name(queue),
            cause,
        ]
    };
    table([header].into_iter().chain(queues.iter().map(row)))
}

pub(super) fn event(
    ParkedEvent { event, cause, action, .. }: &ParkedEvent,
    queue: &ParkedQueue,
    json: bool,
) -> String {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let payload = event.get(&event.payload);
    let event_state = match action {
        _ if queue.is_stuck && queue.event.position == event.position => "blocking",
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
            "state": event_state,
            "cause": cause,
            "headers": headers_as_json(event),
            "payload": payload.and_then(|payload| str::from_utf8(payload).ok()),
            "payload_bytes": payload.map(<[u8]>::len),
            "blocked": queue_as_json(queue),
        });
        return json.to_string();
    }
    let label = event.label();
    let mut lines = vec![
        ("event id", label.id),
        ("position", Some(event.position.to_string())),
        ("topic", Some(label.topic)),
        ("key", label.key),
        ("state", Some(event_state.into())),
        ("cause", cause.clone()),
        ("behind", (queue.is_stuck && queue.event.position < event.position).then(|| name(queue))),
        (
            "parked",
            Some(format!(
                "{}, the first for {}",
                counted(queue.events, "event"),
                age(queue.age_seconds)
            )),
        ),
    ];
    lines.extend(contents(event).map(|(name, value)| (name, Some(value))));
    table(lines.into_iter().filter_map(|(name, value)| Some([name.into(), value?])))
}

pub(super) fn decision(decision: &Decision, events: u64, blocked: usize, json: bool) -> String {
    let action = decision.to_string();
    match json {
        true => json!({ "action": action, "events": events, "blocked_keys": blocked }).to_string(),
        false => format!(
            "recorded {action} for {}; {} still blocked. walpost parked list shows whether it goes through.",
            counted(events, "event"),
            counted(blocked as u64, "key")
        ),
    }
}
