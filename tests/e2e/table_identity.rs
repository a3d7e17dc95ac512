//! walpost knows its table by identity, and not by the spelling of its name.

use harness::{AT_LEAST_ONCE, Outbox, Walpost};

fn insert(outbox: &Outbox, table: &str, number: u32) {
    outbox.sql(&format!(
        "INSERT INTO {table} (topic, key, payload) VALUES ($topic, 'k0', '{number}')"
    ));
}

fn tables(outbox: &Outbox) -> Vec<String> {
    outbox.db.column(
        "SELECT format('%I.%I', schemaname, tablename) FROM pg_tables WHERE tablename ILIKE 'outbox' ORDER BY 1",
    )
}

#[test]
fn a_table_that_is_renamed_moved_or_given_away_is_followed() {
    let outbox = Outbox::plain();
    let mut running = outbox.stream(&[]);
    insert(&outbox, "outbox", 1);
    outbox.sql("ALTER TABLE outbox RENAME TO events");
    insert(&outbox, "events", 2);
    running.wait_for_log("the outbox public.outbox is now named public.events");
    outbox.db.wait_until("(SELECT table_name = 'public.events' FROM walpost.pipelines)");
    running.terminate().succeeds();

    outbox.sql("CREATE SCHEMA app; CREATE ROLE app; ALTER TABLE events OWNER TO app; ALTER TABLE events SET SCHEMA app");
    insert(&outbox, "app.events", 3);
    outbox.init(&[]).succeeds();
    outbox.init(&["--table", "outbox"]).succeeds();
    assert_eq!(tables(&outbox), [""; 0]);
    outbox.catch_up(&[]).exits(0, &["is now named app.events"]);
    for name in ["outbox", "events", "app.events"] {
        outbox.verify(&["--table", name]).succeeds();
    }
    outbox.verify(&["--table", "evnts"]).exits(4, &["is recorded for table app.events"]);

    outbox.drop_slot();
    insert(&outbox, "app.events", 4);
    outbox.catch_up(&[]).exits(4, &["is gone"]);
    outbox.recover(&[]).succeeds();
    insert(&outbox, "app.events", 5);
    outbox.catch_up(&["--table", "app.events"]).succeeds();
    assert_eq!(outbox.values(), ["1", "2", "3", "4", "5"]);
}

#[test]
fn a_new_table_under_the_old_name_stops_the_stream() {
    let outbox = Outbox::plain();
    outbox.sql("ALTER TABLE outbox RENAME TO old_outbox");
    outbox.catch_up(&[]).succeeds();
    outbox.sql("CREATE TABLE outbox (LIKE old_outbox INCLUDING ALL)");
    insert(&outbox, "outbox", 1);
    outbox.command("status", &[]).finish().exits(1, &["does not include table public.outbox"]);
    outbox.catch_up(&[]).exits(4, &["does not include table public.outbox"]);
    // If the new table is meant for something else, the flag says so.
    outbox.catch_up(&["--table", "old_outbox"]).succeeds();
    outbox.command("status", &[]).finish().succeeds();
}

#[test]
fn another_search_path_finds_the_same_table() {
    let outbox = Outbox::plain();
    outbox.sql("CREATE SCHEMA tenant; CREATE TABLE tenant.outbox (LIKE outbox)");
    for (number, path) in [(1, "tenant,public"), (2, "nowhere")] {
        insert(&outbox, "public.outbox", number);
        let options = format!("-c search_path={path}");
        outbox.run(&["--until-caught-up"]).env("PGOPTIONS", &options).finish().succeeds();
        outbox.command("init", &[]).env("PGOPTIONS", &options).finish().succeeds();
    }
    outbox.assert_delivered(AT_LEAST_ONCE, 2);
}

