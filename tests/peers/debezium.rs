//! Debezium's outbox router: the same records, and its slot taken over and given back.

use std::ops::RangeInclusive;

use harness::*;
use nix::sys::signal::{Signal, kill};

const CAPTURED: u32 = 12;
const ROWS: u32 = 3_000;
const USUAL_COLUMNS: &str = "id uuid PRIMARY KEY, aggregatetype varchar(255) NOT NULL, aggregateid varchar(255), type varchar(255), payload jsonb";
/// SQL for a text that is hard to escape, and differs with the row number `n`.
const ODD_TEXT: &str = r#"(ARRAY['order-' || n % 97, 'é漢' || n % 5, '😀' || n % 11, '', ' a"b\c/ ', E'\t\n\r\b\f\x01\x1f\x7f', NULL, U&'\2028' || n])[1 + n % 8]"#;

struct Case {
    name: &'static str,
    columns: &'static str,
    /// SQL for the values of row `n`. `$odd` stands for [`ODD_TEXT`].
    values: &'static str,
    topics: &'static [&'static str],
    router: &'static str,
    flags: &'static str,
}

const CASES: [Case; 5] = [
    Case {
        name: "usual",
        columns: USUAL_COLUMNS,
        values: "md5(n::text)::uuid, (ARRAY['Order', 'line-item', 'a.b_c'])[1 + n % 3], $odd, 'Made', \
                 CASE WHEN n % 10 > 0 THEN jsonb_build_object('z', n / 8.0, 'a', $odd, 'long', repeat(md5(n::text), n / 100 * 9)) END",
        topics: &["outbox.event.Order", "outbox.event.line-item", "outbox.event.a.b_c"],
        router: "",
        flags: "",
    },
    Case {
        name: "configured",
        columns: r#""EventId" bigint PRIMARY KEY, "Kind" mood, entity uuid, body text, note text, small int2, flag bool, day date,
                    at timestamp, at3 timestamp(3), zoned timestamptz, zoned3 timestamptz(3), zoned0 timestamptz(0), raw bytea, doc json, part int"#,
        values: r#"n * 1000000007::bigint, (ARRAY['glad', 'sad'])[1 + n % 2]::mood, md5((n % 50)::text)::uuid,
                   (ARRAY['{"a":  1}', '', E' \t\n', NULL, 'é' || n])[1 + n % 5], $odd, n - 6, (ARRAY[true, false, NULL])[1 + n % 3],
                   date '1969-12-25' + n, t, t - interval '60 years', t, t, t, decode(md5(n::text), 'hex'), '{"b": [1,  "x\"y"]}',
                   nullif(n % 6, 5) FROM (SELECT n, timestamp '2026-01-01' + n * interval '1.250125 s' FROM numbers) numbers(n, t)"#,
        topics: &["shop.glad.v1", "shop.sad.v1"],
        router: "transforms.outbox.table.field.event.id=EventId
                 transforms.outbox.table.field.event.key=entity
                 transforms.outbox.table.field.event.payload=body
                 transforms.outbox.table.field.event.timestamp=at
                 transforms.outbox.route.by.field=Kind
                 transforms.outbox.route.topic.replacement=shop.${routedByValue}.v1
                 transforms.outbox.route.tombstone.on.empty.payload=true
                 transforms.outbox.table.fields.additional.placement=note:header:eventType,small:header,flag:header,day:header,\
                 at:header,at3:header,zoned:header,zoned3:header,zoned0:header,raw:header,doc:header,part:partition",
        flags: "--event-id-column EventId --key-column entity --payload-column body --timestamp-column at \
                --topic-template shop.{Kind}.v1 --tombstone-if-empty --partition-column part --header eventType=note \
                --header small=small --header flag=flag --header day=day --header at=at --header at3=at3 --header zoned=zoned \
                --header zoned3=zoned3 --header zoned0=zoned0 --header raw=raw --header doc=doc",
    },
    Case {
        name: "bytes",
        columns: "id uuid PRIMARY KEY, aggregatetype text, aggregateid bigint, payload bytea",
        values: "md5(n::text)::uuid, 'bytes', n % 100 - 6, CASE WHEN n % 10 > 0 THEN substr(sha256(int4send(n)), n % 4 * 11) END",
        topics: &["outbox.event.bytes"],
        router: "value.converter=io.debezium.converters.BinaryDataConverter",
        flags: "",
    },
    Case {
        name: "quoted",
        columns: USUAL_COLUMNS,
        values: "md5(n::text)::uuid, 'quoted', $odd, 'Made', CASE WHEN n % 10 > 0 THEN jsonb_build_object('a', $odd) END",
        topics: &["outbox.event.quoted"],
        router: "key.converter=org.apache.kafka.connect.json.JsonConverter
                 key.converter.schemas.enable=false
                 value.converter=org.apache.kafka.connect.json.JsonConverter
                 value.converter.schemas.enable=false",
        flags: "--key-format json --payload-format json",
    },
    Case {
        name: "numbered",
        columns: "id uuid PRIMARY KEY, aggregatetype text, aggregateid int, payload json",
        values: "md5(n::text)::uuid, 'numbered', n % 100 - 6, format('{\"n\":  %s}', n)::json",
        topics: &["outbox.event.numbered"],
        router: "key.converter=org.apache.kafka.connect.json.JsonConverter
                 key.converter.schemas.enable=false",
        flags: "--key-format json",
    },
];

impl Case {
    fn table(&self) -> String {
        let mood = if self.columns.contains("mood") {
            "CREATE TYPE mood AS ENUM ('glad', 'sad');"
        } else {
            ""
        };
        format!("{mood} CREATE TABLE {} ({});", self.name, self.columns)
    }

