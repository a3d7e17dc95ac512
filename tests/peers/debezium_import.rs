//! Real Debezium runs each connector of `connectors/`. walpost runs that file's import, from a copy of the slot that
//! Debezium has made, and must send the same records.

use std::path::Path;

use harness::*;
use serde_json::Value;

const ROWS: usize = 200;
const OUTBOX: &str = "(id uuid PRIMARY KEY, aggregatetype text, aggregateid text, type text, payload jsonb, raw bytea, version int, created_at timestamp)";
/// SQL for the values of row `n`.
const VALUES: &str = r#"md5(n::text)::uuid, (ARRAY['Order', 'line-item'])[1 + n % 2], (ARRAY['order-' || n % 17, 'é😀 "' || n % 5])[1 + n % 3 / 2],
    (ARRAY['OrderMade', 'OrderPaid', 'Unmatched'])[1 + n % 3],
    CASE WHEN n % 10 = 1 THEN '"text"' WHEN n % 10 = 2 THEN '[{"a": 1}]' WHEN n % 10 > 0 THEN jsonb_build_object(
        'n', n, 'big', n * 10000000000, 'price', n + 0.25, 'text', E'é😀 "a"\\/\t\x01', 'none', NULL, 'empty', '[]'::jsonb,
        'lines', jsonb_build_array(jsonb_build_object('sku', 'a', 'is_gift', true), jsonb_build_object('sku', 'b', 'is_gift', false)),
        'inner', jsonb_build_object('none', NULL, 'list', ARRAY[1, n])) END,
    substr(sha256(int4send(n)), n % 4 * 11), n % 5, timestamp '2026-01-01' + n * interval '1.250125 s'"#;

/// A connector's file, the topics of its events, and where they are written. `outbox` is a prefix of messages.
const CASES: [(&str, &[&str], &[&str]); 16] = [
    ("defaults.json", &["outbox.event.Order", "outbox.event.line-item"], &["public.outbox"]),
    ("renamed.json", &["renamed.Order.v1", "renamed.line-item.v1"], &["app.domain_events"]),
    ("expanded.json", &["expanded.Order", "expanded.line-item"], &["public.outbox"]),
    ("with_nulls.properties", &["with_nulls.Order", "with_nulls.line-item"], &["public.outbox"]),
    ("envelope.yaml", &["envelope.Order", "envelope.line-item"], &["public.outbox"]),
    ("quoted.json", &["quoted.events"], &["public.outbox"]),
    (
        "regex.properties",
        &["regex.Order_Made", "regex.Order_Paid", "Unmatched"],
        &["public.outbox"],
    ),
    ("bytes.json", &["bytes.Order", "bytes.line-item"], &["public.outbox"]),
    ("delegate.json", &["delegate.Order", "delegate.line-item"], &["public.outbox"]),
    ("predicate.yaml", &["predicate.Order", "predicate.line-item"], &["public.outbox"]),
    (
        "tenants.json",
        &["tenants.Order", "tenants.line-item"],
        &["tenant_a.outbox", "public.outbox", "tenant_b.outbox"],
    ),
    (
        "two_tables.properties",
        &["two_tables.Order", "two_tables.line-item"],
        &["tenant_b.outbox", "tenant_a.outbox"],
    ),
    ("messages.json", &["messages.Order", "messages.line-item"], &["outbox"]),
    ("mixed.json", &["mixed.Order", "mixed.line-item"], &["outbox", "public.outbox"]),
    ("ignored.json", &["ignored.Order", "ignored.line-item"], &["public.outbox"]),
    ("chain.properties", &["chain.Order", "chain.line-item"], &["public.outbox"]),
];

/// The properties, as Connect would get them. This shares no code with the import, and reads only these files' syntax.
fn properties(file: &str, text: &str) -> Value {
    let pairs = |separator: &str, indent: &str| {
        let lines = text
            .lines()
            .filter(|line| !line.starts_with('#'))
            .filter_map(|line| line.strip_prefix(indent));
        let pair = |(name, value): (&str, &str)| {
            (name.to_owned(), value.trim_matches('"').replace(r"\\", r"\"))
        };
        lines.filter_map(|line| line.split_once(separator)).map(pair).collect::<Value>()
    };
    match Path::new(file).extension().unwrap().to_str().unwrap() {
        "properties" => pairs("=", ""),
        "yaml" => {
            let mut config = pairs(": ", "    ");
            config["connector.class"] = pairs(": ", "  ")["class"].clone();
            config
        }
        _ => {
            let document: Value = serde_json::from_str(text).unwrap();
            document.get("config").unwrap_or(&document).clone()
        }
    }
}

fn write_events(db: &Database, places: &[&str]) {
    for (first, place) in (1..).step_by(ROWS).zip(places) {
        let rows = format!("SELECT {VALUES} FROM generate_series({first}, {}) n", first + ROWS - 1);
        db.execute(&match *place {
            "outbox" => format!(
                "SELECT pg_logical_emit_message(true, 'outbox', json_build_object(
                     'id', id, 'aggregatetype', kind, 'aggregateid', key, 'type', type, 'payload', coalesce(nullif(payload, '[{{\"a\": 1}}]'), '{{}}'))::text)
                 FROM ({rows}) events(id, kind, key, type, payload)"
            ),
            table => format!("INSERT INTO {table} {rows}"),
        });
    }
    db.execute("DELETE FROM public.outbox");
}

