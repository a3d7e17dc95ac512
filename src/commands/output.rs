//! Prints a command's result.

use std::io::{self, Write};

use crate::model::error::{Error, Result};

pub(super) fn print(text: &str) -> Result<()> {
    writeln!(io::stdout(), "{}", text.trim_end()).map_err(failed)
}

pub(super) fn failed(error: io::Error) -> Error {
    Error::transient(error.to_string())
}
