//! Commands other than `run` take what they are not told from the pipeline record.

use harness::{Outbox, Walpost, unique};

const NAMES: [&str; 6] = ["--table", "app.events", "--publication", "Orders", "--slot", "orders"];

/// A pipeline with no default name, whose leader has sent one event with the header `tenant`.
fn with_own_names() -> Outbox<'static> {
    let outbox = Outbox::bare();
    outbox.sql("CREATE SCHEMA app");
    outbox.init(&[&NAMES[..], &["--no-partitions"]].concat()).succeeds();
    outbox.sql("INSERT INTO app.events (topic, key) VALUES ($topic, 'acme')");
    let flags = ["--header", "tenant=key", "--delivery", "exactly-once"];
    outbox.catch_up(&[&NAMES[..], &flags].concat()).succeeds();
    outbox
}

fn last_headers(outbox: &Outbox) -> [Option<String>; 2] {
    let record = outbox.records().pop().unwrap();
    ["tenant", "other"].map(|name| record.header(name).map(|value| value.to_string()))
}

#[test]
fn every_command_finds_the_only_pipeline_and_takes_one_set_of_flags() {
    let outbox = with_own_names();
    let brokers = outbox.kafka.brokers();
    let everything = [&NAMES[..], &["--header", "tenant=key", "-X", "client.id=test"]].concat();
    for flags in [&[][..], &["--slot", "orders"], &["--table", "app.events"], &everything] {
        for command in ["init", "status", "parked list", "maintain", "verify", "recover --dry-run"]
        {
            let command: Vec<_> = command.split(' ').collect();
            let connection = ["--database-url", &outbox.db.url, "--brokers", &brokers];
            let exit = Walpost::new(&command).args(&connection).args(flags).finish();
            assert_eq!((exit.code, &*exit.stderr), (Some(0), ""), "{command:?} {flags:?}");
        }
    }
    assert!(!outbox.has_table("outbox"));
    let doctor = outbox.command("doctor", &[]).finish();
    assert!(doctor.succeeds().stdout.contains("checkpoint"), "{}", doctor.stdout);
    assert!(!outbox.db.value("SELECT to_json(p) FROM walpost.pipelines p").contains(&brokers));

    outbox.command("teardown", &[]).finish().succeeds();
    assert_eq!(outbox.db.value("SELECT count(*) FROM pg_replication_slots"), "0");
}

#[test]
fn replay_sends_the_leaders_records_unless_a_flag_says_otherwise() {
    let outbox = with_own_names();
    outbox.replay(&["--all"]).succeeds();
    assert_eq!(last_headers(&outbox), [Some("acme".into()), None]);
    outbox.replay(&["--all", "--id-header", "other"]).succeeds();
    assert!(last_headers(&outbox).iter().all(Option::is_some));
    outbox.replay(&["--all", "--header", "other=key"]).exits(0, &["other record flags"]);
    assert_eq!(last_headers(&outbox), [None, Some("acme".into())]);

    // The release stored its flags as text alone.
    outbox.sql("UPDATE walpost.pipelines SET settings = NULL");
    outbox.replay(&["--all"]).succeeds();
    assert_eq!(last_headers(&outbox), [Some("acme".into()), None]);
}

#[test]
fn several_pipelines_are_listed_unless_one_has_the_default_slot() {
    let outbox = with_own_names();
    let other = ["--table", "invoices", "--publication", "invoices", "--no-partitions"];
    outbox.init(&[&other[..], &["--slot", "invoices"]].concat()).succeeds();
    let slot = |flags| {
        outbox.command("status", flags).args(&["--json"]).finish().json()["slot"]["name"].clone()
    };
    for command in ["status", "init", "teardown", "doctor"] {
        let listed = [
            "for table public.invoices",
            "--slot invoices",
            "for table app.events",
            "--slot orders",
        ];
        outbox.command(command, &[]).finish().exits(2, &listed);
    }
    outbox.verify(&[]).advice().choosing("app.events").follow(&outbox.db).succeeds();
    assert_eq!(slot(&["--table", "invoices"]), "invoices");
    outbox.init(&["--table", "outbox", "--no-partitions"]).succeeds();
    assert_eq!(slot(&[]), "walpost");
}

#[test]
fn verify_takes_the_topic_prefix_unless_the_pipeline_is_a_shadow() {
    let outbox = Outbox::bare();
    outbox.init(&["--slot", "shadow", "--no-partitions"]).succeeds();
    let (prefix, lone) = (unique("shadow") + ".", unique("lone") + ".");
    outbox.kafka.create_topic_named(&format!("{prefix}{}", outbox.topic), 3, &[]);
    outbox.insert(1..=2, 1);
    outbox.catch_up(&["--slot", "shadow", "--topic-prefix", &prefix]).succeeds();
    outbox.verify(&[]).succeeds();
    // The relay that the shadow is compared with has sent nothing.
    outbox.verify(&["--slot", "shadow"]).exits(1, &["2 events missing", "no prefix"]);
    outbox.verify(&["--slot", "shadow", "--topic-prefix", &prefix]).succeeds();

    // A prefixed topic that has no twin is the pipeline's own.
    outbox.kafka.create_topic_named(&format!("{lone}only-here"), 1, &[]);
    outbox.sql("DELETE FROM outbox; INSERT INTO outbox (topic) VALUES ('only-here')");
    outbox.catch_up(&["--slot", "shadow", "--topic-prefix", &lone]).succeeds();
    outbox.verify(&["--slot", "shadow"]).succeeds();
}
