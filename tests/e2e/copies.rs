//! Dumps, template copies, base backups and copies of the data files, beside an original that keeps streaming.

use std::process::{Command, Stdio};
use std::time::Duration;

use harness::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rdkafka::producer::Producer;

use super::init::assert_flows;

const INSERT_POISON: &str =
    "INSERT INTO outbox (topic, key, payload, headers) VALUES ($topic, 'bad', '0', '1')";

/// Runs exactly-once until events 1 to 10 are delivered, and one more is parked.
fn with_history(outbox: Outbox<'static>) -> Outbox<'static> {
    outbox.insert(1..=10, 2);
    outbox.sql(INSERT_POISON);
    outbox.catch_up(&[EXACTLY_ONCE, PARK].concat()).succeeds();
    outbox.db.wait_for_inactive_slot();
    outbox
}

fn plain_with_history() -> Outbox<'static> {
    with_history(Outbox::plain())
}

/// The pipeline's records in the checkpoint topic, under its uuid with this suffix.
fn written(kafka: &Kafka, id: &str, suffix: &str) -> Vec<String> {
    let (key, records) =
        (Some(format!("{id}{suffix}").into_bytes()), kafka.reader(CHECKPOINT_TOPIC).all());
    records.iter().filter(|record| record.key == key).map(Record::text).collect()
}

/// The original's leader, and the claims that it and earlier leaders have written.
struct Production<'a> {
    outbox: &'a Outbox<'static>,
    leader: Running,
    claims: usize,
    last: u32,
}

impl<'a> Production<'a> {
    fn start(outbox: &'a Outbox<'static>) -> Self {
        let leader = outbox.stream(&[EXACTLY_ONCE, PARK].concat());
        outbox.sql("SELECT pg_logical_emit_message(true, '', '')");
        outbox.db.wait_for_slot();
        let claims = written(outbox.kafka, &outbox.pipeline_id(), "/claim").len();
        Self { outbox, leader, claims, last: 10 }
    }

    fn insert(&mut self) {
        self.last += 1;
        self.outbox.insert(self.last..=self.last, 2);
    }

    /// A leader that was fenced would fail at its next event, warn, and write another claim.
    #[track_caller]
    fn assert_never_noticed(mut self) {
        self.insert();
        let Self { outbox, leader, claims, last } = self;
        outbox.db.wait_for_slot();
        outbox.assert_delivered(EXACTLY_ONCE, last);
        let log = leader.terminate().succeeds().stderr.clone();
        assert!(!log.contains("WARN") && log.matches("streaming").count() == 1, "{log}");
        assert_eq!(written(outbox.kafka, &outbox.pipeline_id(), "/claim").len(), claims);
        assert_eq!(outbox.db.value("SELECT count(*) FROM walpost.parked"), "1");
    }
}

/// A copy of the database, with a topic of its own on the original's Kafka cluster.
struct Staging {
    db: Database,
    topic: String,
}

impl Staging {
    fn new(db: Database) -> Self {
        Self { db, topic: Kafka::shared().create_topic(1, &[]) }
    }

    /// A command that names the original's topics.
    fn as_the_original(&self, words: &[&str]) -> Walpost {
        Walpost::new(words)
            .args(&["--database-url", &self.db.url, "--brokers", &Kafka::shared().brokers()])
            .env("WALPOST_DELIVERY", "exactly-once")
    }

    fn command(&self, words: &[&str]) -> Exit {
        self.as_the_original(words).args(&["--topic-template", &self.topic]).finish()
    }

    fn insert(&self, number: u32) {
        self.db.execute(&format!(
            "INSERT INTO outbox (topic, key, payload) VALUES ('', 'bad', '{number}')"
        ));
    }

    fn values(&self) -> Vec<String> {
        Kafka::shared().reader(&self.topic).all().iter().map(Record::text).collect()
    }

    /// Tries every command, and gives the refusal of `run`.
    #[track_caller]
    fn try_everything(&self, says: &str) -> Exit {
        let both_ways = ["walpost init --fresh", "walpost recover"];
        let doctor = self.command(&["doctor"]);
        assert!(doctor.exits(1, &[]).stdout.contains(both_ways[0]), "{}", doctor.stdout);
        let refused = self.command(&["run", "--until-caught-up"]);
        refused.exits(4, &[says]).exits(4, &both_ways);
        for command in
            [&["recover"][..], &["recover", "--other-layout", "--force"], &["init"], &["teardown"]]
        {
            self.command(command).exits(4, &both_ways);
        }
        self.command(&["status"]).exits(1, &[]);
        self.command(&["parked", "retry", "--all"]).succeeds();
        refused
    }

