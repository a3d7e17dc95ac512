//! Transient faults of Postgres, which `run` waits out, and lasting ones whose cause it must name.

use std::fs;

use harness::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

fn on_18(settings: &str) -> Outbox<'static> {
    Outbox::plain_on(Postgres::start_18(settings), Kafka::shared())
}

/// Waits until the process, and `status` too, say that the stream waits for Postgres with this cause.
#[track_caller]
fn wait_for_cause(outbox: &Outbox, walpost: &mut Listening, cause: &str) -> Exit {
    walpost.process.wait_for_log(cause);
    walpost.wait_for_state(503, "waiting for Postgres");
    outbox.db.wait_until("EXISTS (TABLE walpost.troubles)");
    let failed = outbox.status(&["--no-age"]).finish();
    assert!(failed.exits(1, &[]).stdout.contains(cause), "{failed:?}");
    failed
}

#[test]
fn a_standby_that_holds_the_stream_back_is_named_and_waited_for() {
    let mut outbox = on_18("");
    // Postgres's warning about this slot has the publication's name in it.
    outbox.sql("SELECT pg_create_physical_replication_slot('_cnpg_walpost_2', true)");
    let standby = outbox.postgres.backup("", &["-R", "-S", "_cnpg_walpost_2"]);
    outbox.db.set_and_reload("synchronized_standby_slots", "_cnpg_walpost_2");
    let mut walpost = outbox.listening(&[]);
    outbox.insert(1..=10, 1);
    let away = "standby \"_cnpg_walpost_2\" of synchronized_standby_slots, which is not connected";
    wait_for_cause(&outbox, &mut walpost, away);
    outbox.restart_postgres("fast");
    standby.server.start().unwrap();
    outbox.db.wait_for_slot();
    walpost.wait_for_state(200, "streaming");
    outbox.db.wait_until("NOT EXISTS (TABLE walpost.troubles)");

    let receiver = standby.connect("postgres").value("SELECT pid FROM pg_stat_wal_receiver");
    let receiver = Pid::from_raw(receiver.parse().unwrap());
    kill(receiver, Signal::SIGSTOP).unwrap();
    outbox.insert(11..=20, 1);
    let status = wait_for_cause(&outbox, &mut walpost, "which takes no WAL");
    status.advice().choosing("will not be promoted").follow(&outbox.db);
    outbox.db.wait_for_slot();
    kill(receiver, Signal::SIGCONT).unwrap();
    walpost.wait_for_state(200, "streaming");
    outbox.assert_delivered(EXACTLY_ONCE, 20);
}

#[test]
fn a_star_in_synchronous_standby_names_is_waited_out_and_releases_no_commit() {
    let outbox = Outbox::plain();
    let mut leader = outbox.listening(&[]);
    leader.wait_for_state(200, "streaming");
    outbox.sql("SET synchronous_commit = local");
    outbox.db.set_and_reload("synchronous_standby_names", "away");
    let (writer, insert) = (
        outbox.postgres.connect("postgres"),
        outbox.with_topic("INSERT INTO outbox (topic, key, payload) VALUES ($topic, 'k0', '1')"),
    );
    writer.wait_until("current_setting('synchronous_standby_names') = 'away'");
    // The checkpointer tells the backends that there is a synchronous standby.
    outbox.sql("CHECKPOINT");
    let commit = std::thread::spawn(move || writer.execute(&insert));
    outbox.db.wait_until("bool_or(wait_event = 'SyncRep') FROM pg_stat_activity");
    outbox.db.wait_for_slot();

    // This is what Patroni's strict mode does when it has lost its standby. walpost has confirmed the commit.
    outbox.db.set_and_reload("synchronous_standby_names", "*");
    let mut standby = outbox.run(&[]).spawn();
    standby.wait_for_log("standing by");
    wait_for_cause(&outbox, &mut leader, "synchronous_standby_names (*) matches");
    outbox.insert(2..=10, 1);
    leader.process.terminate().succeeds();
    standby.wait_for_log("synchronous_standby_names (*) matches");
    outbox.db.assert_stays_unconfirmed(&outbox.db.lsn());
    assert!(!commit.is_finished(), "walpost has acted as a synchronous standby");
    outbox.assert_delivered(EXACTLY_ONCE, 1);

    outbox.db.set_and_reload("synchronous_standby_names", "");
    commit.join().unwrap();
    outbox.db.wait_for_slot();
    standby.wait_for_log("events flow again");
    outbox.assert_delivered(EXACTLY_ONCE, 10);
}

