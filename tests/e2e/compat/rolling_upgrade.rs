//! The release and today's binary run side by side, and take over from each other under load.

use std::path::Path;

use harness::*;
use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use super::pipeline::{Pipeline, Row};
use super::release;

#[test]
#[ignore = "./dev compat runs it"]
fn takeovers_in_at_least_once_lose_and_reorder_nothing() {
    take_turns(AT_LEAST_ONCE, &["--no-partitions"]);
}

#[test]
#[ignore = "./dev compat runs it"]
fn takeovers_in_exactly_once_lose_reorder_and_repeat_nothing() {
    let pipeline = take_turns(EXACTLY_ONCE, &[]);
    // Each binary can fence the other only if they share one transactional id.
    let listed = pipeline.outbox.kafka.tool("TransactionsCommand", &["list"], "");
    assert_eq!(listed.matches(&pipeline.outbox.pipeline_id()).count(), 1, "{listed}");
}

fn take_turns(mode: &'static [&'static str], init_flags: &[&str]) -> Pipeline {
    let (release, today) = (&*release::binary(), &*binary());
    let pipeline = Pipeline::new(&unique("rolling"), mode);
    let outbox = &pipeline.outbox;
    pipeline.create(release, init_flags);
    let load_topic = outbox.kafka.create_topic(3, KEEP_FOREVER);
    let insert =
        format!("INSERT INTO outbox (topic, key, payload) VALUES ('{load_topic}', $key, '$n')");
    let writers = Writers::start(&outbox.postgres, &insert);

    // Each binary follows the other after a clean stop and after a crash. Today's leads at the end.
    let takeovers = [
        (SIGTERM, today),
        (SIGKILL, release),
        (SIGKILL, today),
        (SIGTERM, release),
        (SIGTERM, today),
    ];
    let keys: Vec<_> = (0..takeovers.len()).map(|turn| format!("parked {turn}")).collect();
    let (mut leader, mut leaders_binary) = (start(&pipeline, release, "streaming"), release);
    for ((signal, successor), key) in takeovers.into_iter().zip(&keys) {
        let mut standby = start(&pipeline, successor, "standing by");
        for row in [Row::ORDINARY, Row::OVERSIZED, Row::ORDINARY] {
            pipeline.insert(key, row);
        }
        wait_for_parked(&pipeline, 2);
        writers.wait_for_more(300);
        leader.signal(signal);
        assert_eq!(leader.wait().code, (signal == SIGTERM).then_some(0));

        // The new leader releases what the other binary parked, on the other binary's command.
        standby.wait_for_log("streaming");
        pipeline.insert(key, Row::ORDINARY);
        wait_for_parked(&pipeline, 3);
        pipeline.decide(leaders_binary, "replace", key);
        outbox.wait_for_drain();
        (leader, leaders_binary) = (standby, successor);
    }

    // The schema is upgraded once every `run` is, because the release refuses the newer schema.
    pipeline.finish(today, &["init"]).exits(0, &["upgraded the walpost schema from version 3"]);
    pipeline.finish(release, &["run"]).exits(4, &["version 4"]);
    writers.wait_for_more(300);
    let count = writers.finish();
    outbox.db.wait_for_slot();
    leader.terminate().succeeds();

    let duplicates = assert_complete_and_ordered(&outbox.kafka.reader(&load_topic).all(), count);
    assert!(mode == AT_LEAST_ONCE || duplicates == 0, "{duplicates} duplicates");
    let records = outbox.records();
    for key in &keys {
        assert_eq!(versions_of(key, &records, mode), [1, 2, 3, 4], "{key}");
    }
    pipeline
}

#[track_caller]
fn start(pipeline: &Pipeline, binary: &Path, until_it_logs: &str) -> Running {
    let mut process = pipeline.command(binary, &["run"]).spawn();
    process.wait_for_log(until_it_logs);
    process
}

#[track_caller]
fn wait_for_parked(pipeline: &Pipeline, events: u32) {
    pipeline.outbox.db.wait_until(&format!("count(*) = {events} FROM walpost.parked"));
}
