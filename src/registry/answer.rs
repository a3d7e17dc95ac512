//! Reads the registry's answers, and says why there is no schema.

use reqwest::{StatusCode, Url};
use serde::Deserialize;

use crate::model::error::{Class, Error};
use crate::source::encoding::SchemaFormat;

/// Why a look-up has given no schema.
#[derive(Clone, Debug)]
pub enum NoSchema {
    /// The registry works, but has no schema that can be used. This is like a missing topic.
    Absent(Error),
    /// The registry cannot be asked. This is like an outage of Kafka.
    Unavailable(Error),
}

impl NoSchema {
    pub fn error(&self) -> &Error {
        let (Self::Absent(error) | Self::Unavailable(error)) = self;
        error
    }

    /// The registry has the schema, but walpost cannot use it.
    pub(super) fn unusable(what: &str, problem: &str) -> Self {
        let error = Error::fatal(format!("{what} cannot be used: {problem}"));
        Self::Absent(
            error.next("register a version that can, or correct the flags that choose the schema"),
        )
    }
}

/// A version of a subject, or a schema that was asked for by its id.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct RegisteredSchema {
    pub id: Option<u32>,
    pub version: Option<u32>,
    pub schema: String,
    schema_type: Option<String>,
    pub references: Option<Vec<Reference>>,
}

#[derive(Clone, Deserialize, PartialEq)]
pub(super) struct Reference {
    pub name: String,
    pub subject: String,
    /// It is -1 for the latest.
    pub version: i64,
}

impl RegisteredSchema {
    pub fn format(&self) -> Result<SchemaFormat, String> {
        match self.schema_type.as_deref() {
            None | Some("AVRO") => Ok(SchemaFormat::Avro),
            Some("PROTOBUF") => Ok(SchemaFormat::Protobuf),
            Some("JSON") => Ok(SchemaFormat::JsonSchema),
            Some(other) => Err(format!("it is of the type {other:?}")),
        }
    }
}

#[derive(Default, Deserialize)]
struct Refusal {
    error_code: u32,
}

/// `what` names the schema that was asked for. The registry's own words are not repeated, because a proxy's page
/// may show the request's login.
pub(super) fn read(
    url: &Url,
    what: &str,
    status: StatusCode,
    body: &[u8],
) -> Result<RegisteredSchema, NoSchema> {
    let code = serde_json::from_slice::<Refusal>(body).unwrap_or_default().error_code;
    let error = |class, problem: &str| registry_error(url, class, problem);
    let check_url = "check the registry, and --schema-registry; for Apicurio the URL ends in /apis/ccompat/v6 or v7";
    Err(match (status.as_u16(), code) {
        (200, _) => match serde_json::from_slice(body) {
            Ok(schema) => return Ok(schema),
            Err(_) => NoSchema::Unavailable(
                error(Class::Transient, "does not answer as Confluent's API does").next(check_url),
            ),
        },
        (404, 40401..=40403) => NoSchema::Absent(
            error(Class::Fatal, &format!("does not have {what}"))
                .next("register the schema, or correct the flags that choose it, such as --subject-template"),
        ),
        (401, _) => NoSchema::Unavailable(
            error(Class::Login, "refuses the login")
                .next("give or correct --schema-registry-login-file or --schema-registry-token-file, or their commands"),
        ),
        (403, _) => NoSchema::Absent(
            error(Class::Fatal, &format!("forbids reading {what}"))
                .next("allow walpost's login to read that subject"),
        ),
        _ => NoSchema::Unavailable(
            error(Class::Transient, &format!("answers with {status}")).next(check_url),
        ),
    })
}

pub(super) fn registry_error(url: &Url, class: Class, problem: &str) -> Error {
    Error::new(class, format!("the schema registry {problem}")).note(format!("It is at {url}"))
}
