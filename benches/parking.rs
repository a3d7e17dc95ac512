//! What parked events cost: the speed of other keys, memory, and the time of a release.

use std::time::Instant;

use harness::*;

const OTHERS: u32 = 500_000;

fn main() {
    println!(
        "| Parked events | Peak memory, MiB | Parking | Other keys | Release |\n|---|---|---|---|---|"
    );
    // The first run warms up the broker's compiler.
    let _ = measure(0);
    for parked in [0, 50_000, 1_000_000] {
        println!("| {parked} | {} |", measure(parked).join(" | "));
    }
}

/// Fails only when no more events are being parked or released, however slow the machine is.
fn wait_while_parking_moves(outbox: &Outbox, is_done: impl Fn() -> bool) {
    let moved = "SELECT pg_stat_get_tuples_inserted(t) + pg_stat_get_tuples_deleted(t)
                 FROM to_regclass('walpost.parked') t";
    while !is_done() {
        let before = outbox.db.value(moved);
        wait_until("events are parked or released", || {
            is_done() || outbox.db.value(moved) != before
        });
    }
}

fn measure(parked: u32) -> [String; 4] {
    let outbox = Outbox::limited();
    let rate = |events: u32, since: Instant| match events {
        0 => String::new(),
        _ => format!("{:.0}k", f64::from(events) / since.elapsed().as_secs_f64() / 1e3),
    };
    for low in (1..=parked).step_by(1_000) {
        outbox.insert_versions("stuck", low..=low + 999, 1);
    }
    let (began, walpost) = (Instant::now(), outbox.stream(PARK));
    let end = outbox.db.lsn();
    wait_while_parking_moves(&outbox, || outbox.db.has_confirmed(&end));
    let (parking, mut memory) = (rate(parked, began), walpost.peak_memory());
    walpost.terminate().succeeds();

    for low in (1..=OTHERS).step_by(1_000) {
        outbox.insert(low..=low + 999, 1_000);
    }
    outbox.sql("CHECKPOINT");
    let began = Instant::now();
    outbox.catch_up(PARK).succeeds();
    let others = rate(OTHERS, began);

    outbox.raise_limit();
    outbox.parked(&["retry", "--all"]).succeeds();
    let (began, walpost) = (Instant::now(), outbox.stream(PARK));
    wait_while_parking_moves(&outbox, || {
        parked == 0 || walpost.log().contains("drained parked keys")
    });
    let release = rate(parked, began);
    memory = memory.max(walpost.peak_memory());
    let released = versions_of("stuck", &outbox.records(), EXACTLY_ONCE);
    assert!(released.into_iter().eq(1..=parked));
    [memory.to_string(), parking, others, release]
}
