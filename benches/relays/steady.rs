//! A pipeline that keeps up: the time from a commit to a consumer, and what it costs to wait.

use std::thread::{scope, sleep};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use crate::arena::Arena;
use crate::contender::Contender;
use crate::figures::{Figure, Results};
use crate::launch::{self, Course, Entrant};
use crate::topics::Topics;
use crate::{checker, usage};

pub const SLOW: &str = "200 a second";
const FAST: &str = "5,000 a second";
pub const IDLE: &str = "idle";
/// A name, transactions a second, and rows in each.
const PACES: [(&str, u32, u32); 2] = [(SLOW, 200, 1), (FAST, 1_000, 5)];
/// Of each pace. The first is not counted.
const SECONDS: u32 = 6;
const IDLE_FOR: Duration = Duration::from_secs(10);

fn start<'a>(arena: &'a Arena, contender: Contender, slot: &str, topics: &Topics) -> Entrant<'a> {
    arena.db.execute(&format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')"));
    let course = Course {
        slot,
        publication: "walpost",
        brokers: &arena.kafka.brokers(),
        prefix: &topics.prefix,
        end: None,
    };
    launch::prepare(contender, arena, &course);
    let entrant = launch::start(contender, arena, &course);
    arena.db.wait_until(&match contender {
        Contender::Poller => format!("true FROM cursors WHERE name = '{}'", topics.prefix),
        _ => format!("active FROM pg_replication_slots WHERE slot_name = '{slot}'"),
    });
    entrant
}

/// A payload has its number and the time of its insert, which commits at once.
fn write(db: &mut postgres::Client) {
    let insert = "
        INSERT INTO outbox (topic, key, payload, aggregate_version)
        SELECT 't0', 'order-' || n % 1000, rpad(n || ' ' || extract(epoch FROM clock_timestamp()), 300), (n - 1) / 1000 + 1
        FROM generate_series($1::int + 1, $1 + $2) n";
    let (insert, mut written) = (db.prepare(insert).unwrap(), 0);
    for (_, rate, rows) in PACES {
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

pub fn latency(arena: &Arena, results: &mut Results) {
    let relays = || arena.contenders.iter().filter(|contender| contender.reaches_kafka());
    // Small requests take other paths through Java than a backlog's, so a first round is not counted.
    let first =
        relays().filter(|contender| contender.is_walpost() || **contender == Contender::Tuned);
    let counted = (0..arena.runs).flat_map(|_| relays()).map(|contender| (contender, true));
    for (contender, counts) in first.map(|contender| (contender, false)).chain(counted) {
        arena.db.execute("TRUNCATE outbox");
        let topics = arena.create_topics(1);
        let entrant = start(arena, *contender, "steady", &topics);
        let count = PACES.iter().map(|(_, rate, rows)| rate * rows * SECONDS).sum();
        let (mut writer, mut delays) =
            (arena.postgres.connect("postgres").client.into_inner(), vec![0.0; count as usize]);
        scope(|scope| {
            scope.spawn(move || write(&mut writer));
            checker::check(&arena.kafka, &topics, count, |words| {
                let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
                let mut numbers = words.split_whitespace().map(|word| word.parse::<f64>().unwrap());
                let index = numbers.next().unwrap() as usize - 1;
                delays[index] = (now - numbers.next().unwrap()) * 1e3;
            });
        });
        for (name, rate, rows) in PACES.into_iter().filter(|_| counts) {
            let mut counted: Vec<_> = delays
                .drain(..(rate * rows * SECONDS) as usize)
                .skip((rate * rows) as usize)
                .collect();
            counted.sort_by(f64::total_cmp);
            let [median, tail] = [50, 99].map(|percent| counted[counted.len() * percent / 100]);
            results.add(name, *contender, &[(Figure::Median, median), (Figure::Tail, tail)]);
        }
        drop(entrant);
        arena.drop_slot("steady");
        arena.delete_topics(topics);
    }
    let columns = [
        ("200 a second, p50", SLOW, Figure::Median),
        ("p99", SLOW, Figure::Tail),
        ("5,000 a second, p50", FAST, Figure::Median),
        ("p99", FAST, Figure::Tail),
    ];
    results.print("From commit to consumer, ms", &columns);
}

/// Each waits alone, after one event: beside the poller, which writes WAL, no other would be idle.
pub fn idle(arena: &Arena, results: &mut Results) {
    for &contender in arena.contenders.iter().filter(|contender| contender.reaches_kafka()) {
        arena.db.execute("TRUNCATE outbox");
        let topics = arena.create_topics(1);
        let entrant = start(arena, contender, "idle", &topics);
        arena.db.execute("INSERT INTO outbox (topic, key, payload, aggregate_version) VALUES ('t0', 'k', rpad('1', 300), 1)");
        checker::check(&arena.kafka, &topics, 1, |_| {});
        for _ in 0..arena.runs {
            let before = usage::cpu(entrant.pid());
            sleep(IDLE_FOR);
            let share = (usage::cpu(entrant.pid()) - before) / IDLE_FOR.as_secs_f64();
            results.add(IDLE, contender, &[(Figure::Idle, share * 100.0)]);
        }
        drop(entrant);
        arena.drop_slot("idle");
        arena.delete_topics(topics);
    }
    results.print("Idle", &[("Per cent of a core", IDLE, Figure::Idle)]);
}
