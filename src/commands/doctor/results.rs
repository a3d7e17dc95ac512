//! What the doctor is asked to check, and the results of its checks.

use crate::model::advice::Advice;
use crate::model::error::{Error, Result};
use crate::model::event::Delivery;
use crate::model::poison::Policy;

pub struct Options {
    pub delivery: Delivery,
    pub policy: Policy,
    pub dead_letter_topic: String,
    /// These are checked as well as the topics that the table's rows name.
    pub topics: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Level {
    Ok,
    /// The check could not be made. Another result says why.
    Skipped,
    Warning,
    Problem,
}

#[derive(Debug)]
pub struct CheckResult {
    pub check: &'static str,
    pub level: Level,
    /// What was found. Its `next` is the fix.
    pub message: Error,
}

#[derive(Debug, Default)]
pub struct CheckResults(pub Vec<CheckResult>);

impl CheckResults {
    /// Two checks can find the same problem, which is then reported once.
    pub fn add(&mut self, check: &'static str, level: Level, message: Error) {
        if !self.0.iter().any(|known| {
            known.message.cause == message.cause && known.level == level && level != Level::Skipped
        }) {
            self.0.push(CheckResult { check, level, message });
        }
    }

    pub fn problem(&mut self, check: &'static str, message: Error) {
        self.add(check, Level::Problem, message);
    }

    /// Gives the value, or adds the error as a problem.
    pub fn require<T>(&mut self, check: &'static str, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.problem(check, error)).ok()
    }

    pub fn warn(&mut self, check: &'static str, cause: impl Into<String>, fix: impl Into<Advice>) {
        self.add(check, Level::Warning, Error::fatal(cause).next(fix));
    }

    pub fn skip(&mut self, check: &'static str, why: &str) {
        self.add(check, Level::Skipped, Error::fatal(why));
    }

    /// Reports that the check has passed, unless it already has a result.
    pub fn pass(&mut self, check: &'static str, text: impl Into<String>) {
        if !self.0.iter().any(|known| known.check == check) {
            self.0.push(CheckResult { check, level: Level::Ok, message: Error::fatal(text) });
        }
    }
}
