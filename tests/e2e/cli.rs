//! Usage errors, help and logs.

use harness::*;

/// Nothing listens at this address. The tests that use it exit before they connect.
const UNREACHABLE_DATABASE: [&str; 2] = ["--database-url", "host=/nonexistent"];

#[test]
fn wrong_usage_exits_2_and_names_the_cause() {
    let brokers = format!("127.0.0.1:{}", free_port());
    Walpost::new(&["run"]).args(&UNREACHABLE_DATABASE).finish().exits(2, &["--brokers"]);
    for (flags, cause) in [
        (&["-X", "acks=1"][..], "acks cannot be changed"),
        (&["-X", "lingr.ms=1"], "lingr.ms"),
        (&["-X", "security.protocol=ssl", "-X", "ssl.ca.location=/nonexistent"], "ssl.ca.location"),
        (&["--kafka-config", "/nonexistent"], "cannot read /nonexistent"),
        (&["--kafka-config", "/dev/zero"], "larger than 1 MiB"),
        (&["--max-buffer", "lots"], "such as 16MiB"),
        (&["--shutdown-timeout", "0s"], "from 1s"),
        (&["--on-poison", "drop"], "dead-letter"),
        (&["--dead-letter-topic", "a b"], "1 to 249"),
        (&["--max-parked-keys", "0"], "1..=100000"),
        (&["--slot", "My-Slot"], "lower-case"),
        (&["--table", "a b"], "double quotes"),
        (&["--header", "type"], "NAME=COLUMN"),
        (&["--topic-template", "orders.{type"], "not closed"),
    ] {
        Walpost::new(&["run", "--brokers", &brokers])
            .args(&UNREACHABLE_DATABASE)
            .args(flags)
            .finish()
            .exits(2, &[cause]);
    }
}

#[test]
fn help_and_usage_errors_show_no_secret() {
    let url = "postgres://user:hunter2@%2Fnonexistent/db";
    for (arguments, code) in [
        (&["run", "--help"][..], 0),
        (&["init", "--help"], 0),
        (&[url], 2),
        (&["run", url], 2),
        (&["run", "--table", url], 2),
        (&["run", &format!("--databse-url={url}")], 2),
        (&["run", "-X", "sasl.password", "hunter2"], 2),
        (&["run", "-x", "sasl.password=hunter2"], 2),
        (&["init"], 5),
    ] {
        let walpost =
            Walpost::new(arguments).env("WALPOST_DATABASE_URL", url).env("DATABASE_URL", url);
        let exit = walpost.env("WALPOST_KAFKA_PROPERTY", "sasl.password=hunter2").finish();
        assert!(!format!("{:?}", exit.exits(code, &[])).contains("hunter2"), "{exit:?}");
    }
}

#[test]
fn variables_can_replace_flags_and_logs_can_be_json() {
    let outbox = Outbox::new();
    outbox.sql("INSERT INTO outbox (topic, key) VALUES ($topic, 'k'), (E'bad\\ntopic', 'k')");
    let exit = Walpost::new(&["run"])
        .env("WALPOST_DATABASE_URL", &outbox.db.url)
        .env("DATABASE_URL", UNREACHABLE_DATABASE[1])
        .env("WALPOST_BROKERS", &outbox.kafka.brokers())
        .env("WALPOST_HEADER", "a=key\nb=id")
        .env("WALPOST_UNTIL_CAUGHT_UP", "1")
        .env("WALPOST_LOG_FORMAT", "json")
        .finish();
    let lines = exit.exits(3, &[]).stderr.lines();
    let logs: Vec<serde_json::Value> =
        lines.map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(logs.iter().map(|log| &log["level"]).collect::<Vec<_>>(), ["INFO", "ERROR"]);
    assert!(logs[1]["next"].as_str().unwrap().contains("--skip-event"));
    let record = &outbox.records()[0];
    assert_eq!((record.header("a"), record.header("b")), (Some("k"), Some("1")));
}

#[test]
fn blank_kafka_variables_count_as_not_given() {
    let (outbox, file) = (Outbox::new(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, format!("bootstrap.servers={}", outbox.kafka.brokers())).unwrap();
    outbox.insert(1..=3, 1);
    let walpost = |arguments: &[&str]| {
        (Walpost::new(arguments).args(&["--database-url", &outbox.db.url]))
            .env("WALPOST_BROKERS", " ")
            .env("WALPOST_KAFKA_PROPERTY", "")
    };
    walpost(&["doctor", "--sample", "1"]).finish().succeeds();
    let file = ["--kafka-config", file.path().to_str().unwrap()];
    walpost(&["run", "--until-caught-up"]).args(&file).finish().succeeds();
    outbox.assert_delivered(AT_LEAST_ONCE, 3);
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = Walpost::new(&["completions", "bash"]).finish().succeeds().stdout.clone();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, script).unwrap();
    let ask = r#"source "$0"; COMP_WORDS=(walpost status --max); COMP_CWORD=2; _walpost walpost --max status; echo "${COMPREPLY[@]}""#;
    let output =
        std::process::Command::new("bash").args(["-c", ask]).arg(file.path()).output().unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), "--max-lag\n");
}
