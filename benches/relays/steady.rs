//! Measures a pipeline with no backlog: the latency from commit to consumer, and its CPU when idle.

use std::thread::{scope, sleep};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use crate::launch::{self, RunSettings, RunningTool};
use crate::link::Link;
use crate::results::{Figure, Results};
use crate::testbed::Testbed;
use crate::tool::Tool;
use crate::topics::Topics;
use crate::{checker, usage};

pub const SLOW: &str = "200 a second";
pub const FAST: &str = "5,000 a second";
pub const IDLE: &str = "idle";
/// A name, transactions a second, and rows in each.
const LOADS: [(&str, u32, u32); 2] = [(SLOW, 200, 1), (FAST, 1_000, 5)];
/// How long each load lasts. The first second is not counted.
const SECONDS: u32 = 6;
const IDLE_FOR: Duration = Duration::from_secs(10);

fn start<'a>(testbed: &'a Testbed, tool: Tool, slot: &str, topics: &Topics) -> RunningTool<'a> {
    testbed.db.execute(&format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')"));
    let settings = RunSettings {
        slot,
        publication: "walpost",
        link: Link::Loopback,
        brokers: &testbed.kafka.brokers(),
        prefix: &topics.prefix,
        end: None,
        flags: &[],
    };
    launch::prepare(tool, testbed, &settings);
    let running = launch::start(tool, testbed, &settings);
    testbed.db.wait_until(&match tool {
        Tool::Poller => format!("true FROM cursors WHERE name = '{}'", topics.prefix),
        _ => format!("active FROM pg_replication_slots WHERE slot_name = '{slot}'"),
    });
    running
}

/// A payload has its number and the time of its insert, which commits at once.
fn write(db: &mut postgres::Client) {
    let insert = "
        INSERT INTO outbox (topic, key, payload, aggregate_version)
        SELECT 't0', 'order-' || n % 1000, rpad(n || ' ' || extract(epoch FROM clock_timestamp()), 300), (n - 1) / 1000 + 1
        FROM generate_series($1::int + 1, $1 + $2) n";
    let (insert, mut written) = (db.prepare(insert).unwrap(), 0);
    for (_, rate, rows) in LOADS {
        let began = Instant::now();
        for turn in 0..rate * SECONDS {
            sleep(
                (began + Duration::from_secs(turn.into()) / rate)
                    .saturating_duration_since(Instant::now()),
            );
            written += db.execute(&insert, &[&written, &(rows as i32)]).unwrap() as i32;
        }
    }
}

pub fn latency(testbed: &Testbed, results: &mut Results) {
    let relays = || testbed.tools.iter().filter(|tool| tool.reaches_kafka());
    // Small requests take other paths through Java than a backlog's, so a first round is not counted.
    let first = relays().filter(|tool| tool.is_walpost() || **tool == Tool::DebeziumTuned);
    let counted = (0..testbed.runs).flat_map(|_| relays()).map(|tool| (tool, true));
    for (tool, counts) in first.map(|tool| (tool, false)).chain(counted) {
        testbed.db.execute("TRUNCATE outbox");
        let topics = testbed.create_topics(1);
        let running = start(testbed, *tool, "steady", &topics);
        let count = LOADS.iter().map(|(_, rate, rows)| rate * rows * SECONDS).sum();
        let (mut writer, mut delays) =
            (testbed.postgres.connect("postgres").client.into_inner(), vec![0.0; count as usize]);
        scope(|scope| {
            scope.spawn(move || write(&mut writer));
            checker::check(&testbed.kafka, &topics, count, |words| {
                let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
                let mut numbers = words.split_whitespace().map(|word| word.parse::<f64>().unwrap());
                let index = numbers.next().unwrap() as usize - 1;
                delays[index] = (now - numbers.next().unwrap()) * 1e3;
            });
        });
        for (name, rate, rows) in LOADS.into_iter().filter(|_| counts) {
            let mut counted: Vec<_> = delays
                .drain(..(rate * rows * SECONDS) as usize)
                .skip((rate * rows) as usize)
                .collect();
            counted.sort_by(f64::total_cmp);
            let [median, tail] = [50, 99].map(|percent| counted[counted.len() * percent / 100]);
            results.add(name, *tool, &[(Figure::LatencyP50, median), (Figure::LatencyP99, tail)]);
        }
        drop(running);
        testbed.drop_slot("steady");
        testbed.delete_topics(topics);
    }
    let columns = [
        ("200 a second, p50", SLOW, Figure::LatencyP50),
        ("p99", SLOW, Figure::LatencyP99),
        ("5,000 a second, p50", FAST, Figure::LatencyP50),
        ("p99", FAST, Figure::LatencyP99),
    ];
    results.print("From commit to consumer, ms", &columns);
}

/// Each tool is measured alone, after one event. The poller writes WAL, so no tool would be idle
/// beside it.
pub fn idle(testbed: &Testbed, results: &mut Results) {
    for &tool in testbed.tools.iter().filter(|tool| tool.reaches_kafka()) {
        testbed.db.execute("TRUNCATE outbox");
        let topics = testbed.create_topics(1);
        let running = start(testbed, tool, "idle", &topics);
        testbed.db.execute("INSERT INTO outbox (topic, key, payload, aggregate_version) VALUES ('t0', 'k', rpad('1', 300), 1)");
        checker::check(&testbed.kafka, &topics, 1, |_| {});
        for _ in 0..testbed.runs {
            let before = usage::cpu(running.pid());
            sleep(IDLE_FOR);
            let share = (usage::cpu(running.pid()) - before) / IDLE_FOR.as_secs_f64();
            results.add(IDLE, tool, &[(Figure::Idle, share * 100.0)]);
        }
        drop(running);
        testbed.drop_slot("idle");
        testbed.delete_topics(topics);
    }
    results.print("Idle", &[("Per cent of a core", IDLE, Figure::Idle)]);
}