    fn insert(&self, numbers: RangeInclusive<u32>) -> String {
        let from = if self.values.contains("FROM") { "" } else { "FROM numbers" };
        format!(
            "WITH numbers(n) AS (SELECT generate_series({}, {})) INSERT INTO {} SELECT {} {from};",
            numbers.start(),
            numbers.end(),
            self.name,
            self.values.replace("$odd", ODD_TEXT)
        )
    }

    fn capture(&self) -> Capture {
        let flags = format!("--layout debezium --table {} {}", self.name, self.flags);
        Capture {
            table: self.table(),
            rows: self.insert(1..=CAPTURED),
            flags: flags.split_whitespace().map(Into::into).collect(),
            topics: self.topics.iter().map(|&topic| topic.into()).collect(),
            records: Vec::new(),
        }
    }
}

#[test]
fn records_equal_debeziums_byte_for_byte() {
    let outbox = Outbox::bare_on(
        Postgres::start("max_replication_slots = 20\nmax_wal_senders = 20"),
        Kafka::shared(),
    );
    let kafka = outbox.kafka;
    outbox.sql("CREATE PUBLICATION dbz_publication FOR ALL TABLES");
    let connect = Connect::start(kafka, &outbox.postgres, "");
    for case @ Case { name, router, .. } in &CASES {
        outbox.sql(&case.table());
        ["", "shadow."].iter().for_each(|prefix| case.capture().create_topics(kafka, prefix));
        connect.add(name, &format!("table.include.list=public.{name}\nslot.name={name}\n{router}"));
    }
    outbox.db.wait_until(&format!(
        "count(*) = {} FROM pg_stat_replication WHERE state = 'streaming'",
        CASES.len()
    ));

    for case in &CASES {
        let (mut capture, slot) = (case.capture(), format!("shadow_{}", case.name));
        let wait_for = |capture: &Capture, count| {
            wait_until("Debezium has sent all", || capture.read(kafka, "").len() == count as usize);
            capture.read(kafka, "")
        };
        outbox.sql(&format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')"));
        outbox.sql(&case.insert(1..=CAPTURED));
        capture.records = wait_for(&capture, CAPTURED);
        capture.assert_is_stored_as(&format!("debezium-{}", case.name));

        outbox.sql(&case.insert(CAPTURED + 1..=ROWS / 2));
        outbox.sql(&format!("DELETE FROM {}", case.name));
        outbox.sql(&case.insert(ROWS / 2 + 1..=ROWS));
        let own =
            ["--slot", &slot, "--publication", "dbz_publication", "--topic-prefix", "shadow."];
        outbox.catch_up(&[&capture.flags()[..], &own].concat()).succeeds();
        assert_same(&capture.read(kafka, "shadow."), &wait_for(&capture, ROWS));

        // `verify` matches Debezium's records to the rows.
        let report = outbox.verify(&[&capture.flags()[..], &own[..4], &["--json"]].concat()).json();
        assert_eq!(report["counts"]["delivered"], ROWS / 2, "{report}");
    }
}

#[test]
fn its_slot_is_taken_over_under_load_and_given_back() {
    let mut outbox = Outbox::bare();
    outbox.topic = "outbox.event.takeover".into();
    outbox.kafka.create_topic_named(&outbox.topic, 3, &[]);
    outbox.sql(&format!("CREATE TABLE outbox ({USUAL_COLUMNS})"));
    let mut connect =
        Connect::start(outbox.kafka, &outbox.postgres, "offset.flush.interval.ms=1000");
    connect.add("shop", "table.include.list=public.outbox");
    outbox.db.wait_until("count(*) = 1 FROM pg_stat_replication WHERE state = 'streaming'");
    let writers = Writers::start(
        &outbox.postgres,
        "INSERT INTO outbox VALUES (gen_random_uuid(), 'takeover', $key, 'Made', '$n'); DELETE FROM outbox WHERE payload = '$n'",
    );
    let wait_for_progress = || {
        writers.wait_for_more(1_000);
        let lsn = outbox.db.lsn();
        outbox.db.wait_until(&format!("confirmed_flush_lsn > '{lsn}' FROM pg_replication_slots"));
        writers.wait_for_more(200);
    };
    let slot = ["--slot", "debezium", "--publication", "dbz_publication"];
    let flags = [&slot[..], &["--layout", "debezium"]].concat();

    for (signal, is_recorded) in [(Signal::SIGTERM, false), (Signal::SIGKILL, true)] {
        wait_for_progress();
        kill(connect.pid(), signal).unwrap();
        outbox.db.wait_until("NOT active FROM pg_replication_slots");
        connect.kill();
        if is_recorded {
            outbox.init(&flags).succeeds();
        }
        let walpost = outbox.stream(&flags);
        wait_for_progress();
        walpost.terminate().succeeds();
        outbox.teardown(&[&["--keep-slot"], &slot[..]].concat()).succeeds();
        connect.delete_offsets();
        connect.start_worker();
        connect.add("shop", "table.include.list=public.outbox");
    }
    wait_for_progress();
    let count = writers.finish();
    let numbers =
        || outbox.records().iter().map(Record::number).collect::<std::collections::HashSet<_>>();
    wait_until("Debezium has sent all", || numbers().len() == count as usize);
    let records = outbox.records();
    let duplicates = assert_complete_and_ordered(&records, count);
    let ours = records.iter().filter(|record| record.header("walpost-position").is_some()).count();
    assert!(ours > 2_000 && records.len() - ours > 3_000);
    println!("{count} events, {ours} records from walpost, {duplicates} duplicates");
}
