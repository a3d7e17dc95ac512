//! Advice runs as it is printed, and gets events flowing. The pipelines here have names and record
//! flags of their own, so a command that lacks a flag fails.

use std::cell::Cell;
use std::ops::Deref;

use harness::*;

const NAMES: &[&str] =
    &["--table", "\"Shop's\".\"Order Events\"", "--publication", "\"Orders\"", "--slot", "orders"];
const RECORD: &[&str] = &["--header", "tenant's=key", "--tombstone-if-empty"];
const TABLE: &str = NAMES[1];

struct Shop {
    outbox: Outbox<'static>,
    written: Cell<u32>,
}

impl Deref for Shop {
    type Target = Outbox<'static>;

    fn deref(&self) -> &Self::Target {
        &self.outbox
    }
}

impl Shop {
    fn bare(postgres: Postgres) -> Self {
        let outbox = Outbox::bare_on(postgres, Kafka::shared());
        outbox.sql("CREATE SCHEMA \"Shop's\"");
        Self { outbox, written: Cell::new(0) }
    }

    fn on(postgres: Postgres) -> Self {
        let shop = Self::bare(postgres);
        shop.set_up().succeeds();
        shop
    }

    fn new() -> Self {
        Self::on(Postgres::start(""))
    }

    fn set_up(&self) -> Exit {
        self.init(&[NAMES, RECORD, &["--no-partitions"]].concat())
    }

    fn relay(&self, flags: &[&str]) -> Exit {
        self.catch_up(&[NAMES, RECORD, flags].concat())
    }

    /// Runs a command that is given only the database.
    fn with_only_the_url(&self, command: &[&str]) -> Exit {
        Walpost::new(command).args(&["--database-url", &self.db.url]).finish()
    }

    /// Writes the next event, whose payload is padded to `size` bytes.
    fn write_sized(&self, size: u32) {
        let number = self.written.replace(self.written.get() + 1) + 1;
        self.sql(&format!(
            "INSERT INTO {TABLE} (topic, key, payload) VALUES ($topic, 'k', rpad('{number}', {size})::json)"
        ));
    }

    fn write(&self) {
        self.write_sized(5);
    }

    /// Checks that every event is in Kafka, as the pipeline's record flags make it.
    #[track_caller]
    fn assert_flows(&self) {
        let records = self.records();
        assert_complete_and_ordered(&records, self.written.get());
        assert!(records.iter().all(|record| record.header("tenant's") == Some("k")));
    }

    fn drop_slot(&self) {
        self.db.wait_until("NOT active FROM pg_replication_slots WHERE slot_name = 'orders'");
        self.sql("SELECT pg_drop_replication_slot('orders')");
    }

    #[track_caller]
    fn follow(&self, advice: Advice) -> Exit {
        advice.env("BROKERS", &self.kafka.brokers()).follow_to_the_end(&self.db)
    }
}

#[test]
fn the_advice_leads_from_any_command_through_a_gap_to_the_same_stream() {
    let shop = Shop::new();
    shop.relay(EXACTLY_ONCE).succeeds();
    for (fault, command, code) in [
        ("DROP PUBLICATION \"Orders\"", "status", 1),
        ("ALTER PUBLICATION \"Orders\" SET (publish = 'update')", "init", 4),
        (&format!("ALTER PUBLICATION \"Orders\" DROP TABLE {TABLE}"), "teardown", 4),
    ] {
        shop.sql(fault);
        shop.write();
        let last = shop.follow(shop.with_only_the_url(&[command]).exits(code, &[]).advice());
        last.exits(0, &["delivery=\"exactly-once\"", "caught up"]);
        shop.assert_flows();
    }
    shop.write();
    let no_gap = shop.recover(&[]);
    shop.follow(no_gap.exits(4, &["has no gap"]).advice());
    shop.follow(no_gap.advice().choosing("to look for missing events"));
    shop.write();
    shop.follow(
        shop.with_only_the_url(&["status", "--max-lag", "1B"]).exits(1, &["BROKERS"]).advice(),
    );
    shop.assert_flows();

    // The stream goes on with the flags that `recover` was told are meant, and with no others.
    shop.drop_slot();
    let refused = shop.recover(&["--header", "other=key"]);
    shop.write();
    shop.follow(refused.exits(4, &["other record flags"]).advice().choosing("are meant"));
    let settings = shop.db.value("SELECT settings -> 'record_flags' FROM walpost.pipelines");
    assert!(settings.contains("other=key") && !settings.contains("tombstone"), "{settings}");
}

