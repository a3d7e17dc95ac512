//! Compares the results with the goals. A goal is left out if its parts of the benchmark were not
//! run.

use crate::backlog::{DELAYED, LARGE, MESSAGES, SMALL, TEN_ROWS, UNIX, VETH, WORKLOADS, Workload};
use crate::encodings::{AVRO, PLAIN, PROTOBUF};
use crate::results::{Figure, Results};
use crate::steady::{FAST, IDLE, SLOW};
use crate::tool::Tool::{self, AtLeastOnce, DebeziumTuned, ExactlyOnce, RawReader};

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
    let ratio = |[one, other]: [Option<f64>; 2]| Some(one? / other?);
    for Workload { name, title, .. } in [TEN_ROWS, UNIX, VETH, DELAYED] {
        print_goal(
            &format!("{title}: rate, to the raw reader's"),
            AtLeast(0.85),
            against(name, RawReader, Figure::Rate),
        );
    }
    print_goal(
        "Across a veth pair: rate, to tuned Debezium's",
        AtLeast(3.0),
        against(VETH.name, DebeziumTuned, Figure::Rate),
    );
    print_goal(
        "Messages' rate, to tuned Debezium's on a table",
        AtLeast(4.0),
        ratio([
            ours(MESSAGES.name, Figure::Rate),
            results.median(TEN_ROWS.name, DebeziumTuned, Figure::Rate),
        ]),
    );
    print_goal(
        "CPU for an event, to tuned Debezium's",
        AtMost(0.125),
        against(TEN_ROWS.name, DebeziumTuned, Figure::Cpu),
    );
    for pace in [SLOW, FAST] {
        for (name, figure) in [("p50", Figure::LatencyP50), ("p99", Figure::LatencyP99)] {
            print_goal(
                &format!("{pace}: {name}, to tuned Debezium's"),
                AtMost(0.5),
                against(pace, DebeziumTuned, figure),
            );
        }
    }
    for Workload { name, title, .. } in WORKLOADS {
        print_goal(
            &format!("{title}: exactly-once's rate, to at-least-once's"),
            AtLeast(0.85),
            against(name, ExactlyOnce, Figure::Rate).map(f64::recip),
        );
    }
    print_goal(
        &format!("{SLOW}: exactly-once's p99, to at-least-once's"),
        AtMost(4.0),
        against(SLOW, ExactlyOnce, Figure::LatencyP99).map(f64::recip),
    );
    let peaks = WORKLOADS.iter().flat_map(|workload| {
        [AtLeastOnce, ExactlyOnce].map(|mode| results.median(workload.name, mode, Figure::Memory))
    });
    print_goal(
        "Peak memory in any backlog and either mode, MB",
        AtMost(64.0),
        peaks.flatten().reduce(f64::max),
    );
    for format in [AVRO, PROTOBUF] {
        print_goal(
            &format!("{format}: rate, to that of plain JSON"),
            AtLeast(0.7),
            ratio([format, PLAIN].map(|name| ours(name, Figure::Rate))),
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
