//! Upgrades or mends the `walpost` schema. This comes before all that `init` checks, because a pipeline with
//! a gap fails those checks, and `recover` needs a whole and current schema.

use tracing::{info, warn};

use super::execute::catching;
use crate::model::advice::Step;
use crate::model::error::{Error, Result};
use crate::pipeline::schema::{SCHEMA_VERSION, Schema};
use crate::postgres::{ConnInfo, Connection};

/// The SQLSTATE that sql/mending/constraints.sql raises.
const ROWS_PREVENT_MENDING: &str = "WP002";

/// `script` is sql/init/upgrade.sql.
pub(super) async fn upgrade_or_mend(
    db: &mut Connection,
    database: &ConnInfo,
    script: &str,
) -> Result<()> {
    let Some(schema) = Schema::read(db).await?.filter(Schema::needs_init) else { return Ok(()) };
    let (version, faults) = (schema.version(), schema.faults().join("; and "));
    if !schema.is_owner() {
        let cause = match faults.is_empty() {
            true => format!("has version {version}, and only its owner can upgrade it"),
            false => format!("{faults}, and only its owner can mend it"),
        };
        let again = schema.as_owner(db, Step::again()).await?;
        return Err(Error::fatal(format!("the walpost schema {cause}")).next(again));
    }
    if let Some(error) = catching(&[ROWS_PREVENT_MENDING], db, database, script).await? {
        return Err(Error::fatal(error.message)
            .note(error.detail.unwrap_or_default())
            .next("delete the rows that do not belong, or restore into an empty database")
            .then(Step::again()));
    }
    if !faults.is_empty() {
        info!("the walpost schema {faults}");
        info!("mended the walpost schema");
    }
    for table in schema.missing_tables().filter(|table| *table != "schema_version") {
        warn!("walpost.{table} was made again, and lacks the rows that it had");
    }
    if version < SCHEMA_VERSION {
        info!("upgraded the walpost schema from version {version} to {SCHEMA_VERSION}");
    }
    Ok(())
}
