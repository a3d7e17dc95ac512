//! The `walpost` schema: its upgrade, and who may use it.

use harness::*;

/// The SQL with which `init` made each older version. It is frozen, so that a change to today's SQL
/// cannot also change what an upgrade starts from.
fn frozen_script(version: u32) -> &'static str {
    match version {
        1 => include_str!("../fixtures/schema-1/init-plain.sql"),
        2 => include_str!("../fixtures/schema-2/init-plain.sql"),
        3 => include_str!("../fixtures/release-0c46af5/init.sql"),
        _ => panic!("no script of version {version} is kept"),
    }
}

/// Runs the two steps of a script that `init --print-sql` printed, each in its own transaction.
fn run_script(outbox: &Outbox, script: &str) {
    let (objects, slot) = script.split_once("COMMIT;").unwrap();
    outbox.db.execute(&format!("{objects} COMMIT"));
    outbox.db.execute(slot);
}

pub fn at_version(version: u32) -> Outbox<'static> {
    let outbox = Outbox::bare();
    run_script(&outbox, frozen_script(version));
    assert_eq!(outbox.db.value("SELECT version FROM walpost.schema_version"), version.to_string());
    outbox
}

#[track_caller]
fn upgrade(outbox: &Outbox, from: u32) {
    outbox.init(&[]).exits(0, &[&format!("upgraded the walpost schema from version {from} to 4")]);
}

/// Every object of the schema as `pg_dump` writes it. That includes columns, defaults, constraints,
/// indexes, triggers, function bodies and settings, owners, grants and comments.
pub fn definitions(outbox: &Outbox) -> Vec<String> {
    let url = outbox.postgres.url("postgres", &outbox.db.value("SELECT current_database()"));
    let mut pg_dump = outbox.postgres.program("pg_dump");
    let dump = succeeds(pg_dump.args(["--schema-only", "--schema=walpost", &url]));
    assert!(dump.contains("CREATE FUNCTION walpost.note_progress"), "{dump}");
    // The psql commands \restrict and \unrestrict carry a random key.
    let lines: Vec<_> = dump.lines().filter(|line| !line.starts_with('\\')).collect();
    lines.join("\n").split("\n-- Name: ").map(str::to_owned).collect()
}

#[track_caller]
fn assert_same_schema(upgraded: &Outbox, new: &Outbox) {
    assert_same_definitions(&definitions(upgraded), &definitions(new));
}

#[track_caller]
pub fn assert_same_definitions(upgraded: &[String], new: &[String]) {
    let only_in = |these: &[String], others: &[String]| -> String {
        these.iter().filter(|object| !others.contains(object)).cloned().collect()
    };
    assert!(
        upgraded == new,
        "only in the upgraded schema:\n{}\nonly in the new schema:\n{}",
        only_in(upgraded, new),
        only_in(new, upgraded)
    );
}

#[test]
fn a_schema_upgraded_from_any_version_equals_a_new_one() {
    let new = Outbox::new();
    for version in 1..=3 {
        let by_init = at_version(version);
        upgrade(&by_init, version);
        assert_same_schema(&by_init, &new);

        let by_script = at_version(version);
        run_script(&by_script, &new.init(&["--print-sql"]).stdout);
        assert_same_schema(&by_script, &new);
        assert_eq!(by_script.db.value("SELECT version FROM walpost.schema_version"), "4");
    }
}

/// Puts a row in each table that version 2 added. The parked event has this number as its payload.
fn fill_tables_of_version_2(outbox: &Outbox, number: u32) {
    let (first, second) = ("0001-0000000000000001-00000000", "0001-0000000000000002-00000000");
    outbox.sql(&format!(
        "INSERT INTO walpost.parking (pipeline, slot, revision, newest) SELECT id, slot, 2, '{second}' FROM walpost.pipelines;
         INSERT INTO walpost.outcomes (pipeline, position, topic, outcome) SELECT id, '{first}', $topic, 'skip' FROM walpost.pipelines;
         INSERT INTO walpost.actions (pipeline, position, action) SELECT id, '{first}', 'skip' FROM walpost.pipelines;
         INSERT INTO walpost.parked (pipeline, position, unit, topic, key, headers, payload, is_stuck, cause)
         SELECT id, '{second}', sha256('k' || int8send(length($topic)) || $topic || 'parked'), $topic, 'parked', '', '{number}', true, 'a test'
         FROM walpost.pipelines;
         SELECT walpost.next_version('order')"
    ));
}

/// The rows of each table but `schema_version`, as the table's name and a JSON array.
fn rows_by_table(outbox: &Outbox) -> Vec<(String, String)> {
    let tables = outbox.db.column(
        "SELECT tablename FROM pg_tables WHERE schemaname = 'walpost' AND tablename <> 'schema_version'",
    );
    let with_rows = |table: String| {
        let rows = outbox.db.value(&format!("SELECT jsonb_agg(t) FROM walpost.{table} t"));
        assert_ne!(rows, "", "the test put nothing in walpost.{table}");
        (table, rows)
    };
    tables.into_iter().map(with_rows).collect()
}

