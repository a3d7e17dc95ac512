//! The files in deploy/, and the role and ACLs of docs/deployment.md.

use std::fs;
use std::process::Command;

use harness::*;
use serde_json::Value;

fn promtool() -> Command {
    Command::new(installed("WALPOST_TEST_PROMETHEUS_BIN").join("promtool"))
}

fn values_of<'a>(text: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    text.lines().filter_map(move |line| Some(line.split_once(key)?.1.trim()))
}

#[test]
fn each_alert_fires_when_it_should_and_has_a_runbook() {
    succeeds(promtool().args(["test", "rules"]).arg(in_repository("tests/alerts.test.yml")));
    let (rules, tests, runbook) = (
        read_from_repository("deploy/alerts.yml"),
        read_from_repository("tests/alerts.test.yml"),
        read_from_repository("docs/alerts.md"),
    );
    let names: Vec<_> = values_of(&rules, "- alert:").collect();
    assert_eq!(names, values_of(&runbook, "## ").collect::<Vec<_>>());
    let mut tested: Vec<_> = values_of(&tests, "- alertname:").collect();
    tested.dedup();
    assert_eq!(names, tested);
    let links: Vec<_> =
        names.iter().map(|name| format!("docs/alerts.md#{}", name.to_lowercase())).collect();
    assert_eq!(links, values_of(&rules, "runbook_url:").collect::<Vec<_>>());
}

#[test]
fn every_query_of_the_dashboard_has_an_answer_in_a_prometheus_that_scrapes_walpost() {
    let outbox = Outbox::new();
    let (walpost, _load) = (outbox.listening(&[]), VersionedWriters::start(&outbox));
    let (dir, port) = (tempfile::tempdir().unwrap(), free_port());
    let config = format!(
        "{{global: {{scrape_interval: 500ms}}, scrape_configs: [{{job_name: walpost, static_configs: [{{targets: ['127.0.0.1:{}']}}]}}]}}",
        walpost.port
    );
    fs::write(dir.path().join("config"), config).unwrap();
    let (bin, dir) = (installed("WALPOST_TEST_PROMETHEUS_BIN"), dir.path());
    let arguments = [
        format!("{}/prometheus", bin.display()),
        format!("--config.file={}/config", dir.display()),
        format!("--storage.tsdb.path={}/data", dir.display()),
        format!("--web.listen-address=127.0.0.1:{port}"),
    ];
    let _prometheus = BackgroundProcess::spawn(&dir.join("log"), &arguments);

    let dashboard: Value =
        serde_json::from_str(&read_from_repository("deploy/dashboard.json")).unwrap();
    let targets: Vec<_> = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap())
        .collect();
    assert!(targets.len() > 20);
    for target in targets {
        let query = target["expr"]
            .as_str()
            .unwrap()
            .replace("$slot", "walpost")
            .replace("$database", "postgres")
            .replace("$pipeline", "[0-9a-f]{8}")
            .replace("$__rate_interval", "1m");
        let encoded =
            percent_encoding::utf8_percent_encode(&query, percent_encoding::NON_ALPHANUMERIC);
        wait_until(&format!("{query} has a number"), || {
            let Some((200, body)) = http(port, "GET", &format!("/api/v1/query?query={encoded}"))
            else {
                return false;
            };
            let answer: Value = serde_json::from_str(&body).unwrap();
            answer["data"]["result"][0]["value"][1].as_str().is_some_and(|value| value != "NaN")
        });
    }

    let metrics = walpost.get("/metrics").1;
    fs::write(dir.join("metrics"), &metrics).unwrap();
    succeeds(
        promtool().args(["check", "metrics"]).stdin(fs::File::open(dir.join("metrics")).unwrap()),
    );
    let named = |text: &str| {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words
            .filter(|word| word.starts_with("walpost_"))
            .map(str::to_owned)
            .collect::<std::collections::BTreeSet<_>>()
    };
    let real = named(&values_of(&metrics, "# TYPE").collect::<Vec<_>>().join(" "));
    assert_eq!(named(&read_from_repository("docs/monitoring.md")), real);
    assert!(named(&read_from_repository("deploy/alerts.yml")).is_subset(&real));
}

