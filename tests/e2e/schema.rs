//! The `walpost` schema: its upgrade, and who may use it.

use harness::*;

/// As the release that had this version of the schema made it.
fn at_version(version: u32) -> Outbox<'static> {
    let outbox = Outbox::bare();
    let script = outbox.init(&["--no-partitions", "--print-sql"]).stdout;
    let (objects, slot) = script.split_once("COMMIT;").unwrap();
    let objects =
        objects.replace(&format!("schema_version) = {version} THEN"), "schema_version) = 0 THEN");
    let (objects, _) = objects.split_once("-- An age that is given").unwrap();
    outbox.sql(&format!("{objects} END $walpost$; COMMIT"));
    let alter = |change| {
        if version < 3 {
            outbox.sql(&format!("ALTER TABLE walpost.progress {change}"));
        }
    };
    alter("ADD noted_by xid8");
    outbox.sql(slot);
    alter("DROP noted_by");
    outbox
}

#[test]
fn version_3_serves_every_command_and_init_upgrades_it_with_its_horizon() {
    let outbox = at_version(3);
    for (first, is_upgraded) in [(1, false), (21, true)] {
        outbox.insert(first..=first + 9, 2);
        outbox.catch_up(&[EXACTLY_ONCE, PARK].concat()).succeeds();
        if is_upgraded {
            outbox.init(&[]).exits(0, &["upgraded the walpost schema from version 3 to 4"]);
        }
        let doctor = outbox.command("doctor", &[]).finish().stdout;
        assert_eq!(doctor.contains("needs version 4"), !is_upgraded, "{doctor}");
        outbox.drop_slot();
        outbox.insert(first + 10..=first + 19, 2);
        assert_eq!(outbox.recover(&["--json"]).json()["rows"], 10);
    }
    outbox.assert_delivered(EXACTLY_ONCE, 40);
}

#[test]
fn init_upgrades_version_2_with_its_parked_events_and_during_a_gap() {
    let outbox = at_version(2);
    outbox.insert(1..=10, 2);
    outbox.sql("INSERT INTO outbox (topic) VALUES ('a b')");
    outbox.catch_up(PARK).succeeds();
    outbox.verify(&[]).succeeds();
    outbox.drop_slot();
    outbox.insert(11..=20, 2);
    outbox.recover(&[]).exits(4, &["needs version 3", "walpost init"]);
    outbox
        .init(&[])
        .exits(4, &["upgraded the walpost schema from version 2 to 4", "walpost recover"]);
    assert_eq!(outbox.recover(&["--json"]).json()["parked"], 1);
    outbox.assert_delivered(EXACTLY_ONCE, 20);
}

#[test]
fn init_upgrades_version_1_and_keeps_the_pipeline() {
    let outbox = at_version(1);
    let id = outbox.pipeline_id();
    outbox.insert(1..=10, 2);
    outbox.catch_up(EXACTLY_ONCE).succeeds();
    outbox.catch_up(PARK).exits(4, &["needs version 2 of the walpost schema", "walpost init"]);
    outbox.parked(&["list"]).exits(4, &["walpost init"]);
    outbox.sql("CREATE ROLE other LOGIN REPLICATION");
    let as_other = ["init", "--database-url", &outbox.postgres.url("other", "postgres")];
    Walpost::new(&as_other).finish().exits(4, &["only its owner", "as role postgres"]);

    let walpost = outbox.stream(EXACTLY_ONCE);
    outbox.init(&[]).exits(0, &["upgraded the walpost schema from version 1 to 4"]);
    assert_eq!(outbox.init(&[]).succeeds().stderr, "");
    outbox.insert(11..=20, 2);
    outbox.db.wait_for_slot();
    walpost.terminate().succeeds();
    outbox.sql("INSERT INTO outbox (topic) VALUES ('a b')");
    outbox.catch_up(&[EXACTLY_ONCE, PARK].concat()).exits(0, &["parked=1"]);
    outbox.assert_delivered(EXACTLY_ONCE, 20);
    assert_eq!(outbox.pipeline_id(), id);
}

#[test]
fn parking_needs_a_pipeline_record() {
    let outbox = Outbox::unrecorded_on(Postgres::start(""), Kafka::shared());
    outbox.catch_up(PARK).exits(4, &["needs a pipeline record", "walpost init"]);
}

#[test]
fn public_has_only_what_the_docs_say_and_every_function_pins_its_search_path() {
    let outbox = Outbox::limited();
    let functions = |condition: &str| {
        outbox.db.column(&format!("SELECT proname FROM pg_proc WHERE pronamespace = 'walpost'::regnamespace AND {condition} ORDER BY 1"))
    };
    assert_eq!(
        functions(
            "(proconfig && ARRAY['search_path=pg_catalog, pg_temp', 'search_path=pg_temp']) IS NOT TRUE"
        ),
        functions("proname = 'maintain' AND NOT prosecdef")
    );
    assert_eq!(
        functions("has_function_privilege('public', oid, 'EXECUTE')"),
        [
            "maintain",
            "maintain_as_owner",
            "note_gap",
            "note_progress",
            "parked_figures",
            "partition_figures",
            "read_parked",
            "take_parking",
            "write_parking"
        ]
    );
    let grants =
        "SELECT table_name || ' ' || privilege_type FROM information_schema.table_privileges
                  WHERE table_schema = 'walpost' AND grantee = 'PUBLIC' ORDER BY 1";
    assert_eq!(
        outbox.db.column(grants),
        [
            "parking SELECT",
            "partitions SELECT",
            "pipelines SELECT",
            "progress SELECT",
            "retention SELECT",
            "schema_version SELECT"
        ]
    );
}

#[test]
fn the_streaming_role_parks_with_no_grant_and_an_operator_gets_the_grants_named() {
    let mut outbox = Outbox::limited();
    outbox.sql("CREATE ROLE relay LOGIN REPLICATION; CREATE ROLE oncall LOGIN");
    outbox.insert_versions("k", 1..=3, 2);
    outbox.db.url = outbox.postgres.url("relay", "postgres");
    let _walpost = outbox.stream(PARK);
    outbox.db.wait_for_slot();

    outbox.db.url = outbox.postgres.url("oncall", "postgres");
    let mut oncall = postgres::Client::connect(&outbox.db.url, postgres::NoTls).unwrap();
    let peek = "SELECT walpost.read_parked(id, active_pid, 1000) FROM walpost.pipelines, pg_replication_slots";
    assert!(
        format!("{:?}", oncall.simple_query(peek).unwrap_err()).contains("does not hold the slot")
    );
    let skip = || outbox.parked(&["skip", "--event-id", &event_id("k", 2)]);
    skip().exits(4, &["may not work with parked events"]);
    outbox.sql("GRANT SELECT ON walpost.parked TO oncall");
    outbox.sql(skip().exits(4, &[]).next().split_once(": ").unwrap().1);
    skip().succeeds();
    outbox.wait_for_drain();
    assert_eq!(outbox.db.column("SELECT role FROM walpost.actions"), ["oncall"]);
    assert_eq!(versions_of("k", &outbox.records(), EXACTLY_ONCE), [1, 3]);
}
