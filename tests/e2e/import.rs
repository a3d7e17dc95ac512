//! `walpost import debezium` as a program: its files, its exit codes and its output. `./dev peers` compares the
//! records of its imports with Debezium's.

use std::process::Command;

use harness::*;
use serde_json::{Value, json};

const CONVERTERS: &str = "key.converter=org.apache.kafka.connect.storage.StringConverter
    value.converter=org.apache.kafka.connect.json.JsonConverter
    value.converter.schemas.enable=false
    bootstrap.servers=kafka:9092";

fn connector() -> Value {
    json!({
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector", "plugin.name": "pgoutput",
        "database.hostname": "db", "database.port": 5432, "database.user": "relay", "database.password": "hunter2",
        "database.dbname": "shop", "table.include.list": "public.outbox", "transforms": "route",
        "transforms.route.type": "io.debezium.transforms.outbox.EventRouter", "transforms.route.table.expand.json.payload": true,
        "transforms.route.route.topic.replacement": "${routedByValue}.events",
    })
}

fn import(name: &str, text: &str, worker: Option<&str>, flags: &[&str]) -> Exit {
    let files = SecretFiles::new();
    let mut command = Walpost::new(&["import", "debezium", &files.write(name, text)]).args(flags);
    if let Some(worker) = worker {
        command = command.args(&["--worker-config", &files.write("worker", worker)]);
    }
    let exit = command.finish();
    assert!(!format!("{exit:?}").contains("hunter2"), "{exit:?}");
    exit
}

#[test]
fn every_form_of_the_file_gives_the_same_variables() {
    let lines = |separator: &str, indent: &str| {
        let config = connector();
        let text = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
        config
            .as_object()
            .unwrap()
            .iter()
            .map(|(name, value)| format!("{indent}{name}{separator}{}\n", text(value)))
            .collect::<String>()
    };
    let strimzi = format!(
        "apiVersion: kafka.strimzi.io/v1\nkind: KafkaConnector\nspec:\n  config:\n{}",
        lines(": ", "    ")
    );
    let cluster = format!(
        "kind: KafkaConnect\nspec:\n  bootstrapServers: kafka:9092\n  config:\n    {}\n",
        CONVERTERS.replace('=', ": ")
    );
    let variables = "CONNECT_KEY_CONVERTER=org.apache.kafka.connect.storage.StringConverter\nBOOTSTRAP_SERVERS=kafka:9092
        VALUE_CONVERTER=\"org.apache.kafka.connect.json.JsonConverter\"\nCONNECT_VALUE_CONVERTER_SCHEMAS_ENABLE=false";
    let environment: String =
        variables.lines().map(|line| format!("      - {}\n", line.trim())).collect();
    let compose = format!("services:\n  db: {{}}\n  connect:\n    environment:\n{environment}");
    let variables = &format!("export {variables}");
    let expected = json!({
        "WALPOST_BROKERS": "kafka:9092", "WALPOST_DATABASE_URL": "postgres://relay@db:5432/shop", "WALPOST_LAYOUT": "debezium",
        "WALPOST_OMIT_MEMBERS": "null,empty-array", "WALPOST_PAYLOAD_FORMAT": "expanded-json", "WALPOST_PUBLICATION": "dbz_publication",
        "WALPOST_SLOT": "debezium", "WALPOST_TABLE": "public.outbox", "WALPOST_TOPIC_TEMPLATE": "{aggregatetype}.events",
    });
    for (name, text, worker) in [
        ("a.json", connector().to_string(), Some(CONVERTERS)),
        (
            "a",
            format!("\u{feff}{:#}", json!({ "name": "a", "config": connector() }))
                .replace('\n', "\r\n"),
            Some(variables),
        ),
        (
            "a.properties",
            format!("# A comment\n\n{}", lines(" = ", "")).replace('\n', " \r\n"),
            Some(CONVERTERS),
        ),
        (
            "a.json",
            json!({ "a": { "info": { "config": connector() } } }).to_string(),
            Some(&compose),
        ),
        ("a.yaml", strimzi.clone(), Some(&cluster)),
        ("a", format!("{cluster}---\n{strimzi}").replace('\n', "\r\n"), None),
    ] {
        let report = import(name, &text, worker, &["--json"]).json();
        assert_eq!(
            (&report["variables"], &report["unsupported"]),
            (&expected, &json!([])),
            "{text}"
        );
    }
}

#[test]
fn it_asks_for_converters_and_says_where_a_file_is_wrong() {
    let asked = import("a.json", &connector().to_string(), None, &[]);
    asked.exits(2, &["has no key.converter or value.converter", "--worker-config", "partition"]);
    assert_eq!(asked.stdout, "");
    for (name, text, cause) in [
        (
            "a.json",
            "{\n\"database.password\": hunter2}",
            "is not valid JSON: expected value at line 2",
        ),
        ("a.yaml", "a: 1\nb: \"hunter2\n", "is not valid YAML: see line"),
        ("a.properties", "a.b=hunter2\\u12", "line 1"),
        ("a.json", "{}", "has no connector.class"),
    ] {
        import(name, text, None, &[]).exits(2, &[cause]);
    }
    let enveloped = CONVERTERS.replace("=false", "=true");
    let unsupported = import("a.json", &connector().to_string(), Some(&enveloped), &[]);
    unsupported.exits(1, &["1 unsupported part", "schemas.enable=false"]);
    assert!(
        unsupported.stdout.starts_with("WALPOST_")
            && unsupported.stdout.contains("# The cut-over:")
    );
}

#[test]
fn a_shell_reads_each_value_as_it_is_and_runs_nothing() {
    let (files, mut config) = (SecretFiles::new(), connector());
    let nasty = r#"a'b"c $(touch ran) `touch ran` \ #;~"#;
    for name in ["table.field.event.key", "route.by.field", "table.field.event.payload"] {
        config[format!("transforms.route.{name}")] = nasty.into();
    }
    config["transforms.route.table.fields.additional.placement"] =
        format!("a:header:{nasty},b:header:$(touch ran)").into();
    config["transforms.route.table.field.event.id"] = "id\ntouch ran".into();
    config["publication.name"] = "a b$(touch ran)".into();
    config["database.dbname"] = "shop?password=hunter2".into();
    config["database.user"] = nasty.replace(';', "").into();
    config["a\ntouch ran\n\x1b[2J"] = "hunter2".into();
    config["table.include.list"] = "public.outbox,x\ntouch ran".into();
    let output = |flags| import("a.json", &config.to_string(), Some(CONVERTERS), flags);
    let (text, variables) = (
        output(&[]).exits(1, &[]).stdout.clone(),
        output(&["--json"]).report()["variables"].clone(),
    );
    assert!(!text.contains('\x1b') && variables["WALPOST_KEY_COLUMN"] == nasty, "{text}");
    files.write("walpost.env", text);
    for shell in ["sh", "bash"] {
        let mut load = Command::new(shell);
        let environment = succeeds(
            load.env_clear()
                .args(["-ec", "set -a; . ./walpost.env; env -0"])
                .current_dir(files.path("")),
        );
        let loaded = environment.split('\0').filter_map(|it| it.split_once('='));
        let loaded = loaded.filter(|(name, _)| name.starts_with("WALPOST_"));
        assert_eq!(loaded.collect::<Value>(), variables);
        assert!(!std::fs::exists(files.path("ran")).unwrap());
    }
}
