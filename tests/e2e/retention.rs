//! Making, detaching and dropping partitions, and emptying the default one.

use harness::*;

/// Runs the test with the system's pg_partman, which on Debian 12 is 4.7, and with pg_partman 5.
fn on_each_partman(before: &str, flags: &[&str], test: impl Fn(&Outbox)) {
    for bin in ["WALPOST_PG_BIN", "WALPOST_TEST_PARTMAN5_BIN"] {
        let postgres =
            Postgres::create(installed(bin), "timezone = 'America/New_York'\nautovacuum = off")
                .started();
        let outbox = Outbox::bare_on(postgres, Kafka::shared());
        outbox.sql(before);
        outbox.init(flags).succeeds();
        test(&outbox);
    }
}

fn drop_partitions_from(outbox: &Outbox, day: u32) {
    let sql = format!(
        "SELECT partition_table FROM generate_series({day}, 7) n,
         partman.show_partition_name('public.outbox', (now() + n * interval '1 day')::text)"
    );
    outbox.sql(&format!("DROP TABLE {}", outbox.db.column(&sql).join(", ")));
}

fn unversioned_records(outbox: &Outbox) -> Vec<Record> {
    outbox
        .records()
        .into_iter()
        .filter(|record| record.header("aggregate-version").is_none())
        .collect()
}

#[test]
fn the_leader_makes_detaches_and_drops_partitions_under_load() {
    on_each_partman("", &["--drop-after", "6d"], |outbox| {
        let ahead = outbox.attached();
        let [young, aged, old] = [2, 5, 9].map(|days| outbox.old_partition(days));
        [(1..=10, 9), (11..=20, 5), (21..=30, 2)]
            .into_iter()
            .for_each(|(numbers, days)| outbox.insert_aged(numbers, days));
        drop_partitions_from(outbox, 2);
        outbox.sql("CREATE ROLE relay LOGIN REPLICATION; CREATE ROLE reader; GRANT SELECT ON outbox TO reader");
        let versions = format!("SELECT xmin::text || ctid::text FROM {aged}");
        let (before, load) = (outbox.db.column(&versions), VersionedWriters::start(outbox));
        let url = outbox.postgres.url("relay", "postgres");
        let run = [
            "run",
            "--maintain-every",
            "1s",
            "--database-url",
            &url,
            "--brokers",
            &outbox.kafka.brokers(),
        ];
        let mut walpost = Walpost::new(&run).spawn();
        walpost.wait_for_log(&format!("dropped public.{old}"));

        let attached = outbox.attached();
        assert!(ahead.iter().chain([&young]).all(|name| attached.contains(name)), "{attached:?}");
        assert!(!attached.contains(&aged) && !outbox.has_table(&old));
        assert_eq!(outbox.db.column(&versions), before);
        assert_eq!(
            outbox.db.value(&format!("SELECT has_table_privilege('reader', '{aged}', 'SELECT')")),
            "t"
        );
        load.wait_for_more(50);
        load.finish(outbox);
        assert_eq!(assert_complete_and_ordered(&unversioned_records(outbox), 30), 0);
    });
}

#[test]
fn an_open_transaction_postpones_maintenance_and_no_insert_is_blocked() {
    on_each_partman("", &[], |outbox| {
        let (old, open) = (outbox.old_partition(9), outbox.postgres.connect("postgres"));
        let (_walpost, load) =
            (outbox.stream(&["--maintain-every", "never"]), VersionedWriters::start(outbox));
        open.execute("BEGIN; SELECT count(*) FROM outbox");
        outbox.maintain().exits(5, &["holds a lock", "try again"]);
        assert!(outbox.attached().contains(&old));
        open.execute("COMMIT");
        assert_eq!(outbox.maintain().succeeds().stdout, format!("detached: public.{old}\n"));
        assert_eq!(outbox.maintain().succeeds().stdout, "nothing to do\n");
        load.wait_for_more(10);
        load.finish(outbox);
    });
}

