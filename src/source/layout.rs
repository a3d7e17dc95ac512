//! A layout says which column of the outbox gives which part of a Kafka record, and how the values
//! are written. The presets are defined here, and the record flags adjust them.

use std::collections::BTreeMap;

use reqwest::Url;

use super::cloud_events::{self, CloudEvents};
use super::column_check::{self, Role};
use super::encoding::SchemaFormat;
use super::expanded_json::OmittedMember;
use super::layout_column::{LayoutColumn, NamedColumn};
use super::subject::SchemaChoice;
use super::template::{HeaderTemplate, Part, Template};
use super::time_reading::TimeReading;
use super::topic_rewrite::TopicRewrite;
use super::value::{Format, Spelling};
use crate::model::advice::Step;
use crate::model::encoding::{PerPart, RecordPart};
use crate::model::error::{Error, Result};
use crate::model::event::Partitioner;
use crate::model::header;
use crate::model::name::Name;
use crate::model::table::Table;

#[derive(Clone, Debug)]
pub struct Layout {
    pub topic: Template,
    pub payload: LayoutColumn,
    pub id: Option<LayoutColumn>,
    pub key: Option<LayoutColumn>,
    pub key_template: Option<Template>,
    pub headers: Option<LayoutColumn>,
    pub version: Option<LayoutColumn>,
    pub partition: Option<LayoutColumn>,
    pub timestamp: Option<LayoutColumn>,
    pub header_columns: Vec<NamedColumn>,
    pub header_templates: Vec<HeaderTemplate>,
    /// If there are any, the value is a JSON object of the payload and these.
    pub value_members: Vec<NamedColumn>,
    pub cloud_events: Option<CloudEvents>,
    /// Each applies only if its part has a format that needs a schema.
    pub schemas: PerPart<SchemaChoice>,
    pub registry_urls: Vec<Url>,
    pub style: Style,
    /// A message may also be a JSON object whose members are the columns.
    pub reads_json_messages: bool,
    /// `time` and `order` are not part of the record. They order the rows that are read back from
    /// the table: see [`super::OrderColumns`].
    pub time: Option<Name>,
    pub order: Option<Name>,
}

/// How the columns' values are written.
#[derive(Clone, Debug, Default)]
pub struct Style {
    pub topic_prefix: String,
    /// It applies before the prefix is added.
    pub topic_rewrite: Option<TopicRewrite>,
    /// The topic that takes the place of each of these. They come from the pipeline record, and not from a flag.
    pub redirects: BTreeMap<String, String>,
    /// The payload column holds Watermill's envelope, which also gives the topic, the id and the
    /// headers.
    pub has_envelope: bool,
    pub id_header: String,
    /// If this is set, the key is the value of this header, and does not come from a column.
    pub key_header: Option<String>,
    pub key_format: Format,
    pub payload_format: Format,
    pub omitted_members: Vec<OmittedMember>,
    /// A payload of type bytea is not converted to JSON.
    pub keeps_bytea: bool,
    pub spelling: Spelling,
    pub tombstones_if_empty: bool,
    pub partitioner: Partitioner,
    pub time: TimeReading,
}

impl Layout {
    /// The layout of the table that `walpost init` creates.
    pub fn native() -> Self {
        Self {
            id: Some(LayoutColumn::optional("event_id", "--event-id-column")),
            key: Some(LayoutColumn::optional("key", "--key-column")),
            headers: Some(LayoutColumn::optional("headers", "--headers-column")),
            version: Some(LayoutColumn::optional("aggregate_version", "--version-column")),
            ..Self::minimal(Template::column(Name::exact("topic")))
        }
    }

    /// The layout of Debezium's outbox router, with its StringConverter.
    pub fn debezium() -> Self {
        let Template(route) = Template::column(Name::exact("aggregatetype"));
        let topic = [vec![Part::Text("outbox.event.".into())], route].concat();
        let mut layout = Self::minimal(Template(topic));
        layout.id = Some(LayoutColumn::optional("id", "--event-id-column"));
        layout.key = Some(LayoutColumn::optional("aggregateid", "--key-column"));
        layout.style.spelling = Spelling::Debezium;
        layout.reads_json_messages = true;
        layout
    }

    /// The layout of Watermill's forwarder, with its Kafka publisher.
    pub fn watermill() -> Self {
        let mut layout = Self::minimal(Template::default());
        layout.id = Some(LayoutColumn::optional("uuid", "--event-id-column"));
        layout.style.has_envelope = true;
        layout.style.id_header = "_watermill_message_uuid".into();
        layout.style.partitioner = Partitioner::Fnv1a;
        layout
    }

