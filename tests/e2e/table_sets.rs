//! Several tables through one slot: `--table` repeated, or with a pattern.

use harness::*;
use serde_json::json;

const TENANTS: [&str; 2] = ["--table", "tenant_*.outbox"];
const ALL_TABLES: &str = "CREATE PUBLICATION walpost FOR ALL TABLES WITH (publish = 'insert', publish_via_partition_root)";

/// Its columns are in another order than those of the table that `init` makes.
fn add_tenant(outbox: &Outbox, schema: &str) {
    outbox.sql(&format!(
        "CREATE SCHEMA {schema};
         CREATE TABLE {schema}.outbox (payload json, created_at timestamptz DEFAULT now(), key text, topic text,
                                       event_id uuid DEFAULT gen_random_uuid(), id bigserial PRIMARY KEY)"
    ));
}

fn with_two_tenants(flags: &[&str]) -> Outbox<'static> {
    let outbox = Outbox::bare();
    add_tenant(&outbox, "tenant_1");
    add_tenant(&outbox, "tenant_2");
    outbox.init(&[&TENANTS, flags].concat()).succeeds();
    outbox
}

fn status(outbox: &Outbox) -> Exit {
    outbox.command("status", &["--json", "--no-age"]).finish()
}

fn members(outbox: &Outbox) -> Vec<String> {
    outbox.db.column("SELECT name FROM walpost.pipeline_tables WHERE dropped_by IS NULL ORDER BY 1")
}

#[test]
fn init_makes_each_named_table_and_one_transaction_keeps_its_order_across_them() {
    let mut outbox = Outbox::bare();
    outbox.topic = outbox.kafka.create_topic(1, &[]);
    add_tenant(&outbox, "billing");
    outbox.sql(
        "CREATE SCHEMA \"Ship-ping\"; CREATE TABLE other (LIKE billing.outbox INCLUDING DEFAULTS)",
    );
    let tables =
        ["--table", "outbox", "--table", "billing.outbox", "--table", "\"Ship-ping\".out*"];
    outbox.catch_up(&tables).exits(4, &["a set of tables needs a pipeline record"]);
    let made = outbox
        .init(&[&tables[..], &["--json", "--role", "relay", "--app-role", "app"]].concat())
        .json();
    let expected = json!([{ "name": "billing.outbox", "created": false }, { "name": "public.outbox", "created": true }]);
    assert_eq!(made["tables"], expected);
    // The pattern also matches the names of this table's partitions.
    outbox
        .init(&["--table", "\"Ship-ping\".outbox", "--app-role", "app", "--role", "relay"])
        .succeeds();
    assert_eq!(members(&outbox), ["\"Ship-ping\".outbox", "billing.outbox", "public.outbox"]);
    outbox.sql("ALTER PUBLICATION walpost ADD TABLE other");

    outbox.sql("SET ROLE app; BEGIN");
    for (round, table) in (0..).zip(["outbox", "billing.outbox", "\"Ship-ping\".outbox", "outbox"])
    {
        outbox.insert_into(table, round * 5 + 1..=round * 5 + 5, 1);
    }
    outbox.sql("COMMIT; RESET ROLE");
    outbox.insert_into("other", 99..=99, 1);
    outbox.db.url = outbox.postgres.url("relay", "postgres");
    let flags = [EXACTLY_ONCE, &["--header-template", "from={@schema}/{@table}"]].concat();
    outbox
        .catch_up(&flags)
        .exits(4, &["is recorded for tables", "would pass over their events"])
        .advice()
        .follow(&outbox.db)
        .succeeds();

    outbox.assert_delivered(EXACTLY_ONCE, 20);
    let records = outbox.records();
    let from: Vec<_> =
        records.iter().step_by(5).map(|record| record.header("from").unwrap()).collect();
    assert_eq!(from, ["public/outbox", "billing/outbox", "Ship-ping/outbox", "public/outbox"]);
    // The end of each Kafka transaction takes an offset.
    assert_eq!(outbox.kafka.end_offset(&outbox.topic), 21);
    outbox.verify(&[]).succeeds();
    assert_eq!(status(&outbox).json()["partitions"]["ahead"], 7);
    outbox.command("doctor", &[]).finish().succeeds();
    outbox.maintain().succeeds();
    outbox.sql("CALL walpost.maintain_until_done()");
    let variable = outbox
        .run(&["--until-caught-up"])
        .env("WALPOST_TABLE", "outbox\r\nbilling.outbox\n\n\"Ship-ping\".out*\n");
    variable.finish().succeeds();
}

