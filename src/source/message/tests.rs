use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::model::property_test::seeded;
use crate::source::Format;

const AT: Position = Position { epoch: 1, commit: Lsn(100), ordinal: 0 };

fn encode(fields: [Option<&[u8]>; 6]) -> Vec<u8> {
    let field = |field: Option<&[u8]>| {
        let length = field.map_or(-1, |bytes| bytes.len() as i32);
        [&length.to_be_bytes()[..], field.unwrap_or_default()].concat()
    };
    [vec![1], fields.map(field).concat()].concat()
}

fn read(layout: &Layout, content: &[u8], cut: Option<Cut>) -> Event {
    let mut capture = MessageCapture::new(layout, "p".parse().unwrap(), AT.commit).unwrap();
    let mut event = Event::default();
    assert!(capture.handle_message(content, cut, AT, &mut event).unwrap());
    event
}

proptest! {
    #![proptest_config(seeded(2_000))]

    #[test]
    fn every_byte_of_the_key_and_the_payload_is_kept(
        topic in "[a-z][a-z.]{0,20}[0-9]",
        key in option::of(vec(any::<u8>(), 0..20)),
        payload in option::of(vec(any::<u8>(), 0..200)),
    ) {
        let headers = br#"{"a":"b"}"#;
        let content = encode([Some(b"7"), Some(topic.as_bytes()), key.as_deref(), Some(b"3"), Some(headers), payload.as_deref()]);
        for layout in [Layout::native(), Layout::debezium()] {
            let event = read(&layout, &content, None);
            prop_assert_eq!((&event.topic, event.get(&event.key), event.get(&event.payload)), (&topic, key.as_deref(), payload.as_deref()));
            let names: Vec<_> = event.headers().map(|(name, _)| name).collect();
            prop_assert_eq!(names, ["a", "id", "aggregate-version", "walpost-position"]);
            prop_assert_eq!(event.defect, None);
        }
    }

    #[test]
    fn a_message_that_is_too_short_or_too_long_is_poison_and_is_kept_whole(
        payload in vec(any::<u8>(), 0..40),
        length in 0..100_usize,
    ) {
        let mut content = encode([None, Some(b"t"), None, None, None, Some(&payload)]);
        prop_assume!(length != content.len());
        content.resize(length, 0);
        let event = read(&Layout::native(), &content, None);
        prop_assert!(matches!(event.defect, Some(Defect::Message(_))), "{:?}", event.defect);
        prop_assert_eq!(event.get(&event.payload), Some(&content[..]));
    }

    #[test]
    fn any_bytes_give_an_event_and_a_cut_message_is_always_poison(
        first in prop_oneof![Just(1), Just(b'{'), any::<u8>()],
        rest in vec(prop_oneof![Just(0), Just(0xff), Just(1), Just(b'"'), any::<u8>()], 0..60),
        tail in option::of(0..80_usize),
    ) {
        let (content, cut) = ([vec![first], rest].concat(), tail.map(|tail| Cut { missing: 1_000, tail }));
        for layout in [Layout::native(), Layout::debezium(), Layout::watermill()] {
            let defect = read(&layout, &content, cut).defect;
            let is_oversized = matches!(defect, Some(Defect::RowTooLarge(_) | Defect::RowUnreadable(_)));
            prop_assert_eq!(is_oversized, cut.is_some());
        }
    }

    #[test]
    fn a_json_string_gives_its_text_whatever_it_holds(key in any::<String>(), payload in any::<String>()) {
        let content = json!({"id": "7", "aggregatetype": "order", "aggregateid": key, "payload": payload});
        let event = read(&Layout::debezium(), content.to_string().as_bytes(), None);
        prop_assert_eq!((event.get(&event.key), event.get(&event.payload)), (Some(key.as_bytes()), Some(payload.as_bytes())));
        prop_assert_eq!((&*event.topic, &event.defect), ("outbox.event.order", &None));
    }
}

#[test]
fn in_the_json_format_a_member_that_is_no_string_loses_only_its_spaces() {
    let mut layout = Layout::debezium();
    (layout.style.key_format, layout.style.payload_format) = (Format::Json, Format::Json);
    let mut capture = MessageCapture::new(&layout, "p".parse().unwrap(), Lsn(0)).unwrap();
    for value in [r#"{ "n": 1e400, "m": 12345678901234567890123 }"#, r#""text""#, "7"] {
        let content =
            format!(r#" {{"aggregatetype": "a", "aggregateid": {value}, "payload": {value}}}"#);
        let mut event = Event::default();
        capture.handle_message(content.as_bytes(), None, AT, &mut event).unwrap();
        assert_eq!(
            [event.get(&event.key), event.get(&event.payload)],
            [Some(value.replace(' ', "").as_bytes()); 2]
        );
    }
}

#[test]
fn json_that_cannot_be_an_event_says_why() {
    for (layout, content, cause) in [
        (Layout::native(), "{}", "only --layout debezium"),
        (Layout::debezium(), "[]", "not a JSON object"),
        (Layout::debezium(), r#"{"aggregatetype": "a", "paylod": 1}"#, "no member for the payload"),
        (Layout::debezium(), r#"{"aggregatetype": "a", "payload": "\ud800"}"#, "surrogate"),
        (Layout::debezium(), r#"{"payload": null}"#, "\"aggregatetype\", which is NULL"),
    ] {
        let defect = read(&layout, content.as_bytes(), None).defect.unwrap().to_string();
        assert!(defect.contains(cause), "{defect}");
    }
}

#[test]
fn an_oversized_message_keeps_its_id_topic_and_key_if_they_come_before_the_cut() {
    let content = encode([Some(b"7"), Some(b"t"), Some(b"k"), None, None, Some(&[0; 100])]);
    let cut = |tail| read(&Layout::native(), &content[..80], Some(Cut { missing: 48, tail }));
    let event = cut(40);
    assert_eq!(
        (&*event.topic, event.get(&event.key), event.get(&event.payload)),
        ("t", Some(&b"k"[..]), None)
    );
    assert_eq!(event.defect, Some(Defect::RowTooLarge(128)));
    assert_eq!(cut(66).defect, Some(Defect::RowUnreadable(128)));
}
