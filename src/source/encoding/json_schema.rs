//! Checks JSON against a JSON Schema. The JSON itself is then sent as it is.

use jsonschema::error::ValidationErrorKind;
use jsonschema::paths::LocationSegment;
use jsonschema::{Draft, Retrieve, Uri, Validator};
use serde_json::Value;

use super::misfit::{Fit, Misfit};

/// How much of the library's description of a fault is kept, since it can repeat a long part of the schema.
const LONGEST_PROBLEM: usize = 200;

#[derive(Debug)]
pub struct JsonSchema(Validator);

impl JsonSchema {
    /// Each reference has the name by which `$ref` finds it, and its text.
    pub fn parse(text: &str, references: &[(String, String)]) -> Result<Self, String> {
        let schema: Value = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let options = jsonschema::options().with_retriever(References(references.to_vec()));
        // Confluent's registry takes this draft for a schema that names none.
        let options = if schema.get("$schema").is_some() {
            options
        } else {
            options.with_draft(Draft::Draft7)
        };
        let validator = options.should_validate_formats(true).build(&schema);
        validator.map(Self).map_err(|error| error.to_string())
    }

    pub(super) fn check(&self, json: &[u8]) -> Fit {
        let value: Value = serde_json::from_slice(json)?;
        let Err(error) = self.0.validate(&value) else { return Ok(()) };
        let misfit = match error.kind() {
            ValidationErrorKind::Required { property } => {
                Misfit::new("is missing, and is required")
                    .in_member(property.as_str().unwrap_or_default())
            }
            ValidationErrorKind::AdditionalProperties { unexpected }
            | ValidationErrorKind::UnevaluatedProperties { unexpected } => {
                Misfit::unknown_member(unexpected.first().map_or("", String::as_str))
            }
            _ => {
                let problem = error.masked_with("it").to_string();
                let problem: String = problem.chars().take(LONGEST_PROBLEM).collect();
                Misfit::new(format!("breaks the rule {:?}: {problem}", error.kind().keyword()))
            }
        };
        let steps: Vec<_> = error.instance_path().iter().collect();
        Err(steps.into_iter().rev().fold(misfit, |misfit, step| match step {
            LocationSegment::Property(name) => misfit.in_member(&name),
            LocationSegment::Index(index) => misfit.in_item(index),
        }))
    }
}

/// Only registered references are found. Nothing is fetched from the address in a `$ref`.
struct References(Vec<(String, String)>);

impl Retrieve for References {
    fn retrieve(
        &self,
        uri: &Uri<String>,
    ) -> Result<Value, Box<dyn std::error::Error + Send + Sync>> {
        // The library has resolved a relative name against the schema's own address.
        let is_named = |(name, _): &&(String, String)| {
            let before = uri.as_str().strip_suffix(name.trim_start_matches(['.', '/']));
            before.is_some_and(|before| before.is_empty() || before.ends_with('/'))
        };
        let found = self.0.iter().filter(is_named).max_by_key(|(name, _)| name.len());
        Ok(serde_json::from_str(&found.ok_or("the schema has no reference of that name")?.1)?)
    }
}
