//! `init --delete-after`: deleting the old rows of a table that `init` did not partition.

use harness::*;

const UNMAINTAINED: &[&str] = &["--maintain-every", "never"];

fn deleting_on(postgres: Postgres) -> Outbox<'static> {
    let outbox = Outbox::bare_on(postgres, Kafka::shared());
    outbox.init(&["--no-partitions", "--delete-after", "7d"]).succeeds();
    outbox
}

fn payloads(outbox: &Outbox) -> String {
    outbox.db.value("SELECT string_agg(payload::text, ' ' ORDER BY id) FROM outbox")
}

#[track_caller]
fn maintain(outbox: &Outbox, flags: &[&str]) -> String {
    let maintain = Walpost::new(&["maintain", "--database-url", &outbox.db.url]).args(flags);
    maintain.finish().succeeds().stdout.clone()
}

#[test]
fn a_row_is_deleted_only_when_it_is_old_and_every_pipeline_has_delivered_it() {
    let outbox = deleting_on(Postgres::start(""));
    let second = ["--slot", "second"];
    outbox.init(&second).succeeds();
    let maintained = || (maintain(&outbox, &second), payloads(&outbox));
    outbox.insert_aged(1..=2, 8);
    outbox.insert_aged(3..=3, 6);
    outbox.catch_up(UNMAINTAINED).succeeds();
    let kept = "kept: old rows of public.outbox, until they are known to be delivered\n";
    assert_eq!(maintained(), (kept.into(), "1 2 3".into()));
    outbox.catch_up(&[&second, UNMAINTAINED].concat()).succeeds();

    // Each of these keeps the rows although they are delivered: `never`, and a gap.
    outbox.init(&["--delete-after", "never", "--slot", "walpost"]).succeeds();
    assert!(maintained().0.contains("left alone"));
    let init = Walpost::new(&["init", "--database-url", &outbox.db.url]).args(&second);
    init.env("WALPOST_DELETE_AFTER", "1 week").finish().succeeds();
    outbox.sql("UPDATE walpost.pipelines SET gap = 'a test' WHERE slot = 'walpost'");
    let held = outbox.db.value("SELECT action || ': ' || detail FROM walpost.maintain()");
    assert_eq!(held, "held: no row is deleted while slot \"walpost\" has a gap");
    outbox.sql("UPDATE walpost.pipelines SET gap = NULL");

    // A row that somebody has locked is passed over.
    let other = outbox.postgres.connect("postgres");
    other.execute("BEGIN; SELECT id FROM outbox WHERE id = 2 FOR SHARE");
    assert_eq!(maintained(), ("deleted: 1 row from public.outbox\n".into(), "2 3".into()));
    other.execute("COMMIT");
    assert_eq!(maintained().1, "3");
    assert_eq!(maintained().0, "nothing to do\n");
    assert_eq!(outbox.verify(&["--json", "--slot", "walpost"]).json()["counts"]["delivered"], 1);
}

#[test]
fn a_parked_event_keeps_its_row_and_the_later_ones() {
    let outbox = deleting_on(Postgres::start(""));
    let deliver_and_maintain = || {
        outbox.catch_up(&[PARK, UNMAINTAINED].concat()).succeeds();
        maintain(&outbox, &[]);
        payloads(&outbox)
    };
    let park = |number: u32| {
        outbox.sql(&format!(
            "INSERT INTO outbox (topic, payload, created_at) VALUES ('a {number}', '{number}', now() - interval '9 days')"
        ))
    };
    outbox.insert_aged(1..=1, 6);
    assert_eq!(deliver_and_maintain(), "1");
    park(2);
    outbox.insert_aged(3..=3, 9);
    outbox.init(&["--delete-after", "5d"]).succeeds();
    assert_eq!(deliver_and_maintain(), "2 3");
    // Deleting goes on although some event is always parked.
    park(4);
    assert_eq!(deliver_and_maintain(), "2 3 4");
    outbox.parked(&["skip", "--topic", "a 2"]).succeeds();
    assert_eq!(deliver_and_maintain(), "4");
}

