//! `walpost doctor`: every check of `run` and some more, with all findings at once. It changes nothing.

pub(super) mod command;
mod kafka;
mod postgres;
mod results;
mod sample;
mod table;

use self::results::{CheckResults, Options};
use crate::pipeline::context::Outbox;

async fn check_all(outbox: &Outbox, options: &Options) -> CheckResults {
    let mut results = CheckResults::default();
    let facts = postgres::check_all(outbox, options, &mut results).await;
    kafka::check_all(outbox, options, facts, &mut results);
    results
}
