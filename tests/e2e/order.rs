//! Commit order.

use harness::*;

#[test]
fn the_transaction_that_commits_first_arrives_first() {
    let outbox = Outbox::new();
    let (mut reader, _walpost) = (outbox.reader(), outbox.stream(&[]));
    let insert = |payload| {
        outbox.with_topic(&format!(
            "INSERT INTO outbox (topic, key, payload) VALUES ($topic, 'k', '\"{payload}\"');"
        ))
    };
    let a = outbox.postgres.connect("postgres");
    a.execute(&format!("BEGIN; {} SAVEPOINT s; {} ROLLBACK TO s", insert("A"), insert("undone")));
    outbox.sql(&format!("BEGIN; {} ROLLBACK; {}", insert("rolled back"), insert("B")));
    a.execute("COMMIT");
    assert_eq!(reader.wait_for(2).iter().map(Record::text).collect::<Vec<_>>(), ["\"B\"", "\"A\""]);
}

#[test]
fn a_long_open_transaction_delays_no_other_event_and_loses_nothing() {
    let outbox = Outbox::new();
    let (mut reader, walpost) = (outbox.reader(), outbox.stream(&[]));
    let forgotten = outbox.postgres.connect("postgres");
    forgotten.execute(&outbox.with_topic(
        "BEGIN; INSERT INTO outbox (topic, key, payload) VALUES ($topic, 'k0', '101')",
    ));
    outbox.insert(1..=100, 1);
    reader.wait_for(100);
    outbox.db.wait_for_slot();

    // The slot is now past the forgotten insert.
    walpost.terminate().succeeds();
    forgotten.execute("COMMIT");
    outbox.catch_up(&[]).succeeds();
    assert_eq!(assert_complete_and_ordered(&outbox.records(), 101), 0);
}

#[test]
fn eight_writers_arrive_in_the_order_that_test_decoding_gives() {
    let outbox = Outbox::new();
    outbox.sql("SELECT pg_create_logical_replication_slot('commit_order', 'test_decoding')");
    let walpost = outbox.stream(&[]);
    std::thread::scope(|scope| {
        for writer in 0..8 {
            let (db, topic) = (outbox.postgres.connect("postgres"), &outbox.topic);
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(writer);
                for transaction in 0..300 {
                    db.execute("BEGIN");
                    for row in 0..random.u64(1..5) {
                        let (key, number) = (random.u8(0..10), writer * 100_000 + transaction * 10 + row);
                        db.execute(&format!("INSERT INTO outbox (topic, key, payload) VALUES ('{topic}', 'k{key}', '{number}')"));
                    }
                    db.execute(if random.u8(0..10) == 0 { "ROLLBACK" } else { "COMMIT" });
                }
            });
        }
    });
    outbox.db.wait_for_slot();
    walpost.terminate().succeeds();

    let expected = outbox.db.column(
        r"SELECT substring(data FROM 'payload\[json\]:''(\d+)') FROM pg_logical_slot_get_changes('commit_order', NULL, NULL)
          WHERE data LIKE 'table public.outbox%INSERT%'",
    );
    assert_ne!(
        expected,
        outbox.db.column("SELECT payload FROM outbox ORDER BY id"),
        "no commit overtook another"
    );
    let mut records = outbox.records();
    for partition in 0..3 {
        assert!(
            records
                .iter()
                .filter(|record| record.partition == partition)
                .map(Record::position)
                .is_sorted()
        );
    }
    records.sort_by(|a, b| a.position().cmp(b.position()));
    assert_eq!(records.iter().map(Record::text).collect::<Vec<_>>(), expected);
}

#[test]
fn order_holds_with_a_producer_queue_of_ten_records() {
    let outbox = Outbox::new();
    let walpost = outbox.stream(&["-X", "queue.buffering.max.messages=10"]);
    for batch in 0..50 {
        outbox.insert(batch * 100 + 1..=batch * 100 + 100, 7);
    }
    outbox.db.wait_for_slot();
    walpost.terminate().succeeds();
    assert_eq!(assert_complete_and_ordered(&outbox.records(), 5_000), 0);
}
