//! What the runs have measured.

use std::collections::BTreeMap;

use crate::contender::Contender;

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
    Median,
    Tail,
    /// Per cent of a core.
    Idle,
}

/// By the name of the work.
#[derive(Default)]
pub struct Results(BTreeMap<(&'static str, Contender, Figure), Vec<f64>>);

impl Results {
    pub fn add(&mut self, work: &'static str, contender: Contender, figures: &[(Figure, f64)]) {
        eprintln!("{work}, {}: {figures:.1?}", contender.name());
        for &(figure, value) in figures {
            let runs = self.0.entry((work, contender, figure)).or_default();
            runs.push(value);
            runs.sort_by(f64::total_cmp);
        }
    }

    pub fn median(&self, work: &'static str, contender: Contender, figure: Figure) -> Option<f64> {
        self.0.get(&(work, contender, figure)).map(|runs| runs[runs.len() / 2])
    }

    /// A row for each contender that has any of the columns, which are a heading, a work and a figure.
    pub fn print(&self, title: &str, columns: &[(&str, &'static str, Figure)]) {
        let headings: Vec<_> = columns.iter().map(|column| column.0).collect();
        println!("\n| {title} | {} |\n|---|{}", headings.join(" | "), "---|".repeat(columns.len()));
        for contender in Contender::ALL {
            let cell = |&(_, work, figure): &(_, _, _)| {
                self.0.get(&(work, contender, figure)).map(|runs| spread(runs))
            };
            let cells: Vec<_> = columns.iter().map(cell).map(Option::unwrap_or_default).collect();
            if cells.iter().any(|cell| !cell.is_empty()) {
                println!("| {} | {} |", contender.name(), cells.join(" | "));
            }
        }
    }
}

/// Of sorted runs.
fn spread(runs: &[f64]) -> String {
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
