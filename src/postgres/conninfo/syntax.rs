//! Parses both forms of a connection string. No message here repeats a value, because a mistake in
//! the syntax can put a password anywhere.

use percent_encoding::percent_decode_str;

use crate::model::error::{Error, Result};

type Pairs = Vec<(String, String)>;

/// Reads a URL, `key=value` pairs, or a bare database name.
pub(super) fn parse(text: &str) -> Result<Pairs> {
    let text = text.trim();
    let scheme = text.split_once("://").filter(|(scheme, _)| !scheme.contains('='));
    match scheme {
        Some(("postgres" | "postgresql", rest)) => url(rest),
        Some(_) => Err(wrong("a URL must begin with postgres:// or postgresql://, unquoted")),
        None if text.contains('=') => pairs(text),
        None if text.contains(['@', ':']) => Err(wrong("a URL must begin with postgres://")),
        None => Ok(vec![("dbname".into(), text.into())]),
    }
}

fn wrong(what: &str) -> Error {
    Error::usage(format!("the connection string cannot be read: {what}"))
        .next("write postgres://USER:PASSWORD@HOST:PORT/DATABASE, or host=HOST dbname=DATABASE")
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

fn url(text: &str) -> Result<Pairs> {
    let before_path = &text[..text.find('/').unwrap_or(text.len())];
    let before_query = &before_path[..before_path.find('?').unwrap_or(before_path.len())];
    // An @ after a ? belongs to a parameter, unless that ? is inside a password.
    let has_parameters = before_path[before_query.len()..].contains('=');
    let at = if has_parameters { before_query } else { before_path }.rfind('@');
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
        pairs.push(
            match parameter.split_once('=').ok_or_else(|| wrong("a parameter has no ="))? {
                ("ssl", "true") => ("sslmode", "require"),
                pair => pair,
            },
        );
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
