//! The flags that say how a row becomes a record.

use std::str::FromStr;

use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};

use super::schema_flags::SchemaFlags;
use crate::model::error::{Error, Result};
use crate::model::event::Partitioner;
use crate::model::header;
use crate::model::name::Name;
use crate::source::{
    CloudEvents, CloudEventsSource, Format, HeaderTemplate, Layout, LayoutColumn, NamedColumn,
    OmittedMember, Spelling, Template, TimeReading, TimeUnit, TimeZone, TopicRewrite,
    is_legal_topic,
};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Preset {
    /// The table that `walpost init` creates
    Native,
    /// The table of Debezium's outbox router, sent as Debezium sends it with StringConverter
    Debezium,
    /// The table of Watermill's forwarder, sent as Watermill's Kafka publisher sends it
    Watermill,
}

/// The name of a column that a layout can do without. The empty string means no column.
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
    /// Say which kind of outbox table you have.
    ///
    /// This sets the defaults of the other record flags, which say how a row becomes a Kafka
    /// record. The defaults shown are those of `native`. Commands other than `run` take the
    /// record flags that you leave out from the last `run`. Try them with `walpost doctor --sample 3`.
    #[arg(long, env = "WALPOST_LAYOUT", default_value = "native", ignore_case = true)]
    layout: Preset,
    /// Take the topic from this column [default: topic]
    #[arg(long, env = "WALPOST_TOPIC_COLUMN", value_name = "COLUMN")]
    topic_column: Option<Name>,
    /// Send to this topic instead of reading the topic from a column.
    ///
    /// A column's name in braces stands for its value, as in `orders.{event_type}`, and
    /// `{payload->customer->id}` stands for a member of a JSON column. `{@schema}` and `{@table}` stand for
    /// the schema and the name of the row's table. If a value is NULL or missing, the event is poison.
    #[arg(long, env = "WALPOST_TOPIC_TEMPLATE", value_name = "TEMPLATE")]
    #[arg(conflicts_with = "topic_column")]
    topic_template: Option<Template>,
    /// Rewrite each topic that this regular expression matches as a whole.
    ///
    /// It applies before --topic-prefix. Any other topic stays as it is.
    #[arg(long, env = "WALPOST_TOPIC_REGEX", value_name = "REGEX", requires = "topic_replacement")]
    topic_regex: Option<String>,
    /// Replace the match of --topic-regex with this text, in which `$1` or `${name}` stands for a group.
    #[arg(long, env = "WALPOST_TOPIC_REPLACEMENT", value_name = "TEXT", requires = "topic_regex")]
    topic_replacement: Option<String>,
    /// Put this text before the name of every topic, including the dead-letter topic.
    #[arg(long, env = "WALPOST_TOPIC_PREFIX", value_name = "TEXT", value_parser = prefix)]
    topic_prefix: Option<String>,
    /// Take the record's value from this column [default: payload]
    ///
    /// In the text format, a NULL is sent as a tombstone.
    #[arg(long, env = "WALPOST_PAYLOAD_COLUMN", value_name = "COLUMN")]
    payload_column: Option<Name>,
    /// Write the record's value in this format [default: text]
    ///
    /// With a schema, the payload must be JSON that fits it exactly, or the event is poison.
    #[arg(long, env = "WALPOST_PAYLOAD_FORMAT", value_name = "FORMAT")]
    payload_format: Option<Format>,
    /// With `--payload-format expanded-json`, leave these members out of each object, as Debezium does
    /// by default.
    #[arg(long, env = "WALPOST_OMIT_MEMBERS", value_name = "KINDS", value_delimiter = ',')]
    omit_members: Vec<OmittedMember>,
    /// With `--payload-format json` or `expanded-json`, send a bytea payload as its bytes, and not as base64.
    ///
    /// That is what Debezium's BinaryDataConverter does if JsonConverter is its delegate.
    #[arg(long, env = "WALPOST_RAW_BYTEA", value_parser = BoolishValueParser::new())]
    raw_bytea: bool,
    /// Make the record's value a JSON object, with the member "payload" and with this column as another member.
    ///
    /// That is Debezium's `envelope` placement. It needs --payload-format json or expanded-json. You can
    /// repeat the flag. The variable takes one member on each line.
    #[arg(long, env = "WALPOST_VALUE_MEMBER", value_name = "NAME=COLUMN", value_delimiter = '\n')]
    #[arg(value_parser = |text: &str| NamedColumn::parse(text, "--value-member"))]
    value_member: Vec<NamedColumn>,
    /// Send a tombstone if the payload is NULL, or is empty or blank text.
    #[arg(long, env = "WALPOST_TOMBSTONE_IF_EMPTY", value_parser = BoolishValueParser::new())]
    tombstone_if_empty: bool,
    /// Take the record's key from this column [default: key]
    ///
    /// Kafka keeps the order only of events that have the same topic and key. Give '' to send
    /// records without a key, which have no order among them.
    #[arg(long, env = "WALPOST_KEY_COLUMN", value_name = "COLUMN")]
    key_column: Option<OptionalColumn>,
    /// Take the record's key from this header, or from this entry of Watermill's metadata.
    #[arg(long, env = "WALPOST_KEY_HEADER", value_name = "NAME", value_parser = header_name)]
    #[arg(conflicts_with_all = ["key_column", "key_format"])]
    key_header: Option<String>,
    /// Make the record's key from this template, such as `{tenant_id}:{order_id}`.
    ///
    /// It is filled in as --topic-template is. A template that begins with `{{` gives a JSON object, as
    /// `{{"id": {order_id}}}` does.
    #[arg(long, env = "WALPOST_KEY_TEMPLATE", value_name = "TEMPLATE", value_parser = Template::for_key)]
    #[arg(conflicts_with_all = ["key_column", "key_header"])]
    key_template: Option<Template>,
    /// Write the record's key in this format [default: text]
    ///
    /// Another format can put a key in another partition, where its new events are not ordered
    /// after its old ones.
    #[arg(long, env = "WALPOST_KEY_FORMAT", value_name = "FORMAT")]
    key_format: Option<Format>,
    /// Choose a key's partition with this hash [default: murmur2]
    ///
    /// Use the hash of the producer that wrote the topic before. Otherwise keys move to other
    /// partitions, where their new events are not ordered after their old ones.
    #[arg(long, env = "WALPOST_PARTITIONER", value_name = "HASH")]
    partitioner: Option<Partitioner>,
    /// Take the partition's number from this column.
    ///
    /// If the column is NULL, the key chooses the partition. A key's events are then in order only
    /// within each partition.
    #[arg(long, env = "WALPOST_PARTITION_COLUMN", value_name = "COLUMN")]
    partition_column: Option<OptionalColumn>,
    /// Take the record's timestamp from this column.
    ///
    /// It may hold timestamps, dates, or numbers that count from 1970. Without this flag, or if the
    /// column is NULL, the timestamp is the time of sending. An old timestamp can make the broker
    /// expire a late event at once.
    #[arg(long, env = "WALPOST_TIMESTAMP_COLUMN", value_name = "COLUMN")]
    timestamp_column: Option<OptionalColumn>,
    /// Take the event's id from this column [default: event_id]
    ///
    /// Consumers can use the id to drop duplicates, and `verify` and `recover` need it to find an
    /// event in Kafka. Give '' if the table has no such column.
    #[arg(long, env = "WALPOST_EVENT_ID_COLUMN", value_name = "COLUMN")]
    event_id_column: Option<OptionalColumn>,
    /// Send the event's id in the header with this name [default: id]
    #[arg(long, env = "WALPOST_ID_HEADER", value_name = "NAME", value_parser = header_name)]
    id_header: Option<String>,
    /// Take the record's headers from this column [default: headers]
    ///
    /// It holds a JSON object, a JSON list of keys and values, or an hstore. Give '' if the table has no such column.
    #[arg(long, env = "WALPOST_HEADERS_COLUMN", value_name = "COLUMN")]
    headers_column: Option<OptionalColumn>,
    /// Send this column as the header "aggregate-version" [default: aggregate_version]
    ///
    /// walpost warns if a key's versions do not go up by one, and sorts by version when it sends
    /// rows from the table. Give '' if the table has no such column.
    #[arg(long, env = "WALPOST_VERSION_COLUMN", value_name = "COLUMN")]
    version_column: Option<OptionalColumn>,
    /// Send a column as a header with this name.
    ///
    /// For the name `traceparent`, the column may also hold a trace context as Quarkus stores it. You can
    /// repeat the flag. The variable takes one header on each line.
    #[arg(long, env = "WALPOST_HEADER", value_name = "NAME=COLUMN", value_delimiter = '\n')]
    #[arg(value_parser = |text: &str| NamedColumn::parse(text, "--header"))]
    header: Vec<NamedColumn>,
    /// Send a header with this name, whose value is filled in as --topic-template is.
    ///
    /// For example, `tenant={@schema}` tells tenants apart, and a template with no braces is a constant.
    /// Write `{note?}` if a NULL should give a null header, and not a poison event. You can repeat the
    /// flag. The variable takes one header on each line.
    #[arg(
        long,
        env = "WALPOST_HEADER_TEMPLATE",
        value_name = "NAME=TEMPLATE",
        value_delimiter = '\n'
    )]
    header_template: Vec<HeaderTemplate>,
    /// Add the headers of a CloudEvent in binary mode, with this URI or path as its source.
    ///
    /// Its id is the event's id, and its time is from --timestamp-column or else from --time-column.
    #[arg(long, env = "WALPOST_CLOUDEVENTS_SOURCE", value_name = "SOURCE")]
    cloudevents_source: Option<CloudEventsSource>,
    /// Take the CloudEvent's type from this column [default: type, and the topic if there is no such column]
    #[arg(
        long,
        env = "WALPOST_TYPE_COLUMN",
        value_name = "COLUMN",
        requires = "cloudevents_source"
    )]
    type_column: Option<OptionalColumn>,
    /// Write booleans, dates and times in keys and headers as this program does [default: postgres]
    #[arg(long, env = "WALPOST_SPELLING", value_name = "WHOSE")]
    spelling: Option<Spelling>,
    /// Take the time at which a row was written from this column [default: created_at]
    ///
    /// It may hold timestamps, dates, or numbers that count from 1970. Commands that read the
    /// table use it, for example for --since and --until, and so does --cloudevents-source.
    #[arg(long, env = "WALPOST_TIME_COLUMN", value_name = "COLUMN")]
    time_column: Option<Name>,
    /// Read times that have no zone as times of this zone, such as UTC or Europe/Berlin.
    ///
    /// It applies to --timestamp-column, which is otherwise read as UTC, and to --time-column, for
    /// which walpost otherwise allows for both UTC and the server's zone.
    #[arg(long, env = "WALPOST_TIME_ZONE", value_name = "ZONE")]
    time_zone: Option<TimeZone>,
    /// Read times that are numbers in this unit [default: the unit that gives a date from 1973 to
    /// 2286]
    ///
    /// It applies to --timestamp-column and --time-column.
    #[arg(long, env = "WALPOST_TIME_UNIT", value_name = "UNIT")]
    time_unit: Option<TimeUnit>,
    /// Sort rows that have no version by this number or timestamp column [default: id or offset,
    /// if it is an integer]
    ///
    /// It applies only to rows that `replay`, `recover` or a backfill sends from the table. `run`
    /// always sends in commit order.
    #[arg(long, env = "WALPOST_ORDER_COLUMN", value_name = "COLUMN")]
    order_column: Option<Name>,
    #[command(flatten)]
    schemas: SchemaFlags,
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
        name if header::is_reserved(name) => {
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
            layout.payload.name = column;
        }
        let has_other_key = self.key_header.is_some() || self.key_template.is_some();
        let no_column = has_other_key.then_some(OptionalColumn(None));
        for (setting, given, flag) in [
            (&mut layout.key, self.key_column.or(no_column), "--key-column"),
            (&mut layout.id, self.event_id_column, "--event-id-column"),
            (&mut layout.headers, self.headers_column, "--headers-column"),
            (&mut layout.version, self.version_column, "--version-column"),
            (&mut layout.partition, self.partition_column, "--partition-column"),
            (&mut layout.timestamp, self.timestamp_column, "--timestamp-column"),
        ] {
            if let Some(OptionalColumn(column)) = given {
                *setting = column.map(|column| LayoutColumn::required(column, flag));
            }
        }
        (layout.header_columns, layout.header_templates) = (self.header, self.header_template);
        (layout.key_template, layout.value_members) = (self.key_template, self.value_member);
        (layout.time, layout.order) = (self.time_column, self.order_column);
        layout.cloud_events =
            self.cloudevents_source.map(|it| cloud_events(it, self.type_column, &layout));
        self.schemas.apply(&mut layout);

        let style = &mut layout.style;
        style.topic_prefix = self.topic_prefix.unwrap_or_default();
        style.topic_rewrite =
            self.topic_regex.zip(self.topic_replacement).map(topic_rewrite).transpose()?;
        (style.omitted_members, style.keeps_bytea) = (self.omit_members, self.raw_bytea);
        style.id_header = self.id_header.unwrap_or(style.id_header.clone());
        style.key_header = self.key_header;
        style.key_format = self.key_format.unwrap_or_default();
        style.payload_format = self.payload_format.unwrap_or_default();
        style.spelling = self.spelling.unwrap_or(style.spelling);
        style.tombstones_if_empty = self.tombstone_if_empty;
        style.partitioner = self.partitioner.unwrap_or(style.partitioner);
        style.time = TimeReading { unit: self.time_unit, zone: self.time_zone };
        check_combination(&layout)?;
        Ok(layout)
    }
}