#[test]
fn a_backlog_goes_in_batches_and_recover_counts_only_the_deletes_of_others() {
    let mut outbox = Outbox::bare_on(Postgres::start("autovacuum = off"), Kafka::shared());
    outbox.sql(&outbox.init(&["--print-sql=table"]).stdout);
    let backlog = "INSERT INTO outbox (topic, created_at)
                   SELECT 'old', now() - (8 + n % 365) * interval '1 day' FROM generate_series(1, 12000) n";
    outbox.sql(backlog);
    outbox.init(&["--delete-after", "7d", "--role", "relay"]).succeeds();
    let count =
        |outbox: &Outbox| outbox.db.value("SELECT count(*) FROM outbox").parse::<u32>().unwrap();

    // An application's open transaction does not stand in the way, so no lock that stops inserts is taken.
    let open = outbox.postgres.connect("postgres");
    open.execute("BEGIN; LOCK outbox IN ROW EXCLUSIVE MODE");
    let session = outbox.postgres.connect("postgres");
    assert_eq!(session.column("SELECT action FROM walpost.maintain()"), ["deleted", "more"]);
    assert!(count(&outbox) > 4_000);
    drop((open, session));
    // The relay's role may not delete, and its leader does the rest.
    let relay = outbox.postgres.url("relay", "postgres");
    let run = [
        "run",
        "--until-caught-up",
        "--database-url",
        &relay,
        "--brokers",
        &outbox.kafka.brokers(),
    ];
    Walpost::new(&run).finish().exits(0, &["rows from public.outbox"]);
    assert_eq!(count(&outbox), 0);

    let wait_for_deletes = |outbox: &Outbox, count: u32| {
        outbox.db.wait_until(&format!("pg_stat_get_tuples_deleted('outbox'::regclass) = {count}"))
    };
    let delete_one = |outbox: &Outbox| {
        outbox
            .postgres
            .connect("postgres")
            .execute("DELETE FROM outbox WHERE id = (SELECT max(id) FROM outbox)")
    };
    outbox.drop_slot();
    outbox.insert(1..=3, 1);
    wait_for_deletes(&outbox, 12_000);
    assert_eq!(outbox.recover(&["--json"]).json()["sent"], 3);
    outbox.drop_slot();
    delete_one(&outbox);
    wait_for_deletes(&outbox, 12_001);
    outbox.recover(&[]).exits(4, &["have been deleted from outbox (1 since"]);
    // A crash empties the statistics, and walpost's own count must then not hide the deletes of others.
    outbox.restart_postgres("immediate");
    delete_one(&outbox);
    wait_for_deletes(&outbox, 1);
    outbox.recover(&[]).exits(4, &["have been deleted from outbox (1 since"]);
}

#[test]
fn every_kind_of_time_column_gives_a_row_its_age() {
    let outbox = Outbox::bare_on(Postgres::start("timezone = 'Etc/GMT+8'"), Kafka::shared());
    let number = |scale: &str| format!("extract(epoch FROM at) * {scale}");
    let utc = "at AT TIME ZONE 'UTC'".to_owned();
    // The rows were written 1, 20, 28, 36 and 100 hours ago, and the age is 24 hours. A time with no zone
    // must be old both in UTC and in the server's zone, unless --time-zone says which is meant.
    let cases: [(&str, String, &[&str], &str); 9] = [
        ("timestamptz", "at".into(), &[], "1 20"),
        ("timestamp", "at".into(), &[], "1 20"),
        ("timestamp(3)", utc.clone(), &[], "1 20 28"),
        ("timestamp", utc, &["--time-zone", "UTC"], "1 20"),
        ("date", "current_date - hours / 50".into(), &["--time-zone", "Etc/GMT+8"], "1 20 28 36"),
        ("int", number("1"), &[], "1 20"),
        ("bigint", number("1e9"), &[], "1 20"),
        ("float8", number("1e3"), &[], "1 20"),
        ("numeric", number("1e6"), &["--time-unit", "microseconds"], "1 20"),
    ];
    for (number, (kind, value, flags, left)) in cases.into_iter().enumerate() {
        let table = format!("t{number}");
        outbox.sql(&format!(
            "CREATE TABLE {table} (topic text, payload int, \"Written\" {kind});
             INSERT INTO {table} SELECT 't', hours, {value}
             FROM unnest(ARRAY[1, 20, 28, 36, 100]) hours, LATERAL (SELECT now() - hours * interval '1 hour') t(at);
             INSERT INTO {table} VALUES ('t', 0, NULL)"
        ));
        let names = ["--table", &table, "--slot", &table, "--publication", &table];
        outbox
            .init(
                &[&names, &["--delete-after", "24h", "--time-column", "Written"][..], flags]
                    .concat(),
            )
            .succeeds();
        outbox.sql(&format!("CALL walpost.maintain_until_done('{table}')"));
        let rows = format!("SELECT string_agg(payload::text, ' ' ORDER BY payload) FROM {table}");
        assert_eq!(outbox.db.value(&rows), format!("0 {left}"), "{kind} {flags:?}");
        outbox.sql(&format!("SELECT pg_drop_replication_slot('{table}')"));
    }
}

