//! Finds a W3C trace context in a column that is sent as the header `traceparent`.
//!
//! Quarkus stores all the headers of a trace in one column, as the text of Java properties. No consumer would
//! recognise that text as a `traceparent`.

use std::collections::BTreeMap;

use crate::kafka::read_java_properties;
use crate::model::event::Event;

pub(super) const TRACEPARENT: &str = "traceparent";
/// These go with the `traceparent`, if the column has them.
const COMPANIONS: [&str; 2] = ["tracestate", "baggage"];
/// A longer value is no trace context: the standards allow 512 bytes of state, and 8,192 of baggage.
const LONGEST: usize = 32 << 10;

/// If the value holds a trace's headers, as properties or as a JSON object, it adds those, and says so. A context
/// without a valid parent adds none.
pub(super) fn add_stored_headers(value: &[u8], event: &mut Event) -> bool {
    let text = str::from_utf8(value).ok().filter(|text| text.len() <= LONGEST);
    let Some(stored) = text.and_then(|text| read_headers(text.trim_start())) else { return false };
    let parent =
        stored.get(TRACEPARENT).cloned().or_else(|| of_jaeger(stored.get("uber-trace-id")?));
    if let Some(parent) = parent.filter(|parent| is_traceparent(parent)) {
        event.add_header(TRACEPARENT, parent.as_bytes());
        for (name, value) in COMPANIONS.iter().filter_map(|name| stored.get_key_value(*name)) {
            event.add_header(name, value.as_bytes());
        }
    }
    true
}

fn read_headers(text: &str) -> Option<BTreeMap<String, String>> {
    if text.starts_with('{') {
        serde_json::from_str(text).ok()
    } else if text.starts_with('#') || text.contains('=') {
        read_java_properties(text).ok()
    } else {
        None
    }
}

/// Quarkus wrote Jaeger's `TRACE:SPAN:PARENT:FLAGS` while it used OpenTracing.
fn of_jaeger(text: &str) -> Option<String> {
    let [trace, span, _, flags] = text.split(':').collect::<Vec<_>>()[..] else { return None };
    let is_sampled = u8::from_str_radix(flags, 16).ok()? & 1;
    Some(format!("00-{trace:0>32}-{span:0>16}-{is_sampled:02x}"))
}

fn is_traceparent(text: &str) -> bool {
    let parts: Vec<_> = text.split('-').collect();
    let is_zero = |part: &&str| part.bytes().all(|digit| digit == b'0');
    parts.iter().map(|part| part.len()).eq([2, 32, 16, 2])
        && text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f' | b'-'))
        && parts[0] != "ff"
        && !parts[1..3].iter().any(is_zero)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PARENT: &str = "00-000000000000000000f067aa0ba902b7-00000000000000c1-01";

    fn headers(value: &str) -> Option<Vec<String>> {
        let mut event = Event::default();
        let show = |(name, value): (_, Option<_>)| {
            format!("{name} {}", str::from_utf8(value.unwrap()).unwrap())
        };
        add_stored_headers(value.as_bytes(), &mut event)
            .then(|| event.headers().map(show).collect())
    }

    #[test]
    fn a_stored_context_gives_its_headers_and_any_other_value_is_left_alone() {
        let (parent, state) = (format!("traceparent {PARENT}"), "tracestate a=b:c".to_owned());
        let date = "#Thu Dec 24 09:30:00 UTC 2026\r\n";
        for stored in [
            format!("{date}tracestate=a\\=b\\:c\r\ntraceparent={PARENT}\r\n"),
            format!(r#"{{"traceparent": "{PARENT}", "tracestate": "a=b:c"}}"#),
        ] {
            assert_eq!(headers(&stored), Some(vec![parent.clone(), state.clone()]), "{stored}");
        }
        assert_eq!(headers(r"uber-trace-id=f067aa0ba902b7\:c1\:0\:3"), Some(vec![parent]));
        for without in
            [date, "traceparent=00-0-0-01", &format!("traceparent={}", PARENT.replace("c1", "00"))]
        {
            assert_eq!(headers(without), Some(Vec::new()), "{without}");
        }
        assert_eq!((headers(PARENT), headers("")), (None, None));
    }
}
