//! The rule that finds a gap is written in `src/pipeline/gap.rs` and in `walpost.reason_to_hold()`.
//! The comment on that function says why. This test keeps the two equal.

use harness::*;

struct Case {
    name: &'static str,
    /// What happens to a new pipeline.
    change: fn(&Outbox),
    /// Part of the cause that the Rust code gives, or `None` if there is no gap.
    gap: Option<&'static str>,
}

fn advance_slot(outbox: &Outbox) {
    outbox.insert(1..=1, 1);
    outbox.sql("SELECT pg_replication_slot_advance('walpost', pg_current_wal_lsn())");
}

const CASES: &[Case] = &[
    Case { name: "the slot is exactly at its ceiling", change: |_| {}, gap: None },
    Case {
        name: "a leader has moved the slot",
        change: |outbox| {
            outbox.insert(1..=1, 1);
            outbox.catch_up(&[]).succeeds();
        },
        gap: None,
    },
    Case {
        name: "an adopted slot, which has no ceiling, has moved",
        change: |outbox| {
            outbox.sql("DELETE FROM walpost.pipelines");
            outbox.init(&[]).succeeds();
            advance_slot(outbox);
        },
        gap: None,
    },
    Case {
        name: "another table has joined the publication",
        change: |outbox| {
            outbox.sql("CREATE TABLE other (); ALTER PUBLICATION walpost ADD TABLE other")
        },
        gap: None,
    },
    Case { name: "the slot was advanced", change: advance_slot, gap: Some("has moved") },
    Case {
        name: "the slot was dropped",
        change: |outbox| outbox.drop_slot(),
        gap: Some("is gone"),
    },
    Case {
        name: "the slot fell too far behind",
        change: |outbox| outbox.invalidate_slot(),
        gap: Some("has lost its WAL"),
    },
    Case {
        name: "a leader has noted a gap",
        change: |outbox| outbox.sql("SELECT walpost.note_gap('walpost', 'a noted cause')"),
        gap: Some("a noted cause"),
    },
    Case {
        name: "the pipeline comes from another cluster",
        change: |outbox| outbox.sql("UPDATE walpost.pipelines SET system_id = system_id + 1"),
        gap: Some("the system id has changed"),
    },
    Case {
        name: "the table left the publication and came back",
        change: |outbox| {
            outbox.sql("ALTER PUBLICATION walpost DROP TABLE outbox");
            outbox.sql("ALTER PUBLICATION walpost ADD TABLE outbox");
        },
        gap: Some("has changed"),
    },
    Case {
        name: "the table was made again",
        change: |outbox| {
            outbox.sql(
                "ALTER TABLE outbox RENAME TO other; CREATE TABLE outbox (LIKE other INCLUDING ALL);
                 ALTER PUBLICATION walpost SET TABLE outbox",
            )
        },
        gap: Some("was made again"),
    },
];

#[test]
fn retention_holds_rows_exactly_when_run_and_recover_find_a_gap() {
    let postgres = Postgres::start("max_slot_wal_keep_size = '32MB'");
    let outbox = Outbox::bare_on(postgres, Kafka::shared());
    for Case { name, change, gap } in CASES {
        outbox.init(&["--no-partitions"]).succeeds();
        change(&outbox);

        let in_sql = outbox.db.value("SELECT walpost.reason_to_hold('outbox') IS NOT NULL");
        assert_eq!(in_sql == "t", gap.is_some(), "retention disagrees when {name}");

        let report = outbox.recover(&["--dry-run", "--json"]).report();
        match (gap, report["gap"].as_str()) {
            (Some(expected), Some(found)) if found.contains(expected) => {}
            (None, None) => {}
            _ => panic!("recover disagrees when {name}: {report}"),
        }

        match gap {
            Some(expected) => outbox.catch_up(&[]).exits(4, &[expected]),
            None => outbox.catch_up(&[]).succeeds(),
        };

        outbox.db.wait_until("NOT EXISTS (SELECT FROM pg_replication_slots WHERE active)");
        outbox.sql("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots");
        outbox.sql(
            "DROP SCHEMA walpost CASCADE; DROP PUBLICATION walpost; DROP TABLE IF EXISTS outbox, other",
        );
    }
}
