//! Outboxes that other relays made.

use harness::*;
use serde_json::json;

/// A table and the flags that describe it. In `insert`, `$n` is the event's number, `$key` its key
/// and `$payload` its payload.
struct Layout {
    table: &'static str,
    insert: &'static str,
    flags: &'static str,
    id_header: &'static str,
}

const TRACE: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

const LAYOUTS: [Layout; 5] = [
    Layout {
        table: "outbox (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), aggregatetype text, aggregateid text, payload text, trace text, seq serial, at timestamp DEFAULT now())",
        insert: "outbox (aggregatetype, aggregateid, payload, trace) VALUES ($topic, $key, $payload, $trace)",
        flags: "--layout debezium --topic-column aggregatetype --key-format json --header traceparent=trace --order-column seq --time-column at",
        id_header: "id",
    },
    Layout {
        table: r#"outbox ("offset" bigserial, uuid varchar(36) DEFAULT gen_random_uuid(), created_at timestamp DEFAULT now(), payload json, metadata json)"#,
        insert: "outbox (payload) VALUES (json_build_object('destination_topic', $topic, 'uuid', 'm$n', 'metadata', json_build_object('k', $key, 'traceparent', $trace),
                 'payload', replace(encode(convert_to($payload, 'UTF8'), 'base64'), E'\\n', '')))",
        flags: "--layout watermill --key-header k",
        id_header: "_watermill_message_uuid",
    },
    Layout {
        table: "kafka_outbox (id bigserial, event_id uuid DEFAULT gen_random_uuid(), topic text, key bytea, payload bytea, headers jsonb,
                created_at timestamptz DEFAULT now(), status text DEFAULT 'new', updated_at timestamptz)",
        insert: "kafka_outbox (topic, key, payload, headers) VALUES ($topic, $key, convert_to($payload, 'UTF8'), jsonb_build_object('traceparent', $trace));
                 UPDATE kafka_outbox SET status = 'sent'",
        flags: "--table kafka_outbox --partitioner crc32 --id-header event_id",
        id_header: "event_id",
    },
    Layout {
        table: r#"outbox ("offset" bigserial, transaction_id xid8 DEFAULT pg_current_xact_id(), event_id numeric, topic text, key text, payload text, headers json,
                  created_at timestamptz DEFAULT now()) PARTITION BY RANGE (created_at); CREATE TABLE outbox_default PARTITION OF outbox DEFAULT"#,
        insert: "outbox (event_id, topic, key, payload, headers) VALUES ($n.50, $topic, $key, $payload, json_build_object('traceparent', $trace))",
        flags: "",
        id_header: "id",
    },
    Layout {
        table: r#""Domain Event" ("EventId" serial_number, "Aggregate" aggregate, aggregate_version int, event_type text, payload text, trace text,
                  created_at timestamptz DEFAULT now(), published_at timestamptz)"#,
        insert: r#""Domain Event" VALUES ($n, $key, $n, substr($topic, 7), $payload, $trace)"#,
        flags: r#"--table "Domain~Event" --event-id-column EventId --key-column "Aggregate" --topic-template topic-{event_type} --header traceparent=trace"#,
        id_header: "id",
    },
];

#[test]
fn the_records_equal_those_captured_from_debezium_and_watermill() {
    let outbox = Outbox::bare();
    let debezium = ["usual", "configured", "bytes", "quoted", "numbered"]
        .map(|name| format!("debezium-{name}"));
    for name in debezium.iter().map(String::as_str).chain(["watermill-keyless", "watermill-keyed"])
    {
        let capture = Capture::load(name);
        let (streamed, stored) = (unique("streamed") + ".", unique("stored") + ".");
        [&streamed, &stored].iter().for_each(|prefix| capture.create_topics(outbox.kafka, prefix));
        outbox.sql(&capture.table);
        outbox.init(&capture.flags()).succeeds();
        outbox.sql(&capture.rows);
        outbox
            .catch_up(&[&capture.flags()[..], &["--topic-prefix", &streamed]].concat())
            .succeeds();
        assert_same(&capture.read(outbox.kafka, &streamed), &capture.records);
        outbox
            .replay(&[&capture.flags()[..], &["--topic-prefix", &stored, "--all"]].concat())
            .succeeds();
        assert_same(&capture.read(outbox.kafka, &stored), &capture.records);
        let table = capture.flags[3].as_str();
        outbox.teardown(&["--table", table]).succeeds();
        outbox.sql(&format!("DROP TABLE {table}"));
    }
}

