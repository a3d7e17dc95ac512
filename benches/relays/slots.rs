//! What it would save, and cost, to split one table over two slots by a row filter on its key.

use std::time::Instant;

use crate::arena::Arena;
use crate::backlog::{self, TEN_ROWS, Work};
use crate::contender::Contender;
use crate::figures::{Figure, Results};
use crate::launch::{self, Course, Entrant};
use crate::{checker, usage};

const WORK: Work = TEN_ROWS;
const ONE: &str = "one slot";
const TWO: &str = "two slots";

pub fn measure(arena: &Arena) {
    // A remainder of a negative hash is negative, and the hash of NULL is NULL: either would lose rows.
    for half in 0..2 {
        arena.db.execute(&format!(
            "CREATE PUBLICATION half_{half} FOR TABLE outbox WHERE (hashtext(coalesce(key, '')) & 1 = {half}) WITH (publish = 'insert')"
        ));
    }
    let (end, mut results) = (backlog::fill(arena, &WORK), Results::default());
    for _ in 0..arena.runs {
        for (name, publications) in [(ONE, &["walpost"][..]), (TWO, &["half_0", "half_1"])] {
            results.add(name, Contender::AtLeastOnce, &drain(arena, publications, &end));
        }
    }
    arena.drop_slot("backlog");
    let columns = [
        ("One slot, thousands a second", ONE, Figure::Rate),
        ("CPU in Postgres, µs", ONE, Figure::PostgresCpu),
        ("Two slots, thousands a second", TWO, Figure::Rate),
        ("CPU in Postgres, µs", TWO, Figure::PostgresCpu),
    ];
    results.print("One table", &columns);
}

/// All at once, each on a slot with its publication's name.
fn drain(arena: &Arena, publications: &[&str], end: &str) -> [(Figure, f64); 2] {
    let (topics, brokers) = (arena.create_topics(1), arena.kafka.brokers());
    let course = |name| Course {
        slot: name,
        publication: name,
        brokers: &brokers,
        prefix: &topics.prefix,
        end: Some(end),
    };
    for name in publications {
        arena.db.execute(&format!("SELECT pg_copy_logical_replication_slot('backlog', '{name}')"));
        launch::prepare(Contender::AtLeastOnce, arena, &course(name));
    }
    let (postgres, began) = (usage::cpu_of_postgres(arena), Instant::now());
    let mut entrants: Vec<_> = publications
        .iter()
        .map(|name| launch::start(Contender::AtLeastOnce, arena, &course(name)))
        .collect();
    for entrant in &mut entrants {
        let pid = entrant.pid();
        if let Entrant::Process(child) = entrant {
            backlog::wait_for_exit(child, pid);
        }
    }
    let (seconds, events) = (began.elapsed().as_secs_f64(), f64::from(WORK.events));
    let postgres = usage::cpu_of_postgres(arena) - postgres;
    checker::check(&arena.kafka, &topics, WORK.events, |_| {});
    publications.iter().for_each(|name| arena.drop_slot(name));
    arena.delete_topics(topics);
    [(Figure::Rate, events / seconds / 1e3), (Figure::PostgresCpu, postgres * 1e6 / events)]
}
