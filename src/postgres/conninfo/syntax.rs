//! Parses both forms of a connection string. No message here repeats a value, because a mistake in
//! the syntax can put a password anywhere.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::keywords;
use crate::model::error::{Error, Result};

pub(super) type Pairs = Vec<(String, String)>;

pub(super) const FORM: &str =
    "write postgres://USER:PASSWORD@HOST:PORT/DATABASE, or host=HOST dbname=DATABASE";
pub(super) const ESCAPES: &str =
    "In a URL's password, write / as %2F and & as %26. Elsewhere, put a password in single quotes.";

/// Reads a URL, `key=value` pairs, or a bare database name.
pub(super) fn parse(text: &str) -> Result<Pairs> {
    let text = text.trim();
    let pairs = match split_scheme(text) {
        Some(("postgres" | "postgresql", rest)) => url(rest)?,
        Some(_) => {
            return Err(wrong("a URL must begin with postgres:// or postgresql://, unquoted"));
        }
        None if text.contains('=') => pairs(text)?,
        None if text.contains(['@', ':']) => {
            return Err(wrong("a URL must begin with postgres://"));
        }
        None => vec![("dbname".into(), text.into())],
    };
    // libpq still takes these two old ways to write sslmode.
    let is_url = split_scheme(text).is_some();
    let modern = |(key, value): (String, String)| match (key.as_str(), value.as_str()) {
        ("ssl", "true") if is_url => ("sslmode".into(), "require".into()),
        ("requiressl", on) => {
            ("sslmode".into(), if on.starts_with('1') { "require" } else { "prefer" }.into())
        }
        _ => (key, value),
    };
    Ok(pairs.into_iter().map(modern).collect())
}

/// A URL's scheme, and what follows its `://`.
pub(super) fn split_scheme(text: &str) -> Option<(&str, &str)> {
    text.split_once("://").filter(|(scheme, _)| !scheme.contains('='))
}

fn wrong(what: &str) -> Error {
    Error::usage(format!("the connection string cannot be read: {what}")).next(FORM)
}

/// Whether an unknown key can be printed. It could be a part of a password that lacks its quotes or
/// escapes if it is no plain word, or if it comes next after a secret.
pub(super) fn can_show_key(pairs: &Pairs, index: usize) -> bool {
    // The secret has surely ended once a known setting has followed it.
    let last_known = pairs[..index]
        .iter()
        .rfind(|(key, _)| keywords::is_accepted(key) || keywords::is_secret(key));
    pairs[index].0.bytes().all(|b| b.is_ascii_alphabetic() || b == b'_')
        && last_known.is_none_or(|(key, _)| !keywords::is_secret(key))
        && !may_have_split_a_password(pairs)
}

/// Whether any of the settings may be a part of a password, so that none can be printed. An @ where
/// none belongs may be the one that was meant to end the password.
pub(super) fn may_have_split_a_password(pairs: &Pairs) -> bool {
    pairs.iter().any(|(key, value)| {
        let may_have_at = ["password", "sslpassword", "pwd", "user", "username", "user id"]
            .iter()
            .any(|name| key.eq_ignore_ascii_case(name));
        key.contains('@')
            || (value.contains('@') && !may_have_at)
            || has_swallowed_a_password(key, value)
    })
}

/// Whether a value that messages may repeat has a password in it, as `host= password=secret` has.
pub(super) fn has_swallowed_a_password(key: &str, value: &str) -> bool {
    let value = value.to_ascii_lowercase();
    !keywords::is_secret(key)
        && key != "options"
        && (value.contains("password=") || (value.contains("://") && value.contains('@')))
}

/// Writes the settings as a URL.
pub(super) fn to_url(pairs: &Pairs) -> String {
    const IN_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    const IN_VALUE: &AsciiSet = &IN_NAME.remove(b'/').remove(b',').remove(b':');
    const IN_PLACE: [&str; 4] = ["user", "host", "port", "dbname"];
    let name = |text: &str| utf8_percent_encode(text, IN_NAME).to_string();
    let [user, hosts, ports, database] = IN_PLACE
        .map(|key| pairs.iter().rfind(|(known, _)| known == key).map_or("", |(_, value)| value));
    let server = |(host, port): (&str, &str)| {
        let host = match host.parse::<std::net::Ipv6Addr>() {
            Ok(_) => format!("[{host}]"),
            Err(_) => name(host),
        };
        if port.is_empty() { host } else { format!("{host}:{}", name(port)) }
    };
    let servers: Vec<_> = hosts.split(',').zip(ports.split(',').cycle()).map(server).collect();
    let login = if user.is_empty() { String::new() } else { name(user) + "@" };
    let mut url = format!("postgresql://{login}{}/{}", servers.join(","), name(database));
    let parameters = pairs.iter().filter(|(key, _)| !IN_PLACE.contains(&key.as_str()));
    for (index, (key, value)) in parameters.enumerate() {
        let separator = if index == 0 { '?' } else { '&' };
        url += &format!("{separator}{key}={}", utf8_percent_encode(value, IN_VALUE));
    }
    url
}

