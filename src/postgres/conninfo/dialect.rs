//! Recognises a connection string that was written for another driver, such as Prisma, SQLAlchemy,
//! JDBC or Npgsql, and works out the string that psql would take. walpost does not connect with
//! that string itself, because the operator should see what it makes of the settings for TLS.

use super::keywords::{self, KNOWN};
use super::syntax::{self, Pairs};
use crate::model::advice::Step;
use crate::model::error::Error;

// The names in these lists are in lower case, with only their letters.

/// Other drivers' names for libpq's settings, where more than case and punctuation differ.
const RENAMED: &[(&str, &str)] = &[
    ("server", "host"),
    ("database", "dbname"),
    ("username", "user"),
    ("userid", "user"),
    ("uid", "user"),
    ("logintimeout", "connect_timeout"),
    ("rootcertificate", "sslrootcert"),
    ("sslcertificate", "sslcert"),
];

/// The settings that name the application's schema.
const SCHEMA: [&str; 3] = ["schema", "currentschema", "searchpath"];

/// These are Prisma's, and show that `sslcert` has Prisma's meaning too.
const PRISMA: [&str; 5] = ["schema", "connectionlimit", "pooltimeout", "pgbouncer", "sslaccept"];

/// Other drivers' settings that `Correction::add` translates, or that mean nothing to walpost.
const FOREIGN: &str = "ssl sslfactory sslidentity targetservertype statementcachesize sockettimeout \
    maxidleconnectionlifetime maxconnectionlifetime preparethreshold rewritebatchedinserts stringtype \
    tcpkeepalive serverversion charset encoding pool pooling poolsize minpoolsize maxpoolsize \
    minimumpoolsize maximumpoolsize poolmaxconns poolminconns timeout commandtimeout timezone \
    statementtimeout preparedstatements preparedstatementcachesize defaultqueryexecmode uselibpqcompat \
    trustservercertificate includeerrordetail supa";

/// The schemes that other drivers use, apart from those with a `+` or a prefix such as `jdbc:`.
const SCHEMES: [&str; 7] = ["postgres", "postgresql", "postgis", "pgsql", "psql", "ecto", "pgx5"];

/// The error for a string that is in another driver's dialect, with the corrected string.
pub(super) fn correction(text: &str) -> Option<Error> {
    let text = text.trim();
    let url = syntax::split_scheme(text);
    let is_libpq = |scheme: &str| matches!(scheme, "postgres" | "postgresql");
    let (pairs, has_foreign_syntax) = match (url, semicolon_pairs(text)) {
        (Some((scheme, rest)), _) => {
            let name = scheme.rsplit(':').next()?.split('+').next()?.to_ascii_lowercase();
            SCHEMES.contains(&name.as_str()).then_some(())?;
            (syntax::url(rest).ok()?, !is_libpq(scheme))
        }
        (None, Some(pairs)) => (pairs, true),
        (None, None) => (syntax::parse(text).ok()?, false),
    };
    let is_foreign = |(key, value): &(String, String)| {
        !keywords::is_accepted(key) && is_recognised(key) && (key != "ssl" || value != "true")
    };
    if !has_foreign_syntax && !pairs.iter().any(is_foreign) {
        return None;
    }
    let error = Error::usage("the connection string is written for another driver than psql's");
    if syntax::may_have_split_a_password(&pairs) {
        return Some(error.next(syntax::FORM).note(syntax::ESCAPES));
    }
    let is_jdbc = url.is_some_and(|(scheme, _)| scheme.starts_with("jdbc:"));
    Some(Correction::of(&pairs, is_jdbc).explain(error))
}

/// Reads `Host=db;Username=app`, as .NET writes it.
fn semicolon_pairs(text: &str) -> Option<Pairs> {
    let (key, value) = text.split_once(';')?.0.split_once('=')?;
    let is_first = ["host", "server", "userid", "username", "database"].contains(&&*letters(key));
    if !is_first || value.contains(['=', '\'']) {
        return None;
    }
    let mut is_quoted = false;
    let parts = text.split(|c| {
        is_quoted ^= c == '"';
        c == ';' && !is_quoted
    });
    let pair = |part: &str| {
        let (key, value) = part.split_once('=').unwrap_or((part, ""));
        (key.trim().into(), value.trim().trim_matches('"').into())
    };
    Some(parts.filter(|part| !part.trim().is_empty()).map(pair).collect())
}

fn letters(text: &str) -> String {
    text.chars().filter(|c| !"_- ".contains(*c)).map(|c| c.to_ascii_lowercase()).collect()
}

fn libpq_name(key: &str) -> Option<&'static str> {
    let key = letters(key);
    let renamed = RENAMED.iter().find(|(other, _)| *other == key).map(|(_, name)| *name);
    renamed.or(KNOWN.iter().map(|(name, _)| *name).find(|name| letters(name) == key))
}

fn is_recognised(key: &str) -> bool {
    let mut names = FOREIGN.split_whitespace().chain(SCHEMA).chain(PRISMA);
    libpq_name(key).is_some() || names.any(|name| name == letters(key))
}