    /// Follows the advice, and checks that only the copy's new events flow, however often `init --fresh` runs.
    #[track_caller]
    fn start_fresh(&self, refused: &Exit, slot: &str) {
        let copied_id = self.db.value("SELECT id FROM walpost.pipelines ORDER BY slot DESC");
        refused.advice().choosing("is a copy").follow(&self.db).succeeds();
        let id = format!("SELECT id FROM walpost.pipelines WHERE slot = '{slot}'");
        let new_id = self.db.value(&id);
        assert_ne!(new_id, copied_id);
        self.insert(1);
        self.command(&["init", "--fresh", "--slot", slot]).exits(0, &["is kept"]);
        self.command(&["run", "--until-caught-up", "--slot", slot, "--topic-prefix", ""])
            .succeeds();
        assert_eq!((self.values(), self.db.value(&id)), (vec!["1".into()], new_id));
        assert_eq!(self.db.value("SELECT count(*) FROM walpost.parked"), "0");
    }
}

fn restore_dump(from: &Outbox, server: &Postgres, database: &str) -> Database {
    server.connect("postgres").execute(&format!("CREATE DATABASE {database}"));
    server.restore_dump(&from.db, database);
    server.connect(database)
}

/// Postgres copies a database only while nobody is connected to it.
fn copy_as_template(outbox: &mut Outbox, database: &str) -> Database {
    outbox.db = outbox.postgres.connect("template1");
    outbox.db.execute(&format!("CREATE DATABASE \"{database}\" TEMPLATE postgres"));
    outbox.db = outbox.postgres.connect("postgres");
    outbox.postgres.connect(database)
}

/// Starts a copy of the files of a server that is stopped.
fn copy_files(original: &Postgres) -> Postgres {
    unstarted_copy(original).started()
}

/// Starts a copy of the files of a running server. Its processes are held still, as a disk snapshot is atomic.
fn snapshot_files(original: &Outbox) -> Postgres {
    let pids = original.db.column("SELECT pid FROM pg_stat_activity");
    // A session may have ended since.
    let signal_all = |signal| {
        pids.iter().for_each(|pid| _ = kill(Pid::from_raw(pid.parse().unwrap()), signal));
    };
    signal_all(Signal::SIGSTOP);
    let copy = unstarted_copy(&original.postgres);
    signal_all(Signal::SIGCONT);
    copy.started()
}

fn unstarted_copy(original: &Postgres) -> Postgres {
    let copy = Postgres::create(original.server.bin.clone(), "");
    let script = r#"mv data/postgresql.conf . && rm -r data && cp -a "$0/data" . && rm -f data/postmaster.pid && mv postgresql.conf data"#;
    succeeds(
        Command::new("sh")
            .args(["-c", script])
            .arg(&original.server.dir)
            .current_dir(&copy.server.dir),
    );
    copy
}

#[test]
fn a_dump_on_another_server_and_a_base_backup_leave_the_original_alone() {
    let outbox = with_history(Outbox::new());
    let (detached, dropped) = (outbox.old_partition(9), outbox.old_partition(10));
    outbox.db.use_transaction_ids(2_000);
    outbox.maintain().succeeds();
    let production = Production::start(&outbox);
    outbox.sql(&format!("DROP TABLE {dropped}"));
    let (other, backup) = (Postgres::start(""), outbox.postgres.backup("", &[]).started());
    let copies = [
        (restore_dump(&outbox, &other, "staging"), "the system id has changed"),
        (backup.connect("postgres"), "is gone"),
    ];
    for (db, says) in copies {
        let staging = Staging::new(db);
        let refused = staging.try_everything(says);
        staging.command(&["maintain"]).exits(4, &["walpost init --fresh", "walpost recover"]);
        let recover = staging.as_the_original(&["recover"]).finish();
        recover.exits(4, &["is still running on another database", "walpost init --fresh"]);
        staging.start_fresh(&refused, "walpost");

        // Retention works in the copy's own transaction ids, and has forgotten the table that did not come along.
        staging.command(&["init", "--drop-after", "1d"]).succeeds();
        staging.command(&["maintain"]).succeeds();
        assert_eq!(staging.db.value(&format!("SELECT to_regclass('{detached}')")), "");
        assert_eq!(
            staging.db.value("SELECT count(*) FROM walpost.partitions WHERE state <> 'attached'"),
            "0"
        );
    }
    production.assert_never_noticed();
}

