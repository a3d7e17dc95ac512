//! Compares the results with the goals. A goal is left out if its parts of the benchmark were not
//! run.

use crate::backlog::{LARGE, ONE_ROW, SMALL, TEN_ROWS, WORKLOADS};
use crate::encodings::{AVRO, PLAIN, PROTOBUF};
use crate::results::{Figure, Results};
use crate::steady::{IDLE, SLOW};
use crate::tool::Tool::{self, AtLeastOnce, DebeziumTuned, DecodingOnly, ExactlyOnce, Recvlogical};

enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

use Bound::{AtLeast, AtMost};

pub fn print(results: &Results) {
    println!("\n| Goal | Bound | Measured | |\n|---|---|---|---|");
    let print_goal = |goal: &str, bound, value: Option<f64>| {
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
    let ours = |workload, figure| results.median(workload, AtLeastOnce, figure);
    let against = |workload, other: Tool, figure| {
        Some(ours(workload, figure)? / results.median(workload, other, figure)?)
    };
    for (workload, times) in [(TEN_ROWS, 4.0), (ONE_ROW, 3.0)] {
        let (name, title) = (workload.name, workload.title);
        print_goal(
            &format!("{title}: rate, to tuned Debezium's"),
            AtLeast(times),
            against(name, DebeziumTuned, Figure::Rate),
        );
        print_goal(
            "rate, to pg_recvlogical's",
            AtLeast(1.5),
            against(name, Recvlogical, Figure::Rate),
        );
        print_goal(
            "rate, to that of decoding alone",
            AtLeast(0.6),
            against(name, DecodingOnly, Figure::Rate),
        );
        print_goal(
            "exactly-once's rate, to at-least-once's",
            AtLeast(0.85),
            against(name, ExactlyOnce, Figure::Rate).map(f64::recip),
        );
        print_goal(
            "CPU for an event, to tuned Debezium's",
            AtMost(0.125),
            against(name, DebeziumTuned, Figure::Cpu),
        );
        print_goal(
            "peak memory, to tuned Debezium's",
            AtMost(0.1),
            against(name, DebeziumTuned, Figure::Memory),
        );
    }
    let peaks = WORKLOADS.iter().flat_map(|workload| {
        [AtLeastOnce, ExactlyOnce].map(|mode| results.median(workload.name, mode, Figure::Memory))
    });
    print_goal(
        "Peak memory in any backlog and either mode, MB",
        AtMost(64.0),
        peaks.flatten().reduce(f64::max),
    );
    print_goal(
        "Latency at 200 a second: p50, to tuned Debezium's",
        AtMost(0.5),
        against(SLOW, DebeziumTuned, Figure::LatencyP50),
    );
    print_goal(
        "p99, to tuned Debezium's",
        AtMost(0.5),
        against(SLOW, DebeziumTuned, Figure::LatencyP99),
    );
    for format in [AVRO, PROTOBUF] {
        let share = ours(format, Figure::Rate).zip(ours(PLAIN, Figure::Rate));
        print_goal(
            &format!("{format}: rate, to that of plain JSON"),
            AtLeast(0.7),
            share.map(|(own, plain)| own / plain),
        );
        print_goal("peak memory, MB", AtMost(64.0), ours(format, Figure::Memory));
    }
    print_goal("Idle, per cent of a core", AtMost(0.5), ours(IDLE, Figure::Idle));
    let grown = |figure| Some(ours(LARGE.name, figure)? / ours(SMALL.name, figure)?);
    print_goal(
        "Ten times the backlog: time",
        AtMost(11.0),
        grown(Figure::Rate).map(|ratio| 10.0 / ratio),
    );
    print_goal("memory", AtMost(1.1), grown(Figure::Memory));
}
