//! A pipeline takes on more tables, or the tables of other pipelines.

use harness::*;

const BOTH: [&str; 4] = ["--table", "outbox", "--table", "billing"];
const BILLING: [&str; 6] = ["--table", "billing", "--slot", "billing", "--publication", "billing"];

#[test]
fn a_pipeline_takes_on_a_second_table_and_keeps_the_positions_of_its_events() {
    let outbox = Outbox::plain();
    outbox.init(&["--delete-after", "1d"]).succeeds();
    outbox
        .init(&["--table", "outbox", "--table", "public.outbox"])
        .exits(2, &["name it only once"]);
    outbox.sql("CREATE TABLE billing (LIKE outbox INCLUDING DEFAULTS INCLUDING IDENTITY); ALTER PUBLICATION walpost ADD TABLE billing");
    let leader = outbox.stream(EXACTLY_ONCE);
    outbox.init(&BOTH).exits(4, &["is in use", "stop walpost run"]);
    leader.terminate().succeeds();
    // The slot has this row of the second table, from before the pipeline read that table.
    outbox.sql("BEGIN; INSERT INTO billing (topic, key, payload) VALUES ($topic, 'earlier', '11')");
    outbox.insert(1..=5, 1);
    outbox.sql("COMMIT");
    let flags = [&BOTH, EXACTLY_ONCE].concat();
    let added =
        outbox.catch_up(&flags).exits(4, &["to add the other source"]).advice().follow(&outbox.db);
    assert!(
        added.succeeds().stdout.contains("rows that were written to public.billing before now")
    );
    outbox.insert_into("billing", 6..=10, 1);
    outbox.catch_up(&flags).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 10);
    assert!(outbox.records()[0].position().ends_with("-00000000"));
    added.advice().follow(&outbox.db).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 11);
    assert_eq!(outbox.db.column("SELECT outbox FROM walpost.retention"), ["outbox"]);
    outbox.catch_up(EXACTLY_ONCE).exits(4, &["would pass over their events"]);
}

#[test]
fn merged_pipelines_lose_repeat_and_reorder_nothing() {
    for mode in MODES {
        let outbox = Outbox::limited();
        outbox.init(&[&BILLING[..], &["--no-partitions"]].concat()).succeeds();
        let merge = |flags: &[&str]| {
            outbox.command("init", &[flags, &["--merge", "billing"]].concat()).finish()
        };
        outbox.insert_into("billing", 1..=5, 1);
        outbox.sql("INSERT INTO billing (topic, key, payload) VALUES ($topic, 'skipped', to_json(repeat('x', 30000)))");
        let billing = outbox.stream(&[&BILLING, mode, SKIP].concat());
        outbox.reader().wait_for(5);
        outbox.db.wait_until("EXISTS (SELECT FROM walpost.outcomes)");
        merge(&[]).exits(4, &["slot \"billing\" is in use"]);
        billing.terminate().succeeds();
        outbox.catch_up(&[mode, &["--header-template", "a=b"]].concat()).succeeds();
        merge(&[]).exits(2, &["last run with the record flags"]);
        outbox.catch_up(mode).succeeds();
        outbox.init(&["--merge", "walpost"]).exits(2, &["both read public.outbox"]);

        outbox.insert_into("billing", 6..=10, 1);
        outbox.sql("INSERT INTO outbox (topic, key, payload) VALUES ($topic, 'orders', '11')");
        let begun = merge(&[]);
        assert!(!begun.succeeds().stdout.contains("before now"));
        merge(&[]).succeeds();
        outbox.insert_into("billing", 12..=15, 1);
        let flags = [&BOTH, mode].concat();
        outbox.run(&[&BILLING, mode].concat()).finish().exits(4, &["is not finished"]);
        for (command, slot) in
            [("verify", "walpost"), ("verify", "billing"), ("teardown", "walpost")]
        {
            outbox.command(command, &["--slot", slot]).finish().exits(4, &["is not finished"]);
        }
        let early = outbox.catch_up(&flags);
        outbox.command("teardown", &["--slot", "billing"]).finish().exits(4, &["not confirmed"]);
        let advice = if mode == EXACTLY_ONCE {
            begun.advice()
        } else {
            early.exits(4, &["is not finished"]).advice()
        };
        advice.follow(&outbox.db).succeeds();

        outbox.insert_into("billing", 16..=20, 1);
        outbox.catch_up(&flags).succeeds();
        outbox.assert_delivered(EXACTLY_ONCE, 20);
        assert_eq!(outbox.db.slots(), ["walpost"]);
        assert_eq!(outbox.db.column("SELECT pubname FROM pg_publication"), ["walpost"]);
        assert!(outbox.verify(&[]).succeeds().stdout.contains("skipped"));
    }
}