fn pairs(mut text: &str) -> Result<Pairs> {
    let mut pairs = Vec::new();
    while !text.is_empty() {
        let (key, rest) = (text.split_once('='))
            .filter(|(key, _)| !key.trim_end().contains(char::is_whitespace))
            .ok_or_else(|| wrong("a word has no =; put a value with spaces in single quotes"))?;
        let rest = rest.trim_start();
        let quoted = rest.starts_with('\'');
        let mut chars = rest[usize::from(quoted)..].chars();
        let mut value = String::new();
        loop {
            match chars.next() {
                Some('\\') => value.extend(chars.next()),
                Some('\'') if quoted => break,
                None if quoted => return Err(wrong("a single quote is not closed")),
                Some(c) if quoted || !c.is_ascii_whitespace() => value.push(c),
                _ => break,
            }
        }
        pairs.push((key.trim_end().into(), value));
        text = chars.as_str().trim_start();
    }
    Ok(pairs)
}

/// Finds the @ that ends a URL's user and password. libpq takes the first one before any /. That is
/// the one here too, except that an @ may also be in a password, or in a parameter's value.
fn end_of_login(text: &str) -> Option<usize> {
    let before_path = text.split('/').next()?;
    let ends = || before_path.match_indices('@').map(|(at, _)| at);
    match is_server_and_parameters(text) {
        true => None,
        false => ends().find(|at| is_server_and_parameters(&text[at + 1..])).or(ends().next_back()),
    }
}

/// Whether the text is only hosts and parameters, although one of those has an @, as `db?user=me@corp`.
fn is_server_and_parameters(text: &str) -> bool {
    let Some((servers, query)) = text.split_once('?') else { return false };
    let is_server = |server| {
        host_and_port(server).is_ok_and(|(_, port)| port.bytes().all(|b| b.is_ascii_digit()))
    };
    let is_parameter = |parameter: &str| {
        parameter.split_once('=').is_some_and(|(key, value)| {
            let has_path_after_at = value.split_once('@').is_some_and(|(_, end)| end.contains('/'));
            (keywords::is_accepted(key) || key == "ssl")
                && (!has_path_after_at || key == "password")
        })
    };
    !servers.contains(['@', '/'])
        && servers.split(',').all(is_server)
        && query.split('&').filter(|parameter| !parameter.is_empty()).all(is_parameter)
}

/// Reads what follows a URL's `://`.
pub(super) fn url(text: &str) -> Result<Pairs> {
    let at = end_of_login(text);
    let (login, rest) = at.map_or(("", text), |at| (&text[..at], &text[at + 1..]));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (hosts, database) = rest.split_once('/').unwrap_or((rest, ""));
    if database.contains('@') {
        return Err(wrong("in a password write / as %2F, and in a database name write @ as %40"));
    }
    let (hosts, ports): (Vec<_>, Vec<_>) =
        hosts.split(',').map(host_and_port).collect::<Result<_>>()?;
    let (hosts, ports) = (hosts.join(","), ports.join(","));

    let parts = [
        ("user", user),
        ("password", password),
        ("host", &hosts),
        ("port", &ports),
        ("dbname", database),
    ];
    let mut pairs: Vec<_> = parts.into_iter().filter(|(_, value)| !value.is_empty()).collect();
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        // JDBC takes a bare ssl.
        let bare = (parameter == "ssl").then_some(("ssl", ""));
        pairs
            .push(parameter.split_once('=').or(bare).ok_or_else(|| wrong("a parameter has no ="))?);
    }
    pairs.into_iter().map(|(key, value)| Ok((decode(key)?, decode(value)?))).collect()
}

fn host_and_port(text: &str) -> Result<(&str, &str)> {
    let Some(bracketed) = text.strip_prefix('[') else {
        return Ok(text.split_once(':').unwrap_or((text, "")));
    };
    let (host, rest) = bracketed.split_once(']').ok_or_else(|| wrong("a [ is not closed"))?;
    Ok((host, rest.strip_prefix(':').unwrap_or(rest)))
}

fn decode(text: &str) -> Result<String> {
    let is_escape =
        |rest: &str| rest.get(..2).is_some_and(|hex| hex != "00" && hex::decode(hex).is_ok());
    if !text.split('%').skip(1).all(is_escape) {
        return Err(wrong("a % starts no valid escape; write % itself as %25"));
    }
    let decoded = percent_decode_str(text).decode_utf8();
    Ok(decoded.map_err(|_| wrong("a percent escape is not UTF-8"))?.into())
}
