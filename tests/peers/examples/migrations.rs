//! Each migration in the page's tables, once beside a leader and once under a backlog.

use harness::*;

use super::{OUTBOX_SQL, section};

/// The rows of the table under this heading, each as the code in its cells.
fn rows_under(heading: &str) -> Vec<Vec<&'static str>> {
    let rows = section(heading).lines().filter(|line| line.starts_with("| `"));
    let rows: Vec<_> = rows.map(|row| row.split('`').skip(1).step_by(2).collect()).collect();
    assert!(!rows.is_empty(), "no table under {heading}");
    rows
}

/// A pipeline whose first event is delivered, and whose second was written before a migration.
struct Migrated {
    outbox: Outbox<'static>,
    leader: Option<Running>,
    table_oid: String,
}

impl Migrated {
    fn both_ways(migration: &str) -> impl Iterator<Item = Self> {
        [true, false].into_iter().map(|keeps_leader| Self::new(migration, keeps_leader))
    }

    fn new(migration: &str, keeps_leader: bool) -> Self {
        println!("{migration}, with{} a leader", if keeps_leader { "" } else { "out" });
        let outbox = Outbox::bare();
        outbox.sql(OUTBOX_SQL);
        outbox
            .sql("ALTER TABLE outbox ADD note text; CREATE SCHEMA messaging; CREATE ROLE migrator");
        outbox.init(&["--delete-after", "7d"]).succeeds();
        let table_oid = outbox.db.value("SELECT 'outbox'::regclass::oid");
        let leader = Some(outbox.stream(&[]));
        let mut migrated = Self { outbox, leader, table_oid };
        migrated.insert(1);
        migrated.outbox.db.wait_for_slot();
        if !keeps_leader {
            migrated.leader.take().unwrap().terminate().succeeds();
        }
        migrated.insert(2);
        migrated.outbox.sql(migration);
        migrated
    }

    /// Writes an event as the application would, whatever the table and its columns are called now.
    fn insert(&self, number: u32) {
        let (db, oid) = (&self.outbox.db, &self.table_oid);
        let table = db.value(&format!("SELECT coalesce(to_regclass('outbox'), {oid}::regclass)"));
        let columns = db.value(&format!(
            "SELECT string_agg(attname, ', ' ORDER BY attnum) FROM pg_attribute
             WHERE attrelid = '{table}'::regclass AND attnum BETWEEN 3 AND 7"
        ));
        let values = format!(r#"$topic, 'k', '{number}', '{{"h": "v"}}', {number}"#);
        self.outbox.sql(&format!("INSERT INTO {table} ({columns}) VALUES ({values})"));
    }

    /// Writes the third event, which a leader must send without being restarted, and stops the leader.
    fn write_and_stop(&mut self) {
        self.insert(3);
        if let Some(leader) = self.leader.take() {
            self.outbox.reader().wait_for(3);
            leader.terminate().succeeds();
        }
    }

    /// Writes a fourth event, starts `run`, and expects all four events, whole and in order.
    #[track_caller]
    fn assert_delivers(&self, flags: &[&str]) {
        self.insert(4);
        self.outbox.catch_up(flags).succeeds();
        let records = self.outbox.records();
        assert_eq!(assert_complete_and_ordered(&records, 4), 0);
        for record in records {
            assert_eq!(record.key.as_deref(), Some(&b"k"[..]));
            assert_eq!(record.header("h"), Some("v"));
            assert_eq!(record.header("aggregate-version"), Some(&*record.text()));
            assert!(record.header("id").is_some());
        }
    }
}

#[test]
fn events_flow_through_each_safe_migration() {
    for row in rows_under("Safe at any time") {
        for mut migrated in Migrated::both_ways(row[0]) {
            migrated.write_and_stop();
            migrated.assert_delivers(&[]);
        }
    }
}

#[test]
fn a_renamed_column_stops_the_next_start_until_its_flag_names_it() {
    for row in rows_under("Safe with a new flag") {
        let flag: Vec<_> = row[1].split(' ').collect();
        for mut migrated in Migrated::both_ways(row[0]) {
            migrated.write_and_stop();
            migrated.outbox.catch_up(&[]).exits(4, &[flag[0]]);
            migrated.assert_delivers(&flag);
        }
    }
}

#[test]
fn an_unsafe_migration_stops_run_and_its_advice_brings_the_later_events() {
    for row in rows_under("Not safe") {
        let migration = row[0].replace("CREATE TABLE outbox (…)", OUTBOX_SQL);
        for mut migrated in Migrated::both_ways(&migration) {
            migrated.insert(3);
            let refused = match migrated.leader.take() {
                Some(leader) => leader.wait(),
                None => migrated.outbox.catch_up(&[]),
            };
            // The first advice ends with a dry run, whose own advice is to recover.
            let db = &migrated.outbox.db;
            let dry_run = refused.exits(4, &["recover --dry-run"]).advice().follow(db);
            dry_run.advice().follow(db).succeeds();
            migrated.insert(4);
            migrated.outbox.catch_up(&[]).succeeds();
            let delivered = assert_ordered(&migrated.outbox.records());
            let has_lost_rows = migration.starts_with("DROP TABLE");
            let expected: &[u32] = if has_lost_rows { &[1, 3, 4] } else { &[1, 2, 3, 4] };
            assert!(expected.iter().all(|number| delivered.contains(number)), "{delivered:?}");
        }
    }
}
