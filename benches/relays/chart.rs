//! Draws the README's chart.

use std::fmt::Write;

use crate::backlog::TEN_ROWS;
use crate::results::{Figure, Results};
use crate::steady::SLOW;
use crate::tool::Tool;

const PANELS: [(&str, &str, Figure); 4] = [
    ("Backlog, thousand events/s", TEN_ROWS.name, Figure::Rate),
    ("CPU for an event, µs", TEN_ROWS.name, Figure::Cpu),
    ("Peak memory, MB", TEN_ROWS.name, Figure::Memory),
    ("p99 at 200/s, ms", SLOW, Figure::LatencyP99),
];
const NAMES_WIDTH: usize = 160;
const PANEL_WIDTH: usize = 185;
const LONGEST_BAR: f64 = 130.0;
const ROW_HEIGHT: usize = 26;

pub fn draw(results: &Results) {
    let relays: Vec<_> =
        Tool::ALL.into_iter().filter(|tool| tool.reaches_kafka() && !tool.is_baseline()).collect();
    let (width, height) =
        (NAMES_WIDTH + PANELS.len() * PANEL_WIDTH, (relays.len() + 2) * ROW_HEIGHT);
    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" font-family=\"sans-serif\" font-size=\"12\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n"
    );
    let text = |x: f64, row: usize, words: &str| {
        format!("<text x=\"{x:.0}\" y=\"{}\">{words}</text>\n", (row + 1) * ROW_HEIGHT)
    };
    for (row, relay) in relays.iter().enumerate() {
        svg += &text(10.0, row + 1, relay.name());
    }
    for (index, (title, workload, figure)) in PANELS.into_iter().enumerate() {
        let left = (NAMES_WIDTH + index * PANEL_WIDTH) as f64;
        let values: Vec<_> =
            relays.iter().map(|&relay| results.median(workload, relay, figure).unwrap()).collect();
        let most = values.iter().copied().fold(0.0, f64::max);
        svg += &text(left, 0, title);
        for (row, (relay, value)) in relays.iter().zip(values).enumerate() {
            let (length, top) =
                ((value / most * LONGEST_BAR).max(1.0), (row + 2) * ROW_HEIGHT - 13);
            let colour = if relay.is_walpost() { "#1f6feb" } else { "#9aa4af" };
            writeln!(svg, "<rect x=\"{left}\" y=\"{top}\" width=\"{length:.0}\" height=\"17\" fill=\"{colour}\"/>").unwrap();
            svg += &text(
                left + length + 5.0,
                row + 1,
                &format!("{value:.0$}", usize::from(value < 20.0)),
            );
        }
    }
    std::fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/benchmark.svg"), svg + "</svg>\n")
        .unwrap();
}
