//! Drains one backlog with walpost into Apache Kafka, and with `pg_recvlogical` into /dev/null.
//!
//! Each run reads its own copy of one slot, and the two take turns. Arguments go to `walpost run`.

#[allow(dead_code, unused_imports, reason = "the harness also serves the tests")]
#[path = "../tests/harness/mod.rs"]
mod harness;

use std::time::Instant;

use harness::*;

const EVENTS: u32 = 500_000;
const RUNS: usize = 3;

fn main() {
    let flags: Vec<_> = std::env::args().skip(1).filter(|flag| flag != "--bench").collect();
    let flags: Vec<_> = flags.iter().map(String::as_str).collect();
    let kafka = Kafka::start(1, "");
    println!(
        "{EVENTS} events of 300 bytes; events a second, median (least to most) of {RUNS} runs\n"
    );
    println!("| Rows a transaction | walpost | pg_recvlogical | Ratio |\n|---|---|---|---|");
    for rows in [10, 1] {
        let outbox = Outbox::on(Postgres::start("max_replication_slots = 20"), &kafka);
        fill(&outbox, rows);
        // The first run warms up the broker's compiler and the page cache.
        walpost(&outbox, &flags);
        let (mut ours, mut theirs): (Vec<_>, Vec<_>) =
            (0..RUNS).map(|_| (walpost(&outbox, &flags), pg_recvlogical(&outbox))).collect();
        let (shown_ours, shown_theirs) = (summary(&mut ours), summary(&mut theirs));
        println!(
            "| {rows} | {shown_ours} | {shown_theirs} | {:.2} |",
            ours[RUNS / 2] / theirs[RUNS / 2]
        );
    }
}

fn fill(outbox: &Outbox, rows: u32) {
    outbox.sql(&format!(
        "DO $$ BEGIN FOR low IN 1..{EVENTS} BY {rows} LOOP
             INSERT INTO outbox (topic, key, payload, aggregate_version)
             SELECT $topic, 'order-' || n % 1000, rpad(n::text, 300)::json, n FROM generate_series(low, low + {rows} - 1) n;
             COMMIT;
         END LOOP; END $$"
    ));
    outbox.sql("VACUUM ANALYZE");
    outbox.sql("CHECKPOINT");
}

/// The rate of `drain`, from the start of its process to its exit.
fn timed(outbox: &Outbox, drain: impl FnOnce()) -> f64 {
    outbox.sql("SELECT pg_copy_logical_replication_slot('walpost', 'copy')");
    let start = Instant::now();
    drain();
    let rate = f64::from(EVENTS) / start.elapsed().as_secs_f64();
    outbox.db.wait_until("NOT active FROM pg_replication_slots WHERE slot_name = 'copy'");
    outbox.sql("SELECT pg_drop_replication_slot('copy')");
    rate
}

fn walpost(outbox: &Outbox, flags: &[&str]) -> f64 {
    let topic = outbox.kafka.create_topic(6, &[]);
    let flags = [&["--slot", "copy", "--topic-template", &topic], flags].concat();
    let rate = timed(outbox, || {
        outbox.catch_up(&flags).succeeds();
    });
    assert_eq!(assert_complete_and_ordered(&outbox.kafka.reader(&topic).all(), EVENTS), 0);
    rate
}

fn pg_recvlogical(outbox: &Outbox) -> f64 {
    let end = outbox.db.value("SELECT pg_current_wal_flush_lsn()");
    let mut command = outbox.postgres.program("pg_recvlogical");
    command.args([
        "-d",
        &outbox.db.url,
        "--slot",
        "copy",
        "--start",
        "--endpos",
        &end,
        "--no-loop",
    ]);
    command.args([
        "-f",
        "/dev/null",
        "-F",
        "0",
        "-o",
        "proto_version=1",
        "-o",
        "publication_names=walpost",
    ]);
    timed(outbox, || assert!(command.status().unwrap().success()))
}

fn summary(rates: &mut [f64]) -> String {
    rates.sort_by(f64::total_cmp);
    let [least, median, most] = [0, RUNS / 2, RUNS - 1].map(|index| rates[index] / 1e3);
    format!("{median:.0}k ({least:.0}k to {most:.0}k)")
}
