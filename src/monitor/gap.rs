//! Signs that events were committed which the stream does not hold, though all may look healthy.

use crate::checkpoint::Unfit;
use crate::error::{Error, Result};
use crate::event::Lsn;
use crate::name::Pipeline;
use crate::postgres::catalog::{Catalog, Slot};

const RECOVER: &str = "recover from the gap as docs/recovering.md describes";

pub fn suspected(cause: String) -> Error {
    Error::fatal(cause).note("Committed events may not have reached Kafka.").next(RECOVER)
}

/// On a pipeline that once worked, a fix does not bring back what was missed meanwhile.
pub(super) fn after_the_fix(error: Error) -> Error {
    let fix = error
        .next
        .iter()
        .filter(|next| next.starts_with("ALTER"))
        .map(|sql| format!("{sql} then "));
    let next = fix.collect::<String>() + RECOVER;
    error.next(next)
}

/// The table is published just as it was when `fingerprint` was taken.
pub fn same_entry(fingerprint: &str, catalog: &Catalog, pipeline: &Pipeline) -> Result<()> {
    let Pipeline { table, publication, .. } = pipeline;
    let now = catalog.fingerprint();
    if now == fingerprint {
        return Ok(());
    }
    // A fingerprint begins with the table's oid.
    Err(suspected(match now.split(' ').next() == fingerprint.split(' ').next() {
        true => format!(
            "publication {publication} has changed: {table} may have been out of it for a time"
        ),
        false => format!(
            "table {table} was made again, and publication {publication} may have lacked it for a time"
        ),
    }))
}

/// `ceiling` is the furthest that walpost may have confirmed.
pub fn not_moved(slot: &Slot, ceiling: Lsn, pipeline: &Pipeline) -> Result<()> {
    if slot.confirmed <= ceiling {
        return Ok(());
    }
    Err(suspected(format!(
        "replication slot \"{}\" has moved without walpost, or is a new slot of that name",
        pipeline.slot
    ))
    .note(format!("It is at {}, and walpost confirmed nothing past {ceiling}.", slot.confirmed)))
}

/// `what` names the checkpoint.
pub fn unfit(what: &str, why: Unfit) -> Error {
    match why {
        Unfit::Newer(version) => {
            Error::fatal(format!("{what} has version {version}, from a newer release")).next("upgrade walpost")
        }
        Unfit::Unreadable => Error::fatal(format!("{what} cannot be read")).next(RECOVER),
        Unfit::OtherCluster { was, is } => suspected(format!(
            "{what} is of another Postgres cluster: the system id has changed from {was} to {is}"
        )),
        Unfit::Forked(position) => Error::fatal(format!("Postgres's history has forked from that of {what}"))
            .note(format!("Kafka has events up to {position}, and a failover or a restore has lost some of their commits."))
            .next(RECOVER),
    }
}
