//! Parked events through crashes, takeovers, and a slot that moves backwards.

use std::sync::atomic::{AtomicBool, Ordering};

use harness::*;
use nix::sys::signal::Signal;
use serde_json::json;

#[test]
fn a_key_drains_in_order_through_kills_while_its_events_keep_coming() {
    for mode in MODES {
        let outbox = Outbox::limited();
        // A small buffer slows the release down, so that each kill interrupts it.
        let flags = [mode, PARK, &["--max-buffer", "64kB"]].concat();
        outbox.insert_versions("hot", 1..=20_000, 2);
        outbox.catch_up(&[mode, PARK].concat()).succeeds();
        outbox.raise_limit();
        outbox.parked(&["retry", "--event-id", &event_id("hot", 2)]).succeeds();

        let (is_drained, writer) = (AtomicBool::new(false), outbox.postgres.connect("postgres"));
        let insert = outbox.with_topic(
            "INSERT INTO outbox (topic, key, aggregate_version) VALUES ($topic, 'hot', $n)",
        );
        let (last, _walpost) = std::thread::scope(|scope| {
            let is_drained = &is_drained;
            let writing = scope.spawn(move || {
                let mut version = 20_000;
                wait_until("the key is drained", || {
                    version += 1;
                    writer.execute(&insert.replace("$n", &version.to_string()));
                    is_drained.load(Ordering::SeqCst)
                });
                version
            });
            let first = "SELECT min(position) FROM walpost.parked";
            for _ in 0..4 {
                let (before, _killed) = (outbox.db.value(first), outbox.stream(&flags));
                wait_until("the release moves", || outbox.db.value(first) != before);
            }
            assert_ne!(outbox.db.value(first), "", "the kills came too late");
            let walpost = outbox.stream(&flags);
            outbox.wait_for_drain();
            is_drained.store(true, Ordering::SeqCst);
            (writing.join().unwrap(), walpost)
        });
        outbox.wait_for_drain();
        assert_eq!(versions_of("hot", &outbox.records(), mode), Vec::from_iter(1..=last));
    }
}

#[test]
fn skipped_and_parked_events_stay_so_when_a_crash_of_postgres_rewinds_the_slot() {
    for mode in MODES {
        let mut outbox = Outbox::limited();
        let before = outbox.db.lsn();
        outbox.insert_versions("auto", 1..=3, 2);
        outbox.catch_up(&[mode, SKIP].concat()).succeeds();
        ["manual", "parked"].iter().for_each(|key| outbox.insert_versions(key, 1..=3, 2));
        outbox.catch_up(&[mode, PARK].concat()).succeeds();
        outbox.parked(&["skip", "--event-id", &event_id("manual", 2)]).succeeds();
        outbox.catch_up(mode).succeeds();

        // Kafka would now accept all three oversized events. Two of them would arrive after later
        // events of their keys.
        outbox.raise_limit();
        outbox.restart_postgres("immediate");
        assert_eq!(
            outbox.db.value(&format!(
                "SELECT confirmed_flush_lsn <= '{before}' FROM pg_replication_slots"
            )),
            "t"
        );
        outbox.catch_up(mode).succeeds();
        let records = outbox.records();
        let found = ["auto", "manual", "parked"].map(|key| versions_of(key, &records, mode));
        assert_eq!(found, [vec![1, 3], vec![1, 3], vec![1]]);
        assert_eq!(outbox.blocked(&["key", "events"]), json!([["parked", 2]]));
    }
}

#[test]
fn the_slot_waits_until_a_synchronous_standby_has_the_parked_rows() {
    let outbox = Outbox::limited();
    let synchronous = |names: &str| {
        outbox.sql(&format!("ALTER SYSTEM SET synchronous_standby_names = '{names}'"));
        outbox.sql("SELECT pg_reload_conf()");
    };
    let mut walpost = outbox.stream(PARK);
    outbox.sql("SET synchronous_commit = local");
    synchronous("away");
    outbox.db.wait_for_status_updates();
    outbox.insert_versions("k", 1..=3, 2);
    let committed = outbox.db.lsn();
    walpost.wait_for_log("is a synchronous standby away?");
    assert!(!outbox.db.has_confirmed(&committed));
    synchronous("");
    outbox.db.wait_for_slot();
    assert_eq!(outbox.blocked(&["key", "events"]), json!([["k", 2]]));
}