#[test]
fn the_pipeline_with_the_higher_epoch_is_the_one_that_stays() {
    let outbox = Outbox::plain();
    outbox.init(&[&BILLING[..], &["--no-partitions"]].concat()).succeeds();
    outbox.sql("SELECT pg_drop_replication_slot('billing')");
    outbox.init(&["--merge", "billing"]).exits(4, &["is gone", "pipeline of slot \"billing\""]);
    outbox.recover(&BILLING).succeeds();
    outbox.init(&["--merge", "billing"]).exits(2, &["its epoch is higher"]);
    outbox.insert(1..=5, 1);
    let begun = outbox.command("init", &["--slot", "billing", "--merge", "walpost"]).finish();
    outbox.insert(6..=10, 1);
    begun.succeeds().advice().follow(&outbox.db).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 10);
    assert!(outbox.records().is_sorted_by_key(|record| record.position().to_owned()));
}

#[test]
fn a_pipeline_of_messages_takes_over_the_table_of_another() {
    let outbox = Outbox::bare();
    outbox.init(&["--messages", "shop"]).succeeds();
    outbox.init(&BILLING).succeeds();
    outbox.insert_into("billing", 1..=5, 1);
    outbox.init(&["--slot", "billing", "--merge", "walpost"]).exits(2, &["it reads messages"]);
    let begun = outbox.command("init", &["--merge", "billing"]).finish();
    outbox.insert_into("billing", 6..=10, 1);
    outbox.sql("SELECT walpost.emit($topic, 'k0', '11')");
    begun.succeeds().advice_about("is not finished").follow(&outbox.db).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 11);
    assert_eq!(outbox.db.slots(), ["walpost"]);
}

#[test]
fn a_gap_in_the_middle_of_a_merge_is_closed_only_with_consent_to_duplicates() {
    let outbox = Outbox::plain();
    outbox.init(&[&BILLING[..], &["--no-partitions"]].concat()).succeeds();
    let merge = || outbox.command("init", &["--merge", "billing"]).finish();
    outbox.catch_up(&[&BILLING, EXACTLY_ONCE].concat()).succeeds();
    merge().exits(2, &["only the first is exactly-once"]);
    outbox.catch_up(&BILLING).succeeds();
    outbox.insert_into("billing", 1..=5, 1);
    let begun = merge();
    outbox.insert_into("billing", 6..=10, 1);
    outbox.sql("SELECT pg_drop_replication_slot('billing')");
    outbox
        .recover(&BILLING)
        .exits(4, &["both pipelines would send"])
        .advice()
        .follow(&outbox.db)
        .succeeds();
    begun.succeeds().advice().follow(&outbox.db).succeeds();
    outbox.assert_delivered(AT_LEAST_ONCE, 10);
}

#[test]
fn a_finished_backfill_that_is_run_again_names_the_rows_of_a_table_that_joins() {
    let outbox = Outbox::bare();
    let flags = ["--table", "outbox", "--table", "bill*", "--no-partitions", "--backfill"];
    outbox.command("init", &flags).finish().succeeds();
    outbox.sql("CREATE TABLE billing (LIKE outbox INCLUDING DEFAULTS INCLUDING IDENTITY)");
    outbox.insert_into("billing", 1..=5, 1);
    outbox.command("init", &flags).finish().exits(0, &["written to public.billing before now"]);
}

#[test]
fn events_that_two_merged_pipelines_skipped_in_one_transaction_are_both_remembered() {
    let outbox = Outbox::limited();
    let names = ["billing", "shipping"];
    let flags = names.map(|name| ["--table", name, "--slot", name, "--publication", name]);
    flags
        .iter()
        .for_each(|flags| _ = outbox.init(&[&flags[..], &["--no-partitions"]].concat()).succeeds());
    let poison = |name| {
        format!(
            "INSERT INTO {name} (topic, key, payload) VALUES ($topic, '{name}', to_json(repeat('x', 30000)));"
        )
    };
    outbox.sql(&names.map(poison).concat());
    for flags in flags {
        outbox.catch_up(&[&flags[..], SKIP].concat()).succeeds();
    }
    outbox.catch_up(&[]).succeeds();
    let begun = outbox.command("init", &["--merge", "billing", "--merge", "shipping"]).finish();
    begun.succeeds().advice().follow(&outbox.db).succeeds();
    assert_eq!(outbox.verify(&["--json"]).succeeds().report()["counts"]["skipped"], 2);
}