#[test]
fn tenants_come_and_go_with_no_restart_where_the_publication_covers_them() {
    for (postgres, mode) in
        [(Postgres::start(""), AT_LEAST_ONCE), (Postgres::start_18(""), EXACTLY_ONCE)]
    {
        let outbox = Outbox::bare_on(postgres, Kafka::shared());
        outbox.sql(ALL_TABLES);
        outbox.init(&TENANTS).exits(0, &["no table matches tenant_*.outbox yet"]);
        let flags = [&TENANTS, mode].concat();
        // No leader ever sees this tenant in the catalog.
        add_tenant(&outbox, "tenant_0");
        outbox.insert_into("tenant_0.outbox", 1..=5, 2);
        outbox.sql("DROP SCHEMA tenant_0 CASCADE");
        let mut leader = outbox.stream(&flags);

        outbox.sql("BEGIN");
        add_tenant(&outbox, "tenant_1");
        add_tenant(&outbox, "tenant_2");
        add_tenant(&outbox, "other");
        outbox.insert_into("tenant_1.outbox", 6..=10, 2);
        outbox.insert_into("other.outbox", 99..=99, 2);
        outbox.sql("COMMIT");
        leader.wait_for_log("joined the pipeline: tenant_1.outbox, tenant_2.outbox");
        outbox.db.wait_for_slot();
        outbox.sql("ALTER SCHEMA tenant_1 RENAME TO archived; ALTER TABLE archived.outbox RENAME key TO aggregate");
        outbox.sql(
            "INSERT INTO archived.outbox (topic, aggregate, payload) VALUES ($topic, 'k1', '11')",
        );
        leader.wait_for_log("is now named archived.outbox");
        outbox.insert_into("tenant_2.outbox", 12..=15, 2);
        outbox.sql(
            "DROP SCHEMA tenant_2 CASCADE; ALTER TABLE archived.outbox RENAME aggregate TO key",
        );
        leader.wait_for_log("tenant_2.outbox has been dropped");
        outbox.db.wait_for_slot();
        assert_eq!(status(&outbox).json()["health"]["state"], "streaming");
        let log = leader.terminate().succeeds().stderr.clone();
        assert_eq!(log.matches("streaming tenant_*").count(), 1, "{log}");
        assert!(!log.contains("may not be in the stream"), "{log}");

        outbox.insert_into("archived.outbox", 16..=20, 2);
        outbox.catch_up(&flags).succeeds();
        outbox.assert_delivered(EXACTLY_ONCE, 20);
        assert!(outbox.records().iter().all(|record| record.key.is_some()));
        outbox.verify(&["--table", "archived.outbox"]).succeeds();
    }
}

#[test]
fn a_tenant_that_is_not_published_shows_in_the_health_state_until_init_runs() {
    let outbox = with_two_tenants(&["--delete-after", "1d"]);
    let mut leader = outbox.listening(&TENANTS);
    add_tenant(&outbox, "tenant_3");
    outbox.insert_into("tenant_3.outbox", 1..=5, 1);
    leader.wait_for("waiting publication", |is_waiting| is_waiting == 1.0);
    outbox.sql("INSERT INTO tenant_1.outbox (topic, key, payload) VALUES ($topic, 'another', '6')");
    outbox.reader().wait_for(1);
    let waiting = status(&outbox);
    assert_eq!(waiting.report()["health"]["waiting_for"], "publication");
    assert_eq!(waiting.report()["tables"], json!({ "streamed": 2, "left_out": 1 }));
    outbox.command("doctor", &[]).finish().exits(1, &[]);

    // The publication would miss the rows of a transaction that is open across its change.
    outbox.sql("BEGIN");
    outbox.insert_into("tenant_3.outbox", 7..=7, 1);
    outbox.init(&["--lock-timeout", "1s"]).exits(5, &["gave up waiting for the open transaction"]);
    outbox.sql("COMMIT");
    let with_retention = || outbox.db.value("SELECT count(*) FROM walpost.retention");
    let joined =
        waiting.exits(1, &["does not include tenant_3.outbox"]).advice().follow(&outbox.db);
    joined
        .succeeds()
        .advice_about("rows that were written to tenant_3.outbox before now")
        .follow(&outbox.db)
        .succeeds();
    assert_eq!(with_retention(), "2");
    leader.wait_for_state(200, "streaming");
    outbox.insert_into("tenant_3.outbox", 8..=10, 1);
    outbox.db.wait_for_slot();
    outbox.assert_delivered(EXACTLY_ONCE, 10);

    add_tenant(&outbox, "tenant_4");
    outbox.sql("ALTER PUBLICATION walpost ADD TABLE tenant_4.outbox");
    leader.process.wait_for_log("rows that were written to tenant_4.outbox before now");
    add_tenant(&outbox, "tenant_5");
    outbox.insert_into("tenant_5.outbox", 11..=11, 1);
    for count in ["4", "5"] {
        outbox.init(&["--delete-after", "1d"]).succeeds();
        assert_eq!(with_retention(), count);
    }
}

