//! Partition maintenance while the database changes around it: names, owners, zones and settings.

use harness::*;

/// Runs the test with the system's pg_partman, which on Debian 12 is 4.7, and with pg_partman 5.
fn on_each_partman(settings: &str, test: impl Fn(Outbox)) {
    for bin in ["WALPOST_PG_BIN", "WALPOST_TEST_PARTMAN5_BIN"] {
        test(Outbox::bare_on(
            Postgres::create(installed(bin), settings).started(),
            Kafka::shared(),
        ));
    }
}

const OUTBOX: &str = "(SELECT outbox FROM walpost.retention LIMIT 1)";

/// Drops the newest partition, and adds one for the day that was `days` ago.
fn leave_work(outbox: &Outbox, days: u32) {
    outbox.sql(&outbox.db.value(&format!(
        "SELECT format('DROP TABLE %s;
                        CREATE TABLE %s.old_{days} PARTITION OF %s FOR VALUES FROM (%L) TO (%L); ALTER TABLE %2$s.old_{days} OWNER TO %6$s',
                       child, relnamespace::regnamespace, oid::regclass, current_date - {days}, current_date - {days} + 1, relowner::regrole)
         FROM pg_class, walpost.ranges(oid) WHERE oid = {OUTBOX} ORDER BY span DESC LIMIT 1"
    )));
}

/// What the rounds change. A round that takes long leaves some of its work for the next.
fn actions(session: &Database) -> Vec<String> {
    let mut done = session.column("SELECT action FROM walpost.maintain() WHERE action <> 'kept'");
    if done.pop_if(|action| action == "more").is_some() {
        done.extend(actions(session));
    }
    done
}

/// Moves the horizon as a leader does, so that the next round drops what is detached.
fn advance_horizon(outbox: &Outbox) {
    outbox.sql("UPDATE walpost.progress SET horizon = pg_current_xact_id(), noted_by = pg_current_xact_id()");
}

#[test]
fn maintenance_follows_the_table_through_renames_under_any_session_settings() {
    on_each_partman("", |outbox| {
        outbox.init(&["--drop-after", "4d"]).succeeds();
        outbox.sql("CREATE UNIQUE INDEX ON partman.template_public_outbox (id); CREATE ROLE app");
        leave_work(&outbox, 10);
        assert_eq!(actions(&outbox.db), ["made", "detached"]);
        let changes = [
            "ALTER TABLE outbox RENAME TO \"Events\"",
            "ALTER SCHEMA public RENAME TO shop; CREATE SCHEMA public",
            "CREATE SCHEMA app AUTHORIZATION app; ALTER TABLE shop.\"Events\" SET SCHEMA app",
            "ALTER TABLE app.\"Events\" OWNER TO app",
            "ALTER TABLE app.\"Events\" RENAME created_at TO \"When\"",
            "ALTER TABLE app.\"Events\" RENAME TO \"with.dot\"",
            "ALTER TABLE app.\"with.dot\" RENAME TO events",
            "DROP TABLE partman.template_public_outbox",
            "DELETE FROM partman.part_config",
        ];
        let odd = outbox.postgres.connect("postgres");
        odd.execute(
            "SET standard_conforming_strings = off; SET DateStyle = 'SQL, DMY'; SET IntervalStyle = sql_standard;
             SET TimeZone = 'Asia/Kolkata'; SET search_path = ''; SET quote_all_identifiers = on; SET array_nulls = off",
        );
        for (days, change) in (11..).zip(changes) {
            outbox.sql(change);
            leave_work(&outbox, days);
            advance_horizon(&outbox);
            assert_eq!(actions(&odd), ["dropped", "made", "detached"], "{change}");
            if change.ends_with("TO events") {
                let newest = format!(
                    "(SELECT child FROM walpost.ranges({OUTBOX}) ORDER BY span DESC LIMIT 1)"
                );
                let unique = format!(
                    "SELECT count(*) FROM pg_index WHERE indisunique AND indrelid = {newest}"
                );
                assert_eq!(outbox.db.value(&unique), "1");
                assert_eq!(
                    outbox.db.value(&format!(
                        "SELECT relowner::regrole FROM pg_class WHERE oid = {newest}"
                    )),
                    "app"
                );
            }
        }
        outbox.sql("INSERT INTO app.events (topic, \"When\") VALUES ($topic, now() + '20 days')");
        assert_eq!(actions(&odd), ["moved"]);
        assert_eq!(odd.value("SELECT ahead FROM walpost.partition_figures('app.events')"), "8");
        assert_eq!(
            outbox.db.column("SELECT parent_table FROM partman.part_config"),
            ["app.events"]
        );
        assert_eq!(
            outbox.db.column("SELECT relname FROM pg_class WHERE relname ~ '^old_[0-9]+$'"),
            ["old_19"]
        );
        outbox.catch_up(&[]).succeeds();
        assert_eq!(outbox.values(), ["{}"]);
    });
}

