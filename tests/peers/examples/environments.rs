//! Staging from a dump, and the pipeline in CI.

use harness::*;

use super::{OUTBOX_SQL, commands_under, shell};

#[test]
fn staging_is_made_from_a_dump_and_production_never_notices() {
    let production = Outbox::bare();
    production.sql(OUTBOX_SQL);
    production.init(&["--delete-after", "7d"]).succeeds();
    let mut leader = production.stream(EXACTLY_ONCE);
    production.insert(1..=3, 1);
    production.db.wait_for_slot();

    let staging = Outbox { topic: production.topic.clone(), ..Outbox::bare() };
    let staging_topic = format!("staging.{}", production.topic);
    staging.kafka.create_topic_named(&staging_topic, 1, &[]);
    let commands = commands_under("Staging from a dump");
    let (restore, run) = commands.trim_end().rsplit_once('\n').unwrap();
    let insert = staging.with_topic("INSERT INTO outbox (topic, payload) VALUES ($topic, '101')");
    let script = format!(
        r#"{restore}
           psql -X "$STAGING_URL" -c "{insert}"
           timeout 90 {run} --delivery exactly-once --until-caught-up"#
    );
    succeeds(shell(&script).current_dir(&staging.postgres.server.dir).envs([
        ("PRODUCTION_URL", &production.db.url),
        ("STAGING_URL", &staging.db.url),
        ("WALPOST_BROKERS", &staging.kafka.brokers()),
    ]));
    assert_eq!(staging.db.value("SELECT count(*) FROM outbox"), "4");

    production.insert(4..=4, 1);
    production.db.wait_for_slot();
    let in_staging: Vec<_> =
        staging.kafka.reader(&staging_topic).all().iter().map(Record::number).collect();
    assert_eq!(in_staging, [101]);
    production.assert_delivered(EXACTLY_ONCE, 4);
    assert!(leader.is_running());
    assert_eq!(leader.log().matches("streaming").count(), 1);
}

#[test]
fn the_ci_script_delivers_or_fails_and_removes_only_its_own_slot() {
    let outbox = Outbox::bare();
    outbox.sql(OUTBOX_SQL);
    let ci = |sql: &str, timeout: &str| {
        let slots = outbox.db.slots();
        let output = shell(r#"./pipeline-in-ci.sh psql -X "$DATABASE_URL" -c "$SQL""#)
            .current_dir(in_repository("examples"))
            .envs([("DATABASE_URL", &*outbox.db.url), ("WALPOST_BROKERS", &outbox.kafka.brokers())])
            .envs([("SQL", &*outbox.with_topic(sql)), ("DELIVERY_TIMEOUT", timeout)])
            .output()
            .unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert_eq!(outbox.db.slots(), slots, "{log}");
        (output.status.code(), log)
    };

    let (code, log) = ci("INSERT INTO outbox (topic, payload) VALUES ($topic, '1')", "60");
    assert_eq!((code, outbox.values()), (Some(0), vec!["1".into()]), "{log}");
    outbox.init(&[]).succeeds();
    let (code, log) = ci("SELECT 1 / 0", "60");
    assert_eq!(code, Some(1), "{log}");
    let (code, log) = ci("INSERT INTO outbox (topic) VALUES ('never-created')", "3");
    assert_eq!(code, Some(124), "{log}");
}
