//! What the runs have measured.

use std::collections::BTreeMap;

use crate::tool::Tool;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Figure {
    /// Thousands of events a second.
    Rate,
    /// These three are microseconds for an event.
    Cpu,
    PostgresCpu,
    BrokerCpu,
    /// MB.
    Memory,
    /// These two are milliseconds.
    LatencyP50,
    LatencyP99,
    /// Per cent of a core.
    Idle,
}

/// The values of all runs, by workload name, tool and figure.
#[derive(Default)]
pub struct Results(BTreeMap<(&'static str, Tool, Figure), Vec<f64>>);

impl Results {
    pub fn add(&mut self, workload: &'static str, tool: Tool, figures: &[(Figure, f64)]) {
        eprintln!("{workload}, {}: {figures:.1?}", tool.name());
        for &(figure, value) in figures {
            let runs = self.0.entry((workload, tool, figure)).or_default();
            runs.push(value);
            runs.sort_by(f64::total_cmp);
        }
    }

    pub fn median(&self, workload: &'static str, tool: Tool, figure: Figure) -> Option<f64> {
        self.0.get(&(workload, tool, figure)).map(|runs| runs[runs.len() / 2])
    }

    /// Prints a table with a row for each tool that has a value. A column is a heading, a workload
    /// and a figure.
    pub fn print(&self, title: &str, columns: &[(&str, &'static str, Figure)]) {
        let headings: Vec<_> = columns.iter().map(|column| column.0).collect();
        println!("\n| {title} | {} |\n|---|{}", headings.join(" | "), "---|".repeat(columns.len()));
        for tool in Tool::ALL {
            let cell = |&(_, workload, figure): &(_, _, _)| {
                self.0.get(&(workload, tool, figure)).map(|runs| median_and_range(runs))
            };
            let cells: Vec<_> = columns.iter().map(cell).map(Option::unwrap_or_default).collect();
            if cells.iter().any(|cell| !cell.is_empty()) {
                println!("| {} | {} |", tool.name(), cells.join(" | "));
            }
        }
    }
}

/// `runs` must be sorted.
fn median_and_range(runs: &[f64]) -> String {
    let [least, median, most] = [0, runs.len() / 2, runs.len() - 1].map(|index| runs[index]);
    let digits = if median >= 20.0 {
        0
    } else if median >= 1.0 {
        1
    } else {
        2
    };
    format!("{median:.digits$} ({least:.digits$}–{most:.digits$})")
}