    fn minimal(topic: Template) -> Self {
        Self {
            topic,
            payload: LayoutColumn::required(Name::exact("payload"), "--payload-column"),
            id: None,
            key: None,
            key_template: None,
            headers: None,
            version: None,
            partition: None,
            timestamp: None,
            header_columns: Vec::new(),
            header_templates: Vec::new(),
            value_members: Vec::new(),
            cloud_events: None,
            schemas: PerPart::new(SchemaChoice::by_topic),
            registry_urls: Vec::new(),
            style: Style { id_header: header::ID.into(), ..Style::default() },
            reads_json_messages: false,
            time: None,
            order: None,
        }
    }

    /// A layout that gives the same topics, and reads as few columns as possible.
    pub fn topic_only(&self) -> Self {
        let Self { topic, payload, style, .. } = self.clone();
        Self { payload, style, ..Self::minimal(topic) }
    }

    /// The topic, if it is the same for every row.
    pub fn fixed_topic(&self) -> Option<String> {
        let topic = self.topic.fixed()?;
        let rewritten = self.style.topic_rewrite.as_ref().and_then(|it| it.apply(&topic));
        let topic = self.prefixed(&rewritten.unwrap_or(topic));
        Some(self.style.redirects.get(&topic).cloned().unwrap_or(topic))
    }

    pub fn prefixed(&self, topic: &str) -> String {
        format!("{}{topic}", self.style.topic_prefix)
    }

    /// The parts of the record that are encoded against a registered schema.
    pub fn encoded_parts(&self) -> impl Iterator<Item = (RecordPart, SchemaFormat, &SchemaChoice)> {
        let formats = [self.style.key_format, self.style.payload_format];
        let parts = RecordPart::BOTH.into_iter().zip(formats);
        parts
            .filter_map(|(part, format)| Some((part, format.schema_format()?, &self.schemas[part])))
    }

    /// Every column that the record is made from.
    pub(super) fn columns(&self) -> impl Iterator<Item = &LayoutColumn> {
        self.roles().map(|(column, _)| column)
    }

    fn roles(&self) -> impl Iterator<Item = (&LayoutColumn, Role)> {
        let optional = [
            (&self.id, Role::Other),
            (&self.key, Role::Other),
            (&self.headers, Role::Headers),
            (&self.version, Role::Other),
            (&self.partition, Role::Partition),
            (&self.timestamp, Role::Timestamp),
        ];
        let attributes = self.cloud_events.iter().flat_map(|it| [&it.event_type, &it.time]);
        let optional = optional.into_iter().chain(attributes.map(|column| (column, Role::Other)));
        let payload = if self.style.has_envelope { Role::Envelope } else { Role::Payload };
        let named = self.header_columns.iter().chain(&self.value_members);
        let templates = (self.header_templates.iter().map(|header| &header.value))
            .chain(&self.key_template)
            .chain(self.encoded_parts().flat_map(|(_, _, schema)| schema.templates()));
        roles_in(&self.topic, Role::Topic)
            .chain([(&self.payload, payload)])
            .chain(optional.filter_map(|(column, role)| Some((column.as_ref()?, role))))
            .chain(named.map(|named| (&named.column, Role::Other)))
            .chain(templates.flat_map(|template| roles_in(template, Role::Other)))
    }

    /// The columns of the preset that a table need not have.
    pub fn optional_columns(&self) -> impl Iterator<Item = &LayoutColumn> {
        self.columns().filter(|column| column.is_optional)
    }

    /// A warning if the table lacks the preset's key column.
    pub fn no_key_warning(&self, table: &Table) -> Option<String> {
        self.key.as_ref().filter(|key| table.column(&key.name).is_none()).map(|_| {
            format!(
                "{table} has no key column, so its events have no order in Kafka: see --key-column"
            )
        })
    }

    /// A warning if a new version in the registry would change the bytes of every key.
    pub fn unpinned_key_warning(&self) -> Option<Error> {
        let mut parts = self.encoded_parts();
        parts.any(|(part, _, schema)| part == RecordPart::Key && schema.version.is_none()).then(|| {
            Error::usage("keys are encoded against the latest version of their subject")
                .note("A new version moves keys to other partitions, where their new events are not ordered after their old ones.")
                .next("give today's version with --key-subject-version")
        })
    }