#[test]
fn each_import_sends_the_records_of_its_connector_from_the_connectors_slot() {
    let settings = "max_replication_slots = 40\nmax_wal_senders = 40";
    let (postgres, kafka, files) =
        (Postgres::start(settings), &Kafka::start(1, ""), SecretFiles::new());
    let providers = "config.providers=env\nconfig.providers.env.class=org.apache.kafka.common.config.provider.EnvVarConfigProvider";
    let (connect, server) =
        (Connect::start(kafka, &postgres, providers), postgres.connect("postgres"));
    for (file, topics, places) in CASES {
        let name = file.split('.').next().unwrap();
        let text = read_from_repository(&format!("tests/peers/connectors/{file}"));
        let text = text.replace("@PORT@", &postgres.port.to_string());
        server.execute(&format!("CREATE DATABASE {name}"));
        let db = postgres.connect(name);
        db.execute(&format!(
            "CREATE SCHEMA app; CREATE SCHEMA tenant_a; CREATE SCHEMA tenant_b; CREATE TABLE outbox {OUTBOX};
             CREATE TABLE tenant_a.outbox {OUTBOX}; CREATE TABLE tenant_b.outbox {OUTBOX};
             CREATE TABLE app.domain_events (event_uuid uuid PRIMARY KEY, channel text, entity_id text, kind text, body jsonb, raw bytea, version int, at timestamp)"
        ));
        let import = Walpost::new(&["import", "debezium", &files.write(file, &text), "--json"]);
        let import = import.args(&["--worker-config", &connect.worker_config()]).finish().json();
        let slot = import["variables"]["WALPOST_SLOT"].as_str().unwrap();

        let flags = import["variables"]["WALPOST_TIMESTAMP_COLUMN"]
            .as_str()
            .map(|_| "--timestamp-column".into());
        let capture = Capture {
            flags: flags.into_iter().collect(),
            topics: topics.iter().map(|&topic| topic.into()).collect(),
            table: String::new(),
            rows: String::new(),
            records: Vec::new(),
        };
        ["", "shadow."].iter().for_each(|prefix| capture.create_topics(kafka, prefix));
        kafka.create_topic_named(&format!("__debezium-heartbeat.{name}"), 1, &[]);
        connect.put(name, &properties(file, &text));
        db.wait_until(&format!(
            "EXISTS (SELECT FROM pg_replication_slots JOIN pg_stat_replication ON pid = active_pid WHERE slot_name = '{slot}' AND state = 'streaming')"
        ));
        db.execute(&format!("SELECT pg_copy_logical_replication_slot('{slot}', 'before')"));
        write_events(&db, places);
        wait_until(&format!("Debezium has sent all of {file}"), || {
            capture.read(kafka, "").len() == ROWS * places.len()
        });

        // The slot goes back to where it was, as it does when Debezium stops before it has flushed its offsets.
        connect.remove(name);
        db.wait_until("NOT bool_or(active) FROM pg_replication_slots");
        for call in [
            format!("drop_replication_slot('{slot}')"),
            format!("copy_logical_replication_slot('before', '{slot}')"),
            "drop_replication_slot('before')".into(),
        ] {
            db.execute(&format!("SELECT pg_{call}"));
        }
        // The printed steps are followed, up to `run`.
        let steps = import["steps"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|step| step.as_str()?.strip_prefix("Run `walpost "));
        for command in steps.map(|step| step.split('`').next().unwrap()) {
            let variables = import["variables"].as_object().unwrap().iter();
            let walpost = Walpost::new(&command.split(' ').collect::<Vec<_>>());
            let walpost = variables
                .fold(walpost, |walpost, (name, value)| walpost.env(name, value.as_str().unwrap()));
            walpost
                .env("WALPOST_TOPIC_PREFIX", "shadow.")
                .env("WALPOST_UNTIL_CAUGHT_UP", "true")
                .finish()
                .succeeds();
        }
        println!("{file}");
        assert_same(&capture.read(kafka, "shadow."), &capture.read(kafka, ""));
    }
}
