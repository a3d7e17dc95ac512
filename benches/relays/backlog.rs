//! Drains a backlog with each contender in turn. Each run reads its own copy of one slot.

use std::time::{Duration, Instant};

use nix::unistd::Pid;

use crate::arena::Arena;
use crate::contender::Contender;
use crate::figures::{Figure, Results};
use crate::launch::{self, Course, Entrant};
use crate::{checker, usage};

#[derive(Clone, Copy)]
pub struct Work {
    pub name: &'static str,
    pub title: &'static str,
    pub events: u32,
    /// In a transaction.
    rows: u32,
    bytes: u32,
    keys: u32,
    topics: u32,
    is_distant: bool,
    is_for_walpost_alone: bool,
}

pub const TEN_ROWS: Work = Work {
    name: "ten-rows",
    title: "10 rows a transaction",
    events: 1_000_000,
    rows: 10,
    bytes: 300,
    keys: 1_000,
    topics: 1,
    is_distant: false,
    is_for_walpost_alone: false,
};
pub const ONE_ROW: Work =
    Work { name: "one-row", title: "1 row a transaction", rows: 1, ..TEN_ROWS };
const SHORTER: Work = Work { events: 200_000, ..TEN_ROWS };
pub const SMALL: Work =
    Work { name: "small", title: "A small backlog", is_for_walpost_alone: true, ..SHORTER };
pub const LARGE: Work =
    Work { name: "large", title: "Ten times that", events: 10 * SMALL.events, ..SMALL };

pub const WORKLOADS: [Work; 9] = [
    TEN_ROWS,
    ONE_ROW,
    Work { name: "one-transaction", title: "One transaction", rows: TEN_ROWS.events, ..TEN_ROWS },
    Work { name: "payloads", title: "10 KB payloads", events: 20_000, bytes: 10_000, ..TEN_ROWS },
    Work { name: "hot-key", title: "One hot key", keys: 1, ..SHORTER },
    Work { name: "topics", title: "100 topics", topics: 100, ..SHORTER },
    Work { name: "distant", title: "A broker 5 ms away", is_distant: true, ..SHORTER },
    SMALL,
    LARGE,
];

/// Leaves the slot `backlog` before the rows, and gives the position after them. A payload is its event's
/// number and random hex digits.
pub fn fill(arena: &Arena, &Work { events, rows, bytes, keys, topics, .. }: &Work) -> String {
    arena.db.execute("TRUNCATE outbox");
    arena.db.execute("SELECT pg_create_logical_replication_slot('backlog', 'pgoutput')");
    arena.db.execute(&format!(
        "DO $$ DECLARE noise text := (SELECT string_agg(md5(n::text), '') FROM generate_series(1, 8192) n);
                       digits bytea := convert_to(noise, 'UTF8');
         BEGIN FOR low IN 1..{events} BY {rows} LOOP
             INSERT INTO outbox (topic, key, payload, aggregate_version)
             SELECT 't' || n % {topics}, 'order-' || n % {keys},
                    rpad(n::text, 10) || encode(substr(digits, 1 + (n * 7919::bigint % 250000)::int, {bytes} - 10), 'escape'), (n - 1) / {keys} + 1
             FROM generate_series(low, low + {rows} - 1) n;
             COMMIT;
         END LOOP; END $$"
    ));
    arena.db.execute("VACUUM ANALYZE outbox");
    arena.db.execute("CHECKPOINT");
    arena.db.value("SELECT pg_current_wal_flush_lsn()")
}

pub fn measure(arena: &Arena, work: &Work, results: &mut Results) {
    let end = fill(arena, work);
    let takes_part = |contender: &&Contender| match work {
        Work { is_for_walpost_alone: true, .. } => contender.is_walpost(),
        Work { is_distant: true, .. } => contender.reaches_kafka(),
        _ => true,
    };
    for contender in
        arena.contenders.iter().filter(takes_part).filter(|&&contender| arena.is_cold(contender))
    {
        drain(arena, *contender, work, &end);
    }
    for _ in 0..arena.runs {
        for &contender in arena.contenders.iter().filter(takes_part) {
            results.add(work.name, contender, &drain(arena, contender, work, &end));
        }
    }
    arena.drop_slot("backlog");
    let columns = [
        ("Thousands a second", Figure::Rate),
        ("CPU, µs", Figure::Cpu),
        ("In Postgres", Figure::PostgresCpu),
        ("In the broker", Figure::BrokerCpu),
        ("Peak memory, MB", Figure::Memory),
    ];
    let title = format!("{}; {} events", work.title, work.events);
    results.print(&title, &columns.map(|(heading, figure)| (heading, work.name, figure)));
}

fn drain(arena: &Arena, contender: Contender, work: &Work, end: &str) -> Vec<(Figure, f64)> {
    let topics = arena.create_topics(work.topics);
    let brokers =
        if work.is_distant { arena.distant_broker.clone() } else { arena.kafka.brokers() };
    let course = Course {
        slot: "copy",
        publication: "walpost",
        brokers: &brokers,
        prefix: &topics.prefix,
        end: Some(end),
    };
    arena.db.execute("SELECT pg_copy_logical_replication_slot('backlog', 'copy')");
    launch::prepare(contender, arena, &course);
    let postgres = usage::cpu_of_postgres(arena);
    let (ours, mut began) = (usage::cpu_of_children(Pid::this()), Instant::now());

    let mut entrant = launch::start(contender, arena, &course);
    let pid = entrant.pid();
    if contender.is_debezium() {
        arena.db.wait_until("active FROM pg_replication_slots WHERE slot_name = 'copy'");
        usage::forget_peak_memory(pid);
        began = Instant::now();
    }
    let (broker, before) = (usage::cpu(arena.kafka.pid(0)), usage::cpu(pid));
    let (ended, cpu, memory) = match &mut entrant {
        Entrant::Process(child) => {
            let memory = wait_for_exit(child, pid);
            (Instant::now(), usage::cpu_of_children(Pid::this()) - ours, memory)
        }
        Entrant::Connector(..) => {
            let ended = checker::wait_for_records(&arena.kafka, &topics, work.events);
            (ended, usage::cpu(pid) - before, usage::peak_memory(pid).unwrap())
        }
    };
    let broker = usage::cpu(arena.kafka.pid(0)) - broker;
    drop(entrant);
    let postgres = usage::cpu_of_postgres(arena) - postgres;
    arena.drop_slot("copy");

    let each = |seconds: f64| seconds * 1e6 / f64::from(work.events);
    let mut figures = vec![
        (Figure::Rate, 1e3 / each((ended - began).as_secs_f64())),
        (Figure::PostgresCpu, each(postgres)),
    ];
    if contender != Contender::Limit {
        figures.extend([(Figure::Cpu, each(cpu)), (Figure::Memory, memory)]);
    }
    if contender.reaches_kafka() {
        checker::check(&arena.kafka, &topics, work.events, |_| {});
        figures.push((Figure::BrokerCpu, each(broker)));
    }
    arena.delete_topics(topics);
    figures
}

/// Gives its peak memory.
pub fn wait_for_exit(child: &mut std::process::Child, pid: Pid) -> f64 {
    let mut memory = 0.0;
    loop {
        memory = usage::peak_memory(pid).unwrap_or(memory);
        if let Some(status) = child.try_wait().unwrap() {
            assert!(status.success());
            return memory;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}
