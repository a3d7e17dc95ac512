//! Events that Kafka refuses, among good ones and by the million.

use std::time::{Duration, Instant};

use harness::*;

use crate::memory;
use crate::table::{Row, Table};

const SETTINGS: &[(&str, &str)] = &[
    ("cleanup.policy", "compact"),
    ("max.message.bytes", "100000"),
    ("message.timestamp.before.max.ms", "3600000"),
];
const FLAGS: &[&str] = &["--on-poison", "skip", "--timestamp-column", "created_at"];

/// SQL for an event's key, payload and time. Every key has good events and bad ones.
type Values = [&'static str; 3];
const GOOD: Values = ["'k' || n % 997", "rpad(n::text, 200)", "now()"];
const NO_KEY: Values = ["NULL", GOOD[1], GOOD[2]];
const TOO_OLD: Values = [GOOD[0], GOOD[1], "now() - interval '1 day'"];
const TOO_LARGE: Values = [GOOD[0], "rpad(n::text, 5000)", GOOD[2]];
/// It is so close to the bound that only the broker can tell.
const BARELY_TOO_OLD: Values = [GOOD[0], GOOD[1], "now() - interval '3601 s'"];

#[derive(Clone, Copy)]
struct Speed {
    good_events_a_second: f64,
    restarts: usize,
}

pub fn measure(table: &mut Table) {
    let kafka = Kafka::start(1, "log.cleaner.enable=false");
    // The first run warms up the broker's JIT compiler.
    speed(&kafka, SETTINGS, GOOD, 100_000);
    let small_limit = &[("max.message.bytes", "4000")][..];
    for (settings, refusals) in [
        (
            SETTINGS,
            &[("has no key, for a compacted topic", NO_KEY), ("is too old for its topic", TOO_OLD)]
                [..],
        ),
        (small_limit, &[("is too large for its topic", TOO_LARGE)]),
    ] {
        let sizes = [20_000, 200_000];
        let usual = sizes.map(|events| speed(&kafka, settings, GOOD, events).good_events_a_second);
        for &(reason, bad) in refusals {
            let found = sizes.map(|events| speed(&kafka, settings, bad, events));
            let share = |size: usize| found[size].good_events_a_second / usual[size];
            let describe = |size: usize| {
                let Speed { good_events_a_second: rate, restarts } = found[size];
                format!(
                    "{rate:.0} a second, {:.0}% of usual, {restarts} restarts",
                    share(size) * 100.0
                )
            };
            table.add(Row {
                work: &format!("20,000 and 200,000 events, of which one in ten {reason}"),
                results: [0, 1].map(describe),
                goal: "good events at half of their usual rate or better, with no restart",
                is_met: (0..2).all(|size| share(size) >= 0.5 && found[size].restarts == 0),
            });
        }
    }

    let found = [30, 300].map(|events| speed(&kafka, SETTINGS, BARELY_TOO_OLD, events));
    table.add(Row {
        work: "30 and 300 events, of which one in ten is refused for a reason that only the broker can tell",
        results: found.each_ref().map(|it| format!("{:.0} a second, {} restarts", it.good_events_a_second, it.restarts)),
        goal: "at most two restarts for each refusal",
        is_met: found.iter().zip([3, 30]).all(|(it, refusals)| it.restarts <= 2 * refusals),
    });

    let dead_letters = kafka.create_topic(1, &[]);
    for (outcome, flags) in [
        ("skipped", SKIP),
        ("dead-lettered", &["--on-poison", "dead-letter", "--dead-letter-topic", &dead_letters]),
    ] {
        let found = memory_and_log(&kafka, flags);
        table.add(Row {
            work: &format!("500,000 and five million {outcome} events"),
            results: found
                .map(|(memory, log)| format!("{memory:.0} MB, and a log of {} kB", log / 1_000)),
            goal: "flat memory, and a log that summarises",
            is_met: found[1].0 < found[0].0 * 1.2 && found[1].1 < 1_000_000,
        });
    }
}

fn outbox<'k>(kafka: &'k Kafka, settings: &[(&str, &str)]) -> Outbox<'k> {
    let mut outbox = Outbox::bare_on(Postgres::start(""), kafka);
    outbox.topic = kafka.create_topic(3, settings);
    outbox.sql("CREATE TABLE outbox (event_id bigserial, topic text, key text, payload text, created_at timestamptz)");
    outbox.init(&[]).succeeds();
    outbox
}

/// Catches up with a backlog in which every tenth event has the values `tenth`.
fn speed(kafka: &Kafka, settings: &[(&str, &str)], tenth: Values, events: usize) -> Speed {
    let outbox = outbox(kafka, settings);
    let columns =
        [0, 1, 2].map(|at| format!("CASE n % 10 WHEN 0 THEN {} ELSE {} END", tenth[at], GOOD[at]));
    for low in (1..=events).step_by(1_000) {
        outbox.sql(&format!(
            "INSERT INTO outbox (topic, key, payload, created_at) SELECT $topic, {} FROM generate_series({low}, {}) n",
            columns.join(", "),
            events.min(low + 999)
        ));
    }
    let began = Instant::now();
    let mut walpost =
        outbox.run(FLAGS).args(&["--until-caught-up", "--log-level", "debug"]).spawn();
    while walpost.is_running() {
        std::thread::sleep(Duration::from_millis(2));
    }
    let (seconds, log) = (began.elapsed().as_secs_f64(), walpost.wait().succeeds().stderr.clone());
    let good = if tenth == GOOD { events } else { events / 10 * 9 };
    assert!(
        tenth == GOOD || log.contains(&format!("skipped={} dead_lettered=0", events - good)),
        "{log}"
    );
    // A topic's size limit costs one new producer at the start, with or without refusals.
    let restarts =
        log.matches("; trying again").count() + log.matches("with a new producer").count();
    Speed { good_events_a_second: good as f64 / seconds, restarts: restarts.saturating_sub(1) }
}

/// The peak memory in MB and the log's size in bytes, after 500,000 events with no key and after five million.
fn memory_and_log(kafka: &Kafka, flags: &[&str]) -> [(f64, u64); 2] {
    let outbox = outbox(kafka, SETTINGS);
    let mut walpost = outbox.stream(flags);
    [500_000, 4_500_000].map(|events| {
        for _ in 0..events / 10_000 {
            outbox.sql("INSERT INTO outbox (topic) SELECT $topic FROM generate_series(1, 10000)");
        }
        let end = outbox.db.lsn();
        while !outbox.db.has_confirmed(&end) {
            assert!(walpost.is_running());
            std::thread::sleep(Duration::from_millis(200));
        }
        let log = std::fs::metadata(format!("/proc/{}/fd/2", walpost.pid())).unwrap().len();
        (memory::megabytes(walpost.peak_memory()), log)
    })
}
