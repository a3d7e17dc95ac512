use serde_json::{Value, json};

use super::*;
use crate::kafka::read_java_properties;

const USUAL: &str = "connector.class=io.debezium.connector.postgresql.PostgresConnector
    plugin.name=pgoutput
    topic.prefix=db
    table.include.list=public.outbox
    transforms=o
    transforms.o.type=io.debezium.transforms.outbox.EventRouter";
const WORKER: &str = "key.converter=a.StringConverter\nvalue.converter=a.StringConverter";
const PREDICATE: &str =
    "o.predicate=p\npredicates.p.type=a.TopicNameMatches\npredicates.p.pattern=";
const JSON_VALUE: &str = "value.converter=a.JsonConverter\nvalue.converter.schemas.enable=false";

/// Each line replaces a property of [`USUAL`], or adds one. `o.` stands for the router's prefix.
fn import(lines: &str) -> Value {
    let properties = |text: &str| read_java_properties(text).ok().unwrap();
    let lines = format!("\n{lines}").replace('\\', r"\\").replace("\no.", "\ntransforms.o.");
    let connector = properties(&format!("{USUAL}{lines}"));
    let report = translate(connector.clone(), Some(properties(WORKER))).unwrap().to_json();
    let about = |list: &Value| {
        let subjects = list
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it.as_str().unwrap().split_once(": ").unwrap().0);
        subjects.flat_map(|names| names.split(", ")).map(String::from).collect::<Vec<_>>()
    };
    let accounted = [about(&report["notes"]), about(&report["unsupported"])].concat();
    if connector["connector.class"].contains("Postgres") {
        connector.keys().for_each(|name| {
            assert!(accounted.contains(name), "{name} is not accounted for: {report:#}")
        });
    }
    assert!(!report.to_string().contains("hunter2"), "{report:#}");
    report
}

#[test]
fn properties_are_carried_over() {
    let expanded = format!(
        "{JSON_VALUE}\no.table.expand.json.payload=TRUE\no.table.json.payload.null.behavior=optional_bytes"
    );
    let router = "transforms=o, r\ntransforms.r.type=a.RegexRouter\ntransforms.r.regex=outbox\\.event\\.(.*)\ntransforms.r.replacement=$1_v1";
    let messages = "transforms=d,o\ntransforms.d.type=a.DecodeLogicalDecodingMessageContent\ntransforms.d.fields.null.include=true\nmessage.prefix.include.list=^shop\\.events$";
    let header = "transforms=o,h\ntransforms.h.type=a.InsertHeader\ntransforms.h.header=team\ntransforms.h.value.literal=shop-1";
    for (lines, variable, value) in [
        ("", "TOPIC_TEMPLATE", json!("outbox.event.{aggregatetype}")),
        (
            "o.route.by.field=a->b\no.route.topic.replacement=x\\.$1",
            "TOPIC_TEMPLATE",
            json!("x.{\"a->b\"}"),
        ),
        ("o.route.topic.replacement=orders", "TOPIC_TEMPLATE", json!("orders")),
        (
            "o.route.topic.regex=(?<routedByValue>\\w+)Event",
            "TOPIC_REPLACEMENT",
            json!("outbox.event.${routedByValue}"),
        ),
        (router, "TOPIC_REGEX", json!(r"outbox\.event\.(.*)")),
        (
            "o.table.field.payload=body\no.table.field.event.payload.id=x",
            "PAYLOAD_COLUMN",
            json!(null),
        ),
        (
            "o.table.fields.additional.placement=type:header:t, a:HEADER\no.tracing.span.context.field=c",
            "HEADER",
            json!("t=type\na=a\ntraceparent=c"),
        ),
        (&expanded, "OMIT_MEMBERS", json!("empty-array")),
        (
            &format!("{JSON_VALUE}\no.table.fields.additional.placement=type:envelope:t"),
            "VALUE_MEMBER",
            json!("t=type"),
        ),
        ("key.converter.schemas.enable=false", "KEY_FORMAT", json!(null)),
        (
            r"table.include.list=^tenant_.*\.outbox$, app[.](a|B_\w+)",
            "TABLE",
            json!("tenant_*.outbox\napp.a\napp.\"B_\"*"),
        ),
        (
            "table.include.list=public.outbox,public.outbox_heartbeat,s.sig\nheartbeat.action.query=UPDATE outbox_heartbeat SET a=1\nsignal.data.collection=s.sig",
            "TABLE",
            json!("public.outbox"),
        ),
        (
            "o.predicate=p\npredicates=p\npredicates.p.type=a.TopicNameMatches\npredicates.p.pattern=db.public.outbox",
            "TABLE",
            json!("public.outbox"),
        ),
        (
            "table.include.list=a.events\nheartbeat.action.query=INSERT INTO events",
            "TABLE",
            json!("a.events"),
        ),
        ("table.include.list=a.outbox,b.outbox\nschema.include.list=A", "TABLE", json!("a.outbox")),
        (
            &format!("{PREDICATE}db_public_outbox\ntopic.delimiter=_"),
            "TABLE",
            json!("public.outbox"),
        ),
        ("key.converter=Json\nkey.converter.schemas.enable=false", "KEY_FORMAT", json!("json")),
        (messages, "MESSAGES", json!("shop.events")),
        (header, "HEADER_TEMPLATE", json!("team=shop-1")),
        (
            "database.hostname=${env:HOST}\ndatabase.user=a b\ndatabase.password=hunter2\ndatabase.sslmode=require\ndatabase.sslpassword=hunter2",
            "DATABASE_URL",
            json!("postgres://a%20b@?sslmode=require"),
        ),
        (
            "producer.override.compression.type=lz4\nproducer.override.sasl.jaas.config=hunter2",
            "KAFKA_PROPERTY",
            json!("compression.type=lz4"),
        ),
        (
            "exactly.once.support=required\nslot.name=orders\nsnapshot.mode=never\nname=a\nmax.batch.size=1\nmade.up=hunter2",
            "DELIVERY",
            json!("exactly-once"),
        ),
    ] {
        let report = import(lines);
        assert_eq!(
            (&report["variables"][format!("WALPOST_{variable}")], &report["unsupported"]),
            (&value, &json!([])),
            "{lines}"
        );
    }
}