#[test]
fn a_run_that_lacks_its_pipelines_flags_is_given_them() {
    let shop = Shop::new();
    for (flags, cause) in [(&[][..], "does not exist"), (&NAMES[..4], "does not exist")] {
        shop.write();
        shop.follow(shop.catch_up(flags).exits(4, &[cause]).advice());
    }
    shop.write();
    let refused = shop.catch_up(&[&NAMES[4..], RECORD].concat());
    shop.follow(refused.exits(4, &["is recorded for table"]).advice());
    shop.assert_flows();

    let second = [&NAMES[..4], RECORD, &["--slot", "second"]].concat();
    shop.follow(shop.catch_up(&second).exits(4, &[]).advice().choosing("another pipeline"));
    shop.write();
    shop.catch_up(&second).succeeds();
    shop.assert_flows();
}

#[test]
fn the_advice_sets_a_pipeline_up_and_takes_it_down() {
    let shop = Shop::bare(Postgres::start(""));
    let refused = shop.catch_up(&[NAMES, RECORD].concat());
    let advice = refused.exits(4, &["does not exist"]).advice();
    advice.env("WALPOST_NO_PARTITIONS", "true").follow(&shop.db).succeeds();
    let tear_down = || {
        shop.write();
        shop.follow(shop.with_only_the_url(&["teardown"]).exits(4, &["not confirmed"]).advice());
        assert!(!shop.db.slots().contains(&"orders".into()));
        shop.assert_flows();
    };
    tear_down();
    shop.follow(shop.relay(&[]).exits(4, &["publication \"Orders\" does not exist"]).advice());
    tear_down();
    shop.sql(&format!("CREATE PUBLICATION \"Orders\" FOR TABLE {TABLE}"));
    shop.follow(shop.relay(&[]).exits(4, &["slot \"orders\" does not exist"]).advice());
    tear_down();
    let refused = shop
        .with_only_the_url(&[&["parked", "list", "--slot", "other"], &NAMES[..4], RECORD].concat());
    shop.follow(refused.exits(4, &["has no place"]).advice().choosing("to make that place"));

    shop.sql("CREATE ROLE oncall LOGIN REPLICATION");
    let url = shop.postgres.url("oncall", "postgres");
    let refused = Walpost::new(&["teardown", "--database-url", &url]).finish();
    shop.follow(refused.exits(4, &["only the owner"]).advice().env("OWNER_URL", &shop.db.url));

    shop.sql("SELECT pg_create_physical_replication_slot('orders')");
    shop.follow(shop.set_up().exits(4, &["physical slot"]).advice().env("NEW_SLOT", "free"));
    shop.write();
    shop.catch_up(&[&NAMES[..4], RECORD, &["--slot", "free"]].concat()).succeeds();
    shop.assert_flows();
}

#[test]
fn a_slot_that_is_older_than_its_publication_is_found_by_init_and_replaced() {
    let shop = Shop::new();
    shop.with_only_the_url(&["teardown"]).succeeds();
    shop.sql("SELECT pg_create_logical_replication_slot('orders', 'pgoutput')");
    shop.write();
    shop.sql(&format!("CREATE PUBLICATION \"Orders\" FOR TABLE {TABLE}"));
    shop.follow(shop.set_up().exits(4, &["from a time without publication"]).advice());
    shop.assert_flows();
}

