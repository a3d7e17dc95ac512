//! The flags that say how a row becomes a record.

use std::str::FromStr;

use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};

use crate::model::error::{Error, Result};
use crate::model::event::Partitioner;
use crate::model::header;
use crate::model::name::Name;
use crate::source::{Format, HeaderColumn, Layout, Source, Spelling, Template, is_legal_topic};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Preset {
    /// The table that init makes
    Native,
    /// The table of Debezium's outbox router, and its records with StringConverter
    Debezium,
    /// The table of Watermill's forwarder, and the records of its Kafka publisher
    Watermill,
}

/// A column that a record can do without; the empty string is none.
#[derive(Clone)]
struct OptionalColumn(Option<Name>);

impl FromStr for OptionalColumn {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        (!text.is_empty()).then(|| text.parse()).transpose().map(Self)
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Record")]
pub struct LayoutFlags {
    /// Presets the flags below, whose defaults are given for native
    #[arg(long, env = "WALPOST_LAYOUT", default_value = "native", ignore_case = true)]
    layout: Preset,
    /// Gives the topic [default: topic]
    #[arg(long, env = "WALPOST_TOPIC_COLUMN", value_name = "COLUMN")]
    topic_column: Option<Name>,
    /// A fixed topic, or one with columns in braces: orders.{event_type}
    #[arg(long, env = "WALPOST_TOPIC_TEMPLATE", value_name = "TEMPLATE")]
    #[arg(conflicts_with = "topic_column")]
    topic_template: Option<Template>,
    /// Goes before the name of each event's topic, and of the dead-letter topic
    #[arg(long, env = "WALPOST_TOPIC_PREFIX", value_name = "TEXT", value_parser = prefix)]
    topic_prefix: Option<String>,
    /// Gives the value [default: payload]
    #[arg(long, env = "WALPOST_PAYLOAD_COLUMN", value_name = "COLUMN")]
    payload_column: Option<Name>,
    /// How the value is written [default: text]
    #[arg(long, env = "WALPOST_PAYLOAD_FORMAT", value_name = "FORMAT")]
    payload_format: Option<Format>,
    /// Sends a tombstone for a payload that is empty or blank, as for NULL
    #[arg(long, env = "WALPOST_TOMBSTONE_IF_EMPTY", value_parser = BoolishValueParser::new())]
    tombstone_if_empty: bool,
    /// Gives the key; '' for none [default: key]
    #[arg(long, env = "WALPOST_KEY_COLUMN", value_name = "COLUMN")]
    key_column: Option<OptionalColumn>,
    /// Takes the key from this header, or from this entry of Watermill's metadata
    #[arg(long, env = "WALPOST_KEY_HEADER", value_name = "NAME", value_parser = header_name)]
    #[arg(conflicts_with_all = ["key_column", "key_format"])]
    key_header: Option<String>,
    /// How the key column is written [default: text]
    #[arg(long, env = "WALPOST_KEY_FORMAT", value_name = "FORMAT")]
    key_format: Option<Format>,
    /// How a key picks its partition [default: murmur2]
    #[arg(long, env = "WALPOST_PARTITIONER", value_name = "HASH")]
    partitioner: Option<Partitioner>,
    /// Gives the partition; where it is NULL, the key does
    #[arg(long, env = "WALPOST_PARTITION_COLUMN", value_name = "COLUMN")]
    partition_column: Option<Name>,
    /// Gives the record's timestamp; where it is NULL, that is the time of sending
    #[arg(long, env = "WALPOST_TIMESTAMP_COLUMN", value_name = "COLUMN")]
    timestamp_column: Option<Name>,
    /// Gives the event's id; '' for none [default: event_id]
    #[arg(long, env = "WALPOST_EVENT_ID_COLUMN", value_name = "COLUMN")]
    event_id_column: Option<OptionalColumn>,
    /// The header that carries that id [default: id]
    #[arg(long, env = "WALPOST_ID_HEADER", value_name = "NAME", value_parser = header_name)]
    id_header: Option<String>,
    /// Holds a JSON object of headers; '' for none [default: headers]
    #[arg(long, env = "WALPOST_HEADERS_COLUMN", value_name = "COLUMN")]
    headers_column: Option<OptionalColumn>,
    /// Gives the header "aggregate-version"; '' for none [default: aggregate_version]
    #[arg(long, env = "WALPOST_VERSION_COLUMN", value_name = "COLUMN")]
    version_column: Option<OptionalColumn>,
    /// Sends a column as a header; repeatable
    #[arg(long, env = "WALPOST_HEADER", value_name = "NAME=COLUMN", value_delimiter = '\n')]
    header: Vec<HeaderColumn>,
    /// How booleans, dates and times are written in keys and headers [default: postgres]
    #[arg(long, env = "WALPOST_SPELLING", value_name = "WHOSE")]
    spelling: Option<Spelling>,
    /// Says when a row was written, for commands that read the table [default: created_at]
    #[arg(long, env = "WALPOST_TIME_COLUMN", value_name = "COLUMN")]
    time_column: Option<Name>,
    /// Orders rows with no version that are sent from the table [default: id or offset, if an integer]
    #[arg(long, env = "WALPOST_ORDER_COLUMN", value_name = "COLUMN")]
    order_column: Option<Name>,
}

fn prefix(text: &str) -> Result<String, &'static str> {
    match is_legal_topic(&format!("{}x", text.trim())) {
        true => Ok(text.trim().into()),
        false => Err("a topic's name has only a-z, A-Z, 0-9, '.', '_' and '-'"),
    }
}