/// libpq's settings for another driver's string, without any secret.
#[derive(Default)]
struct Correction {
    pairs: Pairs,
    left_out: Vec<String>,
    notes: Vec<&'static str>,
}

impl Correction {
    fn of(pairs: &Pairs, is_jdbc: bool) -> Self {
        let value_of = |name: &str| {
            pairs.iter().rfind(|(key, _)| letters(key) == name).map(|(_, value)| value.as_str())
        };
        let is_prisma = PRISMA.iter().any(|name| value_of(name).is_some())
            && !is_jdbc
            && value_of("sslkey").is_none();
        let mut this = Self::default();
        for (index, (key, value)) in pairs.iter().enumerate() {
            if is_prisma && key == "sslcert" {
                this.set("sslrootcert", value);
            } else if keywords::is_secret(key) {
                this.notes.push(match libpq_name(key) {
                    Some("sslpassword") => "sslpassword is not shown below, so add it again.",
                    _ => "The password is not shown below, so add it again, or export it as PGPASSWORD first.",
                });
            } else if !this.add(key, value) {
                let is_shown = is_recognised(key) || syntax::can_show_key(pairs, index);
                this.left_out
                    .push(if is_shown { key } else { "one that follows the password" }.into());
            }
        }
        // JDBC's ssl=true verifies the server, unless its factory says otherwise.
        let factory = value_of("sslfactory").unwrap_or_default();
        let verifies = is_jdbc && !factory.ends_with("NonValidatingFactory");
        match value_of("ssl").filter(|_| value_of("sslmode").is_none()) {
            Some("true" | "" | "1") if verifies => this.set("sslmode", "verify-full"),
            Some("true" | "" | "1") => this.set("sslmode", "require"),
            Some("false" | "0") | None => {}
            Some(mode) => this.set("sslmode", ssl_mode(mode)),
        }
        let is_strict = value_of("sslaccept") == Some("strict");
        if is_strict && this.get("sslmode") != Some("disable") {
            this.set("sslmode", "verify-full");
        }
        if (is_strict || factory.ends_with("DefaultJavaSSLFactory"))
            && this.get("sslmode") == Some("verify-full")
            && this.get("sslrootcert").is_none()
        {
            this.set("sslrootcert", "system");
        }
        this
    }

    /// Says whether the setting has a counterpart, or is dealt with by a note.
    fn add(&mut self, key: &str, value: &str) -> bool {
        match (libpq_name(key), letters(key).as_str()) {
            (Some("sslmode"), _) => self.set("sslmode", ssl_mode(value)),
            (Some("options"), _) => self.add_option(value),
            (Some(name), _) => self.set(name, value),
            (None, name) if SCHEMA.contains(&name) && value == "public" => {}
            // Prisma's schema is an exact name, and the others are lists in SQL's syntax.
            (None, "schema") if value.contains(|c: char| !c.is_ascii_lowercase() && c != '_') => {
                self.set_search_path(&postgres_protocol::escape::escape_identifier(value));
            }
            (None, name) if SCHEMA.contains(&name) => self.set_search_path(value),
            (None, "targetservertype") if ["primary", "master"].contains(&value) => {
                self.set("target_session_attrs", "primary");
            }
            (None, "pgbouncer") => self.notes.push(
                "The string is for a pooler. Give walpost the address of Postgres itself, which is Prisma's directUrl.",
            ),
            (None, "sslidentity") => self.notes.push(
                "sslidentity is left out. Convert its file to PEM, and name the parts with sslcert and sslkey.",
            ),
            (None, "ssl" | "sslaccept") => {}
            _ => return false,
        }
        true
    }

    fn set_search_path(&mut self, path: &str) {
        self.add_option(&format!(
            "-csearch_path={}",
            path.replace('\\', r"\\").replace(' ', r"\ ")
        ));
        self.notes
            .push("The schema has become the search path, in which walpost looks for --table.");
    }

    fn add_option(&mut self, option: &str) {
        let earlier = self.get("options").map(|earlier| format!("{earlier} ")).unwrap_or_default();
        self.set("options", &(earlier + option));
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.pairs.iter().find(|(known, _)| known == key).map(|(_, value)| value.as_str())
    }

    fn set(&mut self, key: &str, value: &str) {
        self.pairs.retain(|(known, _)| known != key);
        self.pairs.push((key.into(), value.into()));
    }

    fn explain(mut self, error: Error) -> Error {
        self.left_out.dedup();
        self.notes.dedup();
        let left_out = (!self.left_out.is_empty()).then(|| {
            format!(
                "These settings mean nothing to walpost, and are left out: {}.",
                self.left_out.join(", ")
            )
        });
        let notes = left_out.into_iter().chain(self.notes.into_iter().map(String::from));
        let corrected = Step::again().with("--database-url", syntax::to_url(&self.pairs));
        notes.fold(error, Error::note).next(corrected.without("--database-url-file"))
    }
}

/// libpq's spelling of a mode such as `VerifyFull`. An unknown mode is left for libpq's rules to refuse.
fn ssl_mode(mode: &str) -> &str {
    let modes = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];
    match letters(mode).as_str() {
        "noverify" => "require",
        name => modes.into_iter().find(|known| letters(known) == name).unwrap_or(mode),
    }
}
