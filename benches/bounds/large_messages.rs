//! Messages that are too large to be sent, with the pipeline's prefix and with another.

use harness::*;

use crate::memory;
use crate::table::{Row, Table};

const FLAGS: [&str; 4] = ["--messages", "shop", "--on-poison", "skip"];

pub fn measure(table: &mut Table) {
    let megabytes = [50, 500].map(peak_memory);
    table.add(Row {
        work: "skipping a message of 50 and of 500 MB, and passing over one with another prefix",
        results: megabytes.map(|peak| format!("{peak:.0} MB")),
        goal: "under 64 MB",
        is_met: megabytes.iter().all(|&peak| peak < 64.0),
    });
}

fn peak_memory(megabytes: u32) -> f64 {
    let outbox = Outbox::bare();
    outbox.init(&FLAGS[..2]).succeeds();
    let (walpost, large) = (outbox.stream(&FLAGS), format!("repeat('x', {megabytes} * 1000000)"));
    outbox.sql(&format!("SELECT pg_logical_emit_message(true, 'other', {large})"));
    outbox.sql(&format!("SELECT walpost.emit($topic, 'large', {large})"));
    outbox.sql("SELECT walpost.emit($topic, 'k', '1')");
    outbox.db.wait_for_slot();
    outbox.assert_delivered(AT_LEAST_ONCE, 1);
    memory::megabytes(walpost.peak_memory())
}