#[test]
fn the_advice_finishes_a_backfill_or_stands_in_for_one() {
    let shop = Shop::new();
    shop.with_only_the_url(&["teardown"]).succeeds();
    let backfill = |condition, flags: &[&str]| {
        shop.command("init", &[NAMES, RECORD, flags].concat())
            .args(&["--backfill", condition])
            .finish()
    };
    shop.write_sized(3_000);
    backfill("key = 'k'", &["-X", "message.max.bytes=2000"]).exits(3, &[]);
    let unfinished = shop.relay(&[]);
    shop.follow(unfinished.exits(4, &["has not finished"]).advice());
    shop.assert_flows();

    let too_late = backfill("true", &[]);
    shop.follow(too_late.exits(4, &["must come before its slot"]).advice());
    assert_eq!(shop.records().len(), 2);
    let id = shop.pipeline_id();
    shop.follow(too_late.advice().choosing("to begin again"));
    assert_ne!(shop.pipeline_id(), id);
    shop.assert_flows();

    // A second table in the publication gets a pipeline of its own.
    shop.sql(&format!(
        "CREATE TABLE twin (LIKE {TABLE} INCLUDING ALL); ALTER PUBLICATION \"Orders\" ADD TABLE twin;
         INSERT INTO twin (topic, key, payload) VALUES ($topic, 'k', '2')"
    ));
    shop.written.set(2);
    let warned = shop.relay(&[]);
    shop.follow(warned.exits(0, &["other tables"]).advice().env("NEW_SLOT", "twin"));
    shop.assert_flows();

    shop.follow(unfinished.advice().choosing("to give it up"));
    shop.sql(&format!("ALTER TABLE {TABLE} DROP key"));
    shop.sql(&format!("INSERT INTO {TABLE} (topic, payload) VALUES ($topic, '3')"));
    let keyless = shop.command("init", NAMES).args(&["--backfill"]).finish();
    shop.follow(keyless.exits(2, &["no key column"]).advice().choosing("if there is none"));
    assert!(shop.values().contains(&"3".into()));
}

#[test]
fn the_advice_makes_room_for_a_poison_event() {
    let mut shop = Shop::new();
    shop.outbox.topic = shop.kafka.create_topic(1, &[("max.message.bytes", "20000000")]);
    shop.write_sized(17_000_000);
    shop.follow(shop.relay(&[]).exits(3, &["its row is too large"]).advice());

    // A property that the advice adds does not hide those in the environment.
    shop.write_sized(3_000);
    let properties = "message.max.bytes=2000\nclient.id=kept";
    let run = shop.run(&[NAMES, RECORD].concat()).env("WALPOST_KAFKA_PROPERTY", properties);
    let says = ["too large for the producer", "-X \"$WALPOST_KAFKA_PROPERTY\""];
    shop.follow(run.finish().exits(3, &says).advice());
    shop.assert_flows();

    let bad =
        |topic| shop.sql(&format!("INSERT INTO {TABLE} (topic, key) VALUES ('{topic}', 'x')"));
    bad("a b");
    shop.write();
    let dead_letters = shop.kafka.create_topic(1, &[("max.message.bytes", "10")]);
    let halted = shop.relay(&["--on-poison", "dead-letter", "--dead-letter-topic", &dead_letters]);
    shop.follow(halted.exits(3, &["its dead letter"]).advice().choosing("to park it"));
    bad("c d");
    shop.write();
    let halted = shop.relay(&[PARK, &["--max-parked-keys", "1"]].concat());
    shop.follow(halted.exits(3, &["--max-parked-keys 2"]).advice());
    shop.assert_flows();

    let position = shop.db.value("SELECT min(position) FROM walpost.parked");
    let refused = shop.with_only_the_url(&["parked", "retry", "--event-id", &position]);
    shop.follow(refused.exits(4, &["lacks a usable topic"]).advice().choosing("to discard it"));
    shop.relay(PARK).succeeds();
    assert_eq!(shop.db.value("SELECT count(*) FROM walpost.parked"), "1");
}