fn topic_rewrite((pattern, replacement): (String, String)) -> Result<TopicRewrite> {
    TopicRewrite::new(pattern.trim(), replacement.trim())
        .map_err(|why| Error::usage(why).next("correct --topic-regex or --topic-replacement"))
}

fn cloud_events(
    source: CloudEventsSource,
    type_column: Option<OptionalColumn>,
    layout: &Layout,
) -> CloudEvents {
    let event_type = match type_column {
        Some(OptionalColumn(name)) => {
            name.map(|name| LayoutColumn::required(name, "--type-column"))
        }
        None => Some(LayoutColumn::optional("type", "--type-column")),
    };
    let time = match layout.time.clone() {
        Some(name) => LayoutColumn::required(name, "--time-column"),
        None => LayoutColumn::optional("created_at", "--time-column"),
    };
    CloudEvents { source, event_type, time: layout.timestamp.clone().or(Some(time)) }
}

fn check_combination(Layout { style, value_members, .. }: &Layout) -> Result<()> {
    let (format, mut names) = (style.payload_format, vec!["payload"]);
    names.extend(value_members.iter().map(|member| member.name.as_str()));
    let (cause, fix) =
        if style.has_envelope && (style.tombstones_if_empty || format.is_connect_json()) {
            (
                "--layout watermill sends each payload as its envelope has it",
                "remove --payload-format and --tombstone-if-empty",
            )
        } else if !value_members.is_empty() && !format.is_connect_json() {
            (
                "--value-member needs a payload that is written as JSON",
                "add --payload-format expanded-json, or json to have the payload as a string",
            )
        } else if (1..names.len()).any(|index| names[..index].contains(&names[index])) {
            (
                "two members of the value would have the same name",
                "give each --value-member a name of its own, other than payload",
            )
        } else if !style.omitted_members.is_empty() && !format.is_connect_json() {
            (
                "--omit-members applies only to expanded JSON",
                "add --payload-format expanded-json, or remove --omit-members",
            )
        } else {
            return Ok(());
        };
    Err(Error::usage(cause).next(fix))
}
