//! What many parked keys cost when they are listed and released, and what many parked events cost the other keys.

use std::time::{Duration, Instant};

use harness::*;

use crate::memory::{megabytes, peak_of};
use crate::rounds::{ROUNDS, median};
use crate::table::{Row, Table};

/// How many events of other keys are timed.
const OTHERS: u32 = 500_000;

pub fn measure(table: &mut Table) {
    many_keys(table);
    many_events(table);
}

fn rate(count: u32, since: Instant) -> f64 {
    f64::from(count) / since.elapsed().as_secs_f64()
}

fn per_second(rate: f64) -> String {
    format!("{:.1}k a second", rate / 1e3)
}

/// Fails only when no more events are being parked or released, however slow the machine is.
fn wait_while_parking_moves(outbox: &Outbox, is_done: impl Fn() -> bool) {
    let revision = "SELECT revision FROM walpost.parking";
    while !is_done() {
        let before = outbox.db.value(revision);
        wait_until("events are parked or released", || {
            std::thread::sleep(Duration::from_millis(40));
            is_done() || outbox.db.value(revision) != before
        });
    }
}

/// Parks the rows that are in the outbox. Gives the rate and the peak memory.
fn park(outbox: &Outbox, events: u32) -> (f64, f64) {
    let end = outbox.db.lsn();
    let began = Instant::now();
    let walpost = outbox.stream(&[PARK, &["--max-parked-keys", "100000"]].concat());
    wait_while_parking_moves(outbox, || outbox.db.has_confirmed(&end));
    let measured = (rate(events, began), megabytes(walpost.peak_memory()));
    advance_restart_lsn(outbox);
    walpost.terminate().succeeds();
    assert_eq!(outbox.db.value("SELECT count(*) FROM walpost.parked"), events.to_string());
    measured
}

/// A new walsender decodes the WAL from the slot's `restart_lsn`. That lags behind the confirmations, so the next
/// run would otherwise be timed with the WAL of this one.
fn advance_restart_lsn(outbox: &Outbox) {
    let end = outbox.db.lsn();
    let has_moved = format!("SELECT restart_lsn >= '{end}' FROM pg_replication_slots");
    while outbox.db.value(&has_moved) != "t" {
        outbox.sql("CHECKPOINT");
        outbox.db.wait_for_slot();
    }
}

/// Releases all that is parked. Gives the rate and the peak memory.
fn release(outbox: &Outbox, events: u32) -> (f64, f64) {
    outbox.raise_limit();
    outbox.parked(&["retry", "--all"]).succeeds();
    let walpost = outbox.stream(PARK);
    let began = Instant::now();
    let last = "SELECT count(*) FROM (SELECT FROM walpost.parked ORDER BY pipeline DESC, position DESC LIMIT 1) last";
    wait_while_parking_moves(outbox, || outbox.db.value(last) == "0");
    (rate(events, began), megabytes(walpost.peak_memory()))
}

fn many_keys(table: &mut Table) {
    let [fewest, usual, tenfold] = [5_000, 10_000, 100_000].map(|keys| {
        let outbox = Outbox::limited();
        outbox.kafka.set_topic(&outbox.topic, "max.message.bytes", "300");
        outbox.sql(&format!(
            "INSERT INTO outbox (topic, key, payload)
             SELECT $topic, 'k' || n, rpad(n::text, 400)::json FROM generate_series(1, {keys}) n"
        ));
        park(&outbox, keys);
        let list = |flags: &[&str]| {
            let command = Walpost::new(&["parked", "list", "--database-url", &outbox.db.url]);
            let (peak, exit) = peak_of(command.args(flags));
            assert_eq!(exit.succeeds().stdout.matches(&outbox.topic).count(), keys as usize);
            peak
        };
        let list_peak = list(&[]).max(list(&["--json"]));
        let (rate, _) = release(&outbox, keys);
        assert_eq!(outbox.records().len(), keys as usize);
        (rate, list_peak)
    });
    table.add(Row {
        work: "Releasing 10,000 and 100,000 keys",
        results: [usual.0, tenfold.0].map(per_second),
        goal: &format!("half of the rate at 5,000 keys, which is {}", per_second(fewest.0)),
        is_met: usual.0.min(tenfold.0) >= fewest.0 / 2.0,
    });
    table.add(Row {
        work: "`parked list` of 10,000 and 100,000 keys",
        results: [usual.1, tenfold.1].map(|peak| format!("{peak:.0} MB")),
        goal: "flat memory",
        is_met: tenfold.1 <= usual.1 + 8.0,
    });
}

/// The rate of a backlog of other keys, without and with `--listen`.
fn other_keys(outbox: &Outbox) -> [f64; 2] {
    [false, true].map(|listens| {
        for low in (1..=OTHERS).step_by(1_000) {
            outbox.insert(low..=low + 999, 1_000);
        }
        outbox.sql("CHECKPOINT");
        let address = format!("127.0.0.1:{}", free_port());
        let listen: &[&str] = if listens { &["--listen", &address] } else { &[] };
        let began = Instant::now();
        outbox.catch_up(&[PARK, listen].concat()).succeeds();
        let rate = rate(OTHERS, began);
        let _walpost = outbox.stream(PARK);
        advance_restart_lsn(outbox);
        rate
    })
}

fn many_events(table: &mut Table) {
    let (none_parked, sizes) = (Outbox::limited(), [100_000, 1_000_000]);
    let outboxes = sizes.map(|events| (Outbox::limited(), events));
    let parking = outboxes.each_ref().map(|(outbox, events)| {
        for low in (1..=*events).step_by(1_000) {
            outbox.insert_versions("stuck", low..=low + 999, 1);
        }
        park(outbox, *events)
    });
    // The first runs warm up the broker's JIT compiler.
    other_keys(&none_parked);
    let rounds =
        [(); ROUNDS].map(|()| [&none_parked, &outboxes[0].0, &outboxes[1].0].map(other_keys));
    let releasing = outboxes.each_ref().map(|(outbox, events)| {
        let measured = release(outbox, *events);
        let released = versions_of("stuck", &outbox.records(), EXACTLY_ONCE);
        assert!(released.into_iter().eq(1..=*events));
        measured
    });
    for (index, flag) in ["", ", with `--listen`"].into_iter().enumerate() {
        let [usual, beside @ ..] =
            [0, 1, 2].map(|outbox| median(&rounds.map(|round| round[outbox][index])));
        let shares = beside.map(|rate| rate / usual);
        table.add(Row {
            work: &format!("Other keys beside 100,000 and a million parked events{flag}"),
            results: shares.map(|share| format!("{:.0}%", share * 100.0)),
            goal: &format!("80% of their usual {}", per_second(usual)),
            is_met: shares.iter().all(|&share| share >= 0.8),
        });
    }
    for (step, results) in [("Parking", parking), ("Releasing", releasing)] {
        table.add(Row {
            work: &format!("{step} 100,000 and a million events of one key"),
            results: results.map(|(rate, peak)| format!("{}, in {peak:.0} MB", per_second(rate))),
            goal: "under 96 MB",
            is_met: results.iter().all(|&(_, peak)| peak < 96.0),
        });
    }
}