fn header_name(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        "" => Err("a header needs a name"),
        name if name.starts_with(header::RESERVED_PREFIX) || name == header::AGGREGATE_VERSION => {
            Err("that is the name of another of walpost's headers")
        }
        name => Ok(name.into()),
    }
}

impl LayoutFlags {
    pub fn is_native(&self) -> bool {
        self.layout == Preset::Native
    }

    pub fn layout(self) -> Result<Layout> {
        let mut layout = match self.layout {
            Preset::Native => Layout::native(),
            Preset::Debezium => Layout::debezium(),
            Preset::Watermill => Layout::watermill(),
        };
        if let Some(topic) = self.topic_template.or(self.topic_column.map(Template::column)) {
            layout.topic = topic;
        }
        if let Some(column) = self.payload_column {
            layout.payload.column = column;
        }
        let no_column = self.key_header.as_ref().map(|_| OptionalColumn(None));
        let named = |name: Option<Name>| Some(OptionalColumn(name));
        for (source, given, flag) in [
            (&mut layout.key, self.key_column.or(no_column), "--key-column"),
            (&mut layout.id, self.event_id_column, "--event-id-column"),
            (&mut layout.headers, self.headers_column, "--headers-column"),
            (&mut layout.version, self.version_column, "--version-column"),
            (&mut layout.partition, named(self.partition_column), "--partition-column"),
            (&mut layout.timestamp, named(self.timestamp_column), "--timestamp-column"),
        ] {
            if let Some(OptionalColumn(column)) = given {
                *source = column.map(|column| Source::required(column, flag));
            }
        }
        layout.header_columns = self.header;
        (layout.time, layout.order) = (self.time_column, self.order_column);

        let style = &mut layout.style;
        style.topic_prefix = self.topic_prefix.unwrap_or_default();
        style.id_header = self.id_header.unwrap_or(style.id_header.clone());
        style.key_header = self.key_header;
        style.key_format = self.key_format.unwrap_or_default();
        style.payload_format = self.payload_format.unwrap_or_default();
        style.spelling = self.spelling.unwrap_or(style.spelling);
        style.tombstones_if_empty = self.tombstone_if_empty;
        style.partitioner = self.partitioner.unwrap_or(style.partitioner);
        if style.has_envelope && (style.tombstones_if_empty || style.payload_format != Format::Text)
        {
            return Err(Error::usage(
                "--layout watermill sends each payload as its envelope has it",
            )
            .next("remove --payload-format and --tombstone-if-empty"));
        }
        Ok(layout)
    }
}
