//! Finds what would make `init` fail before it changes anything, and gives the exact fix.

use super::script::Plan;
use crate::model::error::{Error, Result};
use crate::pipeline::catalog::Catalog;
use crate::pipeline::checks;
use crate::pipeline::state::{self, PipelineState};
use crate::postgres::{Connection, RowExt, catalog};

pub(super) async fn may_upgrade(db: &mut Connection, version: u32) -> Result<()> {
    let Some(owner) = state::missing_owner(db).await? else { return Ok(()) };
    Err(Error::fatal(format!(
        "the walpost schema has version {version}, and only its owner can upgrade it"
    ))
    .next(format!("walpost init, as role {owner}")))
}

pub(super) async fn check(db: &mut Connection, catalog: &Catalog, plan: &Plan) -> Result<()> {
    checks::schema(catalog.schema_version)?;
    let goes_on = |record: &PipelineState| record.awaits_backfill() && plan.backfill.is_some();
    if catalog.record.as_ref().is_some_and(|record| !goes_on(record)) {
        checks::pipeline(catalog, &plan.pipeline)?;
    }
    match checks::table_exists(catalog, &plan.pipeline) {
        Ok(table) => plan.layout.iter().try_for_each(|layout| layout.check(table))?,
        Err(error) if plan.needs_a_table => {
            return Err(error
                .note("init makes a table only in the native layout.")
                .next("name the one that you have with --table"));
        }
        Err(_) => {}
    }
    checks::family(catalog)?;
    place(db, catalog, plan).await?;
    match catalog.slot {
        Some(_) => drop(checks::slot(catalog, &plan.pipeline)?),
        // A backfill copies a temporary one.
        None => checks::free_slots(
            catalog::slots_in_use(db).await?,
            1 + u32::from(plan.backfill.is_some()),
        )?,
    }
    let mut fixes = missing_privileges(db, catalog, plan).await?;
    if catalog.table.is_none() && plan.is_partitioned {
        fixes.extend(partman(db, catalog, plan).await?);
    }
    if !fixes.is_empty() {
        let role = catalog::current_role(db).await?;
        return Err(Error::fatal(format!("role {role:?} lacks privileges that init needs"))
            .note("A superuser can instead run what walpost init --print-sql prints.")
            .next(format!("as a superuser: {}", fixes.join(" "))));
    }
    if catalog.slot.is_some() && catalog.publication.is_none() {
        slot_is_empty(db, plan).await?;
    }
    Ok(())
}

/// The table's name is a table's, or else its schema exists.
async fn place(db: &mut Connection, catalog: &Catalog, plan: &Plan) -> Result<()> {
    if let Some(table) = &catalog.table {
        let sql = "SELECT FROM pg_class WHERE oid = $1 AND relkind IN ('r', 'p')";
        let found = db.query_opt(sql, &[&table.oid]).await?;
        let no_table =
            || Error::fatal(format!("{table} is not a table")).next("name the outbox with --table");
        return found.map(drop).ok_or_else(no_table);
    }
    let sql = "
        SELECT format('%I', $1) AS schema, format('%I', current_user) AS role
        WHERE $1 IS NOT NULL AND NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1)";
    let schema = plan.pipeline.table.schema.as_deref();
    let Some(row) = db.query_opt(sql, &[&schema]).await? else { return Ok(()) };
    let (schema, role): (String, String) = (row.try_get("schema")?, row.try_get("role")?);
    Err(Error::fatal(format!("schema {schema} does not exist"))
        .next(format!("CREATE SCHEMA {schema} AUTHORIZATION {role};")))
}

const CREATE_IN_DATABASE: &str = "
    SELECT format('GRANT CREATE ON DATABASE %I TO %I;', current_database(), current_user)
    WHERE NOT has_database_privilege(current_database(), 'CREATE')";