#[test]
fn where_a_privilege_is_missing_the_advice_of_maintain_and_of_the_doctor_works() {
    let postgres = Postgres::create(installed("WALPOST_TEST_PARTMAN5_BIN"), "").started();
    let mut outbox = Outbox::bare_on(postgres, Kafka::shared());
    outbox.sql("CREATE ROLE deploy LOGIN REPLICATION; CREATE ROLE app; CREATE ROLE team; CREATE ROLE junior IN ROLE deploy;
                ALTER DATABASE postgres OWNER TO deploy");
    // From version 5.2, pg_partman needs no superuser.
    outbox.db.url = outbox.postgres.url("deploy", "postgres");
    outbox.init(&["--drop-after", "4d"]).succeeds();
    let give_all_to = |role: &str| {
        format!("DO $$ DECLARE t regclass; BEGIN FOR t IN SELECT relid FROM pg_partition_tree('outbox') LOOP
                 EXECUTE format('ALTER TABLE %s OWNER TO {role}', t); END LOOP; END $$")
    };
    let changes = [
        ("ALTER TABLE outbox OWNER TO app".into(), "rights of role app"),
        (give_all_to("team"), "rights of role team"),
        (give_all_to("junior"), "rights of role junior"),
        ("ALTER TABLE outbox OWNER TO postgres".into(), "rights of role postgres"),
        ("REVOKE ALL ON partman.part_config FROM deploy".into(), "may not use pg_partman"),
        ("DROP EXTENSION pg_partman".into(), "pg_partman is gone"),
        ("CREATE SCHEMA closed; GRANT USAGE ON SCHEMA closed TO deploy; ALTER TABLE outbox SET SCHEMA closed".into(), "lacks CREATE"),
    ];
    for (days, (change, says)) in (10..).zip(changes) {
        outbox.sql(&change);
        leave_work(&outbox, days);
        advance_horizon(&outbox);
        let advice = match days % 2 {
            0 => outbox.maintain().exits(4, &[says]).advice(),
            _ => outbox.command("doctor", &[]).finish().advice_about(says),
        };
        let done = advice.follow(&outbox.db).succeeds().stdout.clone();
        assert!(done.contains("made: ") && done.contains("detached: "), "{change}: {done}");
        assert_eq!(done.contains("dropped: "), days > 10, "{change}: {done}");
    }
    assert_eq!(outbox.db.value("SELECT pg_has_role('deploy', 'postgres', 'MEMBER')"), "f");
}

#[test]
fn init_makes_the_outbox_again_after_the_old_one_was_dropped_or_renamed() {
    on_each_partman("", |mut outbox| {
        let teardown = |outbox: &Outbox| {
            outbox.teardown(&[]).succeeds();
        };
        outbox.init(&[]).succeeds();
        teardown(&outbox);
        outbox.sql("DROP TABLE outbox");
        outbox.init(&[]).succeeds();
        assert_eq!((outbox.attached().len(), actions(&outbox.db).len()), (9, 0));
        assert_eq!(outbox.db.value("SELECT count(DISTINCT outbox) FROM walpost.retention FULL JOIN walpost.partitions USING (outbox)"), "1");

        teardown(&outbox);
        outbox.sql("ALTER TABLE outbox RENAME TO former");
        outbox.init(&[]).exits(4, &["names that are taken"]).advice().follow(&outbox.db).succeeds();
        assert_eq!(outbox.attached().len(), 9);
        let known = outbox.db.column("SELECT parent_table FROM partman.part_config ORDER BY 1");
        assert_eq!(known, ["public.former", "public.outbox"]);
        outbox.insert(1..=2, 1);
        outbox.catch_up(&[]).succeeds();
        assert_eq!(outbox.values(), ["1", "2"]);

        // A plain table has nothing to do with pg_partman, which here belongs to another role.
        outbox.sql("CREATE ROLE deploy LOGIN REPLICATION; CREATE ROLE relay REPLICATION");
        outbox.sql("CREATE DATABASE shop OWNER deploy");
        outbox
            .postgres
            .connect("shop")
            .execute("CREATE SCHEMA partman; CREATE EXTENSION pg_partman SCHEMA partman");
        outbox.db.url = outbox.postgres.url("deploy", "shop");
        outbox.init(&["--no-partitions", "--role", "relay", "--slot", "shop"]).succeeds();
    });
}

#[test]
fn partitions_leave_no_hole_where_the_clocks_skip_midnight_or_show_it_twice() {
    on_each_partman("", |outbox| {
        let unbroken_spans = "SELECT count(*) FROM (SELECT unnest(range_agg(span)) FROM walpost.ranges('outbox') WHERE upper(span) > now()) parts";
        for skip_in in [0, 3] {
            // In this zone the clocks go from 00:00 to 01:00 on one day, and from 01:00 to 00:00 two days later.
            // It is about noon there, so that its date is that of UTC throughout the test.
            let zone = outbox.db.value(&format!(
                "SELECT format('AAA%sBBB,%s/0,%s/1', extract(hour FROM utc) - 12, extract(doy FROM day) - 1, extract(doy FROM day + 2) - 1)
                 FROM timezone('UTC', now()) utc, CAST(utc::date + {skip_in} AS date) day"
            ));
            outbox.sql(&format!(
                "ALTER DATABASE postgres SET TimeZone = '{zone}'; SET TimeZone = '{zone}'"
            ));
            outbox.init(&[]).succeeds();
            let bounds = "SELECT span FROM walpost.ranges('outbox') ORDER BY 1";
            let made = outbox.db.column(bounds);
            assert!(
                made.iter().any(|span| span.split(',').next().unwrap().contains(" 01:00:00")),
                "{made:?}"
            );
            assert_eq!((made.len(), outbox.db.value(unbroken_spans)), (8, "1".into()), "{made:?}");

            // Maintenance makes the same partitions, for empty days and for days with rows.
            let drop_all = "SELECT 'DROP TABLE ' || string_agg(child::text, ', ') FROM walpost.ranges('outbox')";
            for rows in [0, 2 * 24 * 6] {
                outbox.sql(&outbox.db.value(drop_all));
                outbox.sql(&format!(
                    "INSERT INTO outbox (topic, created_at) SELECT 't', now() + n * interval '30 min' FROM generate_series(1, {rows}) n"
                ));
                outbox.maintain().succeeds();
                assert_eq!(outbox.db.column(bounds), made);
                assert_eq!(outbox.db.value("SELECT count(*) FROM outbox_default"), "0");
            }
            outbox.teardown(&["--force"]).succeeds();
            outbox.sql("DROP TABLE outbox");
        }

        // An earlier release let such a day's partition run until 01:00, and left the next day out.
        outbox.sql("ALTER DATABASE postgres SET TimeZone = 'America/Santiago'; SET TimeZone = 'America/Santiago'");
        outbox.init(&[]).succeeds();
        outbox.sql(
            "CREATE TABLE sunday PARTITION OF outbox FOR VALUES FROM ('2023-09-03 01:00') TO ('2023-09-04 01:00');
             INSERT INTO outbox (topic, created_at) VALUES ('t', '2023-09-04 12:00')",
        );
        let done = outbox.maintain().succeeds().stdout.clone();
        assert!(done.contains("moved: 1 row") && done.matches("detached: ").count() == 2, "{done}");
    });
}

#[test]
fn a_table_that_was_renamed_under_version_3_is_maintained_after_the_upgrade() {
    let outbox = Outbox::bare();
    outbox.db.execute(include_str!("../fixtures/release-0c46af5/init.sql"));
    let old = outbox.old_partition(9);
    outbox.insert_aged(1..=2, 9);
    outbox.sql("UPDATE partman.part_config SET premake = 8; ALTER TABLE outbox RENAME TO events");
    let doctor = outbox.command("doctor", &[]).finish();
    outbox.maintain().exits(4, &["does not know the table"]).advice().follow(&outbox.db).succeeds();
    doctor.advice_about("does not know").follow(&outbox.db).succeeds();
    let config = outbox.db.column("SELECT parent_table || premake FROM partman.part_config");
    assert_eq!(config, ["public.events8"]);
    assert_eq!(
        outbox.db.value("SELECT name FROM walpost.partitions WHERE state = 'detached'"),
        format!("public.{old}")
    );

    // The detached partition is read although no round has seen the new name of its schema.
    outbox.sql("ALTER SCHEMA public RENAME TO shop");
    outbox.drop_slot();
    assert_eq!(outbox.recover(&["--json"]).json()["sent"], 2);
}
