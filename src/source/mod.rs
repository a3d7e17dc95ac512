//! Turns the outbox table's rows into events. No I/O.

mod binding;
mod capture;
mod clues;
mod envelope;
mod headers;
mod layout;
mod lineage;
mod mapping;
pub mod pgoutput;
mod stored;
mod template;
mod value;

pub use capture::{Capture, Row};
pub use clues::{OrderColumns, XMIN_AGE};
pub use layout::{HeaderColumn, Layout, Source};
pub use lineage::{Lineage, Lookalike, Switch, Transaction};
pub use stored::{Handle, StoredRows};
pub use template::{Template, is_legal_topic};
pub use value::{Format, Spelling};

#[cfg(test)]
mod tests;
