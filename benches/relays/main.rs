//! walpost beside Debezium, a poller and Postgres's own readers, on one table and one broker.
//!
//! The first arguments name the parts to run. The first flag and all after it go to `walpost run`.
//! `WALPOST_BENCH_ONLY` selects tools by parts of their names, separated by commas.
//! `WALPOST_BENCH_RUNS` is the number of runs.

mod backlog;
mod chart;
mod checker;
mod delay_proxy;
mod encodings;
mod goals;
mod launch;
mod link;
mod poller;
mod raw_reader;
mod results;
mod slots;
mod steady;
mod testbed;
mod tool;
mod topics;
mod usage;

use std::cell::LazyCell;

use backlog::WORKLOADS;
use link::Link;
use testbed::Testbed;
use tool::Tool;

fn main() {
    let mut words: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    if words.first().is_some_and(|word| word == poller::SUBCOMMAND) {
        return poller::run(&words[1..]);
    } else if words.first().is_some_and(|word| word == raw_reader::SUBCOMMAND) {
        return raw_reader::run(&words[1..]);
    }
    let flags =
        words.split_off(words.iter().position(|word| word.starts_with('-')).unwrap_or(words.len()));
    let parts: Vec<_> = WORKLOADS
        .iter()
        .map(|workload| workload.name)
        .chain(["encodings", "steady", "idle", "slots"])
        .collect();
    assert!(words.iter().all(|word| parts.contains(&word.as_str())), "the parts are {parts:?}");
    let wants = |part: &str| words.is_empty() || words.iter().any(|word| word == part);
    let only = std::env::var("WALPOST_BENCH_ONLY").unwrap_or_default();
    let is_named = |tool: &Tool| only.split(',').any(|word| tool.name().contains(word));
    let is_there = |tool: &Tool| !tool.is_baseline() || tool::baseline().is_some();
    let tools: Vec<_> = Tool::ALL.into_iter().filter(is_there).filter(is_named).collect();
    let runs = std::env::var("WALPOST_BENCH_RUNS").map_or(3, |runs| runs.parse().unwrap());

    println!(
        "Each figure is the median of {runs} runs, and in brackets are the least and the most."
    );
    let mut results = results::Results::default();
    let (across_veth, others): (Vec<_>, Vec<_>) =
        WORKLOADS.iter().filter(|it| wants(it.name)).partition(|it| it.link == Link::Veth);
    let testbed = LazyCell::new(|| Testbed::new(tools.clone(), runs, flags.clone(), false));
    for workload in others {
        backlog::measure(&testbed, workload, &mut results);
    }
    if wants("encodings") {
        encodings::measure(&testbed, &mut results);
    }
    if wants("steady") {
        steady::latency(&testbed, &mut results);
    }
    if wants("idle") {
        steady::idle(&testbed, &mut results);
    }
    if wants("slots") {
        slots::measure(&testbed);
    }
    drop(testbed);
    for workload in across_veth {
        let testbed = Testbed::new(tools.clone(), runs, flags.clone(), true);
        backlog::measure(&testbed, workload, &mut results);
    }
    goals::print(&results);
    if words.is_empty() && only.is_empty() && tool::baseline().is_none() {
        chart::draw(&results);
    }
}
