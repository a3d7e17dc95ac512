//! What went wrong, what kind of trouble it is, and what the operator does next.

use std::fmt;

use super::advice::{Advice, Step};
pub use super::printable::Printable;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Whether trying again can help. The exit code is chosen apart from this, in `commands/exit.rs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// The command line is wrong, or a file that it names is.
    Usage,
    /// The cause may go away by itself, so `run` starts again from the slot.
    Transient,
    /// A server refused the credentials. `run` stops if they have never worked. Otherwise it tries
    /// again, because a password may be in the middle of a rotation.
    Login,
    /// One event can never be sent.
    Poison,
    /// Trying again would not help, or would break one of walpost's guarantees.
    Fatal,
    /// This is fatal, and events may be missing for a reason that Postgres's catalog will not show
    /// later. `run` therefore stores the cause in `walpost.pipelines`.
    Gap,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub class: Class,
    pub cause: String,
    /// Details, each of which is printed on a line of its own.
    pub notes: Vec<String>,
    /// What the operator should do, which is printed after "Next:".
    pub next: Option<Advice>,
}

impl Error {
    pub fn new(class: Class, cause: impl Into<String>) -> Self {
        Self { class, cause: cause.into(), notes: Vec::new(), next: None }
    }

    pub fn usage(cause: impl Into<String>) -> Self {
        Self::new(Class::Usage, cause)
    }

    pub fn transient(cause: impl Into<String>) -> Self {
        Self::new(Class::Transient, cause)
    }

    pub fn fatal(cause: impl Into<String>) -> Self {
        Self::new(Class::Fatal, cause)
    }

    #[must_use]
    pub fn into_gap(self) -> Self {
        Self { class: Class::Gap, ..self }
    }

    #[must_use]
    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.notes.push(note.into());
        self
    }

    /// Replaces the advice.
    #[must_use]
    pub fn next(mut self, next: impl Into<Advice>) -> Self {
        self.next = Some(next.into());
        self
    }

    /// Adds a step that follows the last one.
    #[must_use]
    pub fn then(self, step: impl Into<Step>) -> Self {
        Self { next: Some(self.next.unwrap_or_default().then(step)), ..self }
    }

    /// Adds another way on.
    #[must_use]
    pub fn or(self, other: impl Into<Advice>) -> Self {
        Self { next: Some(self.next.unwrap_or_default().or(other)), ..self }
    }

    /// Logs the error as a warning, with its advice, where the command goes on in spite of it.
    pub fn warn(&self) {
        let detail = Some(self.details().join(" ")).filter(|notes| !notes.is_empty());
        let next = self.next.as_ref().map(Advice::text);
        tracing::warn!(detail = detail.map(display), next = next.map(display), "{}", self.cause);
    }

    /// The notes, and after them what must be set before the advice can be followed.
    pub fn details(&self) -> Vec<String> {
        self.notes.iter().cloned().chain(self.next.iter().flat_map(Advice::notes)).collect()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", Printable(&self.cause))?;
        for note in self.details() {
            write!(f, "\n  {}", Printable(&note))?;
        }
        for (label, step) in self.next.iter().flat_map(Advice::lines) {
            write!(f, "\n  {label}: {step}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_text_cannot_add_a_line_or_an_escape_sequence() {
        let error = Error::fatal("a\nb").note("\x1b[2J").next("é");
        assert_eq!(error.to_string(), "a\\nb\n  \\u{1b}[2J\n  Next: é");
    }
}