#[test]
fn a_table_that_leaves_the_publication_is_a_gap_which_recover_closes() {
    let outbox = with_two_tenants(&[]);
    let flags = [&TENANTS, EXACTLY_ONCE].concat();
    outbox.insert_into("tenant_1.outbox", 1..=5, 5);
    let leader = outbox.stream(&flags);
    outbox.db.wait_for_slot();
    outbox.sql("BEGIN; ALTER PUBLICATION walpost DROP TABLE tenant_2.outbox");
    outbox.insert_into("tenant_2.outbox", 6..=10, 5);
    outbox.sql("ALTER PUBLICATION walpost ADD TABLE tenant_2.outbox; COMMIT");
    leader.wait().exits(4, &["tenant_2.outbox may have been out of it"]);
    outbox.recover(&["--table", "tenant_2.outbox"]).exits(2, &["works on all the tables"]);
    outbox.catch_up(&flags).exits(4, &[]).advice().follow_to_the_end(&outbox.db);
    outbox.assert_delivered(EXACTLY_ONCE, 10);

    outbox.sql("DROP PUBLICATION walpost");
    outbox.insert_into("tenant_1.outbox", 11..=15, 5);
    outbox.catch_up(&flags).exits(4, &["does not exist"]).advice().follow_to_the_end(&outbox.db);
    outbox.assert_delivered(EXACTLY_ONCE, 15);

    outbox.drop_slot();
    outbox.insert_into("tenant_2.outbox", 16..=20, 5);
    outbox.sql("DROP SCHEMA tenant_1 CASCADE");
    let refused = outbox.recover(&[]);
    refused
        .exits(4, &["table tenant_1.outbox was dropped before"])
        .advice()
        .follow(&outbox.db)
        .succeeds();
    outbox.insert_into("tenant_2.outbox", 21..=25, 5);
    outbox.catch_up(&flags).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 25);
    assert_eq!(members(&outbox), ["tenant_2.outbox"]);
}

#[test]
fn a_half_made_table_stops_the_stream_only_at_a_row_and_loses_none() {
    let outbox = Outbox::bare();
    outbox.sql(ALL_TABLES);
    add_tenant(&outbox, "tenant_1");
    outbox.init(&TENANTS).succeeds();
    add_tenant(&outbox, "tenant_2");
    outbox.sql("ALTER TABLE tenant_2.outbox DROP key");
    outbox.init(&[]).exits(4, &["tenant_2.outbox has no column \"key\""]);
    outbox.sql("CREATE SCHEMA tenant_3");
    outbox.init(&["--table", "tenant_3.outbox", "--no-partitions"]).succeeds();
    outbox.insert_into("tenant_1.outbox", 1..=5, 5);
    outbox.catch_up(&TENANTS).exits(0, &["A row in such a table stops the stream"]);
    outbox.verify(&[]).succeeds();
    outbox
        .catch_up(&[&TENANTS[..], &["--payload-column", "body"]].concat())
        .exits(4, &["no column \"body\""]);

    outbox.sql("INSERT INTO tenant_2.outbox (topic, payload) VALUES ($topic, '6')");
    let stopped = outbox.catch_up(&TENANTS);
    outbox.sql("ALTER TABLE tenant_2.outbox ADD key text DEFAULT 'k1'");
    stopped
        .exits(4, &["written to tenant_2.outbox without a column \"key\""])
        .advice()
        .follow_to_the_end(&outbox.db);
    outbox.assert_delivered(EXACTLY_ONCE, 6);

    outbox.sql("CREATE TABLE parent (LIKE tenant_1.outbox) PARTITION BY HASH (id)");
    outbox.sql("ALTER TABLE parent ATTACH PARTITION tenant_1.outbox FOR VALUES WITH (MODULUS 1, REMAINDER 0)");
    outbox.insert_into("tenant_1.outbox", 7..=7, 5);
    outbox.sql("ALTER TABLE parent DETACH PARTITION tenant_1.outbox");
    outbox
        .catch_up(&TENANTS)
        .exits(4, &["published as those of a table"])
        .advice()
        .follow_to_the_end(&outbox.db);
    outbox.assert_delivered(EXACTLY_ONCE, 7);
}

