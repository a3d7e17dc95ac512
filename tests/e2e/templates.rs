//! Templates, rewritten topics, CloudEvents and trace contexts.

use harness::*;
use serde_json::json;

const PARENT: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";

#[test]
fn templates_shape_the_record_in_the_stream_and_from_the_table_and_a_row_that_lacks_a_value_is_poison()
 {
    let outbox = Outbox::bare();
    outbox.sql("CREATE TABLE outbox (id serial, event_id uuid DEFAULT gen_random_uuid(), tenant int, note text, payload jsonb, created_at timestamptz DEFAULT now())");
    let flags = [
        ["--topic-template", "in.{payload->route->0}"],
        ["--topic-regex", r"in\.(?<name>.+)"],
        ["--topic-replacement", "${name}"],
        ["--key-template", "{tenant}:{payload->customer->>'id'}"],
        ["--header-template", "origin={@schema}.{@table} to {@topic}"],
        ["--header-template", "note={note?}"],
        ["--header-template", "tier={payload->customer->tier}"],
        ["--header-template", "team=shop"],
    ]
    .concat();
    outbox.init(&flags).succeeds();
    let insert = |tenant: &str, customer: &str| {
        outbox.sql(&format!(
            "INSERT INTO outbox (tenant, payload) VALUES ({tenant}, jsonb_build_object('route', ARRAY[$topic], 'customer', '{customer}'::jsonb))"
        ))
    };
    insert("7", r#"{"id": 9007199254740993, "tier": "gold \"é\""}"#);
    insert("NULL", r#"{"id": 1, "tier": 1}"#);
    insert("7", r#"{"id": 2}"#);
    outbox.sql(r#"INSERT INTO outbox (tenant, payload) VALUES (7, '{"route": []}')"#);
    outbox.catch_up(&[&flags[..], PARK].concat()).succeeds();

    let [record] = &outbox.records()[..] else { panic!("{:?}", outbox.records()) };
    assert_eq!(record.key.as_deref(), Some(&b"7:9007199254740993"[..]));
    let origin = format!("public.outbox to {}", outbox.topic);
    let expected = [
        ("origin", Some(&*origin)),
        ("note", None),
        ("tier", Some("gold \"é\"")),
        ("team", Some("shop")),
    ];
    assert_eq!(
        Vec::from_iter(record.headers[..4].iter().map(|(name, value)| (&**name, value.as_deref()))),
        expected
    );
    let causes = [
        "its key cannot be made: {tenant} is NULL",
        "its header \"tier\" cannot be made: {payload->customer->tier} is missing or null",
        "its topic cannot be made: {payload->route->0} is missing or null",
    ];
    assert_eq!(outbox.db.column("SELECT cause FROM walpost.parked ORDER BY position"), causes);
    // None of them may be sent as it is stored.
    assert_eq!(outbox.parked(&["retry", "--all", "--json"]).json()["events"], 0);

    let report =
        outbox.verify(&["--json", "--topic", &outbox.topic, "--key", "7:9007199254740993"]).json();
    assert_eq!(report["counts"]["delivered"], 1, "{report}");
    let keyless = ["--where", "tenant IS NULL", "--to-topic", &outbox.topic];
    outbox.replay(&keyless).exits(3, &["its key cannot be made"]);
}

#[test]
fn a_row_of_quarkuss_outbox_becomes_a_cloud_event_with_a_traceparent() {
    let mut outbox = Outbox::bare();
    let kind = outbox.topic.clone();
    outbox.topic = format!("outbox.event.{kind}");
    outbox.kafka.create_topic_named(&outbox.topic, 1, &[]);
    outbox.sql(
        "CREATE TABLE outboxevent (id uuid PRIMARY KEY, aggregatetype varchar(255), aggregateid varchar(255), type varchar(255),
                                   timestamp timestamp, payload json, tracingspancontext varchar(256))",
    );
    let flags = "--layout debezium --table outboxevent --cloudevents-source urn:shop:orders --time-column timestamp \
                 --time-zone Europe/Berlin --header traceparent=tracingspancontext";
    let flags: Vec<_> = flags.split_whitespace().collect();
    outbox.init(&flags).succeeds();
    outbox.sql(&format!(
        r"INSERT INTO outboxevent VALUES
          ('{0}', '{kind}', '1', 'OrderCreated', '2026-12-24 10:30:00.123456', '{{}}',
           E'#Thu Dec 24 10:30:00 CET 2026\ntraceparent={PARENT}\ntracestate=shop\\=1\n'),
          ('{1}', '{kind}', '1', 'OrderDeleted', NULL, NULL, E'#Thu Dec 24 10:30:00 CET 2026\n'),
          ('{2}', '{kind}', '1', '', NULL, '{{}}', '{PARENT}')",
        event_id("a", 1),
        event_id("a", 2),
        event_id("a", 3)
    ));
    outbox.catch_up(&flags).exits(3, &["its ce_type is NULL or empty"]);
    let headers = |record: &Record| {
        let own =
            record.headers.iter().filter(|(name, _)| name != "walpost-position" && name != "id");
        own.map(|(name, value)| (name.clone(), json!(value))).collect::<serde_json::Value>()
    };
    let expected = [
        json!({
            "ce_specversion": "1.0", "ce_id": event_id("a", 1), "ce_source": "urn:shop:orders", "ce_type": "OrderCreated",
            "ce_time": "2026-12-24T09:30:00.123456Z", "content-type": "application/json", "traceparent": PARENT, "tracestate": "shop=1",
        }),
        json!({ "ce_specversion": "1.0", "ce_id": event_id("a", 2), "ce_source": "urn:shop:orders", "ce_type": "OrderDeleted" }),
    ];
    assert_eq!(Vec::from_iter(outbox.records().iter().map(headers)), expected);
    assert_eq!(
        outbox.verify(&["--json", "--where", "type <> ''"]).report()["counts"]["delivered"],
        2
    );
}

#[test]
fn cloud_events_are_refused_for_a_table_that_gives_no_id() {
    let outbox = Outbox::new();
    let flags = ["--cloudevents-source", "/shop", "--event-id-column", "", "--headers-column", ""];
    outbox.catch_up(&flags).exits(4, &["a CloudEvent needs an id", "--event-id-column"]);
    outbox.catch_up(&[&flags[..], &["--header", "ce_id=key"]].concat()).succeeds();
}

#[test]
fn a_message_is_shaped_and_encoded_as_a_row_is() {
    let (outbox, registry) = (Outbox::bare(), MockRegistry::start());
    let id = registry.register(&format!("{}-value", outbox.topic), "AVRO", &avro_record(&["n"]));
    let flags = [
        ["--messages", "shop"],
        ["--key-template", "{key}/{payload->n}"],
        ["--cloudevents-source", "/shop"],
        ["--payload-format", "avro"],
        ["--schema-registry", registry.url()],
    ]
    .concat();
    outbox.init(&flags).succeeds();
    outbox.sql(r#"SELECT walpost.emit($topic, 'a', '{"n": 5}'::json), walpost.emit($topic, 'a', '{"n": 5}'::json, '{"ce_type": "Made"}')"#);
    outbox.catch_up(&flags).succeeds();
    let [plain, typed] = &outbox.records()[..] else { panic!() };
    assert_eq!(
        (plain.key.as_deref(), plain.value.clone()),
        (Some(&b"a/5"[..]), Some(avro_longs(id, &[5])))
    );
    assert_eq!(
        (plain.header("ce_type"), plain.header("ce_id")),
        (Some(&*outbox.topic), plain.header("id"))
    );
    assert_eq!(
        (typed.header("ce_type"), typed.header("content-type")),
        (Some("Made"), Some("application/avro"))
    );
    outbox
        .catch_up(&[&flags[..], &["--type-column", "kind"]].concat())
        .exits(2, &["not all of these record flags apply"]);
}