#[test]
fn parking_verify_replay_and_recover_work_in_every_layout() {
    let mut outbox = Outbox::bare();
    outbox.sql("CREATE TYPE aggregate AS ENUM ('k0', 'k1', 'k2'); CREATE DOMAIN serial_number AS bigint CHECK (VALUE > 0)");
    for layout in LAYOUTS {
        outbox.topic = outbox.kafka.create_topic(5, &[("max.message.bytes", "2000")]);
        let flags: Vec<_> =
            layout.flags.split_whitespace().map(|flag| flag.replace('~', " ")).collect();
        let flags: Vec<_> = flags.iter().map(String::as_str).collect();
        let with = |more: &[&'static str]| [&flags[..], more].concat();
        let insert = |n: u32, length: usize| {
            let sql = layout
                .insert
                .replace("$payload", &format!("rpad('$n', {length})"))
                .replace("$trace", &format!("'{TRACE}'"));
            outbox.sql(&format!(
                "INSERT INTO {}",
                sql.replace("$key", &format!("'k{}'", n % 3)).replace("$n", &n.to_string())
            ));
        };
        outbox.sql(&format!("CREATE TABLE {}", layout.table));
        outbox.init(&flags).succeeds();
        (1..=9).for_each(|n| insert(n, if n == 4 { 3_000 } else { 5 }));
        outbox.catch_up(&with(PARK)).succeeds();
        outbox.drop_slot();
        (10..=15).for_each(|n| insert(n, 5));

        let recovered = outbox.recover(&with(&["--json"]));
        assert_eq!(
            [&recovered.json()["sent"], &recovered.json()["queued"]],
            [4, 2],
            "{}",
            layout.flags
        );
        assert!(!recovered.stderr.contains("-column"), "{}", recovered.stderr);
        let counts = outbox.verify(&with(&["--json", "--since", "1h"])).json()["counts"].clone();
        assert_eq!([&counts["delivered"], &counts["parked"]], [11, 4]);
        outbox.kafka.set_topic(&outbox.topic, "max.message.bytes", "9000");
        outbox.parked(&["retry", "--all"]).succeeds();
        outbox.catch_up(&with(PARK)).succeeds();
        let records = outbox.records();
        assert_eq!(assert_complete_and_ordered(&records, 15), 0);
        assert!(records.iter().all(|record| record.header("traceparent") == Some(TRACE)));

        let id = records
            .iter()
            .find(|record| record.number() == 7)
            .unwrap()
            .header(layout.id_header)
            .unwrap();
        let found = outbox.verify(&[&with(&["--json", "--event-id"])[..], &[id]].concat()).json();
        assert_eq!(
            (&found["rows"], &found["events"][0]["state"]),
            (&json!(1), &json!("delivered"))
        );
        let replayed = outbox
            .replay(&[&with(&["--json", "--key", "k1", "--topic"])[..], &[&outbox.topic]].concat());
        assert_eq!(replayed.json()["sent"], 5);
        let of_the_key: Vec<_> =
            outbox.records().into_iter().filter(|record| record.number() % 3 == 1).collect();
        assert_eq!(
            of_the_key.iter().map(Record::number).collect::<Vec<_>>(),
            [1, 4, 7, 10, 13].repeat(2)
        );
        assert!(of_the_key.iter().all(|record| record.partition == of_the_key[0].partition));
        outbox.sql("SELECT pg_drop_replication_slot('walpost'); DROP PUBLICATION walpost");
        outbox.sql("DROP SCHEMA walpost CASCADE; DROP TABLE IF EXISTS outbox, kafka_outbox");
    }
}

#[test]
fn a_partition_or_a_timestamp_that_kafka_cannot_take_is_poison_and_parking_keeps_both() {
    let mut outbox = Outbox::bare();
    outbox.topic = outbox.kafka.create_topic(3, KEEP_FOREVER);
    outbox.sql("CREATE TABLE outbox (event_id serial, topic text, key text, payload json, part int, at timestamptz)");
    outbox.init(&[]).succeeds();
    let flags = ["--partition-column", "part", "--timestamp-column", "at"];
    outbox.sql(
        "INSERT INTO outbox (topic, key, payload, part, at) VALUES
         ($topic, 'a', '1', 3, '2026-01-01Z'), ($topic, 'a', '2', 2, '2026-01-02Z'), ($topic, 'b', '3', -1, NULL),
         ($topic, 'c', '4', 0, '1969-01-01'), ($topic, 'd', '5', 1, NULL), ($topic, 'e', '6', 1, now() + '9 days'), ($topic, 'f', '7', 1, now())",
    );
    outbox
        .catch_up(&flags)
        .exits(3, &["its topic has no partition 3", "give the topic more partitions"]);
    outbox.catch_up(&[&flags[..], PARK].concat()).succeeds();
    let blocked = outbox.blocked(&["key", "cause"]).to_string();
    for cause in [
        "no partition 3",
        "not a whole number from 0",
        "not a time after the start of 1970",
        "InvalidTimestamp",
    ] {
        assert!(blocked.contains(cause), "{blocked}");
    }
    assert_eq!(outbox.values(), ["5", "7"]);

    outbox.kafka.tool(
        "TopicCommand",
        &["--alter", "--topic", &outbox.topic, "--partitions", "4"],
        "",
    );
    outbox.parked(&["retry", "--event-id", "1"]).succeeds();
    outbox.parked(&["dead-letter", "--event-id", "6"]).succeeds();
    let dead_letters = outbox.kafka.create_topic(1, &[]);
    outbox
        .catch_up(&[&flags[..], PARK, &["--dead-letter-topic", &dead_letters]].concat())
        .succeeds();
    let mut released: Vec<_> = outbox
        .records()
        .iter()
        .filter(|r| r.number() < 3)
        .map(|r| (r.number(), r.partition, r.timestamp))
        .collect();
    released.sort();
    assert_eq!(released, [(1, 3, 1_767_225_600_000), (2, 2, 1_767_312_000_000)]);
    assert_eq!(outbox.kafka.reader(&dead_letters).all()[0].number(), 6);
    outbox
        .catch_up(&["--timestamp-column", "key"])
        .exits(4, &["not a timestamp, a date or a number"]);
}

#[test]
fn a_shadow_on_a_second_slot_touches_none_of_the_real_topics() {
    let outbox = Outbox::plain();
    let prefix = unique("shadow") + ".";
    let [shadow, dead_letters] =
        [&outbox.topic, "walpost.dead-letter"].map(|name| format!("{prefix}{name}"));
    [&shadow, &dead_letters].iter().for_each(|name| outbox.kafka.create_topic_named(name, 3, &[]));
    outbox.init(&["--slot", "shadow"]).succeeds();
    outbox.insert(1..=20, 4);
    outbox.sql("INSERT INTO outbox (topic, payload) VALUES ('', '21')");
    outbox
        .catch_up(&["--slot", "shadow", "--topic-prefix", &prefix, "--on-poison", "dead-letter"])
        .succeeds();
    assert_eq!(assert_complete_and_ordered(&outbox.kafka.reader(&shadow).all(), 20), 0);
    assert_eq!((outbox.records().len(), outbox.kafka.reader(&dead_letters).all().len()), (0, 1));

    outbox.teardown(&["--keep-slot"]).succeeds();
    // The kept slot now looks like another program's slot, so the publication must stay.
    outbox.teardown(&["--slot", "shadow"]).succeeds();
    assert_eq!(outbox.db.value("SELECT count(*) FROM walpost.pipelines"), "0");
    outbox.catch_up(SKIP).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 20);
}

