//! Fills in the files of `sql/`. `init` runs exactly what `--print-sql` prints.
//!
//! In those files `{{name}}` is a value, already quoted, and a line `{{>name}}` is another file.

use std::time::Duration;

use postgres_protocol::escape::{escape_identifier, escape_literal};

use crate::model::error::{Error, Result};
use crate::model::name::{Name, Pipeline};
use crate::pipeline::state::UNFINISHED_BACKFILL;
use crate::source::Layout;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum PayloadType {
    Json,
    Jsonb,
    Text,
    Bytea,
}

#[derive(Clone, Copy, Debug)]
pub enum DropAfter {
    Age(Duration),
    Never,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub pipeline: Pipeline,
    pub payload_type: PayloadType,
    pub is_partitioned: bool,
    /// `None` leaves an age as it is.
    pub detach_after: Option<Duration>,
    pub drop_after: Option<DropAfter>,
    pub lock_timeout: Duration,
    /// Whether a new slot is synchronized to standbys, on a server that can.
    pub failover: bool,
    /// It is given what `run` needs.
    pub role: Option<Name>,
    /// The condition of a backfill, which then makes the slot.
    pub backfill: Option<String>,
    /// A table that exists must fit it.
    pub layout: Option<Layout>,
    /// The layout is one that `init` makes no table in.
    pub needs_a_table: bool,
}

pub struct Script {
    /// The part of `objects` that brings the `walpost` schema up to date.
    pub upgrade: String,
    pub objects: String,
    pub slot: String,
}

impl Script {
    pub fn new(plan: &Plan) -> Result<Self> {
        let Pipeline { table, publication, slot } = &plan.pipeline;
        let role = plan.role.as_ref().map_or("", |role| &role.text);
        // It would end the block that the name is quoted in.
        if format!("{table} {publication} {role}").contains("$walpost$") {
            return Err(Error::usage("a name cannot contain $walpost$").next("choose another"));
        }
        let (payload_type, empty_payload) = match plan.payload_type {
            PayloadType::Json => ("json", "'{}'"),
            PayloadType::Jsonb => ("jsonb", "'{}'"),
            PayloadType::Text => ("text", "''"),
            PayloadType::Bytea => ("bytea", "''"),
        };
        let (partition_clause, partitions) = match plan.is_partitioned {
            true => (
                " PARTITION BY RANGE (created_at)",
                include_str!("../../../sql/outbox/partitions.sql"),
            ),
            false => ("", "NULL; -- A plain table has no partitions."),
        };
        let entry = include_str!("../../../sql/publication_entry.sql")
            .replace("$1", "{{publication_literal}}")
            .replace("$2", "{{table_literal}}");
        let drop_after = match plan.drop_after {
            Some(DropAfter::Age(age)) => interval(age),
            Some(DropAfter::Never) => "NULL::interval".into(),
            None => "drop_after".into(),
        };
        let files = [
            ("ages", include_str!("../../../sql/outbox/retention_ages.sql")),
            ("entry", entry.as_str()),
            ("entry_of_arguments", include_str!("../../../sql/publication_entry.sql")),
            ("upgrades", include_str!("../../../sql/init/install_schema.sql")),
            ("outbox", include_str!("../../../sql/outbox/table.sql")),
            ("partitions", partitions),
            ("publication", include_str!("../../../sql/outbox/publication.sql")),
            ("schema", include_str!("../../../sql/schema/pipeline.sql")),
            ("schema_2", include_str!("../../../sql/schema/parking/tables.sql")),
            ("schema_2_leader", include_str!("../../../sql/schema/parking/leader.sql")),
            ("schema_3", include_str!("../../../sql/migrations/to_version_3.sql")),
            (
                "schema_3_default",
                include_str!("../../../sql/schema/retention/default_partition.sql"),
            ),
            ("schema_3_maintain", include_str!("../../../sql/schema/retention/maintain.sql")),
            ("schema_3_status", include_str!("../../../sql/schema/status.sql")),
            ("schema_4", include_str!("../../../sql/schema/horizon.sql")),
            (
                "role",
                if plan.role.is_some() { include_str!("../../../sql/init/role.sql") } else { "" },
            ),
            ("schema_3_retention", include_str!("../../../sql/schema/retention/drop.sql")),
        ];
        let values = [
            ("table", table.to_string()),
            ("table_literal", escape_literal(&table.to_string())),
            ("publication", publication.to_string()),
            ("publication_literal", escape_literal(&publication.text)),
            ("role", escape_identifier(role)),
            ("role_literal", escape_literal(role)),
            ("slot", escape_literal(slot.as_str())),
            ("payload_type", payload_type.into()),
            ("empty_payload", empty_payload.into()),
            ("partition_clause", partition_clause.into()),
            ("detach_after", plan.detach_after.map_or("detach_after".into(), interval)),
            ("drop_after", drop_after),
            ("backfill", escape_literal(plan.backfill.as_deref().unwrap_or_default())),
            ("unfinished", escape_literal(UNFINISHED_BACKFILL)),
            ("failover", plan.failover.to_string()),
            ("lock_timeout", format!("'{}ms'", plan.lock_timeout.as_millis())),
        ];
        let upgrade = "DO $walpost$ BEGIN PERFORM set_config('lock_timeout', {{lock_timeout}}, true);\n{{>upgrades}}\nEND $walpost$";
        let slot = match plan.backfill {
            Some(_) => include_str!("../../../sql/init/step_2_backfill.sql"),
            None => include_str!("../../../sql/init/step_2_slot.sql"),
        };
        Ok(Self {
            upgrade: fill(&include(upgrade, &files), &values),
            objects: fill(
                &include(include_str!("../../../sql/init/step_1_objects.sql"), &files),
                &values,
            ),
            slot: fill(&include(slot, &files), &values),
        })
    }

    /// Both steps, for psql or for a tool that sends a file whole.
    pub fn text(&self) -> String {
        format!("BEGIN;\n\n{}\nCOMMIT;\n\n{}", self.objects, self.slot)
    }
}

fn interval(duration: Duration) -> String {
    match duration.as_secs() {
        seconds if seconds % 86_400 == 0 => format!("interval '{} days'", seconds / 86_400),
        seconds => format!("interval '{seconds} seconds'"),
    }
}

fn include(template: &str, files: &[(&str, &str)]) -> String {
    let mut text = String::new();
    for line in template.lines() {
        let indent = &line[..line.len() - line.trim_start().len()];
        let file = files.iter().find(|(name, _)| line.trim() == format!("{{{{>{name}}}}}"));
        match file {
            Some((_, file)) => include(file, files)
                .lines()
                .for_each(|l| text.extend([format!("{indent}{l}").trim_end(), "\n"])),
            None => text.extend([line, "\n"]),
        }
    }
    text
}

/// One pass, so that a name that looks like a placeholder stays text.
fn fill(template: &str, values: &[(&str, String)]) -> String {
    let mut pieces = template.split("{{");
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (name, rest) = piece.split_once("}}").expect("each placeholder in sql/ is closed");
        let (_, value) =
            values.iter().find(|(known, _)| *known == name).expect("a known placeholder");
        text.extend([value, rest]);
    }
    text
}
