//! Promotions, restores, and a URL that leads to another cluster.

use std::process::Command;

use harness::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const STANDBY_SETTINGS: &str = "hot_standby_feedback = on";

fn standby_of(outbox: &mut Outbox, settings: &str) -> Postgres {
    outbox.sql("SELECT pg_create_physical_replication_slot('standby', true)");
    let standby = outbox.postgres.backup(settings, &["-R", "-S", "standby"]).started();
    outbox.db.url = format!(
        "postgres://postgres@127.0.0.1:{},127.0.0.1:{}/postgres",
        outbox.postgres.port, standby.port
    );
    standby
}

/// Makes `next` the outbox's server. The URL stays as it is.
fn switch_to(outbox: &mut Outbox, next: Postgres) {
    outbox.db = Database { url: outbox.db.url.clone(), ..next.connect("postgres") };
    outbox.postgres = next;
}

/// Starts a Postgres 18 primary and a standby that has a copy of the slot, and delivers events 1 to
/// 100.
fn synchronized(mode: &[&str], settings: &str) -> (Outbox<'static>, Postgres, Running) {
    let mut outbox = Outbox::plain_on(Postgres::start_18(""), Kafka::shared());
    let standby = standby_of(&mut outbox, STANDBY_SETTINGS);
    outbox.sql(&format!("ALTER SYSTEM SET synchronized_standby_slots = '{settings}'"));
    outbox.sql("SELECT pg_reload_conf()");
    let walpost = outbox.stream(mode);
    outbox.insert(1..=100, 5);
    let copy = standby.connect("postgres");
    wait_until("the slot is synchronized", || {
        outbox.sql("SELECT pg_log_standby_snapshot()");
        outbox.db.wait_for_slot();
        copy.wait_until(&format!("pg_last_wal_replay_lsn() >= '{}'", outbox.db.lsn()));
        // The sync fails while the primary's slot is ahead of what the standby has received.
        copy.client.borrow_mut().simple_query("SELECT pg_sync_replication_slots()").is_ok()
            && copy.column("SELECT synced AND NOT temporary FROM pg_replication_slots") == ["t"]
    });
    (outbox, standby, walpost)
}

#[test]
fn it_follows_a_promotion_on_postgres_18() {
    for mode in MODES {
        let (mut outbox, standby, mut walpost) = synchronized(mode, "standby");
        outbox.insert(101..=5_000, 5);
        let committed = outbox.db.lsn();
        standby
            .connect("postgres")
            .wait_until(&format!("pg_last_wal_replay_lsn() >= '{committed}'"));
        outbox.postgres.stop("immediate");
        walpost.wait_for_log("waiting for a primary");
        standby.promote();
        switch_to(&mut outbox, standby);
        outbox.insert(5_001..=6_000, 5);
        outbox.db.wait_for_slot();
        walpost.terminate().succeeds();
        outbox.catch_up(mode).succeeds();
        outbox.assert_delivered(mode, 6_000);
    }
}

#[test]
fn a_standby_that_copies_the_slot_but_gets_no_more_wal_is_promoted_with_no_alarm() {
    let (mut outbox, standby, mut walpost) = synchronized(EXACTLY_ONCE, "standby");
    // The standby gets the events, and then nothing more, while walpost waits to note that it has delivered them.
    let holder = outbox.postgres.connect("postgres");
    holder.execute("BEGIN; LOCK walpost.progress IN EXCLUSIVE MODE");
    outbox.insert(101..=200, 5);
    let committed = outbox.db.lsn();
    outbox.reader().wait_for(200);
    let sender =
        outbox.db.value("SELECT active_pid FROM pg_replication_slots WHERE slot_name = 'standby'");
    kill(Pid::from_raw(sender.parse().unwrap()), Signal::SIGSTOP).unwrap();
    holder.execute("COMMIT");
    outbox.db.wait_until(&format!("(SELECT ceiling >= '{committed}' FROM walpost.progress)"));
    walpost.wait_for_log("which takes no WAL");
    standby.connect("postgres").execute("SELECT pg_sync_replication_slots()");

    outbox.postgres.stop("immediate");
    standby.promote();
    switch_to(&mut outbox, standby);
    outbox.insert(201..=300, 5);
    let end = outbox.db.lsn();
    wait_until("the slot has caught up", || {
        assert!(walpost.is_running(), "walpost has exited");
        outbox.db.has_confirmed(&end)
    });
    outbox.assert_delivered(EXACTLY_ONCE, 300);
}

