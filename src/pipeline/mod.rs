//! What is recorded about a pipeline, and the checks that find a gap in it.

pub mod catalog;
pub mod checks;
pub mod context;
pub mod gap;
pub mod horizon;
pub mod lifecycle;
pub mod lineage;
pub mod retention;
pub mod state;
