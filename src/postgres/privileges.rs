//! Finds the privileges that the current role lacks. Each function gives the statement that a
//! superuser would have to run, or `None` if the role needs nothing.

use super::connection::Connection;
use super::error::PgError;
use crate::model::name::Name;
use crate::model::table::Table;

type Result<T> = std::result::Result<T, PgError>;

pub async fn to_replicate(db: &mut Connection) -> Result<Option<String>> {
    // Amazon RDS grants replication through a role.
    let sql = "
        SELECT CASE WHEN rds IS NULL THEN format('ALTER ROLE %I REPLICATION;', rolname)
                    ELSE format('GRANT %s TO %I;', rds, rolname) END
        FROM pg_roles, to_regrole('rds_replication') rds
        WHERE rolname = current_user
          AND NOT (rolsuper OR rolreplication OR coalesce(pg_has_role(rds, 'USAGE'), false))";
    db.value_opt(sql, &[]).await
}

pub async fn to_create_in_database(db: &mut Connection) -> Result<Option<String>> {
    let sql = "
        SELECT format('GRANT CREATE ON DATABASE %I TO %I;', current_database(), current_user)
        WHERE NOT has_database_privilege(current_database(), 'CREATE')";
    db.value_opt(sql, &[]).await
}

/// With no `schema`, this is about the schema in which an unqualified table would be created.
pub async fn to_create_in_schema(
    db: &mut Connection,
    schema: Option<&str>,
) -> Result<Option<String>> {
    let sql = "
        SELECT CASE WHEN n.oid IS NULL THEN format('CREATE SCHEMA %I AUTHORIZATION %I;', name, current_user)
                    ELSE format('GRANT USAGE, CREATE ON SCHEMA %I TO %I;', name, current_user) END
        FROM coalesce($1, current_schema(), 'public') name LEFT JOIN pg_namespace n ON nspname = name
        WHERE n.oid IS NULL OR NOT has_schema_privilege(n.oid, 'CREATE')";
    db.value_opt(sql, &[&schema]).await
}

/// Only a table's owner may publish it, so the statement creates the publication.
pub async fn to_publish(
    db: &mut Connection,
    table: &Table,
    publication: &Name,
) -> Result<Option<String>> {
    let sql = "
        SELECT format('CREATE PUBLICATION %I FOR TABLE %s WITH (publish = ''insert'', \
                       publish_via_partition_root = true);', $2, $1)
        FROM pg_class WHERE oid = $1::regclass AND NOT pg_has_role(relowner, 'USAGE')";
    db.value_opt(sql, &[&table.sql_name, &publication.text]).await
}

/// If the role may not insert into one of `tables`, the statement grants `privileges` on them all.
pub async fn to_insert(
    db: &mut Connection,
    privileges: &str,
    tables: Vec<&str>,
) -> Result<Option<String>> {
    let sql = "
        SELECT format('GRANT %s ON %s TO %I;', $1, array_to_string($2, ', '), current_user)
        WHERE EXISTS (SELECT FROM unnest($2) name WHERE NOT has_table_privilege(name, 'INSERT'))";
    db.value_opt(sql, &[&privileges, &tables]).await
}