#[test]
fn the_unit_and_the_deployment_start_walpost_with_secrets_from_files() {
    let outbox = Outbox::limited();
    let secrets = tempfile::tempdir().unwrap();
    let dir = secrets.path().to_str().unwrap();
    fs::write(format!("{dir}/database-url"), format!("{}\r\n", outbox.db.url)).unwrap();
    fs::write(
        format!("{dir}/kafka.properties"),
        format!("bootstrap.servers={}\n", outbox.kafka.brokers()),
    )
    .unwrap();

    let unit = read_from_repository("deploy/walpost.service");
    let start =
        values_of(&unit, "ExecStart=").next().unwrap().replace("${CREDENTIALS_DIRECTORY}", dir);
    let from_unit = Walpost::new(&start.split(' ').skip(1).collect::<Vec<_>>());
    let deployment = read_from_repository("deploy/kubernetes.yaml").replace("/etc/walpost", dir);
    let from_deployment = values_of(&deployment, "- {name: WALPOST_").fold(
        Walpost::new(&["run"]),
        |walpost, setting| {
            let (name, value) = setting.split_once(", value: ").unwrap();
            walpost.env(&format!("WALPOST_{name}"), value.trim_matches(['"', '}']))
        },
    );
    for walpost in [from_unit, from_deployment] {
        let port = free_port();
        let running = walpost.env("WALPOST_LISTEN", &format!("127.0.0.1:{port}")).spawn();
        let probes: Vec<_> = values_of(&deployment, "httpGet: {path:")
            .map(|rest| rest.split(',').next().unwrap())
            .collect();
        assert_eq!(probes.len(), 2);
        wait_until("both probes pass", || {
            probes
                .iter()
                .all(|path| http(port, "GET", path).is_some_and(|(status, _)| status == 200))
        });
        running.terminate().succeeds();
    }

    let copy = format!("{dir}/walpost.service");
    fs::write(&copy, unit.replace("/usr/local/bin/walpost", env!("CARGO_BIN_EXE_walpost")))
        .unwrap();
    let complaints = succeeds(Command::new("systemd-analyze").args(["verify", "--man=no", &copy]));
    assert!(!complaints.contains("walpost.service"), "{complaints}");
    assert_eq!(values_of(&unit, "RestartPreventExitStatus=").collect::<Vec<_>>(), ["2 3 4"]);
}

#[test]
fn the_printed_role_and_the_documented_acls_are_enough() {
    let kafka = Kafka::start(1, "");
    let mut outbox = Outbox::bare_on(Postgres::start(""), &kafka);
    outbox.sql(
        "REVOKE ALL ON DATABASE postgres FROM PUBLIC; REVOKE ALL ON SCHEMA public FROM PUBLIC",
    );
    let script = outbox.init(&["--print-sql", "--role", "Re'lay"]).stdout;
    let (objects, slot) = script.split_once("COMMIT;").unwrap();
    [&format!("{objects} COMMIT"), slot].iter().for_each(|step| outbox.sql(step));
    outbox.db.url = outbox.postgres.url("Re'lay", "postgres");
    let acl = |operations: &[&str], resource: &[&str]| {
        let operations = operations.iter().flat_map(|operation| ["--operation", operation]);
        let arguments: Vec<_> = ["--add", "--allow-principal", "User:relay"]
            .into_iter()
            .chain(operations)
            .chain(resource.iter().copied())
            .collect();
        kafka.tool("AclCommand", &arguments, "");
    };
    acl(&["Write"], &["--topic", &outbox.topic]);
    acl(&["Write"], &["--transactional-id", "walpost-", "--resource-pattern-type", "prefixed"]);
    acl(&["Read", "Write", "Create"], &["--topic", "walpost.checkpoints"]);

    let old = outbox.old_partition(9);
    outbox.insert_aged(1..=10, 9);
    outbox.sql("INSERT INTO outbox (topic, key, headers) VALUES ($topic, 'k0', '1')");
    outbox.insert_aged(11..=20, 2);
    let run = |mode: &[&str]| {
        outbox.catch_up_over_sasl("SCRAM-SHA-512", PASSWORD).args(mode).args(PARK).finish()
    };
    run(EXACTLY_ONCE).exits(0, &["parked=11", &format!("detached public.{old}"), "moved 10 rows"]);
    outbox
        .parked(&[
            "skip",
            "--event-id",
            &outbox.db.value("SELECT min(position) FROM walpost.parked"),
        ])
        .succeeds();
    run(AT_LEAST_ONCE).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 20);

    acl(&["Read", "DescribeConfigs"], &["--topic", &outbox.topic]);
    let command =
        |name: &[&str]| outbox.command_over_sasl(name, "SCRAM-SHA-512", PASSWORD).finish();
    assert_eq!(command(&["verify", "--json"]).json()["counts"]["delivered"], 20);
    assert!(
        !command(&["doctor", "--delivery", "exactly-once"]).succeeds().stdout.contains("skipped")
    );
    command(&["replay", "--all"]).succeeds();
    let may_write = "SELECT has_table_privilege('Re''lay', 'outbox', 'INSERT, UPDATE, DELETE, TRUNCATE') OR rolsuper FROM pg_roles WHERE rolname = 'Re''lay'";
    assert_eq!(outbox.db.value(may_write), "f");
}
