//! Breaks real servers under load, and then checks every event.
//!
//! The same rows and messages feed a pipeline in each delivery mode, so that both meet the same faults. Both
//! park what their topics refuse, and an operator releases it. With an odd seed, the rows are also
//! in the outboxes of tenants that come and go, and each payload is checked against a registered schema.

mod checker;
mod event;
mod faults;
mod logins;
mod operator;
mod pipeline;
mod servers;
mod writers;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use harness::*;

use crate::checker::{Findings, TestDecodingSlot};
use crate::faults::Fault;
use crate::logins::Logins;
use crate::operator::Operator;
use crate::pipeline::{Pipeline, wait_for_slots};
use crate::servers::Servers;
use crate::writers::Writers;

/// After this many faults, the writers pause until the slots have caught up. Otherwise most events
/// would be delivered after the last fault.
const FAULTS_IN_A_ROW: usize = 6;

/// The soak runs until it has reached all of these amounts, and has injected each kind of fault.
pub struct Settings {
    pub seed: u64,
    pub faults: usize,
    pub events: u64,
    pub time: Duration,
}

pub fn run(settings: &Settings) {
    println!("seed {}", settings.seed);
    let has_tenants = settings.seed % 2 == 1;
    let servers = Servers::start(has_tenants);
    let Servers { kafka, postgres, .. } = &servers;
    let mut logins = Logins::create(&postgres.connect("postgres"), kafka);
    if has_tenants {
        postgres
            .connect("postgres")
            .execute("CREATE PUBLICATION walpost FOR ALL TABLES WITH (publish = 'insert')");
    }
    let mut pipelines = MODES.map(|mode| Pipeline::start(mode, has_tenants, &servers, &logins));
    let commit_order = TestDecodingSlot::new(postgres);
    let writers = Writers::start(postgres, settings.seed, has_tenants);
    let operators = pipelines.each_ref().map(|pipeline| {
        Operator::start(postgres.url("postgres", "postgres"), pipeline.slot.clone(), settings.seed)
    });

    let (mut random, began) = (fastrand::Rng::with_seed(settings.seed), Instant::now());
    let weights = Fault::weights(&servers);
    let mut remaining: Vec<_> = weights.iter().map(|&(fault, _)| fault).collect();
    let mut injected = BTreeMap::<Fault, usize>::new();
    while injected.len() < weights.len()
        || injected.values().sum::<usize>() < settings.faults
        || writers.events.load(Ordering::Relaxed) < settings.events
        || began.elapsed() < settings.time
    {
        if remaining.is_empty() {
            remaining.extend(weights.iter().flat_map(|&(fault, weight)| vec![fault; weight]));
            println!("{} s: {:?} events, {injected:?}", began.elapsed().as_secs(), writers.events);
        }
        assert!(operators.iter().all(Operator::is_running), "an operator's command has failed");
        let fault = remaining.swap_remove(random.usize(..remaining.len()));
        if !fault.inject(&mut pipelines, &servers, &writers, &mut logins, &mut random) {
            remaining.push(fault);
            continue;
        }
        *injected.entry(fault).or_default() += 1;
        if remaining.len() % FAULTS_IN_A_ROW == 0 {
            writers.pause_for(|| wait_for_slots(&mut pipelines, &postgres.connect("postgres")));
        }
    }
    writers.stop();

    let db = postgres.connect("postgres");
    wait_for_slots(&mut pipelines, &db);
    db.wait_until("NOT EXISTS (SELECT FROM walpost.parked)");
    operators.into_iter().for_each(Operator::stop);
    faults::wait_until_in_sync(kafka);
    let expected = commit_order.read(postgres);
    let findings = pipelines.each_ref().map(|pipeline| expected.compare(kafka, pipeline, &db));
    report(&mut pipelines, &findings, &injected, began.elapsed());
    let has_dropped_a_tenant = db.value("SELECT is_called FROM tenant_drops") == "t";
    assert_eq!(has_dropped_a_tenant, has_tenants);
    for (pipeline, found) in pipelines.iter().zip(findings) {
        assert!(found.events >= settings.events, "{found:?}");
        assert!(found.skipped + found.dead_lettered + found.replaced > 0, "{found:?}");
        assert_eq!((found.lost, found.out_of_order, found.unknown), (0, 0, 0), "{found:?}");
        assert!(pipeline.mode == AT_LEAST_ONCE || found.duplicates == 0, "{found:?}");
    }
}

fn report(
    pipelines: &mut [Pipeline; 2],
    findings: &[Findings; 2],
    faults: &BTreeMap<Fault, usize>,
    took: Duration,
) {
    println!("\n{} s\n\n| | {} | {} |\n|---|---|---|", took.as_secs(), MODES[0][1], MODES[1][1]);
    let row = |name: &str, [left, right]: [u64; 2]| println!("| {name} | {left} | {right} |");
    row("events", findings.map(|found| found.events));
    row("lost", findings.map(|found| found.lost));
    row("out of order", findings.map(|found| found.out_of_order));
    row("duplicates", findings.map(|found| found.duplicates));
    row("poison, skipped", findings.map(|found| found.skipped));
    row("poison, dead-lettered", findings.map(|found| found.dead_lettered));
    row("poison, replaced", findings.map(|found| found.replaced));
    row("faults", [faults.values().sum::<usize>() as u64; 2]);
    for (fault, &count) in faults {
        row(&format!("{fault:?}"), [count as u64; 2]);
    }
    pipelines.iter_mut().for_each(|pipeline| pipeline.takeovers.sort());
    for (name, share) in [("median", 0.5), ("longest", 1.0)] {
        let millis = pipelines.each_ref().map(|Pipeline { takeovers, .. }| {
            let index = (takeovers.len().saturating_sub(1) as f64 * share) as usize;
            takeovers.get(index).map_or(0, |took| took.as_millis() as u64)
        });
        row(&format!("takeover, {name} ms"), millis);
    }
}
