//! The state of the `walpost` schema itself: its version, and what a restore has left out of it.
//!
//! `init` upgrades and mends the schema. Every other command refuses one that it could not work with, and
//! says to run `init`. The parts that a schema must have are listed in sql/schema/parts.sql.

use serde::Deserialize;

use crate::model::advice::Step;
use crate::model::error::{Class, Error, Result};
use crate::model::name::SlotName;
use crate::postgres::{Connection, Json, PgError, RowExt, privileges};

/// The newest format of the `walpost` schema that this release reads.
pub const SCHEMA_VERSION: u32 = 4;
/// Only `init` works on a schema that is older than this, by upgrading it.
const OLDEST_SCHEMA_VERSION: u32 = 3;
/// A message names this many of the missing parts.
const MAX_NAMED: usize = 3;

const CONDITION: &str = concat!(
    "WITH parts AS (",
    include_str!("../../sql/schema/parts.sql"),
    ") SELECT is_present, apparent_version, missing, has_lost_grants, quote_ident(current_user) AS role,
              has_schema_privilege(to_regnamespace('walpost'), 'USAGE') AS may_use,
              ARRAY(SELECT name FROM parts WHERE kind = 'table' AND name IN ('schema_version', 'pipelines', 'progress', 'parking')
                    AND NOT has_any_column_privilege(object, 'SELECT')) AS unreadable,
              ARRAY(SELECT pg_get_userbyid(owner)::text FROM parts WHERE owner IS NOT NULL
                    UNION SELECT pg_get_userbyid(nspowner) FROM pg_namespace, parts
                    WHERE nspname = 'walpost' AND NOT has_schema_privilege(owner, oid, 'USAGE')) AS owners,
              (SELECT bool_and(pg_has_role(owner, 'USAGE')) FROM parts) AS is_owner
       FROM (",
    include_str!("../../sql/schema/condition.sql"),
    ") condition"
);

#[derive(Debug, Deserialize)]
struct Part {
    kind: String,
    name: String,
    /// The version that added it.
    since: u32,
}

#[derive(Debug)]
pub struct Schema {
    version: u32,
    /// How many rows `walpost.schema_version` has, if that could be read.
    version_rows: Option<usize>,
    /// What a schema of its version has, and this one lacks.
    missing: Vec<Part>,
    slots_without_progress: Vec<String>,
    has_lost_grants: bool,
    /// The current role, as an SQL name.
    role: String,
    may_use: bool,
    /// The tables that every command reads, and that the current role may not.
    unreadable: Vec<String>,
    owners: Vec<String>,
    is_owner: bool,
}

impl Schema {
    /// Gives `None` if the database has no part of the schema.
    pub async fn read(db: &mut Connection) -> Result<Option<Self>, PgError> {
        let row = db.query_one(CONDITION, &[]).await?;
        if !row.is_true("is_present")? {
            return Ok(None);
        }
        let may_use = row.is_true("may_use")?;
        let mut schema = Self {
            version: row.unsigned("apparent_version")?,
            version_rows: None,
            missing: row.try_get::<_, Json<_>>("missing")?.0,
            slots_without_progress: Vec::new(),
            has_lost_grants: row.is_true("has_lost_grants")?,
            role: row.try_get("role")?,
            may_use,
            unreadable: row.try_get("unreadable")?,
            owners: row.try_get("owners")?,
            is_owner: row.is_true("is_owner")? && may_use,
        };
        if schema.can_read("schema_version") {
            let sql = "SELECT version FROM walpost.schema_version ORDER BY version";
            let rows = db.query(sql, &[]).await?;
            schema.version_rows = Some(rows.len());
            schema.version =
                rows.last().map_or(Ok(schema.version), |row| row.unsigned("version"))?;
        }
        if !schema.is_newer() && schema.can_read("pipelines") && schema.can_read("progress") {
            let sql = "SELECT slot FROM walpost.pipelines WHERE id NOT IN (SELECT pipeline FROM walpost.progress)";
            schema.slots_without_progress = db.values(sql, &[]).await?;
        }
        schema.missing.retain(|part| part.since <= schema.version);
        Ok(Some(schema))
    }

    pub fn version(&self) -> u32 {
        self.version
    }

    fn is_newer(&self) -> bool {
        self.version > SCHEMA_VERSION
    }

    fn can_read(&self, table: &str) -> bool {
        self.may_use
            && !self.unreadable.iter().any(|name| name == table)
            && !self.missing_tables().any(|name| name == table)
    }

    pub fn missing_tables(&self) -> impl Iterator<Item = &str> {
        self.missing.iter().filter(|part| part.kind == "table").map(|part| part.name.as_str())
    }

    /// Whether `init` has to upgrade or mend it.
    pub fn needs_init(&self) -> bool {
        self.version < SCHEMA_VERSION || !self.faults().is_empty()
    }

    /// What `init` would mend. Each text continues the words "the walpost schema".
    pub fn faults(&self) -> Vec<String> {
        if self.is_newer() {
            return Vec::new();
        }
        let progress = self.slots_without_progress.iter().map(|slot| lacks_progress(slot));
        let grants = self.has_lost_grants.then(|| LOST_GRANTS.into());
        let parts = lacks(self.missing.iter());
        self.version_fault().into_iter().chain(parts).chain(progress).chain(grants).collect()
    }

    fn version_fault(&self) -> Option<String> {
        match self.version_rows? {
            0 => Some("has lost its rows, as it does in a dump without data".into()),
            1 => None,
            _ => Some("has several rows in walpost.schema_version".into()),
        }
    }

    /// Says to run `step` as the schema's owner, unless the current role has the owner's rights.
    pub async fn as_owner(&self, db: &mut Connection, step: Step) -> Result<Step, PgError> {
        Ok(match &self.owners[..] {
            _ if self.is_owner => step,
            [owner] => step.run_by(&privileges::login_for(db, owner).await?),
            _ => step.run_by_a_superuser(),
        })
    }

    /// The `walpost init` that upgrades or mends the schema, with the login that it needs.
    pub async fn init_as_owner(db: &mut Connection) -> Result<Step> {
        let init = Step::walpost("init");
        match Self::read(db).await? {
            Some(schema) => Ok(schema.as_owner(db, init).await?),
            None => Ok(init),
        }
    }

    pub fn is_owner(&self) -> bool {
        self.is_owner
    }

    /// Checks that a command other than `init` can work with the schema, and with this slot's pipeline.
    /// A newer schema is left to `checks::schema`.
    async fn check(&self, db: &mut Connection, slot: Option<&SlotName>) -> Result<()> {
        let is_closed = !self.may_use || !self.unreadable.is_empty();
        let lost_progress = slot
            .filter(|slot| self.slots_without_progress.iter().any(|other| other == slot.as_str()))
            .map(|slot| lacks_progress(slot.as_str()));
        // A missing index only makes a query slower, which is no reason to stop a stream.
        let needed = self.missing.iter().filter(|part| part.kind != "index");
        let fault = match self.version {
            _ if self.is_newer() => return Ok(()),
            _ if is_closed && self.has_lost_grants => Some(LOST_GRANTS.into()),
            _ if is_closed => return Err(self.closed(db).await?),
            version @ ..OLDEST_SCHEMA_VERSION => {
                Some(format!("has version {version}, and walpost init must upgrade it first"))
            }
            _ => self.version_fault().or(lacks(needed)).or(lost_progress),
        };
        let Some(fault) = fault else { return Ok(()) };
        let init = match self.has_lost_grants && self.is_relay(db).await? {
            true => Step::walpost("init").with("--role", &self.role),
            false => Step::walpost("init"),
        };
        let error = Error::fatal(format!("the walpost schema {fault}"));
        Err(error.next(self.as_owner(db, init).await?).then(Step::again()))
    }

    /// Whether `init --role` suits the current role. It would let any other role replicate.
    async fn is_relay(&self, db: &mut Connection) -> Result<bool, PgError> {
        Ok(!self.is_owner && privileges::to_replicate(db).await?.is_none())
    }

    /// The error for a schema that somebody has closed to the current role.
    async fn closed(&self, db: &mut Connection) -> Result<Error, PgError> {
        let role = &self.role;
        let step = if self.is_relay(db).await? {
            self.as_owner(db, Step::walpost("init").with("--role", role)).await?
        } else {
            let usage = (!self.may_use).then(|| "USAGE ON SCHEMA walpost".to_owned());
            let tables = self.unreadable.iter().map(|table| format!("SELECT ON walpost.{table}"));
            let grants =
                usage.into_iter().chain(tables).map(|what| format!("GRANT {what} TO {role};"));
            Step::sql(grants.collect::<Vec<_>>().join(" ")).lead_in("as the schema's owner")
        };
        let cause = format!("role {role} may not read the walpost schema");
        Ok(Error::fatal(cause).next(step).then(Step::again()))
    }
}

const LOST_GRANTS: &str = "has lost its grants, as it does in a restore without privileges";

fn lacks_progress(slot: &str) -> String {
    format!("lacks the progress of slot \"{slot}\"")
}

fn lacks<'a>(parts: impl Iterator<Item = &'a Part>) -> Option<String> {
    let names: Vec<_> = parts.map(|part| format!("{} {}", part.kind, part.name)).collect();
    match names.len() {
        0 => None,
        1..=MAX_NAMED => Some(format!("lacks {}", names.join(", "))),
        all => {
            Some(format!("lacks {} and {} more", names[..MAX_NAMED].join(", "), all - MAX_NAMED))
        }
    }
}

/// The schema's version, or `None` if `init` has not made it. Every command but `init` passes through here,
/// and so refuses a schema that is too old or incomplete, or that has lost the progress of `slot`.
pub async fn usable_version(db: &mut Connection, slot: Option<&SlotName>) -> Result<Option<u32>> {
    let mut read = async || {
        let Some(schema) = Schema::read(db).await? else { return Ok(None) };
        schema.check(db, slot).await.map(|()| Some(schema.version))
    };
    match read().await {
        // An upgrade that commits between two of the queries makes the new version seem to lack its parts.
        Err(Error { class: Class::Fatal, .. }) => read().await,
        result => result,
    }
}
