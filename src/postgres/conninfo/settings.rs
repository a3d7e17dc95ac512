//! Gathers libpq's settings from the connection string, the service file and the environment.

use std::collections::HashMap;
use std::path::PathBuf;
use std::str::FromStr;

use super::keywords::{self, KNOWN, LACKING};
use super::{dialect, files, syntax};
use crate::model::error::{Error, Result};

/// An empty value of one of these does not hide a stricter value that comes from elsewhere.
const NEVER_EMPTY: [&str; 4] = ["sslmode", "channel_binding", "gssencmode", "sslcertmode"];

pub(super) struct Settings {
    values: HashMap<String, String>,
    pub home: PathBuf,
}

impl Settings {
    /// The string wins over the service file, and that over the environment.
    pub fn gather(text: &str, env: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let home = env("HOME").map(PathBuf::from).or_else(std::env::home_dir).unwrap_or_default();
        let mut settings = Self { values: HashMap::new(), home };
        if !text.trim().is_empty() {
            dialect::correction(text).map_or(Ok(()), Err)?;
            settings.add_missing(syntax::parse(text)?, "the connection string")?;
        }
        if let Some(name) = settings.get("service").map(String::from).or_else(|| env("PGSERVICE")) {
            let own =
                env("PGSERVICEFILE").map_or(settings.home.join(".pg_service.conf"), PathBuf::from);
            let shared = env("PGSYSCONFDIR").unwrap_or("/etc/postgresql-common".into());
            let pairs = match files::service(&own, &name)? {
                None => files::service(&PathBuf::from(shared).join("pg_service.conf"), &name)?,
                found => found,
            };
            let pairs = pairs.ok_or_else(|| {
                Error::usage(format!("there is no service {name:?} in {}", own.display()))
            })?;
            settings.add_missing(pairs, "the service file")?;
        }
        let variables = KNOWN.iter().filter(|(_, variable)| !variable.is_empty());
        let pairs = variables.filter_map(|(key, variable)| Some((key.to_string(), env(variable)?)));
        settings.add_missing(pairs.collect(), "the PG* variables")?;
        if env("PGREQUIRESSL").is_some_and(|value| value.starts_with('1')) {
            settings.values.entry("sslmode".into()).or_insert("require".into());
        }
        Ok(settings)
    }

    /// Adds the settings that have no value yet. If `pairs` has a key twice, its last value counts.
    fn add_missing(&mut self, mut pairs: syntax::Pairs, source: &str) -> Result<()> {
        check_names(&pairs, source)?;
        pairs.retain(|(key, value)| {
            let is_unset = value.is_empty() && NEVER_EMPTY.contains(&key.as_str());
            !is_unset && !self.values.contains_key(key)
        });
        for (key, value) in pairs {
            if value.contains('\0') {
                return Err(invalid(&key, "text without a zero byte"));
            }
            if syntax::has_swallowed_a_password(&key, &value) {
                return Err(Error::usage(format!(
                    "{key} in {source} has a password or a whole connection string in it"
                ))
                .next(syntax::FORM));
            }
            self.values.insert(key, value);
        }
        Ok(())
    }

    /// An empty value asks for the default.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn list(&self, key: &str) -> Vec<&str> {
        self.get(key).map_or(Vec::new(), |list| list.split(',').map(str::trim).collect())
    }

    pub fn number<T: FromStr>(&self, key: &str) -> Result<Option<T>> {
        let parse = |text: &str| text.trim().parse().map_err(|_| invalid(key, "a whole number"));
        self.get(key).map(parse).transpose()
    }

    pub fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(text) = self.get(key) else { return Ok(None) };
        match choices.iter().find(|(name, _)| *name == text) {
            Some((_, value)) => Ok(Some(*value)),
            None => {
                let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
                Err(invalid(key, &format!("one of {}", names.join(", "))))
            }
        }
    }

    pub fn path(&self, key: &str, in_home: &str) -> PathBuf {
        self.get(key).map_or_else(|| self.home.join(in_home), PathBuf::from)
    }
}

fn check_names(pairs: &syntax::Pairs, source: &str) -> Result<()> {
    let unknown = pairs.iter().enumerate().filter(|(_, (key, _))| !keywords::is_accepted(key));
    let (shown, hidden): (Vec<_>, Vec<_>) = unknown.partition(|&(index, (key, _))| {
        LACKING.contains(&key.as_str()) || syntax::can_show_key(pairs, index)
    });
    let names: Vec<_> = shown.iter().map(|(_, (key, _))| format!("{key:?}")).collect();
    let error = match (&names[..], &hidden[..]) {
        ([], []) => return Ok(()),
        ([], _) => Error::usage(format!("a setting of {source} is not supported"))
            .note("Its name is not shown, because it may be a part of the password.")
            .note(syntax::ESCAPES),
        ([name], _) => Error::usage(format!("the setting {name} of {source} is not supported")),
        _ => {
            Error::usage(format!("the settings {} of {source} are not supported", names.join(", ")))
        }
    };
    Err(error
        .next("correct or remove what is not supported; docs/connecting.md lists the settings"))
}

pub(super) fn invalid(key: &str, expected: &str) -> Error {
    let variable = KNOWN.iter().find(|(known, variable)| *known == key && !variable.is_empty());
    let or_variable = variable.map(|(_, variable)| format!(", or {variable}")).unwrap_or_default();
    Error::usage(format!("{key} must be {expected}"))
        .next(format!("correct --database-url{or_variable}"))
}