#[test]
fn nothing_is_detached_or_dropped_during_a_gap_whoever_runs_maintenance() {
    type Gap = (fn(&Outbox), &'static str);
    let gaps: [Gap; 4] = [
        (|outbox| outbox.drop_slot(), "is missing"),
        (|outbox| outbox.invalidate_slot(), "has lost its WAL"),
        (|outbox| outbox.sql("ALTER PUBLICATION walpost SET (publish = 'insert')"), "has a gap"),
        (
            |outbox| {
                outbox.sql("SELECT pg_replication_slot_advance('walpost', pg_current_wal_lsn())")
            },
            "has a gap",
        ),
    ];
    on_each_partman(
        "ALTER SYSTEM SET max_slot_wal_keep_size = '32MB'",
        &["--drop-after", "4d"],
        |outbox| {
            outbox.sql("SELECT pg_reload_conf()");
            for (number, (open_gap, says)) in (1..).zip(gaps) {
                let (due, old) = (outbox.old_partition(20 + number), 10 + number);
                outbox.maintain().succeeds();
                outbox.catch_up(&["--maintain-every", "never"]).succeeds();
                let name = outbox.old_partition(old);
                outbox.insert_aged(number..=number, old as i32);
                let attached = outbox.attached();
                drop_partitions_from(outbox, 7);
                open_gap(outbox);
                outbox.sql("SELECT partman.run_maintenance(); SELECT partman.run_maintenance('public.outbox')");
                outbox.maintain().exits(4, &[says, "walpost recover"]);
                // After noon pg_partman's own maintenance makes one day more.
                let now = outbox.attached();
                assert!(
                    attached.iter().all(|name| now.contains(name)),
                    "{attached:?} became {now:?}"
                );
                assert!(outbox.has_table(&due));

                outbox.recover(&["--force"]).succeeds();
                outbox.maintain().succeeds();
                assert!(!outbox.attached().contains(&name) && !outbox.has_table(&due));
            }
            outbox.assert_delivered(EXACTLY_ONCE, 4);
        },
    );
}

#[test]
fn maintenance_reports_an_unlogged_partition_and_leaves_it_attached() {
    let outbox = Outbox::new();
    outbox.sql("CREATE UNLOGGED TABLE fast PARTITION OF outbox FOR VALUES FROM ('2000-01-01') TO ('2000-01-02')");
    outbox.maintain().exits(4, &["public.fast are not streamed"]);
    assert!(outbox.attached().contains(&"fast".into()));
}

#[test]
fn a_detached_partition_is_dropped_only_if_asked_and_once_its_rows_are_delivered() {
    let outbox = Outbox::new();
    let old = outbox.old_partition(9);
    let is_kept_for = |reason: &str| {
        outbox.maintain().succeeds().stdout.contains(reason) && outbox.has_table(&old)
    };
    outbox.insert_aged(1..=10, 9);
    outbox.sql("INSERT INTO outbox (topic, created_at) VALUES ('a b', now() - interval '9 days')");
    assert!(is_kept_for("detached") && is_kept_for("nothing to do"));
    outbox.init(&["--drop-after", "1 week"]).succeeds();
    assert!(is_kept_for("known to be delivered"));
    outbox.catch_up(PARK).succeeds();
    assert!(is_kept_for("are parked"));

    outbox.parked(&["skip", "--topic", "a b"]).succeeds();
    outbox.init(&["--drop-after", "never"]).succeeds();
    outbox.catch_up(&[]).succeeds();
    assert!(is_kept_for("nothing to do"));
    outbox.init(&["--drop-after", "7d"]).succeeds();
    outbox.init(&[]).succeeds();
    assert!(!is_kept_for("dropped") && !outbox.has_table(&old));
    outbox.assert_delivered(EXACTLY_ONCE, 10);
}

#[test]
fn rows_leave_the_default_partition_and_are_not_published_again() {
    for publication in
        ["", "CREATE PUBLICATION walpost FOR ALL TABLES WITH (publish_via_partition_root)"]
    {
        on_each_partman(publication, &[], |outbox| {
            drop_partitions_from(outbox, 1);
            for (number, days) in (1..).zip([-400, -3, -2, 1, 2, 9]) {
                outbox.insert_aged(number..=number, days);
            }
            outbox.sql("INSERT INTO outbox (topic, key, payload, created_at) VALUES ($topic, 'k0', '7', 'infinity')");
            outbox.maintain().succeeds();
            assert_eq!(outbox.db.column("SELECT payload FROM outbox_default"), ["7"]);
            assert_eq!(outbox.db.value("SELECT count(*) FROM outbox"), "6");
            assert_eq!(outbox.attached().len(), 12);

            // The partition of nine days ago is detached by now. The next rows are moved while
            // walpost streams.
            let _walpost = outbox.stream(&["--maintain-every", "never"]);
            outbox.insert_aged(8..=8, 9);
            outbox.insert_aged(9..=9, -20);
            assert!(outbox.maintain().succeeds().stdout.contains("moved: 1 row to"));
            outbox.insert_aged(10..=10, -20);
            outbox.db.wait_for_slot();
            outbox.assert_delivered(EXACTLY_ONCE, 10);
            assert_eq!(outbox.verify(&["--json"]).json()["counts"]["delivered"], 10);
        });
    }
}

#[test]
fn a_large_default_partition_is_emptied_while_inserts_go_to_it() {
    on_each_partman("", &[], |outbox| {
        drop_partitions_from(outbox, 1);
        let today = outbox.attached().pop().unwrap();
        outbox.old_partition(2);
        outbox.sql(&format!("DROP TABLE {today}"));
        outbox.sql(
            "INSERT INTO outbox (topic, key, payload, created_at)
             SELECT $topic, 'k0', rpad(n::text, 1000)::json, now() - n % 2 * interval '1 day' FROM generate_series(1, 20000) n",
        );
        let (_walpost, load) =
            (outbox.stream(&["--maintain-every", "never"]), VersionedWriters::start(outbox));
        load.wait_for_more(20);
        assert!(outbox.maintain().succeeds().stdout.starts_with("set aside"));
        load.wait_for_more(20);
        load.finish(outbox);
        assert_eq!(outbox.db.value("SELECT count(*) FROM outbox_default"), "0");
        assert_eq!(outbox.db.value("SELECT count(*) - (SELECT sum(version) FROM walpost.aggregate_versions) FROM outbox"), "20000");
        assert_eq!(
            outbox.db.column("SELECT relname FROM pg_class WHERE relname LIKE 'walpost_aside%'"),
            [""; 0]
        );
        assert_eq!(assert_complete_and_ordered(&unversioned_records(outbox), 20_000), 0);
    });
}

#[test]
fn rows_committed_while_maintenance_waits_for_its_lock_do_not_make_it_block_inserts() {
    let outbox = Outbox::new();
    let (open, maintainer) =
        (outbox.postgres.connect("postgres"), outbox.postgres.connect("postgres"));
    outbox.insert_aged(1..=1, 2);
    // Each row takes 20 ms to move. The transaction commits as soon as maintenance waits for it.
    outbox.sql("CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.02); RETURN OLD; END';
                CREATE TRIGGER slow BEFORE DELETE ON outbox_default FOR EACH ROW EXECUTE FUNCTION slow()");
    let load = VersionedWriters::start(&outbox);
    open.execute("BEGIN; INSERT INTO outbox (topic, created_at) SELECT 't', now() - interval '2 days' FROM generate_series(1, 200)");
    let round =
        std::thread::spawn(move || maintainer.column("SELECT action FROM walpost.maintain()"));
    wait_until("it waits", || {
        round.is_finished()
            || open.value("SELECT bool_or(NOT granted) FROM pg_locks WHERE locktype = 'relation'")
                == "t"
    });
    open.execute("COMMIT");
    assert_eq!(round.join().unwrap(), ["busy"]);
    load.wait_for_more(10);
    assert_eq!(outbox.db.value("SELECT count(*) FROM outbox_default"), "201");
}

#[test]
fn pg_cron_can_call_maintain() {
    let settings = "shared_preload_libraries = pg_cron\ncron.host = '127.0.0.1'";
    let postgres = Postgres::create(installed("WALPOST_TEST_PG_CRON_BIN"), settings).started();
    let mut outbox = Outbox::on(postgres, Kafka::shared());
    let old = outbox.old_partition(9);
    outbox.sql(
        "CREATE EXTENSION pg_cron; SELECT cron.schedule('@reboot', 'CALL walpost.maintain_until_done()')",
    );
    outbox.restart_postgres("fast");
    outbox.db.wait_until("bool_or(status = 'succeeded') FROM cron.job_run_details");
    assert!(!outbox.attached().contains(&old) && outbox.has_table(&old));
}

#[test]
fn maintain_restores_the_sessions_settings_and_refuses_an_unprivileged_role() {
    on_each_partman("CREATE ROLE app LOGIN", &[], |outbox| {
        outbox.old_partition(9);
        let session = "SELECT current_setting(name) FROM unnest('{search_path,TimeZone,lock_timeout,synchronous_commit}'::text[]) name";
        outbox.sql("SET search_path = public, partman; SET TimeZone = 'Asia/Tokyo'");
        let before = outbox.db.column(session);
        assert_eq!(outbox.db.column("SELECT action FROM walpost.maintain()"), ["detached"]);
        assert_eq!(outbox.db.column(session), before);
        let as_app = ["maintain", "--database-url", &outbox.postgres.url("app", "postgres")];
        Walpost::new(&as_app).finish().exits(4, &["one with REPLICATION"]);
    });
}

#[test]
fn an_outbox_that_init_did_not_partition_is_left_alone() {
    let outbox = Outbox::bare();
    outbox.sql(
        "CREATE TABLE outbox (topic text, payload text, created_at timestamptz) PARTITION BY RANGE (created_at);
         CREATE TABLE old PARTITION OF outbox FOR VALUES FROM ('2000-01-01') TO ('2000-01-02')",
    );
    outbox.init(&["--drop-after", "1d"]).exits(0, &["do nothing"]);
    outbox.catch_up(&[]).succeeds();
    assert!(outbox.maintain().succeeds().stdout.contains("left alone"));
    assert_eq!(outbox.attached(), ["old"]);
}
