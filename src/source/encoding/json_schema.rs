//! Checks JSON against a JSON Schema. The JSON itself is then sent as it is.

use foldhash::HashSet;
use jsonschema::error::ValidationErrorKind;
use jsonschema::json::JsonText;
use jsonschema::paths::LocationSegment;
use jsonschema::{Draft, Retrieve, Uri, ValidationError, Validator};
use serde_json::Value;

use super::limits::Limits;
use super::misfit::{Fit, Misfit};
use crate::source::json::{Json, JsonType};

/// How much of the library's description of a fault is kept, since it can repeat a long part of the schema.
const LONGEST_PROBLEM: usize = 200;
/// The library needs 32 bytes for each value and each name.
const MOST_VALUES: usize = 1_000_000;

#[derive(Debug)]
pub struct JsonSchema(Validator<JsonText>);

impl JsonSchema {
    /// Each reference has the name by which `$ref` finds it, and its text.
    pub fn parse(text: &str, references: &[(String, String)]) -> Result<Self, String> {
        let schema: Value = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let options = jsonschema::options_for().with_retriever(References(references.to_vec()));
        // Confluent's registry takes this draft for a schema that names none.
        let options = if schema.get("$schema").is_some() {
            options
        } else {
            options.with_draft(Draft::Draft7)
        };
        let validator = options.should_validate_formats(true).build(&schema);
        validator.map(Self).map_err(|error| error.to_string())
    }

    pub(super) fn check(&self, text: &[u8]) -> Fit {
        let json = Json::parse(text)?;
        if count_values(json, &mut Limits::new(json))? > MOST_VALUES {
            return Err(Misfit::new(format!("has more than {MOST_VALUES} values")));
        }
        let document = JsonText::parse(text)?;
        self.0.validate(document.root()).map_err(|error| misfit(&error))
    }
}

/// It refuses a member that is given twice. Only the last would be checked, and a consumer may read the first.
fn count_values(json: Json<'_>, limits: &mut Limits) -> Fit<usize> {
    if !matches!(json.json_type(), JsonType::Array | JsonType::Object) {
        return Ok(1);
    }
    limits.enter(json, &[])?;
    let (mut count, mut names) = (1, HashSet::default());
    if json.json_type() == JsonType::Array {
        json.for_each_item(|index, item| {
            count_values(item, limits).map(|more| count += more).map_err(|it| it.in_item(index))
        })?;
    } else {
        json.for_each_member(|name, value| {
            count += count_values(value, limits).map_err(|it| it.in_member(&name))?;
            names.replace(name).map_or(Ok(()), |name| Err(Misfit::repeated_member(&name)))
        })?;
    }
    limits.leave();
    Ok(count)
}

fn misfit(error: &ValidationError<'_>) -> Misfit {
    let own = match error.kind() {
        ValidationErrorKind::Required { property } => Misfit::new("is missing, and is required")
            .in_member(property.as_str().unwrap_or_default()),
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
    let own = steps.into_iter().rev().fold(own, |misfit, step| match step {
        LocationSegment::Property(name) => misfit.in_member(&name),
        LocationSegment::Index(index) => misfit.in_item(index),
    });
    match error.kind() {
        // The alternative that gets furthest into the value is most likely the one that was meant.
        ValidationErrorKind::AnyOf { context } | ValidationErrorKind::OneOfNotValid { context } => {
            let first_faults = context.iter().filter_map(|errors| errors.first()).map(misfit);
            first_faults
                .fold(own, |deepest, it| if it.depth() > deepest.depth() { it } else { deepest })
        }
        _ => own,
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
