//! Warns of what would stop `walpost run` on a pipeline that is set up. These are not errors, because
//! `run` may be given another role or other flags than `init` was.

use super::script::Plan;
use crate::model::error::{Class, Error};
use crate::model::table::Table;
use crate::pipeline::catalog::Catalog;
use crate::pipeline::checks;
use crate::postgres::{ConnInfo, Connection, connect_walsender};

/// `before` is the catalog as it was before `init` changed anything.
pub(super) async fn warn(
    database: &ConnInfo,
    db: &Connection,
    before: &Catalog,
    plan: &Plan,
    table: &Table,
) {
    let warn = |Error { cause, notes, next, class }: Error| {
        let cause = format!("walpost run would not start: {cause}");
        Error { cause, notes, next, class }.warn();
    };
    checks::layout(before, &plan.layout, table).err().into_iter().for_each(warn);
    // A leader that holds the slot has shown that it can connect, and may have the last WAL sender.
    if before.slot.as_ref().is_some_and(|slot| slot.holder.is_some()) {
        return;
    }
    let may_be_another_role = plan.role.is_some() || before.slot.is_some();
    match connect_walsender(database, db).await {
        Ok(walsender) => walsender.close().await,
        Err(error) if error.class == Class::Login && may_be_another_role => {}
        Err(error) => warn(error),
    }
}
