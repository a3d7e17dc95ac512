//! What shows how a pipeline is doing: its status, metrics, probes and page.

pub mod backlog;
pub mod meters;
pub mod status;
pub mod versions;
pub mod watcher;
pub mod web;
