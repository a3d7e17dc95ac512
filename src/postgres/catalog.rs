//! What the catalog says about the server and a pipeline's objects.

use super::connection::Connection;
use super::error::PgError;
use crate::event::Lsn;
use crate::name::{Name, Pipeline, SlotName, TableName};
use crate::outbox::{Lineage, Table, TableColumn};

type Result<T> = std::result::Result<T, PgError>;

#[derive(Debug)]
pub struct Server {
    /// As in `server_version_num`.
    pub version: u32,
    pub wal_level: String,
}

#[derive(Debug)]
pub struct Slot {
    /// `None` for a physical slot, as is the database.
    pub plugin: Option<String>,
    pub database: Option<String>,
    pub in_this_database: bool,
    pub two_phase: bool,
    pub lost: bool,
    pub confirmed: Lsn,
    /// The walsender that has it.
    pub holder: Option<i32>,
}

#[derive(Debug)]
pub struct Publication {
    pub inserts: bool,
    pub via_root: bool,
    pub has_table: bool,
}

/// The row that `init` wrote for a slot.
#[derive(Debug)]
pub struct Record {
    pub epoch: u16,
    pub table: String,
    pub is_for_table: bool,
    pub publication: String,
}

/// Everything about one pipeline. What does not exist is `None`.
#[derive(Debug)]
pub struct Catalog {
    pub server: Server,
    pub table: Option<Table>,
    pub publication: Option<Publication>,
    pub slot: Option<Slot>,
    pub schema_version: Option<u32>,
    pub record: Option<Record>,
}

/// The newest format of the `walpost` schema that this release reads.
pub const SCHEMA_VERSION: u32 = 1;

impl Catalog {
    pub async fn read(db: &mut Connection, pipeline: &Pipeline) -> Result<Self> {
        let server = server(db).await?;
        let mut table = table(db, &pipeline.table).await?;
        let name = table.as_ref().map_or("", |table| &table.sql_name);
        let publication = publication(db, &pipeline.publication, name).await?;
        if let Some(table) = &mut table {
            table.columns = columns(db, &server, &pipeline.publication, table.oid).await?;
            if table.partitioned {
                table.lineage = lineage(db, pipeline).await?;
            }
        }
        let slot = slot(db, &pipeline.slot).await?;
        let schema_version = schema_version(db).await?;
        let record = match schema_version {
            Some(SCHEMA_VERSION) => record(db, &pipeline.slot, table.as_ref()).await?,
            _ => None,
        };
        Ok(Self { server, table, publication, slot, schema_version, record })
    }
}

pub async fn server(db: &mut Connection) -> Result<Server> {
    let sql = "SELECT current_setting('server_version_num'), current_setting('wal_level')";
    let row = db.query_one(sql, &[]).await?;
    Ok(Server { version: row.get(0)?, wal_level: row.get(1)? })
}

async fn table(db: &mut Connection, name: &TableName) -> Result<Option<Table>> {
    let sql = "
        SELECT c.oid, n.nspname, c.relname, format('%I.%I', n.nspname, c.relname), c.relkind = 'p'
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE c.oid = to_regclass($1)";
    let Some(row) = db.query_opt(sql, &[&name.to_string()]).await? else { return Ok(None) };
    let oid: u32 = row.get(0)?;
    let sql = "
        WITH RECURSIVE tree(oid) AS (
            SELECT inhrelid FROM pg_inherits WHERE inhparent = $1
            UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)
        SELECT oid FROM tree";
    let descendants = db.query(sql, &[&oid.to_string()]).await?;
    Ok(Some(Table {
        oid,
        schema: row.get(1)?,
        name: row.get(2)?,
        sql_name: row.get(3)?,
        partitioned: row.is_true(4),
        descendants: descendants.iter().map(|row| row.get(0)).collect::<Result<_>>()?,
        columns: Vec::new(),
        lineage: Lineage::Certain,
    }))
}

