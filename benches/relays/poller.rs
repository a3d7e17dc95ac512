//! The relay that teams write for themselves: it reads past a cursor of transaction ids, sends a batch,
//! and moves the cursor when Kafka has all of it. Its order is that of those ids, not of commits.

use std::time::Duration;

use postgres::{Client, NoTls};
use rdkafka::ClientConfig;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

/// With this first argument, the benchmark's executable runs as the poller.
pub const SUBCOMMAND: &str = "poller-process";
const IDLE: Duration = Duration::from_millis(10);

/// The arguments are the database URL, the brokers and a topic prefix. With a fourth argument, the
/// poller exits when there is nothing more to read.
pub fn run(arguments: &[String]) {
    let [url, brokers, prefix, end @ ..] = arguments else { panic!("too few arguments") };
    let mut db = Client::connect(url, NoTls).unwrap();
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", brokers).set("enable.idempotence", "true");
    let producer: BaseProducer =
        config.set("partitioner", "murmur2_random").set("linger.ms", "1").create().unwrap();
    db.execute("INSERT INTO cursors VALUES ($1, '0', 0)", &[prefix]).unwrap();
    let [lock, read, advance] = [
        "SELECT transaction_id::text, id FROM cursors WHERE name = $1 FOR UPDATE",
        "SELECT transaction_id::text AS xid, id, topic, key, payload, event_id::text, aggregate_version::text FROM outbox
         WHERE (transaction_id, id) > ($1::text::xid8, $2) AND transaction_id < pg_snapshot_xmin(pg_current_snapshot())
         ORDER BY transaction_id, id LIMIT 5000",
        "UPDATE cursors SET transaction_id = $2::text::xid8, id = $3 WHERE name = $1",
    ]
    .map(|sql| db.prepare(sql).unwrap());
    loop {
        let mut transaction = db.transaction().unwrap();
        let cursor = transaction.query_one(&lock, &[prefix]).unwrap();
        let rows = transaction
            .query(&read, &[&cursor.get::<_, &str>(0), &cursor.get::<_, i64>(1)])
            .unwrap();
        for row in &rows {
            let header = |key, column| Header { key, value: Some(row.get::<_, &str>(column)) };
            let headers = OwnedHeaders::new_with_capacity(2)
                .insert(header("id", 5))
                .insert(header("aggregate-version", 6));
            let topic = format!("{prefix}{}", row.get::<_, &str>(2));
            let record = BaseRecord::<str, str>::to(&topic).key(row.get(3)).payload(row.get(4));
            producer.send(record.headers(headers)).unwrap();
        }
        while producer.in_flight_count() > 0 {
            producer.poll(Duration::from_millis(1));
        }
        if let Some(last) = rows.last() {
            transaction
                .execute(&advance, &[prefix, &last.get::<_, &str>(0), &last.get::<_, i64>(1)])
                .unwrap();
        }
        transaction.commit().unwrap();
        match rows.is_empty() {
            true if end.is_empty() => std::thread::sleep(IDLE),
            true => return,
            false => {}
        }
    }
}