#[test]
fn the_commands_read_the_whole_set_or_the_tables_that_are_named() {
    let outbox = Outbox::bare();
    let topics = [1, 2].map(|tenant| format!("tenant_{tenant}.{}", outbox.topic));
    for (tenant, topic) in (1..).zip(&topics) {
        add_tenant(&outbox, &format!("tenant_{tenant}"));
        outbox.kafka.create_topic_named(topic, 1, &[("max.message.bytes", "20000")]);
        outbox.insert_into(&format!("tenant_{tenant}.outbox"), 1..=tenant * 5, 1);
    }
    let counts = || topics.each_ref().map(|topic| outbox.kafka.reader(topic).all().len());
    let flags = [&TENANTS[..], &["--topic-template", "{@schema}.{topic}"]].concat();
    outbox.command("init", &[&flags[..], &["--backfill"]].concat()).finish().succeeds();
    assert_eq!(counts(), [5, 10]);

    let rows = |flags: &[&str]| {
        outbox.replay(&[flags, &["--dry-run", "--json"]].concat()).json()["rows"].clone()
    };
    assert_eq!(rows(&["--all"]), 15);
    assert_eq!(rows(&["--all", "--table", "tenant_2.outbox"]), 10);
    assert_eq!(rows(&["--topic", &topics[0]]), 5);
    outbox.replay(&["--all", "--table", "tenant_1.outbox"]).succeeds();
    assert_eq!(counts(), [10, 10]);
    outbox.verify(&["--table", "tenant_9.outbox"]).exits(2, &["has no table tenant_9.outbox"]);
    let sample = |flags: &[&str]| {
        outbox.command("doctor", &[flags, &["--sample", "1", "--json"]].concat()).finish().json()
    };
    assert_eq!(sample(&[])[0]["topic"], topics[1]);
    assert_eq!(sample(&["--table", "tenant_1.outbox"])[0]["topic"], topics[0]);

    let dead_letters = outbox.kafka.create_topic(1, &[("max.message.bytes", "20000")]);
    let oversized = "(topic, key, payload) VALUES ($topic, 'k', to_json(repeat('x', 30000)))";
    outbox.sql(&format!("INSERT INTO tenant_2.outbox {oversized}"));
    outbox
        .catch_up(
            &[&flags[..], &["--on-poison", "dead-letter", "--dead-letter-topic", &dead_letters]]
                .concat(),
        )
        .succeeds();
    assert!(
        outbox.kafka.reader(&dead_letters).all()[0].text().contains(r#""table":"tenant_2.outbox""#)
    );
    outbox.sql(&format!("INSERT INTO tenant_1.outbox {oversized}"));
    let teardown = |flags: &[&str]| outbox.command("teardown", flags).finish();
    teardown(&["--table", "tenant_1.outbox"]).exits(2, &["works on all the tables"]);
    teardown(&[]).exits(4, &["holds events that are not confirmed"]);
    outbox.catch_up(&[&flags, PARK].concat()).succeeds();
    assert_eq!(outbox.blocked(&["topic"]), json!([[topics[0]]]));
    outbox.kafka.set_topic(&topics[0], "max.message.bytes", "1000000");
    outbox.parked(&["retry", "--all"]).succeeds();
    outbox.catch_up(&[&flags, PARK].concat()).succeeds();
    outbox.verify(&[]).succeeds();
    teardown(&[]).succeeds();
    assert_eq!(outbox.db.value("SELECT count(*) FROM (SELECT FROM pg_publication UNION ALL SELECT FROM walpost.pipeline_tables) rest"), "0");
}

#[test]
fn retention_serves_every_table_and_a_new_one_gets_the_same_age() {
    let outbox = Outbox::bare();
    outbox.sql(ALL_TABLES);
    add_tenant(&outbox, "tenant_1");
    outbox.sql("CREATE SCHEMA tenant_2");
    let flags = ["--table", "tenant_*.outbox*"];
    outbox.init(&[&flags[..], &["--delete-after", "1d"]].concat()).succeeds();
    outbox.init(&["--table", "tenant_2.outbox"]).succeeds();
    add_tenant(&outbox, "tenant_3");
    for tenant in 1..=3 {
        outbox.sql(&format!(
            "INSERT INTO tenant_{tenant}.outbox (topic, key, payload, created_at) VALUES ($topic, 'k', '{tenant}', now() - interval '2 days')"
        ));
    }
    let rows = || {
        ["tenant_1.outbox", "tenant_2.outbox_default", "tenant_3.outbox"]
            .map(|table| outbox.db.value(&format!("SELECT count(*) FROM {table}")))
    };
    outbox.command("maintain", &["--table", "tenant_1.outbox"]).finish().succeeds();
    assert_eq!(rows(), ["1", "1", "1"], "nothing is delivered yet");

    let run = [&flags[..], &["--maintain-every", "never"]].concat();
    outbox.catch_up(&run).succeeds();
    outbox.command("maintain", &["--table", "tenant_3.outbox"]).finish().succeeds();
    assert_eq!(rows(), ["1", "1", "0"]);
    outbox.catch_up(&flags).succeeds();
    assert_eq!(rows(), ["0", "0", "0"]);
    // The row has moved through a table that the publication and the pattern both cover.
    outbox.catch_up(&run).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 3);

    outbox.sql("CREATE TABLE tenant_2.outbox_2040 (LIKE tenant_2.outbox)");
    outbox.catch_up(&run).exits(0, &["joined the pipeline: tenant_2.outbox_2040"]);
    outbox.sql("ALTER TABLE tenant_2.outbox ATTACH PARTITION tenant_2.outbox_2040 FOR VALUES FROM ('2040-01-01') TO ('2041-01-01')");
    outbox.sql("INSERT INTO tenant_2.outbox (topic, key, payload, created_at) VALUES ($topic, 'k', '4', '2040-06-01')");
    outbox.catch_up(&run).succeeds();
    assert_eq!(members(&outbox).len(), 3);
    outbox.assert_delivered(EXACTLY_ONCE, 4);
}