#[test]
fn a_standby_that_decodes_ignores_synchronous_standby_names() {
    let mut outbox = Outbox::bare_on(Postgres::start_18(""), Kafka::shared());
    outbox.sql("CREATE TABLE outbox (topic text, key text, payload json); CREATE PUBLICATION walpost FOR TABLE outbox");
    let standby = outbox.postgres.backup("synchronous_standby_names = '*'", &["-R"]).started();
    let copy = standby.connect("postgres");
    let create = std::thread::spawn(move || {
        copy.execute("SELECT pg_create_logical_replication_slot('walpost', 'pgoutput')");
        copy
    });
    wait_until("the standby has the slot", || {
        outbox.sql("SELECT pg_log_standby_snapshot()");
        create.is_finished()
    });
    let copy = create.join().unwrap();
    outbox.insert(1..=10, 1);
    copy.wait_until("count(*) = 10 FROM outbox");
    outbox.db.url = copy.url.clone();
    outbox.catch_up(&[]).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 10);
}

#[test]
fn a_standby_with_a_copy_of_the_slot_is_waited_for_until_it_is_promoted() {
    let mut outbox = Outbox::unrecorded_on(Postgres::start(""), Kafka::shared());
    outbox.insert(1..=5, 1);
    outbox.postgres.stop("fast");
    outbox.postgres.write("standby.signal", b"");
    outbox.postgres.server.start().unwrap();
    outbox.db = outbox.postgres.connect("postgres");
    let can_decode = outbox.db.value("SELECT current_setting('server_version_num')::int >= 160000");
    let mut walpost = outbox.run(&[]).spawn();
    walpost.wait_for_log(if can_decode == "t" { "streaming" } else { "waiting for a primary" });
    outbox.postgres.promote();
    outbox.insert(6..=10, 1);
    outbox.db.wait_for_slot();
    walpost.terminate().succeeds();
    outbox.assert_delivered(AT_LEAST_ONCE, 10);
}

#[test]
fn no_default_of_the_database_breaks_the_stream() {
    let mut outbox = on_18("");
    let standby = outbox.postgres.backup("", &["-R"]).started();
    let copy = standby.connect("postgres");
    for setting in [
        "transaction_timeout = '200ms'",
        "statement_timeout = '200ms'",
        "idle_session_timeout = '500ms'",
        "idle_in_transaction_session_timeout = '200ms'",
        "lock_timeout = '1ms'",
        "wal_sender_timeout = '1ms'",
        "tcp_user_timeout = '1ms'",
        "default_transaction_isolation = serializable",
        "default_transaction_read_only = on",
        "default_transaction_deferrable = on",
        "exit_on_error = on",
        "array_nulls = off",
        "transform_null_equals = on",
        "standard_conforming_strings = off",
        "quote_all_identifiers = on",
        "row_security = off",
        "client_encoding = LATIN1",
        "client_min_messages = debug5",
        "jit_above_cost = 0",
    ] {
        outbox.sql(&format!("ALTER DATABASE postgres SET {setting}"));
    }
    outbox.sql("CREATE TABLE other AS SELECT generate_series(1, 400000)");
    outbox.insert(1..=10, 1);
    outbox.sql("INSERT INTO outbox (topic) VALUES ('not a topic')");
    copy.wait_until("count(*) = 11 FROM outbox");
    let hosts = format!("127.0.0.1:{},127.0.0.1:{}", standby.port, outbox.postgres.port);
    outbox.db.url = format!("postgres://postgres@{hosts}/postgres");

    let mut walpost = outbox.listening(&[EXACTLY_ONCE, PARK].concat());
    let end = outbox.db.lsn();
    wait_until("the slot has caught up", || {
        assert!(walpost.process.is_running() && !walpost.process.log().contains("trying again"));
        outbox.db.has_confirmed(&end)
    });
    outbox.db.wait_for_status_updates();
    outbox.insert(11..=20, 1);
    outbox.sql("INSERT INTO outbox (topic) VALUES ('not a topic')");
    outbox.db.wait_for_slot();
    walpost.wait_for("parked_events", |count| count == 2.0);
    assert!(!walpost.process.terminate().succeeds().stderr.contains("trying again"));
    outbox.assert_delivered(EXACTLY_ONCE, 20);
}