#[test]
fn an_upgrade_from_any_version_keeps_every_row_and_the_pipeline_goes_on() {
    for version in 1..=3 {
        let outbox = at_version(version);
        outbox.insert(1..=10, 2);
        let has_parking = version >= 2;
        if has_parking {
            fill_tables_of_version_2(&outbox, 11);
        }
        let before = rows_by_table(&outbox);

        upgrade(&outbox, version);
        assert_eq!(outbox.init(&[]).succeeds().stderr, "");
        for (table, rows) in before {
            // Containment allows for the columns that the upgrade adds.
            let is_kept = format!(
                "SELECT jsonb_agg(t) @> $${rows}$$ AND count(*) = jsonb_array_length($${rows}$$) FROM walpost.{table} t"
            );
            assert_eq!(outbox.db.value(&is_kept), "t", "{table} of version {version} had {rows}");
        }

        if has_parking {
            assert_eq!(outbox.db.value("SELECT walpost.next_version('order')"), "2");
            outbox.parked(&["retry", "--all"]).succeeds();
        }
        let _walpost = outbox.stream(&[EXACTLY_ONCE, PARK].concat());
        outbox.wait_for_drain();
        outbox.assert_delivered(EXACTLY_ONCE, 10 + u32::from(has_parking));
    }
}

#[test]
fn an_upgrade_keeps_owners_and_the_privileges_that_users_changed() {
    let outbox = Outbox::bare();
    outbox.sql("CREATE ROLE app SUPERUSER; CREATE ROLE oncall; SET ROLE app");
    run_script(&outbox, frozen_script(3));
    outbox.sql(
        "RESET ROLE;
         GRANT EXECUTE ON FUNCTION walpost.next_version TO PUBLIC;
         REVOKE EXECUTE ON FUNCTION walpost.parked_figures FROM PUBLIC;
         GRANT EXECUTE ON FUNCTION walpost.decide TO oncall;
         GRANT SELECT ON walpost.parked TO oncall;
         REVOKE SELECT ON walpost.partitions FROM PUBLIC;
         REVOKE USAGE ON SCHEMA walpost FROM PUBLIC",
    );
    // With the oids, this also shows that nothing was dropped and made again. Version 4 has no publication_entry.
    let privileges = "
        SELECT concat_ws(' ', oid, nspname, nspowner::regrole, nspacl) FROM pg_namespace WHERE nspname = 'walpost'
        UNION ALL
        SELECT concat_ws(' ', oid, relname, relowner::regrole, relacl) FROM pg_class WHERE relnamespace = 'walpost'::regnamespace
        UNION ALL
        SELECT concat_ws(' ', oid, proname, proowner::regrole, proacl) FROM pg_proc
        WHERE pronamespace = 'walpost'::regnamespace AND proname <> 'publication_entry'";
    let before = outbox.db.column(privileges);

    upgrade(&outbox, 3);
    let after = outbox.db.column(privileges);
    let changed: Vec<_> = before.iter().filter(|object| !after.contains(object)).collect();
    assert!(changed.is_empty(), "{changed:#?} became {after:#?}");
}

#[test]
fn only_the_owner_upgrades_and_needs_no_privilege_on_the_database() {
    let mut outbox = Outbox::bare();
    outbox.sql(
        "CREATE ROLE app LOGIN SUPERUSER REPLICATION; CREATE ROLE other LOGIN REPLICATION; SET ROLE app",
    );
    run_script(&outbox, frozen_script(1));
    outbox.sql("RESET ROLE; ALTER ROLE app NOSUPERUSER");

    outbox.db.url = outbox.postgres.url("other", "postgres");
    outbox.init(&[]).exits(4, &["only its owner", "as role app"]);
    outbox.db.url = outbox.postgres.url("app", "postgres");
    upgrade(&outbox, 1);
}

#[test]
fn a_publication_of_all_tables_does_not_stop_an_upgrade() {
    let outbox = at_version(1);
    outbox.sql("CREATE PUBLICATION everything FOR ALL TABLES");
    upgrade(&outbox, 1);
}

#[test]
fn a_leader_streams_and_parks_through_an_upgrade() {
    let outbox = at_version(3);
    let walpost = outbox.stream(&[EXACTLY_ONCE, PARK].concat());
    let send_and_park = |numbers| {
        outbox.insert(numbers, 2);
        outbox.sql("INSERT INTO outbox (topic) VALUES ('a b')");
    };
    send_and_park(1..=10);
    upgrade(&outbox, 3);
    send_and_park(11..=20);
    outbox.db.wait_until("count(*) = 2 FROM walpost.parked");
    outbox.db.wait_for_slot();
    walpost.terminate().succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 20);
}