#[test]
fn a_standby_takes_the_parked_keys_over_and_the_former_leader_writes_nothing() {
    for mode in MODES {
        let outbox = Outbox::limited();
        let flags = [mode, &["--leader-timeout", "3s"]].concat();
        let mut leader = outbox.stream(&[&flags, PARK].concat());
        outbox.insert_versions("k", 1..=3, 2);
        outbox.db.wait_for_slot();
        let walsender = outbox.db.value("SELECT active_pid FROM pg_replication_slots");
        let mut standby = outbox.run(&[&flags[..], SKIP].concat()).spawn();
        leader.signal(Signal::SIGSTOP);
        outbox.insert_versions("k", 4..=5, 0);
        standby.wait_for_log("parked_keys=1");
        outbox.db.wait_for_slot();
        assert_eq!(outbox.blocked(&["key", "events"]), json!([["k", 4]]));

        let late = format!(
            "SELECT walpost.write_parking('{}', {walsender}, NULL, NULL, '[]', '[]', '[]', '[]', NULL)",
            outbox.pipeline_id()
        );
        let refusal = outbox.db.client.borrow_mut().simple_query(&late).unwrap_err();
        assert!(format!("{refusal:?}").contains("does not hold the slot"));

        outbox.parked(&["skip", "--event-id", &event_id("k", 2)]).succeeds();
        outbox.wait_for_drain();
        leader.signal(Signal::SIGCONT);
        leader.wait_for_log("standing by");
        assert_eq!(outbox.blocked(&[]), json!([]));
        assert_eq!(versions_of("k", &outbox.records(), mode), [1, 3, 4, 5]);
    }
}

#[test]
fn while_the_slot_is_free_only_the_latest_leaders_walsender_may_write_parked_rows() {
    let outbox = Outbox::new();
    outbox.catch_up(PARK).succeeds();
    outbox.db.wait_for_inactive_slot();
    let is_served = |replication: &str, sql: &str| {
        let url = format!("{}?replication={replication}", outbox.db.url);
        let psql = outbox.postgres.program("psql").args([&url, "-c", sql]).output().unwrap();
        let error = String::from_utf8(psql.stderr).unwrap();
        assert!(psql.status.success() || error.contains("does not hold the slot"), "{error}");
        psql.status.success()
    };
    let call = |call: &str| format!("SELECT walpost.{call} FROM walpost.parking;");
    let take = call("take_parking(pipeline, pg_backend_pid(), leader, '')");
    let stale_take = call("take_parking(pipeline, pg_backend_pid(), 0, '')");
    let write = call(
        "write_parking(pipeline, pg_backend_pid(), NULL, NULL, '[]', '[]', '[]', '[]', leeway)",
    );
    assert!(!is_served("off", &take));
    assert!(!is_served("database", &stale_take));
    assert!(!is_served("database", &write));
    assert!(is_served("database", &(take + &write)));
}

#[test]
fn a_new_pipeline_on_the_same_slot_name_inherits_the_parked_events() {
    let outbox = Outbox::limited();
    outbox.insert_versions("k", 1..=3, 2);
    outbox.catch_up(PARK).succeeds();
    outbox.sql("SELECT pg_drop_replication_slot('walpost')");
    outbox.sql("DELETE FROM walpost.pipelines");
    outbox.init(&[]).succeeds();
    outbox.sql("UPDATE walpost.pipelines SET epoch = 2");
    outbox.insert_versions("k", 4..=4, 0);
    outbox.catch_up(&[]).succeeds();
    assert_eq!(outbox.blocked(&["key", "events"]), json!([["k", 3]]));
    outbox.raise_limit();
    outbox.parked(&["retry", "--all"]).succeeds();
    outbox.catch_up(&[]).succeeds();
    assert_eq!(versions_of("k", &outbox.records(), EXACTLY_ONCE), [1, 2, 3, 4]);
}