#[test]
fn the_printed_sql_sets_a_set_up_and_a_restored_copy_starts_its_own() {
    let mut outbox = Outbox::bare();
    add_tenant(&outbox, "tenant_1");
    let print = |table| {
        Walpost::new(&["init", "--print-sql", "--no-partitions", "--table", table])
            .args(&TENANTS)
            .finish()
    };
    print("outbox").exits(2, &["--table 'public.outbox'"]);
    for _ in 0..2 {
        outbox.sql(&print("public.outbox").succeeds().stdout);
    }
    let flags = [&TENANTS[..], &["--table", "outbox"]].concat();
    outbox.insert(1..=5, 5);
    outbox.insert_into("tenant_1.outbox", 6..=10, 5);
    outbox.catch_up(&flags).succeeds();
    let with_messages = [&flags[..], &["--messages", "shop"]].concat();
    outbox.init(&with_messages).succeeds();
    outbox.sql("SELECT walpost.emit($topic, 'k1', '11')");
    outbox.catch_up(&with_messages).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 11);

    let staged = outbox.switch_to_staging_copy();
    let mut copy =
        outbox.run(&with_messages).finish().exits(4, &["init --fresh"]).advice().spawn(&outbox.db);
    copy.wait_for_log("streaming");
    outbox.insert_into("tenant_1.outbox", 12..=12, 5);
    assert_eq!(outbox.kafka.reader(&staged).wait_for(1)[0].number(), 12);
    outbox.assert_delivered(EXACTLY_ONCE, 11);
}
