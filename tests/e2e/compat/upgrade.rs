//! The release sets a pipeline up and stops. Today's binary goes on with it, first on the release's
//! schema and then on the schema that its own `init` has upgraded.

use std::collections::BTreeSet;
use std::path::Path;

use harness::*;
use serde_json::json;

use super::pipeline::{OVERSIZED_BYTES, Pipeline, Row, TIMESTAMP};
use super::{release, saved_pipeline, sql_interface};

struct Case {
    /// The name of its fixtures and of its topic.
    name: &'static str,
    is_partitioned: bool,
    mode: &'static [&'static str],
    first_command: FirstCommand,
}

/// Which of today's commands is the first to write to what the release left.
#[derive(PartialEq)]
enum FirstCommand {
    Run,
    Init,
    Recover,
}

const PARTITIONED_EXACTLY_ONCE: Case = Case {
    name: "partitioned-exactly-once",
    is_partitioned: true,
    mode: EXACTLY_ONCE,
    first_command: FirstCommand::Run,
};
const PLAIN_AT_LEAST_ONCE: Case = Case {
    name: "plain-at-least-once",
    is_partitioned: false,
    mode: AT_LEAST_ONCE,
    first_command: FirstCommand::Run,
};
const PLAIN_EXACTLY_ONCE: Case = Case {
    name: "plain-exactly-once",
    is_partitioned: false,
    mode: EXACTLY_ONCE,
    first_command: FirstCommand::Init,
};
const PARTITIONED_AT_LEAST_ONCE: Case = Case {
    name: "partitioned-at-least-once",
    is_partitioned: true,
    mode: AT_LEAST_ONCE,
    first_command: FirstCommand::Recover,
};

/// The release parks version 2 of each of these keys as too large. A key begins with the action that
/// today's binary takes on it, in the first group before its `init` and in the second afterwards.
const BLOCKED_KEYS: [[&str; 4]; 2] = [
    ["retry 1", "skip 1", "replace 1", "dead-letter 1"],
    ["retry 2", "skip 2", "replace 2", "dead-letter 2"],
];
/// The release parks version 2 of this key, skips it, and sends the rest.
const SKIPPED_BY_RELEASE: &str = "skip by release";
/// The release stores a replacement for version 2 of this key, and stops before it has sent that.
const REPLACED_BY_RELEASE: &str = "replace by release";
/// This key is never parked. In a partitioned outbox its version 1 is in a detached partition.
const NEVER_PARKED: &str = "never parked";
/// The release parks this key's whole topic, which does not exist yet.
const ON_MISSING_TOPIC: &str = "on a missing topic";
/// The release parks this key's only event, which can never be sent.
const ON_ILLEGAL_TOPIC: &str = "on an illegal topic";
/// How many versions of each key the release has seen.
const VERSIONS_OF_RELEASE: u32 = 4;

#[test]
fn run_continues_a_saved_partitioned_exactly_once_pipeline() {
    continue_saved_pipeline(&PARTITIONED_EXACTLY_ONCE);
}

#[test]
fn run_continues_a_saved_plain_at_least_once_pipeline() {
    continue_saved_pipeline(&PLAIN_AT_LEAST_ONCE);
}

#[test]
fn init_continues_a_saved_plain_exactly_once_pipeline() {
    continue_saved_pipeline(&PLAIN_EXACTLY_ONCE);
}

#[test]
fn recover_continues_a_saved_partitioned_at_least_once_pipeline() {
    continue_saved_pipeline(&PARTITIONED_AT_LEAST_ONCE);
}

#[test]
#[ignore = "./dev compat runs it"]
fn todays_binary_continues_pipelines_that_the_release_has_just_run() {
    for case in &[
        PARTITIONED_EXACTLY_ONCE,
        PLAIN_AT_LEAST_ONCE,
        PLAIN_EXACTLY_ONCE,
        PARTITIONED_AT_LEAST_ONCE,
    ] {
        // A parked row holds a hash of its topic's name, so a saved pipeline must keep that name.
        let topic = if is_blessing() { case.name.into() } else { unique(case.name) };
        let pipeline = Pipeline::new(&topic, case.mode);
        set_up(&pipeline, case, &release::binary());
        if is_blessing() {
            saved_pipeline::save(&pipeline, case.name);
        }
        continue_with_todays_binary(&pipeline, case);
    }
}

#[test]
#[ignore = "./dev compat runs it"]
fn the_saved_sql_is_what_the_init_of_the_release_prints() {
    for (fixture, flags) in [("init.sql", &[][..]), ("init-plain.sql", &["--no-partitions"])] {
        let exit = Walpost::at(release::binary(), &["init", "--print-sql"]).args(flags).finish();
        release::assert_fixture_is(fixture, &exit.succeeds().stdout);
    }
}

