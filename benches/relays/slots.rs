//! What it would save, and cost, to split one table over two slots by a row filter on its key.

use std::time::Instant;

use crate::backlog::{self, TEN_ROWS, Workload};
use crate::launch::{self, RunSettings, RunningTool};
use crate::link::Link;
use crate::results::{Figure, Results};
use crate::testbed::Testbed;
use crate::tool::Tool;
use crate::{checker, usage};

const WORKLOAD: Workload = TEN_ROWS;
const ONE: &str = "one slot";
const TWO: &str = "two slots";

pub fn measure(testbed: &Testbed) {
    // A remainder of a negative hash is negative, and the hash of NULL is NULL: either would lose rows.
    for half in 0..2 {
        testbed.db.execute(&format!(
            "CREATE PUBLICATION half_{half} FOR TABLE outbox WHERE (hashtext(coalesce(key, '')) & 1 = {half}) WITH (publish = 'insert')"
        ));
    }
    let (end, mut results) = (backlog::fill(testbed, &WORKLOAD), Results::default());
    for _ in 0..testbed.runs {
        for (name, publications) in [(ONE, &["walpost"][..]), (TWO, &["half_0", "half_1"])] {
            results.add(name, Tool::AtLeastOnce, &drain(testbed, publications, &end));
        }
    }
    testbed.drop_slot("backlog");
    let columns = [
        ("One slot, thousands a second", ONE, Figure::Rate),
        ("CPU in Postgres, µs", ONE, Figure::PostgresCpu),
        ("Two slots, thousands a second", TWO, Figure::Rate),
        ("CPU in Postgres, µs", TWO, Figure::PostgresCpu),
    ];
    results.print("One table", &columns);
}

/// Runs one walpost for each publication at the same time, on a slot with the publication's name.
fn drain(testbed: &Testbed, publications: &[&str], end: &str) -> [(Figure, f64); 2] {
    let (topics, brokers) = (testbed.create_topics(1), testbed.kafka.brokers());
    let settings = |name| RunSettings {
        slot: name,
        publication: name,
        link: Link::Loopback,
        brokers: &brokers,
        prefix: &topics.prefix,
        end: Some(end),
        flags: &[],
    };
    for name in publications {
        testbed
            .db
            .execute(&format!("SELECT pg_copy_logical_replication_slot('backlog', '{name}')"));
        launch::prepare(Tool::AtLeastOnce, testbed, &settings(name));
    }
    let (postgres, began) = (usage::cpu_of_postgres(testbed), Instant::now());
    let mut running_tools: Vec<_> = publications
        .iter()
        .map(|name| launch::start(Tool::AtLeastOnce, testbed, &settings(name)))
        .collect();
    for running in &mut running_tools {
        let pid = running.pid();
        if let RunningTool::Process(child) = running {
            backlog::wait_for_exit(child, pid);
        }
    }
    let (seconds, events) = (began.elapsed().as_secs_f64(), f64::from(WORKLOAD.events));
    let postgres = usage::cpu_of_postgres(testbed) - postgres;
    checker::check(&testbed.kafka, &topics, WORKLOAD.events, |_| {});
    publications.iter().for_each(|name| testbed.drop_slot(name));
    testbed.delete_topics(topics);
    [(Figure::Rate, events / seconds / 1e3), (Figure::PostgresCpu, postgres * 1e6 / events)]
}