#[test]
fn the_procedure_empties_a_users_own_partitions_with_or_without_an_index() {
    let outbox = Outbox::bare();
    // The zeros fill the start of the index, and are no times.
    outbox.sql(
        "CREATE TABLE outbox (topic text, payload int, created_at bigint) PARTITION BY LIST (topic);
         CREATE TABLE scanned PARTITION OF outbox FOR VALUES IN ('scanned');
         CREATE TABLE indexed PARTITION OF outbox FOR VALUES IN ('indexed');
         CREATE TABLE clogged PARTITION OF outbox FOR VALUES IN ('clogged');
         CREATE INDEX ON indexed (created_at); CREATE INDEX ON clogged (created_at);
         INSERT INTO outbox SELECT topic, n, extract(epoch FROM now()) - n % 2 * 900000
         FROM unnest('{scanned,indexed,clogged}'::text[]) topic, generate_series(1, 4000) n;
         INSERT INTO outbox SELECT 'clogged', 0, 0 FROM generate_series(1, 1000)",
    );
    outbox.init(&["--delete-after", "7d"]).succeeds();
    outbox.sql("CALL walpost.maintain_until_done()");
    assert_eq!(outbox.db.value("SELECT count(*) || ' ' || sum(payload % 2) FROM outbox"), "7000 0");
}

#[test]
fn transaction_ids_that_have_wrapped_around_neither_lose_a_row_nor_keep_it() {
    let mut outbox = Outbox::bare_on(Postgres::start("autovacuum = off"), Kafka::shared());
    outbox.sql(&outbox.init(&["--print-sql=table"]).stdout);
    // The first row's id looks like one of the future, and the second is from just before the ids wrap around.
    for (number, next) in [(1, 2_100_000_000), (2, (1 << 32) - 100)] {
        outbox.insert_aged(number..=number, 9);
        outbox.postgres.skip_to_transaction(next);
        outbox.db = outbox.postgres.connect("postgres");
    }
    outbox.init(&["--delete-after", "7d"]).succeeds();
    outbox.insert_aged(3..=3, 9);
    outbox.db.use_transaction_ids(200);
    outbox.insert_aged(4..=4, 9);
    maintain(&outbox, &[]);
    assert_eq!(payloads(&outbox), "3 4");
    outbox.catch_up(UNMAINTAINED).succeeds();
    outbox.insert_aged(5..=5, 9);
    maintain(&outbox, &[]);
    assert_eq!((payloads(&outbox), outbox.values()), ("5".into(), vec!["3".into(), "4".into()]));
}

