//! Turns the outbox table's rows into events. No I/O.

mod binding;
mod capture;
mod headers;
mod layout;
mod mapping;
mod stored;
mod table;

pub use capture::{Capture, Row};
pub use layout::{HeaderColumn, Layout, Source, Template, is_legal_topic};
pub use stored::StoredRows;
pub use table::{Lineage, Table, TableColumn};

#[cfg(test)]
mod tests;
