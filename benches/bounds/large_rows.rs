//! The memory that one large row takes: while it is parked and released, and in the commands that read the table.

use std::fs;

use harness::*;

use crate::memory::{megabytes, peak_of};
use crate::table::{Row, Table};

const MAX_MB: f64 = 96.0;
const BACKFILL: &str = "The backfill";
const ID: &str = "00000000-0000-4000-8000-000000000001";

/// The peak memory of each step, in MB.
type Peaks = Vec<(&'static str, f64)>;

pub fn measure(table: &mut Table) {
    add_rows(table, "an event of 1.5 and of 15 MB", [1_500_000, 15_000_000].map(park_and_release));
    add_rows(table, "a row of 50 and of 500 MB", [50_000_000, 500_000_000].map(read_the_table));
}

fn add_rows(table: &mut Table, sizes: &str, [usual, tenfold]: [Peaks; 2]) {
    for ((step, usual), (_, tenfold)) in usual.into_iter().zip(tenfold) {
        // The producer takes a record of 50 MB, so the backfill reads that row in order to send it.
        let (judged, scope) = match step {
            BACKFILL => (tenfold, ", at the larger size"),
            _ => (usual.max(tenfold), ""),
        };
        table.add(Row {
            work: &format!("{step}, with {sizes}"),
            results: [usual, tenfold].map(|peak| format!("{peak:.0} MB")),
            goal: &format!("under {MAX_MB} MB{scope}"),
            is_met: judged < MAX_MB,
        });
    }
}

fn peak_of_success(command: Walpost) -> f64 {
    let (peak, exit) = peak_of(command);
    exit.succeeds();
    peak
}

fn insert(outbox: &Outbox, id: &str, bytes: usize) {
    outbox.sql(&format!(
        "INSERT INTO outbox (event_id, topic, key, payload)
         VALUES ('{id}', $topic, 'k', ('\"' || repeat('x', {bytes} - 2) || '\"')::json)"
    ));
}

fn park_and_release(bytes: usize) -> Peaks {
    let outbox = Outbox::limited();
    let parked = |flags: &[&str]| {
        Walpost::new(&["parked"]).args(flags).args(&["--database-url", &outbox.db.url])
    };
    let insert_another = || insert(&outbox, &outbox.db.value("SELECT gen_random_uuid()"), bytes);
    let mut peaks = Peaks::new();

    let walpost = outbox.stream(PARK);
    insert(&outbox, ID, bytes);
    outbox.db.wait_for_slot();
    peaks.push(("Parking", megabytes(walpost.peak_memory())));
    walpost.terminate().succeeds();

    (0..4).for_each(|_| insert_another());
    let catch_up = || outbox.run(PARK).args(&["--until-caught-up"]);
    peaks.push(("Parking four in a row", peak_of_success(catch_up())));

    outbox.drop_slot();
    insert_another();
    peaks.push(("Parking by `recover`", peak_of_success(outbox.command("recover", PARK))));
    assert_eq!(outbox.db.value("SELECT count(*) FROM walpost.parked"), "6");

    peaks.push(("`parked show`", peak_of_success(parked(&["show", "--json", "--event-id", ID]))));
    let file = outbox.postgres.server.dir.join("replacement");
    fs::write(&file, vec![b'y'; bytes]).unwrap();
    let replace = ["replace", "--event-id", ID, "--payload-file", file.to_str().unwrap()];
    peaks.push(("`parked replace`", peak_of_success(parked(&replace))));

    outbox.kafka.set_topic(&outbox.topic, "max.message.bytes", "20000000");
    peaks.push(("Releasing six in a row", peak_of_success(catch_up())));
    assert_eq!(outbox.db.value("SELECT count(*) FROM walpost.parked"), "0");
    peaks
}

fn read_the_table(bytes: usize) -> Peaks {
    let outbox = Outbox::limited();
    let mut peaks = Peaks::new();
    // While this transaction is open the horizon stays below the row, so that `recover` has to read it.
    let older = outbox.postgres.connect("postgres");
    older.execute("BEGIN; SELECT pg_current_xact_id()");
    insert(&outbox, ID, bytes);
    outbox.catch_up(SKIP).succeeds();
    older.execute("COMMIT");
    outbox.drop_slot();

    for (step, command, flags, count) in [
        ("`recover`", "recover", &["--json"][..], "/given_up"),
        ("`verify`", "verify", &["--json", "--event-id", ID], "/counts/skipped"),
        ("`replay`", "replay", &["--json", "--all"], "/given_up"),
    ] {
        let (peak, exit) = peak_of(outbox.command(command, flags));
        assert_eq!(exit.json().pointer(count), Some(&1.into()), "{exit:?}");
        peaks.push((step, peak));
    }
    let (peak, exit) = peak_of(outbox.command("doctor", &["--sample", "1"]));
    assert!(exit.stdout.contains(ID), "{exit:?}");
    peaks.push(("`doctor --sample`", peak));

    let backfill = ["--slot", "other", "--backfill", "true", "--no-partitions"];
    let (peak, exit) = peak_of(outbox.command("init", &backfill));
    exit.exits(3, &[ID, "too large"]);
    peaks.push((BACKFILL, peak));
    peaks
}