#[test]
fn version_3_is_served_and_keeps_its_horizon_through_an_upgrade() {
    let outbox = at_version(3);
    for (first, is_upgraded) in [(1, false), (21, true)] {
        outbox.insert(first..=first + 9, 2);
        outbox.catch_up(&[EXACTLY_ONCE, PARK].concat()).succeeds();
        if is_upgraded {
            upgrade(&outbox, 3);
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
fn the_advice_to_upgrade_version_3_names_the_owner_for_another_role() {
    let mut outbox = at_version(3);
    outbox.sql("CREATE ROLE relay LOGIN REPLICATION");
    let owner = std::mem::replace(&mut outbox.db.url, outbox.postgres.url("relay", "postgres"));
    let doctor = outbox.command("doctor", &[]).finish().stdout;
    assert!(doctor.contains("needs version 4") && doctor.contains("$OWNER_URL"), "{doctor}");
    let redirect = ["--topic", "ordres", "--to-topic", &outbox.topic];
    let refused = outbox.command("redirect", &redirect).finish();
    let advice = refused.exits(4, &["needs version 4"]).advice();
    advice.env("OWNER_URL", &owner).follow(&outbox.db).succeeds();
    assert_eq!(outbox.db.value("TABLE walpost.schema_version"), "4");
}

#[test]
fn every_command_but_init_refuses_versions_1_and_2_and_says_to_run_init() {
    for version in 1..=2 {
        let outbox = at_version(version);
        let refusals = [
            outbox.catch_up(&[]),
            outbox.parked(&["list"]),
            outbox.maintain(),
            outbox.verify(&[]),
            outbox.replay(&["--missing"]),
            outbox.recover(&[]),
            outbox.teardown(&[]),
            outbox.status(&[]).finish(),
        ];
        let says = [&format!("schema has version {version}")[..], "Next: walpost init"];
        for refusal in refusals {
            refusal.exits(4, &says);
        }
        // doctor reports it as it does any problem, on its standard output and with exit code 1.
        let doctor = outbox.command("doctor", &[]).finish().exits(1, &[]).stdout.clone();
        assert!(says.iter().all(|text| doctor.contains(text)), "{doctor}");
        assert_eq!(outbox.db.slots(), ["walpost"]);
        outbox.catch_up(&[]).advice().follow(&outbox.db).succeeds();
        outbox.catch_up(&[]).succeeds();
    }
}

#[test]
fn an_upgrade_from_version_2_notes_that_the_slot_is_a_failover_slot() {
    let outbox = Outbox::bare_on(Postgres::start_18(""), Kafka::shared());
    run_script(&outbox, frozen_script(2));
    upgrade(&outbox, 2);
    assert_eq!(outbox.db.value("SELECT failover FROM walpost.pipelines"), "t");
}

#[test]
fn init_does_not_take_a_users_table_for_one_of_its_own() {
    let outbox = Outbox::bare();
    outbox.sql("CREATE SCHEMA walpost; CREATE TABLE walpost.outcomes (mine int)");
    outbox.init(&["--no-partitions"]).exits(4, &["outcomes", "already exists"]);
}

#[test]
fn init_upgrades_the_schema_during_a_gap_so_that_recover_can_close_it() {
    let outbox = at_version(2);
    outbox.drop_slot();
    outbox.insert(1..=10, 2);
    outbox
        .init(&[])
        .exits(4, &["upgraded the walpost schema from version 2 to 4", "walpost recover"]);
    assert_eq!(outbox.recover(&["--json"]).json()["sent"], 10);
    outbox.assert_delivered(EXACTLY_ONCE, 10);
}

#[test]
fn the_printed_sql_leaves_a_newer_schema_alone() {
    let outbox = Outbox::new();
    outbox.sql("UPDATE walpost.schema_version SET version = 999; DROP FUNCTION walpost.note_gap");
    let before = definitions(&outbox);
    run_script(&outbox, &outbox.init(&["--print-sql"]).stdout);
    assert_eq!(definitions(&outbox), before);
    assert_eq!(outbox.db.value("SELECT version FROM walpost.schema_version"), "999");
}

#[test]
fn parking_needs_a_pipeline_that_init_has_set_up() {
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
        functions("proname IN ('maintain', 'maintain_until_done') AND NOT prosecdef")
    );
    assert_eq!(
        functions("has_function_privilege('public', oid, 'EXECUTE')"),
        [
            "maintain",
            "maintain_as_owner",
            "maintain_until_done",
            "matching_tables",
            "note_delivered",
            "note_gap",
            "note_progress",
            "note_server",
            "note_settings",
            "note_tables",
            "note_trouble",
            "parked_figures",
            "parked_topics",
            "partition_figures",
            "read_parked",
            "read_queues",
            "read_trouble",
            "redirect",
            "released_queues",
            "retry_topics",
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
            "pipeline_tables SELECT",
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
