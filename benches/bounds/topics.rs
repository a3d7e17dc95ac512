//! Many topics in use, and many that are missing.

use std::time::{Duration, Instant};

use harness::*;

use crate::memory;
use crate::table::{Row, Table};

const TOPIC_WAIT: Duration = Duration::from_secs(10);
/// The topics' settings are read again after a minute.
const WATCH_FOR: Duration = Duration::from_secs(70);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

struct InUse {
    threads: usize,
    megabytes: f64,
    /// For the first event of every topic, each of which needs a look-up.
    first_round: Duration,
    /// From a commit until a consumer has its event.
    slowest_event: Duration,
}

pub fn measure(table: &mut Table) {
    let kafka = Kafka::start(1, "");
    let waits = [200, 2_000].map(|count| wait_behind_missing_topics(&kafka, count));
    table.add(Row {
        work: "200 and 2,000 missing topics under `park`, with `--topic-wait 10s`",
        results: waits.map(|wait| format!("{:.1} s", wait.as_secs_f64())),
        goal: "other events wait about one `--topic-wait` in all",
        is_met: waits.iter().all(|&wait| wait < TOPIC_WAIT * 3 / 2),
    });

    kafka.create_topics("tenant-", 5_000);
    let found = std::thread::scope(|scope| {
        let kafka = &kafka;
        [500, 5_000]
            .map(|count| scope.spawn(move || use_topics(kafka, count)))
            .map(|run| run.join().unwrap())
    });
    let describe = |found: &InUse| {
        let InUse { threads, megabytes, first_round, slowest_event } = found;
        format!(
            "{threads} threads, {megabytes:.0} MB, slowest event {} ms; first look-ups {:.1} s in all",
            slowest_event.as_millis(),
            first_round.as_secs_f64()
        )
    };
    table.add(Row {
        work: "500 and 5,000 topics in use",
        results: found.each_ref().map(describe),
        goal: "a fixed number of threads, under 64 MB, no pause at a look-up",
        is_met: found[1].threads <= found[0].threads + 2
            && found.iter().all(|it| it.megabytes < 64.0 && it.slowest_event < LONGEST_PAUSE),
    });
}

fn wait_behind_missing_topics(kafka: &Kafka, count: usize) -> Duration {
    let outbox = Outbox::plain_on(Postgres::start(""), kafka);
    let topic_wait = format!("{}s", TOPIC_WAIT.as_secs());
    let (mut reader, _walpost) =
        (outbox.reader(), outbox.stream(&[PARK, &["--topic-wait", &topic_wait]].concat()));
    outbox.sql(&format!(
        "INSERT INTO outbox (topic) SELECT 'missing-' || n FROM generate_series(1, {count}) n"
    ));
    outbox.insert(1..=1, 1);
    let began = Instant::now();
    reader.wait_for(1);
    began.elapsed()
}

/// Sends an event to every topic, and then to a few topics at a time, each time followed by one that is timed.
fn use_topics(kafka: &Kafka, count: usize) -> InUse {
    let outbox = Outbox::plain_on(Postgres::start(""), kafka);
    let (mut reader, walpost, began) = (outbox.reader(), outbox.stream(&[]), Instant::now());
    let (mut sent, mut rounds) = (0, 0);
    let mut round = |events: usize| {
        outbox.sql(&format!(
            "INSERT INTO outbox (topic, key) SELECT 'tenant-' || ({sent} + n) % {count}, 'k' FROM generate_series(1, {events}) n"
        ));
        outbox.insert(1..=1, 1);
        (sent, rounds) = (sent + events, rounds + 1);
        let committed = Instant::now();
        reader.wait_for(rounds);
        committed.elapsed()
    };
    let first_round = (0..count / 500).map(|_| round(500)).sum();
    outbox.db.wait_for_slot();
    let (until, mut threads, mut slowest_event) =
        ((began + WATCH_FOR).max(Instant::now() + WATCH_FOR / 2), 0, Duration::ZERO);
    while Instant::now() < until {
        slowest_event = slowest_event.max(round(20));
        threads = threads
            .max(std::fs::read_dir(format!("/proc/{}/task", walpost.pid())).unwrap().count());
        std::thread::sleep(Duration::from_millis(100));
    }
    InUse {
        threads,
        megabytes: memory::megabytes(walpost.peak_memory()),
        first_round,
        slowest_event,
    }
}
