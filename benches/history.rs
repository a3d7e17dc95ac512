//! The time and memory that `recover` and `verify` take for millions of events.

use std::time::{Duration, Instant};

use harness::*;

fn main() {
    let events: u32 =
        std::env::args().nth(1).and_then(|count| count.parse().ok()).unwrap_or(10_000_000);
    let outbox = Outbox::plain_on(Postgres::start("max_wal_size = 4GB"), Kafka::shared());
    outbox.drop_slot();
    outbox.sql("DROP INDEX outbox_event_id_idx, outbox_key_id_idx");
    outbox.sql(&format!(
        "INSERT INTO outbox (topic, key, aggregate_version, payload)
         SELECT $topic, 'k' || n % 1000000, n / 1000000, rpad(n::text, 300)::json FROM generate_series(1, {events}) n"
    ));
    println!("| Command | Events | Seconds | Peak memory, MiB |\n|---|---|---|---|");
    for (name, field) in [("recover", "/sent"), ("verify", "/counts/delivered")] {
        let (began, running, mut memory) =
            (Instant::now(), outbox.command(name, &["--json"]).spawn(), 0);
        while let Some(peak) = running.peak_memory_while_running() {
            memory = peak;
            std::thread::sleep(Duration::from_millis(50));
        }
        assert_eq!(running.wait().json().pointer(field).unwrap(), events);
        println!("| {name} | {events} | {} | {memory} |", began.elapsed().as_secs());
    }
}
