//! A status poller, cut over under load and back, as docs/migrating.md says.

use harness::*;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

/// Sends the oldest new rows and marks them as sent, as a poller does. Returns how many it sent.
fn poll(outbox: &Outbox, producer: &BaseProducer) -> usize {
    let mut client = outbox.db.client.borrow_mut();
    let mut transaction = client.transaction().unwrap();
    let sql = "
        WITH taken AS (UPDATE kafka_outbox SET status = 'sent', updated_at = now()
                       WHERE id IN (SELECT id FROM kafka_outbox WHERE status = 'new' ORDER BY id LIMIT 20) RETURNING *)
        SELECT topic, key, payload::text FROM taken ORDER BY id";
    let rows = transaction.query(sql, &[]).unwrap();
    for row in &rows {
        producer
            .send(BaseRecord::<str, str>::to(row.get(0)).key(row.get(1)).payload(row.get(2)))
            .unwrap();
    }
    producer.flush(std::time::Duration::from_secs(30)).unwrap();
    transaction.commit().unwrap();
    rows.len()
}

#[test]
fn a_status_poller_is_cut_over_under_load_and_back() {
    let outbox = Outbox::bare();
    outbox.sql(
        "CREATE TABLE kafka_outbox (id bigserial, event_id uuid DEFAULT gen_random_uuid(), topic text, key text, payload jsonb,
             headers jsonb, created_at timestamptz DEFAULT now(), status text DEFAULT 'new', updated_at timestamptz)",
    );
    let insert = outbox
        .with_topic("INSERT INTO kafka_outbox (topic, key, payload) VALUES ($topic, $key, '$n')");
    let writers = Writers::start(&outbox.postgres, &insert);
    // The poller uses librdkafka's default partitioner.
    let producer: BaseProducer =
        outbox.kafka.client_config().set("enable.idempotence", "true").create().unwrap();
    writers.wait_for_more(1_000);
    let polled: usize = (0..30).map(|_| poll(&outbox, &producer)).sum();

    let flags = ["--table", "kafka_outbox", "--partitioner", "crc32"];
    let init = outbox.command("init", &flags).args(&["--json", "--backfill", "status = 'new'"]);
    let backfilled = init.finish().json()["backfill"]["sent"].as_u64().unwrap();
    let walpost = outbox.stream(&flags);
    writers.wait_for_more(2_000);
    let cut_over = outbox.db.value("SELECT pg_current_xact_id()");
    outbox.db.wait_until(&format!("horizon > '{cut_over}' FROM walpost.progress"));
    walpost.terminate().succeeds();
    let records = outbox.records();
    let distinct: std::collections::HashSet<_> = records.iter().map(Record::number).collect();
    assert!(polled > 500 && backfilled > 300, "{polled} polled, {backfilled} backfilled");
    assert_eq!(distinct.len(), records.len(), "the way there repeats nothing");

    outbox.sql(&from_migration_guide("UPDATE kafka_outbox"));
    outbox.teardown(&["--force", "--table", "kafka_outbox"]).succeeds();
    writers.wait_for_more(200);
    let count = writers.finish();
    while poll(&outbox, &producer) > 0 {}
    let records = outbox.records();
    let duplicates = assert_complete_and_ordered(&records, count);
    assert!(duplicates < 2_000, "{duplicates} duplicates");
    let mut partitions = std::collections::HashMap::new();
    for record in &records {
        assert_eq!(*partitions.entry(&record.key).or_insert(record.partition), record.partition);
    }
    println!(
        "{count} events: {polled} polled, {backfilled} backfilled, {duplicates} duplicates on the way back"
    );
}
