//! The values that every other module speaks in: positions, events, defects, names and errors.

pub mod advice;
pub mod column_type;
pub mod encoding;
pub mod error;
pub mod event;
pub mod header;
pub mod health;
pub mod name;
pub mod pipeline;
pub mod poison;
mod printable;
#[cfg(test)]
pub mod property_test;
pub mod table;
pub mod table_pattern;
pub mod text_file;
pub mod time;