    /// In a set, the key column is not optional. A table that lacks it has more likely lost it than never had it.
    pub fn check_key_in_set(&self, table: &Table) -> Result<()> {
        let Some(key) = self.key.as_ref().filter(|key| table.column(&key.name).is_none()) else {
            return Ok(());
        };
        Err(Error::fatal(format!(
            "table {table} has no column {}, so its events would have no order",
            key.name
        ))
        .note(table.list_of_columns())
        .next("add the column, or name the one that all the tables have with --key-column")
        .or("give --key-column '' to send the events of all the tables without keys"))
    }

    /// The names of the layout's columns that the table lacks.
    pub fn absent_columns(&self, table: &Table) -> Vec<&str> {
        let absent = self.columns().filter(|column| table.column(&column.name).is_none());
        absent.map(|column| column.name.text.as_str()).collect()
    }

    /// Checks that the table has, and publishes, the columns that the layout reads, and that their
    /// types can serve.
    pub fn check(&self, table: &Table) -> Result<()> {
        self.faults(table).next().map_or(Ok(()), Err)
    }

    /// The part of [`Self::check`] that still applies while streaming. A missing column is not an
    /// error then, because it may only have been renamed.
    pub fn check_published(&self, table: &Table) -> Result<()> {
        self.unpublished(table).next().map_or(Ok(()), Err)
    }

    /// The part of [`Self::check`] for a layout that flags may still change. If the table plainly has
    /// another layout, only its payload column is judged.
    pub fn check_types(&self, table: &Table) -> Result<()> {
        let fits = self.columns().all(|it| it.is_optional || table.column(&it.name).is_some());
        let mut judged = self.roles().filter(|&(_, role)| fits || role == Role::Payload);
        judged.find_map(|(it, role)| column_check::wrong_type(table, it, role)).map_or(Ok(()), Err)
    }

    /// Every error that [`Self::check`] can find, so that `doctor` can list them all.
    pub fn faults(&self, table: &Table) -> impl Iterator<Item = Error> {
        let missing = self
            .columns()
            .filter(|column| !column.is_optional && table.column(&column.name).is_none());
        let fault = move |LayoutColumn { name: column, flag, .. }: &LayoutColumn| {
            Error::fatal(format!("table {table} has no column {column}"))
                .note(table.list_of_columns())
                .next(format!("name the right one with {flag}"))
        };
        let wrong_types =
            self.roles().filter_map(|(column, role)| column_check::wrong_type(table, column, role));
        (missing.map(fault).chain(wrong_types).chain(self.unpublished(table)))
            .chain(self.no_cloud_event_id(table))
    }

    fn no_cloud_event_id(&self, table: &Table) -> Option<Error> {
        self.cloud_events.as_ref().filter(|_| !self.style.has_envelope)?;
        let has_column =
            self.id.iter().chain(&self.headers).any(|it| table.column(&it.name).is_some());
        let mut headers = (self.header_columns.iter().map(|it| &it.name))
            .chain(self.header_templates.iter().map(|it| &it.name));
        (!has_column && !headers.any(|name| name == cloud_events::ID)).then(|| {
            Error::fatal(format!("a CloudEvent needs an id, and no column of {table} gives one"))
                .note(table.list_of_columns())
                .next("name the column with --event-id-column")
        })
    }

    fn unpublished(&self, table: &Table) -> impl Iterator<Item = Error> {
        self.columns().filter_map(move |LayoutColumn { name: column, flag, .. }| {
            let (_, found) = table.column(column).filter(|(_, found)| !found.published)?;
            let error = Error::fatal(format!("column {column} of {table} is not published"));
            Some(match &found.to_publish {
                Some(sql) => error
                    .note("It is generated, or left out of the publication's column list.")
                    .next(Step::sql(sql).lead_in("to publish it, and every other column like it"))
                    .or(format!("name another with {flag}")),
                None => error
                    .note("It is generated. Postgres publishes such a column only from version 18, and only if it is stored.")
                    .next(format!("name another with {flag}, or have a trigger fill an ordinary column")),
            })
        })
    }
}

/// `role` is that of a column whose whole value the template takes.
fn roles_in(template: &Template, role: Role) -> impl Iterator<Item = (&LayoutColumn, Role)> {
    template
        .values()
        .map(move |it| (&it.column, if it.path.is_empty() { role } else { Role::Json }))
}
