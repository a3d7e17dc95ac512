//! A connector's properties that have not been translated yet, and what has come of the others.

use crate::commands::import::file::Properties;
use crate::commands::import::outcome::Outcome;

pub(super) const FILLED_IN_ELSEWHERE: &str =
    "a value is filled in elsewhere; write the value into a copy of the file, and import that";

pub(super) struct Connector {
    properties: Properties,
    /// It is `None` if the worker's configuration was not given.
    pub worker: Option<Properties>,
    pub outcome: Outcome,
}

impl Connector {
    pub fn new(properties: Properties, worker: Option<Properties>) -> Self {
        Self { properties, worker, outcome: Outcome::default() }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.properties.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn of_worker(&self, name: &str) -> Option<&str> {
        self.worker.as_ref()?.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Removes a property whose value may be a placeholder. An empty one counts as absent.
    pub fn take_unresolved(&mut self, name: &str) -> Option<String> {
        let value = self.properties.remove(name)?;
        if value.is_empty() {
            self.outcome.note(name, "not needed, since it is empty");
        }
        Some(value).filter(|value| !value.is_empty())
    }

    /// Removes a property whose value must be known. A placeholder is unsupported, and counts as absent.
    pub fn take(&mut self, name: &str) -> Option<String> {
        let value = self.take_unresolved(name)?;
        if is_placeholder(&value, name.contains("replacement")) {
            self.outcome.refuse(name, FILLED_IN_ELSEWHERE);
            return None;
        }
        Some(value)
    }

    /// Removes a property whose value is one of a few words, and gives it in lower case.
    pub fn take_word(&mut self, name: &str) -> Option<String> {
        self.take(name).map(|word| word.to_ascii_lowercase())
    }

    /// Removes a list that is separated by commas.
    pub fn take_list(&mut self, name: &str) -> Vec<String> {
        let list = self.take(name).unwrap_or_default();
        list.split(',').map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect()
    }

    /// Removes the properties whose names begin with `prefix`.
    pub fn take_prefixed(&mut self, prefix: &str) -> Properties {
        self.properties.extract_if(.., |name, _| name.starts_with(prefix)).collect()
    }

    /// Removes the properties whose names begin with `prefix`, and gives them this note.
    pub fn note_prefixed(&mut self, prefix: &str, note: &str) {
        for name in self.take_prefixed(prefix).keys() {
            self.outcome.note(shown_name(name), note);
        }
    }
}

/// Whether a config provider, a shell or a template engine fills the value in. In a replacement, `${name}` is a group.
pub(super) fn is_placeholder(value: &str, is_replacement: bool) -> bool {
    let mut insides =
        value.split("${").skip(1).map(|rest| rest.split('}').next().unwrap_or_default());
    value.contains("{{")
        || insides.any(|inside| !is_replacement || inside.contains(':'))
        || (!is_replacement && value.starts_with('$'))
}

/// A password with a stray line break falls into pieces that are read as names.
pub(super) fn shown_name(name: &str) -> &str {
    let is_name = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let is_plain = name.len() <= 200 && name.contains('.') && name.chars().all(is_name);
    if is_plain || ["name", "converters", "predicates"].contains(&name) {
        name
    } else {
        "a key that is no property's name"
    }
}

/// A class's name without its package.
pub(super) fn simple_name(class: &str) -> &str {
    class.rsplit('.').next().unwrap_or_default()
}