#[test]
fn each_refused_login_gets_the_advice_for_its_own_cause() {
    let mut shop = Shop::on(Postgres::start("max_wal_senders = 0"));
    let warned = shop.set_up();
    warned.exits(0, &["walpost run would not start", "max_wal_senders"]);
    shop.run(NAMES).spawn().wait_for_log("ALTER SYSTEM SET max_wal_senders = 10;");
    warned.advice().follow(&shop.db);
    shop.outbox.restart_postgres("fast");

    shop.sql(
        "CREATE ROLE \"re\nlay\" CONNECTION LIMIT 0; GRANT USAGE ON SCHEMA \"Shop's\" TO PUBLIC;
         REVOKE CONNECT ON DATABASE postgres FROM PUBLIC; ALTER DATABASE postgres CONNECTION LIMIT 0",
    );
    let rules = "local all all trust\nhost all postgres 127.0.0.1/32 trust\n";
    shop.postgres.write("pg_hba.conf", rules.as_bytes());
    shop.sql("SELECT pg_reload_conf()");
    shop.outbox.db.url = shop.postgres.url("re%0Alay", "postgres");
    wait_until("pg_hba.conf is read", || {
        shop.with_only_the_url(&["status"]).stderr.contains("no pg_hba.conf")
    });
    shop.postgres.write("pg_hba.conf", rules.replace("postgres", "all").as_bytes());
    shop.with_only_the_url(&["status"]).advice().follow(&shop.db);
    wait_until("pg_hba.conf is read", || {
        !shop.with_only_the_url(&["status"]).stderr.contains("no pg_hba.conf")
    });
    for cause in ["not permitted to log in", "for role", "permission denied", "for database"] {
        let refused = shop.with_only_the_url(&["status"]);
        assert!(refused.stderr.contains(cause), "{cause}: {refused:?}");
        refused.advice().follow(&shop.db);
    }
    shop.relay(&[]).exits(4, &["REPLICATION"]).advice().follow(&shop.db);
    shop.write();
    shop.relay(&[]).succeeds();
    shop.assert_flows();

    let doctor = shop.command("doctor", &[]).finish();
    doctor.advice_about("it may not read").follow(&shop.db);
    assert!(!shop.command("doctor", &[]).finish().stdout.contains("it may not read"));
    shop.verify(&[]).exits(4, &["which events are parked"]).advice().follow(&shop.db);
    shop.verify(&[]).succeeds();
}

#[test]
fn init_refuses_a_list_of_synchronous_standbys_that_matches_walpost() {
    let shop = Shop::bare(Postgres::start("synchronous_commit = local"));
    let standby = shop.postgres.backup("cluster_name = 'east 1'", &["-R"]).started();
    shop.db.wait_until("application_name = 'east 1' FROM pg_stat_replication");
    let is = |names: &str| {
        shop.db.wait_until(&format!("current_setting('synchronous_standby_names') = '{names}'"))
    };
    for (before, after) in
        [("ANY 1 (*)", "ANY 1 (\"east 1\")"), ("a, WalPost", "\"a\""), ("walpost", "")]
    {
        shop.sql(&format!("ALTER SYSTEM SET synchronous_standby_names = '{before}'"));
        shop.sql("SELECT pg_reload_conf()");
        is(before);
        shop.set_up().exits(4, &["synchronous_standby_names"]).advice().follow(&shop.db);
        is(after);
    }
    drop(standby);
    shop.set_up().succeeds();
    shop.write();
    shop.relay(&[]).succeeds();
    shop.assert_flows();
}

#[test]
fn a_column_that_is_not_published_gets_the_sql_for_its_cause() {
    let shop = Shop::on(Postgres::start_18(""));
    shop.sql(&format!(
        "ALTER PUBLICATION \"Orders\" SET TABLE {TABLE} (topic, payload) WHERE (topic <> 'a')"
    ));
    shop.recover(&["--force"]).exits(4, &["is not published"]).advice().follow(&shop.db);
    assert_eq!(
        shop.db.value("SELECT rowfilter FROM pg_publication_tables"),
        "(topic <> 'a'::text)"
    );
    shop.sql(&format!(
        "ALTER TABLE {TABLE} ADD stored text GENERATED ALWAYS AS (key) STORED,
                             ADD virtual text GENERATED ALWAYS AS (key)"
    ));
    shop.write();
    shop.follow(shop.relay(&[]).exits(4, &["has changed"]).advice());
    shop.relay(&["--header", "a=virtual"]).exits(4, &["only if it is stored"]);
    let flags = ["--header", "a=stored"];
    shop.relay(&flags).exits(4, &["is not published"]).advice().follow(&shop.db);
    shop.recover(&[]).succeeds();
    shop.write();
    shop.relay(&flags).succeeds();
    shop.assert_flows();
    assert_eq!(shop.records().last().unwrap().header("a"), Some("k"));
}