#[test]
fn init_refuses_a_table_whose_rows_could_not_be_deleted_with_advice_that_works() {
    let mut outbox = Outbox::bare_on(Postgres::start_18(""), Kafka::shared());
    outbox.sql("CREATE ROLE deploy LOGIN REPLICATION; CREATE ROLE other; GRANT CREATE ON DATABASE postgres TO deploy;
                GRANT CREATE ON SCHEMA public TO deploy");
    outbox.db.url = outbox.postgres.url("deploy", "postgres");
    let time = ", created_at timestamptz";
    let cases = [
        ("", "", "has no column created_at"),
        (", created_at text", "", "has no column created_at"),
        (", sent_at timestamp, inserted_at timestamp", "", "--time-column inserted_at"),
        (time, "CREATE PUBLICATION other FOR TABLE t", "replica identity"),
        (time, "CREATE PUBLICATION other FOR TABLES IN SCHEMA public", "replica identity"),
        (
            time,
            "ALTER TABLE t ADD PRIMARY KEY (id); CREATE PUBLICATION other FOR TABLE t WHERE (topic <> '')",
            "replica identity",
        ),
        (
            time,
            "ALTER TABLE t ADD PRIMARY KEY (id); CREATE PUBLICATION other FOR TABLE t (topic)",
            "replica identity",
        ),
        (
            time,
            "ALTER TABLE t ADD PRIMARY KEY (id); CREATE TABLE notes (event int REFERENCES t)",
            "foreign key",
        ),
        (time, "ALTER TABLE t OWNER TO other", "may not delete"),
        (time, "ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY", "row security"),
    ];
    for (columns, change, says) in cases {
        outbox.sql(&format!(
            "CREATE TABLE t (id int, topic text, payload text {columns}); ALTER TABLE t OWNER TO deploy;
             INSERT INTO t VALUES (1, 't'); CREATE PUBLICATION walpost FOR TABLE t WITH (publish = 'insert'); {change}"
        ));
        let refused = outbox.init(&["--table", "t", "--delete-after", "7d"]);
        refused.exits(4, &[says]).advice().follow(&outbox.db).succeeds();
        let column = outbox
            .db
            .value("SELECT time_column FROM walpost.retention WHERE outbox = 't'::regclass");
        // A change of type writes the value without an UPDATE, which the publications might refuse.
        outbox.sql(&format!("ALTER TABLE t ALTER {column} TYPE timestamp USING '2001-01-01'"));
        // That gave the row a new transaction id, which a leader would go on to pass.
        outbox.sql("UPDATE walpost.progress SET horizon = pg_current_xact_id(), noted_by = pg_current_xact_id()");
        assert_eq!(
            maintain(&outbox, &["--table", "t"]),
            "deleted: 1 row from public.t\n",
            "{change}"
        );
        outbox.sql("DROP PUBLICATION IF EXISTS other, walpost; DROP TABLE IF EXISTS notes, t; DELETE FROM walpost.pipelines");
        outbox.sql("SELECT pg_drop_replication_slot('walpost')");
    }

    outbox.sql("CREATE TABLE t (topic text, payload text, created_at int); INSERT INTO t VALUES ('t', '', 7);
                ALTER TABLE t OWNER TO deploy; CREATE PUBLICATION everything FOR ALL TABLES");
    outbox.sql("ALTER TABLE t REPLICA IDENTITY FULL");
    outbox
        .init(&["--table", "t", "--delete-after", "7d"])
        .exits(2, &["are not times", "--time-unit"]);

    // The table that init makes gets the replica identity that it needs. Maintenance and the doctor
    // notice when it loses that.
    let refused = outbox.init(&["--delete-after", "7d"]);
    refused.exits(2, &["--drop-after 7d"]).advice().choosing("plain").follow(&outbox.db).succeeds();
    assert_eq!(maintain(&outbox, &[]), "nothing to do\n");
    outbox.sql("ALTER TABLE outbox REPLICA IDENTITY DEFAULT");
    outbox
        .command("doctor", &[])
        .finish()
        .advice_about("replica identity")
        .follow(&outbox.db)
        .succeeds();
    outbox.sql("ALTER TABLE outbox RENAME created_at TO written");
    outbox
        .maintain()
        .exits(4, &["has no column created_at"])
        .advice()
        .follow(&outbox.db)
        .succeeds();
    assert_eq!(maintain(&outbox, &[]), "nothing to do\n");
}
