//! Fills in the files of `sql/`. `init` runs exactly what `--print-sql` prints.
//!
//! In those files `{{name}}` is a value, already quoted, and a line `{{>name}}` is another file.

use std::time::Duration;

use postgres_protocol::escape::escape_literal;

use crate::error::{Error, Result};
use crate::name::Pipeline;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum PayloadType {
    Json,
    Jsonb,
    Text,
    Bytea,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub pipeline: Pipeline,
    pub payload_type: PayloadType,
    /// `None` makes a plain table.
    pub detach_after: Option<Duration>,
    pub lock_timeout: Duration,
    /// Whether a new slot is synchronized to standbys, on a server that can.
    pub failover: bool,
}

pub struct Script {
    pub objects: String,
    pub slot: String,
}

impl Script {
    pub fn new(plan: &Plan) -> Result<Self> {
        let Pipeline { table, publication, slot } = &plan.pipeline;
        // It would end the block that the name is quoted in.
        if format!("{table} {publication}").contains("$walpost$") {
            return Err(Error::usage("a name cannot contain $walpost$").next("choose another"));
        }
        let (payload_type, empty_payload) = match plan.payload_type {
            PayloadType::Json => ("json", "'{}'"),
            PayloadType::Jsonb => ("jsonb", "'{}'"),
            PayloadType::Text => ("text", "''"),
            PayloadType::Bytea => ("bytea", "''"),
        };
        let (partition_clause, partitions) = match plan.detach_after {
            Some(_) => {
                (" PARTITION BY RANGE (created_at)", include_str!("../../sql/partitions.sql"))
            }
            None => ("", "NULL; -- A plain table has no partitions."),
        };
        let entry = include_str!("../../sql/entry.sql")
            .replace("$1", "{{publication_literal}}")
            .replace("$2", "{{table_literal}}");
        let files = [
            ("entry", entry.as_str()),
            ("outbox", include_str!("../../sql/outbox.sql")),
            ("partitions", partitions),
            ("publication", include_str!("../../sql/publication.sql")),
            ("schema", include_str!("../../sql/schema.sql")),
            ("schema_2", include_str!("../../sql/schema_2.sql")),
            ("schema_2_leader", include_str!("../../sql/schema_2_leader.sql")),
        ];
        let values = [
            ("table", table.to_string()),
            ("table_literal", escape_literal(&table.to_string())),
            ("publication", publication.to_string()),
            ("publication_literal", escape_literal(&publication.text)),
            ("slot", escape_literal(slot.as_str())),
            ("payload_type", payload_type.into()),
            ("empty_payload", empty_payload.into()),
            ("partition_clause", partition_clause.into()),
            ("detach_after", interval(plan.detach_after.unwrap_or_default())),
            ("failover", plan.failover.to_string()),
            ("lock_timeout", format!("'{}ms'", plan.lock_timeout.as_millis())),
        ];
        Ok(Self {
            objects: fill(&include(include_str!("../../sql/objects.sql"), &files), &values),
            slot: fill(&include(include_str!("../../sql/slot.sql"), &files), &values),
        })
    }

    /// Both steps, for psql or for a tool that sends a file whole.
    pub fn text(&self) -> String {
        format!("BEGIN;\n\n{}\nCOMMIT;\n\n{}", self.objects, self.slot)
    }
}

fn interval(duration: Duration) -> String {
    match duration.as_secs() {
        seconds if seconds % 86_400 == 0 => format!("'{} days'", seconds / 86_400),
        seconds => format!("'{seconds} seconds'"),
    }
}

fn include(template: &str, files: &[(&str, &str)]) -> String {
    let mut text = String::new();
    for line in template.lines() {
        let indent = &line[..line.len() - line.trim_start().len()];
        let file = files.iter().find(|(name, _)| line.trim() == format!("{{{{>{name}}}}}"));
        match file {
            Some((_, file)) => {
                file.lines().for_each(|l| text.extend([format!("{indent}{l}").trim_end(), "\n"]))
            }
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
