//! Reads the properties of a connector or of a Connect worker from JSON, from properties, or from Strimzi's YAML.
//!
//! An error says where the file is wrong and never repeats its text, because that has passwords in it.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use serde_json::Value;

use crate::kafka::read_java_properties;
use crate::model::error::{Error, Result};
use crate::model::text_file;

pub(super) type Properties = BTreeMap<String, String>;

enum Contents {
    Properties(Properties),
    /// JSON has one document, and YAML may have several.
    Documents(Vec<Value>),
}

/// Also gives the worker's properties, if the file is Strimzi's and has both.
pub(super) fn read_connector(path: &Path) -> Result<(Properties, Option<Properties>)> {
    let (mut connectors, worker) = match read(path)? {
        Contents::Properties(properties) => (vec![properties], None),
        Contents::Documents(documents) => {
            (documents.iter().map(of_connector).collect(), documents.iter().find_map(of_worker))
        }
    };
    if connectors
        .iter()
        .any(|properties| properties.contains_key("debezium.source.connector.class"))
    {
        return Err(Error::usage(format!(
            "{} is for Debezium Server, and not for Kafka Connect",
            path.display()
        ))
        .next("set the flags yourself, as docs/migrating.md lists them"));
    }
    connectors.retain(|properties| properties.contains_key("connector.class"));
    if connectors.len() > 1 {
        connectors.retain(|properties| properties["connector.class"].contains("Postgres"));
    }
    let (problem, fix) = match <[_; 1]>::try_from(connectors) {
        Ok([connector]) => return Ok((connector, worker)),
        Err(none) if none.is_empty() => (
            "has no connector.class that walpost can import",
            "give what Kafka Connect's GET /connectors/NAME/config prints, a connector's properties, or a KafkaConnector",
        ),
        Err(_) => ("has several connectors", "put the outbox's connector into a file of its own"),
    };
    Err(Error::usage(format!("{} {problem}", path.display())).next(fix))
}

pub(super) fn read_worker(path: &Path) -> Result<Properties> {
    Ok(match read(path)? {
        Contents::Properties(properties) => properties.into_iter().map(of_variable).collect(),
        Contents::Documents(documents) => {
            (documents.iter().find_map(of_worker)).unwrap_or_else(|| {
                documents.iter().flat_map(of_compose_file).map(of_variable).collect()
            })
        }
    })
}

fn read(path: &Path) -> Result<Contents> {
    let text = text_file::read(path)?;
    let invalid = |syntax: &str, place: &dyn Display| {
        Error::usage(format!("{} is not valid {syntax}: {place}", path.display()))
    };
    let is_yaml = path.extension().is_some_and(|it| it == "yaml" || it == "yml")
        || text.lines().any(|line| {
            line.starts_with("kind:") || ["config:", "services:"].contains(&line.trim_end())
        });
    let documents: Vec<Value> = if text.trim_start().starts_with(['{', '[', '/']) {
        vec![serde_json::from_str(&text).map_err(|error| invalid("JSON", &error))?]
    } else if is_yaml {
        serde_saphyr::from_str_multiple(&text).map_err(|error| {
            let line = error.location().map_or(1, |location| location.line());
            invalid("YAML", &format!("see line {line}"))
                .next("if it is a template, give what Helm or Kustomize makes of it")
        })?
    } else {
        let text: Vec<_> =
            text.lines().map(|line| line.strip_prefix("export ").unwrap_or(line)).collect();
        return read_java_properties(&text.join("\n")).map(Contents::Properties).map_err(|fault| {
            Error {
                cause: format!("{}, line {}: {}", path.display(), fault.line, fault.error.cause),
                ..fault.error
            }
        });
    };
    // `kubectl get` puts resources into a list, and Connect's `?expand=info` puts connectors into an object.
    let items = |document: Value| match document.get("items").unwrap_or(&document) {
        Value::Array(items) => items.clone(),
        Value::Object(named) if named.values().any(|it| it.get("info").is_some()) => {
            named.values().map(|it| it["info"].clone()).collect()
        }
        _ => vec![document],
    };
    Ok(Contents::Documents(documents.into_iter().flat_map(items).collect()))
}

fn of_connector(document: &Value) -> Properties {
    let spec = document.get("spec").unwrap_or(document);
    let mut properties = flatten(spec.get("config").unwrap_or(spec));
    properties.extend(spec["class"].as_str().map(|class| ("connector.class".into(), class.into())));
    properties
}

fn of_worker(document: &Value) -> Option<Properties> {
    let spec = Some(&document["spec"]).filter(|_| document["kind"] == "KafkaConnect")?;
    let mut properties = flatten(&spec["config"]);
    let brokers = spec["bootstrapServers"].as_str();
    properties.extend(brokers.map(|brokers| ("bootstrap.servers".into(), brokers.into())));
    if spec.get("tls").or(spec.get("authentication")).is_some() {
        properties.insert("producer.security.protocol".into(), "SSL".into());
    }
    Some(properties)
}

/// The environment of the service that names a converter, or else the document's own members.
fn of_compose_file(document: &Value) -> Properties {
    let environment = |service: &Value| match &service["environment"] {
        Value::Array(items) => {
            let pairs = items.iter().filter_map(|item| item.as_str()?.split_once('='));
            pairs.map(|(name, value)| (name.into(), value.into())).collect()
        }
        other => flatten(other),
    };
    let mut environments =
        document["services"].as_object().into_iter().flat_map(|it| it.values()).map(environment);
    let of_connect =
        environments.find(|it: &Properties| it.keys().any(|name| name.ends_with("KEY_CONVERTER")));
    of_connect.unwrap_or_else(|| flatten(document))
}

/// Connect takes a number or a boolean as its text, and a null as an absent property.
fn flatten(object: &Value) -> Properties {
    let text =
        |value: &Value| value.as_str().map_or_else(|| value.to_string(), |it| it.trim().into());
    let members = object.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    members.map(|(name, value)| (name.clone(), text(value))).collect()
}

/// A container image of Connect takes `key.converter` as the variable `CONNECT_KEY_CONVERTER`.
fn of_variable((name, value): (String, String)) -> (String, String) {
    if name.contains(|c: char| c.is_ascii_lowercase()) {
        return (name, value);
    }
    let name =
        name.strip_prefix("CONNECT_").unwrap_or(&name).to_ascii_lowercase().replace('_', ".");
    (name, value.trim_matches(['"', '\'']).into())
}
