//! The tables of parked events in the `walpost` schema.

pub mod leader;
pub mod operator;
pub mod recovery;
pub mod row;
