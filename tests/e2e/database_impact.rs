//! What walpost must not do to the database.

use harness::*;
use nix::sys::signal::Signal;

#[test]
fn postgres_shuts_down_within_ten_seconds_also_while_kafka_is_down() {
    let kafka = Kafka::start(1, "");
    for mode in MODES {
        let mut outbox = Outbox::on(Postgres::start(""), &kafka);
        let _processes = [outbox.stream(mode), outbox.run(mode).spawn()];
        outbox.insert(1..=100, 5);
        outbox.db.wait_for_slot();
        outbox.restart_postgres("fast");
        outbox.insert(101..=200, 5);
        outbox.db.wait_for_slot();

        kafka.signal(0, Signal::SIGSTOP);
        outbox.sql("INSERT INTO outbox (topic, key, payload) SELECT $topic, 'k' || n % 5, rpad(n::text, 10000)::json FROM generate_series(201, 4000) n");
        outbox.db.wait_until("bool_or(wait_event IN ('WalSenderWriteData', 'WalsenderWriteData')) FROM pg_stat_activity");
        outbox.restart_postgres("fast");
        kafka.signal(0, Signal::SIGCONT);
        outbox.db.wait_for_slot();
        outbox.assert_delivered(mode, 4_000);
    }
}

#[test]
fn a_smart_shutdown_does_not_wait_for_a_leader_or_a_standby() {
    let outbox = Outbox::new();
    let (_leader, mut standby) = (outbox.stream(&[]), outbox.run(&[]).spawn());
    standby.wait_for_log("standing by");
    let Outbox { db, postgres, .. } = outbox;
    drop(db);
    postgres.stop("smart");
    standby.wait_for_log("shutting down");
}

#[test]
fn idle_processes_do_not_log_in_again_and_still_notice_a_smart_shutdown() {
    let mut outbox = Outbox::plain_on(Postgres::start("log_connections = on"), Kafka::shared());
    outbox.db.url = outbox.postgres.require_password();
    let flags = ["--maintain-every", "never"];
    let leader = outbox.listening(&flags);
    leader.wait_for_state(200, "streaming");
    let standby = outbox.listening(&flags);
    standby.wait_for_state(200, "standby");
    for walpost in [&leader, &standby] {
        walpost.wait_for("slot_lag_bytes", |_| true);
    }
    let count = |text| outbox.postgres.log().matches(text).count();
    let (logins, connections) = (count("connection authorized"), count("connection received"));
    wait_until("each connection has probed the server", || {
        count("connection received") >= connections + 4
    });
    assert_eq!(
        (count("connection authorized"), count("FATAL")),
        (logins, 0),
        "{}",
        outbox.postgres.log()
    );
    let Outbox { db, postgres, .. } = outbox;
    drop(db);
    postgres.stop("smart");
}

#[test]
fn it_refuses_to_be_named_as_a_synchronous_standby() {
    let outbox = Outbox::new();
    let set = |names| outbox.db.set_and_reload("synchronous_standby_names", names);
    let walpost = outbox.stream(&[]);
    set("ANY 1 (other, WalPost)");
    walpost.wait().exits(4, &["WalPost)) matches", "list the real standbys"]);
    outbox.catch_up(&[]).exits(4, &["synchronous_standby_names"]);

    // walpost's own writes do not wait for a synchronous standby that is missing.
    set("other");
    outbox.sql("SET synchronous_commit = local");
    outbox.insert(1..=10, 1);
    outbox.catch_up(&[]).succeeds();
}

#[test]
fn idle_pipelines_have_no_lag_and_stop_writing() {
    for slots in [&["walpost"][..], &["walpost", "second", "third"]] {
        let outbox = Outbox::on(Postgres::start("autovacuum = off"), Kafka::shared());
        let start = |slot: &&str| {
            outbox.init(&["--slot", slot]).succeeds();
            outbox.stream(&[EXACTLY_ONCE, &["--slot", slot]].concat())
        };
        let _running: Vec<_> = slots.iter().map(start).collect();
        outbox.insert(1..=10, 1);
        let mut rounds = 0;
        wait_until("it has written nothing for three seconds", || {
            let before = outbox.db.lsn();
            outbox.db.wait_for_status_updates();
            rounds += 1;
            assert!(rounds < 8, "the WAL keeps growing");
            outbox.db.lsn() == before && outbox.db.has_confirmed(&before)
        });
    }
}

#[test]
fn its_checks_go_on_while_the_table_is_locked() {
    let outbox = Outbox::new();
    let mut walpost = outbox.stream(&[]);
    let locker = outbox.postgres.connect("postgres");
    locker.execute("BEGIN; LOCK outbox");
    outbox.sql("CREATE TABLE other AS SELECT 1");
    outbox.db.wait_for_slot();
    assert!(walpost.is_running() && !walpost.log().contains("trying again"));
}
