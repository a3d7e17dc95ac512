//! Advice that makes a role or gives it a privilege, followed as it is printed.

use harness::*;

#[test]
fn the_role_that_doctor_advises_delivers_and_is_told_each_grant_that_it_lacks() {
    let mut outbox = Outbox::new();
    let doctor = |outbox: &Outbox| outbox.command("doctor", &[]).finish();
    let advice = doctor(&outbox).advice_about("is a superuser");
    advice.env("ROLE", "Re lay").follow(&outbox.db).succeeds();
    let old = outbox.old_partition(5);
    outbox.insert_aged(1..=1, 5);
    outbox.db.url = outbox.postgres.url("Re%20lay", "postgres");
    assert!(!doctor(&outbox).succeeds().stdout.contains("is a superuser"));
    outbox.catch_up(&[]).succeeds();
    outbox.maintain().succeeds();
    assert!(!outbox.attached().contains(&old));
    outbox.assert_delivered(AT_LEAST_ONCE, 1);

    for (fault, cause) in [
        (&*format!("REVOKE SELECT ON outbox, {old} FROM \"Re lay\""), "permission denied"),
        ("ALTER TABLE outbox ENABLE ROW LEVEL SECURITY", "row-level security"),
    ] {
        outbox.sql(fault);
        let (before, refused) = (outbox.records().len(), outbox.replay(&["--where", "true"]));
        refused.exits(4, &[cause]).advice().follow(&outbox.db).succeeds();
        assert_eq!(outbox.records().len(), before + 1);
    }
}

#[test]
fn an_operator_is_led_to_the_grants_and_the_position_that_release_a_parked_event() {
    let mut outbox = Outbox::limited();
    outbox.insert_versions("k", 1..=2, 1);
    let id = event_id("k", 1);
    outbox.sql(&format!("INSERT INTO outbox (event_id, topic) VALUES ('{id}', 'a b')"));
    outbox.catch_up(PARK).succeeds();
    outbox.sql("CREATE ROLE \"On call\" LOGIN");
    let operator = outbox.postgres.url("On%20call", "postgres");
    let owner = std::mem::replace(&mut outbox.db.url, operator);
    let skip = || outbox.parked(&["skip", "--event-id", &id]);
    skip().exits(4, &["may not work with parked events"]).advice().follow(&outbox.db);
    let position = outbox.db.value("SELECT min(position) FROM walpost.parked");
    let advice = skip().exits(2, &["several parked events", &position]).advice();
    advice.env("POSITION", &position).follow(&outbox.db).succeeds();
    outbox.db.url = owner;
    outbox.catch_up(PARK).succeeds();
    assert_eq!(outbox.values(), ["2"]);
}

/// A plain role stands in for Amazon's. So this shows only that the printed statement runs and makes
/// the role a member, and not that RDS then lets the role replicate.
#[test]
fn the_grant_for_amazon_rds_runs_as_it_is_printed() {
    let mut outbox = Outbox::plain();
    outbox.sql("CREATE ROLE rds_replication; CREATE ROLE \"Re lay\" LOGIN");
    outbox.db.url = outbox.postgres.url("Re%20lay", "postgres");
    outbox.catch_up(&[]).exits(4, &[]).advice().choosing("on Amazon RDS").follow(&outbox.db);
    assert_eq!(outbox.db.value("SELECT pg_has_role('Re lay', 'rds_replication', 'MEMBER')"), "t");
}
