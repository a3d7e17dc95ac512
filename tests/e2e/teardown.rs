//! `walpost teardown`.

use harness::*;

fn publications(outbox: &Outbox) -> Vec<String> {
    outbox.db.column("SELECT pubname FROM pg_publication")
}

#[test]
fn it_refuses_until_every_event_is_delivered_and_keeps_the_table() {
    let outbox = Outbox::new();
    outbox.insert(1..=10, 2);
    outbox.sql("INSERT INTO outbox (topic) VALUES ('a b')");
    outbox.teardown(&[]).exits(4, &["not confirmed", "--until-caught-up", "--force"]);
    let walpost = outbox.stream(PARK);
    outbox.db.wait_for_slot();
    outbox.teardown(&["--force"]).exits(4, &["is in use"]);
    walpost.terminate().succeeds();
    let advice = outbox.teardown(&[]).exits(4, &["has parked events"]).advice();
    assert!(advice.follow(&outbox.db).succeeds().stdout.contains("a b"));
    outbox.parked(&["skip", "--topic", "a b"]).succeeds();
    outbox.catch_up(&[]).succeeds();

    outbox.sql("CREATE TABLE other AS SELECT 1");
    assert!(
        outbox
            .teardown(&[])
            .succeeds()
            .stdout
            .starts_with("dropped slot walpost\ndropped publication walpost\n")
    );
    assert_eq!((outbox.db.slots(), publications(&outbox)), (vec![], vec![]));
    assert_eq!(outbox.db.value("SELECT count(*) FROM outbox"), "11");
    assert_eq!(outbox.teardown(&["--json"]).json()["slot"]["dropped"], false);
    outbox.init(&[]).succeeds();
    outbox.insert(11..=20, 2);
    outbox.catch_up(&[]).succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 20);
}

#[test]
fn force_accepts_a_gap_and_the_next_pipeline_inherits_the_parked_events() {
    let outbox = Outbox::limited();
    outbox.insert_versions("k", 1..=2, 1);
    outbox.drop_slot();
    outbox.recover(PARK).succeeds();
    outbox.drop_slot();
    outbox.teardown(&[]).exits(4, &["is gone", "has parked events", "walpost recover"]);
    outbox.teardown(&["--force"]).exits(0, &["forced"]);

    outbox.init(&[]).succeeds();
    outbox.insert_versions("k", 3..=3, 0);
    outbox.catch_up(&[]).succeeds();
    outbox.raise_limit();
    outbox.parked(&["retry", "--all"]).succeeds();
    outbox.catch_up(&[]).succeeds();
    assert_eq!(versions_of("k", &outbox.records(), EXACTLY_ONCE), [1, 2, 3]);
}

#[test]
fn a_publication_with_another_pipeline_or_table_is_kept() {
    let outbox = Outbox::limited();
    outbox.init(&["--slot", "second"]).succeeds();
    assert!(
        outbox
            .teardown(&["--slot", "second"])
            .succeeds()
            .stdout
            .contains("another pipeline uses it")
    );
    assert!(outbox.teardown(&["--slot", "typo"]).succeeds().stdout.contains("kept publication"));

    outbox.sql("CREATE TABLE other (n int); ALTER PUBLICATION walpost ADD TABLE other");
    outbox.sql("INSERT INTO other SELECT generate_series(1, 12000)");
    outbox.insert(1..=1, 1);
    outbox.teardown(&[]).exits(4, &["not confirmed"]);
    outbox.catch_up(&[]).succeeds();
    outbox.sql("INSERT INTO other VALUES (0)");
    assert!(outbox.teardown(&[]).succeeds().stdout.contains("other tables"));
    assert_eq!((outbox.db.slots(), publications(&outbox)), (vec![], vec!["walpost".into()]));
}

#[test]
fn force_drops_a_slot_that_cannot_be_decoded() {
    let outbox = Outbox::new();
    outbox.sql("SELECT pg_create_logical_replication_slot('early', 'pgoutput')");
    outbox.insert(1..=1, 1);
    outbox.sql("CREATE PUBLICATION late FOR TABLE outbox WITH (publish_via_partition_root = true)");
    let flags = ["--slot", "early", "--publication", "late"];
    outbox.teardown(&flags).exits(4, &["cannot be read", "--force"]);
    outbox.teardown(&[&flags[..], &["--force"]].concat()).exits(0, &["forced"]);
    assert_eq!(outbox.db.slots(), ["walpost"]);
}