fn continue_saved_pipeline(case: &Case) {
    let pipeline = Pipeline::new(case.name, case.mode);
    let init_fixture = if case.is_partitioned { "init.sql" } else { "init-plain.sql" };
    saved_pipeline::load(&pipeline, case.name, init_fixture);
    continue_with_todays_binary(&pipeline, case);
}

fn set_up(pipeline: &Pipeline, case: &Case, release: &Path) {
    let outbox = &pipeline.outbox;
    pipeline.create(release, if case.is_partitioned { &[] } else { &["--no-partitions"] });
    if case.is_partitioned {
        outbox.sql("SELECT partman.create_partition_time('public.outbox', ARRAY['2020-01-01'::timestamptz])");
    }
    insert_versions(pipeline, |key| match key {
        NEVER_PARKED => Row { created_at: "2020-01-01", ..Row::ORDINARY },
        _ => Row::ORDINARY,
    });
    insert_versions(pipeline, |key| match key {
        NEVER_PARKED | ON_MISSING_TOPIC => Row::ORDINARY,
        _ => Row::OVERSIZED,
    });
    insert_versions(pipeline, |_| Row::ORDINARY);
    pipeline.insert(ON_ILLEGAL_TOPIC, Row { topic: Some("a b"), ..Row::ORDINARY });
    pipeline.catch_up(release);
    if case.is_partitioned {
        pipeline.finish(release, &["maintain"]).succeeds();
    }

    // The slot is put back to before the last run, as a crash of Postgres may do. Only the release's
    // checkpoint and parked rows then tell today's binary which events are dealt with.
    outbox.db.wait_for_inactive_slot();
    outbox.sql("SELECT pg_copy_logical_replication_slot('walpost', 'earlier')");
    pipeline.decide(release, "skip", SKIPPED_BY_RELEASE);
    insert_versions(pipeline, |_| Row::ORDINARY);
    pipeline.catch_up(release);
    pipeline.decide(release, "replace", REPLACED_BY_RELEASE);
    outbox.drop_slot();
    outbox.sql("SELECT pg_copy_logical_replication_slot('earlier', 'walpost'), pg_drop_replication_slot('earlier')");
}

fn continue_with_todays_binary(pipeline: &Pipeline, case: &Case) {
    println!("the pipeline is {}", case.name);
    let (outbox, today) = (&pipeline.outbox, &binary());
    let id = outbox.pipeline_id();
    // Events stay parked until an operator decides, even when the causes are gone.
    pipeline.raise_size_limit();
    outbox.kafka.create_topic_named(&missing_topic(pipeline), 1, KEEP_FOREVER);
    let upgrade_schema = || {
        assert_eq!(outbox.db.value("SELECT version FROM walpost.schema_version"), "3");
        pipeline.finish(today, &["init"]).exits(0, &["upgraded the walpost schema from version 3"]);
        sql_interface::assert_has_that_of_the_release(&outbox.db);
    };

    insert_versions(pipeline, |_| Row::ORDINARY);
    match case.first_command {
        FirstCommand::Run => {}
        FirstCommand::Init => upgrade_schema(),
        FirstCommand::Recover => {
            outbox.drop_slot();
            pipeline.finish(today, &["recover"]).succeeds();
        }
    }
    unblock(pipeline, BLOCKED_KEYS[0], VERSIONS_OF_RELEASE + 1);
    assert_all_rows_are_read(pipeline, case, VERSIONS_OF_RELEASE + 1);

    insert_versions(pipeline, |_| Row::ORDINARY);
    if case.first_command != FirstCommand::Init {
        upgrade_schema();
    }
    let versions = VERSIONS_OF_RELEASE + 2;
    pipeline.finish(today, &["parked", "retry", "--topic", &missing_topic(pipeline)]).succeeds();
    pipeline.finish(today, &["parked", "skip", "--topic", "a b"]).succeeds();
    unblock(pipeline, BLOCKED_KEYS[1], versions);
    assert_all_rows_are_read(pipeline, case, versions);

    assert_eq!(pipeline.finish(today, &["parked", "list", "--json"]).json(), json!([]));
    assert_topics_are_complete(pipeline, versions);
    assert_eq!(outbox.pipeline_id(), id);
    if case.is_partitioned {
        assert_detached_partition_is_dropped(pipeline);
    }
}

fn missing_topic(pipeline: &Pipeline) -> String {
    format!("{}.missing", pipeline.outbox.topic)
}

