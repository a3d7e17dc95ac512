//! How a command ends when it does not succeed.
//!
//! An error's [`Class`] says whether trying again can help. The exit code says to a script what has
//! happened. Most errors get the usual code of their class, and a command that reports on what it
//! found chooses the code itself.

use crate::model::error::{Class, Error};

/// The documented exit codes, apart from 0.
#[derive(Clone, Copy)]
pub enum Exit {
    /// `status`, `doctor` or `verify` found problems.
    FoundProblems = 1,
    Usage = 2,
    Poison = 3,
    NeedsOperator = 4,
    /// The command was cut off, could not reach a server, or had nothing to work on.
    DidNotFinish = 5,
}

pub struct Failure {
    pub exit: Exit,
    pub error: Error,
}

impl Exit {
    pub fn because(self, error: Error) -> Failure {
        Failure { exit: self, error }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let exit = match error.class {
            Class::Usage => Exit::Usage,
            Class::Poison => Exit::Poison,
            Class::Fatal | Class::Gap | Class::Login => Exit::NeedsOperator,
            Class::Transient => Exit::DidNotFinish,
        };
        exit.because(error)
    }
}
