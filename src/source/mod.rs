//! Turns the outbox table's rows into events. No I/O.

mod binding;
mod capture;
mod envelope;
mod headers;
mod layout;
mod layout_column;
mod lineage;
mod mapping;
mod order_columns;
pub mod pgoutput;
mod stored;
mod template;
mod value;

pub use capture::{Capture, Row};
pub use layout::{HeaderColumn, Layout};
pub use layout_column::LayoutColumn;
pub use lineage::{Lineage, Lookalike, Switch, Transaction};
pub use order_columns::{OrderColumns, XMIN_AGE};
pub use stored::{Handle, StoredRows};
pub use template::{Template, is_legal_topic};
pub use value::{Format, Spelling};

#[cfg(test)]
mod tests;
