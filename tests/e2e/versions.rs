//! Aggregate versions: where they come from, how they are watched, and the example consumer.

use std::path::Path;
use std::process::Command;

use harness::*;

#[test]
fn next_version_is_gapless_and_in_commit_order() {
    let outbox = Outbox::limited();
    let insert = outbox.with_topic(
        "BEGIN; INSERT INTO outbox (topic, key, aggregate_version) VALUES ($topic, 'k', walpost.next_version('k'));
         SELECT pg_sleep(random() / 500)",
    );
    std::thread::scope(|scope| {
        for _ in 0..4 {
            let (db, insert) = (outbox.postgres.connect("postgres"), &insert);
            scope.spawn(move || {
                for end in ["COMMIT", "ROLLBACK", "COMMIT"].repeat(25) {
                    db.execute(&format!("{insert}; {end}"));
                }
            });
        }
    });
    assert!(!outbox.catch_up(&[]).succeeds().stderr.contains("version_"));
    assert_eq!(versions_of("k", &outbox.records(), EXACTLY_ONCE), Vec::from_iter(1..=200));
    assert_eq!(outbox.db.value("SELECT walpost.next_version('other')"), "1");
}

#[test]
fn gaps_and_regressions_are_logged_and_counted_and_resends_are_not() {
    let mut outbox = Outbox::limited();
    let mut walpost = outbox.stream(&[]);
    outbox.insert_versions("k", 1..=5, 0);
    outbox.db.wait_for_slot();
    outbox.restart_postgres("immediate");
    outbox.insert_versions("k", 6..=6, 0);
    outbox.insert_versions("k", 8..=8, 0);
    outbox.insert_versions("k", 7..=7, 0);
    outbox.sql("INSERT INTO outbox (topic, key, aggregate_version) SELECT $topic, 'same', 1 FROM generate_series(0, 100)");
    walpost.wait_for_log("has version 7, after 8");
    outbox.db.wait_for_slot();
    let stopped = walpost.terminate();
    let gap = format!("version gap: event {}", event_id("k", 8));
    stopped.exits(0, &[&gap, "version_gaps=1 version_regressions=101"]);
    assert_eq!(stopped.stderr.matches("has version").count(), 10);
}

#[test]
fn the_example_consumer_drops_duplicates_and_handles_a_gap_as_told() {
    let outbox = Outbox::limited();
    outbox.insert_versions("k", 1..=2, 0);
    outbox.insert_versions("k", 2..=5, 4);
    outbox.catch_up(SKIP).succeeds();
    let consume = |on_gap| {
        let example = Path::new(env!("CARGO_BIN_EXE_walpost")).with_file_name("examples/consumer");
        let flags = [
            "--brokers",
            &outbox.kafka.brokers(),
            "--topic",
            &outbox.topic,
            "--until-end",
            "--on-gap",
            on_gap,
        ];
        let output =
            Command::new(example).args(flags).output().expect("./dev test builds the example");
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    };
    let start = "apply k 1\napply k 2\ndrop k 2\napply k 3\n";
    assert_eq!(consume("alert"), (1, format!("{start}ALERT k 5: version 4 is missing\n")));
    assert_eq!(consume("go-on"), (0, format!("{start}apply k 5\n")));
}

#[test]
fn the_documented_stand_in_numbers_events_in_a_test_database() {
    let outbox = Outbox::bare();
    outbox.sql(&outbox.init(&["--print-sql=table"]).stdout);
    let blocks = include_str!("../../docs/versions.md").split("```sql").skip(1);
    let blocks: Vec<_> = blocks.map(|block| block.split_once("```").unwrap().0).collect();
    [blocks[1], blocks[0], blocks[0]].iter().for_each(|sql| outbox.sql(sql));
    assert_eq!(outbox.db.column("SELECT aggregate_version FROM outbox ORDER BY id"), ["1", "2"]);
}