fn all_keys() -> Vec<&'static str> {
    let others = [SKIPPED_BY_RELEASE, REPLACED_BY_RELEASE, NEVER_PARKED, ON_MISSING_TOPIC];
    [BLOCKED_KEYS[0], BLOCKED_KEYS[1], others].concat()
}

fn action_of(key: &str) -> &str {
    key.split(' ').next().unwrap()
}

/// Inserts the next version of every key.
fn insert_versions(pipeline: &Pipeline, row_of: impl Fn(&str) -> Row<'static>) {
    let missing_topic = missing_topic(pipeline);
    for key in all_keys() {
        let topic = (key == ON_MISSING_TOPIC).then_some(&*missing_topic);
        pipeline.insert(key, Row { topic, ..row_of(key) });
    }
}

/// Checks that new versions of these keys queue behind the events that the release parked, and then
/// takes the action that each key names.
fn unblock(pipeline: &Pipeline, keys: [&str; 4], versions: u32) {
    let today = &binary();
    pipeline.catch_up(today);
    let (listed, records) = (
        pipeline.outbox.blocked(&["key", "event_id", "state", "events"]),
        pipeline.outbox.records(),
    );
    for key in keys {
        let expected = json!([key, pipeline.event_id(key, 2), "blocked", versions - 1]);
        assert!(listed.as_array().unwrap().contains(&expected), "{expected} is not in {listed}");
        assert_eq!(versions_of(key, &records, pipeline.mode), [1], "{key}");
        pipeline.decide(today, action_of(key), key);
    }
    pipeline.catch_up(today);
}

/// `verify` finds every row, also in the detached partition, and knows what the release skipped.
fn assert_all_rows_are_read(pipeline: &Pipeline, case: &Case, versions: u32) {
    let report = pipeline.finish(&binary(), &["verify", "--json"]).json();
    let rows = all_keys().len() as u32 * versions + 1;
    assert_eq!(json!([report["rows"], report["unchecked"]]), json!([rows, 0]), "{report}");
    let status = pipeline.finish(&binary(), &["status", "--json"]).json();
    assert_eq!(status["partitions"]["detached"], json!(case.is_partitioned.then_some(1)));
}

fn assert_topics_are_complete(pipeline: &Pipeline, versions: u32) {
    let read = |topic: &str| pipeline.outbox.kafka.reader(topic).all();
    let records = [pipeline.outbox.records(), read(&missing_topic(pipeline))].concat();
    for key in all_keys() {
        let is_left_out = matches!(action_of(key), "skip" | "dead-letter");
        let expected: Vec<_> =
            (1..=versions).filter(|&version| !is_left_out || version != 2).collect();
        assert_eq!(versions_of(key, &records, pipeline.mode), expected, "{key}");
        let own = records.iter().filter(|record| record.header("aggregate") == Some(key));
        let partitions: BTreeSet<_> = own.map(|record| record.partition).collect();
        assert_eq!(partitions.len(), 1, "{key} is in partitions {partitions:?}");
    }
    records.iter().for_each(|record| assert_matches_its_row(pipeline, record));

    let dead_letters = read(&pipeline.dead_letter_topic());
    let found: Vec<_> = dead_letters
        .iter()
        .map(|record| (record.header("aggregate"), record.text().len()))
        .collect();
    assert_eq!(found, ["dead-letter 1", "dead-letter 2"].map(|key| (Some(key), OVERSIZED_BYTES)));
}

/// A record is the same whichever binary parked it or sent it.
fn assert_matches_its_row(pipeline: &Pipeline, record: &Record) {
    let key = std::str::from_utf8(record.key.as_deref().unwrap()).unwrap();
    let version = record.number();
    let value = match (action_of(key), version) {
        ("retry", 2) => format!("{:OVERSIZED_BYTES$}", "2"),
        ("replace", 2) => "2 replaced".into(),
        _ => version.to_string(),
    };
    let headers = json!([
        ["none", null],
        ["trace", "é"],
        ["aggregate", key],
        ["id", pipeline.event_id(key, version)],
        ["aggregate-version", version.to_string()]
    ]);
    let found: Vec<_> =
        record.headers.iter().filter(|(name, _)| !name.starts_with("walpost-")).collect();
    assert_eq!((record.text(), record.timestamp, json!(found)), (value, TIMESTAMP, headers));
}

fn assert_detached_partition_is_dropped(pipeline: &Pipeline) {
    let (outbox, today) = (&pipeline.outbox, &binary());
    let table = outbox.db.value("SELECT name FROM walpost.partitions WHERE state = 'detached'");
    pipeline.finish(today, &["init", "--drop-after", "30d"]).succeeds();
    let maintained = pipeline.finish(today, &["maintain", "--json"]).json();
    assert!(!outbox.has_table(&table), "{maintained}");
}