#[test]
fn copies_on_the_same_server_get_slots_of_their_own() {
    let mut outbox = plain_with_history();
    outbox.catch_up(&[EXACTLY_ONCE, &["--topic-template", &outbox.topic]].concat()).succeeds();
    outbox.db.wait_for_inactive_slot();
    let template = copy_as_template(&mut outbox, "Template-1");
    let refused = Walpost::new(&["init", "--database-url", &template.url]).finish();
    refused.exits(4, &["--topic-prefix staging. ", &format!("--topic-template {}", outbox.topic)]);
    let production = Production::start(&outbox);
    let oid = template.value("SELECT oid FROM pg_database WHERE datname = current_database()");
    let copies = [
        (template, format!("walpost_{oid}")),
        (restore_dump(&outbox, &outbox.postgres, "staging"), "walpost_staging".into()),
    ];
    for (db, slot) in copies {
        let staging = Staging::new(db);
        let refused = staging.try_everything("belongs to database \"postgres\"");
        for command in [&["teardown", "--force"][..], &["init", "--fresh"]] {
            staging.command(command).exits(4, &[&format!("init --fresh --slot {slot}")]);
        }
        staging.start_fresh(&refused, &slot);
        staging.command(&["teardown"]).succeeds();
    }
    assert_eq!(outbox.db.slots(), ["walpost"]);
    production.assert_never_noticed();
}

#[test]
fn a_copy_of_the_data_files_is_recognised_before_it_fences_the_original() {
    let mut outbox = plain_with_history();
    outbox.postgres.stop("fast");
    let [cold, snapshot, unseen] = [(); 3].map(|()| copy_files(&outbox.postgres));
    outbox.postgres.server.start().unwrap();
    outbox.db = outbox.postgres.connect("postgres");

    // Until the original goes on, only the topics tell a copy from it. So the slot must be dropped by hand.
    let staging = Staging::new(unseen.connect("postgres"));
    staging
        .command(&["init", "--fresh"])
        .exits(4, &["nothing shows that this database is a copy", "pg_drop_replication_slot"]);
    let refused = staging.command(&["run", "--until-caught-up"]);
    staging.start_fresh(refused.exits(4, &["other topics"]), "walpost");

    // The original has sent no event since the copy was made, but its leader has started.
    let mut production = Production::start(&outbox);
    let staging = Staging::new(cold.connect("postgres"));
    staging.start_fresh(&staging.try_everything("does not descend from"), "walpost");

    // The snapshot of a running server knows of that start. Its WAL is made to reach past the original's
    // next commit, so that only the slot's contents can show the difference.
    let staging = Staging::new(snapshot.connect("postgres"));
    staging.db.execute("UPDATE walpost.pipelines SET claims = claims + 1; UPDATE walpost.parking SET revision = revision + 100");
    staging.insert(2);
    staging.db.execute("SELECT pg_switch_wal(); CREATE TABLE later ()");
    production.insert();
    outbox.db.wait_for_slot();
    for mode in MODES {
        let refused = staging.command(&[&["run", "--until-caught-up"], mode].concat());
        refused.exits(4, &["history has forked", "walpost init --fresh"]);
        staging.db.execute("UPDATE walpost.pipelines SET gap = NULL");
    }
    staging.command(&["init", "--fresh"]).exits(0, &["forgot the copied pipeline"]);
    staging.command(&["run", "--until-caught-up"]).succeeds();
    assert!(staging.values().is_empty());
    production.assert_never_noticed();
}

