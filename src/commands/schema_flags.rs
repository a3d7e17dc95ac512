//! The record flags that say where the schema of a key or a value is.

use clap::Args;
use reqwest::Url;

use crate::model::encoding::RecordPart;
use crate::model::error::{self, Error};
use crate::source::encoding::SchemaFormat;
use crate::source::{Layout, SchemaChoice, Template};

/// `None` means the latest.
#[derive(Clone)]
struct Version(Option<u32>);

#[derive(Args, Clone)]
#[command(next_help_heading = "Record")]
pub struct SchemaFlags {
    /// Get schemas from the registry at this URL, which has Confluent's API.
    ///
    /// The formats `avro`, `protobuf` and `json-schema` need it. walpost never registers a schema.
    /// Several URLs, separated by commas, are tried in order.
    #[arg(long, env = "WALPOST_SCHEMA_REGISTRY", hide_env_values = true, value_name = "URL")]
    #[arg(value_delimiter = ',', value_parser = registry_url)]
    schema_registry: Vec<Url>,
    /// Encode the payload against the schema of this subject [default: {@topic}-value]
    ///
    /// It is filled in as --topic-template is, and `{@topic}` stands for the record's topic.
    #[arg(long, env = "WALPOST_SUBJECT_TEMPLATE", value_name = "TEMPLATE")]
    #[arg(value_parser = |text: &str| Template::for_schema(text, "--subject-template"))]
    subject_template: Option<Template>,
    /// Use this version of each of those subjects [default: latest]
    #[arg(long, env = "WALPOST_SUBJECT_VERSION", value_name = "VERSION", value_parser = version)]
    subject_version: Option<Version>,
    /// Encode the payload as this message of a Protobuf schema [default: the message whose full name
    /// ends the subject, or else the first message]
    #[arg(long, env = "WALPOST_PROTOBUF_MESSAGE", value_name = "TEMPLATE")]
    #[arg(value_parser = |text: &str| Template::for_schema(text, "--protobuf-message"))]
    protobuf_message: Option<Template>,
    /// Encode the key against the schema of this subject [default: {@topic}-key]
    #[arg(long, env = "WALPOST_KEY_SUBJECT_TEMPLATE", value_name = "TEMPLATE")]
    #[arg(value_parser = |text: &str| Template::for_schema(text, "--key-subject-template"))]
    key_subject_template: Option<Template>,
    /// Use this version of each subject of keys [default: latest]
    ///
    /// Give a number. A key begins with its schema's id, so a new version moves keys to other
    /// partitions, where their new events are not ordered after their old ones.
    #[arg(long, env = "WALPOST_KEY_SUBJECT_VERSION", value_name = "VERSION", value_parser = version)]
    key_subject_version: Option<Version>,
    /// Encode the key as this message of a Protobuf schema [default: as for --protobuf-message]
    #[arg(long, env = "WALPOST_KEY_PROTOBUF_MESSAGE", value_name = "TEMPLATE")]
    #[arg(value_parser = |text: &str| Template::for_schema(text, "--key-protobuf-message"))]
    key_protobuf_message: Option<Template>,
}

/// The URL is stored in the pipeline record, so it must hold no secret.
pub fn registry_url(text: &str) -> Result<Url, &'static str> {
    match Url::parse(text.trim()) {
        Ok(url) if url.authority().contains('@') || url.query().is_some() => Err(
            "write the URL with no login and no query; put USER:PASSWORD into --schema-registry-login-file",
        ),
        Ok(url) if ["http", "https"].contains(&url.scheme()) => Ok(url),
        _ => Err("write a whole URL, which begins with http:// or https://"),
    }
}

fn version(text: &str) -> Result<Version, &'static str> {
    match text.trim().parse() {
        Ok(number @ 1..=0x7fff_ffff) => Ok(Version(Some(number))),
        _ if text.trim().eq_ignore_ascii_case("latest") => Ok(Version(None)),
        _ => Err("write a number from 1, or latest"),
    }
}

impl SchemaFlags {
    pub fn apply(self, layout: &mut Layout) {
        layout.registry_urls = self.schema_registry;
        for (part, subject, version, message) in [
            (
                RecordPart::Key,
                self.key_subject_template,
                self.key_subject_version,
                self.key_protobuf_message,
            ),
            (RecordPart::Value, self.subject_template, self.subject_version, self.protobuf_message),
        ] {
            let schema = &mut layout.schemas[part];
            schema.subject = subject.unwrap_or(schema.subject.clone());
            (schema.version, schema.message) = (version.and_then(|Version(it)| it), message);
        }
    }
}

/// Refuses a flag that the formats leave without effect. Only `run` calls it, since another command may override a
/// format and still be given the remembered flags.
pub fn check_all_apply(layout: &Layout) -> error::Result<()> {
    if layout.encoded_parts().next().is_none() && !layout.registry_urls.is_empty() {
        return Err(Error::usage("--schema-registry is given, but no format needs a schema").next(
            "add --payload-format avro, protobuf or json-schema, or remove --schema-registry",
        ));
    }
    for (part, prefix, format_flag, format) in [
        (RecordPart::Key, "--key-", "--key-format", layout.style.key_format),
        (RecordPart::Value, "--", "--payload-format", layout.style.payload_format),
    ] {
        let SchemaChoice { subject, version, message } = &layout.schemas[part];
        let has_own_subject =
            subject.to_string() != SchemaChoice::by_topic(part).subject.to_string();
        let (flag, formats) = match format.schema_format() {
            Some(SchemaFormat::Protobuf) => continue,
            _ if message.is_some() => ("protobuf-message", "protobuf"),
            None if version.is_some() => ("subject-version", "avro, protobuf or json-schema"),
            None if has_own_subject => ("subject-template", "avro, protobuf or json-schema"),
            _ => continue,
        };
        return Err(Error::usage(format!("{prefix}{flag} does not apply to the {part}'s format"))
            .next(format!("give {format_flag} {formats}, or remove {prefix}{flag}")));
    }
    Ok(())
}
