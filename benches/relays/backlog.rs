//! Drains a backlog with each tool in turn. Each run reads its own copy of one slot.

use std::time::{Duration, Instant};

use nix::unistd::Pid;

use crate::launch::{self, RunSettings, RunningTool};
use crate::link::Link;
use crate::results::{Figure, Results};
use crate::testbed::Testbed;
use crate::tool::Tool;
use crate::{checker, encodings, usage};

#[derive(Clone, Copy)]
pub enum Payload {
    /// The event's number and random hex digits, in this many bytes.
    Text(u32),
    Json,
}

#[derive(Clone, Copy)]
pub struct Workload {
    pub name: &'static str,
    pub title: &'static str,
    pub events: u32,
    /// Rows in each transaction.
    pub rows: u32,
    pub payload: Payload,
    pub keys: u32,
    pub topics: u32,
    pub is_distant: bool,
    pub link: Link,
    pub is_messages: bool,
    /// How many rows each transaction also inserts into a table that is not published.
    pub other_rows: u32,
    /// Which programs take part.
    pub includes: fn(Tool) -> bool,
}

fn is_walpost_or_raw_reader(tool: Tool) -> bool {
    tool.is_walpost() || tool == Tool::RawReader
}

fn also_tuned_debezium(tool: Tool) -> bool {
    is_walpost_or_raw_reader(tool) || tool == Tool::DebeziumTuned
}

pub const TEN_ROWS: Workload = Workload {
    name: "ten-rows",
    title: "10 rows a transaction",
    events: 1_000_000,
    rows: 10,
    payload: Payload::Text(300),
    keys: 1_000,
    topics: 1,
    is_distant: false,
    link: Link::Loopback,
    is_messages: false,
    other_rows: 0,
    includes: |_| true,
};
pub const ONE_ROW: Workload =
    Workload { name: "one-row", title: "1 row a transaction", rows: 1, ..TEN_ROWS };
const SHORTER: Workload = Workload { events: 200_000, ..TEN_ROWS };
pub const SMALL: Workload =
    Workload { name: "small", title: "A small backlog", includes: Tool::is_walpost, ..SHORTER };
pub const LARGE: Workload =
    Workload { name: "large", title: "Ten times that", events: 10 * SMALL.events, ..SMALL };
pub const VETH: Workload = Workload {
    name: "veth",
    title: "Across a veth pair",
    link: Link::Veth,
    includes: also_tuned_debezium,
    ..TEN_ROWS
};
pub const UNIX: Workload = Workload {
    name: "unix",
    title: "A Unix socket",
    link: Link::Unix,
    includes: is_walpost_or_raw_reader,
    ..TEN_ROWS
};
pub const DELAYED: Workload =
    Workload { name: "delayed", title: "Postgres 2 ms away", link: Link::Delayed, ..UNIX };
pub const MESSAGES: Workload = Workload {
    name: "messages",
    title: "Messages in place of a table",
    is_messages: true,
    includes: |tool| is_walpost_or_raw_reader(tool) && !tool.is_baseline(),
    ..TEN_ROWS
};

pub const WORKLOADS: [Workload; 14] = [
    TEN_ROWS,
    ONE_ROW,
    Workload {
        name: "one-transaction",
        title: "One transaction",
        rows: TEN_ROWS.events,
        ..TEN_ROWS
    },
    Workload {
        name: "payloads",
        title: "10 KB payloads",
        events: 20_000,
        payload: Payload::Text(10_000),
        ..TEN_ROWS
    },
    Workload { name: "hot-key", title: "One hot key", keys: 1, ..SHORTER },
    Workload { name: "topics", title: "100 topics", topics: 100, ..SHORTER },
    Workload {
        name: "distant",
        title: "A broker 5 ms away",
        is_distant: true,
        includes: Tool::reaches_kafka,
        ..SHORTER
    },
    SMALL,
    LARGE,
    Workload {
        name: "other-writes",
        title: "An outbox that is 2% of the WAL",
        events: 20_000,
        other_rows: 800,
        includes: also_tuned_debezium,
        ..TEN_ROWS
    },
    MESSAGES,
    UNIX,
    DELAYED,
    VETH,
];

