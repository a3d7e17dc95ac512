//! walpost beside Debezium, a poller and Postgres's own readers, on one table and one broker.
//!
//! Words name the parts to run, and from the first flag on all goes to `walpost run`.
//! `WALPOST_BENCH_ONLY` has words of the contenders' names, and `WALPOST_BENCH_RUNS` the number of runs.

mod arena;
mod backlog;
mod chart;
mod checker;
mod contender;
mod distance;
mod figures;
mod goals;
mod launch;
mod poller;
mod slots;
mod steady;
mod topics;
mod usage;

use arena::Arena;
use backlog::WORKLOADS;
use contender::Contender;

fn main() {
    let mut words: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    if words.first().is_some_and(|word| word == poller::ROLE) {
        return poller::run(&words[1..]);
    }
    let flags =
        words.split_off(words.iter().position(|word| word.starts_with('-')).unwrap_or(words.len()));
    let parts: Vec<_> =
        WORKLOADS.iter().map(|work| work.name).chain(["steady", "idle", "slots"]).collect();
    assert!(words.iter().all(|word| parts.contains(&word.as_str())), "the parts are {parts:?}");
    let wants = |part: &str| words.is_empty() || words.iter().any(|word| word == part);
    let only = std::env::var("WALPOST_BENCH_ONLY").unwrap_or_default();
    let is_named =
        |contender: &Contender| only.split(',').any(|word| contender.name().contains(word));
    let is_there =
        |contender: &Contender| !contender.is_baseline() || contender::baseline().is_some();
    let contenders = Contender::ALL.into_iter().filter(is_there).filter(is_named).collect();
    let runs = std::env::var("WALPOST_BENCH_RUNS").map_or(3, |runs| runs.parse().unwrap());

    let arena = Arena::new(contenders, runs, flags);
    println!(
        "Each figure is the median of {runs} runs, and in brackets are the least and the most."
    );
    let mut results = figures::Results::default();
    for work in WORKLOADS.iter().filter(|work| wants(work.name)) {
        backlog::measure(&arena, work, &mut results);
    }
    if wants("steady") {
        steady::latency(&arena, &mut results);
    }
    if wants("idle") {
        steady::idle(&arena, &mut results);
    }
    if wants("slots") {
        slots::measure(&arena);
    }
    goals::print(&results);
    if words.is_empty() && only.is_empty() && contender::baseline().is_none() {
        chart::draw(&results);
    }
}