#[test]
fn doctors_fixes_remove_its_findings() {
    let mut shop = Shop::bare(Postgres::start_18(""));
    shop.init(&[NAMES, RECORD, &["--no-partitions", "--no-failover"]].concat()).succeeds();
    shop.sql("DELETE FROM walpost.pipelines; SELECT pg_create_physical_replication_slot('east')");
    let _standby = shop.postgres.backup("", &["-R", "-S", "east"]).started();
    shop.db.wait_until("active FROM pg_replication_slots WHERE slot_name = 'east'");
    shop.outbox.topic = unique("absent");
    shop.write();
    let doctor = || shop.command("doctor", &[NAMES, RECORD].concat()).finish();
    let findings = [
        "max_slot_wal_keep_size is not set",
        "needs a pipeline record",
        "is no failover slot",
        "synchronized_standby_slots is empty",
        "does not exist",
    ];
    let (before, url) = (doctor(), format!("{}?replication=database", shop.db.url));
    for finding in findings {
        before.advice_about(finding).env("REPLICATION_URL", &url).follow(&shop.db).succeeds();
    }
    let after = doctor();
    assert!(!findings.iter().any(|finding| after.stdout.contains(finding)), "{}", after.stdout);
    shop.relay(&[]).succeeds();
    shop.assert_flows();
}

#[test]
fn advice_has_no_secret_and_runs_once_its_variables_are_set() {
    let shop = Shop::new();
    shop.kafka.allow("relay", "Write", &shop.topic);
    shop.sql("ALTER ROLE postgres PASSWORD 'pg hunter2'");
    shop.postgres.write("pg_hba.conf", b"local all all trust\nhost all all all scram-sha-256\n");
    shop.sql("SELECT pg_reload_conf()");
    wait_until("a password is needed", || shop.with_only_the_url(&["status"]).code != Some(0));
    let port = shop.postgres.port;
    let mut shop = shop;
    for url in [
        shop.postgres.url("postgres:pg%20hunter2", "postgres"),
        format!("{}?password=pg%20hunter2", shop.postgres.url("postgres", "postgres")),
        format!("host=127.0.0.1 password='pg hunter2' port={port} user=postgres"),
        format!(
            "host=127.0.0.1 password='pg hunter2' port={port} user=postgres sslpassword=hunter2"
        ),
    ] {
        shop.outbox.db.url = url.clone();
        shop.write();
        let refused = shop.command_over_sasl(&["recover"], "PLAIN", PASSWORD).finish();
        refused.exits(4, &["has no gap", "KAFKA_SASL_PASSWORD"]);
        assert!(!refused.stderr.contains("hunter2"), "{}", refused.stderr);
        let advice = refused.advice().env("KAFKA_SASL_PASSWORD", PASSWORD);
        shop.follow(match url.contains("sslpassword") {
            true => advice.env("DATABASE_URL", &url),
            false => advice.env("PGPASSWORD", "pg hunter2"),
        });
    }
    shop.assert_flows();
}

#[test]
fn states_that_walpost_can_recognise_get_advice_and_not_only_the_servers_error() {
    let mut outbox = Outbox::unrecorded_on(Postgres::start(""), Kafka::shared());
    outbox.sql("CREATE ROLE app LOGIN; CREATE VIEW seen AS TABLE outbox");
    outbox.catch_up(&["--table", "seen"]).exits(4, &["is not a table", "--table"]);
    let refused = outbox.init(&["--print-sql=table", "--role", "app"]);
    let printed = refused.exits(2, &["prints no roles"]).advice().follow(&outbox.db);
    assert!(printed.succeeds().stdout.contains("CREATE TABLE"));
    let read_only = Walpost::new(&["init", "--database-url", &outbox.db.url]);
    let read_only = read_only.env("PGOPTIONS", "-c default_transaction_read_only=on").finish();
    read_only.exits(5, &["turn default_transaction_read_only off"]);

    let owner = std::mem::replace(&mut outbox.db.url, outbox.postgres.url("app", "postgres"));
    let refused = outbox.command("teardown", &[]).finish();
    let refused = refused.exits(4, &["may not drop a slot"]).advice().follow(&outbox.db);
    let advice = refused.exits(4, &["only the owner of publication"]).advice();
    advice.env("OWNER_URL", &owner).follow(&outbox.db).succeeds();
    assert!(outbox.db.slots().is_empty());
}