#[test]
fn a_snapshot_of_an_idle_original_is_recognised_by_its_leaders_heartbeats() {
    let outbox = plain_with_history();
    let production = Production::start(&outbox);
    let snapshot = snapshot_files(&outbox);
    let staging = Staging::new(snapshot.connect("postgres"));
    let says = "is still running on another database";
    let doctor = staging.as_the_original(&["doctor"]).finish();
    assert!(doctor.exits(1, &[]).stdout.contains(says), "{}", doctor.stdout);
    let refused = staging.as_the_original(&["run", "--until-caught-up"]).finish();
    staging.start_fresh(refused.exits(4, &[says]), "walpost");
    production.assert_never_noticed();
}

#[test]
fn two_processes_that_start_after_a_restart_do_not_take_each_other_for_the_original() {
    let mut outbox = plain_with_history();
    outbox.restart_postgres("fast");
    let start = || outbox.command("run", &[EXACTLY_ONCE, PARK].concat()).spawn();
    let first = start();
    // The first takes the slot, and writes to Kafka, while the second is still watching.
    std::thread::sleep(Duration::from_secs(2));
    let mut both = [first, start()];
    wait_until("one stands by", || {
        assert!(both.iter_mut().all(Running::is_running));
        both.iter().any(|process| process.log().contains("standing by"))
    });
    outbox.insert(11..=20, 2);
    outbox.db.wait_for_slot();
    outbox.assert_delivered(EXACTLY_ONCE, 20);
}

#[test]
fn the_printed_steps_keep_a_copy_off_the_originals_topics() {
    let mut outbox = Outbox::plain();
    outbox.insert(1..=2, 1);
    outbox.sql("ALTER TABLE outbox RENAME TO events");
    outbox.catch_up(&[]).succeeds();
    outbox.db.wait_for_inactive_slot();
    outbox.db = copy_as_template(&mut outbox, "staging");
    let own_topic = format!("staging.{}", outbox.topic);
    outbox.kafka.create_topic_named(&own_topic, 1, &[]);

    outbox.sql("CREATE ROLE tester LOGIN; REVOKE USAGE ON SCHEMA walpost FROM PUBLIC");
    let as_tester =
        ["init", "--fresh", "--database-url", &outbox.postgres.url("tester", "staging")];
    Walpost::new(&as_tester)
        .finish()
        .exits(4, &["only the owner", "as role postgres: walpost init --fresh"]);
    outbox.catch_up(&[]).exits(4, &["is a copy"]).advice().follow(&outbox.db).succeeds();
    outbox.sql("INSERT INTO events (topic, payload) VALUES ($topic, '101')");
    outbox.catch_up(&[]).exits(4, &["if you mean the pipeline", "--slot walpost_staging"]);
    let slot = ["--slot", "walpost_staging"];
    let forgetful = outbox.catch_up(&slot);
    forgetful.exits(4, &["had the prefix \"staging.\""]).advice().follow(&outbox.db).succeeds();
    let own: Vec<_> = outbox.kafka.reader(&own_topic).all().iter().map(Record::text).collect();
    assert_eq!((own, outbox.values().len()), (vec!["101".into()], 2));

    let verify = outbox.verify(&slot);
    let since =
        verify.exits(1, &["2 events missing", "began in a copy"]).advice().follow(&outbox.db);
    assert!(since.succeeds().stdout.starts_with("1 row"), "{since:?}");
    forgetful.advice().choosing("should have none").follow(&outbox.db).succeeds();
}

#[test]
fn init_fresh_on_the_original_strands_nothing() {
    let mut outbox = plain_with_history();
    let id = outbox.pipeline_id();
    outbox.insert(11..=20, 2);
    outbox.init(&["--fresh"]).exits(0, &["is kept"]);
    outbox.restart_postgres("immediate");
    let refused = outbox.command("init", &["--fresh"]).finish();
    refused.exits(4, &["Nothing was changed"]).advice().follow(&outbox.db).succeeds();
    let refused = outbox.catch_up(&[EXACTLY_ONCE, &["--topic-template", &outbox.topic]].concat());
    refused
        .exits(4, &["other topics"])
        .advice()
        .choosing("is the original")
        .follow(&outbox.db)
        .succeeds();
    outbox.insert(21..=30, 2);
    outbox.drop_slot();
    outbox.init(&["--fresh"]).exits(4, &["is kept", "is gone", "walpost recover"]);
    outbox.recover(&[]).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 30);
    assert_eq!(outbox.pipeline_id(), id);
    assert_eq!(outbox.db.value("SELECT count(*) FROM walpost.parked"), "1");
}