#[test]
fn parked_keys_stay_parked_through_a_promotion() {
    for mode in MODES {
        let (mut outbox, standby, _walpost) = synchronized(&[mode, PARK].concat(), "standby");
        outbox.sql(
            "INSERT INTO outbox (topic, key, payload, headers) VALUES ($topic, 'k0', '0', '1')",
        );
        outbox.insert(101..=200, 5);
        outbox.db.wait_for_slot();
        outbox.postgres.stop("immediate");
        standby.promote();
        switch_to(&mut outbox, standby);
        outbox.insert(201..=300, 5);
        outbox.db.wait_for_slot();
        assert_eq!(outbox.blocked(&["key", "events"]), serde_json::json!([["k0", 41]]));
        let position = outbox.db.value("SELECT min(position) FROM walpost.parked");
        outbox.parked(&["skip", "--event-id", &position]).succeeds();
        outbox.wait_for_drain();
        outbox.assert_delivered(mode, 300);
    }
}

#[test]
fn a_promotion_that_loses_delivered_commits_is_a_fork() {
    for mode in MODES {
        let (mut outbox, standby, walpost) = synchronized(mode, "");
        standby.stop("fast");
        outbox.insert(101..=200, 5);
        outbox.db.wait_for_slot();
        outbox.postgres.stop("immediate");
        standby.server.start().unwrap();
        standby.promote();
        switch_to(&mut outbox, standby);
        // These events reuse the WAL positions of events 101 to 200, and go past them.
        outbox.insert(201..=1_000, 5);
        walpost.wait().exits(4, &["history has forked", "walpost recover"]);
        outbox.catch_up(mode).exits(4, &["history has forked"]);
        outbox.assert_delivered(mode, 200);
        outbox.recover(&[]).succeeds();
        outbox.insert(1_001..=1_010, 5);
        outbox.catch_up(mode).succeeds();
        outbox.assert_delivered(mode, 1_010);
    }
}

#[test]
fn a_copy_restored_on_the_same_timeline_is_a_fork() {
    for mode in MODES {
        let mut outbox = Outbox::plain();
        outbox.catch_up(mode).succeeds();
        outbox.postgres.stop("fast");
        let files = |from, to| {
            let script = format!("rm -rf {to} && cp -a {from} {to}");
            succeeds(
                Command::new("sh").args(["-c", &script]).current_dir(&outbox.postgres.server.dir),
            );
            outbox.postgres.server.start().unwrap();
            outbox.postgres.connect("postgres")
        };
        outbox.db = files("data", "copy");
        let walpost = outbox.stream(mode);
        outbox.insert(1..=100, 5);
        outbox.db.wait_for_slot();
        walpost.signal(Signal::SIGSTOP);
        outbox.postgres.stop("immediate");

        outbox.db = files("copy", "data");
        outbox.insert(101..=110, 5);
        let first = outbox.db.lsn();
        outbox.insert(111..=5_000, 5);
        walpost.signal(Signal::SIGCONT);
        walpost.wait().exits(4, &["history has forked"]);
        outbox.catch_up(mode).exits(4, &["history has forked"]);
        assert!(!outbox.db.has_confirmed(&first));
        outbox.assert_delivered(mode, 100);
        outbox.recover(&[]).succeeds();
        outbox.catch_up(mode).succeeds();
        outbox.assert_delivered(mode, 5_000);
    }
}

#[test]
fn a_promotion_without_the_slot_is_a_gap_even_after_the_slot_is_recreated() {
    let mut outbox = Outbox::plain();
    let standby = standby_of(&mut outbox, "");
    let walpost = outbox.stream(&[]);
    outbox.postgres.stop("fast");
    standby.promote();
    switch_to(&mut outbox, standby);
    outbox.insert(1..=1, 1);
    walpost.wait().exits(4, &["is gone"]);
    outbox.init(&[]).exits(4, &["is gone"]);
    outbox.sql("SELECT pg_create_logical_replication_slot('walpost', 'pgoutput')");
    outbox.init(&[]).exits(4, &["is a new slot of that name"]);
    outbox.catch_up(&[]).exits(4, &["is a new slot of that name"]);
    outbox.recover(&[]).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 1);
}

#[test]
fn another_cluster_behind_the_url_is_noticed() {
    let [mut first, second] =
        [(); 2].map(|()| Outbox::unrecorded_on(Postgres::start(""), Kafka::shared()));
    first.db.url = format!(
        "postgres://postgres@127.0.0.1:{},127.0.0.1:{}/postgres",
        first.postgres.port, second.postgres.port
    );
    let walpost = first.stream(&[]);
    first.postgres.stop("fast");
    walpost.wait().exits(4, &["the system id has changed"]);

    second.init(&[]).succeeds();
    second.sql("UPDATE walpost.pipelines SET system_id = 7");
    second.catch_up(&[]).exits(4, &["recorded in another Postgres cluster"]);
}

#[test]
fn the_slot_is_a_failover_slot_unless_that_is_declined() {
    let outbox = Outbox::plain_on(Postgres::start_18(""), Kafka::shared());
    outbox.init(&["--slot", "local", "--no-failover"]).succeeds();
    assert_eq!(
        outbox.db.column("SELECT slot_name FROM pg_replication_slots WHERE failover"),
        ["walpost"]
    );
}
