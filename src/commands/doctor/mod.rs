//! `walpost doctor`: every check of `run` and some more, with all findings at once. It changes nothing.

pub(super) mod command;
mod findings;
mod kafka;
mod postgres;
mod sample;
mod table;

use self::findings::{Findings, Options};
use crate::pipeline::context::Outbox;

async fn examine(outbox: &Outbox, options: &Options) -> Findings {
    let mut findings = Findings::default();
    let facts = postgres::examine(outbox, options, &mut findings).await;
    kafka::examine(outbox, options, facts, &mut findings);
    findings
}
