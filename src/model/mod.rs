//! The values that every other module speaks in: positions, events, defects, names and errors.

pub mod column_type;
pub mod error;
pub mod event;
pub mod name;
pub mod parking;
pub mod poison;
pub mod table;
pub mod text_file;
pub mod time;
