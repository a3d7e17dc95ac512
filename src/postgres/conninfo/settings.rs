//! Gathers libpq's settings from the connection string, the service file and the environment.

use std::collections::HashMap;
use std::path::PathBuf;
use std::str::FromStr;

use super::{files, syntax};
use crate::model::error::{Error, Result};

/// Every setting that is understood, with the variable that supplies it.
const KNOWN: &[(&str, &str)] = &[
    ("application_name", "PGAPPNAME"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("dbname", "PGDATABASE"),
    ("fallback_application_name", ""),
    ("gssencmode", "PGGSSENCMODE"),
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("keepalives", ""),
    ("keepalives_count", ""),
    ("keepalives_idle", ""),
    ("keepalives_interval", ""),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS"),
    ("options", "PGOPTIONS"),
    ("passfile", "PGPASSFILE"),
    ("password", "PGPASSWORD"),
    ("port", "PGPORT"),
    ("require_auth", "PGREQUIREAUTH"),
    ("service", "PGSERVICE"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("sslcert", "PGSSLCERT"),
    ("sslcrl", "PGSSLCRL"),
    ("sslkey", "PGSSLKEY"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslpassword", ""),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslsni", "PGSSLSNI"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("tcp_user_timeout", ""),
    ("user", "PGUSER"),
];

/// These settings are accepted and have no effect. walpost sets the first two itself.
const IGNORED: &[&str] =
    &["client_encoding", "replication", "sslcompression", "krbsrvname", "gsslib", "gssdelegation"];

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
            settings.add_missing(syntax::parse(text)?)?;
        }
        if let Some(name) = settings.get("service").map(String::from).or_else(|| env("PGSERVICE")) {
            let own =
                env("PGSERVICEFILE").map_or(settings.home.join(".pg_service.conf"), PathBuf::from);
            let shared = env("PGSYSCONFDIR").unwrap_or("/etc/postgresql-common".into());
            let pairs = match files::service(&own, &name)? {
                None => files::service(&PathBuf::from(shared).join("pg_service.conf"), &name)?,
                found => found,
            };
            settings.add_missing(pairs.ok_or_else(|| {
                Error::usage(format!("there is no service {name:?} in {}", own.display()))
            })?)?;
        }
        let variables = KNOWN.iter().filter(|(_, variable)| !variable.is_empty());
        let pairs = variables.filter_map(|(key, variable)| Some((key.to_string(), env(variable)?)));
        settings.add_missing(pairs.collect())?;
        Ok(settings)
    }

    /// Adds the settings that have no value yet. If `pairs` has a key twice, its last value counts.
    fn add_missing(&mut self, pairs: Vec<(String, String)>) -> Result<()> {
        for (key, value) in pairs.into_iter().rev() {
            if !KNOWN.iter().any(|(known, _)| *known == key) && !IGNORED.contains(&key.as_str()) {
                // A key that is not a plain word may be the end of a mistyped password, so it is
                // not shown.
                let is_word = key.bytes().all(|b| b.is_ascii_alphabetic() || b == b'_');
                let key = if is_word { format!("the setting {key:?}") } else { "a setting".into() };
                return Err(Error::usage(format!(
                    "{key} of the connection string is not supported"
                ))
                .next("correct or remove it; docs/connecting.md lists the settings"));
            }
            self.values.entry(key).or_insert(value);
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

pub(super) fn invalid(key: &str, expected: &str) -> Error {
    Error::usage(format!("{key} must be {expected}"))
        .next("correct --database-url, or the PG* variable that sets it")
}