#[test]
fn whatever_would_change_the_records_is_unsupported() {
    for (lines, property) in [
        ("connector.class=io.debezium.connector.mysql.MySqlConnector", "connector.class"),
        ("transforms=\ntransforms.u.type=a.ExtractNewRecordState", "transforms"),
        (
            "transforms=o,u\ntransforms.u.type=a.MaskField\ntransforms.u.replacement=hunter2",
            "transforms.u.type",
        ),
        ("plugin.name=", "plugin.name"),
        ("slot.drop.on.stop=true", "slot.drop.on.stop"),
        ("slot.name=${file:/a:hunter2}", "slot.name"),
        ("slot.name=Orders-1", "slot.name"),
        ("table.include.list=", "table.include.list"),
        (r"table.include.list=tenant_\d+.outbox", "table.include.list"),
        ("table.include.list=public.outbox_*", "table.include.list"),
        ("table.include.list=.*.outbox\nschema.include.list=a", "table.include.list"),
        (
            "table.include.list=public.heartbeat\nheartbeat.action.query=UPDATE heartbeat",
            "table.include.list",
        ),
        (
            &format!("{PREDICATE}.*orders\no.negate=true\ntable.include.list=public\\..*"),
            "table.include.list",
        ),
        (&format!("{PREDICATE}db.public.outbox\ntopic.prefix=${{env:P}}"), "table.include.list"),
        (&format!("{PREDICATE}${{env:P}}"), "predicates.p.pattern"),
        (
            "transforms=o,f\ntransforms.f.type=Filter\ntransforms.f.predicate=p\npredicates.p.type=TopicNameMatches\npredicates.p.pattern=__debezium-heartbeat.*|a",
            "transforms.f.type",
        ),
        (
            "transforms=o,h\ntransforms.h.type=InsertHeader\ntransforms.h.header=X\ntransforms.h.value.literal=Bearer hunter2",
            "transforms.h.value.literal",
        ),
        (
            "key.converter=a.BinaryDataConverter\nkey.converter.delegate.converter.type=Json",
            "key.converter",
        ),
        (
            "table.include.list=public.outbox,public.orders\no.predicate=p\npredicates.p.type=a.TopicNameMatches\npredicates.p.pattern=.*outbox",
            "table.include.list",
        ),
        (
            "transforms=d,o\ntransforms.d.type=a.DecodeLogicalDecodingMessageContent",
            "message.prefix.include.list",
        ),
        ("o.route.topic.regex=(?!a)(?<routedByValue>.*)", "transforms.o.route.topic.regex"),
        (
            "o.route.topic.replacement=${env:PREFIX}.${routedByValue}",
            "transforms.o.route.topic.replacement",
        ),
        ("o.route.topic.replacement=${ROUTE}", "transforms.o.route.topic.replacement"),
        ("o.table.expand.json.payload=true", "transforms.o.table.expand.json.payload"),
        (
            "o.table.fields.additional.placement=type:envelope",
            "transforms.o.table.fields.additional.placement",
        ),
        (
            "o.table.fields.additional.placement=type:header:id",
            "transforms.o.table.fields.additional.placement",
        ),
        (
            &format!("{JSON_VALUE}\no.table.fields.additional.placement=a:envelope:payload"),
            "the record's settings",
        ),
        ("key.converter=a.JsonConverter", "key.converter"),
        ("value.converter=a.CloudEventsConverter", "value.converter"),
        (
            "value.converter=a.AvroConverter\nvalue.converter.schema.registry.url=https://a:hunter2@r\nvalue.converter.basic.auth.user.info=hunter2",
            "value.converter",
        ),
        ("header.converter=a.JsonConverter", "header.converter"),
        (
            "producer.override.partitioner.class=a.RoundRobinPartitioner",
            "producer.override.partitioner.class",
        ),
        ("column.mask.with.8.chars=public.outbox.payload", "column.mask.with.8.chars"),
        ("binary.handling.mode=hex", "binary.handling.mode"),
        ("skipped.operations=u, c", "skipped.operations"),
    ] {
        let report = import(lines);
        let [only] = &report["unsupported"].as_array().unwrap()[..] else {
            panic!("{lines}: {report:#}")
        };
        assert!(only.as_str().unwrap().starts_with(&format!("{property}: ")), "{lines}: {only}");
    }
}

#[test]
fn debezium_keeps_its_slot_if_it_has_other_tables() {
    let report = import(&format!(
        "{PREDICATE}.*outbox\ntable.include.list=public.outbox,public.orders\nslot.name=a"
    ));
    assert_eq!(
        (&report["variables"]["WALPOST_SLOT"], &report["variables"]["WALPOST_PUBLICATION"]),
        (&json!(null), &json!(null))
    );
    assert!(report["steps"].to_string().contains("Keep the connector and its slot"));
    assert_eq!(import("transforms=")["steps"], json!([]));
}