async fn columns(
    db: &mut Connection,
    server: &Server,
    publication: &Name,
    table: u32,
) -> Result<Vec<Option<TableColumn>>> {
    // Column lists came with 15, and generated columns can be published from 18.
    let listed = "coalesce((SELECT attnum = ANY (prattrs) FROM pg_publication_rel r
                            WHERE r.prpubid = p.oid AND r.prrelid = attrelid), ";
    let published = match server.version / 10_000 {
        ..=14 => "attgenerated = ''".to_owned(),
        15..=17 => format!("{listed} attgenerated = '')"),
        18.. => format!("{listed} attgenerated = '' OR attgenerated = p.pubgencols)"),
    };
    let sql = format!(
        "SELECT attisdropped, attname, atttypid, {published}
         FROM pg_attribute LEFT JOIN pg_publication p ON pubname = $2
         WHERE attrelid = $1 AND attnum > 0 ORDER BY attnum"
    );
    let rows = db.query(&sql, &[&table.to_string(), &publication.text]).await?;
    let column = |row: &super::Row| {
        let column =
            TableColumn { name: row.get(1)?, type_oid: row.get(2)?, published: row.is_true(3) };
        Ok((!row.is_true(0)).then_some(column))
    };
    rows.iter().map(column).collect()
}

async fn publication(db: &mut Connection, name: &Name, table: &str) -> Result<Option<Publication>> {
    let sql = "
        SELECT pubinsert, pubviaroot,
               EXISTS (SELECT FROM pg_publication_tables
                       WHERE pubname = $1 AND format('%I.%I', schemaname, tablename) = $2)
        FROM pg_publication WHERE pubname = $1";
    let row = db.query_opt(sql, &[&name.text, table]).await?;
    Ok(row.map(|row| Publication {
        inserts: row.is_true(0),
        via_root: row.is_true(1),
        has_table: row.is_true(2),
    }))
}

/// A slot decodes with no catalog older than its `catalog_xmin`. If the publication's row is older
/// than that, everything in the slot is published via the root, as it is now.
async fn lineage(db: &mut Connection, pipeline: &Pipeline) -> Result<Lineage> {
    let sql = "
        SELECT NOT puballtables AND (SELECT count(*) FROM pg_publication_tables WHERE pubname = $1) = 1
        FROM pg_publication p, pg_replication_slots s
        WHERE pubname = $1 AND slot_name = $2 AND age(p.xmin) <= age(s.catalog_xmin)";
    let row = db.query_opt(sql, &[&pipeline.publication.text, pipeline.slot.as_str()]).await?;
    Ok(match row {
        None => Lineage::Certain,
        Some(alone) if alone.is_true(0) => Lineage::ByColumns,
        Some(_) => Lineage::ByColumnsAndName,
    })
}

pub async fn slot(db: &mut Connection, name: &SlotName) -> Result<Option<Slot>> {
    let sql = "
        SELECT plugin, database, database = current_database(), two_phase, wal_status = 'lost',
               confirmed_flush_lsn, active_pid
        FROM pg_replication_slots WHERE slot_name = $1";
    let Some(row) = db.query_opt(sql, &[name.as_str()]).await? else { return Ok(None) };
    Ok(Some(Slot {
        plugin: row.get_opt(0)?,
        database: row.get_opt(1)?,
        in_this_database: row.is_true(2),
        two_phase: row.is_true(3),
        lost: row.is_true(4),
        confirmed: row.get_opt(5)?.unwrap_or_default(),
        holder: row.get_opt(6)?,
    }))
}

async fn schema_version(db: &mut Connection) -> Result<Option<u32>> {
    let sql = "SELECT FROM pg_tables WHERE schemaname = 'walpost' AND tablename = 'schema_version'";
    if db.query_opt(sql, &[]).await?.is_none() {
        return Ok(None);
    }
    db.query_one("SELECT version FROM walpost.schema_version", &[]).await?.get(0).map(Some)
}

async fn record(
    db: &mut Connection,
    slot: &SlotName,
    table: Option<&Table>,
) -> Result<Option<Record>> {
    let (oid, name) = table.map_or((0, ""), |table| (table.oid, table.sql_name.as_str()));
    let sql = "
        SELECT epoch, table_name, publication,
               table_oid = $2::oid OR table_name = $3
        FROM walpost.pipelines WHERE slot = $1";
    let Some(row) = db.query_opt(sql, &[slot.as_str(), &oid.to_string(), name]).await? else {
        return Ok(None);
    };
    Ok(Some(Record {
        epoch: row.get(0)?,
        table: row.get(1)?,
        publication: row.get(2)?,
        is_for_table: row.is_true(3),
    }))
}
