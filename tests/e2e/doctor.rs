//! `walpost doctor`.

use harness::*;

/// Checks that the findings of this level are exactly those in `says`, and that each has a fix.
#[track_caller]
fn expect(exit: &Exit, level: &str, says: &[&str]) {
    let report = exit.report();
    let found: Vec<_> =
        report.as_array().unwrap().iter().filter(|finding| finding["level"] == level).collect();
    let is_said = |text: &&str| {
        found.iter().any(|finding| finding["message"].as_str().unwrap().contains(text))
    };
    assert!(found.len() == says.len() && says.iter().all(is_said), "{found:#?}");
    assert!(found.iter().all(|finding| finding["fix"].is_string()), "{found:#?}");
}

fn doctor(outbox: &Outbox, flags: &[&str]) -> Exit {
    outbox.command("doctor", &["--json"]).args(flags).finish()
}

#[test]
fn warnings_alone_leave_the_exit_code_at_0_and_a_leader_undisturbed() {
    let outbox = Outbox::new();
    let walpost = outbox.stream(&[EXACTLY_ONCE, &["--maintain-every", "never"]].concat());
    outbox.sql("SELECT pg_create_physical_replication_slot('standby')");
    outbox.insert_aged(1..=1, -30);
    outbox.db.wait_for_slot();
    let exit = doctor(&outbox, EXACTLY_ONCE);
    let failover = match outbox.db.value("SHOW server_version_num").parse().unwrap() {
        170_000.. => "synchronized_standby_slots",
        _ => "a promotion loses the slot",
    };
    let topics =
        [format!("{:?} has min.insync.replicas=1", outbox.topic), "walpost.checkpoints".into()];
    let warnings = [
        "max_slot_wal_keep_size",
        "superuser",
        "default partition",
        failover,
        &topics[0],
        &topics[1],
    ];
    expect(exit.succeeds(), "warning", &warnings);
    assert!(!walpost.terminate().succeeds().stderr.contains("WARN"));
    assert_eq!(outbox.db.slots(), ["standby", "walpost"]);
}

#[test]
fn it_reports_all_problems_at_once() {
    let outbox = Outbox::new();
    outbox.sql(
        "CREATE ROLE app LOGIN; GRANT SELECT ON outbox TO app; GRANT USAGE ON SCHEMA partman TO app; GRANT SELECT ON partman.part_config TO app;
         INSERT INTO outbox (topic) VALUES ('absent-topic'); UPDATE partman.part_config SET retention = '1 day';
         ALTER PUBLICATION walpost SET (publish = 'delete', publish_via_partition_root = false)",
    );
    outbox.sql("ALTER SYSTEM SET synchronous_standby_names = '*'");
    outbox.sql("SELECT pg_reload_conf()");
    outbox.db.wait_until("current_setting('synchronous_standby_names') = '*'");
    let as_app = [
        "doctor",
        "--json",
        "--database-url",
        &outbox.postgres.url("app", "postgres"),
        "--brokers",
        &outbox.kafka.brokers(),
    ];
    let exit = Walpost::new(&as_app)
        .args(&["--header", "a=nope", "--header", "b=nada", "--headers-column", "id"])
        .finish();
    let problems = [
        "synchronous_standby_names",
        "cannot log in",
        "via its root",
        "does not publish inserts",
        "has changed",
        "\"nope\"",
        "\"nada\"",
        "of type bigint",
        "a retention of its own",
        "\"absent-topic\" does not exist",
    ];
    expect(exit.exits(1, &["found 10 problems"]), "problem", &problems);
    expect(&exit, "warning", &["max_slot_wal_keep_size"]);
}

#[test]
fn it_changes_nothing_and_reports_an_unreachable_server() {
    let kafka = Kafka::start(1, "auto.create.topics.enable=true");
    let outbox = Outbox::bare_on(Postgres::start("wal_level = replica"), &kafka);
    let problems = [
        "wal_level",
        "table \"outbox\"",
        "publication \"walpost\"",
        "slot \"walpost\" does not",
        "exactly-once needs",
        "\"new\" does not exist",
    ];
    for _ in 0..2 {
        expect(
            doctor(&outbox, &[EXACTLY_ONCE, &["--topic", "new"]].concat()).exits(1, &[]),
            "problem",
            &problems,
        );
    }
    assert_eq!(outbox.db.value("SELECT count(*) FROM pg_class WHERE oid > 16383"), "0");
    assert_eq!(kafka.topics(), [outbox.topic.as_str()]);
    outbox.postgres.stop("fast");
    kafka.kill(0);
    expect(
        doctor(&outbox, &[]).exits(1, &[]),
        "problem",
        &["cannot connect to Postgres", "Kafka does not answer"],
    );
}

#[test]
fn it_finds_a_publication_that_was_created_after_its_slot() {
    let outbox = Outbox::bare();
    outbox.sql("CREATE TABLE outbox (topic text, key text, payload json)");
    outbox.sql("SELECT pg_create_logical_replication_slot('walpost', 'pgoutput')");
    outbox.insert(1..=1, 1);
    outbox.sql("CREATE PUBLICATION walpost FOR TABLE outbox");
    expect(doctor(&outbox, &[]).exits(1, &[]), "problem", &["from a time without publication"]);
}

/// Only the providers' settings and roles are imitated.
#[test]
fn the_traps_of_managed_postgres_are_named_with_the_providers_own_fix() {
    let mut outbox = Outbox::plain();
    let doctor = |outbox: &Outbox, setting: &str| {
        let options = format!("-c {setting}");
        outbox.command("doctor", &[]).env("PGOPTIONS", &options).finish().stdout
    };
    let exposed = "role anon may read or write public.outbox";
    outbox.sql("CREATE ROLE anon");
    assert!(!doctor(&outbox, "jit=off").contains("provider"));
    outbox.sql("GRANT INSERT ON outbox TO anon");
    assert!(doctor(&outbox, "jit=off").contains(exposed));

    outbox.drop_slot();
    outbox.sql("ALTER SYSTEM SET wal_level = replica");
    outbox.restart_postgres("fast");
    for (setting, texts) in [
        (
            "rds.logical_replication=off",
            ["rds.logical_replication to 1", "the provider's settings"],
        ),
        (
            "cloudsql.logical_decoding=off",
            ["cloudsql.logical_decoding to on", "the provider's settings"],
        ),
        ("azure.extensions=", ["the server parameter wal_level", "Azure has no such limit"]),
        ("neon.logical_replication_max_snap_files=300", ["the project's settings", "40 hours"]),
    ] {
        let report = doctor(&outbox, setting);
        assert!(texts.iter().all(|text| report.contains(text)), "{report}");
        assert!(!report.contains("ALTER SYSTEM"), "{report}");
    }
}
