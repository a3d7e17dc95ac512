//! Why a JSON value cannot be encoded exactly, and where in the value the fault is.

use std::fmt;

use crate::source::json::{Json, JsonType, LoneSurrogate};

/// How many characters of a name, and how many steps of a path, a message shows.
const LONGEST_NAME: usize = 64;
const MOST_STEPS: usize = 20;

pub(super) type Fit<T = ()> = Result<T, Misfit>;

/// It names members but never repeats a value, because payloads may be private.
#[derive(Debug)]
pub struct Misfit {
    /// From the member at fault outwards.
    steps: Vec<String>,
    problem: String,
}

impl Misfit {
    /// `problem` continues a sentence whose subject is the member, as in "is missing".
    pub(super) fn new(problem: impl Into<String>) -> Self {
        Self { steps: Vec::new(), problem: problem.into() }
    }

    pub(super) fn wrong_type(found: Json<'_>, wanted: &str) -> Self {
        Self::new(format!("is {}, where the schema takes {wanted}", found.json_type()))
    }

    pub(super) fn unknown_member(name: &str) -> Self {
        Self::new("is not in the schema").in_member(name)
    }

    pub(super) fn repeated_member(name: &str) -> Self {
        Self::new("is given twice").in_member(name)
    }

    #[must_use]
    pub(super) fn in_member(mut self, name: &str) -> Self {
        let shown: String = name.chars().take(LONGEST_NAME).collect();
        let is_plain = !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
        self.steps.push(if is_plain { format!(".{shown}") } else { format!("[{shown:?}]") });
        self
    }

    #[must_use]
    pub(super) fn in_item(mut self, index: usize) -> Self {
        self.steps.push(format!("[{index}]"));
        self
    }

    /// How far inside the value the fault is.
    pub(super) fn depth(&self) -> usize {
        self.steps.len()
    }
}

pub(super) fn expect_type(found: Json<'_>, json_type: JsonType) -> Fit {
    match found.json_type() == json_type {
        true => Ok(()),
        false => Err(Misfit::wrong_type(found, &json_type.to_string())),
    }
}

impl From<LoneSurrogate> for Misfit {
    fn from(_: LoneSurrogate) -> Self {
        Self::new("has half of a surrogate pair")
    }
}

impl From<serde_json::Error> for Misfit {
    fn from(error: serde_json::Error) -> Self {
        Self::new(format!("is not JSON: {error}"))
    }
}

impl fmt::Display for Misfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path: String = self.steps.iter().rev().take(MOST_STEPS).map(String::as_str).collect();
        let rest = if self.steps.len() > MOST_STEPS { "…" } else { "" };
        write!(f, "${path}{rest} {}", self.problem)
    }
}