#[test]
fn a_full_server_does_not_hide_the_next_host() {
    let mut outbox = Outbox::plain();
    let full = Postgres::start("max_connections = 2\nsuperuser_reserved_connections = 0");
    let _sessions = [full.connect("postgres"), full.connect("postgres")];
    let hosts = format!("127.0.0.1:{},127.0.0.1:{}", full.port, outbox.postgres.port);
    outbox.db.url = format!("postgres://postgres@{hosts}/postgres");
    outbox.init(&[]).succeeds();
}

#[test]
fn an_update_that_streams_as_an_insert_without_its_payload_is_a_gap() {
    let outbox = Outbox::bare_on(Postgres::start_18(""), Kafka::shared());
    outbox.sql(
        "CREATE TABLE outbox (id bigserial, is_ready bool, topic text, key text, payload text, PRIMARY KEY (id, is_ready));
         ALTER TABLE outbox ALTER payload SET STORAGE EXTERNAL;
         CREATE PUBLICATION walpost FOR TABLE outbox WHERE (is_ready)",
    );
    outbox.init(&[]).succeeds();
    let make_ready = |number: u32| {
        outbox.sql(&format!(
            "INSERT INTO outbox VALUES (DEFAULT, false, $topic, 'k', rpad('{number}', 9000))"
        ));
        outbox.sql("UPDATE outbox SET is_ready = true WHERE NOT is_ready");
    };
    make_ready(1);
    let stopped = outbox.catch_up(&[]);
    stopped.exits(4, &["without one of its large values", "REPLICA IDENTITY FULL"]);
    stopped.advice().follow_to_the_end(&outbox.db);
    outbox.sql("ALTER TABLE outbox REPLICA IDENTITY FULL");
    make_ready(2);
    outbox.catch_up(&[]).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 2);
    assert!(outbox.values().iter().all(|value| value.len() == 9_000));
}

#[test]
fn a_missing_history_file_does_not_stop_the_stream() {
    let postgres = Postgres::create(installed("WALPOST_PG_BIN"), "");
    postgres.write("standby.signal", b"");
    let postgres = postgres.started();
    postgres.promote();
    postgres.connect("postgres").execute("CHECKPOINT; SELECT pg_switch_wal(); CHECKPOINT");
    let outbox = Outbox::plain_on(postgres, Kafka::shared());
    fs::remove_file(outbox.postgres.server.dir.join("data/pg_wal/00000002.history")).unwrap();
    for number in 1..=2 {
        outbox.insert(number..=number, 1);
        outbox.catch_up(EXACTLY_ONCE).exits(0, &["timeline 2 has no history file"]);
    }
    outbox.assert_delivered(EXACTLY_ONCE, 2);
}