async fn missing_privileges(
    db: &mut Connection,
    catalog: &Catalog,
    plan: &Plan,
) -> Result<Vec<String>> {
    let mut found = Vec::<String>::new();
    if catalog.slot.is_none() {
        // Amazon RDS grants replication through a role.
        let sql = "
            SELECT CASE WHEN rds IS NULL THEN format('ALTER ROLE %I REPLICATION;', rolname)
                        ELSE format('GRANT %s TO %I;', rds, rolname) END
            FROM pg_roles, to_regrole('rds_replication') rds
            WHERE rolname = current_user
              AND NOT (rolsuper OR rolreplication OR coalesce(pg_has_role(rds, 'USAGE'), false))";
        found.extend(db.values(sql, &[]).await?);
    }
    if catalog.publication.is_none() || catalog.schema_version.is_none() {
        found.extend(db.values(CREATE_IN_DATABASE, &[]).await?);
    }
    if catalog.schema_version.is_some() && catalog.record.is_none() {
        let sql = "
            SELECT format('GRANT INSERT ON walpost.pipelines, walpost.progress TO %I;', current_user)
            WHERE NOT (has_table_privilege('walpost.pipelines', 'INSERT')
                       AND has_table_privilege('walpost.progress', 'INSERT'))";
        found.extend(db.values(sql, &[]).await?);
    }
    if catalog.schema_version.is_some() && catalog.table.is_none() && plan.is_partitioned {
        let sql = "
            SELECT format('GRANT INSERT, UPDATE ON walpost.retention, walpost.partitions TO %I;', current_user)
            WHERE NOT has_table_privilege('walpost.retention', 'INSERT')";
        found.extend(db.values(sql, &[]).await?);
    }
    match &catalog.table {
        None => {
            let sql = "
                SELECT CASE WHEN n.oid IS NULL THEN format('CREATE SCHEMA %I AUTHORIZATION %I;', name, current_user)
                            ELSE format('GRANT USAGE, CREATE ON SCHEMA %I TO %I;', name, current_user) END
                FROM coalesce($1, current_schema(), 'public') name
                     LEFT JOIN pg_namespace n ON nspname = name
                WHERE n.oid IS NULL OR NOT has_schema_privilege(n.oid, 'CREATE')";
            let schema = plan.pipeline.table.schema.as_deref();
            found.extend(db.values(sql, &[&schema]).await?);
        }
        // Only its owner may publish a table.
        Some(table) if catalog.publication.is_none() => {
            let sql = "
                SELECT format('CREATE PUBLICATION %I FOR TABLE %s WITH (publish = ''insert'', \
                               publish_via_partition_root = true);', $2, $1)
                FROM pg_class WHERE oid = $1::regclass AND NOT pg_has_role(relowner, 'USAGE')";
            found
                .extend(db.values(sql, &[&table.sql_name, &plan.pipeline.publication.text]).await?);
        }
        Some(_) => {}
    }
    Ok(found)
}

/// Fails when the server has no pg_partman. Otherwise gives the grants that are missing for it.
async fn partman(db: &mut Connection, catalog: &Catalog, plan: &Plan) -> Result<Vec<String>> {
    let plain = "or make a plain table with walpost init --no-partitions";
    let sql = "
        SELECT coalesce(e.extnamespace::regnamespace::text, 'partman') AS schema, e.oid IS NOT NULL AS is_created,
               quote_ident(current_user) AS role, current_setting('is_superuser')::bool AS is_superuser,
               (SELECT has_schema_privilege(e.extnamespace, 'USAGE')
                       AND has_schema_privilege(e.extnamespace, 'CREATE')
                       AND has_table_privilege(c.oid, 'INSERT') AND has_table_privilege(c.oid, 'UPDATE')
                FROM pg_class c WHERE relnamespace = e.extnamespace AND relname = 'part_config') AS is_granted
        FROM pg_available_extensions a LEFT JOIN pg_extension e ON extname = a.name
        WHERE a.name = 'pg_partman'";
    let Some(row) = db.query_opt(sql, &[]).await? else {
        let package = format!("postgresql-{}-partman", catalog.server.version / 10_000);
        return Err(Error::fatal(
            "the server does not have pg_partman, which makes the daily partitions",
        )
        .next(format!("install it there (apt-get install {package}), {plain}")));
    };
    let table = &plan.pipeline.table;
    if table.schema.iter().chain([&table.name]).any(|name| name.contains('.')) {
        return Err(Error::usage("pg_partman cannot manage a table with a dot inside its name")
            .next(format!("choose another name, {plain}")));
    }
    if row.is_true("is_superuser")? || row.is_true("is_granted")? {
        return Ok(Vec::new());
    }
    let (schema, role): (String, String) = (row.try_get("schema")?, row.try_get("role")?);
    let create = "CREATE SCHEMA IF NOT EXISTS partman; CREATE EXTENSION pg_partman SCHEMA partman;";
    let grant = format!(
        "GRANT ALL ON SCHEMA {schema} TO {role}; GRANT ALL ON ALL TABLES IN SCHEMA {schema} TO {role}; \
         GRANT EXECUTE ON ALL ROUTINES IN SCHEMA {schema} TO {role};"
    );
    Ok((!row.is_true("is_created")?)
        .then(|| create.to_owned())
        .into_iter()
        .chain([grant])
        .collect())
}

/// With the publication missing, decoding complains at the slot's first change, if it has one: with
/// an error before Postgres 18, and with a warning since.
async fn slot_is_empty(db: &mut Connection, plan: &Plan) -> Result<()> {
    let sql = "
        SELECT count(*) FROM pg_logical_slot_peek_binary_changes(
            $1, NULL, NULL, 'proto_version', '1', 'publication_names', quote_ident($2))";
    match db.query(sql, &[&plan.pipeline.slot.as_str(), &plan.pipeline.publication.text]).await {
        Ok(_) if db.take_notice().is_none() => Ok(()),
        Err(error) if error.code() != "42704" => Err(error.into()),
        _ => Err(checks::publication_after_slot(&plan.pipeline)),
    }
}
