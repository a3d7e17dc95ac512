//! `recover` on a dump of an exactly-once pipeline in another cluster, while the checkpoint topic
//! cannot be read. The broker is the test's own, because other pipelines would wait for that topic too.

use std::time::Duration;

use harness::*;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

const KAFKA_TIMEOUT: Duration = Duration::from_secs(30);

fn move_to_another_cluster(outbox: &mut Outbox) {
    let next = Postgres::start("");
    next.restore_dump(&outbox.db, "postgres");
    (outbox.db, outbox.postgres) = (next.connect("postgres"), next);
}

/// Writes as a leader that dies before its commit. `recover` would refuse this checkpoint if it read it.
fn leave_transaction_open(outbox: &Outbox) -> BaseProducer {
    let (id, mut config) = (outbox.pipeline_id(), outbox.kafka.client_config());
    config.set("transactional.id", format!("walpost-{id}"));
    let leader: BaseProducer = config.set("transaction.timeout.ms", "600000").create().unwrap();
    leader.init_transactions(KAFKA_TIMEOUT).and_then(|()| leader.begin_transaction()).unwrap();
    leader.send(BaseRecord::to(&outbox.topic).key("k1").payload("11")).unwrap();
    leader.send(BaseRecord::to(CHECKPOINT_TOPIC).key(&id).payload(r#"{"version":99}"#)).unwrap();
    leader.flush(KAFKA_TIMEOUT).unwrap();
    leader
}

#[test]
fn recover_gets_past_an_acl_and_waits_for_the_former_leaders_transaction() {
    let kafka = Kafka::start(1, "");
    let mut outbox = Outbox::plain_on(Postgres::start(""), &kafka);
    outbox.insert(1..=10, 2);
    outbox.catch_up(EXACTLY_ONCE).succeeds();
    outbox.insert(11..=20, 2);
    let acls = "--add --allow-principal User:relay --operation All --transactional-id * --topic";
    kafka.tool("AclCommand", &acls.split(' ').chain([&*outbox.topic]).collect::<Vec<_>>(), "");
    let as_relay = |outbox: &Outbox, words: &[&str]| {
        outbox.command_over_sasl(words, "PLAIN", PASSWORD).finish()
    };

    // A checkpoint that may not be read is not taken for one that is missing.
    let forbidden = "\"walpost.checkpoints\" is forbidden";
    kafka.allow("relay", "Describe", CHECKPOINT_TOPIC);
    let doctor = as_relay(&outbox, &["doctor"]);
    assert!(doctor.exits(1, &["found 1 problem"]).stdout.contains(forbidden), "{doctor:?}");
    move_to_another_cluster(&mut outbox);
    let refused = as_relay(&outbox, &["recover", "--dry-run"]);
    kafka.follow_acl_advice(&refused.exits(4, &[forbidden]).stderr);
    refused.advice().env("KAFKA_SASL_PASSWORD", PASSWORD).follow(&outbox.db).succeeds();

    let former_leader = leave_transaction_open(&outbox);
    let waited = as_relay(&outbox, &["recover", "--json", "-X", "transaction.timeout.ms=5000"]);
    let advice = waited.exits(5, &["a Kafka transaction stays open"]).advice();
    former_leader.abort_transaction(KAFKA_TIMEOUT).unwrap();
    assert_eq!(advice.env("KAFKA_SASL_PASSWORD", PASSWORD).follow(&outbox.db).json()["sent"], 10);
    outbox.insert(21..=30, 2);
    outbox.catch_up_over_sasl("PLAIN", PASSWORD).args(EXACTLY_ONCE).finish().succeeds();
    outbox.assert_delivered(EXACTLY_ONCE, 30);
}