#[test]
fn an_envelope_with_a_bad_payload_holds_its_key_back_and_can_be_replaced() {
    let outbox = Outbox::bare();
    outbox.sql("CREATE TABLE outbox (uuid text, payload json)");
    let flags = ["--layout", "watermill", "--key-header", "k", "--on-poison", "park"];
    outbox.init(&flags).succeeds();
    outbox.sql(
        r#"INSERT INTO outbox SELECT 'row', json_build_object('destination_topic', $topic, 'uuid', id, 'payload', body::json, 'metadata', '{"k": "a"}'::json)
           FROM (VALUES ('bad', '{"n": 1}'), ('good', '"Mg=="')) rows(id, body);
           INSERT INTO outbox VALUES ('none', '7')"#,
    );
    outbox.catch_up(&flags).succeeds();
    assert_eq!(outbox.blocked(&["event_id", "events"]), json!([["bad", 2], ["none", 1]]));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "1").unwrap();
    outbox
        .parked(&["replace", "--event-id", "bad", "--payload-file", file.path().to_str().unwrap()])
        .succeeds();
    outbox.catch_up(&flags).succeeds();
    assert_eq!(outbox.values(), ["1", "2"]);
}

#[test]
fn verify_and_replay_explain_their_limits_on_a_table_with_no_time_or_order_column() {
    let outbox = Outbox::bare();
    let flags = ["--layout", "debezium", "--topic-template", &outbox.topic];
    let with = |more: &[&'static str]| [&flags[..], more].concat();
    outbox.init(&flags).exits(4, &["init makes a table only in the native layout"]);
    outbox.sql("CREATE TABLE outbox (id uuid DEFAULT gen_random_uuid(), aggregateid text, payload json, at timestamp)");
    outbox.init(&flags[..2]).exits(
        4,
        &["no column \"aggregatetype\"", "Its columns are: id, aggregateid, payload, at."],
    );
    assert_eq!(outbox.db.slots(), [""; 0]);
    outbox.init(&flags).succeeds();
    outbox.sql("INSERT INTO outbox (aggregateid, payload, at) VALUES ('k', '1', '2026-01-02'), ('k', '2', '2026-01-01')");
    outbox.catch_up(&flags).succeeds();

    outbox.verify(&flags).exits(0, &["no event can be proved missing", "--time-column"]);
    outbox
        .verify(&with(&["--since", "1h"]))
        .exits(2, &["rows cannot be chosen by time", "--time-column"]);
    outbox.replay(&with(&["--all"])).exits(0, &["go by transaction id", "--order-column"]);
    outbox
        .replay(&with(&["--all", "--order-column", "id"]))
        .exits(2, &["no number or timestamp column", "has another type"]);
    assert_eq!(outbox.replay(&with(&["--all", "--order-column", "at"])).succeeds().stderr, "");
    assert_eq!(outbox.values(), ["1", "2", "1", "2", "2", "1"]);
}

#[test]
fn the_migration_guides_query_counts_the_events_that_were_overtaken() {
    let outbox = Outbox::bare();
    outbox.sql(
        "CREATE TABLE domain_event (aggregate_id int, aggregate_version int, published_at timestamptz);
         INSERT INTO domain_event SELECT a, v, now() + s * interval '1s'
         FROM (VALUES (1, 1, 4), (1, 2, 3), (1, 3, 2), (1, 4, 5), (2, 1, 1), (2, 2, 1), (2, 3, NULL)) sent(a, v, s)",
    );
    let query = from_migration_guide("is_overtaken");
    assert_eq!(
        outbox.db.value(&format!(
            "SELECT counts::text FROM ({}) counts",
            query.trim().trim_end_matches(';')
        )),
        "(2,1,6)"
    );
}
