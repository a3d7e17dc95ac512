//! Makes users' text safe to print.

use std::fmt::{self, Write};

/// Shows control characters as escapes, so that users' text can neither forge a line nor drive a
/// terminal.
pub struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| {
            if c.is_control() { write!(f, "{}", c.escape_debug()) } else { f.write_char(c) }
        })
    }
}