#[test]
fn a_certificate_file_that_is_missing_for_a_moment_is_waited_for() {
    let authority = Authority::new();
    authority.issue("server", "server", "IP:127.0.0.1", "ec", "sha256");
    let postgres = Postgres::create(installed("WALPOST_PG_BIN"), "ssl = on");
    for file in ["server.crt", "server.key"] {
        postgres.write(file, &authority.read(file));
    }
    let mut outbox = Outbox::plain_on(postgres.started(), Kafka::shared());
    let [for_postgres, for_kafka, aside] =
        ["root.crt", "kafka.crt", "aside"].map(|file| authority.path(file));
    fs::copy(outbox.kafka.root_certificate(), &for_kafka).unwrap();
    outbox.db.url += &format!("?sslmode=verify-full&sslrootcert={for_postgres}");
    outbox.kafka.allow("relay", "Write", &outbox.topic);
    let run = outbox.command_over_sasl(&["run"], "PLAIN", PASSWORD);
    let mut walpost = run.args(&["-X", &format!("ssl.ca.location={for_kafka}")]).spawn();
    for (number, file, server) in [(1, &for_postgres, "postgres"), (2, &for_kafka, "kafka")] {
        outbox.db.wait_for_slot();
        let logged = walpost.log().len();
        fs::rename(file, &aside).unwrap();
        outbox.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_replication");
        wait_until("it waits for the file", || {
            assert!(walpost.is_running());
            let names_file =
                |line: &str| line.contains("sslrootcert") || line.contains("ssl.ca.location");
            let awaited = format!("waiting_for=\"{server}\"");
            walpost.log()[logged..].lines().any(|line| names_file(line) && line.contains(&awaited))
        });
        fs::rename(&aside, file).unwrap();
        outbox.insert(number..=number, 1);
    }
    outbox.db.wait_for_slot();
    outbox.assert_delivered(EXACTLY_ONCE, 2);
}

#[test]
fn a_slot_that_was_idle_for_too_long_is_blamed_on_that_setting() {
    let outbox = on_18("");
    outbox.insert(1..=10, 1);
    outbox.db.set_and_reload("idle_replication_slot_timeout", "1s");
    outbox
        .db
        .wait_until("bool_and(inactive_since < now() - interval '1s') FROM pg_replication_slots");
    wait_until("the slot is invalidated", || {
        outbox.sql("CHECKPOINT");
        outbox.db.value("SELECT invalidation_reason FROM pg_replication_slots") == "idle_timeout"
    });
    let stopped = outbox.catch_up(&[]);
    stopped.exits(4, &["nothing read it for idle_replication_slot_timeout"]);
    assert!(!stopped.stderr.contains("max_slot_wal_keep_size"));

    let doctor = outbox.command("doctor", &[]).finish();
    doctor.advice_about("idle_replication_slot_timeout is 1s").follow(&outbox.db);
    outbox.db.wait_until("current_setting('idle_replication_slot_timeout') = '0'");
    stopped.advice().follow_to_the_end(&outbox.db);
    outbox.assert_delivered(EXACTLY_ONCE, 10);
}

#[test]
fn a_failure_of_postgres_in_the_check_of_the_history_is_not_blamed_on_kafka() {
    let mut outbox = Outbox::plain();
    outbox.insert(1..=10, 1);
    outbox.catch_up(EXACTLY_ONCE).succeeds();
    outbox.init(&["--role", "relay"]).succeeds();
    outbox.restart_postgres("fast");
    // The check opens a second ordinary connection.
    outbox.sql("ALTER ROLE relay CONNECTION LIMIT 1");
    outbox.db.url = outbox.postgres.url("relay", "postgres");
    let mut walpost = outbox.run(EXACTLY_ONCE).spawn();
    walpost.wait_for_log("too many connections");
    outbox.sql("ALTER ROLE relay CONNECTION LIMIT -1");
    outbox.insert(11..=20, 1);
    outbox.db.wait_for_slot();
    let log = walpost.log();
    let refusal = log.lines().find(|line| line.contains("too many connections")).unwrap();
    assert!(refusal.contains("waiting_for=\"postgres\""), "{log}");
}