#[test]
fn init_makes_no_second_outbox_beside_the_one_that_is_meant() {
    let outbox = Outbox::bare();
    outbox.sql(
        r#"CREATE SCHEMA app; CREATE TABLE app."Outbox" (topic text, key text, payload json)"#,
    );
    let refused = outbox.init(&["--table", "Outbox"]);
    refused.exits(4, &[r#"there is app."Outbox""#]).advice().follow(&outbox.db).succeeds();
    insert(&outbox, r#"app."Outbox""#, 0);
    outbox.catch_up(&["--table", r#"app."Outbox""#]).succeeds();
    outbox.command("teardown", &[]).finish().succeeds();

    outbox.sql(r#"ALTER TABLE app."Outbox" SET SCHEMA public"#);
    assert!(
        outbox
            .init(&["--table", "Outbox"])
            .succeeds()
            .stdout
            .contains(r#"found   table public."Outbox""#)
    );
    insert(&outbox, r#""Outbox""#, 1);
    outbox.catch_up(&["--table", "Outbox"]).succeeds();
    assert_eq!(
        (tables(&outbox), outbox.values()),
        (vec![r#"public."Outbox""#.into()], vec!["0".into(), "1".into()])
    );
}

#[test]
fn a_role_named_walpost_gets_no_outbox_in_the_walpost_schema() {
    let outbox = Outbox::bare();
    outbox.sql("CREATE ROLE walpost LOGIN SUPERUSER");
    let url = format!("{}?user=walpost", outbox.db.url);
    // The walpost schema has a table named progress, and does not exist during the first round.
    for table in ["first", "outbox", "progress"] {
        let names = ["--table", table, "--slot", table, "--publication", table];
        if table == "progress" {
            outbox.sql("CREATE TABLE public.progress (LIKE outbox)");
        }
        Walpost::new(&["init", "--no-partitions", "--database-url", &url])
            .args(&names)
            .finish()
            .succeeds();
    }
    let recorded = outbox.db.column("SELECT table_name FROM walpost.pipelines ORDER BY 1");
    assert_eq!(recorded, ["public.first", "public.outbox", "public.progress"]);
}

#[test]
fn a_renamed_column_stops_the_next_start_until_its_flag_names_it() {
    let outbox = Outbox::plain();
    outbox.sql("ALTER TABLE outbox RENAME key TO aggregate_id");
    outbox.sql("INSERT INTO outbox (topic, aggregate_id) VALUES ($topic, 'a')");
    let cause = r#"column "key" of public.outbox has been renamed to "aggregate_id""#;
    outbox.replay(&["--all"]).exits(4, &[cause]);
    assert!(outbox.command("doctor", &[]).finish().exits(1, &[]).stdout.contains(cause));
    outbox.catch_up(&[]).exits(4, &[cause]).advice().follow(&outbox.db).succeeds();
    assert_eq!(outbox.records()[0].key.as_deref(), Some(&b"a"[..]));

    outbox.sql("ALTER TABLE outbox RENAME aggregate_id TO key; ALTER TABLE outbox DROP headers");
    outbox.catch_up(&[]).exits(0, &[r#"column "headers" of public.outbox has been dropped"#]);
    outbox.sql("ALTER TABLE outbox RENAME event_id TO uuid");
    outbox.catch_up(&[]).exits(4, &["--event-id-column"]);
    let warned = outbox.command("init", &[]).finish();
    warned
        .exits(0, &["would not start", "Next: walpost run"])
        .advice()
        .follow(&outbox.db)
        .succeeds();
    outbox.sql("ALTER TABLE outbox DROP key, ADD other text; INSERT INTO outbox (topic, other) VALUES ($topic, 'b')");
    let refused = outbox.catch_up(&[]);
    refused
        .exits(4, &["has been dropped"])
        .advice()
        .env("KEY_COLUMN", "other")
        .follow(&outbox.db)
        .succeeds();
    outbox.sql("INSERT INTO outbox (topic, other) VALUES ($topic, 'c')");
    refused.advice().choosing("without keys").follow(&outbox.db).succeeds();
    let mut keys: Vec<_> = outbox.records().into_iter().map(|record| record.key).collect();
    keys.sort();
    assert_eq!(keys, [None, Some(b"a".into()), Some(b"b".into())]);
}

#[test]
fn a_renamed_table_that_is_made_again_with_fewer_columns_is_still_the_outbox() {
    let outbox = Outbox::plain();
    outbox.sql("ALTER TABLE outbox RENAME TO events");
    outbox.catch_up(&[]).succeeds();
    outbox.sql("CREATE TABLE next (LIKE events INCLUDING ALL); DROP TABLE events; ALTER TABLE next DROP aggregate_version;
                CREATE TABLE events (LIKE next INCLUDING ALL)");
    insert(&outbox, "events", 1);
    let refused = outbox.catch_up(&[]);
    refused
        .exits(4, &["does not include table public.events"])
        .advice()
        .follow_to_the_end(&outbox.db);

    // The flag for a renamed column is also one that recover accepts.
    outbox.sql("ALTER TABLE events RENAME key TO order_id");
    outbox.drop_slot();
    outbox.sql("INSERT INTO events (topic, order_id, payload) VALUES ($topic, 'k', '2')");
    outbox.recover(&[]).exits(4, &["has been renamed"]).advice().follow(&outbox.db).succeeds();
    assert_eq!(outbox.values(), ["1", "2"]);
    assert!(outbox.records().iter().all(|record| record.header("aggregate-version").is_none()));
}

#[test]
fn init_finds_an_outbox_that_an_orm_has_named_and_a_moved_one_gets_grants_that_work() {
    let mut outbox = Outbox::bare();
    outbox.sql(&outbox.init(&["--print-sql=table", "--table", "shop_outbox"]).stdout);
    let refused = outbox.init(&["--role", "relay", "--delete-after", "7d"]);
    refused
        .exits(4, &["public.shop_outbox has the columns"])
        .advice()
        .follow(&outbox.db)
        .succeeds();
    assert!(!outbox.has_table("outbox"));

    outbox.sql("CREATE SCHEMA messaging; ALTER TABLE shop_outbox SET SCHEMA messaging");
    insert(&outbox, "messaging.shop_outbox", 1);
    let owner = std::mem::replace(&mut outbox.db.url, outbox.postgres.url("relay", "postgres"));
    outbox.catch_up(&["--table", "shop_outbox"]).succeeds();
    outbox.command("doctor", &[]).finish().advice_about("it may not read").follow(&outbox.db);
    outbox.verify(&[]).succeeds();
    outbox.sql("REVOKE USAGE ON SCHEMA messaging FROM relay");
    outbox
        .verify(&[])
        .exits(4, &["permission denied for schema"])
        .advice()
        .follow(&outbox.db)
        .succeeds();
    let refused = outbox.init(&["--delete-after", "1d"]);
    refused
        .exits(4, &["as role postgres"])
        .advice()
        .env("OWNER_URL", &owner)
        .follow(&outbox.db)
        .succeeds();
}