#[test]
fn init_fresh_takes_one_table_at_a_time_and_keeps_its_own_pipeline_through_a_restart() {
    let mut outbox = Outbox::bare();
    for (table, slot) in [("orders", "orders"), ("orders", "shadow"), ("mails", "mails")] {
        outbox
            .init(&["--no-partitions", "--table", table, "--publication", table, "--slot", slot])
            .succeeds();
    }
    outbox.sql("INSERT INTO orders (topic, key, payload) VALUES ($topic, 'k', '1')");
    let other = Postgres::start("");
    (outbox.db, outbox.postgres) = (restore_dump(&outbox, &other, "staging"), other);
    let recorded = "SELECT slot || ' ' || table_name FROM walpost.pipelines ORDER BY 1";
    outbox.init(&["--fresh", "--slot", "new"]).exits(2, &["more than one table"]);
    for says in [&["\"shadow\"", "needs an init --fresh of its own"][..], &["is kept"]] {
        outbox
            .command("init", &["--fresh", "--slot", "orders", "--backfill"])
            .finish()
            .exits(0, says);
    }
    assert_eq!(outbox.db.column(recorded), ["mails public.mails", "orders public.orders"]);

    // A new slot name takes the table of the one pipeline that is still a copy.
    let fresh = ["--fresh", "--slot", "letters"];
    outbox.init(&fresh).exits(0, &["forgot the copied pipeline of slot \"mails\""]);
    assert_eq!(outbox.db.column(recorded), ["letters public.mails", "orders public.orders"]);
    outbox.sql("INSERT INTO mails (topic, key, payload) VALUES ($topic, 'k', '2')");
    outbox.postgres.stop("fast");
    outbox.postgres.server.start().unwrap();
    outbox.init(&fresh).exits(0, &["is kept"]);
    outbox
        .catch_up(&["--table", "mails", "--publication", "mails", "--slot", "letters"])
        .succeeds();
    assert_eq!(outbox.values(), ["1", "2"]);
}