/// Creates the slot `backlog`, inserts the rows, and returns the WAL position after them.
pub fn fill(
    testbed: &Testbed,
    &Workload { events, rows, payload, keys, topics, is_messages, other_rows, .. }: &Workload,
) -> String {
    let payload = match payload {
        Payload::Text(bytes) => format!(
            "rpad(n::text, 10) || encode(substr(digits, 1 + (n * 7919::bigint % 250000)::int, {bytes} - 10), 'escape')"
        ),
        Payload::Json => encodings::ORDER.into(),
    };
    let values = format!("'t' || n % {topics}, 'order-' || n % {keys}, {payload}");
    let version = format!("(n - 1) / {keys} + 1");
    let write = match is_messages {
        true => format!("PERFORM walpost.emit({values}, aggregate_version => {version})"),
        false => format!(
            "INSERT INTO outbox (topic, key, payload, aggregate_version) SELECT {values}, {version}"
        ),
    };
    if is_messages {
        // `init` installs `walpost.emit`. Its slot is not needed.
        testbed.init(launch::MESSAGES);
        testbed.drop_slot("walpost");
    }
    testbed.db.execute("CREATE TABLE IF NOT EXISTS orders (details text); TRUNCATE outbox, orders");
    let start = testbed.db.lsn();
    testbed.db.execute("SELECT pg_create_logical_replication_slot('backlog', 'pgoutput')");
    testbed.db.execute(&format!(
        "DO $$ DECLARE noise text := (SELECT string_agg(md5(n::text), '') FROM generate_series(1, 8192) n);
                       digits bytea := convert_to(noise, 'UTF8');
         BEGIN FOR low IN 1..{events} BY {rows} LOOP
             {write} FROM generate_series(low, low + {rows} - 1) n;
             IF {other_rows} > 0 THEN
                 INSERT INTO orders SELECT repeat('x', 340) FROM generate_series(1, {other_rows});
             END IF;
             COMMIT;
         END LOOP; END $$"
    ));
    let bytes =
        testbed.db.value(&format!("SELECT div(pg_current_wal_insert_lsn() - '{start}', {events})"));
    eprintln!("the backlog has {bytes} bytes of WAL for each event");
    testbed.db.execute("VACUUM ANALYZE outbox");
    testbed.db.execute("CHECKPOINT");
    testbed.db.value("SELECT pg_current_wal_flush_lsn()")
}

pub fn measure(testbed: &Testbed, workload: &Workload, results: &mut Results) {
    let end = fill(testbed, workload);
    let is_included = |tool: &&Tool| (workload.includes)(**tool);
    let flags = if workload.is_messages { launch::MESSAGES } else { &[] };
    for tool in
        testbed.tools.iter().filter(is_included).filter(|&&tool| testbed.needs_warm_up(tool))
    {
        drain(testbed, *tool, workload, &end, flags);
    }
    for _ in 0..testbed.runs {
        for &tool in testbed.tools.iter().filter(is_included) {
            results.add(workload.name, tool, &drain(testbed, tool, workload, &end, flags));
        }
    }
    testbed.drop_slot("backlog");
    let columns = [
        ("Thousands a second", Figure::Rate),
        ("CPU, µs", Figure::Cpu),
        ("In Postgres", Figure::PostgresCpu),
        ("In the broker", Figure::BrokerCpu),
        ("Peak memory, MB", Figure::Memory),
    ];
    let title = format!("{}; {} events", workload.title, workload.events);
    results.print(&title, &columns.map(|(heading, figure)| (heading, workload.name, figure)));
}

/// `flags` go to `walpost run`.
pub fn drain(
    testbed: &Testbed,
    tool: Tool,
    workload: &Workload,
    end: &str,
    flags: &[&str],
) -> Vec<(Figure, f64)> {
    let topics = testbed.create_topics(workload.topics);
    let brokers =
        if workload.is_distant { testbed.distant_broker.clone() } else { testbed.kafka.brokers() };
    let settings = RunSettings {
        slot: "copy",
        publication: "walpost",
        link: workload.link,
        brokers: &brokers,
        prefix: &topics.prefix,
        end: Some(end),
        flags,
    };
    testbed.db.execute("SELECT pg_copy_logical_replication_slot('backlog', 'copy')");
    launch::prepare(tool, testbed, &settings);
    let postgres = usage::cpu_of_postgres(testbed);
    let (ours, mut began) = (usage::cpu_of_children(Pid::this()), Instant::now());

    let mut running = launch::start(tool, testbed, &settings);
    let pid = running.pid();
    if tool.is_debezium() {
        testbed.db.wait_until("active FROM pg_replication_slots WHERE slot_name = 'copy'");
        usage::reset_peak_memory(pid);
        began = Instant::now();
    }
    let (broker, before) = (usage::cpu(testbed.kafka.pid(0)), usage::cpu(pid));
    let (ended, cpu, memory) = match &mut running {
        RunningTool::Process(child) => {
            let memory = wait_for_exit(child, pid);
            (Instant::now(), usage::cpu_of_children(Pid::this()) - ours, memory)
        }
        RunningTool::Connector(..) => {
            let ended = checker::wait_for_records(&testbed.kafka, &topics, workload.events);
            (ended, usage::cpu(pid) - before, usage::peak_memory(pid).unwrap())
        }
    };
    let broker = usage::cpu(testbed.kafka.pid(0)) - broker;
    drop(running);
    let postgres = usage::cpu_of_postgres(testbed) - postgres;
    testbed.drop_slot("copy");

    let each = |seconds: f64| seconds * 1e6 / f64::from(workload.events);
    let mut figures = vec![
        (Figure::Rate, 1e3 / each((ended - began).as_secs_f64())),
        (Figure::PostgresCpu, each(postgres)),
    ];
    if tool != Tool::DecodingOnly {
        figures.extend([(Figure::Cpu, each(cpu)), (Figure::Memory, memory)]);
    }
    if tool.reaches_kafka() {
        checker::check(&testbed.kafka, &topics, workload.events, |_| {});
        figures.push((Figure::BrokerCpu, each(broker)));
    }
    testbed.delete_topics(topics);
    figures
}

/// Waits until the process exits, and returns its peak memory.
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
