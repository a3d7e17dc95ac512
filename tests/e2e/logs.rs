//! A log that nobody reads, and one that would be too long.

use std::io::read_to_string;

use harness::*;

#[test]
fn a_log_that_nobody_reads_stops_neither_the_stream_nor_a_signal() {
    for is_read_at_last in [false, true] {
        let (outbox, port) = (Outbox::plain(), free_port());
        let chatty = ["--log-level", "debug", "-X", "debug=all", "-X", "batch.num.messages=1"];
        let run = outbox.run(&chatty).args(&["--listen", &format!("127.0.0.1:{port}")]);
        let (process, log) = run.spawn_into_pipe();
        let walpost = Listening { process, port };
        outbox.insert(1..=3_000, 3);
        outbox.db.wait_for_slot();
        outbox.assert_delivered(EXACTLY_ONCE, 3_000);
        walpost.wait_for("log_lines_dropped_total", |lines| lines > 0.0);
        if is_read_at_last {
            outbox.sql("INSERT INTO outbox (topic) VALUES ('a b')");
            let log = read_to_string(log).unwrap();
            assert!(
                log.contains("not read fast enough dropped_lines=")
                    && log.contains("error: halted")
            );
        } else {
            walpost.process.terminate().succeeds();
        }
    }
}

#[test]
fn many_poison_events_are_summarised_and_all_recorded() {
    let outbox = Outbox::plain();
    outbox.sql("INSERT INTO outbox (topic) SELECT 'a b' FROM generate_series(1, 1000)");
    let run = outbox.catch_up(SKIP);
    run.exits(
        0,
        &["too many poison events to log each; the latest is event", "parked=0 skipped=1000 "],
    );
    assert_eq!(run.stderr.matches("skipping event").count(), 100);
    assert_eq!(outbox.db.value("SELECT count(*) FROM walpost.outcomes"), "1000");
}