#[test]
fn each_refusal_of_init_fresh_has_advice_that_works() {
    let mut outbox = Outbox::bare();
    outbox.sql("CREATE ROLE owners; CREATE ROLE deploy LOGIN REPLICATION IN ROLE owners; CREATE ROLE app LOGIN;
                GRANT CREATE ON DATABASE postgres TO owners; GRANT CREATE ON SCHEMA public TO owners");
    for name in ["a", "b", "c"] {
        let url = outbox.postgres.url("deploy", "postgres");
        Walpost::new(&["init", "--no-partitions", "--database-url", &url])
            .args(&["--table", name, "--publication", name, "--slot", name])
            .finish()
            .succeeds();
    }
    outbox.sql("REASSIGN OWNED BY deploy TO owners; ALTER ROLE deploy NOREPLICATION");
    outbox.db = copy_as_template(&mut outbox, "staging");
    let flows =
        |table, slot| assert_flows(&outbox, table, &["--publication", table, "--slot", slot]);

    for (slot, table) in [("new_b", "b"), ("new_a", "a")] {
        let refused = outbox.init(&["--fresh", "--slot", slot]);
        let advice = refused.exits(2, &["more than one table"]).advice();
        advice.choosing(&format!("public.{table}")).follow(&outbox.db).succeeds();
        flows(table, slot);
    }

    // Only the copied record names the last table, so it must outlast each refusal.
    outbox.sql("SELECT pg_create_logical_replication_slot('new_c', 'pgoutput')");
    let mut reader = outbox.postgres.program("pg_recvlogical");
    reader.args(["-d", &outbox.db.url, "-S", "new_c", "--start", "--no-loop", "-f", "/dev/null"]);
    reader.args(["-o", "proto_version=1", "-o", "publication_names=c"]);
    let mut reader = reader.stderr(Stdio::null()).spawn().unwrap();
    outbox.db.wait_until("active FROM pg_replication_slots WHERE slot_name = 'new_c'");
    let [app, deploy] = ["app", "deploy"].map(|role| outbox.postgres.url(role, "staging"));
    let refused = Walpost::new(&[
        "init",
        "--fresh",
        "--slot",
        "new_c",
        "--lock-timeout",
        "2s",
        "--database-url",
        &app,
    ])
    .finish();
    let advice = refused.exits(4, &["only the owner", "as role deploy"]).advice();
    let refused = advice.env("OWNER_URL", &deploy).follow(&outbox.db);
    let refused = refused.exits(4, &["ALTER ROLE deploy REPLICATION"]).advice().follow(&outbox.db);

    // Creating the slot fails only when the record is already forgotten.
    let writer = outbox.postgres.connect("postgres");
    writer.execute("BEGIN; SELECT pg_current_xact_id()");
    let blocked = refused.exits(4, &["is in use"]).advice().follow(&outbox.db);
    reader.wait().unwrap();
    let advice = blocked.exits(5, &["forgot the copied pipeline"]).advice();
    let refused = advice.choosing("roll it back").follow(&outbox.db);
    refused.exits(4, &["public.c is published"]).advice().follow(&outbox.db).succeeds();
    flows("c", "new_c");
    assert!(!outbox.has_table("outbox"));
}

#[test]
fn a_replacement_goes_on_under_a_new_id_and_only_a_possible_failover_fences_the_old_one() {
    for is_dump in [true, false] {
        let mut outbox = plain_with_history();
        outbox.insert(11..=20, 2);
        let (id, kafka) = (outbox.pipeline_id(), outbox.kafka);
        let next = match is_dump {
            true => Postgres::start(""),
            false => outbox.postgres.backup("", &[]).started(),
        };
        let db =
            if is_dump { restore_dump(&outbox, &next, "shop") } else { next.connect("postgres") };
        (outbox.db, outbox.postgres) = (db, next);
        let before = [written(kafka, &id, ""), written(kafka, &id, "/claim")];
        let paused = kafka.open_transaction(&format!("walpost-{id}"), &kafka.create_topic(3, &[]));

        if is_dump {
            outbox.recover(&["--dry-run"]).exits(0, &["walpost init --fresh"]);
            kill_recover_at_its_last_step(&outbox);
            assert_eq!(outbox.pipeline_id(), id);
        }
        let refused = outbox.recover(&["--topic-prefix", "new.", "--other-layout"]);
        refused
            .exits(4, &["other topics"])
            .advice()
            .choosing("replaces")
            .follow(&outbox.db)
            .succeeds();
        assert_eq!(paused.commit_transaction(Duration::from_secs(30)).is_ok(), is_dump);
        assert_ne!(outbox.pipeline_id(), id);
        outbox.insert(21..=30, 2);
        outbox.catch_up(EXACTLY_ONCE).succeeds();
        outbox.assert_delivered(EXACTLY_ONCE, 30);
        assert_eq!([written(kafka, &id, ""), written(kafka, &id, "/claim")], before);
        assert_eq!(outbox.blocked(&["key", "events"]), serde_json::json!([["bad", 1]]));
    }
}

fn kill_recover_at_its_last_step(outbox: &Outbox) {
    let blocker = outbox.postgres.connect(&outbox.db.value("SELECT current_database()"));
    blocker.execute("BEGIN; LOCK walpost.partitions IN SHARE MODE");
    let _killed = outbox.command("recover", &[]).spawn();
    let waiting = "FROM pg_stat_activity WHERE wait_event = 'relation'";
    outbox.db.wait_until(&format!("count(*) = 1 {waiting}"));
    outbox.sql(&format!("SELECT pg_terminate_backend(pid, 10000) {waiting}"));
}

#[test]
fn a_copy_is_recognised_in_version_3_of_the_schema_and_after_its_upgrade() {
    let mut outbox = Outbox::bare();
    let script = include_str!("../fixtures/release-0c46af5/init-plain.sql");
    let (tables, slot) = script.split_once("COMMIT;").unwrap();
    outbox.db.execute(&format!("{tables} COMMIT"));
    outbox.db.execute(slot);
    outbox = with_history(outbox);
    // Version 3 cannot store that this server has been checked, so each new leader checks it.
    outbox.restart_postgres("immediate");
    let staging = Staging::new(copy_as_template(&mut outbox, "staging"));
    let production = Production::start(&outbox);
    staging.command(&["recover"]).exits(4, &["belongs to database"]);
    let refused = staging.command(&["init"]);
    staging.start_fresh(refused.exits(4, &["upgraded", "belongs to database"]), "walpost_staging");
    production.assert_never_noticed();
}
