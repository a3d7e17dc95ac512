//! SIGTERM.

use std::sync::atomic::{AtomicBool, Ordering};

use harness::*;
use nix::sys::signal::Signal;

#[test]
fn twenty_stops_under_load_repeat_nothing() {
    let outbox = Outbox::new();
    let (mut reader, stop) = (outbox.reader(), AtomicBool::new(false));
    let (db, topic) = (outbox.postgres.connect("postgres"), &outbox.topic);
    let written = std::thread::scope(|scope| {
        let stop = &stop;
        let writer = scope.spawn(move || {
            let (mut random, mut written) = (fastrand::Rng::with_seed(8), 0);
            while !stop.load(Ordering::Relaxed) && written < 1_000_000 {
                let last = written + random.u32(1..500);
                db.execute(&format!(
                    "INSERT INTO outbox (topic, key, payload) SELECT '{topic}', 'k' || n % 20, to_json(n)
                     FROM generate_series({written} + 1, {last}) n; SELECT pg_sleep(0.005)"
                ));
                written = last;
            }
            written
        });
        let mut sent = 0;
        for _ in 0..20 {
            let walpost = outbox.stream(&["--max-buffer", "64kB"]);
            reader.wait_for(sent + 1);
            walpost.terminate().exits(0, &["stopped"]);
            sent = outbox.records().len();
        }
        stop.store(true, Ordering::Relaxed);
        writer.join().unwrap()
    });
    outbox.catch_up(&[]).succeeds();
    assert_eq!(assert_complete_and_ordered(&outbox.records(), written), 0);
}

#[test]
fn a_stop_is_confirmed_while_postgres_is_busy_sending_a_large_transaction() {
    stop_before_a_large_transaction(Outbox::new());
}

#[test]
fn a_stop_before_a_large_transaction_is_confirmed_over_a_unix_socket() {
    let mut outbox = Outbox::new();
    let Postgres { server, port } = &outbox.postgres;
    outbox.db.url = format!("host={} port={port} user=postgres", server.dir.display());
    stop_before_a_large_transaction(outbox);
}

fn stop_before_a_large_transaction(outbox: Outbox) {
    outbox.sql("BEGIN");
    outbox.insert(1..=3_000, 1);
    let commit_at_least = outbox.db.value("SELECT pg_current_wal_insert_lsn() + 1");
    outbox.sql("COMMIT");
    outbox.insert(3_001..=200_000, 1);
    let walpost = outbox.stream(&["--max-buffer", "1kB", "--shutdown-timeout", "80s"]);
    outbox.reader().wait_for(1);
    let stopped = walpost.terminate();
    stopped.succeeds();
    assert!(outbox.db.has_confirmed(&commit_at_least), "{stopped:?}");
    assert_eq!(outbox.records().len(), 3_000);
}

/// Starts walpost on a transaction whose second event is for a topic that does not exist.
fn waiting_for_topic(flags: &[&str]) -> (Outbox<'static>, Running) {
    let outbox = Outbox::new();
    outbox.sql("INSERT INTO outbox (topic) VALUES ($topic), ('never')");
    let mut walpost = outbox.stream(flags);
    walpost.wait_for_log("does not exist");
    (outbox, walpost)
}

#[test]
fn a_stop_that_cannot_drain_ends_at_the_deadline_and_confirms_nothing_unsent() {
    let (outbox, walpost) = waiting_for_topic(&["--shutdown-timeout", "2s"]);
    walpost.terminate().exits(0, &["--shutdown-timeout is up"]);
    outbox.catch_up(&["--topic-template", &outbox.topic]).succeeds();
    assert_eq!(outbox.records().len(), 3);
}

#[test]
fn a_second_signal_exits_at_once() {
    let (_outbox, mut walpost) = waiting_for_topic(&["--shutdown-timeout", "1h"]);
    walpost.signal(Signal::SIGINT);
    walpost.wait_for_log("stopping");
    walpost.terminate().exits(5, &["exiting at once"]);
}

#[test]
fn a_signal_before_it_has_caught_up_is_not_success() {
    let (_outbox, walpost) = waiting_for_topic(&["--until-caught-up", "--shutdown-timeout", "1s"]);
    walpost.terminate().exits(5, &["interrupted"]);
}
