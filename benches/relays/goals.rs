//! Holds the results against the goals. One that a part of the run cannot judge is left out.

use crate::backlog::{LARGE, ONE_ROW, SMALL, TEN_ROWS, WORKLOADS};
use crate::contender::Contender::{self, AtLeastOnce, ExactlyOnce, Limit, Recvlogical, Tuned};
use crate::figures::{Figure, Results};
use crate::steady::{IDLE, SLOW};

enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

use Bound::{AtLeast, AtMost};

pub fn print(results: &Results) {
    println!("\n| Goal | Bound | Measured | |\n|---|---|---|---|");
    let judge = |goal: &str, bound, value: Option<f64>| {
        let Some(value) = value else { return };
        let (words, is_met) = match bound {
            AtLeast(least) => (format!("at least {least}"), value >= least),
            AtMost(most) => (format!("at most {most}"), value <= most),
        };
        println!(
            "| {goal} | {words} | {value:.2} | {} |",
            if is_met { "met" } else { "**missed**" }
        );
    };
    let ours = |work, figure| results.median(work, AtLeastOnce, figure);
    let against = |work, other: Contender, figure| {
        Some(ours(work, figure)? / results.median(work, other, figure)?)
    };
    for (work, times) in [(TEN_ROWS, 4.0), (ONE_ROW, 3.0)] {
        let (name, title) = (work.name, work.title);
        judge(
            &format!("{title}: rate, to tuned Debezium's"),
            AtLeast(times),
            against(name, Tuned, Figure::Rate),
        );
        judge("rate, to pg_recvlogical's", AtLeast(1.5), against(name, Recvlogical, Figure::Rate));
        judge("rate, to that of decoding alone", AtLeast(0.6), against(name, Limit, Figure::Rate));
        judge(
            "exactly-once's rate, to at-least-once's",
            AtLeast(0.85),
            against(name, ExactlyOnce, Figure::Rate).map(f64::recip),
        );
        judge(
            "CPU for an event, to tuned Debezium's",
            AtMost(0.125),
            against(name, Tuned, Figure::Cpu),
        );
        judge(
            "peak memory, to tuned Debezium's",
            AtMost(0.1),
            against(name, Tuned, Figure::Memory),
        );
    }
    let peaks = WORKLOADS.iter().flat_map(|work| {
        [AtLeastOnce, ExactlyOnce].map(|mode| results.median(work.name, mode, Figure::Memory))
    });
    judge(
        "Peak memory in any backlog and either mode, MB",
        AtMost(64.0),
        peaks.flatten().reduce(f64::max),
    );
    judge(
        "Latency at 200 a second: p50, to tuned Debezium's",
        AtMost(0.5),
        against(SLOW, Tuned, Figure::Median),
    );
    judge("p99, to tuned Debezium's", AtMost(0.5), against(SLOW, Tuned, Figure::Tail));
    judge("Idle, per cent of a core", AtMost(0.5), ours(IDLE, Figure::Idle));
    let grown = |figure| Some(ours(LARGE.name, figure)? / ours(SMALL.name, figure)?);
    judge(
        "Ten times the backlog: time",
        AtMost(11.0),
        grown(Figure::Rate).map(|ratio| 10.0 / ratio),
    );
    judge("memory", AtMost(1.1), grown(Figure::Memory));
}
