//! Reads the state of pg_partman, the extension that makes the outbox's daily partitions.

use super::connection::Connection;
use super::error::PgError;
use super::types::RowExt;
use crate::model::table::Table;

type Result<T> = std::result::Result<T, PgError>;

/// pg_partman, on a server that has it installed.
pub struct Partman {
    /// The extension's schema as an SQL name, or the schema that it should be created in.
    pub schema: String,
    /// `None` if this database has not created the extension.
    pub version: Option<String>,
    /// The current role, as an SQL name.
    role: String,
    is_usable: bool,
    /// Whether it takes a superuser to create the extension, as it did before version 5.2.
    needs_superuser: bool,
    /// The grants that creating the extension still takes, if it needs no superuser.
    grants_to_create: String,
}

/// A table's row in pg_partman's `part_config`.
pub struct PartConfig {
    pub has_retention: bool,
    pub has_automatic_maintenance: bool,
    /// The statement that switches both off.
    pub switch_off: String,
}

impl Partman {
    /// Gives `None` if pg_partman is not installed on the server.
    pub async fn find(db: &mut Connection) -> Result<Option<Self>> {
        let sql = "
            SELECT coalesce(e.extnamespace::regnamespace::text, 'partman') AS schema, e.extversion,
                   quote_ident(current_user) AS role, current_setting('is_superuser')::bool OR (
                       SELECT has_schema_privilege(e.extnamespace, 'USAGE')
                              AND has_schema_privilege(e.extnamespace, 'CREATE')
                              AND has_table_privilege(c.oid, 'INSERT') AND has_table_privilege(c.oid, 'UPDATE')
                              AND has_table_privilege(c.oid, 'SELECT') AND has_table_privilege(c.oid, 'DELETE')
                       FROM pg_class c WHERE relnamespace = e.extnamespace AND relname = 'part_config') AS is_usable,
                   (SELECT superuser AND NOT trusted FROM pg_available_extension_versions v
                    WHERE (v.name, v.version) = (a.name, a.default_version)) AS needs_superuser,
                   concat_ws(' ',
                       (SELECT format('GRANT CREATE ON DATABASE %I TO %I;', current_database(), current_user)
                        WHERE NOT has_database_privilege(current_database(), 'CREATE')),
                       (SELECT format('GRANT USAGE, CREATE ON SCHEMA partman TO %I;', current_user) FROM pg_namespace
                        WHERE nspname = 'partman'
                          AND NOT (has_schema_privilege(oid, 'USAGE') AND has_schema_privilege(oid, 'CREATE')))
                   ) AS grants_to_create
            FROM pg_available_extensions a LEFT JOIN pg_extension e ON extname = a.name
            WHERE a.name = 'pg_partman'";
        let Some(row) = db.query_opt(sql, &[]).await? else { return Ok(None) };
        Ok(Some(Self {
            schema: row.try_get("schema")?,
            version: row.try_get("extversion")?,
            role: row.try_get("role")?,
            is_usable: row.is_true("is_usable")?,
            needs_superuser: row.is_true("needs_superuser")?,
            grants_to_create: row.try_get("grants_to_create")?,
        }))
    }

    /// What a superuser has to run before the current role can partition a table.
    pub fn missing_privileges(&self) -> Option<String> {
        let Self { schema, role, .. } = self;
        let create = match self.version {
            None if !self.needs_superuser => {
                return Some(self.grants_to_create.clone()).filter(|grants| !grants.is_empty());
            }
            None => {
                "CREATE SCHEMA IF NOT EXISTS partman; CREATE EXTENSION pg_partman SCHEMA partman; "
            }
            Some(_) => "",
        };
        (!self.is_usable).then(|| {
            format!(
                "{create}GRANT ALL ON SCHEMA {schema} TO {role}; GRANT ALL ON ALL TABLES IN SCHEMA {schema} TO {role}; \
                 GRANT EXECUTE ON ALL ROUTINES IN SCHEMA {schema} TO {role};"
            )
        })
    }

    /// Gives `None` if pg_partman does not know the table.
    pub async fn config(&self, db: &mut Connection, table: &Table) -> Result<Option<PartConfig>> {
        let (schema, parent) = (&self.schema, format!("{}.{}", table.schema, table.name));
        let sql = format!(
            "SELECT retention IS NOT NULL AS has_retention, automatic_maintenance <> 'off' AS is_automatic,
                    quote_literal($1) AS parent
             FROM {schema}.part_config WHERE parent_table = $1"
        );
        let Some(row) = db.query_opt(&sql, &[&parent]).await? else { return Ok(None) };
        let parent: &str = row.try_get("parent")?;
        Ok(Some(PartConfig {
            has_retention: row.try_get("has_retention")?,
            has_automatic_maintenance: row.is_true("is_automatic")?,
            switch_off: format!(
                "UPDATE {schema}.part_config SET retention = NULL, automatic_maintenance = 'off' WHERE parent_table = {parent};"
            ),
        }))
    }
}
